// Attention forward on Hopper: the kernel and its roles. Persistent blocks, usually one for each SM, draw tiles of
// 64 rows a warpgroup. The loop takes two parts:
//   Loader   draws the tiles, follows their lists of keys, and fills the rings of Q, K and V (tma_loader.cuh, or
//            prefill/paged_loader.cuh)
//   Rows     knows which query and head a row is: what changes its scores, and where its result goes (head_rows.cuh,
//            or prefill/paged_rows.cuh)
//
// Roles (warp specialisation and ping-pong, as in FlashAttention-3)
//   the first warpgroup    is the Loader's
//   consumer warpgroups    start S = Q K^T for block j together with O += P V for block j-1, then take the softmax of
//                          block j. They take turns to start MMAs, so that one's softmax runs under another's MMAs.
//                          That is consumer.cuh, or compact_consumer.cuh, or for a wide O wide_consumer.cuh.
//
// Shared memory: rings.cuh, and what the parts add.
//
// Barriers: each ring is a Pipe. K is released when its scores land, V when its MMA ends, and Q after the tile's last
// scores or, if O leaves through it, by the Rows. The ping-pong is a token passed round named barriers; every warpgroup
// takes it once for each key block of the tile, also for blocks that it skips.
//
// Key blocks run from last to first, which puts a causal tile's skipped and masked blocks at its start.
#pragma once

#include "hopper/forward/compact_consumer.cuh"
#include "hopper/forward/wide_consumer.cuh"

namespace attnmux::hopper {

template <typename Tiles>
constexpr int kForwardThreads = (Tiles::kWarpgroups + 1) * arch::kWarpgroupSize;

template <typename Element, typename Tiles, typename Rows>
using Consumer = std::conditional_t<Tiles::kSplitsColumns, WideConsumer<Element, Tiles, Rows>,
                                    std::conditional_t<Tiles::kIsCompact, CompactConsumer<Element, Tiles, Rows>,
                                                       ForwardConsumer<Element, Tiles, Rows>>>;

template <typename Element, typename Tiles, template <typename, typename> class Loader,
          template <typename, typename> class Rows>
__global__ void __launch_bounds__(kForwardThreads<Tiles>, Tiles::kBlocks)
    forward_kernel(const __grid_constant__ typename Rows<Element, Tiles>::Arguments args) {
  auto& shared = shared_storage<typename Rows<Element, Tiles>::Storage>();
  Loader<Element, Tiles>::set_up(args, shared);
  const int warp = arch::warp_index();
  // A paged call's blocks also finish it, with or without a tile of their own.
  if (warp >= arch::kWarpgroupWarps) {
    const bool has_tile = Loader<Element, Tiles>::template has_first_tile<false>(args, shared);
    if (!has_tile && !Tiles::kIsPaged) return;
    arch::grow_registers<Tiles::kConsumerRegisters>();
    if (has_tile) Consumer<Element, Tiles, Rows<Element, Tiles>>(args, shared, warp - arch::kWarpgroupWarps).run();
    if constexpr (Tiles::kIsPaged) Loader<Element, Tiles>::finish(args, shared);
  } else {  // ptxas puts this branch first, among the code that a launch prefetches
    const bool has_tile = Loader<Element, Tiles>::template has_first_tile<true>(args, shared);
    if (!has_tile && !Tiles::kIsPaged) return;
    arch::shrink_registers<Tiles::kLoaderRegisters>();
    if (has_tile) Loader<Element, Tiles>::run(args, shared, warp);
    if constexpr (Tiles::kIsPaged) Loader<Element, Tiles>::leave();
  }
}

}  // namespace attnmux::hopper
