// WMMA on 32-lane waves. A lane's place in its half of the wave picks the row or column, and each half holds eight of
// the sums' inner indices.
#pragma once

#include "arch/intrinsics.cuh"

namespace attnmux::arch {

constexpr int kDepth = 16;

__device__ __forceinline__ int inner_of_group(int half) { return half * 8; }

#if defined(__GFX11__)
// On RDNA3 both halves hold the whole depth. Rows of the sums alternate between the halves, so the right operand's rows
// are dealt in the same way, which leaves each half with consecutive ones.
constexpr int kRunLength = 16;
__device__ __forceinline__ int lane_depth() { return 0; }
__device__ __forceinline__ int lane_right_row() { return inner_of_group(lane_index() % 2) + lane_index() % 16 / 2; }

using Operand = Vector<uint32_t, 8>;

__device__ __forceinline__ Operand from_sums(Vector<uint32_t, 4> rounded) {
  constexpr uint32_t kFirstLanes = 0x76543210, kLastLanes = 0xfedcba98;  // each lane reads its twin in the other half
  const bool is_upper = lane_index() >= 16;
  Operand operand;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t own = rounded[i],
                   twin = __builtin_amdgcn_permlanex16(own, own, kFirstLanes, kLastLanes, false, false);
    operand[i] = is_upper ? twin : own;
    operand[4 + i] = is_upper ? own : twin;
  }
  return operand;
}

__device__ __forceinline__ Vector<uint32_t, 4> to_sums(Operand operand) {
  return lane_index() >= 16 ? operand.hi : operand.lo;
}

#define ATTNMUX_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32
#else
constexpr int kRunLength = 8;
__device__ __forceinline__ int lane_depth() { return inner_of_group(lane_index() / 16); }
__device__ __forceinline__ int lane_right_row() { return lane_index() % 16; }

using Operand = Vector<uint32_t, 4>;

__device__ __forceinline__ Operand from_sums(Operand rounded) { return rounded; }
__device__ __forceinline__ Operand to_sums(Operand operand) { return operand; }

#define ATTNMUX_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32_gfx12
#endif

// The instruction's first operand gives the inner axis.
template <typename Element>
__device__ __forceinline__ Vector<float, 8> multiply(Operand left, Operand right, Vector<float, 8> sums) {
  constexpr bool kIsHalf = std::is_same_v<Element, Float16>;
  using Input = Vector<std::conditional_t<kIsHalf, _Float16, short>, kRunLength>;
  const auto a = __builtin_bit_cast(Input, right), b = __builtin_bit_cast(Input, left);
  if constexpr (kIsHalf) {
    return ATTNMUX_WMMA(f16)(a, b, sums);
  } else {
    return ATTNMUX_WMMA(bf16)(a, b, sums);
  }
}

#undef ATTNMUX_WMMA

}  // namespace attnmux::arch
