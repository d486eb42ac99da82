// Which tile each block of a launch takes.
#pragma once

#include <numeric>

#include "common/host.h"
#include "common/schedule/sequences.h"

namespace attnmux::portable {

// The most positions of one axis, which has `length`, that a tile of the other axis meets inside the band.
inline int widest_reach(const Band& band, int tile, int length) {
  return int(std::min<int64_t>(int64_t(band.highest) - band.lowest + tile, length));
}

// The row of a view at which a sequence of `length` starts. Only a kernel with features has packed ones.
template <typename Tiles>
ATTNMUX_INLINE int first_row(const TensorView& view, int length) {
  return Tiles::kHasFeatures ? view.length - length : 0;
}

// A GPU made of chiplets deals consecutive blocks to them in turn, and each has an L2 of its own. So the heads are cut
// into equal shares, one for each chiplet if they divide evenly, and each share is ordered by itself.
struct BlockOrder {
  TileOrder share;
  int shares;

  // `blocks` fit one multiprocessor.
  static BlockOrder plan(const Band& band, int heads, int ranks, const DeviceFacts& device, int blocks, bool has_mask) {
    const int shares = std::gcd(heads, device.chiplets);
    const int workers = ceil_div(device.multiprocessors * blocks, shares);
    return {TileOrder::plan(band, heads / shares, ranks, TileOrder::Tail::modest(workers), 1, has_mask), shares};
  }

  int tiles() const { return share.tiles() * shares; }

  ATTNMUX_INLINE TileOrder::Position at(unsigned tile_index) const {
    const TileOrder::Position position = share.at(tile_index / shares);
    return {int(tile_index % shares) * share.heads + position.head, position.rank};
  }
};

struct BlockWork {
  Sequence sequence;
  int head, rank;
  int first_slot;  // of a packed sequence's tiles
};

// `packed` takes the place of `dense` if it has slots.
struct Schedule {
  BlockOrder dense;
  PackedTiles packed;

  int blocks() const { return packed.slots != nullptr ? packed.most_tiles : dense.tiles(); }

  template <typename Tiles>
  ATTNMUX_INLINE bool is_packed() const {
    return Tiles::kHasFeatures && built::kVarlen && packed.slots != nullptr;
  }

  // The host can only bound the number of packed tiles.
  template <typename Tiles>
  ATTNMUX_INLINE bool is_spare(unsigned tile_index) const {
    return is_packed<Tiles>() && tile_index >= packed.tile_count();
  }

  // The last three describe a call that is not packed.
  template <typename Tiles>
  ATTNMUX_INLINE BlockWork at(unsigned tile_index, unsigned heads, const Band& band, int blocks_per_batch = 0) const {
    if (is_packed<Tiles>()) {
      const PackedTiles::Slot& slot = packed.slot(tile_index);
      const auto [head, rank] = packed.position(slot, tile_index);
      return {slot.sequence, head, rank, slot.first_slot};
    }
    const auto [flat_head, rank] = dense.at(tile_index);
    return {Sequence::of_batch(flat_head / heads, band, blocks_per_batch), int(flat_head % heads), rank, 0};
  }
};

}  // namespace attnmux::portable
