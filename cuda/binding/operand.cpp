#include "binding/operand.h"

#include <torch/csrc/stable/ops.h>

namespace attnmux::binding {
namespace {

constexpr int64_t kAlignedElements = 8;

std::optional<TensorView> addressable_view(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  // The stride of an axis of one is arbitrary, and never used.
  const auto stride = [&](int axis) { return sizes[axis] == 1 ? kAlignedElements : strides[axis]; };
  const auto data = static_cast<uint16_t*>(tensor.data_ptr());
  const bool is_aligned = reinterpret_cast<uintptr_t>(data) % (kAlignedElements * sizeof(uint16_t)) == 0 &&
                          (stride(0) | stride(1) | stride(2) | sizes[3]) % kAlignedElements == 0;
  if (strides[3] != 1 || !is_aligned) return std::nullopt;
  return TensorView{data, stride(0), stride(1), stride(2), int(sizes[0]), int(sizes[1]), int(sizes[2]), int(sizes[3])};
}

}  // namespace

Operand::Operand(const Tensor& tensor) : tensor_(tensor) {
  std::optional<TensorView> view = addressable_view(tensor);
  if (!view) {
    const auto sizes = tensor.sizes();
    const int64_t padded[] = {sizes[0], sizes[1], sizes[2], ceil_div(sizes[3], kAlignedElements) * kAlignedElements};
    stand_in_ = torch::stable::new_empty(tensor, padded);
    view = addressable_view(*stand_in_);
  }
  view_ = view.value();
}

Operand Operand::input(const Tensor& tensor) {
  Operand operand(tensor);
  if (operand.stand_in_) {
    if (operand.view_.width != tensor.size(3)) torch::stable::zero_(*operand.stand_in_);
    Tensor target = operand.unpadded_stand_in();
    torch::stable::copy_(target, tensor);
  }
  return operand;
}

void Operand::write_back() const {
  if (!stand_in_) return;
  Tensor target = tensor_;
  torch::stable::copy_(target, unpadded_stand_in());
}

Tensor Operand::unpadded_stand_in() const {
  Tensor padded = *stand_in_;
  return torch::stable::narrow(padded, 3, 0, tensor_.size(3));
}

}  // namespace attnmux::binding
