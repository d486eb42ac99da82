// Forward's reads of a mask, in little code. `Map` is arch::QueriesAsRows, in which four lanes share two rows.
#pragma once

#include "arch/memory.cuh"
#include "common/masks/mask_words.cuh"
#include "common/scores/score_changes.cuh"

namespace attnmux::hopper {

// A row that pads the tile repeats the last.
template <typename Map>
__device__ __forceinline__ int mask_query(const ScoredHead& at, const ScoreBlock& block, int slot) {
  return smaller(block.first_query + Map::lane_query() + Map::query_offset(slot), at.band.queries - 1);
}

template <typename Map>
__device__ __forceinline__ int64_t mask_row_start(const MaskView& mask, const ScoredHead& at, const ScoreBlock& block,
                                                  int slot) {
  const unsigned query = mask_query<Map>(at, block, slot);
  return at.batch * mask.batch_stride + at.head * mask.head_stride + uint64_t(query) * unsigned(mask.query_stride);
}

// The loop walks down the keys, so this asks for the next block's entries a step before they are read.
template <typename Map>
__device__ __forceinline__ void prefetch_mask_below(const MaskView& mask, const ScoredHead& at,
                                                    const ScoreBlock& block) {
  if (mask.is_tile_mask() || block.first_key * mask.key_stride == 0) return;
  const int shift = mask.type == MaskType::Bool ? 0 : mask.type == MaskType::Element ? 1 : 2;
  const int lane = arch::not_hoisted(arch::lane_index()) % 4;
  const int64_t first = mask_row_start<Map>(mask, at, block, lane % 2) + block.first_key - block.keys;
#pragma unroll
  for (int offset = 0; offset < 512; offset += 256) {
    if (const int own = offset + lane / 2 * 128; own < block.keys << shift)
      arch::prefetch_line(static_cast<const char*>(mask.data) + (first << shift) + own);
  }
}

// A lane's entries of a float mask, where they lie.
template <typename Entry, typename Map>
class MaskEntries {
 public:
  __device__ __forceinline__ MaskEntries(const MaskView& mask, const ScoredHead& at, const ScoreBlock& block) {
    const int key = (block.first_key + arch::not_hoisted(Map::lane_key())) * mask.key_stride;
    keys_ = (at.band.keys - key) * mask.key_stride;
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      rows_[slot] = static_cast<const Entry*>(mask.data) + key + mask_row_start<Map>(mask, at, block, slot);
      arch::hide_origin(rows_[slot]);  // or each load works out its whole address again
    }
  }

  // Of a mask that is broadcast along the keys.
  __device__ __forceinline__ Entry only_entry(int slot) const { return __ldg(rows_[slot]); }

  // `Type` holds the entry of value i, or that and the next. Past the last stored key it is `other`.
  template <typename Type>
  __device__ __forceinline__ Type load(int i, Type other = {}) const {
    const int key = Map::key_offset(i);
    return key < keys_ ? __ldg(reinterpret_cast<const Type*>(rows_[Map::query_slot(i)] + key)) : other;
  }

 private:
  const Entry* rows_[2];  // at the lane's first key
  int keys_;              // from there on
};

template <typename Map>
__device__ __forceinline__ void read_mask_pairs(uint32_t (&pairs)[Map::kValues / 2], const MaskView& mask,
                                                const ScoredHead& at, const ScoreBlock& block) {
  const MaskEntries<uint16_t, Map> entries(mask, at, block);
#pragma unroll
  for (int i = 0; i < Map::kValues; i += 2) pairs[i / 2] = entries.template load<uint32_t>(i);
}

// `add` takes a range of values. The branch keeps ptxas from starting all the loads at once, which would spill.
template <typename Map, typename Add>
__device__ __forceinline__ void in_two_halves(const ScoredHead& at, const ScoreBlock& block, Add add) {
  constexpr int kHalf = Map::kValues / 2;
  add(0, kHalf);
  if (block.first_key + Map::key_offset(kHalf) < at.band.keys) add(kHalf, Map::kValues);
}

template <typename Type, typename Map>
__device__ __forceinline__ void add_mask_singly(float (&scores)[Map::kValues], const MaskView& mask,
                                                const ScoredHead& at, const ScoreBlock& block) {
  const MaskEntries<Stored<Type>, Map> entries(mask, at, block);
  Stored<Type> only[2] = {};
  if (mask.key_stride == 0) only[0] = entries.only_entry(0), only[1] = entries.only_entry(1);
  in_two_halves<Map>(at, block, [&](int begin, int end) {
#pragma unroll
    for (int i = begin; i < end; ++i) scores[i] += widen<Type>(entries.load(i, only[Map::query_slot(i)]));
  });
}

template <typename Map>
__device__ __forceinline__ void add_float32_pairs(float (&scores)[Map::kValues], const MaskView& mask,
                                                  const ScoredHead& at, const ScoreBlock& block) {
  const MaskEntries<float, Map> entries(mask, at, block);
  in_two_halves<Map>(at, block, [&](int begin, int end) {
#pragma unroll
    for (int i = begin; i < end; i += 2) {
      const float2 pair = entries.template load<float2>(i);
      scores[i] += pair.x, scores[i + 1] += pair.y;
    }
  });
}

// Which of a lane's scores a mask keeps. Bit k of a word is for the key that lies 32 * span + k past the lane's first.
template <typename Map>
class KeptKeys {
  static constexpr int kSpans = Map::key_offset(Map::kValues - 1) / 32 + 1;
  static_assert(kSpans <= 4 && Map::kQueries == 2);

 public:
  template <typename Word>
  __device__ __forceinline__ void assign(Word word) {
#pragma unroll
    for (int i = 0; i < 2 * kSpans; ++i) words_[i / 2][i % 2] = word(i / 2, i % 2);
  }

  // For a bool mask that had no pass.
  __device__ __forceinline__ void read_bools(const MaskView& mask, const ScoredHead& at, const ScoreBlock& block) {
    const int lane = arch::not_hoisted(arch::lane_index());
    const int first_key = smaller(block.first_key + lane % 4 * 32, at.band.keys - 1);
    uint32_t own[2] = {};
#pragma unroll 1
    for (int slot = mask.query_stride != 0; slot >= 0; --slot) {
      const uint8_t* row = static_cast<const uint8_t*>(mask.data) + mask_row_start<Map>(mask, at, block, slot);
      own[1] = own[0];
      own[0] = read_word<bool>(row, first_key, at.band.keys, !mask.key_stride, 0.f).kept;
    }
    __syncwarp();
    if (mask.query_stride == 0) own[1] = own[0];
    share(own);
  }

  __device__ __forceinline__ void read_intervals(const MaskView& mask, const ScoredHead& at, const ScoreBlock& block) {
    const int lane = arch::not_hoisted(arch::lane_index());
    const IntervalHead rows(mask, {}, at.batch, at.head);
    const int key = block.first_key + lane % 4 * 32;
    share({rows.bits_from(mask_query<Map>(at, block, 0), key), rows.bits_from(mask_query<Map>(at, block, 1), key)});
  }

  __device__ __forceinline__ void keep_band(const Band& band, const ScoreBlock& block) {
    const int key = block.first_key + Map::lane_key();
    assign([&](int span, int slot) {
      const int query = block.first_query + Map::lane_query() + Map::query_offset(slot);
      const int end = smaller(query + band.highest + 1, band.keys);
      return words_[span][slot] & bits_within({query + band.lowest, end}, key + 32 * span);
    });
  }

  __device__ __forceinline__ void hide_others(float (&scores)[Map::kValues]) const {
    hide_unless_kept<Map>(scores, [&](int span, int slot) { return words_[span][slot]; });
  }

 private:
  // Each of a row's four lanes has found 32 of its keys.
  __device__ __forceinline__ void share(const uint32_t (&own)[2]) {
    const int lane = arch::not_hoisted(arch::lane_index());
    assign([&](int span, int slot) { return arch::shuffle(own[slot], lane / 4 * 4 + span) >> lane % 4 * 2; });
  }

  uint32_t words_[kSpans][2];
};

// Applies all that hides scores, in one pass over them. A float mask has been added, and its cover made Whole.
template <typename Map, int kKeyAlignment, bool kReadsBools>
__device__ __forceinline__ void hide_scores(float (&scores)[Map::kValues], const ScoreChanges& changes,
                                            const ScoredHead& at, const ScoreBlock& block, Cover cover) {
  const bool is_on_edge = block.needs_mask(at.band);
  if (cover == Cover::Whole && !is_on_edge) return;
  const MaskView& mask = changes.mask;
  KeptKeys<Map> kept;
  if ((built::kMask || built::kBias) && cover == Cover::Bits) {
    const auto word = find_kept_bits<Map, kKeyAlignment>(changes, at, block);
    kept.assign(
        [&](int span, int slot) { return word(span, Map::query_offset(slot) * changes.table.bits.query_stride); });
  } else if (built::kMask && cover == Cover::Biased && mask.type == MaskType::Intervals) {
    kept.read_intervals(mask, at, block);
  } else if (built::kMask && kReadsBools && cover == Cover::Biased && mask.type == MaskType::Bool) {
    kept.read_bools(mask, at, block);
  } else {
    kept.assign([&](int, int) { return cover == Cover::Empty ? 0 : ~0u; });
  }
  if (is_on_edge) kept.keep_band(at.band, block);
  kept.hide_others(scores);
}

}  // namespace attnmux::hopper
