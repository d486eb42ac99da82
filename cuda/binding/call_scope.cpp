#include "binding/call_scope.h"

#include <dlfcn.h>

#include <stdexcept>
#include <vector>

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

CallScope::CallScope(const Tensor& tensor, const OptionalTensor& workspace)
    : guard_(tensor.get_device_index()), buffer_(workspace) {
  const int device = tensor.get_device_index();
  launch_ = {device, current_stream(device), &workspace_};
  if (!buffer_) return;
  workspace_ = {reinterpret_cast<uintptr_t>(buffer_->data_ptr()), size_t(buffer_->numel())};
  STD_TORCH_CHECK(buffer_->is_cuda() && buffer_->get_device_index() == device && buffer_->is_contiguous() &&
                      workspace_.size > 0 && workspace_.address % Workspace::kAlignment == 0,
                  "attnmux: the workspace must be contiguous, aligned, not empty and on the call's device");
}

Tensor CallScope::as_tensor(const TensorView& view, const Tensor& like, int64_t width) const {
  using Numbers = std::vector<int64_t>;
  const bool is_packed = like.dim() == 3;
  const Numbers sizes =
      is_packed ? Numbers{view.length, view.heads, width} : Numbers{view.batch, view.heads, view.length, width};
  const Numbers strides = is_packed ? Numbers{view.row_stride, view.head_stride, 1}
                                    : Numbers{view.batch_stride, view.head_stride, view.row_stride, 1};
  const int64_t offset = reinterpret_cast<uintptr_t>(view.data) - workspace_.address;
  int32_t dtype;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__alloc_from_pool(buffer_->get(), offset, dtype, sizes.size(), sizes.data(), strides.data(), &handle));
  return Tensor(handle);
}

int64_t* read_mailbox(const Tensor& mailbox) {
  STD_TORCH_CHECK(mailbox.scalar_type() == torch::headeronly::ScalarType::Long && mailbox.is_cuda() &&
                      mailbox.is_contiguous() && mailbox.numel() >= 16,
                  "attnmux: the mailbox must be 16 contiguous int64 words that the device can write");
  return static_cast<int64_t*>(mailbox.data_ptr());
}

}  // namespace attnmux::binding
