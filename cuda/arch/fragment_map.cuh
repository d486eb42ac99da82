// Fragment maps: which query and key each value of a lane's accumulator belongs to.
//
// Code in cuda/common knows a map only through these members:
//   kValues, kQueries                 values in a lane, and the distinct queries among them
//   query_slot(i)                     which of those queries value i belongs to
//   lane_query() + query_offset(slot) that query, counted from the fragment's first
//   lane_key() + key_offset(i)        value i's key; of the lanes that share a query, one has lane_key() == 0
//   max_over_keys, sum_over_keys      reductions over the lanes that share a query (forward only)
// The offsets are compile-time constants, so that a mask costs one comparison for each score.
#pragma once

#include "arch/intrinsics.cuh"

namespace attnmux::arch {

// The fp32 accumulator of mma.sync and wgmma: each of kWarps consecutive warps holds 16 rows of kColumns.
template <int kColumns, int kWarps>
struct Accumulator {
  static constexpr int kValues = kColumns / 2;

  static __device__ __forceinline__ int lane_row() { return threadIdx.x / kWarpSize % kWarps * 16 + lane_index() / 4; }
  static __device__ __forceinline__ int lane_column() { return threadIdx.x % 4 * 2; }
  static __device__ constexpr int row_slot(int i) { return i / 2 % 2; }
  static __device__ constexpr int column_slot(int i) { return i / 4 * 2 + i % 2; }
  static __device__ constexpr int row_offset(int slot) { return slot * 8; }
  static __device__ constexpr int column_offset(int slot) { return slot / 2 * 8 + slot % 2; }
};

template <int kKeys, int kWarps>
struct QueriesAsRows {
  using Layout = Accumulator<kKeys, kWarps>;
  static constexpr int kValues = Layout::kValues, kQueries = 2;

  static __device__ __forceinline__ int lane_query() { return Layout::lane_row(); }
  static __device__ __forceinline__ int lane_key() { return Layout::lane_column(); }
  static __device__ constexpr int query_slot(int i) { return Layout::row_slot(i); }
  static __device__ constexpr int query_offset(int slot) { return Layout::row_offset(slot); }
  static __device__ constexpr int key_offset(int i) { return Layout::column_offset(Layout::column_slot(i)); }

  static __device__ __forceinline__ float max_over_keys(float value) {
    value = fmaxf(value, shuffle_xor(value, 1));
    return fmaxf(value, shuffle_xor(value, 2));
  }
  static __device__ __forceinline__ float sum_over_keys(float value) {
    value += shuffle_xor(value, 1);
    return value + shuffle_xor(value, 2);
  }
};

template <int kBlockQueries, int kWarps>
struct KeysAsRows {
  using Layout = Accumulator<kBlockQueries, kWarps>;
  static constexpr int kValues = Layout::kValues, kQueries = kValues / 2;

  static __device__ __forceinline__ int lane_query() { return Layout::lane_column(); }
  static __device__ __forceinline__ int lane_key() { return Layout::lane_row(); }
  static __device__ constexpr int query_slot(int i) { return Layout::column_slot(i); }
  static __device__ constexpr int query_offset(int slot) { return Layout::column_offset(slot); }
  static __device__ constexpr int key_offset(int i) { return Layout::row_offset(Layout::row_slot(i)); }
};

// Rounds an accumulator to 16 bits. Four consecutive results are the left operand of one 16-deep MMA, and each is
// one 8x8 matrix to stmatrix.
template <typename Element, int kValues>
__device__ __forceinline__ void to_operand(const float (&values)[kValues], uint32_t (&operand)[kValues / 2]) {
#pragma unroll
  for (int i = 0; i < kValues / 2; ++i) operand[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
}

}  // namespace attnmux::arch
