// The order in which tiles are handed out, and how finely backward cuts them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/masks/band.h"

namespace attnmux {

// Maps a tile index to a head (counted across the batch) and a rank among that head's tiles; rank 0 is the longest
// tile. Heads go a group at a time, so that what they stream stays in L2, and a group goes rank by rank. Where tiles
// differ in length, the last group is large enough that the launch ends on short tiles. It may not fit L2, so it takes
// a run of ranks from each head in turn: tiles that start together share their loads.
struct TileOrder {
  int heads, ranks;
  int group_size, leading_heads;  // the heads after `leading_heads` are the last group
  int last_run;

  struct Position {
    int head, rank;
  };

  // The last group's least size, and the runs that each of its heads is cut into. More of either ends the launch more
  // evenly, and shares less through L2.
  struct Tail {
    int tiles, runs;

    static ATTNMUX_INLINE Tail modest(int workers) { return {3 * workers / 2, 4}; }
  };

  // A `group_size` above 1 keeps the tiles of a head apart, in the last group too.
  static ATTNMUX_INLINE TileOrder plan(const Band& band, int heads, int ranks, Tail tail, int group_size = 1,
                                       bool has_mask = false) {
    const int last_group = band.is_full() && !has_mask ? 0 : smaller(ceil_div(tail.tiles, ranks), heads);
    const int last_run = group_size > 1 ? 1 : ceil_div(ranks, tail.runs);
    return {heads, ranks, group_size, (heads - last_group) / group_size * group_size, last_run};
  }

  ATTNMUX_INLINE int tiles() const { return heads * ranks; }

  ATTNMUX_INLINE Position at(unsigned tile_index) const {
    if (tile_index < unsigned(leading_heads * ranks)) {
      const unsigned row = tile_index / group_size;
      return {int(row / ranks * group_size + tile_index % group_size), int(row % ranks)};
    }
    tile_index -= leading_heads * ranks;
    const unsigned round = (heads - leading_heads) * last_run, first_rank = tile_index / round * last_run;
    const unsigned run = smaller(last_run, ranks - first_rank);
    return {int(leading_heads + tile_index % round / run), int(first_rank + tile_index % round % run)};
  }
};

// Into how many parts backward cuts each key tile's steps (one step for each query block of each head in a GQA group).
// More than one only pays when there are too few key tiles to occupy the workers evenly. Costs are counted in steps.
inline int choose_parts(const Band& band, int kv_heads, int group, int block_queries, int tile_keys, int workers) {
  constexpr int kMostParts = 16, kMostTilesPerWorker = 8;
  constexpr double kTileCost = 1.5, kSpillCost = 1.0, kGatherCost = 0.7, kTailShare = 0.35;
  const int key_tiles = ceil_div(band.keys, tile_keys);
  const int64_t tiles = int64_t(kv_heads) * key_tiles;
  if (tiles * 2 > kMostTilesPerWorker * workers) return 1;

  double longest = 0, mean = 0;
  for (int tile = 0; tile < key_tiles; ++tile) {
    const double steps = double(band.queries_seeing(tile * tile_keys, tile_keys).blocks(block_queries).size()) * group;
    longest = std::max(longest, steps);
    mean += steps / key_tiles;
  }
  const auto cost = [&](int parts) {
    const double fixed = kTileCost + (parts > 1 ? kSpillCost : 0);
    // Equal tiles finish in whole waves. Unequal ones fill each other's gaps, but for a share of the longest.
    const double each = mean / parts + fixed;
    const double all = mean > 0.8 * longest ? ceil_div<int64_t>(tiles * parts, workers) * each
                                            : each * tiles * parts / workers + kTailShare * longest / parts;
    return std::max(longest / parts + fixed, all) + (parts > 1 ? kGatherCost * parts : 0);
  };
  int best = 1;
  for (int parts = 2; parts <= kMostParts && tiles * parts <= kMostTilesPerWorker * workers; ++parts) {
    if (cost(parts) < 0.97 * cost(best)) best = parts;
  }
  return best;
}

}  // namespace attnmux
