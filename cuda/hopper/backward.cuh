// Attention backward on Hopper: three kernels, each chained to the one before it.
//   prepare   row statistics for each query block, and zeros for dQ's fp32 sums (common/backward_prepare.cuh)
//   main      one persistent block for each SM draws tiles of keys. It keeps their dK and dV in registers while the
//             query blocks of every head in the GQA group stream by, and adds each step's dQ to the sums.
//   finish    scales and rounds dQ
//
// Roles in the main kernel
//   warp 0, one thread     draws tickets, publishes each tile, and streams Q, its statistics and dO
//   warp 1, one thread     loads each tile's K and V
//   two maths warpgroups   backward_narrow.cuh or backward_wide.cuh
//
// Shared memory (BackwardRings): K and V, rings of Q and dO, and the maths loop's scratch for dS.
//
// Barriers: each ring is a Pipe. Q and dO are released at every step, V after the tile's last dP, and K after its last
// dQ, so the next tile's K and V arrive while dK and dV are stored.
#pragma once

#include "hopper/backward_narrow.cuh"
#include "hopper/backward_wide.cuh"
#include "hopper/host.h"
#include "hopper/tiles.h"

namespace attnmux::hopper {

template <typename Element, typename Tiles>
__global__ void __launch_bounds__(3 * arch::kWarpgroupSize, 1)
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
    shared.work.init(kBackwardWarps + 1);
    arch::fence_for_async_reads();
  }
  __syncthreads();
  arch::wait_for_previous_kernel();

  const int warp = arch::warp_index();
  if (warp < arch::kWarpgroupWarps) {
    arch::shrink_registers<24>();
    if (warp == 0 && arch::is_elected()) {
      load_query_blocks(args, shared);
      arch::let_next_kernel_start();
    }
    if (warp == 1 && arch::is_elected()) load_key_tiles(args, shared);
  } else {
    arch::grow_registers<240>();
    if constexpr (Tiles::kIsWide) {
      wide_maths<Element>(args, shared, warp - arch::kWarpgroupWarps);
    } else {
      narrow_maths<Element>(args, shared, warp - arch::kWarpgroupWarps);
    }
  }
}

// One thread block for each query block, and one warp for each strip.
template <typename Element, typename Tiles>
__global__ void __launch_bounds__(Tiles::kHeadDim / 16 * arch::kWarpSize)
    backward_finish_kernel(const BackwardWorkspace<Tiles::kQueries, Tiles::kHeadDim> workspace,
                           const TensorView grad_query, const float scale) {
  const auto place = workspace.place_of_thread_block(grad_query.heads);
  const int strip = arch::warp_index();
  const float4* sums = grad_query_strip<Tiles>(workspace, place.index, strip) + arch::lane_index();
  arch::wait_for_previous_kernel();
  uint32_t pairs[Tiles::kQueries / 4];
#pragma unroll
  for (int i = 0; i < Tiles::kQueries / 8; ++i) {
    const float4 sum = __ldcs(sums + i * arch::kWarpSize);
    pairs[2 * i] = arch::pack<Element>(sum.x * scale, sum.y * scale);
    pairs[2 * i + 1] = arch::pack<Element>(sum.z * scale, sum.w * scale);
  }
  arch::store_rows_transposed(pairs,
                              arch::Corner::of(grad_query, place.batch, place.head, place.first_query, strip * 16));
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
  args.grad_key = params.grad_key;
  args.grad_value = params.grad_value;
  args.band = forward.band;
  args.scale = ScoreScale::of(forward.scale);
  args.group = query.heads / key.heads;

  const int kv_heads = key.batch * key.heads, key_tiles = ceil_div(key.length, Tiles::kKeys);
  args.parts = choose_parts(args.band, kv_heads, args.group, Tiles::kQueries, Tiles::kKeys, device.multiprocessors);
  const int64_t row_bytes = (Tiles::kHeadDim + Tiles::kValueDim) * sizeof(uint16_t) + Tiles::kHeadDim * sizeof(float);
  args.order = TileOrder::plan(args.band, kv_heads, key_tiles * args.parts, 1, row_bytes * query.length * args.group,
                               device.multiprocessors, device.cache_bytes);
  constexpr size_t kPartBytes = Tiles::kKeys * (Tiles::kHeadDim + Tiles::kValueDim) * sizeof(float);
  args.part_sums = args.parts > 1 ? static_cast<float*>(launch.allocate(args.order.tiles() * kPartBytes)) : nullptr;

  const int64_t query_blocks = int64_t(query.batch) * query.heads * ceil_div(query.length, Tiles::kQueries);
  const int64_t part_counters = args.parts > 1 ? kv_heads * key_tiles * kBackwardWarps : 0;
  const int64_t turn_counters = params.deterministic ? query_blocks * kBackwardWarps : 0;
  args.workspace = decltype(args.workspace)::allocate(query, 1 + part_counters + turn_counters, launch);
  args.tickets = args.workspace.counters;
  args.parts_done = args.tickets + 1;
  args.tiles_done = params.deterministic ? args.parts_done + part_counters : nullptr;

  const int blocks = args.workspace.block_count;
  launch_kernel<backward_prepare_kernel<Element, Tiles::kQueries, Tiles::kHeadDim, Tiles::kValueDim, Tiles::kKeys>>(
      {blocks, Tiles::kQueries * kPrepareLanesPerQuery}, launch, params, args.workspace, args.scale);
  launch_kernel<backward_kernel<Element, Tiles>>({smaller(args.order.tiles(), device.multiprocessors),
                                                  3 * arch::kWarpgroupSize, sizeof(BackwardRings<Tiles>), true},
                                                 launch, args);
  launch_kernel<backward_finish_kernel<Element, Tiles>>({blocks, Tiles::kHeadDim / 16 * arch::kWarpSize, 0, true},
                                                        launch, args.workspace, params.grad_query, forward.scale);
}

template <typename Element, int kHeadDim, int kValueDim>
void launch_backward(const BackwardParams& params, const Launch& launch) {
  launch_backward_tiled<Element, BackwardTiles<kHeadDim, kValueDim>>(params, launch);
}

}  // namespace attnmux::hopper
