// Turns torch tensors into views that a kernel can address, copying only those that it cannot.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "common/params.h"

namespace attnmux::binding {

using torch::stable::Tensor;

// A 4-D tensor, or a contiguous stand-in for it whose rows are padded with zeros to a multiple of 8.
class Operand {
 public:
  static Operand input(const Tensor& tensor);
  static Operand output(const Tensor& tensor) { return Operand(tensor); }

  const TensorView& view() const { return view_; }

  // Call once the kernel that fills an output is on the stream.
  void write_back() const;

 private:
  explicit Operand(const Tensor& tensor);
  Tensor unpadded_stand_in() const;

  const Tensor& tensor_;
  std::optional<Tensor> stand_in_;
  TensorView view_;
};

}  // namespace attnmux::binding
