// The types that an attn_mask may hold: bool, float, BFloat16 and Float16.
#pragma once

#include "common/sums/output_range.cuh"

namespace attnmux {

template <typename Type>
using Stored = std::conditional_t<std::is_same_v<Type, bool>, uint8_t,
                                  std::conditional_t<std::is_same_v<Type, float>, float, uint16_t>>;

// `finfo.min`. bf16's serves fp32 too, since a mask is often made in one and widened to the other.
template <typename Type>
constexpr float kLowestMaskValue = -kLargestFinite<Type>;

template <typename Type>
__device__ __forceinline__ float widen(Stored<Type> value) {
  if constexpr (std::is_same_v<Type, float>) {
    return value;
  } else {
    return arch::unpack<Type>(value).x;
  }
}

// Two neighbours, which must be aligned as a pair.
template <typename Type>
__device__ __forceinline__ float2 read_pair(const Stored<Type>* first) {
  if constexpr (std::is_same_v<Type, float>) {
    return *reinterpret_cast<const float2*>(first);
  } else {
    return arch::unpack<Type>(*reinterpret_cast<const uint32_t*>(first));
  }
}

}  // namespace attnmux
