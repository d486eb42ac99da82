// Attention backward on Hopper: a pass that prepares each query block's statistics (common/sums/backward_prepare.cuh),
// and the main kernel chained to it. There, one persistent block for each SM draws tiles of keys, alone or in a pair.
// It keeps their dK and dV in registers while the query blocks of every head in the GQA group stream by, and adds each
// step's share to dQ. Small heads over few keys have a simpler kernel instead (few_keys.cuh), and heads above 256 two
// (staged/kernel.cuh).
//
// Roles (warp specialisation, as in FlashAttention-3)
//   warp 0, one thread      draws tile indices, publishes each tile, and streams Q, its statistics and dO
//   warp 1, one thread      loads each tile's K and V
//   warps 2, 3, one thread  the dQ writers, which see each warpgroup's share of dQ out (grad_query.cuh). A block of a
//                           pair needs only one, and warp 3 streams dO.
//   consumer warpgroups     narrow.cuh, wide.cuh or paired.cuh
//
// Shared memory (rings.cuh): K and V, rings of Q and dO, and the consumer loop's scratch for dS and dQ.
//
// Barriers: each ring is a Pipe. Q and dO are released at every step, K after the tile's last dQ, and V after its last
// dP or, if dK and dV leave through it, once TMA has read them. A dQ writer's turn pipe is full when its warpgroup may
// send dQ, and empty when it has. In a pair, Q, dO and dS are released to both blocks, and whoever fills one of those
// rings stays until all its slots are back.
#pragma once

#include "hopper/backward/few_keys.cuh"
#include "hopper/backward/loaders.cuh"
#include "hopper/backward/narrow.cuh"
#include "hopper/backward/paired.cuh"
#include "hopper/backward/staged/kernel.cuh"
#include "hopper/backward/wide.cuh"
#include "hopper/host.h"
#include "hopper/tiles.h"
#include "portable/backward/mask_gradient.cuh"

namespace attnmux::hopper {

template <typename Tiles>
constexpr int kBackwardThreads = (Tiles::kWarpgroups + 1) * arch::kWarpgroupSize;

template <typename Element, typename Tiles>
__global__ void __launch_bounds__(kBackwardThreads<Tiles>, 1)
    backward_kernel(const __grid_constant__ BackwardArguments<Tiles> args) {
  auto& shared = shared_storage<BackwardRings<Tiles>>();
  if (threadIdx.x == 0) {
    arch::prefetch_map(args.query_map);
    arch::prefetch_map(args.key_map);
    arch::prefetch_map(args.value_map);
    arch::prefetch_map(args.grad_out_map);
    shared.init();
    arch::fence_for_async_reads();
  }
  __syncthreads();
  if constexpr (Tiles::kIsPaired) arch::sync_pair();
  arch::wait_for_previous_kernel();

  const int warp = arch::warp_index();
  if (warp < arch::kWarpgroupWarps) {
    arch::shrink_registers<Tiles::kLoaderRegisters>();
    if (!arch::is_elected()) return;
    if (warp == 0) {
      load_query_blocks(args, shared);
    } else if (warp == 1) {
      load_key_tiles(args, shared);
    } else if constexpr (Tiles::kIsNarrow) {
      narrow_dq_writer(args, shared, warp - 2);
    } else if constexpr (Tiles::kIsPaired) {
      warp == 2 ? direct_dq_writer(args, shared, shared.turn_pipe[0]) : load_grad_outs(args, shared);
    } else {
      direct_dq_writer(args, shared, shared.turn_pipe[warp - 2]);
    }
  } else if constexpr (Tiles::kIsPaired) {
    paired_consumer<Element>(args, shared, warp - arch::kWarpgroupWarps);
  } else {
    arch::grow_registers<240>();
    if constexpr (Tiles::kIsNarrow) {
      narrow_consumer<Element>(args, shared, warp - arch::kWarpgroupWarps);
    } else {
      wide_consumer<Element>(args, shared, warp - arch::kWarpgroupWarps);
    }
  }
}

// Thread blocks, or pairs of them, that take tiles side by side.
template <typename Tiles>
int backward_workers(const Launch& launch) {
  return device_facts(launch.device).multiprocessors / Tiles::kBlocks;
}

// Decides how the key tiles meet at dQ. Returns the `group_size` of their order.
template <typename Tiles>
int plan_traffic(BackwardArguments<Tiles>& args, const Band& band, int kv_heads, int workers) {
  const int64_t band_width = int64_t(band.highest) - band.lowest + Tiles::kQueries;
  args.uses_semaphore = Tiles::kAlwaysUsesSemaphore || args.deterministic ||
                        std::min<int64_t>(band_width, band.keys) <= Tiles::most_turns(band.is_full()) * Tiles::kKeys;
  // Diagonals only one query block apart are too close to keep tiles out of each other's way, which costs each tile
  // over a step. That still beats a queue, which costs a step for each key tile once, if a block gets few tiles.
  const bool is_queue_worse = band.is_full() && 4 * int64_t(kv_heads) * args.parts < 3 * workers;
  // Short tiles with no diagonal of their own would wait for turns that other blocks have claimed but not yet reached.
  const bool is_crowded = band.keys > band.queries + Tiles::kKeys && band.queries <= 8 * Tiles::kQueries;
  args.is_spread =
      args.uses_semaphore && !args.deterministic && !is_crowded && (Tiles::kKeys > Tiles::kQueries || is_queue_worse);
  if (!args.uses_semaphore || args.is_spread) return 1;

  // Tiles that queue on one path should start two steps apart, so other heads take the tile indices between them.
  const Range middle = band.queries_seeing(ceil_div(band.keys, Tiles::kKeys) / 2 * Tiles::kKeys, Tiles::kKeys);
  const int64_t typical_steps = int64_t(middle.blocks(Tiles::kQueries).size()) * args.group;
  return std::clamp<int64_t>(2 * workers / std::max<int64_t>(typical_steps, 1), 1, kv_heads);
}

// Cuts the keys into tiles and orders them. For packed sequences, returns the plan of their query blocks.
template <typename Tiles>
PackedTiles plan_tiles(BackwardArguments<Tiles>& args, const BackwardParams& backward, const Launch& launch) {
  const ForwardParams& params = backward.forward;
  const Features& features = params.features;
  const TensorView& key = params.key;
  const int workers = backward_workers<Tiles>(launch), key_tiles = ceil_div(key.length, Tiles::kKeys);
  const int kv_heads = (features.is_packed() ? larger(features.packing.sequences, 1) : key.batch) * key.heads;
  const Band band = typical_band(params);
  args.parts = choose_parts(band, kv_heads, args.group, Tiles::kQueries, Tiles::kKeys, workers);
  const int group_size = plan_traffic(args, band, kv_heads, workers);
  args.cut_tiles = key_tiles;
  // Every query may see a few keys, such as sinks, whose tile would alone take longer than all the others.
  if (args.parts == 1 && args.changes.table.ranked != nullptr) args.parts = 8, args.cut_tiles = 2;
  args.tiles = {params.band, {}, key.heads, params.query.heads * args.workspace.blocks_per_head};
  if (!features.is_packed()) {
    const bool has_mask = features.mask.data != nullptr;
    // A group's tile streams all its heads, so there is no room in L2 for a longer tail.
    const auto tail = args.group == 1 && !has_mask ? TileOrder::Tail{2 * workers, 8} : TileOrder::Tail::modest(workers);
    args.tiles.order =
        TileOrder::plan(band, kv_heads, key_tiles + args.cut_tiles * (args.parts - 1), tail, group_size, has_mask);
    return {};
  }
  const Tiling tiling{Tiles::kKeys, key.heads, workers, group_size, args.parts};
  const PackedBackward plans = plan_packed_backward(backward, tiling, Tiles::kQueries, launch);
  args.tiles.packed = plans.key_tiles;
  return plans.query_blocks;
}

template <typename Element, typename Tiles>
void launch_backward_tiled(const BackwardParams& params, const Launch& launch) {
  const ForwardParams& forward = params.forward;
  const TensorView &query = forward.query, &key = forward.key;
  const bool is_packed = forward.features.is_packed();
  BackwardArguments<Tiles> args;
  args.query_map = tensor_map(query, Tiles::kQueries, is_packed);
  args.key_map = tensor_map(key, Tiles::kBlockKeys, is_packed);
  args.value_map = tensor_map(forward.value, Tiles::kBlockKeys, is_packed);
  args.grad_out_map = tensor_map(params.grad_out, Tiles::kQueries, is_packed);
  if constexpr (Tiles::kIsNarrow) {
    args.grad_query_map = tensor_map(params.grad_query, kShareQueries, is_packed);
    args.grad_key_map = tensor_map(params.grad_key, 16, is_packed);
    args.grad_value_map = tensor_map(params.grad_value, 16, is_packed);
  }
  args.grad_query = params.grad_query;
  args.grad_key = params.grad_key;
  args.grad_value = params.grad_value;
  args.scale = score_scale(forward);
  args.group = query.heads / key.heads;
  args.deterministic = params.deterministic;
  args.dropout = forward.features.dropout;
  args.changes = ScoreChanges::of(forward, MaskTable::in_place(forward.features.mask));
  const int64_t steps = count_steps(forward, Tiles::kQueries, Tiles::kKeys);
  if (pays_for_pass(args.changes.mask, ceil_div<int64_t>(steps, backward_workers<Tiles>(launch))))
    args.changes.table = backward_mask_table(params, Tiles::kQueries, Tiles::kKeys, launch);
  rank_key_tiles(args.changes.table, params, launch);
  args.bias = {};
  if constexpr (kSharesBias<Tiles>) {
    args.bias = copy_shared_bias<Element, BackwardBiasLayout<Tiles>>(forward, args.changes.table, &params, launch);
  }
  args.workspace = decltype(args.workspace)::sized_for(forward, Tiles::kKeys);
  const PackedTiles packed_blocks = plan_tiles(args, params, launch);
  const int tile_count = args.tiles.most_tiles(), workers = smaller(tile_count, backward_workers<Tiles>(launch));

  const auto key_sums = [&](size_t count) {
    return static_cast<float*>(launch.allocate(count * kTileWarps<Tiles> * KeySumBuffer<Tiles>::kBytes));
  };
  const int cut_parts = is_packed ? tile_count : args.tiles.order.heads * args.cut_tiles * args.parts;
  args.part_sums = args.parts > 1 ? key_sums(cut_parts) : nullptr;
  const int64_t most_steps = int64_t(ceil_div(query.length, Tiles::kQueries)) * args.group;
  args.long_sums = most_steps > kLongestSumSteps<Element, Tiles> ? key_sums(workers) : nullptr;

  const int64_t semaphore_counters = int64_t(args.workspace.block_count) * 2;
  const int64_t part_counters = args.parts > 1 ? cut_parts / args.parts * kTileWarps<Tiles> : 0;
  args.workspace = args.workspace.allocated(semaphore_counters + 1 + part_counters, launch);
  args.semaphores = reinterpret_cast<DqSemaphore*>(args.workspace.counters);
  args.tile_counter = args.workspace.counters + semaphore_counters;
  args.parts_done = args.tile_counter + 1;

  launch_prepare<Element, Tiles::kValueDim, Tiles::kHasFeatures>(
      params, args.workspace, {Tiles::kKeys, !args.uses_semaphore, packed_blocks, args.changes.table}, launch);
  launch_kernel<backward_kernel<Element, Tiles>>(
      {workers * Tiles::kBlocks, kBackwardThreads<Tiles>, sizeof(BackwardRings<Tiles>), true, Tiles::kBlocks}, launch,
      args);
  if constexpr (kSharesBias<Tiles>) {
    finish_mask_gradient<Element, BackwardBiasLayout<Tiles>>(args.bias, params, launch);
  } else if constexpr (Tiles::kHasFeatures) {
    portable::launch_mask_gradient(params, launch);
  }
  if constexpr (!Tiles::kAlwaysUsesSemaphore) {
    if (args.uses_semaphore) return;
    launch_kernel<backward_finish_kernel<Element, Tiles>>(
        {args.workspace.block_count, kShares<Tiles> * arch::kWarpgroupSize, 0, true}, launch, args.workspace,
        params.grad_query, forward.scale);
  }
}

template <typename Element, int kHeadDim, int kValueDim, FeatureSet kFeatureSet>
void launch_backward(const BackwardParams& params, const Launch& launch) {
  if constexpr (kHeadDim == 64) {
    if (suits_few_keys_kernel<Element>(params.forward, launch))
      return launch_few_keys_backward<Element, FewKeysTiles<kHeadDim, kValueDim, kFeatureSet>>(params, launch);
  }
  if constexpr (kHeadDim > 256) {
    launch_staged_backward<Element, StagedTiles<kHeadDim, kValueDim, kFeatureSet>>(params, launch);
  } else {
    launch_backward_tiled<Element, BackwardTiles<kHeadDim, kValueDim, kFeatureSet>>(by_sequence(params), launch);
  }
}

}  // namespace attnmux::hopper
