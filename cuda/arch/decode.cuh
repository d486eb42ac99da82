// What the kernels for serving need of NVIDIA's GPUs. hip/arch has a header of the same name for AMD.
#pragma once

#include "arch/families.h"
#include "arch/matrix.cuh"
#include "arch/memory.cuh"
#include "portable/decode_shape.h"

namespace attnmux::arch {

// Two blocks to a multiprocessor, so that one streams while the other starts or ends a sequence.
constexpr portable::DecodeShape decode_shape(Family family, int head_dim) {
  // warps, warp_keys, fp8_warp_keys, stages, steps_ahead, holds_queries, blocks
  const int warp_keys = head_dim <= 64 ? 32 : 16;
  if (head_dim > 128) return {2, 16, 32, 2, 1, false, 2};
  if (family == Family::Shared99K) return {2, warp_keys, 32, 2, 1, true, 2};
  if (family == Family::Shared163K) return {2, warp_keys, 32, 2, 1, true, 3};
  return {4, warp_keys, 32, 2, 1, true, 2};
}

// Whether a launch may be chained to the one before it.
constexpr bool chains_kernels(Family family) { return family == Family::Shared227K; }

// Orders a warp's accesses to shared memory.
__device__ __forceinline__ void sync_lanes() { __syncwarp(); }

// For a compiler that would move what several branches share out of them, where it would tie up registers.
template <int kBranch>
__device__ __forceinline__ void mark_branch() {}

// Of `load_right_span`'s 32 columns, the one that an inner index of its first or second tile stands for.
__device__ constexpr int span_column(int tile, int inner) { return tile * 16 + inner; }

template <typename Change>
__device__ __forceinline__ Operand map_pairs(Operand operand, Change change) {
#pragma unroll
  for (uint32_t& pair : operand.pairs) pair = change(pair);
  return operand;
}

// Of fp16 values.
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

#if __CUDA_ARCH__ >= 890
constexpr bool kWidensE4M3 = true;
#else
constexpr bool kWidensE4M3 = false;
#endif

// The even or the odd two of four e4m3 values, as a pair of fp16 ones.
__device__ __forceinline__ uint32_t widen_e4m3(uint32_t four, bool takes_odd) {
  uint32_t pair = __byte_perm(four, 0, 0x3120);
  if constexpr (kWidensE4M3)
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(takes_odd ? pair >> 16 : pair)));
  return pair;
}

// Whether streamed chunks wait in registers, so that their target need not be free until `land`.
constexpr bool kStreamsThroughRegisters = false;

// How L2 is to treat a stream. A brief one gains by displacing only itself. A long one is fastest with no hint at all.
struct StreamPolicy {
  uint64_t evict_first;
  bool is_hinted;

  __device__ __forceinline__ explicit StreamPolicy(bool is_brief) : is_hinted(is_brief) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(evict_first));
  }
};

// A thread's kChunks copies of 16 bytes in each step of a stream. One that is not real is not read, and is zeros.
// After `wait_for_stream`, either `land` leaves a chunk at its target, or `take` gives it to the thread.
template <int kChunks>
struct StreamedChunks {
  __device__ __forceinline__ void start(int, void* target, const void* source, bool is_real, StreamPolicy policy) {
    asm volatile(
        "{ .reg .pred is_padding, is_hinted; setp.eq.u32 is_padding, %2, 0; setp.ne.u32 is_hinted, %3, 0;"
        "  @is_hinted cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, is_padding, %4;"
        "  @!is_hinted cp.async.cg.shared.global.L2::128B [%0], [%1], 16, is_padding; }" ::"r"(
            uint32_t(__cvta_generic_to_shared(target))),
        "l"(source), "r"(uint32_t(is_real)), "r"(uint32_t(policy.is_hinted)), "l"(policy.evict_first));
  }
  __device__ __forceinline__ void land(int, void*) const {}
  __device__ __forceinline__ uint4 take(int, const void* target) const { return *static_cast<const uint4*>(target); }
};

__device__ __forceinline__ void end_stream_step() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's chunks, but those of the last kLater steps.
template <int kLater>
__device__ __forceinline__ void wait_for_stream() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLater) : "memory");
}

}  // namespace attnmux::arch
