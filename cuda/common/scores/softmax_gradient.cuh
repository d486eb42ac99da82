// Backward's softmax: the weights again from saved statistics, then the scores' gradient. Written over a fragment map.
#pragma once

#include "common/scores/dropout.cuh"
#include "common/scores/score_changes.cuh"
#include "common/sums/dot_product.cuh"

namespace attnmux {

struct alignas(16) QueryBlockHeader {
  int index;  // among all blocks, which are ordered by batch, head and position
  int first_query;
  int is_unfolded;  // some query's offset is too large to fold, or a plain kernel's scale is early
  int first_key_tile;
};

// What one step of backward needs to know about its block of queries. The prepare pass writes it.
template <int kQueries>
struct QueryBlock {
  QueryBlockHeader header;
  float exponent_bias[kQueries];  // minus the LSE in base 2 (less an offset that is not folded); -inf for padding
  float delta[kQueries];          // rowsum(dO * O), less the gradient of the LSE
};

// One query's entries in a QueryBlock, and the offset to subtract from its scores first: 0 if it is folded.
struct QueryTerms {
  float offset, exponent_bias, delta;

  static __device__ __forceinline__ bool is_empty(const RowStats& stats) { return stats.log_sum == -INFINITY; }
  static __device__ __forceinline__ float offset_of(const RowStats& stats) {
    return is_empty(stats) ? 0.f : stats.offset;
  }

  static __device__ __forceinline__ QueryTerms of(const RowStats& stats, float row_sum, float grad_lse,
                                                  bool is_unfolded) {
    const float offset = offset_of(stats), bias = -((is_unfolded ? 0.f : offset) + stats.log_sum) * kLog2E;
    return {is_unfolded ? offset : 0.f, is_empty(stats) ? -INFINITY : bias, is_empty(stats) ? 0.f : row_sum - grad_lse};
  }
};

// A lane's share of one of a block's arrays. Loading it is a step of its own, so that it can happen under an MMA.
template <typename Map>
struct LaneValues {
  float of_slot[Map::kQueries];

  LaneValues() = default;

  // `block_query` is where the fragment starts inside its query block.
  __device__ __forceinline__ LaneValues(const float* per_query, int block_query) {
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q)
      of_slot[q] = per_query[block_query + Map::lane_query() + Map::query_offset(q)];
  }
};

// The terms of a lane's queries, for a loop that no pass has told which offsets are huge. It always subtracts them.
template <typename Map>
class LaneTerms {
 public:
  __device__ __forceinline__ LaneValues<Map> exponent_bias() const { return exponent_bias_; }
  __device__ __forceinline__ LaneValues<Map> delta() const { return delta_; }
  __device__ __forceinline__ void centre_scores(float (&)[Map::kValues]) const {}

  __device__ __forceinline__ void exponentiate(float (&scores)[Map::kValues], const LaneValues<Map>& bias,
                                               const ScoreScale& scale) const {
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const int q = Map::query_slot(i);
      const float centred = __fmul_rn(scores[i], scale.folded) - offset_.of_slot[q];
      scores[i] = arch::exp2(fmaf(centred, kLog2E, bias.of_slot[q]));
    }
  }

 protected:
  __device__ __forceinline__ void set(int slot, const QueryTerms& terms) {
    offset_.of_slot[slot] = terms.offset, exponent_bias_.of_slot[slot] = terms.exponent_bias;
    delta_.of_slot[slot] = terms.delta;
  }

 private:
  LaneValues<Map> offset_, exponent_bias_, delta_;
};

// For an unfolded block. `offsets` has kQueries entries for every block. The product is rounded as forward rounded
// the offset, so a query's largest score comes out as exactly 0. A query with no offset keeps the bits that it has in
// any other block. `early` is a scale that is yet to be applied.
template <typename Map, int kQueries>
__device__ __forceinline__ void subtract_offsets(float (&scores)[Map::kValues], const QueryBlockHeader& header,
                                                 const float* offsets, const ScoreScale& scale, int first_query,
                                                 float early = 1.f) {
  const LaneValues<Map> offset(offsets + int64_t(header.index) * kQueries, first_query - header.first_query);
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    const float own = offset.of_slot[Map::query_slot(i)];
    const float scaled = __fmul_rn(scores[i], early);
    const float centred = (__fmul_rn(scaled, scale.folded) - own) * scale.inverse_folded;
    scores[i] = own != 0.f ? centred : scaled;
  }
}

// Readies a plain kernel's raw scores for `recompute_weights`. The other feature sets run the passes of
// score_changes.cuh, and then `subtract_offsets`.
template <typename Map, int kQueries>
__device__ __forceinline__ void prepare_recomputed_scores(float (&scores)[Map::kValues], const QueryBlockHeader& header,
                                                          const float* offsets, const ScoreScale& scale,
                                                          const Band& band, const ScoreBlock& position) {
  if (!arch::any_lane(header.is_unfolded | position.needs_mask(band))) return;
  if (header.is_unfolded) {
    subtract_offsets<Map, kQueries>(scores, header, offsets, scale, position.first_query, scale.early);
  }
  mask_scores<Map>(scores, band, position);
}

template <typename Map>
__device__ __forceinline__ void recompute_weights(float (&scores)[Map::kValues], const LaneValues<Map>& exponent_bias,
                                                  const ScoreScale& scale) {
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    scores[i] = arch::exp2(fmaf(scores[i], scale.folded_log2, exponent_bias.of_slot[Map::query_slot(i)]));
  }
}

// Turns the weights' gradient into the scores', in place. The softmax scale is left for dQ's and dK's final stores.
template <typename Map>
__device__ __forceinline__ void to_score_gradient(float (&gradient)[Map::kValues], const float (&weights)[Map::kValues],
                                                  const LaneValues<Map>& delta) {
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) gradient[i] = weights[i] * (gradient[i] - delta.of_slot[Map::query_slot(i)]);
}

// The Full feature set makes the gradient's other factor first, while the capped scores are still at hand. So it needs
// both MMAs at once, and goes: `centre_gradient`, `scale_and_cap`, `apply_cap_slope`, the other changes, the
// weights, `multiply_by_weights`. dV takes the dropped weights, and dropout's scale at its end.
template <typename Map, typename Kept>
__device__ __forceinline__ void centre_gradient(float (&gradient)[Map::kValues], const Kept& kept, float keep_scale,
                                                const LaneValues<Map>& delta) {
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    gradient[i] = fmaf(kept.keeps(i) ? gradient[i] : 0.f, keep_scale, -delta.of_slot[Map::query_slot(i)]);
  }
}

template <int kValues>
__device__ __forceinline__ void apply_cap_slope(float (&gradient)[kValues], const float (&capped)[kValues],
                                                const ScoreChanges& changes) {
  if (!changes.softcap.is_on()) return;
#pragma unroll
  for (int i = 0; i < kValues; ++i) gradient[i] *= changes.softcap.slope(capped[i]);
}

template <int kValues, typename Kept>
__device__ __forceinline__ void multiply_by_weights(float (&gradient)[kValues], float (&weights)[kValues],
                                                    const Kept& kept) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) gradient[i] *= weights[i];
  kept.unrelated_copy().drop(weights);
}

// With no cap, `centre_gradient` and `multiply_by_weights` can be one pass, after the weights.
template <typename Map, typename Kept>
__device__ __forceinline__ void to_dropped_gradient(float (&gradient)[Map::kValues], float (&weights)[Map::kValues],
                                                    const Kept& kept, float keep_scale, const LaneValues<Map>& delta) {
  const Kept own = kept.unrelated_copy();
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    const float shift = weights[i] * delta.of_slot[Map::query_slot(i)];
    weights[i] = own.keeps(i) ? weights[i] : 0.f;
    gradient[i] = fmaf(weights[i], gradient[i] * keep_scale, -shift);
  }
}

}  // namespace attnmux
