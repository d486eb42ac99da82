// Turns torch tensors into views that a kernel can address, copying only those that it cannot.
#pragma once

#include "binding/call_scope.h"

namespace attnmux::binding {

// A 4-D tensor, or a contiguous stand-in for it whose rows are padded with zeros to a multiple of 8.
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
