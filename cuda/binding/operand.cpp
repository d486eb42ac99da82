#include "binding/operand.h"

#include <torch/csrc/stable/ops.h>

namespace attnmux::binding {
namespace {

constexpr int64_t kAlignedElements = 8;

std::optional<TensorView> addressable_view(const Tensor& tensor) {
  const Axes sizes = as_four_axes(tensor.sizes()), strides = as_four_axes(tensor.strides());
  // The stride of an axis of one is arbitrary, and never used.
  const auto stride = [&](int axis) { return sizes[axis] == 1 ? kAlignedElements : strides[axis]; };
  const auto data = static_cast<uint16_t*>(tensor.data_ptr());
  const bool is_aligned = reinterpret_cast<uintptr_t>(data) % (kAlignedElements * sizeof(uint16_t)) == 0 &&
                          (stride(0) | stride(1) | stride(2) | sizes[3]) % kAlignedElements == 0;
  if (strides[3] != 1 || !is_aligned) return std::nullopt;
  return TensorView{data, stride(0), stride(1), stride(2), int(sizes[0]), int(sizes[1]), int(sizes[2]), int(sizes[3])};
}

TensorView new_stand_in(const Tensor& tensor, const Launch& launch) {
  const Axes sizes = as_four_axes(tensor.sizes());
  const int64_t width = ceil_div(sizes[3], kAlignedElements) * kAlignedElements;
  const int64_t head_stride = sizes[2] * width, batch_stride = sizes[1] * head_stride;
  const auto data = static_cast<uint16_t*>(launch.allocate(sizes[0] * batch_stride * tensor.element_size()));
  return {data, batch_stride, head_stride, width, int(sizes[0]), int(sizes[1]), int(sizes[2]), int(width)};
}

}  // namespace

Operand::Operand(const Tensor& tensor, const CallScope& scope) : tensor_(tensor), scope_(scope) {
  const std::optional<TensorView> view = addressable_view(tensor);
  is_stand_in_ = !view;
  view_ = view ? *view : new_stand_in(tensor, scope.launch());
}

Operand Operand::input(const Tensor& tensor, const CallScope& scope) {
  const Operand operand(tensor, scope);
  if (!operand.needs_copy()) return operand;
  const TensorView& view = operand.view_;
  if (view.width != tensor.sizes().back()) {
    Tensor padded = scope.as_tensor(view, tensor, view.width);
    torch::stable::zero_(padded);
  }
  Tensor target = scope.as_tensor(view, tensor, tensor.sizes().back());
  torch::stable::copy_(target, tensor);
  return operand;
}

void Operand::write_back() const {
  if (!needs_copy()) return;
  Tensor target = tensor_;
  torch::stable::copy_(target, scope_.as_tensor(view_, tensor_, tensor_.sizes().back()));
}

}  // namespace attnmux::binding
