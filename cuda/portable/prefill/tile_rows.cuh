// The rows of a prefill tile, over a fragment map (see arch/fragment_map.cuh): where each comes from, what changes its
// scores, and where its result goes. Both families of kernels use this.
//
// A short tile runs this code once, and each jump in it misses the instruction cache. So the rare cases branch off
// whole, and not row by row.
#pragma once

#include "common/scores/score_changes.cuh"
#include "portable/prefill/plan.h"
#include "portable/serving/mask_entries.cuh"

namespace attnmux::portable {

// Null for a row that only pads its tile. The binding has seen to it that rows of Q and O are contiguous and aligned.
__device__ __forceinline__ char* row_of(const Array<4>& tokens, const PrefillArguments& args, const PrefillTile& tile,
                                        int row) {
  const auto [query, head] = RowOwner::of(args, tile.kv_head, tile.first_row + row);
  return row < tile.rows ? tokens.at(tile.sequence, tile.first_token + query, head) : nullptr;
}

// A fragment whose first row is the tile's `first_row`.
template <typename Map>
class TileRows {
 public:
  __device__ __forceinline__ TileRows(const PrefillArguments& args, const PrefillTile& tile, int first_row)
      : args_(args), tile_(tile), first_row_(first_row) {}

  // For a tile whose scale is early.
  __device__ __forceinline__ void scale_and_bias(float (&scores)[Map::kValues], int first_key) const {
    scale_if_early(scores, ScoreScale::applied_early(tile_.scale.early));
    const bool has_slopes = args_.params.slopes.data != nullptr;
    changes(has_slopes).cap_and_bias(scores, args_.softcap, has_slopes, first_key + Map::lane_key());
  }

  // Follows `scale_and_bias`.
  template <typename Element>
  __device__ __forceinline__ void add_mask(float (&scores)[Map::kValues], int first_key) const {
    const PagedParams& params = args_.params;
    if (params.mask.data == nullptr) return;
    MaskEntries<Element, Map, Map::kQueries> entries;
#pragma unroll
    for (int slot = 0; slot < Map::kQueries; ++slot) entries.set_row(params, slot, tile_.sequence, owner_of(slot));
    entries.fetch(params, first_key);
    entries.apply(params, scores);
  }

  // For a block of kKeys that is not whole.
  template <int kKeys>
  __device__ __forceinline__ void mask(float (&scores)[Map::kValues], int first_key) const {
    const PagedParams& params = args_.params;
    const int lane_key = first_key + Map::lane_key();
    const bool has_tree = params.tree.data != nullptr && first_key + kKeys > tile_.first_diagonal;
    const auto hide = [&](bool with_tree) {
      changes(false).hide(scores, params.window, tile_.keys, lane_key,
                          [&](int slot, int key) { return with_tree ? kept_by_tree(slot, key) : ~0u; });
    };
    // One word of keys has too few jumps to pay for a second copy.
    if constexpr (kKeys <= 32) return hide(has_tree);
    has_tree ? hide(true) : hide(false);
  }

  // Writes the statistics, and gives each row's normaliser and its place: in O, or if the tile is split in the
  // pieces' sums. That is null for padding.
  template <typename Softmax>
  __device__ __forceinline__ void finish(const Softmax& softmax, const ScoreScale& scale, bool writes_stats,
                                         float (&normaliser)[Map::kQueries], char* (&places)[Map::kQueries]) const {
    const PagedParams& params = args_.params;
    const bool is_split = tile_.pieces > 1;
    const float factor = is_split ? PrefillArguments::kPieceScale : tile_.value_scale;
    float sinks[Map::kQueries];
#pragma unroll
    for (float& sink : sinks) sink = -INFINITY;
    if (arch::any_lane(!is_split && params.sinks.data != nullptr)) {
#pragma unroll
      for (int slot = 0; slot < Map::kQueries; ++slot) sinks[slot] = sink_of(params, owner_of(slot).head);
    }
    RowStats stats[Map::kQueries];
#pragma unroll
    for (int slot = 0; slot < Map::kQueries; ++slot)
      stats[slot] = softmax.finish_row(slot, normaliser[slot], scale, factor, &sinks[slot]);
    writes_stats &= Map::lane_key() == 0;
    arch::any_lane(is_split) ? place_piece(stats, writes_stats, places) : place_whole(stats, writes_stats, places);
  }

 private:
  __device__ __forceinline__ void place_piece(const RowStats (&stats)[Map::kQueries], bool writes_stats,
                                              char* (&places)[Map::kQueries]) const {
#pragma unroll
    for (int slot = 0; slot < Map::kQueries; ++slot) {
      const int64_t sum = tile_.first_sum + tile_.piece * tile_.rows + row(slot);
      const bool exists = row(slot) < tile_.rows;
      places[slot] = exists ? reinterpret_cast<char*>(args_.piece_sums + sum * args_.piece_width) : nullptr;
      if (exists && writes_stats) args_.piece_stats[sum] = stats[slot];
    }
  }

  __device__ __forceinline__ void place_whole(const RowStats (&stats)[Map::kQueries], bool writes_stats,
                                              char* (&places)[Map::kQueries]) const {
    const PagedParams& params = args_.params;
#pragma unroll
    for (int slot = 0; slot < Map::kQueries; ++slot) places[slot] = row_of(params.out, args_, tile_, row(slot));
    if (params.lse.data == nullptr) return;
#pragma unroll
    for (int slot = 0; slot < Map::kQueries; ++slot) {
      if (places[slot] == nullptr || !writes_stats) continue;
      const auto [query, head] = owner_of(slot);
      const int token = tile_.first_token + query;
      if (params.lse_is_stats) {
        *reinterpret_cast<RowStats*>(params.lse.at(tile_.sequence, token, head)) = stats[slot];
      } else {
        fp32_at(params.lse, tile_.sequence, token, head) = stats[slot].offset + stats[slot].log_sum;
      }
    }
  }

  __device__ __forceinline__ int row(int slot) const {
    return first_row_ + Map::lane_query() + Map::query_offset(slot);
  }

  // The rows that pad a tile repeat its last.
  __device__ __forceinline__ RowOwner owner_of(int slot) const {
    return RowOwner::of(args_, tile_.kv_head, tile_.first_row + smaller(row(slot), tile_.rows - 1));
  }

  __device__ __forceinline__ PackedRowChanges<Map> changes(bool with_slopes) const {
    PackedRowChanges<Map> rows;
#pragma unroll
    for (int slot = 0; slot < Map::kQueries; ++slot) {
      const auto [query, head] = owner_of(slot);
      rows.diagonal[slot] = tile_.first_diagonal + query;
      rows.slope[slot] = with_slopes ? float_at(args_.params.slopes, tile_.sequence, head) : 0.f;
    }
    return rows;
  }

  // Bit i keeps `key` + i: it comes before the new tokens, or the row's own token sees it.
  __device__ __forceinline__ uint32_t kept_by_tree(int slot, int key) const {
    const PagedParams& params = args_.params;
    const char* sees = params.tree.at(tile_.sequence, tile_.first_token + owner_of(slot).query);
    const int first = key - tile_.first_diagonal,
              end = smaller(smaller(tile_.queries, params.tree_columns), first + 32);
    uint32_t kept = bits_below(-first);
#pragma unroll 1
    for (int column = larger(first, 0); column < end; ++column)
      kept |= uint32_t(sees[column * params.tree.strides[2]] != 0) << (column - first);
    return kept;
  }

  const PrefillArguments& args_;
  const PrefillTile& tile_;
  const int first_row_;
};

}  // namespace attnmux::portable
