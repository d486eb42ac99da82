// Keeps an average of finite values finite, on its way through an fp32 sum and back to 16 bits.
#pragma once

#include <type_traits>

#include "arch/intrinsics.cuh"
#include "common/params.h"

namespace attnmux {

template <typename Element>
constexpr float kLargestFinite = std::is_same_v<Element, Float16> ? 65504.f : 0x1.fep127f;

// bf16 reaches as far as fp32 does, so its weights are made 2^kHeadroom times smaller, to sum to less than 1. Values
// below 2^-116 pay for that in precision.
template <typename Element>
constexpr int kHeadroom = std::is_same_v<Element, Float16> ? 0 : 20;

// Weights are rounded for O += P V but not for their sum, so an average can pass its largest value by a
// rounding error. This takes that error back. A value that is further out truly overflows, and stays.
__device__ __forceinline__ float without_overshoot(float value, float limit) {
  return fabsf(value) < limit * (1.f + 0x1p-7f) ? fminf(fmaxf(value, -limit), limit) : value;
}

// The same for an accumulator that is yet to be multiplied by its queries' normalisers.
template <typename Element, typename Map>
__device__ __forceinline__ void remove_overshoot(float (&out)[Map::kValues], const float (&normaliser)[Map::kQueries]) {
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i)
    out[i] = without_overshoot(out[i], kLargestFinite<Element> * arch::reciprocal(normaliser[Map::query_slot(i)]));
}

}  // namespace attnmux
