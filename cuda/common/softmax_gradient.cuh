// Backward's softmax: the weights again from saved statistics, then the scores' gradient. Written over a fragment map.
#pragma once

#include "common/softmax.cuh"

namespace attnmux {

struct alignas(16) QueryBlockHeader {
  int index;  // among all blocks, which are ordered by batch, head and position
  int first_query;
  int is_unfolded;  // the offsets are too large to fold, or the scale is early: subtract them first
  int first_key_tile;
};

// What one step of backward needs to know about its block of queries. The prepare pass writes it.
template <int kQueries>
struct QueryBlock {
  QueryBlockHeader header;
  float exponent_bias[kQueries];  // minus the LSE in base 2 (only its log-sum part if unfolded); -inf for padding
  float delta[kQueries];          // rowsum(dO * O), less the gradient of the LSE
};

// `header` is a copy of the block's, read while the scores were in flight. `block_query` is where the fragment starts
// inside its query block. `offsets` has kQueries entries for every block.
template <typename Map, int kQueries>
__device__ __forceinline__ void recompute_weights(float (&scores)[Map::kValues], const QueryBlock<kQueries>& block,
                                                  const QueryBlockHeader& header, int block_query, const float* offsets,
                                                  const ScoreScale& scale, const Band& band,
                                                  const ScoreBlock& position) {
  const int lane_query = block_query + Map::lane_query();
  const auto query_of = [&](int i) { return lane_query + Map::query_offset(Map::query_slot(i)); };
  const bool is_unfolded = header.is_unfolded;
  if (arch::any_lane(is_unfolded | position.needs_mask(band))) {
    if (is_unfolded) {
      // The product is rounded as forward rounded the offset, so a query's largest score comes out as exactly 0.
      const float* block_offsets = offsets + int64_t(header.index) * kQueries;
#pragma unroll
      for (int i = 0; i < Map::kValues; ++i) {
        scores[i] = __fmul_rn(scores[i], scale.early * scale.folded) - block_offsets[query_of(i)];
      }
    }
    mask_scores<Map>(scores, band, position);
  }
  const float to_base_2 = is_unfolded ? kLog2E : scale.folded_log2;
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    scores[i] = arch::exp2(fmaf(scores[i], to_base_2, block.exponent_bias[query_of(i)]));
  }
}

// Turns the weights' gradient into the scores', in place. The softmax scale is left for dQ's and dK's final stores.
template <typename Map, int kQueries>
__device__ __forceinline__ void to_score_gradient(float (&gradient)[Map::kValues], const float (&weights)[Map::kValues],
                                                  const QueryBlock<kQueries>& block, int block_query) {
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    const int query = block_query + Map::lane_query() + Map::query_offset(Map::query_slot(i));
    gradient[i] = weights[i] * (gradient[i] - block.delta[query]);
  }
}

}  // namespace attnmux
