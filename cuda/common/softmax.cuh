// Forward's online softmax, over a fragment map (see arch/fragment_map.cuh).
#pragma once

#include <cfloat>

#include "arch/intrinsics.cuh"
#include "common/mask.cuh"
#include "common/params.h"

namespace attnmux {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// `score * scale - offset` is one FMA, but the rounding of the offset then lands in the exponent. Past this size (in
// base 2) that error would show, so the offset is subtracted first.
constexpr float kLargestFoldedOffset = 1024.f;

// The softmax scale is normally folded into the exponent. That needs it to keep the scores' order and to keep -inf
// infinite, so one that is negative, zero or extreme is applied early, before the mask.
struct ScoreScale {
  bool is_early;
  float early, folded, folded_log2;

  static ScoreScale of(float scale) {
    if (scale > 0x1p-60f && scale < 0x1p60f) return {false, 1.f, scale, scale * kLog2E};
    return applied_early(scale);
  }
  static ScoreScale applied_early(float scale) { return {true, scale, 1.f, kLog2E}; }
};

// Leaves scores that `ScoreScale::folded` turns into the final ones.
template <typename Map>
__device__ __forceinline__ void prepare_scores(float (&scores)[Map::kValues], const ScoreScale& scale, const Band& band,
                                               const ScoreBlock& block) {
  if (!(scale.is_early | block.needs_mask(band))) return;
  if (scale.is_early) {
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) scores[i] *= scale.early;
  }
  mask_scores<Map>(scores, band, block);
}

// Weights are taken relative to a reference score for each query. The reference follows the running maximum only when
// some query of the warp outgrows it by more than 2^kSlack, which spares most blocks the rescaling of the output.
template <typename Map, int kSlack>
class OnlineSoftmax {
  static constexpr int kQueries = Map::kQueries;

 public:
  __device__ __forceinline__ void reset() {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      reference_[q] = -FLT_MAX;  // finite, so that a query with no key yet never computes -inf + inf
      sum_[q] = 0.f;
    }
    is_fresh_ = true;
  }

  // Turns prepared scores into unnormalised weights, in place. Call `rescale` before adding their product with V.
  __device__ __forceinline__ void exponentiate(float (&scores)[Map::kValues], const ScoreScale& scale) {
    exponentiate(scores, scale, [] {});
  }

  // A loop whose output is at rest can `rescale` in `when_moved`; no branch then parts the weights from their product.
  template <typename Action>
  __device__ __forceinline__ void exponentiate(float (&scores)[Map::kValues], const ScoreScale& scale,
                                               Action when_moved) {
    float largest[kQueries], offset[kQueries];
    reduce(scores, largest, [](float a, float b) { return fmaxf(a, b); });
    bool is_unusual = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      offset[q] = reference_[q] * scale.folded_log2;
      is_unusual |= largest[q] * scale.folded_log2 > offset[q] + kSlack || fabsf(offset[q]) > kLargestFoldedOffset;
    }
    has_moved_ = arch::any_lane(is_unusual);
    is_calm_ = !has_moved_ || is_fresh_;
    is_fresh_ = false;
    if (has_moved_) {
      move_reference(scores, largest, offset, scale);
      when_moved();
    }

#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      scores[i] = arch::exp2(fmaf(scores[i], scale.folded_log2, -offset[Map::query_slot(i)]));
    }
    float block_sum[kQueries];
    reduce(scores, block_sum, [](float a, float b) { return a + b; });
#pragma unroll
    for (int q = 0; q < kQueries; ++q) sum_[q] += block_sum[q];
  }

  // A short cut for any block but the first: it bets that the references hold, looks for no maximum, and checks the
  // sums afterwards. If it returns false, nothing has changed and the block must go through `exponentiate`.
  // `when_rounded` may change the pairs.
  template <typename Element, typename Action>
  __device__ __forceinline__ bool try_to_weigh(const float (&scores)[Map::kValues], uint32_t (&pairs)[Map::kValues / 2],
                                               const ScoreScale& scale, Action when_rounded) {
    // Only a weight above 2^kSlack can push a sum past this, and none below it overflows fp16.
    constexpr float kLargestSum = Map::kValues / kQueries << kSlack;
    static_assert(kLargestSum <= 32768.f);
    if (!is_calm_) return false;
    float weights[Map::kValues], block_sum[kQueries];
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const float offset = reference_[Map::query_slot(i)] * scale.folded_log2;
      weights[i] = arch::exp2(fmaf(scores[i], scale.folded_log2, -offset));
    }
    reduce(weights, block_sum, [](float a, float b) { return a + b; });
#pragma unroll
    for (int i = 0; i < Map::kValues; i += 2) pairs[i / 2] = arch::pack<Element>(weights[i], weights[i + 1]);
    when_rounded();
    arch::pin(pairs);
    bool has_outgrown = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) has_outgrown |= block_sum[q] > kLargestSum;
    if (arch::any_lane(has_outgrown)) return false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) sum_[q] += block_sum[q];
    return true;
  }

  __device__ __forceinline__ float reference(int slot) const { return reference_[slot]; }

  // Brings an output accumulator, laid out by `OutMap`, to the reference of the latest block.
  template <typename OutMap>
  __device__ __forceinline__ void rescale(float (&out)[OutMap::kValues]) const {
    if (!has_moved_) return;
#pragma unroll
    for (int i = 0; i < OutMap::kValues; ++i) out[i] *= factor_[OutMap::query_slot(i)];
  }

  // Gives each query's normaliser, and writes its statistics if `head_stats` (the head's first query's) is not null.
  // `sink` points at one more logit, if there is one.
  __device__ __forceinline__ void finish(float (&normaliser)[kQueries], const ScoreScale& scale, RowStats* head_stats,
                                         int first_query, int queries, const float* sink = nullptr) const {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      float sum = Map::sum_over_keys(sum_[q]), offset = __fmul_rn(reference_[q], scale.folded), share = 1.f;
      if (sink != nullptr && *sink != -INFINITY) {
        const float peak = sum == 0.f ? *sink : fmaxf(offset, *sink);
        share = sum == 0.f ? 0.f : arch::exp2((offset - peak) * kLog2E);
        sum = fmaf(sum, share, arch::exp2((*sink - peak) * kLog2E));
        offset = peak;
      }
      const bool is_empty = sum == 0.f;
      normaliser[q] = is_empty ? 0.f : share * arch::reciprocal(sum);
      const int query = first_query + Map::lane_query() + Map::query_offset(q);
      if (head_stats != nullptr && Map::lane_key() == 0 && query < queries) {
        head_stats[query] = {is_empty ? 0.f : offset, arch::log2(sum) * kLn2};
      }
    }
  }

 private:
  // Combines this lane's values for each query, in two chains so that neither waits on the other's latency.
  template <typename Combine>
  static __device__ __forceinline__ void reduce(const float (&values)[Map::kValues], float (&result)[kQueries],
                                                Combine combine) {
    float chains[kQueries][2];
    int seen[kQueries] = {};
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const int q = Map::query_slot(i), n = seen[q]++;
      chains[q][n % 2] = n < 2 ? values[i] : combine(chains[q][n % 2], values[i]);
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) result[q] = combine(chains[q][0], chains[q][1]);
  }

  __device__ __forceinline__ void move_reference(float (&scores)[Map::kValues], const float (&largest)[kQueries],
                                                 float (&offset)[kQueries], const ScoreScale& scale) {
    bool is_huge = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const float reference = fmaxf(reference_[q], Map::max_over_keys(largest[q]));
      factor_[q] = arch::exp2((reference_[q] - reference) * scale.folded_log2);
      sum_[q] *= factor_[q];
      reference_[q] = reference;
      offset[q] = reference * scale.folded_log2;
      is_huge |= fabsf(offset[q]) > kLargestFoldedOffset;
    }
    if (!arch::any_lane(is_huge)) return;
    is_calm_ = false;
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) scores[i] -= reference_[Map::query_slot(i)];
#pragma unroll
    for (int q = 0; q < kQueries; ++q) offset[q] = 0.f;
  }

  float reference_[kQueries];  // in the units of prepared scores
  float sum_[kQueries];        // this lane's share only, until `finish`
  float factor_[kQueries];
  bool has_moved_;  // in the latest call to `exponentiate`
  bool is_fresh_;   // no block yet
  bool is_calm_;    // the next block will probably leave the references where they are
};

}  // namespace attnmux
