// Softcap, ALiBi, a bias by distance and attn_mask, over a fragment map (see arch/fragment_map.cuh). Each is a pass of
// its own behind a uniform branch. Forward and backward run the same passes, so they round a score alike.
#pragma once

#include "common/masks/mask_table.h"
#include "common/masks/mask_values.cuh"
#include "common/masks/tile_mask.cuh"
#include "common/scores/softcap.cuh"
#include "common/scores/softmax.cuh"

namespace attnmux {

// A kernel argument of the feature sets past Plain.
struct ScoreChanges {
  MaskView mask;
  MaskTable table;
  HeadValues slopes;
  DistanceBias distances;
  Softcap softcap;
  bool biases_every_tile;

  static ScoreChanges of(const ForwardParams& params, const MaskTable& table) {
    const Features& features = params.features;
    return {features.mask,
            table,
            features.slopes,
            features.distances,
            Softcap::of(features.softcap, params.scale),
            features.slopes.data != nullptr || features.distances.data != nullptr};
  }
};

// What is added to scores must find them scaled, so there the scale is early.
inline ScoreScale score_scale(const ForwardParams& params) {
  return params.features.changes_scores() ? ScoreScale::applied_early(params.scale) : ScoreScale::of(params.scale);
}

template <int kValues>
__device__ __forceinline__ void scale_if_early(float (&scores)[kValues], const ScoreScale& scale) {
  if (!scale.is_early) return;
#pragma unroll
  for (int i = 0; i < kValues; ++i) scores[i] = __fmul_rn(scores[i], scale.early);
}

template <FeatureSet kFeatureSet, int kValues>
__device__ __forceinline__ void scale_and_cap(float (&scores)[kValues], const ScoreScale& scale,
                                              const ScoreChanges& changes) {
  if (kFeatureSet == FeatureSet::Full && changes.softcap.is_on()) {
    changes.softcap.apply(scores);
  } else {
    scale_if_early(scores, scale);
  }
}

// `distance_of(i)` is how far value i's key lies from its query's diagonal.
template <typename Map, typename Slope, typename Distance>
__device__ __forceinline__ void add_alibi(float (&scores)[Map::kValues], Slope slope_of_slot, Distance distance_of) {
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i)
    scores[i] = fmaf(-slope_of_slot(Map::query_slot(i)), fabsf(distance_of(i)), scores[i]);
}

template <typename Map>
__device__ __forceinline__ void add_alibi(float (&scores)[Map::kValues], float slope, const Band& band,
                                          const ScoreBlock& block) {
  const float distance = block.first_key + Map::lane_key() - block.first_query - Map::lane_query() - band.diagonal;
  add_alibi<Map>(
      scores, [&](int) { return slope; },
      [&](int i) { return distance + float(Map::key_offset(i) - Map::query_offset(Map::query_slot(i))); });
}

// A lane's scores on one diagonal share a load.
template <typename Map>
__device__ __forceinline__ void add_distance_bias(float (&scores)[Map::kValues], const float* head_bias,
                                                  const Band& band, const ScoreBlock& block) {
  const int query = block.first_query + Map::lane_query();
  const float* own = head_bias + (block.first_key + Map::lane_key() - query);
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) scores[i] += own[Map::key_offset(i) - Map::query_offset(Map::query_slot(i))];
  if (block.first_query + block.queries <= band.queries) return;
  // No mask hides the rows that pad a tile, and they may have met a NaN that it hides from all others.
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    if (Map::query_offset(Map::query_slot(i)) >= band.queries - query) scores[i] = 0.f;
  }
}

// Whether values 2j and 2j + 1 are neighbouring keys of one query. They then start on an even key.
template <typename Map>
__device__ constexpr bool has_key_pairs() {
  return Map::query_slot(1) == Map::query_slot(0) && Map::key_offset(1) == Map::key_offset(0) + 1;
}

// Reads the mask where it lies. A score past the last query or key gets some other entry, and is hidden later.
template <typename Type, typename Map>
__device__ __forceinline__ void add_bias(float (&scores)[Map::kValues], const Stored<Type>* head_bias,
                                         const MaskView& mask, const Band& band, const ScoreBlock& block) {
  const int query = block.first_query + Map::lane_query(), key = block.first_key + Map::lane_key();
  const auto row = [&](const Stored<Type>* first, int i) {
    const unsigned clamped = smaller(query + Map::query_offset(Map::query_slot(i)), band.queries - 1);
    return first + uint64_t(clamped) * unsigned(mask.query_stride);
  };
  const int last_key = (band.keys - 1) * mask.key_stride;
  const bool is_paired = (reinterpret_cast<uintptr_t>(head_bias) / sizeof(Stored<Type>) | mask.query_stride) % 2 == 0;
  if constexpr (has_key_pairs<Map>()) {
    if (is_paired && block.first_key % 2 == 0 && block.first_key + block.keys - 1 <= last_key) {
#pragma unroll
      for (int i = 0; i < Map::kValues; i += 2) {
        const float2 pair = read_pair<Type>(row(head_bias + key, i) + Map::key_offset(i));
        scores[i] += pair.x, scores[i + 1] += pair.y;
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    scores[i] += widen<Type>(*row(head_bias + smaller(key + Map::key_offset(i), last_key), i));
  }
}

// The head that a fragment of scores belongs to. `batch` is Sequence::index.
struct ScoredHead {
  int batch, head;
  Band band;
};

// Bit k of `kept(span, slot)` keeps the score of that query whose key is 32 * span + k past the lane's first.
template <typename Map, typename Kept>
__device__ __forceinline__ void hide_unless_kept(float (&scores)[Map::kValues], Kept kept) {
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    const int offset = Map::key_offset(i);
    if ((kept(offset / 32, Map::query_slot(i)) >> offset % 32 & 1) == 0) scores[i] = -INFINITY;
  }
}

// A function of a span and of an offset from the lane's first row, to the word that `hide_unless_kept` wants.
// `block.first_key` is a multiple of kKeyAlignment, and its queries lie in one row of a TileMask's tiles.
template <typename Map, int kKeyAlignment>
__device__ __forceinline__ auto find_kept_bits(const ScoreChanges& changes, const ScoredHead& at,
                                               const ScoreBlock& block) {
  constexpr int kLastOffset = Map::key_offset(Map::kValues - 1), kSpans = kLastOffset / 32 + 1;
  constexpr bool kStraddles = kKeyAlignment % 32 != 0 && !(kKeyAlignment % 16 == 0 && kLastOffset < 16);
  const MaskBits& bits = changes.table.bits;
  const unsigned key = block.first_key + Map::lane_key();
  const int query = block.first_query + Map::lane_query();
  const uint32_t* first =
      bits.of_head(at.batch, at.head) + int64_t(key / 32) * bits.word_stride + query * bits.query_stride;
  // A TileMask's words may go on in another of its tiles, from the span `turn`.
  constexpr int kTileWords = TileBits::kSide / 32;
  constexpr bool kMayTurn =
      kSpans + kStraddles > 1 && (TileBits::kSide % kKeyAlignment != 0 || kSpans * 32 > kKeyAlignment);
  static_assert(kSpans + kStraddles <= kTileWords + 1);
  const int turn = kTileWords - key / 32 % kTileWords;
  int64_t jump = 0;
  if (built::kMask && bits.pooled_tiles > 0) {
    const TiledHead tiles(changes.mask, {bits.words, bits.pooled_tiles}, at.batch, at.head);
    first = tiles.words(query, key / 32, at.band.queries);
    if (kMayTurn) jump = tiles.words(query, key / 32 + turn, at.band.queries) - first - turn * TileBits::kSide;
  }
  return [=, stride = int64_t(bits.word_stride)](int span, int row) {
    const auto word = [&](int span) { return (first + span * stride + (span >= turn ? jump : 0))[row]; };
    return kStraddles ? uint32_t((uint64_t(word(span + 1)) << 32 | word(span)) >> key % 32) : word(span) >> key % 32;
  };
}

template <typename Map, int kKeyAlignment>
__device__ __forceinline__ void hide_by_bits(float (&scores)[Map::kValues], const ScoreChanges& changes,
                                             const ScoredHead& at, const ScoreBlock& block) {
  const auto word = find_kept_bits<Map, kKeyAlignment>(changes, at, block);
  if (changes.table.bits.query_stride == 0) {
    hide_unless_kept<Map>(scores, [&](int span, int) { return word(span, 0); });
  } else {
    hide_unless_kept<Map>(scores, [&](int span, int slot) { return word(span, Map::query_offset(slot)); });
  }
}

// For intervals that have no bits. Unrolled, the loop would take registers that the kernel's main one needs.
template <typename Map>
__device__ __forceinline__ void hide_by_intervals(float (&scores)[Map::kValues], const IntervalHead& rows,
                                                  const Band& band, const ScoreBlock& block) {
  const int query = block.first_query + Map::lane_query(), key = block.first_key + Map::lane_key();
#pragma unroll
  for (int first = 0; first < Map::kValues; first += 32) {
    const int count = smaller(Map::kValues - first, 32);
    uint32_t kept = 0;
#pragma unroll 1
    for (int i = first + count - 1; i >= first; --i) {
      const int row = smaller(query + Map::query_offset(Map::query_slot(i)), band.queries - 1);
      kept = kept << 1 | rows.keeps(row, key + Map::key_offset(i));
    }
#pragma unroll
    for (int i = 0; i < count; ++i) scores[first + i] = kept >> i & 1 ? scores[first + i] : -INFINITY;
  }
}

// ALiBi, and a bias by distance.
template <FeatureSet kFeatureSet, typename Map>
__device__ __forceinline__ void bias_by_position(float (&scores)[Map::kValues], const ScoreChanges& changes,
                                                 const ScoredHead& at, const ScoreBlock& block) {
  if (const HeadValues& slopes = changes.slopes; built::kAlibi && slopes.data != nullptr) {
    const float slope = slopes.data[larger(at.batch, 0) * slopes.batch_stride + at.head * slopes.head_stride];
    add_alibi<Map>(scores, slope, at.band, block);
  }
  if (const DistanceBias& bias = changes.distances; kFeatureSet == FeatureSet::Full && built::kBias && bias.data) {
    const float* head_bias = bias.data + int64_t(at.batch) * bias.batch_stride + at.head * bias.head_stride;
    add_distance_bias<Map>(scores, head_bias, at.band, block);
  }
}

// All that follows `scale_and_cap`, the band included. Without a mask, `cover` is Whole.
template <FeatureSet kFeatureSet, typename Element, typename Map, int kKeyAlignment>
__device__ __forceinline__ void bias_and_mask(float (&scores)[Map::kValues], const ScoreChanges& changes,
                                              const ScoredHead& at, const ScoreBlock& block, Cover cover) {
  bias_by_position<kFeatureSet, Map>(scores, changes, at, block);
  const MaskView& mask = changes.mask;
  if ((built::kMask || built::kBias) && cover == Cover::Bits) {
    hide_by_bits<Map, kKeyAlignment>(scores, changes, at, block);
  } else if (built::kMask && cover == Cover::Biased && mask.type == MaskType::Intervals) {
    hide_by_intervals<Map>(scores, IntervalHead(mask, {}, at.batch, at.head), at.band, block);
  } else if (built::kBias && cover == Cover::Biased && mask.type == MaskType::Float32) {
    add_bias<float, Map>(scores, mask.of_head<const float>(at.batch, at.head), mask, at.band, block);
  } else if (built::kBias && cover == Cover::Biased && mask.type == MaskType::Element) {
    add_bias<Element, Map>(scores, mask.of_head<const uint16_t>(at.batch, at.head), mask, at.band, block);
  }
  Band band = at.band;
  if (cover == Cover::Empty) band.keys = 0;
  mask_scores<Map>(scores, band, block);
}

// The low `count` bits, or none, or all.
__device__ __forceinline__ uint32_t bits_below(int count) { return (uint64_t(1) << smaller(larger(count, 0), 32)) - 1; }

// The same changes where a tile's rows are the queries of a whole GQA group (FlashAttention-3's PackGQA), so that each
// of a lane's rows has a diagonal and a slope of its own. Only the first kSlots of the map's hold rows.
template <typename Map, int kSlots = Map::kQueries>
struct PackedRowChanges {
  int diagonal[kSlots];  // the key on it
  float slope[kSlots];

  // On scaled scores. `lane_key` is that of the lane's first value.
  __device__ __forceinline__ void cap_and_bias(float (&scores)[Map::kValues], const Softcap& softcap, bool has_slopes,
                                               int lane_key) const {
    if (softcap.is_on()) softcap.apply(scores);
    if (!built::kAlibi || !has_slopes) return;
    add_alibi<Map>(
        scores, [&](int slot) { return slope[slot % kSlots]; },
        [&](int i) { return float(lane_key + Map::key_offset(i) - diagonal[Map::query_slot(i) % kSlots]); });
  }

  // Hides what lies outside the window or `keys`. Bit i of `more_kept(slot, key)` may hide key + i too.
  template <typename MoreKept>
  __device__ __forceinline__ void hide(float (&scores)[Map::kValues], const Window& window, Range keys, int lane_key,
                                       MoreKept more_kept) const {
    constexpr int kSpans = Map::key_offset(Map::kValues - 1) / 32 + 1;
    uint32_t kept[kSpans][kSlots];
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int key = lane_key + 32 * span;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const int begin = larger(diagonal[slot] - window.left, keys.begin);
        const int end = larger(smaller(diagonal[slot] + window.right + 1, keys.end), 0);
        kept[span][slot] = bits_below(end - key) & ~bits_below(begin - key) & more_kept(slot, key);
      }
    }
    hide_unless_kept<Map>(scores, [&](int span, int slot) { return slot < kSlots ? kept[span][slot % kSlots] : ~0u; });
  }
};

}  // namespace attnmux
