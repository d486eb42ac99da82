#include "binding/call_scope.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace attnmux::binding {
namespace {

using GetStream = AOTITorchError (*)(int32_t device, void** stream);

// Looked up at run time, so that the library can be built against a CPU-only torch.
GetStream find_stream_getter() {
  for (const char* name : {"libtorch_cuda.so", "libtorch_hip.so"}) {
    void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    void* getter = library == nullptr ? nullptr : dlsym(library, "aoti_torch_get_current_cuda_stream");
    if (getter != nullptr) return reinterpret_cast<GetStream>(getter);
  }
  throw std::runtime_error("attnmux: this torch was built without GPU support");
}

void* current_stream(int device) {
  static const GetStream get_stream = find_stream_getter();
  void* stream;
  TORCH_ERROR_CODE_CHECK(get_stream(device, &stream));
  return stream;
}

}  // namespace

CallScope::CallScope(const torch::stable::Tensor& tensor) : guard_(tensor.get_device_index()) {
  launch_.device = tensor.get_device_index();
  launch_.stream = current_stream(launch_.device);
  launch_.allocate = [this](size_t bytes) { return allocate(bytes); };
}

void* CallScope::allocate(size_t bytes) {
  const int64_t size = bytes, stride = 1;
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_cuda(),
                               launch_.device, &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("attnmux: CUDA out of memory for " + std::to_string(bytes) + " bytes of workspace");
  }
  return scratch_.emplace_back(handle).data_ptr();
}

}  // namespace attnmux::binding
