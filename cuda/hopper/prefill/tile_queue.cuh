// Brings the plan's tiles to a block's shared memory, with no role waiting for global memory.
#pragma once

#include "hopper/pipe.cuh"
#include "portable/prefill/plan.h"

namespace attnmux::hopper {

using portable::PrefillTile;

// What a role keeps in registers. The rest of the tile stays in its slot.
struct PagedWork {
  int slot;
  Range key_blocks;
  Range unchanged;    // the blocks whose scores need nothing done
  int has_own_rows;   // for this consumer warpgroup
  float folded_log2;  // of its scale
};

// A WorkQueue whose slots outlast their barriers: a role may use a tile until it takes the next but one.
class PlannedTiles {
 public:
  using Work = PagedWork;
  using At = Cursor<2>;

  __device__ __forceinline__ void init(int readers) { pipe_.init(arch::kWarpSize, readers); }

  // For a whole warp. A negative index says that the work has run out.
  __device__ __forceinline__ void publish(const At& at, const portable::TileStore& store, int index) {
    const int lane = arch::not_hoisted(threadIdx.x) % arch::kWarpSize;
    pipe_.wait_until_empty(at);
    if (lane < store.kVectors) {
      arch::ChunkCopies<1>().start(0, reinterpret_cast<uint4*>(&tiles_[slot_of(at)]) + lane, store.at(index, lane),
                                   index >= 0);
    }
    pipe_.full(at).arrive_when_copied();
    __syncwarp();
  }

  __device__ __forceinline__ bool has_first() {
    pipe_.wait_until_full({});
    return arch::any_lane(tiles_[0].blocks.size() > 0);
  }

  __device__ __forceinline__ Work take_as_warp(At& at) {
    pipe_.wait_until_full(at);
    const auto same = [](Range range) { return Range{arch::uniform(range.begin), arch::uniform(range.end)}; };
    const PrefillTile& tile = tiles_[slot_of(at)];
    const Work work{slot_of(at), same(tile.blocks), same(tile.scale.is_early ? Range{} : tile.whole),
                    arch::uniform(tile.rows > int(threadIdx.x / arch::kWarpgroupSize - 1) * 64),
                    __int_as_float(arch::uniform(__float_as_int(tile.scale.folded_log2)))};
    pipe_.release(at);
    return work;
  }

  __device__ __forceinline__ const PrefillTile& operator[](const Work& work) const {
    return tiles_[arch::not_hoisted(work.slot)];
  }

 private:
  static __device__ __forceinline__ int slot_of(const At& at) { return 2 * at.parity() + at.stage(); }

  PrefillTile tiles_[4];
  Pipe<2> pipe_;
};

}  // namespace attnmux::hopper
