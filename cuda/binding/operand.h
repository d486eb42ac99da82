// Turns torch tensors into views that a kernel can address, copying only those that it cannot.
#pragma once

#include <array>

#include "binding/call_scope.h"

namespace attnmux::binding {

using Axes = std::array<int64_t, 4>;

// A tensor's sizes or strides as (batch, heads, length, width). A 3-D one holds packed tokens: (length, heads, width).
template <typename Numbers>
Axes as_four_axes(const Numbers& numbers) {
  STD_TORCH_CHECK(numbers.size() == 3 || numbers.size() == 4, "attnmux: a tensor is neither 3-D nor 4-D");
  if (numbers.size() == 3) return {1, numbers[1], numbers[0], numbers[2]};
  return {numbers[0], numbers[1], numbers[2], numbers[3]};
}

// A tensor, or a contiguous stand-in for it whose rows are padded with zeros to a multiple of 8.
class Operand {
 public:
  static Operand input(const Tensor& tensor, const CallScope& scope);
  static Operand output(const Tensor& tensor, const CallScope& scope) { return Operand(tensor, scope); }

  const TensorView& view() const { return view_; }

  // Call once the kernel that fills an output is on the stream.
  void write_back() const;

 private:
  Operand(const Tensor& tensor, const CallScope& scope);
  bool needs_copy() const { return is_stand_in_ && !scope_.launch().is_rehearsal(); }

  const Tensor& tensor_;
  const CallScope& scope_;
  bool is_stand_in_;
  TensorView view_;
};

}  // namespace attnmux::binding
