// What the kernels for serving need of AMD's GPUs. cuda/arch/decode.cuh explains each name.
#pragma once

#include "arch/matrix.cuh"
#include "arch/memory.cuh"
#include "portable/decode/shape.h"

namespace attnmux::arch {

// On CDNA one step is in LDS while the next is on its way to registers, of which RDNA has too few for that. The rows
// fit each family; none has been timed.
constexpr portable::DecodeShape decode_shape(Family family, int head_dim) {
  // warps, warp_keys, fp8_warp_keys, stages, steps_ahead, holds_queries, blocks
  const int warps = head_dim <= 128 ? 4 : 2;
  if (is_rdna(family)) return {warps, 16, 16, 1, 0, false, 2};
  if (family == Family::Cdna4) return {warps, 32, 32, 1, 1, head_dim <= 128, head_dim <= 128 ? 2 : 1};
  return {2, head_dim <= 64 ? 32 : 16, 32, 1, 1, true, head_dim <= 128 ? 3 : 1};
}

constexpr bool kHasRoomForGeneralFp8 = true;

constexpr bool chains_kernels(Family) { return false; }

// Some versions of LLVM drop the wait for a release's write-back of L2, so it is spelt out.
__device__ __forceinline__ unsigned count_arrival(unsigned* counter) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  drain_stores();
  return __hip_atomic_fetch_add(counter, 1, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}

__device__ __forceinline__ void sync_lanes() { __builtin_amdgcn_wave_barrier(); }

template <int kBranch>
__device__ __forceinline__ void mark_branch() {
  asm volatile("" ::"n"(kBranch) : "memory");
}

template <typename Change>
__device__ __forceinline__ Operand map_pairs(Operand operand, Change change) {
#pragma unroll
  for (int i = 0; i < kOperandPairs; ++i) operand[i] = change(operand[i]);
  return operand;
}

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  using Pair = Vector<_Float16, 2>;
  return __builtin_bit_cast(uint32_t, __builtin_bit_cast(Pair, a) * __builtin_bit_cast(Pair, b));
}

constexpr bool kWidensE4M3 = false, kIsFnuzCommon = true;
__device__ uint32_t widen_e4m3(uint32_t four, bool takes_high);

template <int kRows, int kColumnCount>
class alignas(16) StreamedMatrix {
 public:
  static constexpr int kColumns = kColumnCount;

  __device__ __forceinline__ uint16_t* at(int lane_row, int lane_column, int row, int column) {
    return elements_ + (lane_row * kPitch + lane_column) + (row * kPitch + column);
  }

  __device__ __forceinline__ Operand right(int row, int column) { return load_right<kPitch>(at(0, 0, row, column)); }

  __device__ __forceinline__ uint16_t* at_run(unsigned lane, int chunk) {
    return at(lane % kRows, lane / kRows * 8, 0, chunk * (kWarpSize / kRows) * 8);
  }

  __device__ __forceinline__ Operand right_of_runs(int row, int column) { return right(row, column); }

  __device__ __forceinline__ Operand right_of_columns(int row, int column) {
    return load_row_as_sums(at(lane_right_row(), 0, row, column));
  }

  __device__ __forceinline__ void right_span(int row, int column, Operand (&right)[2]) {
    load_right_span<kPitch>(at(0, 0, row, column), right);
    sort_span(right);
  }

 private:
  static constexpr int kPitch = kColumns + smaller(kRowPadding, kColumns / 4);  // or narrow ones cost a block

  uint16_t elements_[kRows * kPitch];
};

constexpr bool kStreamsThroughRegisters = true;

struct StreamPolicy {
  __device__ explicit StreamPolicy(bool) {}
};

template <int kChunks>
class StreamedChunks {
 public:
  __device__ __forceinline__ void start(int chunk, void*, const void* source, bool is_real, StreamPolicy) {
    held_[chunk] = load_chunk(source, is_real);
  }

  __device__ __forceinline__ void land(int chunk, void* target) const { store_chunk(target, held_[chunk]); }

  __device__ __forceinline__ uint4 take(int chunk, const void*) const {
    return {held_[chunk].x, held_[chunk].y, held_[chunk].z, held_[chunk].w};
  }

 private:
  Chunk held_[kChunks];
};

__device__ __forceinline__ void end_stream_step() {}

template <int kLater>
__device__ __forceinline__ void wait_for_stream() {}

}  // namespace attnmux::arch
