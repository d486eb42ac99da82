// What the kernels for serving need of NVIDIA's GPUs. hip/arch has a header of the same name for AMD.
#pragma once

#include "arch/families.h"
#include "arch/matrix.cuh"
#include "arch/memory.cuh"
#include "portable/decode/shape.h"

namespace attnmux::arch {

// Two blocks to a multiprocessor, so that one streams while the other starts or ends a sequence.
constexpr portable::DecodeShape decode_shape(Family family, int head_dim) {
  // warps, warp_keys, fp8_warp_keys, stages, steps_ahead, holds_queries, blocks, has_more_instances
  const int warp_keys = head_dim <= 64 ? 32 : 16;
  if (head_dim > 128) return {2, 16, 32, 2, 1, false, 2};
  if (family == Family::Shared99K) return {2, warp_keys, 32, 2, 1, true, 2};
  if (family == Family::Shared163K) return {2, warp_keys, 32, 2, 1, true, 3};
  return {4, warp_keys, 32, 3, 2, true, 2, true};
}

// Whether the general decode instance for fp8 has the registers to hold Q.
constexpr bool kHasRoomForGeneralFp8 = false;

// Whether a launch may be chained to the one before it.
constexpr bool chains_kernels(Family family) { return family == Family::Shared227K; }

// Atomic across the GPU. Returns the old count, and both releases and acquires.
__device__ __forceinline__ unsigned count_arrival(unsigned* counter) {
  unsigned old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(old) : "l"(counter) : "memory");
  return old;
}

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
constexpr bool kIsFnuzCommon = false;  // those fp8 formats are AMD's

// The low or the high two of four e4m3 values, as a pair of fp16 ones. The halves are picked here, or ptxas shifts.
__device__ __forceinline__ uint32_t widen_e4m3(uint32_t four, bool takes_high) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(four));
  uint32_t pair = 0;
  if constexpr (kWidensE4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(takes_high ? high : low));
  return pair;
}

// Keys or values in shared memory. A copy to a padded row would reach L2 as requests for parts of lines, so the
// 16-byte chunks of each line are permuted instead. Operands start at multiples of 16 rows and columns.
template <int kRows, int kColumnCount>
class alignas(512) StreamedMatrix {
 public:
  static constexpr int kColumns = kColumnCount;

  // The element at the sum of a lane's place and a constant one, which have no bit in common. The address ends in an
  // exclusive or, because ptxas 13 miscompiles a copy with a cache hint if it can add a uniform register to its target.
  __device__ __forceinline__ uint16_t* at(unsigned lane_row, unsigned lane_column, unsigned row, unsigned column) {
    const unsigned constant = offset(row, column), permuted = constant % kPermuted;
    const uint32_t line = __cvta_generic_to_shared(elements_ + lane_row * kColumns);
    const uint32_t address = line ^ (offset(lane_row, lane_column) % kColumns ^ permuted) * sizeof(uint16_t);
    return static_cast<uint16_t*>(__cvta_shared_to_generic(address)) + (constant - permuted);
  }

  __device__ __forceinline__ Operand right(int row, int column) {
    const unsigned lane = lane_index();
    return load_matrices<false>(__cvta_generic_to_shared(at(lane % 8 + lane / 16 * 8, lane & 8, row, column)));
  }

  // Keys that come run after run of eight columns, each for all the rows, stay in that order for the same reason. A
  // lane's place for its chunk, where consecutive lanes take consecutive rows and then the next run:
  __device__ __forceinline__ uint16_t* at_run(unsigned lane, int chunk) {
    const uint32_t address = uint32_t(__cvta_generic_to_shared(elements_)) ^ lane * 16;
    return static_cast<uint16_t*>(__cvta_shared_to_generic(address)) + chunk * kWarpSize * 8;
  }

  __device__ __forceinline__ Operand right_of_runs(int row, int column) {
    const unsigned lane = not_hoisted(lane_index()), own = (lane & 8) * kRows + (lane % 8 + lane / 16 * 8) * 8;
    return load_matrices<false>(__cvta_generic_to_shared(elements_ + own + (column * kRows + row * 8)));
  }

  // Of values whose columns are this matrix's rows, to meet rounded sums.
  __device__ __forceinline__ Operand right_of_columns(int row, int column) { return right(row, column); }

  __device__ __forceinline__ void right_span(int row, int column, Operand (&right)[2]) {
    const unsigned lane = lane_index();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      right[i] = load_matrices<true>(__cvta_generic_to_shared(at(lane % 16, lane / 16 * 8, row, column + i * 16)));
    }
  }

 private:
  static constexpr unsigned kPermuted = smaller(kColumns, 64);

  static __device__ __forceinline__ unsigned offset(unsigned row, unsigned column) {
    return row * kColumns + (column ^ row % 8 * kPermuted / 64 * 8);
  }

  uint16_t elements_[kRows * kColumns];
};

// Whether streamed chunks wait in registers, so that their target need not be free until `land`.
constexpr bool kStreamsThroughRegisters = false;

// How L2 is to treat a stream. A brief one gains by displacing only itself; a long one loses. Only sm90 is told, since
// only there has the code that ptxas makes of the hint been run.
struct StreamPolicy {
  uint64_t bits;

  __device__ __forceinline__ explicit StreamPolicy(bool is_brief) {
    uint64_t first, usual;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(usual));
    bits = is_brief ? first : usual;
  }
};

// A thread's kChunks copies of 16 bytes in each step of a stream. One that is not real is not read, and is zeros.
// After `wait_for_stream`, either `land` leaves a chunk at its target, or `take` gives it to the thread.
template <int kChunks>
struct StreamedChunks {
  __device__ __forceinline__ void start(int chunk, void* target, const void* source, bool is_real,
                                        StreamPolicy policy) {
#if __CUDA_ARCH__ == 900
    asm volatile(
        "{ .reg .pred is_padding; setp.eq.u32 is_padding, %2, 0;"
        "  cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, is_padding, %3; }" ::"r"(
            uint32_t(__cvta_generic_to_shared(target))),
        "l"(source), "r"(uint32_t(is_real)), "l"(policy.bits));
#else
    ChunkCopies<kChunks>().start(chunk, target, source, is_real);
#endif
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
