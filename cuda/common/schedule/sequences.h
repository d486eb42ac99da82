// Where a sequence lies in its tensors, and the tiles of packed sequences, which are planned on the device.
#pragma once

#include "common/params.h"
#include "common/schedule/schedule.h"

namespace attnmux {

// Makes every sequence of a packed tensor look like the last rows of a batch entry, whose index is the sequence's end
// offset. So whatever stops at a view's last row, TMA included, never sees a neighbouring sequence.
inline TensorView ending_at_offsets(TensorView tensor) {
  tensor.data -= tensor.length * tensor.row_stride;
  tensor.batch_stride = tensor.row_stride;
  tensor.batch = tensor.length + 1;
  return tensor;
}

// The parameters as kernels want them: with packed tensors seen through `ending_at_offsets`.
ForwardParams by_sequence(ForwardParams params);
BackwardParams by_sequence(BackwardParams params);

// A batch entry or a packed sequence.
struct Sequence {
  int index;                   // in the batch or among the packed ones; negative for rows that belong to none
  int query_batch, key_batch;  // its batch index in the views
  int first_block;             // in backward's workspace, for head 0
  Band band;

  static ATTNMUX_INLINE Sequence of_batch(int batch, const Band& band, int blocks_per_batch = 0) {
    return {batch, batch, batch, batch * blocks_per_batch, band};
  }

  // One of its blocks of queries, in backward's workspace.
  ATTNMUX_INLINE int block_index(int head, int block, unsigned block_queries) const {
    return first_block + head * int(ceil_div<unsigned>(band.queries, block_queries)) + block;
  }

  // The row of its first query, or key, in a view.
  ATTNMUX_INLINE int query_row(const TensorView& view) const { return view.length - band.queries; }
  ATTNMUX_INLINE int key_row(const TensorView& view) const { return view.length - band.keys; }

  // Its first query's place in an array laid out as the row statistics. `view` is any tensor of queries.
  ATTNMUX_INLINE int64_t flat_query(const TensorView& view, int head, bool is_packed) const {
    if (is_packed) return int64_t(head) * view.length + query_batch - band.queries;
    return (int64_t(query_batch) * view.heads + head) * view.length;
  }
};

// Packed sequences are joined by four more, for the queries and the keys before the first offset and after the last.
// Each of those has only queries or only keys, which gives it zeros.
constexpr int kOutsideSequences = 4;

// An upper bound on the tiles of `size` positions in all the sequences.
inline int most_packed_tiles(const Packing& packing, int tokens, int size) {
  return tokens / size + smaller(packing.sequences + kOutsideSequences, tokens);
}

// Where a packed sequence's tiles start, in an array that needs no plan: each has room for a last, partial tile.
ATTNMUX_INLINE int first_tile_slot(int first_token, int sequence, int size) { return first_token / size + sequence; }

// Sequences are sorted by their length along the other axis, to within a quarter. So this many tiles, counted from the
// first, include those of every sequence that has more than `threshold` of the `other_tokens`. What only such
// sequences need then takes memory by the token, however many short ones there are.
inline int leading_packed_tiles(const Packing& packing, int tokens, int size, int other_tokens, int threshold) {
  return smaller(most_packed_tiles(packing, tokens, size), tokens / size + other_tokens / larger(threshold / 4 * 3, 1));
}

// Hands out the tiles of packed sequences: sequence after sequence from the longest down, each in a TileOrder.
struct PackedTiles {
  // One for each tile of one head; those of a sequence are all alike.
  struct alignas(16) Slot {
    Sequence sequence;
    int first_slot;
    TileOrder order;
  };

  Slot* slots;  // null if the call is not packed, or until it is planned
  int* slot_count;
  int tiles_per_slot;
  int most_tiles;  // known to the host

  ATTNMUX_INLINE unsigned tile_count() const { return *slot_count * tiles_per_slot; }
  ATTNMUX_INLINE const Slot& slot(unsigned tile_index) const { return slots[tile_index / tiles_per_slot]; }
  ATTNMUX_INLINE TileOrder::Position position(const Slot& slot, unsigned tile_index) const {
    return slot.order.at(tile_index - slot.first_slot * tiles_per_slot);
  }
};

struct Tiling {
  int size, heads;
  int workers;
  int group_size = 1;  // see TileOrder
  int parts = 1;       // ranks for each tile
};

// The results that the main kernels leave unwritten for a sequence with no tiles.
struct PackedResults {
  TensorView of_queries, of_keys[2];  // from `ending_at_offsets`; an absent one has no heads
  float* per_query;                   // (heads, queries, floats), or null
  int floats;
};

// Forward has a plan for its queries. Backward has one for its keys too.
struct PackedPlans {
  Packing packing;
  int queries, keys;
  Tiling tilings[2];
  PackedTiles tiles[2];
  PackedResults results;
};

PackedPlans packed_forward_plans(const ForwardParams& params, const Tiling& tiling);

// Each puts one small kernel on the stream, and takes `params` from `by_sequence`. A sequence gets tiles if its offsets
// are within the tensors and not below earlier ones. If not, that is reported, and its rows are filled with NaN.
PackedTiles plan_packed_tiles(const PackedPlans& plans, const Launch& launch);

struct PackedBackward {
  PackedTiles key_tiles, query_blocks;
};
PackedBackward plan_packed_backward(const BackwardParams& params, const Tiling& key_tiling, int block_queries,
                                    const Launch& launch);

// The band of a typical sequence, for the host's heuristics.
Band typical_band(const ForwardParams& params);

}  // namespace attnmux
