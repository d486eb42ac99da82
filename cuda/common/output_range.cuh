// Keeps an average of finite values finite, on its way through an fp32 sum and back to 16 bits.
#pragma once

#include <type_traits>

#include "arch/intrinsics.cuh"
#include "common/params.h"

namespace attnmux {

template <typename Element>
constexpr float kLargestFinite = std::is_same_v<Element, Float16> ? 65504.f : 0x1.fep127f;

// bf16 reaches as far as fp32 does, so its weights are made 2^kHeadroom times smaller, to sum to less than 1. Values
// below 2^-120 pay for that in precision.
template <typename Element>
constexpr int kHeadroom = std::is_same_v<Element, Float16> ? 0 : 21;

// Weights are rounded for their product with V but not for their sum, so an average can pass its largest value by a
// rounding error. This takes that error back. A value that is further out truly overflows, and stays.
__device__ __forceinline__ float without_overshoot(float value, float limit) {
  return fabsf(value) > limit && fabsf(value) * (1.f - 0x1p-7f) <= limit ? copysignf(limit, value) : value;
}

}  // namespace attnmux
