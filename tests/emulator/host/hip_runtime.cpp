// A stand-in for libamdhip64. It keeps what libraries register and hands each launch to runtime.py.
// Device memory is host memory, and a launch has finished when it returns, so streams mean nothing.

#include <elf.h>
#include <hip/hip_runtime_api.h>

#include <cstring>
#include <map>
#include <string>
#include <utility>

namespace {

// Mirrored by _Request in runtime.py.
struct Request {
  const void* image;  // an offload bundle, or an ELF image of `image_size` bytes
  size_t image_size;
  const char* name;
  dim3 grid, block;
  size_t dynamic_lds;
  void** arguments;  // one pointer for each argument, or else:
  const void* packed;
  size_t packed_size;
};

// Mirrored by _Device in runtime.py.
struct Device {
  const char* architecture;
  int ordinal, lanes, lds_bytes, compute_units;
  bool (*launch)(const Request*);
  bool (*may_access)(const void*, size_t);
};

struct Function {
  const void* image;
  size_t image_size;
  std::string name;
};

struct FatBinaryWrapper {
  unsigned magic, version;
  const void* bundle;
};

struct Configuration {
  dim3 grid, block;
  size_t dynamic_lds;
  hipStream_t stream;
};

constexpr int kCacheBytes = 4 << 20;

const Device* device = nullptr;
std::map<const void*, Function> functions_by_host_stub;
thread_local Configuration configuration;
thread_local hipError_t last_error = hipSuccess;

hipError_t fail(hipError_t error) { return last_error = error; }

hipError_t check_open() { return device ? hipSuccess : fail(hipErrorNoDevice); }

hipError_t check_device(int ordinal) {
  if (hipError_t error = check_open()) return error;
  return ordinal == device->ordinal ? hipSuccess : fail(hipErrorInvalidDevice);
}

hipError_t launch(const Function& function, Request request) {
  if (hipError_t error = check_open()) return error;
  request.image = function.image;
  request.image_size = function.image_size;
  request.name = function.name.c_str();
  return device->launch(&request) ? hipSuccess : fail(hipErrorLaunchFailure);
}

}  // namespace

extern "C" {

void emulator_set_device(const Device* chosen) {
  device = chosen;
  last_error = hipSuccess;
}

// torch's GPU libraries define this, and its CPU wheel does not.
int32_t aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = nullptr;
  return 0;
}

// What the compiler's generated code calls.

const void* __hipRegisterFatBinary(const FatBinaryWrapper* wrapper) { return wrapper->bundle; }
void __hipUnregisterFatBinary(const void*) {}
void __hipRegisterVar(const void*, void*, char*, char*, int, size_t, int, int) {}

void __hipRegisterFunction(const void* bundle, const void* stub, char*, const char* name, unsigned, void*, void*, void*,
                           void*, int*) {
  functions_by_host_stub[stub] = {bundle, 0, name};
}

hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t dynamic_lds, hipStream_t stream) {
  configuration = {grid, block, dynamic_lds, stream};
  return hipSuccess;
}

hipError_t __hipPopCallConfiguration(dim3* grid, dim3* block, size_t* dynamic_lds, hipStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *dynamic_lds = configuration.dynamic_lds;
  *stream = configuration.stream;
  return hipSuccess;
}

hipError_t hipLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t dynamic_lds, hipStream_t) {
  const auto found = functions_by_host_stub.find(stub);
  if (found == functions_by_host_stub.end()) return fail(hipErrorInvalidDeviceFunction);
  return launch(found->second, {.grid = grid, .block = block, .dynamic_lds = dynamic_lds, .arguments = arguments});
}

hipError_t hipFuncSetAttribute(const void* stub, hipFuncAttribute attribute, int value) {
  if (hipError_t error = check_open()) return error;
  if (!functions_by_host_stub.count(stub)) return fail(hipErrorInvalidDeviceFunction);
  const bool too_large = attribute == hipFuncAttributeMaxDynamicSharedMemorySize && value > device->lds_bytes;
  return too_large ? fail(hipErrorInvalidValue) : hipSuccess;
}

// Modules. They are never freed, so that runtime.py may know an image by its address.

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  if (std::memcmp(image, ELFMAG, SELFMAG) != 0) return fail(hipErrorInvalidImage);
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  const size_t size = header.e_shoff + size_t{header.e_shnum} * header.e_shentsize;
  *module = reinterpret_cast<hipModule_t>(new std::string(static_cast<const char*>(image), size));
  return hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t) { return hipSuccess; }

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  const auto& image = *reinterpret_cast<const std::string*>(module);
  if (image.find(std::string(name) + ".kd") == std::string::npos) return fail(hipErrorNotFound);
  *function = reinterpret_cast<hipFunction_t>(new Function{image.data(), image.size(), name});
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned dynamic_lds,
                                 hipStream_t, void** arguments, void** extra) {
  Request request{.grid = {grid_x, grid_y, grid_z},
                  .block = {block_x, block_y, block_z},
                  .dynamic_lds = dynamic_lds,
                  .arguments = arguments};
  for (; extra && *extra != HIP_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == HIP_LAUNCH_PARAM_BUFFER_POINTER) request.packed = extra[1];
    if (*extra == HIP_LAUNCH_PARAM_BUFFER_SIZE) request.packed_size = *static_cast<size_t*>(extra[1]);
  }
  return launch(*reinterpret_cast<const Function*>(function), request);
}

// Only the open device answers.

hipError_t hipGetDeviceCount(int* count) {
  *count = device ? device->ordinal + 1 : 0;
  return check_open();
}

hipError_t hipGetDevice(int* ordinal) {
  *ordinal = device ? device->ordinal : 0;
  return check_open();
}

hipError_t hipSetDevice(int ordinal) { return check_device(ordinal); }
hipError_t hipDeviceSynchronize() { return check_open(); }
hipError_t hipStreamSynchronize(hipStream_t) { return check_open(); }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int ordinal) {
  if (hipError_t error = check_device(ordinal)) return error;
  *properties = {};
  std::strcpy(properties->name, "emulator");
  std::strcpy(properties->gcnArchName, device->architecture);
  properties->warpSize = device->lanes;
  properties->multiProcessorCount = device->compute_units;
  properties->sharedMemPerBlock = properties->sharedMemPerBlockOptin = device->lds_bytes;
  properties->l2CacheSize = kCacheBytes;
  properties->maxThreadsPerBlock = 1024;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int ordinal) {
  if (hipError_t error = check_device(ordinal)) return error;
  const std::map<hipDeviceAttribute_t, int> known{{hipDeviceAttributeWarpSize, device->lanes},
                                                  {hipDeviceAttributeL2CacheSize, kCacheBytes},
                                                  {hipDeviceAttributeMultiprocessorCount, device->compute_units},
                                                  {hipDeviceAttributeMaxSharedMemoryPerBlock, device->lds_bytes},
                                                  {hipDeviceAttributeSharedMemPerBlockOptin, device->lds_bytes}};
  if (!known.count(attribute)) return fail(hipErrorNotSupported);
  *value = known.at(attribute);
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* destination, int value, size_t size, hipStream_t) {
  if (hipError_t error = check_open()) return error;
  if (!device->may_access(destination, size)) return fail(hipErrorInvalidValue);
  std::memset(destination, value, size);
  return hipSuccess;
}

hipError_t hipMemsetD8Async(hipDeviceptr_t destination, unsigned char value, size_t size, hipStream_t stream) {
  return hipMemsetAsync(destination, value, size, stream);
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  thread_local hipStreamCaptureMode current = hipStreamCaptureModeGlobal;
  std::swap(current, *mode);
  return hipSuccess;
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipPeekAtLastError() { return last_error; }

const char* hipGetErrorString(hipError_t error) {
  if (error == hipErrorNoDevice) return "no emulated device is open";
  return error == hipSuccess ? "no error" : "the emulated device refused the call";
}

const char* hipGetErrorName(hipError_t error) { return hipGetErrorString(error); }

}  // extern "C"
