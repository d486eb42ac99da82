// The device, stream and scratch memory of one op call.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "common/params.h"

namespace attnmux::binding {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Makes a tensor's device current while it lives. An op that may need scratch memory takes `workspace`, a tensor of
// bytes, as its last argument, and returns `workspace_bytes()`. If those are more than it was given, it has left its
// results unwritten and must be called again.
class CallScope {
 public:
  explicit CallScope(const Tensor& tensor, const OptionalTensor& workspace = std::nullopt);

  const Launch& launch() const { return launch_; }
  int64_t workspace_bytes() const { return workspace_.taken; }

  // A view of scratch memory as a tensor, with the dtype and the axes of `like`. Not in a rehearsal.
  Tensor as_tensor(const TensorView& view, const Tensor& like, int64_t width) const;

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  const OptionalTensor buffer_;
  Workspace workspace_;
  Launch launch_;
};

// The words in which kernels report a bad index value. See common/index_errors.cuh.
int64_t* read_mailbox(const Tensor& mailbox);

}  // namespace attnmux::binding
