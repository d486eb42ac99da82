// Attention backward on Hopper: a pass that prepares each query block's statistics (common/backward_prepare.cuh), and
// the main kernel chained to it. There, one persistent block for each SM draws tiles of keys. It keeps their dK and dV
// in registers while the query blocks of every head in the GQA group stream by, and adds each step's share to dQ.
//
// Roles
//   warp 0, one thread      draws tickets, publishes each tile, and streams Q, its statistics and dO
//   warp 1, one thread      loads each tile's K and V
//   warps 2, 3, one thread  the clerks, who see each warpgroup's share of dQ out (backward_grad_query.cuh)
//   two maths warpgroups    backward_narrow.cuh or backward_wide.cuh
//
// Shared memory (backward_rings.cuh): K and V, rings of Q and dO, and the maths loop's scratch for dS and dQ.
//
// Barriers: each ring is a Pipe. Q and dO are released at every step, K after the tile's last dQ, and V after its last
// dP or, if dK and dV leave through it, once TMA has read them. A clerk's visit pipe is full when its warpgroup may
// send dQ, and empty when it has.
#pragma once

#include "hopper/backward_loaders.cuh"
#include "hopper/backward_narrow.cuh"
#include "hopper/backward_wide.cuh"
#include "hopper/host.h"
#include "hopper/tiles.h"

namespace attnmux::hopper {

constexpr int kBackwardThreads = (kBackwardWarpgroups + 1) * arch::kWarpgroupSize;

template <typename Element, typename Tiles>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArguments<Tiles> args) {
  auto& shared = shared_storage<BackwardRings<Tiles>>();
  if (threadIdx.x == 0) {
    arch::prefetch_map(args.query_map);
    arch::prefetch_map(args.key_map);
    arch::prefetch_map(args.value_map);
    arch::prefetch_map(args.grad_out_map);
    shared.key_pipe.init(1, kBackwardWarps);
    shared.value_pipe.init(1, kBackwardWarps);
    shared.query_pipe.init(1, kBackwardWarps);
    shared.grad_out_pipe.init(1, kBackwardWarps);
    shared.score_pipe.init(kBackwardWarps, kBackwardWarps);
    for (auto& pipe : shared.visit_pipe) pipe.init(1, arch::kWarpgroupWarps);
    shared.work.init(kBackwardWarps + 1);
    shared.visits.init(kBackwardWarpgroups);
    arch::fence_for_async_reads();
  }
  __syncthreads();
  arch::wait_for_previous_kernel();

  const int warp = arch::warp_index();
  if (warp < arch::kWarpgroupWarps) {
    arch::shrink_registers<24>();
    if (!arch::is_elected()) return;
    if (warp == 0) {
      load_query_blocks(args, shared);
      arch::let_next_kernel_start();
    } else if (warp == 1) {
      load_key_tiles(args, shared);
    } else if constexpr (Tiles::kIsWide) {
      wide_clerk(args, shared, warp - 2);
    } else {
      narrow_clerk(args, shared, warp - 2);
    }
  } else {
    arch::grow_registers<240>();
    if constexpr (Tiles::kIsWide) {
      wide_maths<Element>(args, shared, warp - arch::kWarpgroupWarps);
    } else {
      narrow_maths<Element>(args, shared, warp - arch::kWarpgroupWarps);
    }
  }
}

// Decides how the key tiles meet at dQ, and so in which order they start.
template <typename Tiles>
void plan_traffic(BackwardArguments<Tiles>& args, int kv_heads, int key_tiles, int workers) {
  const Band& band = args.band;
  const int64_t band_width = int64_t(band.highest) - band.lowest + Tiles::kQueries;
  args.has_line = args.deterministic || std::min<int64_t>(band_width, band.keys) <= Tiles::kLongestLine * Tiles::kKeys;
  // Diagonals only one query block apart are too close to keep tiles out of each other's way.
  args.is_spread = args.has_line && !args.deterministic && Tiles::kKeys > Tiles::kQueries;

  // Tiles that queue on one path should start two steps apart, so other heads take the tickets between them.
  int group_size = 1;
  if (args.has_line && !args.is_spread) {
    const Range middle = band.queries_seeing(key_tiles / 2 * Tiles::kKeys, Tiles::kKeys);
    const int64_t typical_steps = int64_t(middle.blocks(Tiles::kQueries).size()) * args.group;
    group_size = std::clamp<int64_t>(2 * workers / std::max<int64_t>(typical_steps, 1), 1, kv_heads);
  }
  args.order = TileOrder::plan(band, kv_heads, key_tiles * args.parts, workers, group_size);
}

template <typename Element, typename Tiles>
void launch_backward_tiled(const BackwardParams& params, const Launch& launch) {
  const DeviceFacts& device = device_facts(launch.device);
  const ForwardParams& forward = params.forward;
  const TensorView &query = forward.query, &key = forward.key;
  BackwardArguments<Tiles> args;
  args.query_map = tensor_map(query, Tiles::kQueries);
  args.key_map = tensor_map(key, Tiles::kKeys);
  args.value_map = tensor_map(forward.value, Tiles::kKeys);
  args.grad_out_map = tensor_map(params.grad_out, Tiles::kQueries);
  if constexpr (!Tiles::kIsWide) {
    args.grad_query_map = tensor_map(params.grad_query, kShareQueries);
    args.grad_key_map = tensor_map(params.grad_key, 16);
    args.grad_value_map = tensor_map(params.grad_value, 16);
  }
  args.grad_query = params.grad_query;
  args.grad_key = params.grad_key;
  args.grad_value = params.grad_value;
  args.band = forward.band;
  args.scale = ScoreScale::of(forward.scale);
  args.group = query.heads / key.heads;
  args.deterministic = params.deterministic;

  const int kv_heads = key.batch * key.heads, key_tiles = ceil_div(key.length, Tiles::kKeys);
  const int blocks_per_head = ceil_div(query.length, Tiles::kQueries);
  args.parts = choose_parts(args.band, kv_heads, args.group, Tiles::kQueries, Tiles::kKeys, device.multiprocessors);
  plan_traffic(args, kv_heads, key_tiles, device.multiprocessors);
  const int blocks = smaller(args.order.tiles(), device.multiprocessors);

  const auto key_sums = [&](size_t count) {
    return static_cast<float*>(launch.allocate(count * kBackwardWarps * KeySumParking<Tiles>::kBytes));
  };
  args.part_sums = args.parts > 1 ? key_sums(args.order.tiles()) : nullptr;
  args.long_sums =
      int64_t(blocks_per_head) * args.group > kLongestSumSteps<Element, Tiles> ? key_sums(blocks) : nullptr;

  const int64_t visit_counters = int64_t(query.batch) * query.heads * blocks_per_head * 2;
  const int64_t part_counters = args.parts > 1 ? kv_heads * key_tiles * kBackwardWarps : 0;
  args.workspace = decltype(args.workspace)::sized_for(forward).allocated(visit_counters + 1 + part_counters, launch);
  args.visits = reinterpret_cast<VisitCounts*>(args.workspace.counters);
  args.tickets = args.workspace.counters + visit_counters;
  args.parts_done = args.tickets + 1;

  launch_prepare<Element, Tiles::kValueDim>(params, args.workspace, {Tiles::kKeys, true, !args.has_line, {}, {}},
                                            launch);
  launch_kernel<backward_kernel<Element, Tiles>>({blocks, kBackwardThreads, sizeof(BackwardRings<Tiles>), true}, launch,
                                                 args);
  if (args.has_line) return;
  launch_kernel<backward_finish_kernel<Element, Tiles>>(
      {args.workspace.block_count, kShares<Tiles> * arch::kWarpgroupSize, 0, true}, launch, args.workspace,
      params.grad_query, forward.scale);
}

template <typename Element, int kHeadDim, int kValueDim, Flavour kFlavour>
void launch_backward(const BackwardParams& params, const Launch& launch) {
  launch_backward_tiled<Element, BackwardTiles<kHeadDim, kValueDim>>(params, launch);
}

}  // namespace attnmux::hopper
