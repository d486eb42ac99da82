// What a pass over an attn_mask tells the kernels: which tiles hold anything, and how to mask each.
#pragma once

#include "common/params.h"

namespace attnmux {

enum class Cover : int {
  Empty,   // every score is hidden
  Whole,   // none is changed
  Bits,    // some are hidden, as the mask's bits say
  Biased,  // the mask itself must be read
};

// Bit k of a word keeps the score of key 32 * word + k. Words and queries are padded to whole tiles, with one spare
// word; padding, and words outside the band, hold anything. A stride is 0 along an axis that the mask broadcasts.
//
// A TileMask of tiles needs none written. Its own are read where they lie, by way of its table.
struct MaskBits {
  uint32_t* words;  // null if the mask itself must be read
  int64_t batch_stride, head_stride;
  int word_stride, query_stride;  // the second is 0 or 1
  int pooled_tiles;               // 0 unless the words are a TileMask's

  ATTNMUX_INLINE uint32_t* of_head(int batch, int head) const {
    return words + batch * batch_stride + head * head_stride;
  }
};

// What the pass has found in a tile. Threads only ever store 1 in the flags, so they need no atomics.
struct alignas(8) MaskCell {
  uint8_t keeps, hides, biases;
  uint8_t has_low;  // an entry that hides its score only if the whole strip allows
  int place;

  ATTNMUX_INLINE Cover cover() const {
    return biases ? Cover::Biased : !keeps ? Cover::Empty : hides ? Cover::Bits : Cover::Whole;
  }
};

struct alignas(16) MaskTile {
  int index;  // along the list's axis
  Cover cover;
  int place, contributors;  // backward only: among the key tiles that are listed with this block of queries
};

// A list for each tile of queries (forward) or of keys (backward): the tiles that it meets inside the band and that are
// not empty, in ascending order. Backward's count KV heads: there a cover holds for every head of the GQA group.
struct MaskTable {
  MaskBits bits;
  MaskTile* lists;                // null when there is no mask, or they would outgrow the inputs
  Cover unlisted = Cover::Whole;  // with no lists, the cover of every tile in the band
  int* counts;                    // of each tile of queries, then for backward of each tile of keys
  MaskCell* cells;                // (planes, query tiles, key tiles); null with no lists
  int query_tiles, key_tiles;
  int batches, heads;  // 1 where the mask is broadcast
  int* ranked;  // for each plane, the tiles that have lists, the longest first; null where their own order will do

  // With no pass, every tile reads the mask where it lies.
  static MaskTable in_place(const MaskView& mask) {
    MaskTable table{};
    if (mask.data != nullptr) table.unlisted = Cover::Biased;
    return table;
  }

  bool had_pass() const { return lists != nullptr || bits.words != nullptr; }
  ATTNMUX_INLINE int64_t plane(int batch, int head) const {
    return int64_t(batches > 1 ? batch : 0) * heads + (heads > 1 ? head : 0);
  }
  // Of a tile inside the band.
  ATTNMUX_INLINE Cover cover(int batch, int head, int query_tile, int key_tile) const {
    return lists ? cells[(plane(batch, head) * query_tiles + query_tile) * key_tiles + key_tile].cover() : unlisted;
  }
  ATTNMUX_INLINE int tile_of_rank(int batch, int head, int rank, int unranked) const {
    return built::kMask && ranked != nullptr ? ranked[plane(batch, head) * (query_tiles + key_tiles) + rank] : unranked;
  }
  ATTNMUX_INLINE int* count_at_queries(int batch, int head, int tile) const {
    return counts + plane(batch, head) * (query_tiles + key_tiles) + tile;
  }
  ATTNMUX_INLINE int* count_at_keys(int batch, int kv_head, int tile) const {
    return count_at_queries(batch, kv_head, query_tiles + tile);
  }
  ATTNMUX_INLINE MaskTile* list_at_queries(int batch, int head, int tile) const {
    return lists + (plane(batch, head) * query_tiles + tile) * key_tiles;
  }
  ATTNMUX_INLINE MaskTile* list_at_keys(int batch, int kv_head, int tile) const {
    return lists + (plane(batch, kv_head) * key_tiles + tile) * query_tiles;
  }
};

constexpr int kMostTileQueries = 256;

// Of the whole call, if it skipped no tile.
inline int64_t count_steps(const ForwardParams& params, int tile_queries, int tile_keys) {
  const int64_t heads = int64_t(params.query.batch) * params.query.heads;
  return heads * ceil_div(params.band.queries, tile_queries) * ceil_div(params.band.keys, tile_keys);
}

// A block with only a few steps reads floats where they lie sooner than a pass could classify them. Only Hopper's
// forward has the registers to read bools so.
inline bool pays_for_pass(const MaskView& mask, int64_t steps, bool reads_bools = false) {
  const int most_steps_in_place = mask.is_float() ? 16 : reads_bools && mask.type == MaskType::Bool ? 4 : -1;
  return mask.data != nullptr && steps > most_steps_in_place;
}

// These read the mask afresh, at its own size, and give an empty table if there is none. `tile_keys` is a multiple
// of 16.
MaskTable forward_mask_table(const ForwardParams& params, int tile_queries, int tile_keys, const Launch& launch);
MaskTable backward_mask_table(const BackwardParams& params, int tile_queries, int tile_keys, const Launch& launch);

// A TileMask's long lists may lie anywhere, and one that starts late leaves the rest of the GPU waiting.
void rank_query_tiles(MaskTable& table, const ForwardParams& params, const Launch& launch);
void rank_key_tiles(MaskTable& table, const BackwardParams& params, const Launch& launch);

}  // namespace attnmux
