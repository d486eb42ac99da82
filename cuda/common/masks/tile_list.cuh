// Which tiles of one axis a tile of the other meets: those of the band, or those that a mask's table lists.
#pragma once

#include "common/masks/mask_table.h"
#include "common/schedule/sequences.h"

namespace attnmux {

struct KeyTile {
  int first_key;
  int rows;  // that may be read from there on
  Cover cover;
};

// Forward's list, as one range of positions. A position is a key, unless the tiles are listed. Then the positions are
// those of the listed tiles, laid end to end.
template <int kKeys, bool kMayBeListed>
class KeyTiles {
 public:
  // `in_band` are the keys that the tile's queries see. Its first tile starts on the first of them.
  __device__ __forceinline__ KeyTiles(const MaskTable& table, const Sequence& sequence, int head, int query_tile,
                                      Range in_band)
      : positions_(in_band), keys_(sequence.band.keys), table_(&table) {
    if (!kMayBeListed || table.lists == nullptr) return;
    list_ = table.list_at_queries(sequence.index, head, query_tile);
    positions_ = {0, *table.count_at_queries(sequence.index, head, query_tile) * kKeys};
  }

  explicit __device__ __forceinline__ KeyTiles(Range keys) : positions_(keys), keys_(keys.end) {}

  __device__ __forceinline__ Range positions() const { return positions_; }

  // Nothing is read from `end` on.
  __device__ __forceinline__ KeyTile at(int position, int end) const {
    if (list_ == nullptr || position >= end) return {position, end - position, unlisted()};
    const MaskTile& tile = list_[unsigned(position) / kKeys];
    return {tile.index * kKeys, keys_ - tile.index * kKeys, tile.cover};
  }

  // For a loop whose tiles all start on multiples of kKeys: the one at `place` times that.
  __device__ __forceinline__ MaskTile whole_tile(int place) const {
    return list_ == nullptr ? MaskTile{place, unlisted()} : list_[place];
  }

 private:
  __device__ __forceinline__ Cover unlisted() const { return kMayBeListed ? table_->unlisted : Cover::Whole; }

  Range positions_;
  int keys_;
  const MaskTable* table_ = nullptr;
  const MaskTile* list_ = nullptr;
};

// Backward's list: the blocks of queries that see a tile of keys, or with a list the places in it.
struct QueryTiles {
  Range places;
  const MaskTile* list;

  template <typename Tiles>
  static __device__ __forceinline__ QueryTiles of(const MaskTable& table, const Sequence& sequence, int kv_head,
                                                  int key_tile) {
    if (Tiles::kHasFeatures && table.lists != nullptr) {
      return {{0, *table.count_at_keys(sequence.index, kv_head, key_tile)},
              table.list_at_keys(sequence.index, kv_head, key_tile)};
    }
    return {sequence.band.queries_seeing(key_tile * Tiles::kKeys, Tiles::kKeys).blocks(Tiles::kQueries), nullptr};
  }
};

}  // namespace attnmux
