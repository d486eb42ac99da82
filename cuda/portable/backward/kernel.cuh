// Attention backward for both vendors, in three kernels.
//   prepare   row statistics for each query block, and zeros for dQ's fp32 sums (common/sums/backward_prepare.cuh)
//   main      a block keeps one tile of keys, with their dK and dV in registers, while the query blocks of every head
//             in the GQA group stream by. It adds each step's dQ to the sums.
//   finish    scales and rounds dQ (gradient_sums.cuh); also dK and dV, if few key tiles had to be cut into parts or
//             their sums were too long for an accumulator (common/sums/long_sum.cuh)
// A mask's table or a plan of packed sequences comes before them, and a mask's gradient (mask_gradient.cu) after.
//
// Roles: a team of warps owns some of the keys. Keys are the own axis of S and dP, so P and dS are the left operands of
// dV and dK as they stand. Where dK and dV would not fit one warp's registers, the team splits their columns; its warps
// then also split the queries, and trade P and dS through shared memory. dQ sums over all keys, so it reads dS from
// shared memory, and the warps share it out in pieces. All threads copy.
//
// Shared memory: K and V unless the warps hold them (key_operands.cuh), dS, P if teams trade it, and one or two stages
// of Q, dO and their statistics.
//
// Barriers: two in a step. The first says that the step's stage has arrived and that P and dS are free, the second that
// they are written. The next stage travels while dQ runs. If teams trade and there is only one stage, a third barrier
// says that it is free.
#pragma once

#include "common/sums/long_sum.cuh"
#include "portable/backward/mask_gradient.cuh"
#include "portable/backward/warp.cuh"
#include "portable/tiles.h"

namespace attnmux::portable {

template <typename Element, typename Tiles>
constexpr int kLongestSumSteps = kLongestSum<Element> / Tiles::kQueries;

template <typename Element, typename Tiles>
__device__ __forceinline__ void backward_tile(const BackwardArguments<Tiles>& args) {
  using Storage = BackwardStorage<Tiles>;
  static_assert(sizeof(Storage) <= Tiles::kSharedLimit);
  auto& shared = arch::block_storage<Storage>();

  // A tile that waits for earlier ones must know that they are running, so it takes its place in the order they start.
  unsigned tile_index = blockIdx.x;
  if (args.deterministic) {
    if (threadIdx.x == 0) shared.tile_index = atomicAdd(args.workspace.counters, 1u);
    __syncthreads();
    tile_index = arch::uniform(shared.tile_index);
  }
  if (args.schedule.template is_spare<Tiles>(tile_index)) return;
  const auto [sequence, kv_head, rank, first_slot] = args.schedule.template at<Tiles>(
      tile_index, args.key.heads, args.band, args.query.heads * args.workspace.blocks_per_head);
  const int place = unsigned(rank) / args.grad_key.parts, part = unsigned(rank) % args.grad_key.parts;
  const int key_tile = Tiles::kHasFeatures
                           ? arch::uniform(args.changes.table.tile_of_rank(sequence.index, kv_head, place, place))
                           : place;
  const int keys = sequence.band.keys - key_tile * Tiles::kKeys;
  const int tile_row = first_row<Tiles>(args.key, sequence.band.keys) + key_tile * Tiles::kKeys;
  if (threadIdx.x == 0) {
    const int flat_head = (args.schedule.template is_packed<Tiles>() ? 0 : sequence.index * args.key.heads) + kv_head;
    const bool has_place = first_slot + key_tile < args.grad_key.rows / Tiles::kKeys;
    const int64_t sums_row = args.grad_key.first_row(flat_head, part) + int64_t(first_slot + key_tile) * Tiles::kKeys;
    shared.home = {sequence.key_batch, kv_head, tile_row, has_place ? sums_row : -1, key_tile};
  }

  const auto is_flushed = [&] {
    return args.grad_key.sums != nullptr && (!Tiles::kHasFeatures || shared.home.sums_row >= 0);
  };

  // Warps that hold K have no registers for a flush inside their loop, so they start afresh for each chunk of steps.
  constexpr bool kRestarts = Tiles::kHoldsKeys;
  constexpr int kChunkSteps = kLongestSumSteps<Element, Tiles>;
  for (unsigned done = 0;; done += kChunkSteps) {
    const int row = kRestarts ? arch::uniform_not_hoisted(tile_row) : tile_row;
    const unsigned thread = kRestarts ? arch::not_hoisted(threadIdx.x) : threadIdx.x;
    KeyOperands<Tiles> operands(args, shared, sequence.key_batch, kv_head, row);
    typename KeyOperands<Tiles>::KeyCopy key_copy(args.key, sequence.key_batch, kv_head, row, thread);
    typename KeyOperands<Tiles>::ValueCopy value_copy(args.value, sequence.key_batch, kv_head, row, thread);
    operands.start(key_copy, value_copy, keys);
    Steps steps = Steps::of(args, sequence, kv_head, key_tile, part, done);
    const bool is_last = !kRestarts || steps.count <= kChunkSteps || !is_flushed();
    if (!is_last) steps.count = kChunkSteps;
    StepLoader<Tiles> loader(args, sequence, steps);
    loader.start(shared.stages[0]);
    operands.finish(key_copy, value_copy);
    loader.finish(shared.stages[0]);
    arch::wait_for_copies();

    BackwardWarp<Element, Tiles> warp(args, shared, operands, sequence, key_tile);
#pragma unroll 1
    for (int at = 0; loader.has_step(); at ^= Tiles::kStages - 1) {
      auto &stage = shared.stages[at], &next = shared.stages[at ^ (Tiles::kStages - 1)];
      const StepFacts step = loader.facts();
      warp.take_own_queries(stage, step);
      const QueryBlockHeader header = stage.block.header;  // before the stage is given up
      __syncthreads();
      warp.take_team_queries(stage);
      if constexpr (Tiles::kStages == 1 && Tiles::kTeamSize > 1) __syncthreads();
      loader.start(next);
      warp.add_grad_query(header, step);
      loader.finish(next);
      arch::wait_for_copies();
      if (!kRestarts && is_flushed() && loader.steps_left() % kChunkSteps == 0) warp.flush();
    }
    if (!is_flushed()) {
      warp.store();
    } else if constexpr (kRestarts) {
      warp.flush();
    }
    if (is_last) return;
  }
}

template <typename Element, typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, arch::occupancy_bound(Tiles::kThreads, Tiles::kBlocks))
    backward_kernel(const BackwardArguments<Tiles> args) {
  ATTNMUX_STATE_SHARED_BYTES(BackwardStorage<Tiles>);
  if constexpr (Tiles::kIsTargeted) {
    backward_tile<Element, Tiles>(args);
  } else {
    arch::trap();
  }
}

// `params` come from `by_sequence`.
template <typename Element, typename Tiles>
void launch_backward_tiled(const BackwardParams& params, const Launch& launch) {
  constexpr int kHeadDim = Tiles::kHeadDim, kValueDim = Tiles::kValueDim, kWarpSize = Tiles::kThreads / Tiles::kWarps;
  const DeviceFacts& device = device_facts(launch.device);
  const ForwardParams& forward = params.forward;
  const Features& features = forward.features;
  const TensorView &query = forward.query, &key = forward.key;
  BackwardArguments<Tiles> args{query, key, forward.value, params.grad_out};
  args.band = forward.band;
  args.scale = score_scale(forward);
  args.group = query.heads / key.heads;
  args.deterministic = params.deterministic;
  args.changes = ScoreChanges::of(forward, backward_mask_table(params, Tiles::kQueries, Tiles::kKeys, launch));
  rank_key_tiles(args.changes.table, params, launch);
  args.dropout = features.dropout;

  PackedTiles query_blocks{};
  int parts = 1, key_tiles = ceil_div(key.length, Tiles::kKeys);  // the second counts those that may be flushed
  if (features.is_packed()) {
    const PackedBackward plan = plan_packed_backward(params, {Tiles::kKeys, key.heads, 0}, Tiles::kQueries, launch);
    args.schedule.packed = plan.key_tiles, query_blocks = plan.query_blocks;
    const int longest = kLongestSumSteps<Element, Tiles> / args.group * Tiles::kQueries;
    key_tiles = leading_packed_tiles(features.packing, key.length, Tiles::kKeys, query.length, longest);
  } else {
    const int kv_heads = key.batch * key.heads, workers = device.multiprocessors * Tiles::kBlocks;
    parts = choose_parts(args.band, kv_heads, args.group, Tiles::kQueries, Tiles::kKeys, workers);
    args.schedule.dense =
        BlockOrder::plan(args.band, kv_heads, key_tiles * parts, device, Tiles::kBlocks, features.mask.data != nullptr);
  }
  const int blocks = args.schedule.blocks();
  const int64_t most_steps =
      ceil_div<int64_t>(widest_reach(args.band, Tiles::kKeys, query.length), Tiles::kQueries) * args.group;
  const bool is_flushed = key_tiles > 0 && (parts > 1 || most_steps > kLongestSumSteps<Element, Tiles>);
  const size_t flushed_tiles = features.is_packed() ? size_t(key.heads) * key_tiles : blocks;
  const auto gradient_sums = [&](const TensorView& gradient, size_t columns, float scale) {
    void* sums = is_flushed ? allocate_zeros(flushed_tiles * columns * Tiles::kKeys * sizeof(float), launch) : nullptr;
    return GradientSums{static_cast<float*>(sums), gradient, key_tiles * Tiles::kKeys, parts, scale};
  };
  args.grad_key = gradient_sums(params.grad_key, kHeadDim, forward.scale);
  args.grad_value =
      gradient_sums(params.grad_value, kValueDim, Tiles::kHasFeatures ? features.dropout.keep_scale : 1.f);
  const auto workspace = decltype(args.workspace)::sized_for(forward, Tiles::kKeys);
  const int64_t counters = params.deterministic ? 1 + int64_t(workspace.block_count) * Tiles::kWarps : 0;
  args.workspace = workspace.allocated(counters, launch);
  const int summed_per_head = features.is_packed() ? workspace.summed_blocks / query.heads : workspace.blocks_per_head;
  args.grad_query = {args.workspace.grad_query_sums, params.grad_query, summed_per_head * Tiles::kQueries, 1,
                     forward.scale};

  launch_prepare<Element, kValueDim, Tiles::kHasFeatures>(params, args.workspace,
                                                          {Tiles::kKeys, true, query_blocks, {}}, launch);
  launch_kernel<backward_kernel<Element, Tiles>>(
      {blocks, Tiles::kThreads, arch::kDynamicSharedBytes<BackwardStorage<Tiles>>}, launch, args);
  launch_finish<Element, kHeadDim>(args.grad_query, {query_blocks, Tiles::kQueries, false}, kWarpSize, launch);
  if (is_flushed) {
    const PackedSums packed{args.schedule.packed, Tiles::kKeys, true};
    launch_finish<Element, kHeadDim>(args.grad_key, packed, kWarpSize, launch);
    launch_finish<Element, kValueDim>(args.grad_value, packed, kWarpSize, launch);
  }
  launch_mask_gradient(params, launch);
}

template <typename Element, int kHeadDim, int kValueDim, FeatureSet kFeatureSet>
void launch_backward(const BackwardParams& params, const Launch& launch) {
  visit_family(device_facts(launch.device).family, [&](auto family) {
    constexpr bool kHasFeatures = kFeatureSet != FeatureSet::Plain;
    constexpr Family kFamily =
        first_alike(arch::backward_shape<kHasFeatures>, wider(kHeadDim, kValueDim), decltype(family)::value);
    using Tiles = BackwardTiles<kFamily, kHeadDim, kValueDim, kHasFeatures>;
    launch_backward_tiled<Element, std::conditional_t<kHasFeatures, WithFeatures<Tiles>, Tiles>>(by_sequence(params),
                                                                                                 launch);
  });
}

}  // namespace attnmux::portable
