// Dot products of 16-bit rows, outside the matrix units.
#pragma once

#include "arch/intrinsics.cuh"

namespace attnmux {

// Adds the products of eight pairs of elements.
template <typename Element>
__device__ __forceinline__ float add_products(float sum, const uint4& left, const uint4& right) {
  const auto add_pair = [&](uint32_t left_pair, uint32_t right_pair) {
    const float2 a = arch::unpack<Element>(left_pair), b = arch::unpack<Element>(right_pair);
    sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
  };
  add_pair(left.x, right.x);
  add_pair(left.y, right.y);
  add_pair(left.z, right.z);
  add_pair(left.w, right.w);
  return sum;
}

}  // namespace attnmux
