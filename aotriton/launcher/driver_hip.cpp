#include "driver.h"

#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <cstring>
#include <stdexcept>

namespace attnmux::aotriton::driver {
namespace {

// Searched from torch's library, so that it is the runtime to which torch's streams and memory belong.
void* find(const char* name) {
  void* library = dlopen("libtorch_hip.so", RTLD_LAZY | RTLD_NOLOAD);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) throw std::runtime_error(std::string("attnmux: torch has no HIP runtime with ") + name);
  return function;
}

// The name is expanded first, since the header maps some functions to versioned symbols.
#define ATTNMUX_QUOTE(name) #name
#define ATTNMUX_FUNCTION(name) reinterpret_cast<decltype(&name)>(find(ATTNMUX_QUOTE(name)))
#define ATTNMUX_CALL(name, ...)                      \
  do {                                               \
    static const auto call = ATTNMUX_FUNCTION(name); \
    check(call(__VA_ARGS__), #name);                 \
  } while (false)

void check(hipError_t status, const char* name) {
  if (status == hipSuccess) return;
  (void)ATTNMUX_FUNCTION(hipGetLastError)();
  const char* cause = ATTNMUX_FUNCTION(hipGetErrorString)(status);
  throw std::runtime_error(std::string("attnmux: GPU error in ") + name + ": " + cause);
}

}  // namespace

std::string architecture(int device) {
  hipDeviceProp_t properties;
  ATTNMUX_CALL(hipGetDeviceProperties, &properties, device);
  return std::string(properties.gcnArchName, std::strcspn(properties.gcnArchName, ":"));
}

int multiprocessors(int device) {
  int count;
  ATTNMUX_CALL(hipDeviceGetAttribute, &count, hipDeviceAttributeMultiprocessorCount, device);
  return count;
}

void bind_thread(int) {}

void* load_function(const void* image, const char* symbol, int) {
  hipModule_t module;
  hipFunction_t function;
  hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
  ATTNMUX_CALL(hipThreadExchangeStreamCaptureMode, &mode);
  const hipError_t status = ATTNMUX_FUNCTION(hipModuleLoadData)(&module, image);
  ATTNMUX_CALL(hipThreadExchangeStreamCaptureMode, &mode);
  check(status, "hipModuleLoadData");
  ATTNMUX_CALL(hipModuleGetFunction, &function, module, symbol);
  return function;
}

void launch(void* function, unsigned blocks, unsigned layers, int threads, int shared_bytes, void* stream,
            void** arguments) {
  ATTNMUX_CALL(hipModuleLaunchKernel, static_cast<hipFunction_t>(function), blocks, layers, 1, threads, 1, 1,
               shared_bytes, static_cast<hipStream_t>(stream), arguments, nullptr);
}

void clear(void* memory, size_t bytes, void* stream) {
  ATTNMUX_CALL(hipMemsetD8Async, memory, 0, bytes, static_cast<hipStream_t>(stream));
}

}  // namespace attnmux::aotriton::driver
