// MFMA on 64-lane waves. In both operands and in the sums, a lane's place in its group of 16 picks the row or column,
// and its group picks four consecutive depths or inner indices.
#pragma once

#include "arch/intrinsics.cuh"

namespace attnmux::arch {

#if defined(__gfx950__)
constexpr int kDepth = 32;
#else
constexpr int kDepth = 16;
#endif
constexpr int kRunLength = 4;

// gfx90a's 16-bit MMAs read subnormals as zero, which in fp16 is every weight below 2^-14. Its fp32 ones do not.
#if defined(__gfx90a__)
constexpr bool kFlushesHalves = true;
#else
constexpr bool kFlushesHalves = false;
#endif

// With 32 banks the middle two groups trade indices. Groups that read LDS together are then eight rows, and half the
// banks, apart.
__device__ __forceinline__ int inner_of_group(int group) {
  return kFamily == Family::Cdna4 ? group * 4 : group % 2 * 8 + group / 2 * 4;
}
__device__ __forceinline__ int lane_depth() { return inner_of_group(lane_index() / 16); }
__device__ __forceinline__ int lane_right_row() { return inner_of_group(lane_index() % 16 / 4) + lane_index() % 4; }

using Operand = Vector<uint32_t, kDepth / 8>;

__device__ __forceinline__ Operand from_sums(Operand rounded) { return rounded; }
__device__ __forceinline__ Operand to_sums(Operand operand) { return operand; }

// The instruction's first operand gives the inner axis.
template <typename Element>
__device__ __forceinline__ Vector<float, 4> multiply(Operand left, Operand right, Vector<float, 4> sums) {
  constexpr bool kIsHalf = std::is_same_v<Element, Float16>;
#if defined(__gfx950__)
  using Input = Vector<Native<Element>, 8>;
  const auto a = __builtin_bit_cast(Input, right), b = __builtin_bit_cast(Input, left);
  if constexpr (kIsHalf) {
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(a, b, sums, 0, 0, 0);
  } else {
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, sums, 0, 0, 0);
  }
#else
  using Input = Vector<std::conditional_t<kIsHalf, _Float16, short>, 4>;
  // Or an operand that is held through a loop would be widened before it, and take twice the registers.
  if constexpr (kIsHalf && kFlushesHalves) asm volatile("" : "+v"(left), "+v"(right));
  const auto a = __builtin_bit_cast(Input, right), b = __builtin_bit_cast(Input, left);
  if constexpr (kIsHalf && kFlushesHalves) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums = __builtin_amdgcn_mfma_f32_16x16x4f32(float(a[i]), float(b[i]), sums, 0, 0, 0);
    return sums;
  } else if constexpr (kIsHalf) {
    return __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, sums, 0, 0, 0);
  } else {
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sums, 0, 0, 0);
  }
#endif
}

}  // namespace attnmux::arch
