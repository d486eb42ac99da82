// The scalar and wave instructions that cuda/common is written against, for AMD. All are builtins rather than assembly,
// so that the compiler looks after wait counts and hazards.
#pragma once

#include <hip/hip_runtime.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "arch/families.h"
#include "common/params.h"

namespace attnmux::arch {

constexpr int kWarpSize = warp_size(kFamily);

template <typename Value, int kCount>
using Vector = Value __attribute__((ext_vector_type(kCount)));

template <typename Element>
using Native = std::conditional_t<std::is_same_v<Element, BFloat16>, __bf16, _Float16>;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

// Tells the compiler that every lane holds the same value, which lets it use scalar registers and branches.
__device__ __forceinline__ int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kWarpSize); }

__device__ __forceinline__ bool any_lane(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }

__device__ __forceinline__ uint64_t lanes_where(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }

__device__ __forceinline__ uint32_t shuffle(uint32_t value, int lane) {
  return __builtin_amdgcn_ds_bpermute(lane * sizeof(int), value);
}

template <typename Value>
__device__ __forceinline__ Value shuffle_xor(Value value, int distance) {
  const int source = (lane_index() ^ distance) * sizeof(int);
  return __builtin_bit_cast(Value, __builtin_amdgcn_ds_bpermute(source, __builtin_bit_cast(int, value)));
}

__device__ __forceinline__ float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
__device__ __forceinline__ float log2(float x) { return __builtin_amdgcn_logf(x); }
__device__ __forceinline__ float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// The low and high words.
__device__ __forceinline__ uint2 wide_product(uint32_t a, uint32_t b) {
  const uint64_t product = uint64_t(a) * b;
  return make_uint2(product, product >> 32);
}

// The same half of each of two words, as one word.
__device__ __forceinline__ uint32_t low_halves(uint32_t first, uint32_t second) {
  return __builtin_amdgcn_perm(second, first, 0x05040100);
}
__device__ __forceinline__ uint32_t high_halves(uint32_t first, uint32_t second) {
  return __builtin_amdgcn_perm(second, first, 0x07060302);
}

// Rounds to nearest even.
template <typename Element>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  asm("" : "+v"(low));  // or ROCm's LLVMs read an array of sums in overlapping pairs, and then leave it in memory
  return __builtin_bit_cast(uint32_t, __builtin_convertvector(Vector<float, 2>{low, high}, Vector<Native<Element>, 2>));
}

template <typename Element>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  const auto halves = __builtin_bit_cast(Vector<Native<Element>, 2>, pair);
  return {float(halves.x), float(halves.y)};
}

// Keeps the compiler from moving the computation of these registers below this point.
template <typename Value, int kValues>
__device__ __forceinline__ void pin(Value (&values)[kValues]) {
#pragma unroll
  for (Value& value : values) asm volatile("" : "+v"(value));
}

// The same value, but what follows from it is not computed ahead of a loop, where it would tie up registers.
__device__ __forceinline__ uint32_t not_hoisted(uint32_t value) {
  asm volatile("" : "+v"(value));
  return value;
}

__device__ __forceinline__ int uniform_not_hoisted(int value) { return uniform(not_hoisted(value)); }

// The portable kernels read back only what the same lane wrote, which any load sees.
__device__ __forceinline__ float4 load_coherent(const float4* source) { return *source; }

// Kernels on an AMD stream never overlap.
__device__ __forceinline__ void let_next_kernel_start() {}
__device__ __forceinline__ void wait_for_previous_kernel() {}

}  // namespace attnmux::arch
