// Forward's online softmax, over a fragment map (see arch/fragment_map.cuh).
#pragma once

#include <cfloat>

#include "arch/intrinsics.cuh"
#include "common/masks/mask.cuh"
#include "common/sums/output_range.cuh"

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
  float early, folded, folded_log2, inverse_folded;

  static ATTNMUX_INLINE ScoreScale of(float scale) {
    if (scale > 0x1p-60f && scale < 0x1p60f) return {false, 1.f, scale, scale * kLog2E, 1.f / scale};
    return applied_early(scale);
  }
  static ATTNMUX_INLINE ScoreScale applied_early(float scale) { return {true, scale, 1.f, kLog2E, 1.f}; }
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

// Combines this lane's values for each query, in two chains so that neither waits on the other's latency.
template <typename Map, typename Combine>
__device__ __forceinline__ void reduce_rows(const float (&values)[Map::kValues], float (&result)[Map::kQueries],
                                            Combine combine) {
  float chains[Map::kQueries][2];
  int seen[Map::kQueries] = {};
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    const int q = Map::query_slot(i), n = seen[q]++;
    chains[q][n % 2] = n < 2 ? values[i] : combine(chains[q][n % 2], values[i]);
  }
#pragma unroll
  for (int q = 0; q < Map::kQueries; ++q) result[q] = combine(chains[q][0], chains[q][1]);
}

// The online softmax of FlashAttention, with a row_max that lags: it follows the true maximum only when that outgrows
// it by 2^kSlack, which spares most blocks the rescaling of the output (FlashAttention-4's lazy rescale). More slack
// costs accuracy: a weight that dominates its row is then rounded, where the maximum's is exactly 1.
//
// A warp votes on which code to run, but whether a query's row_max moves depends on that query alone, and every path
// gives the same bits for one that stays. So no row's result depends on another's.
// With kIgnoresHiddenBlocks it does not depend on the blocks in which all its weights are 0 either, and so on which
// of those its tile meets.
template <typename Element, typename Map, int kSlack, bool kHasSpareRegister, bool kIgnoresHiddenBlocks>
class OnlineSoftmax {
  static constexpr int kQueries = Map::kQueries;
  static constexpr int kShift = kHeadroom<Element>, kSumSlack = kShift - 3;
  static constexpr float kUnshift = 1 << kShift;
  // With a shift, row_max also rises when a lane's sum passes 2^kSumSlack. A row's sum, over four lanes and one
  // more block of 128 keys, then stays below 1.
  static_assert(kSlack < 16 && (kShift == 0 || (4 << kSumSlack) + (128 << kSlack) < 0.8f * kUnshift));
  static constexpr int kUnsettledBlocks = 32;  // after a move or a lost bet, so many do not bet that row_max holds

 public:
  __device__ __forceinline__ void reset() {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      row_max_[q] = -FLT_MAX;  // finite, so that a query with no key yet never computes -inf + inf
      row_sum_[q] = 0.f;
    }
  }

  // `reset` and `exponentiate` in one, for a first block, which has no output to rescale. Tiles tend to be
  // alike, so with `remembers` one is as unsettled as the last was at its end.
  __device__ __forceinline__ void start(float (&scores)[Map::kValues], const ScoreScale& scale, bool remembers) {
    float block_max[kQueries], offset[kQueries];
    reduce_rows<Map>(scores, block_max, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int q = 0; q < kQueries; ++q) row_max_[q] = Map::max_over_keys(fmaxf(block_max[q], -FLT_MAX));
    unsettled_ = larger(find_offsets(scores, offset, scale), remembers ? unsettled_ : 0);
    exp_and_sum(scores, offset, row_sum_, scale);
  }

  // Turns prepared scores into unnormalised weights, in place. Call `rescale` before O += P V.
  __device__ __forceinline__ void exponentiate(float (&scores)[Map::kValues], const ScoreScale& scale) {
    exponentiate(scores, scale, [] {});
  }

  // The same where it may be the first block since `reset`, which is then as `start`.
  __device__ __forceinline__ void exponentiate(float (&scores)[Map::kValues], const ScoreScale& scale, bool is_first,
                                               bool remembers) {
    const int before = remembers ? unsettled_ : 0;
    const bool is_huge = exponentiate(scores, scale, [] {});
    if (is_first) has_moved_ = false, unsettled_ = larger(is_huge, before);
  }

  // A loop whose output is at rest can `rescale` in `when_moved`; no branch then parts the weights from their MMA.
  // Returns whether a row_max is too huge to fold.
  template <typename Action>
  __device__ __forceinline__ bool exponentiate(float (&scores)[Map::kValues], const ScoreScale& scale,
                                               Action when_moved) {
    float block_max[kQueries], offset[kQueries];
    reduce_rows<Map>(scores, block_max, [](float a, float b) { return fmaxf(a, b); });
    bool is_unusual = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      offset[q] = offset_of(q, scale);
      is_unusual |=
          (fmaf(block_max[q], scale.folded_log2, -offset[q]) > kSlack - kShift) | is_huge(offset[q]) | is_full(q);
    }
    has_moved_ = arch::any_lane(is_unusual);
    unsettled_ = has_moved_ ? kUnsettledBlocks : unsettled_ - 1;
    bool is_any_huge = false;
    if (has_moved_) {
      raise_maxima(block_max, scale);
      is_any_huge = find_offsets(scores, offset, scale);
      when_moved();
    }
    float block_sum[kQueries];
    exp_and_sum(scores, offset, block_sum, scale);
#pragma unroll
    for (int q = 0; q < kQueries; ++q) row_sum_[q] += block_sum[q];
    return is_any_huge;
  }

  // The same with no branch on whether a row_max moves, which is faster where one often does. Call `always_rescale`.
  __device__ __forceinline__ void track(float (&scores)[Map::kValues], const ScoreScale& scale) {
    float block_max[kQueries], offset[kQueries], block_sum[kQueries];
    reduce_rows<Map>(scores, block_max, [](float a, float b) { return fmaxf(a, b); });
    raise_maxima(block_max, scale);
    bool is_unusual = find_offsets(scores, offset, scale);
    exp_and_sum(scores, offset, block_sum, scale);
#pragma unroll
    for (int q = 0; q < kQueries; ++q) row_sum_[q] += block_sum[q], is_unusual |= factor_[q] != 1.f;
    unsettled_ = arch::any_lane(is_unusual) ? kUnsettledBlocks : unsettled_ - 1;
  }

  __device__ __forceinline__ bool is_unsettled() const { return unsettled_ > 0; }

  // A short cut for any block but the first: it bets that row_max holds, looks for no maximum, and checks the
  // sums afterwards. If it returns false, no row has changed and the block must go through `exponentiate`.
  // `when_rounded` may change the pairs.
  template <typename Action>
  __device__ __forceinline__ bool try_exponentiate(const float (&scores)[Map::kValues],
                                                   uint32_t (&pairs)[Map::kValues / 2], const ScoreScale& scale,
                                                   Action when_rounded) {
    if (is_unsettled()) return false;
    float weights[Map::kValues], block_sum[kQueries];
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      weights[i] = arch::exp2(fmaf(scores[i], scale.folded_log2, -offset_of(Map::query_slot(i), scale)));
    }
    reduce_rows<Map>(weights, block_sum, [](float a, float b) { return a + b; });
#pragma unroll
    for (int i = 0; i < Map::kValues; i += 2) pairs[i / 2] = arch::pack<Element>(weights[i], weights[i + 1]);
    when_rounded();
    arch::pin(pairs);
    bool has_outgrown = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) has_outgrown |= (block_sum[q] > (1 << kSlack) / kUnshift) | is_full(q);
    if (arch::any_lane(has_outgrown)) {
      unsettled_ = kUnsettledBlocks;  // a sum can outgrow a row_max that no score moves, and then in every block
      return false;
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) row_sum_[q] += block_sum[q];
    has_moved_ = false;
    return true;
  }

  __device__ __forceinline__ float row_max(int slot) const { return row_max_[slot]; }
  __device__ __forceinline__ float row_sum(int slot) const { return row_sum_[slot]; }

  // In place of `exponentiate`, for a lane that is given the weights, and the state that they left, by another.
  __device__ __forceinline__ void follow(const float (&row_max)[kQueries], const float (&row_sum)[kQueries],
                                         const ScoreScale& scale) {
    bool has_moved = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      has_moved |= row_max[q] != row_max_[q];
      factor_[q] = arch::exp2((row_max_[q] - row_max[q]) * scale.folded_log2);
      row_max_[q] = row_max[q], row_sum_[q] = row_sum[q];
    }
    has_moved_ = arch::any_lane(has_moved);
  }

  // Brings an output accumulator, laid out by `OutMap`, to the row_max of the latest block.
  template <typename OutMap>
  __device__ __forceinline__ void rescale(float (&out)[OutMap::kValues]) const {
    if (has_moved_) always_rescale<OutMap>(out);
  }

  template <typename OutMap>
  __device__ __forceinline__ void always_rescale(float (&out)[OutMap::kValues]) const {
#pragma unroll
    for (int i = 0; i < OutMap::kValues; ++i) out[i] *= factor_[OutMap::query_slot(i)];
  }

  // Gives a query's statistics, and its normaliser times `keep_scale`. `sink` points at one more logit, if there is
  // one.
  __device__ __forceinline__ RowStats finish_row(int q, float& normaliser, const ScoreScale& scale, float keep_scale,
                                                 const float* sink) const {
    float sum = Map::sum_over_keys(row_sum_[q]) * kUnshift, offset = __fmul_rn(row_max_[q], scale.folded), share = 1.f;
    if (sink != nullptr && *sink != -INFINITY) {
      const float with_sink = sum == 0.f ? *sink : fmaxf(offset, *sink);
      share = sum == 0.f ? 0.f : arch::exp2((offset - with_sink) * kLog2E);
      sum = fmaf(sum, share, arch::exp2((*sink - with_sink) * kLog2E));
      offset = with_sink;
    }
    const bool is_empty = sum == 0.f;
    normaliser = is_empty ? 0.f : share * arch::reciprocal(sum) * (kUnshift * keep_scale);
    return {is_empty ? 0.f : offset, arch::log2(sum) * kLn2};
  }

  // The same for all the queries of one head. It writes `restate(statistics, slot)` if `head_stats` (the head's first
  // query's) is not null.
  template <typename Restate>
  __device__ __forceinline__ void finish(float (&normaliser)[kQueries], const ScoreScale& scale, float keep_scale,
                                         RowStats* head_stats, int first_query, int queries, const float* sink,
                                         Restate restate) const {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const RowStats stats = restate(finish_row(q, normaliser[q], scale, keep_scale, sink), q);
      const int query = first_query + Map::lane_query() + Map::query_offset(q);
      if (head_stats != nullptr && Map::lane_key() == 0 && query < queries) head_stats[query] = stats;
    }
  }

 private:
  static __device__ __forceinline__ bool is_huge(float offset) { return fabsf(offset) > kLargestFoldedOffset; }

  __device__ __forceinline__ bool is_full(int q) const { return kShift > 0 && row_sum_[q] > 0.125f; }

  __device__ __forceinline__ float offset_of(int q, const ScoreScale& scale) const {
    if constexpr (kHasSpareRegister) return fmaf(row_max_[q], scale.folded_log2, float(kShift));
    return __fmul_rn(row_max_[q], scale.folded_log2) + kShift;  // an FMA takes only one constant
  }

  // The row_max that this lane asks for. The margin makes sure that the cheaper checks have noticed a new one.
  __device__ __forceinline__ float wanted_max(int q, float block_max, const ScoreScale& scale) const {
    const float lead = (block_max - row_max_[q]) * scale.folded_log2;
    const bool must_rise = is_full(q) && (!kIgnoresHiddenBlocks || lead > -150.f);
    const float raised = fmaf(must_rise ? kSumSlack * kLn2 : 0.f, scale.inverse_folded, row_max_[q]);
    return lead > kSlack + 0.125f ? block_max : raised;
  }

  __device__ __forceinline__ void raise_maxima(const float (&block_max)[kQueries], const ScoreScale& scale) {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const float row_max = Map::max_over_keys(wanted_max(q, block_max[q], scale));
      factor_[q] = arch::exp2((row_max_[q] - row_max) * scale.folded_log2);
      row_sum_[q] = __fmul_rn(row_sum_[q], factor_[q]);
      row_max_[q] = row_max;
    }
  }

  // A row_max that is too huge to fold is taken off the scores. Returns whether the warp has one.
  __device__ __forceinline__ bool find_offsets(float (&scores)[Map::kValues], float (&offset)[kQueries],
                                               const ScoreScale& scale) const {
    bool is_any_huge = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) is_any_huge |= is_huge(offset[q] = offset_of(q, scale));
    if (!arch::any_lane(is_any_huge)) return false;
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const int q = Map::query_slot(i);
      scores[i] -= is_huge(offset[q]) ? row_max_[q] : 0.f;
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) offset[q] = is_huge(offset[q]) ? kShift : offset[q];
    return true;
  }

  static __device__ __forceinline__ void exp_and_sum(float (&scores)[Map::kValues], const float (&offset)[kQueries],
                                                     float (&sum)[kQueries], const ScoreScale& scale) {
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i)
      scores[i] = arch::exp2(fmaf(scores[i], scale.folded_log2, -offset[Map::query_slot(i)]));
    reduce_rows<Map>(scores, sum, [](float a, float b) { return a + b; });
  }

  float row_max_[kQueries];  // in the units of prepared scores
  float row_sum_[kQueries];  // this lane's share only, until `finish`
  float factor_[kQueries];
  bool has_moved_;     // at the latest block
  int unsettled_ = 0;  // the blocks to come that will probably move a row_max, or find a huge one
};

}  // namespace attnmux
