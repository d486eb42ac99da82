// Each row's largest score, for a call that asks: OnlineSoftmax's row_max only lags behind it. It is kept in shared
// memory, so that other calls give up no register.
#pragma once

#include <climits>

#include "arch/decode.cuh"
#include "common/scores/softmax.cuh"

namespace attnmux {

// A warp may use only the rows of its own fragment, which start at `first_row`.
template <int kRows>
class MaxLogits {
 public:
  template <typename Map>
  __device__ __forceinline__ void reset(int first_row) {
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q) reset<Map>(first_row, q);
  }

  // For prepared scores.
  template <typename Map>
  __device__ __forceinline__ void meet(const float (&scores)[Map::kValues], int first_row) {
    float block_max[Map::kQueries];
    reduce_rows<Map>(scores, block_max, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q) atomicMax(&at<Map>(first_row, q), in_order(__float_as_int(block_max[q])));
  }

  // The same LSE, with that score for its offset. A row with no key keeps its statistics. Resets the row.
  template <typename Map>
  __device__ __forceinline__ RowStats take(RowStats stats, const ScoreScale& scale, int first_row, int slot,
                                           const float* sink) {
    arch::sync_lanes();
    const float largest = __fmul_rn(__int_as_float(in_order(at<Map>(first_row, slot))), scale.folded);
    arch::sync_lanes();
    reset<Map>(first_row, slot);
    const float offset = sink != nullptr ? fmaxf(largest, *sink) : largest;
    return offset == -INFINITY ? stats : RowStats{offset, stats.log_sum + (stats.offset - offset)};
  }

 private:
  // Between a float's bits and an integer that sorts as the float does, either way.
  static __device__ __forceinline__ int in_order(int bits) { return bits ^ (bits >> 31 & INT_MAX); }

  template <typename Map>
  __device__ __forceinline__ int& at(int first_row, int slot) {
    return rows_[first_row + Map::lane_query() + Map::query_offset(slot)];
  }

  template <typename Map>
  __device__ __forceinline__ void reset(int first_row, int slot) {
    if (Map::lane_key() == 0) at<Map>(first_row, slot) = in_order(__float_as_int(-INFINITY));
    arch::sync_lanes();
  }

  int rows_[kRows];
};

}  // namespace attnmux
