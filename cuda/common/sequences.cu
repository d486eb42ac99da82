// Plans the tiles of packed sequences. One block makes each plan, with a counting sort by length.
#include "common/sequences.h"

#include "arch/intrinsics.cuh"
#include "common/host.h"

namespace attnmux {
namespace {

constexpr int kThreads = 256;
constexpr int kLengthClasses = 128;

struct Plans {
  Packing packing;
  int queries, keys, block_queries;
  Tiling tilings[2];
  PackedTiles tiles[2];
};

struct Ends {
  int query, key;

  __device__ __forceinline__ Ends at_least(const Ends& other) const {
    return {larger(query, other.query), larger(key, other.key)};
  }
};

// Where a sequence ends, counting the two outside ones at each end.
__device__ __forceinline__ Ends ends_of(const Plans& plans, int ordinal) {
  const Packing& packing = plans.packing;
  const auto read = [&](const void* offsets, int tokens) {
    const int i = smaller(larger(ordinal - 1, 0), packing.sequences);
    const int64_t offset =
        packing.is_int64 ? static_cast<const int64_t*>(offsets)[i] : static_cast<const int*>(offsets)[i];
    return offset < 0 ? 0 : offset > tokens ? tokens : int(offset);
  };
  const int past_last = ordinal - 1 - packing.sequences;
  return {past_last > 1 ? plans.queries : read(packing.query_offsets, plans.queries),
          ordinal == 0    ? 0
          : past_last > 0 ? plans.keys
                          : read(packing.key_offsets, plans.keys)};
}

// Four classes to a doubling, the longest first.
__device__ __forceinline__ int length_class(int length) {
  return kLengthClasses - 1 - int((__float_as_uint(float(length + 1)) >> 21) - (127 << 2));
}

__global__ void __launch_bounds__(kThreads) plan_packed_kernel(const Plans plans) {
  __shared__ Ends run_ends[kThreads];
  __shared__ int class_tiles[kLengthClasses], class_next[kLengthClasses];
  const Tiling tiling = blockIdx.x == 0 ? plans.tilings[0] : plans.tilings[1];
  const PackedTiles tiles = blockIdx.x == 0 ? plans.tiles[0] : plans.tiles[1];
  const int thread = threadIdx.x, count = plans.packing.sequences + kOutsideSequences, run = ceil_div(count, kThreads);
  const Range own{smaller(thread * run, count), smaller((thread + 1) * run, count)};

  // Overlapping sequences would overflow the plan and backward's workspace, so no offset may fall below an earlier one.
  Ends farthest{}, own_start{};
  for (int ordinal = own.begin; ordinal < own.end; ++ordinal) farthest = farthest.at_least(ends_of(plans, ordinal));
  run_ends[thread] = farthest;
  if (thread < kLengthClasses) class_tiles[thread] = 0;
  __syncthreads();
  for (int other = 0; other < (own.size() > 0 ? thread : 0); ++other) own_start = own_start.at_least(run_ends[other]);

  const auto for_own_sequences = [&](auto visit) {
    Ends start = own_start;
    for (int ordinal = own.begin; ordinal < own.end; ++ordinal) {
      const Ends end = start.at_least(ends_of(plans, ordinal));
      const int queries = end.query - start.query, keys = end.key - start.key, index = ordinal - kOutsideSequences / 2;
      const Sequence sequence{index < plans.packing.sequences ? index : -1, end.query, end.key,
                              start.query / plans.block_queries + ordinal,
                              Band::of(queries, keys, plans.packing.window)};
      const int tile_count = ceil_div(tiling.is_of_keys ? keys : queries, tiling.size);
      if (tile_count > 0) visit(sequence, tile_count, length_class(tiling.is_of_keys ? queries : keys));
      start = end;
    }
  };
  for_own_sequences([&](const Sequence&, int tile_count, int rank) { atomicAdd(&class_tiles[rank], tile_count); });
  __syncthreads();
  if (thread < kLengthClasses) {
    int first = 0;
    for (int other = 0; other < thread; ++other) first += class_tiles[other];
    class_next[thread] = first;
    if (thread == kLengthClasses - 1) *tiles.slot_count = first + class_tiles[thread];
  }
  __syncthreads();
  for_own_sequences([&](const Sequence& sequence, int tile_count, int rank) {
    const PackedTiles::Slot slot{sequence, atomicAdd(&class_next[rank], tile_count),
                                 TileOrder::plan(sequence.band, tiling.heads, tile_count * tiling.parts,
                                                 TileOrder::Tail::modest(tiling.workers), tiling.group_size)};
    for (int tile = 0; tile < tile_count; ++tile) tiles.slots[slot.first_slot + tile] = slot;
  });
}

Plans launch_plans(const ForwardParams& params, std::initializer_list<Tiling> tilings, int block_queries,
                   const Launch& launch) {
  Plans plans{params.variations.packing, params.band.queries, params.band.keys, block_queries, {}, {}};
  int count = 0;
  for (const Tiling& tiling : tilings) {
    const int slots = most_packed_tiles(plans.packing, tiling.is_of_keys ? plans.keys : plans.queries, tiling.size);
    auto* memory = static_cast<PackedTiles::Slot*>(launch.allocate(slots * sizeof(PackedTiles::Slot) + sizeof(int)));
    const int tickets_per_slot = tiling.heads * tiling.parts;
    plans.tiles[count] = {memory, reinterpret_cast<int*>(memory + slots), tickets_per_slot, slots * tickets_per_slot};
    plans.tilings[count++] = tiling;
  }
  launch_kernel<plan_packed_kernel>({count, kThreads}, launch, plans);
  return plans;
}

}  // namespace

ForwardParams by_sequence(ForwardParams params) {
  if (!params.variations.is_packed()) return params;
  for (TensorView* view : {&params.query, &params.key, &params.value, &params.out}) *view = ending_at_offsets(*view);
  return params;
}

BackwardParams by_sequence(BackwardParams params) {
  if (!params.forward.variations.is_packed()) return params;
  params.forward = by_sequence(params.forward);
  for (TensorView* view : {&params.grad_out, &params.grad_query, &params.grad_key, &params.grad_value}) {
    *view = ending_at_offsets(*view);
  }
  return params;
}

PackedTiles plan_packed_tiles(const ForwardParams& params, const Tiling& tiling, const Launch& launch) {
  return launch_plans(params, {tiling}, tiling.size, launch).tiles[0];
}

PackedBackward plan_packed_backward(const ForwardParams& params, const Tiling& key_tiling, int block_queries,
                                    const Launch& launch) {
  // One group of all the heads, so that they vary fastest, as they do in memory.
  const Tiling query_tiling{false, block_queries, params.query.heads, 0, params.query.heads};
  const Plans plans = launch_plans(params, {key_tiling, query_tiling}, block_queries, launch);
  return {plans.tiles[0], plans.tiles[1]};
}

Band typical_band(const ForwardParams& params) {
  if (!params.variations.is_packed()) return params.band;
  const Packing& packing = params.variations.packing;
  const int sequences = larger(packing.sequences, 1);
  return Band::of(ceil_div(params.band.queries, sequences), ceil_div(params.band.keys, sequences), packing.window);
}

}  // namespace attnmux
