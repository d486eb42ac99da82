// Makes CPU tensors pass for the emulated GPU's, in the eyes of our native libraries. They are linked as
// dependencies of this one, so these definitions come before torch's for them, and for nothing else. This one is named
// libtorch_hip.so, because that is where the binding looks for the current stream.

#include <dlfcn.h>

#include <cstdint>

namespace {

constexpr int32_t kSuccess = 0, kCpu = 0;

template <typename Function>
Function* from_torch(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), name));
}

}  // namespace

extern "C" {

int hipGetDevice(int* ordinal);

int32_t aoti_torch_device_type_cuda() { return kCpu; }
int32_t aoti_torch_get_device_index(void*, int32_t* index) { return hipGetDevice(index); }

int32_t aoti_torch_create_device_guard(int32_t, void** guard) {
  *guard = nullptr;
  return kSuccess;
}

int32_t aoti_torch_delete_device_guard(void*) { return kSuccess; }

int32_t aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = nullptr;
  return kSuccess;
}

int32_t aoti_torch_library_init_impl(const char* space, const char*, const char* file, uint32_t line, void** library) {
  return from_torch<decltype(aoti_torch_library_init_impl)>(__func__)(space, "CPU", file, line, library);
}

}  // extern "C"
