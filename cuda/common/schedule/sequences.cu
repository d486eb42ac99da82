// Plans the tiles of packed sequences. One block does it all, with a counting sort by length.
#include "common/schedule/sequences.h"

#include "common/host.h"
#include "common/schedule/packed_plan.cuh"

namespace attnmux {
namespace {

constexpr int kThreads = 256;

template <int kPlans>
__global__ void __launch_bounds__(kThreads) plan_packed_kernel(const PackedPlans plans) {
  static_assert(kPlans * kLengthClasses <= kThreads);
  __shared__ Ends run_ends[kThreads];
  __shared__ int class_tiles[kPlans * kLengthClasses], class_next[kPlans * kLengthClasses];
  const int thread = threadIdx.x, count = plans.packing.sequences + kOutsideSequences, run = ceil_div(count, kThreads);
  const Range own{smaller(thread * run, count), smaller((thread + 1) * run, count)};

  Ends farthest{}, own_start{};
  for (int ordinal = own.begin; ordinal < own.end; ++ordinal) farthest = farthest.at_least(ends_of(plans, ordinal));
  run_ends[thread] = farthest;
  if (thread < kPlans * kLengthClasses) class_tiles[thread] = 0;
  __syncthreads();
  for (int other = 0; other < (own.size() > 0 ? thread : 0); ++other) own_start = own_start.at_least(run_ends[other]);

  // Calls `visit(plan, tiles, class)` for each plan in which a sequence has tiles.
  const auto for_each_plan = [&](int queries, int keys, auto visit) {
#pragma unroll
    for (int plan = 0; plan < kPlans; ++plan) {
      const int tiles = ceil_div(plan == 0 ? queries : keys, plans.tilings[plan].size);
      if (tiles > 0) visit(plan, tiles, plan * kLengthClasses + length_class(plan == 0 ? keys : queries));
    }
  };
  bool are_all_good = true;
  for_each_sequence(plans, own, own_start, [&](int, Ends start, Ends end, bool is_good) {
    are_all_good &= is_good;
    if (!is_good) return;
    for_each_plan(end.query - start.query, end.key - start.key,
                  [&](int, int tiles, int rank) { atomicAdd(&class_tiles[rank], tiles); });
  });
  if (__syncthreads_or(!are_all_good)) spoil_bad_sequences<kThreads>(plans, count);
  if (thread < kPlans * kLengthClasses) {
    int first = 0;
    for (int other = thread / kLengthClasses * kLengthClasses; other < thread; ++other) first += class_tiles[other];
    class_next[thread] = first;
    int* slot_count = thread < kLengthClasses ? plans.tiles[0].slot_count : plans.tiles[1].slot_count;
    if (thread % kLengthClasses == kLengthClasses - 1) *slot_count = first + class_tiles[thread];
  }
  __syncthreads();
  for_each_sequence(plans, own, own_start, [&](int ordinal, Ends start, Ends end, bool is_good) {
    if (!is_good) return;
    Sequence sequence = sequence_between(plans.packing, ordinal, start, end);
    for_each_plan(sequence.band.queries, sequence.band.keys, [&](int plan, int tiles, int rank) {
      const int first_slot = atomicAdd(&class_next[rank], tiles);
      if (plan == 0) sequence.first_block = first_slot * plans.tilings[plan].heads;
      fill_slots(plans.tiles[plan].slots, sequence, plans.tilings[plan], first_slot, tiles);
    });
  });
}

// The tiling of the queries comes first.
template <int kPlans>
PackedPlans describe_plans(const ForwardParams& params, const Tiling (&tilings)[kPlans], const PackedResults& results) {
  PackedPlans plans{params.features.packing, params.band.queries, params.band.keys, {}, {}, results};
  for (int plan = 0; plan < kPlans; ++plan) {
    const Tiling& tiling = plans.tilings[plan] = tilings[plan];
    const int slots = most_packed_tiles(plans.packing, plan == 0 ? plans.queries : plans.keys, tiling.size);
    const int tiles_per_slot = tiling.heads * tiling.parts;
    plans.tiles[plan] = {nullptr, nullptr, tiles_per_slot, slots * tiles_per_slot};
  }
  return plans;
}

template <int kPlans>
PackedPlans launch_plans(PackedPlans plans, const Launch& launch) {
  for (int plan = 0; plan < kPlans; ++plan) {
    PackedTiles& tiles = plans.tiles[plan];
    const int slots = tiles.most_tiles / tiles.tiles_per_slot;
    tiles.slots = static_cast<PackedTiles::Slot*>(launch.allocate(slots * sizeof(PackedTiles::Slot) + sizeof(int)));
    tiles.slot_count = reinterpret_cast<int*>(tiles.slots + slots);
  }
  launch_kernel<plan_packed_kernel<kPlans>>({1, kThreads}, launch, plans);
  return plans;
}

}  // namespace

ForwardParams by_sequence(ForwardParams params) {
  if (!params.features.is_packed()) return params;
  for (TensorView* view : {&params.query, &params.key, &params.value, &params.out}) *view = ending_at_offsets(*view);
  return params;
}

BackwardParams by_sequence(BackwardParams params) {
  if (!params.forward.features.is_packed()) return params;
  params.forward = by_sequence(params.forward);
  for (TensorView* view : {&params.grad_out, &params.grad_query, &params.grad_key, &params.grad_value}) {
    *view = ending_at_offsets(*view);
  }
  return params;
}

PackedPlans packed_forward_plans(const ForwardParams& params, const Tiling& tiling) {
  return describe_plans<1>(params, {tiling}, {params.out, {}, reinterpret_cast<float*>(params.stats), 2});
}

PackedTiles plan_packed_tiles(const PackedPlans& plans, const Launch& launch) {
  return launch_plans<1>(plans, launch).tiles[0];
}

PackedBackward plan_packed_backward(const BackwardParams& params, const Tiling& key_tiling, int block_queries,
                                    const Launch& launch) {
  // One group of all the heads, so that they vary fastest, as they do in memory.
  const int heads = params.forward.query.heads;
  const Tiling query_tiling{block_queries, heads, 0, heads};
  const PackedResults results{params.grad_query, {params.grad_key, params.grad_value}, params.deltas, 1};
  const PackedPlans plans =
      launch_plans<2>(describe_plans<2>(params.forward, {query_tiling, key_tiling}, results), launch);
  return {plans.tiles[1], plans.tiles[0]};
}

Band typical_band(const ForwardParams& params) {
  if (!params.features.is_packed()) return params.band;
  const Packing& packing = params.features.packing;
  const int sequences = larger(packing.sequences, 1);
  return Band::of(ceil_div(params.band.queries, sequences), ceil_div(params.band.keys, sequences), packing.window);
}

}  // namespace attnmux
