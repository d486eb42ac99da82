// Forward's reads of a mask where it lies. `Map` is arch::QueriesAsRows, in which four lanes share two rows.
#pragma once

#include "arch/memory.cuh"
#include "common/masks/mask_words.cuh"
#include "common/scores/score_changes.cuh"

namespace attnmux::hopper {

template <typename Map>
__device__ __forceinline__ int64_t mask_row_start(const MaskView& mask, const ScoredHead& at, const ScoreBlock& block,
                                                  int slot) {
  const unsigned query = smaller(block.first_query + Map::lane_query() + Map::query_offset(slot), at.band.queries - 1);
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

// For a bool mask that had no pass. Each of a row's lanes packs 32 of its keys.
template <typename Map>
__device__ __forceinline__ void hide_by_bools(float (&scores)[Map::kValues], const MaskView& mask, const ScoredHead& at,
                                              const ScoreBlock& block) {
  constexpr int kSpans = Map::key_offset(Map::kValues - 1) / 32 + 1;
  static_assert(kSpans <= 4 && Map::kQueries == 2);
  const int lane = arch::not_hoisted(arch::lane_index());
  const int first_key = smaller(block.first_key + lane % 4 * 32, at.band.keys - 1);
  uint32_t words[2] = {};
#pragma unroll 1
  for (int slot = mask.query_stride != 0; slot >= 0; --slot) {
    const uint8_t* row = static_cast<const uint8_t*>(mask.data) + mask_row_start<Map>(mask, at, block, slot);
    words[1] = words[0];
    words[0] = read_word<bool>(row, first_key, at.band.keys, !mask.key_stride, 0.f).kept;
  }
  __syncwarp();
  if (mask.query_stride == 0) words[1] = words[0];
  uint32_t kept[kSpans][2];
#pragma unroll
  for (int i = 0; i < 2 * kSpans; ++i)
    kept[i / 2][i % 2] = arch::shuffle(words[i % 2], lane / 4 * 4 + i / 2) >> Map::lane_key();
  hide_unless_kept<Map>(scores, [&](int span, int slot) { return kept[span][slot]; });
}

}  // namespace attnmux::hopper
