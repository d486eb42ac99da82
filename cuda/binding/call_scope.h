// The device, stream and scratch memory of one op call.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <vector>

#include "common/params.h"

namespace attnmux::binding {

// Makes a tensor's device current while it lives. Scratch memory comes from torch's allocator, which orders its reuse
// on the stream and knows about graph capture.
class CallScope {
 public:
  explicit CallScope(const torch::stable::Tensor& tensor);

  const Launch& launch() const { return launch_; }

 private:
  void* allocate(size_t bytes);

  torch::stable::accelerator::DeviceGuard guard_;
  std::vector<torch::stable::Tensor> scratch_;
  Launch launch_;
};

}  // namespace attnmux::binding
