// The plan and the finish, at the two ends of Hopper's prefill kernel.
//
// The first block to start plans. Others wait only for that one, and for pieces that running blocks have drawn, so the
// blocks need not all run at once, nor start in any order.
#pragma once

#include "arch/decode.cuh"
#include "hopper/prefill/paged_stream.cuh"
#include "portable/prefill/finish.cuh"
#include "portable/prefill/planner.cuh"

namespace attnmux::hopper {

template <typename Tiles>
class PrefillStages {
  static constexpr int kThreads = (Tiles::kWarpgroups + 1) * arch::kWarpgroupSize;
  static constexpr int kConsumerWarps = Tiles::kWarpgroups * arch::kWarpgroupWarps;
  static constexpr int kConsumerThreads = kConsumerWarps * arch::kWarpSize;
  static constexpr int kLeavingBarrier = 14, kLastBarrier = 15;
  using Planner = portable::Planner<kThreads>;

 public:
  // For the whole block.
  template <typename Scratch>
  static __device__ __forceinline__ void plan(const PrefillArguments& args, Scratch& scratch, int& rank) {
    static_assert(sizeof(typename Planner::Storage) <= sizeof(Scratch));
    portable::prefetch_lengths(args);
    if (threadIdx.x == 0) rank = atomicAdd(&args.progress->started_blocks, 1u);
    __syncthreads();
    if (arch::uniform(rank) > 0) return portable::fetch_early(args, rank - 1, kThreads);
    Planner(args, reinterpret_cast<typename Planner::Storage&>(scratch)).run();
    if (threadIdx.x == 0) arch::release_count(&args.progress->is_planned);
    __syncthreads();
  }

  // For a whole warp.
  static __device__ __forceinline__ void await_plan(const PrefillArguments& args) {
    arch::wait_for_count(&args.progress->is_planned, 1);
  }

  // For a consumer warp that has written its part of a piece.
  static __device__ __forceinline__ void arrive(const PrefillArguments& args, const portable::PrefillTile& tile) {
    if (arch::is_elected()) arch::release_count(&args.arrivals[tile.arrivals].count);
    __syncwarp();
  }

  // For the loader warps, which may have found bad pages.
  static __device__ __forceinline__ void leave() { arch::named_barrier_arrive(kLeavingBarrier, kThreads); }

  // For the consumer warps, once no tile is left.
  static __device__ __forceinline__ void finish(const PrefillArguments& args, bool& is_last) {
    const int thread = threadIdx.x - arch::kWarpgroupSize;
    portable::fill_unowned_tokens(args, args.queues->offsets, kConsumerThreads, thread);
    merge(args);
    arch::named_barrier_sync(kLeavingBarrier, kThreads);
    if (thread == 0) {
      is_last = arch::count_arrival(&args.progress->left_blocks) == gridDim.x - 1;
      if (is_last) *args.progress = {};
      is_last = is_last && *static_cast<volatile int*>(&args.queues->has_spoilt);
    }
    arch::named_barrier_sync(kLastBarrier, kConsumerThreads);
    if (is_last) spoil(args, thread / arch::kWarpSize);
  }

 private:
  // Blocks that run out of tiles early merge what is ready while the others go on.
  static __device__ __forceinline__ void merge(const PrefillArguments& args) {
    const int pieces = args.queues->unfinished, lane = arch::lane_index();
    if (pieces == 0) return;
    // For each piece. They take a strand a lane if there are warps enough, and else two.
    const int rounds = ceil_div(args.queues->longest_share, arch::kWarpSize);
    const unsigned warps = rounds * pieces <= int(gridDim.x) * kConsumerWarps ? rounds : ceil_div(rounds, 2);
#pragma unroll 1
    while (true) {
      const unsigned share = arch::uniform(lane == 0 ? atomicAdd(&args.queues->drawn_shares, 1u) : 0);
      if (share >= pieces * warps) return;
      const portable::PrefillTile tile = args.unfinished.load(share / warps);
      const int first = share % warps * arch::kWarpSize;
      if (first >= portable::share_of(args, tile).size()) continue;
      arch::wait_for_count<256>(&args.arrivals[tile.arrivals].count, tile.pieces * kConsumerWarps);
      portable::finish_share(args, tile, false, first + lane, warps * arch::kWarpSize);
      __syncwarp();
    }
  }

  // A bad page is known only once all blocks have left, and spoils rows that any may have written.
  static __device__ __forceinline__ void spoil(const PrefillArguments& args, int warp) {
#pragma unroll 1
    for (int index = warp; index < args.queues->ends[portable::kKeyless]; index += kConsumerWarps) {
      const portable::PrefillTile tile = args.tiles.load(index);
      if (args.is_spoilt[tile.sequence]) portable::finish_share(args, tile, true, arch::lane_index(), arch::kWarpSize);
    }
  }
};

}  // namespace attnmux::hopper
