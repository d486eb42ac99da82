// The order in which tiles are handed out, and how finely backward cuts them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/band.h"

namespace attnmux {

// Maps a ticket to a head (counted across the batch) and a rank among that head's tiles; rank 0 is the longest tile.
// Heads are taken in groups whose streamed operands stay in L2, and a group goes rank by rank, so that the launch ends
// on short tiles. The group that is short of heads goes first for the same reason.
struct TileOrder {
  int heads, ranks;
  int group_size;

  struct Position {
    int head, rank;
  };

  // `sharing` consecutive heads stream the same `streamed_bytes`.
  static TileOrder plan(const Band& band, int heads, int ranks, int sharing, int64_t streamed_bytes, int workers,
                        int64_t cache_bytes) {
    if (band.is_full()) return {heads, ranks, 1};
    // A few tiles for each worker are enough to even out the end; a larger group only costs cache hits.
    const int64_t enough = ceil_div<int64_t>(kTilesPerWorker * workers, int64_t(ranks) * sharing);
    const int64_t fitting = std::max<int64_t>(cache_bytes / 2 / streamed_bytes, 1);
    return {heads, ranks, int(std::min<int64_t>(std::min(enough, fitting) * sharing, heads))};
  }

  ATTNMUX_INLINE int tiles() const { return heads * ranks; }

  ATTNMUX_INLINE Position at(unsigned ticket) const {
    const unsigned odd_heads = unsigned(heads) % group_size;
    if (ticket < odd_heads * ranks) return {int(ticket % odd_heads), int(ticket / odd_heads)};
    ticket -= odd_heads * ranks;
    const unsigned row = ticket / group_size;
    return {int(odd_heads + row / ranks * group_size + ticket % group_size), int(row % ranks)};
  }

 private:
  static inline int kTilesPerWorker = 3;
};

// Into how many parts backward cuts each key tile's steps (one step for each query block of each head in a GQA group).
// More than one only pays when there are too few key tiles to occupy the workers evenly. Costs are counted in steps.
inline int choose_parts(const Band& band, int kv_heads, int group, int block_queries, int tile_keys, int workers) {
  constexpr int kMostParts = 16, kMostTilesPerWorker = 6;
  constexpr double kTileCost = 1.5, kSpillCost = 1.0, kGatherCost = 0.7;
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
    // Equal tiles finish in whole waves; unequal ones fill each other's gaps.
    const double waves =
        mean > 0.8 * longest ? ceil_div<int64_t>(tiles * parts, workers) : 1.1 * tiles * parts / workers;
    return std::max(longest / parts + fixed, waves * (mean / parts + fixed)) + (parts > 1 ? kGatherCost * parts : 0);
  };
  int best = 1;
  for (int parts = 2; parts <= kMostParts && tiles * parts <= kMostTilesPerWorker * workers; ++parts) {
    if (cost(parts) < 0.95 * cost(best)) best = parts;
  }
  return best;
}

}  // namespace attnmux
