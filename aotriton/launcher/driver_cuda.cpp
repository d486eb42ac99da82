#include "driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>

namespace attnmux::aotriton::driver {
namespace {

void* find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) throw std::runtime_error(std::string("attnmux: found no NVIDIA driver that has ") + name);
  return function;
}

void check(CUresult status, const char* name) {
  if (status == CUDA_SUCCESS) return;
  const char* cause = "unknown error";
  reinterpret_cast<decltype(&cuGetErrorString)>(find("cuGetErrorString"))(status, &cause);
  throw std::runtime_error(std::string("attnmux: GPU error in ") + name + ": " + (cause ? cause : "unknown error"));
}

// The name is expanded first, since cuda.h maps some functions to versioned symbols.
#define ATTNMUX_QUOTE(name) #name
#define ATTNMUX_CALL(name, ...)                                                            \
  do {                                                                                     \
    static const auto call = reinterpret_cast<decltype(&name)>(find(ATTNMUX_QUOTE(name))); \
    check(call(__VA_ARGS__), #name);                                                       \
  } while (false)

CUdevice handle_of(int device) {
  CUdevice handle;
  ATTNMUX_CALL(cuDeviceGet, &handle, device);
  return handle;
}

}  // namespace

std::string architecture(int device) {
  int major, minor;
  ATTNMUX_CALL(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle_of(device));
  ATTNMUX_CALL(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle_of(device));
  return "sm_" + std::to_string(major) + std::to_string(minor);
}

int multiprocessors(int device) {
  int count;
  ATTNMUX_CALL(cuDeviceGetAttribute, &count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle_of(device));
  return count;
}

void bind_thread(int device) {
  // A new thread has no context until the runtime binds one, which torch puts off for as long as it can.
  CUcontext context;
  ATTNMUX_CALL(cuCtxGetCurrent, &context);
  if (context != nullptr) return;
  ATTNMUX_CALL(cuDevicePrimaryCtxRetain, &context, handle_of(device));
  ATTNMUX_CALL(cuCtxSetCurrent, context);
}

void* load_function(const void* image, const char* symbol, int shared_bytes) {
  CUmodule module;
  CUfunction function;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  ATTNMUX_CALL(cuThreadExchangeStreamCaptureMode, &mode);
  const CUresult status = reinterpret_cast<decltype(&cuModuleLoadData)>(find("cuModuleLoadData"))(&module, image);
  ATTNMUX_CALL(cuThreadExchangeStreamCaptureMode, &mode);
  check(status, "cuModuleLoadData");
  ATTNMUX_CALL(cuModuleGetFunction, &function, module, symbol);
  ATTNMUX_CALL(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
  return function;
}

void launch(void* function, unsigned blocks, unsigned layers, int threads, int shared_bytes, void* stream,
            void** arguments) {
  ATTNMUX_CALL(cuLaunchKernel, static_cast<CUfunction>(function), blocks, layers, 1, threads, 1, 1, shared_bytes,
               static_cast<CUstream>(stream), arguments, nullptr);
}

void clear(void* memory, size_t bytes, void* stream) {
  ATTNMUX_CALL(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(memory), 0, bytes, static_cast<CUstream>(stream));
}

}  // namespace attnmux::aotriton::driver
