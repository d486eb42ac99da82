// The plan of a few packed sequences' tiles, which every block of forward works out for itself.
#pragma once

#include "arch/barrier.cuh"
#include "common/schedule/packed_plan.cuh"

namespace attnmux::hopper {

constexpr int kMostOwnSequences = arch::kWarpgroupSize - kOutsideSequences;

struct OwnPlanScratch {
  Ends ends[arch::kWarpgroupSize];
  int tiles[arch::kWarpgroupSize], ranks[arch::kWarpgroupSize];  // a bad sequence has -1 tiles
};

// For the first warpgroup, with a thread for each sequence. Every block gets the same slots, and the first deals with
// bad offsets. Returns the number of slots. Inlined, it makes the consumers spill.
inline __device__ __noinline__ int plan_own_tiles(const PackedPlans& plans, PackedTiles::Slot* slots,
                                                  OwnPlanScratch& scratch, int barrier) {
  const int thread = threadIdx.x, count = plans.packing.sequences + kOutsideSequences;
  if (thread < count) scratch.ends[thread] = ends_of(plans, thread);
  arch::named_barrier_sync(barrier, arch::kWarpgroupSize);
  Ends own_start{};
  for (int other = 0; other < smaller(thread, count); ++other) own_start = own_start.at_least(scratch.ends[other]);

  Sequence sequence{};
  int tiles = 0;
  for_each_sequence(plans, {thread, thread + (thread < count)}, own_start,
                    [&](int ordinal, Ends start, Ends end, bool is_good) {
                      sequence = sequence_between(plans.packing, ordinal, start, end);
                      tiles = is_good ? ceil_div(sequence.band.queries, plans.tilings[0].size) : -1;
                    });
  scratch.tiles[thread] = tiles;
  const int rank = scratch.ranks[thread] = length_class(sequence.band.keys) * arch::kWarpgroupSize + thread;
  arch::named_barrier_sync(barrier, arch::kWarpgroupSize);

  int first_slot = 0, slot_count = 0;
  bool is_any_bad = false;
  for (int other = 0; other < count; ++other) {
    const int others = larger(scratch.tiles[other], 0);
    first_slot += scratch.ranks[other] < rank ? others : 0, slot_count += others;
    is_any_bad |= scratch.tiles[other] < 0;
  }
  if (tiles > 0) fill_slots(slots, sequence, plans.tilings[0], first_slot, tiles);
  if (is_any_bad && blockIdx.x == 0) spoil_bad_sequences<arch::kWarpgroupSize>(plans, count);
  __syncwarp();
  return slot_count;
}

}  // namespace attnmux::hopper
