// The scalar and warp instructions that cuda/common is written against, for NVIDIA.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "common/params.h"

namespace attnmux::arch {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

// Tells the compiler that every lane holds the same value, which lets it use uniform registers and branches.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kWarpSize); }

__device__ __forceinline__ bool any_lane(bool condition) { return __any_sync(kAllLanes, condition); }

__device__ __forceinline__ uint64_t lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }

__device__ __forceinline__ uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

template <typename Value>
__device__ __forceinline__ Value shuffle_xor(Value value, int distance) {
  return __shfl_xor_sync(kAllLanes, value, distance);
}

__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rough_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// False if one of these pairs of 16-bit values is infinite or NaN, and in bf16 also if their products overflow.
template <typename Element, int kCount>
__device__ __forceinline__ bool are_finite(const uint32_t (&pairs)[kCount]) {
  if constexpr (std::is_same_v<Element, Float16>) {
    uint32_t chains[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(chains[i % 2]) : "r"(pairs[i]), "r"(0));
    return (chains[0] | chains[1]) == 0;
  } else {
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(pairs[i]), "r"(pairs[i + 1]));
    return (~sum & 0x7f80) != 0 && (~sum & 0x7f800000) != 0;
  }
}

// The low and high words. Written in C++, each product costs an addition of zero too.
__device__ __forceinline__ uint2 wide_product(uint32_t a, uint32_t b) {
  uint2 words;
  asm("{ .reg .b64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product; }"
      : "=r"(words.x), "=r"(words.y)
      : "r"(a), "r"(b));
  return words;
}

// Rounds to nearest even.
template <typename Element>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename Element>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    float2 values;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
}

// Keeps the compiler from moving any use of these registers across this point.
template <int kValues>
__device__ __forceinline__ void pin(float (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kValues>
__device__ __forceinline__ void pin(uint32_t (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// The same value, but what follows from it is not computed ahead of a loop, where it would tie up registers.
__device__ __forceinline__ uint32_t not_hoisted(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// For a value that all lanes share, where a compiler would lose sight of that.
__device__ __forceinline__ int uniform_not_hoisted(int value) { return not_hoisted(value); }

// Reads from L2, where other blocks' writes are.
__device__ __forceinline__ float4 load_coherent(const float4* source) {
  float4 v;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(source)
               : "memory");
  return v;
}

// Programmatic dependent launch: a chained kernel may set itself up early, and must then wait before it reads.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace attnmux::arch
