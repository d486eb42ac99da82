// Which tile each block of a launch takes.
#pragma once

#include <numeric>

#include "common/host.h"
#include "common/schedule.h"

namespace attnmux::portable {

// The most positions of one axis, which has `length`, that a tile of the other axis meets inside the band.
inline int widest_reach(const Band& band, int tile, int length) {
  return int(std::min<int64_t>(int64_t(band.highest) - band.lowest + tile, length));
}

// A GPU made of chiplets deals consecutive blocks to them in turn, and each has an L2 of its own. So the heads are cut
// into equal shares, one for each chiplet if they divide evenly, and each share is ordered by itself.
struct BlockOrder {
  TileOrder share;
  int shares;

  // `blocks` fit one multiprocessor.
  static BlockOrder plan(const Band& band, int heads, int ranks, const DeviceFacts& device, int blocks) {
    const int shares = std::gcd(heads, device.chiplets);
    const int workers = ceil_div(device.multiprocessors * blocks, shares);
    return {TileOrder::plan(band, heads / shares, ranks, workers), shares};
  }

  int tiles() const { return share.tiles() * shares; }

  ATTNMUX_INLINE TileOrder::Position at(unsigned ticket) const {
    const TileOrder::Position position = share.at(ticket / shares);
    return {int(ticket % shares) * share.heads + position.head, position.rank};
  }
};

}  // namespace attnmux::portable
