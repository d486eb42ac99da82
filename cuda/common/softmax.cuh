// Forward's online softmax, over a fragment map (see arch/fragment_map.cuh).
#pragma once

#include <cfloat>

#include "arch/intrinsics.cuh"
#include "common/mask.cuh"
#include "common/output_range.cuh"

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

  static ScoreScale of(float scale) {
    if (scale > 0x1p-60f && scale < 0x1p60f) return {false, 1.f, scale, scale * kLog2E, 1.f / scale};
    return applied_early(scale);
  }
  static ScoreScale applied_early(float scale) { return {true, scale, 1.f, kLog2E, 1.f}; }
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
// that outgrows it by 2^kSlack, which spares most blocks the rescaling of the output (FlashAttention-4's lazy rescale).
// More slack costs accuracy: a weight that dominates its row is then rounded, where the maximum's is exactly 1.
//
// A warp votes on which code to run, but whether a query's reference moves depends on that query alone, and every path
// gives the same bits for one that stays. So no row's result depends on another's.
template <typename Element, typename Map, int kSlack, bool kHasSpareRegister>
class OnlineSoftmax {
  static constexpr int kQueries = Map::kQueries;
  static constexpr int kShift = kHeadroom<Element>, kSumSlack = kShift - 3;
  static constexpr float kUnshift = 1 << kShift;
  // With a shift, the reference also rises when a lane's sum passes 2^kSumSlack. A row's sum, over four lanes and one
  // more block of 128 keys, then stays below 1.
  static_assert(kSlack < 16 && (kShift == 0 || (4 << kSumSlack) + (128 << kSlack) < 0.8f * kUnshift));
  static constexpr int kUnsettledBlocks = 8;  // after a move, so many do not bet on the references

 public:
  __device__ __forceinline__ void reset() {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      reference_[q] = -FLT_MAX;  // finite, so that a query with no key yet never computes -inf + inf
      sum_[q] = 0.f;
    }
  }

  // `reset` and `exponentiate` in one, for a first block, which has no output to rescale.
  __device__ __forceinline__ void start(float (&scores)[Map::kValues], const ScoreScale& scale) {
    float largest[kQueries], offset[kQueries];
    reduce(scores, largest, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int q = 0; q < kQueries; ++q) reference_[q] = Map::max_over_keys(fmaxf(largest[q], -FLT_MAX));
    unsettled_ = find_offsets(scores, offset, scale);
    weigh(scores, offset, sum_, scale);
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
      offset[q] = offset_of(q, scale);
      is_unusual |=
          (fmaf(largest[q], scale.folded_log2, -offset[q]) > kSlack - kShift) | is_huge(offset[q]) | is_full(q);
    }
    has_moved_ = arch::any_lane(is_unusual);
    unsettled_ = has_moved_ ? kUnsettledBlocks : unsettled_ - 1;
    if (has_moved_) {
      move_references(largest, scale);
      find_offsets(scores, offset, scale);
      when_moved();
    }
    float block_sum[kQueries];
    weigh(scores, offset, block_sum, scale);
#pragma unroll
    for (int q = 0; q < kQueries; ++q) sum_[q] += block_sum[q];
  }

  // A short cut for any block but the first: it bets that the references hold, looks for no maximum, and checks the
  // sums afterwards. If it returns false, nothing has changed and the block must go through `exponentiate`.
  // `when_rounded` may change the pairs.
  template <typename Action>
  __device__ __forceinline__ bool try_to_weigh(const float (&scores)[Map::kValues], uint32_t (&pairs)[Map::kValues / 2],
                                               const ScoreScale& scale, Action when_rounded) {
    if (unsettled_ > 0) return false;
    float weights[Map::kValues], block_sum[kQueries];
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      weights[i] = arch::exp2(fmaf(scores[i], scale.folded_log2, -offset_of(Map::query_slot(i), scale)));
    }
    reduce(weights, block_sum, [](float a, float b) { return a + b; });
#pragma unroll
    for (int i = 0; i < Map::kValues; i += 2) pairs[i / 2] = arch::pack<Element>(weights[i], weights[i + 1]);
    when_rounded();
    arch::pin(pairs);
    bool has_outgrown = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) has_outgrown |= (block_sum[q] > (1 << kSlack) / kUnshift) | is_full(q);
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

  // Gives each query's normaliser, times `keep_scale`, and writes its statistics if `head_stats` (the head's first
  // query's) is not null. `sink` points at one more logit, if there is one.
  __device__ __forceinline__ void finish(float (&normaliser)[kQueries], const ScoreScale& scale, float keep_scale,
                                         RowStats* head_stats, int first_query, int queries, const float* sink) const {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      float sum = Map::sum_over_keys(sum_[q]) * kUnshift, offset = __fmul_rn(reference_[q], scale.folded), share = 1.f;
      if (sink != nullptr && *sink != -INFINITY) {
        const float peak = sum == 0.f ? *sink : fmaxf(offset, *sink);
        share = sum == 0.f ? 0.f : arch::exp2((offset - peak) * kLog2E);
        sum = fmaf(sum, share, arch::exp2((*sink - peak) * kLog2E));
        offset = peak;
      }
      const bool is_empty = sum == 0.f;
      normaliser[q] = is_empty ? 0.f : share * arch::reciprocal(sum) * (kUnshift * keep_scale);
      const int query = first_query + Map::lane_query() + Map::query_offset(q);
      if (head_stats != nullptr && Map::lane_key() == 0 && query < queries) {
        head_stats[query] = {is_empty ? 0.f : offset, arch::log2(sum) * kLn2};
      }
    }
  }

 private:
  static __device__ __forceinline__ bool is_huge(float offset) { return fabsf(offset) > kLargestFoldedOffset; }

  __device__ __forceinline__ bool is_full(int q) const { return kShift > 0 && sum_[q] > 0.125f; }

  __device__ __forceinline__ float offset_of(int q, const ScoreScale& scale) const {
    if constexpr (kHasSpareRegister) return fmaf(reference_[q], scale.folded_log2, float(kShift));
    return __fmul_rn(reference_[q], scale.folded_log2) + kShift;  // an FMA takes only one constant
  }

  // The reference that this lane asks for. The margin makes sure that the cheaper checks have noticed a new one.
  __device__ __forceinline__ float wanted_reference(int q, float largest, const ScoreScale& scale) const {
    const float raised = fmaf(is_full(q) ? kSumSlack * kLn2 : 0.f, scale.inverse_folded, reference_[q]);
    return (largest - reference_[q]) * scale.folded_log2 > kSlack + 0.125f ? largest : raised;
  }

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

  __device__ __forceinline__ void move_references(const float (&largest)[kQueries], const ScoreScale& scale) {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const float reference = Map::max_over_keys(wanted_reference(q, largest[q], scale));
      factor_[q] = arch::exp2((reference_[q] - reference) * scale.folded_log2);
      sum_[q] = __fmul_rn(sum_[q], factor_[q]);
      reference_[q] = reference;
    }
  }

  // A reference that is too huge to fold is taken off the scores. Returns whether the warp has one.
  __device__ __forceinline__ bool find_offsets(float (&scores)[Map::kValues], float (&offset)[kQueries],
                                               const ScoreScale& scale) const {
    bool is_any_huge = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) is_any_huge |= is_huge(offset[q] = offset_of(q, scale));
    if (!arch::any_lane(is_any_huge)) return false;
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const int q = Map::query_slot(i);
      scores[i] -= is_huge(offset[q]) ? reference_[q] : 0.f;
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) offset[q] = is_huge(offset[q]) ? kShift : offset[q];
    return true;
  }

  static __device__ __forceinline__ void weigh(float (&scores)[Map::kValues], const float (&offset)[kQueries],
                                               float (&sum)[kQueries], const ScoreScale& scale) {
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i)
      scores[i] = arch::exp2(fmaf(scores[i], scale.folded_log2, -offset[Map::query_slot(i)]));
    reduce(scores, sum, [](float a, float b) { return a + b; });
  }

  float reference_[kQueries];  // in the units of prepared scores
  float sum_[kQueries];        // this lane's share only, until `finish`
  float factor_[kQueries];
  bool has_moved_;     // in the latest call to `exponentiate`
  int unsettled_ = 0;  // the blocks to come that will probably move a reference, or find a huge one
};

}  // namespace attnmux
