// Turns torch tensors into the arrays of portable/serving/params.h. Python has validated the call; the checks here only
// keep a wrong direct call from leaving a buffer.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>

#include "portable/serving/params.h"

namespace attnmux::binding {

using portable::Array;
using portable::Scalar;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

enum class Holds { Floats, Fp32, Indices, Entries, Flags, Mask };

inline Scalar scalar_of(const char* name, const Tensor& tensor, Holds holds) {
  using torch::headeronly::ScalarType;
  const ScalarType type = tensor.scalar_type();
  if (holds == Holds::Flags || (holds == Holds::Mask && type == ScalarType::Bool)) {
    if (type == ScalarType::Bool) return Scalar::Bool;
  } else if (holds == Holds::Indices) {
    if (type == ScalarType::Int) return Scalar::Int32;
    if (type == ScalarType::Long) return Scalar::Int64;
  } else if (type == ScalarType::Float) {
    return Scalar::Float32;
  } else if (holds != Holds::Fp32) {
    if (type == ScalarType::BFloat16) return Scalar::BFloat16;
    if (type == ScalarType::Half) return Scalar::Float16;
  }
  if (holds == Holds::Entries) {
    if (type == ScalarType::Float8_e4m3fn) return Scalar::E4M3;
    if (type == ScalarType::Float8_e5m2) return Scalar::E5M2;
    if (type == ScalarType::Float8_e4m3fnuz) return Scalar::E4M3Fnuz;
    if (type == ScalarType::Float8_e5m2fnuz) return Scalar::E5M2Fnuz;
  }
  throw std::invalid_argument(std::string("attnmux: no kernel takes this dtype for ") + name);
}

inline int count_of(int64_t count) {
  STD_TORCH_CHECK(count > 0 && count < portable::kCountLimit, "attnmux: a size is 0, or too large for one call");
  return count;
}

// Makes the arrays of one call, whose tensors share a device.
class Arrays {
 public:
  explicit Arrays(const Tensor& first) : device_(first.get_device_index()) {}

  Scalar check(const char* name, const Tensor& tensor, Holds holds) const {
    STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == device_, "attnmux: ", name,
                    " is on another device");
    return scalar_of(name, tensor, holds);
  }

  // The tensor broadcasts to the shape.
  template <int kRank>
  Array<kRank> of(const char* name, const Tensor& tensor, Holds holds, const int64_t (&shape)[kRank]) const {
    Array<kRank> array{static_cast<char*>(tensor.data_ptr()), {}, check(name, tensor, holds)};
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int missing = kRank - int(sizes.size());
    STD_TORCH_CHECK(missing >= 0, "attnmux: ", name, " has too many dimensions");
    for (int axis = missing; axis < kRank; ++axis) {
      if (sizes[axis - missing] == 1) continue;
      STD_TORCH_CHECK(sizes[axis - missing] == shape[axis], "attnmux: the shape of ", name, " does not fit the others");
      array.strides[axis] = strides[axis - missing] * bytes_of(array.type);
    }
    return array;
  }

  template <int kRank>
  Array<kRank> of(const char* name, const MaybeTensor& tensor, Holds holds, const int64_t (&shape)[kRank]) const {
    return tensor ? of(name, *tensor, holds, shape) : Array<kRank>{};
  }

 private:
  int device_;
};

}  // namespace attnmux::binding
