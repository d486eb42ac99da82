// Plans the tiles of packed sequences. One block does it all, with a counting sort by length.
#include "common/sequences.h"

#include "common/host.h"
#include "common/index_errors.cuh"

namespace attnmux {
namespace {

constexpr int kThreads = 256;
constexpr int kLengthClasses = 128;

// The results that the main kernels leave unwritten for a sequence with no tiles.
struct Results {
  TensorView of_queries, of_keys[2];  // from `ending_at_offsets`; an absent one has no heads
  float* per_query;                   // (heads, queries, floats), or null
  int floats;
};

// Forward has a plan for its queries. Backward has one for its keys too.
struct Plans {
  Packing packing;
  int queries, keys;
  Tiling tilings[2];
  PackedTiles tiles[2];
  Results results;
};

struct Ends {
  int query, key;

  __device__ __forceinline__ Ends at_least(const Ends& other) const {
    return {larger(query, other.query), larger(key, other.key)};
  }
};

__device__ __forceinline__ int entry_of(const Packing& packing, int ordinal) {
  return smaller(larger(ordinal - 1, 0), packing.sequences);
}

__device__ __forceinline__ int64_t offset_at(const Packing& packing, const void* offsets, int entry) {
  return packing.is_int64 ? static_cast<const int64_t*>(offsets)[entry] : static_cast<const int*>(offsets)[entry];
}

// Where a sequence ends, counting the two outside ones at each end. -1 for an offset outside its tensor.
__device__ __forceinline__ Ends ends_of(const Plans& plans, int ordinal) {
  const Packing& packing = plans.packing;
  const auto read = [&](const void* offsets, int tokens) {
    const int64_t offset = offset_at(packing, offsets, entry_of(packing, ordinal));
    return offset < 0 || offset > tokens ? -1 : int(offset);
  };
  const int past_last = ordinal - 1 - packing.sequences;
  return {ordinal < 0     ? 0
          : past_last > 1 ? plans.queries
                          : read(packing.query_offsets, plans.queries),
          ordinal <= 0    ? 0
          : past_last > 0 ? plans.keys
                          : read(packing.key_offsets, plans.keys)};
}

// Calls `visit(ordinal, start, end, is_good)`. No sequence starts before `farthest`, the greatest end so far, so none
// overlap. A good one has just the offsets that it was given.
template <typename Visit>
__device__ __forceinline__ void for_each_sequence(const Plans& plans, Range ordinals, Ends farthest, Visit visit) {
  if (ordinals.size() == 0) return;
  Ends given_start = ends_of(plans, ordinals.begin - 1);
#pragma unroll 1
  for (int ordinal = ordinals.begin; ordinal < ordinals.end; ++ordinal) {
    const Ends given = ends_of(plans, ordinal), end = farthest.at_least(given);
    const int past_last = ordinal - 1 - plans.packing.sequences;
    const bool has_only_queries = ordinal == 0 || past_last == 2, has_only_keys = ordinal == 1 || past_last == 1;
    const bool are_queries_good = has_only_keys || (given_start.query == farthest.query && given.query == end.query);
    const bool are_keys_good = has_only_queries || (given_start.key == farthest.key && given.key == end.key);
    if (!plans.packing.skips_outside || !(has_only_queries || has_only_keys))
      visit(ordinal, farthest, end, are_queries_good && are_keys_good);
    farthest = end, given_start = given;
  }
}

__device__ __forceinline__ void fill_with_nans(const TensorView& view, int start, int end) {
  const int chunks = view.width / 8;
#pragma unroll 1
  for (int head = 0; head < view.heads; ++head) {
#pragma unroll 1
    for (int row = start + threadIdx.x / chunks; row < end && threadIdx.x < kThreads / chunks * chunks;
         row += kThreads / chunks)
      reinterpret_cast<uint4*>(view.row(row, head, view.length))[threadIdx.x % chunks] = {~0u, ~0u, ~0u, ~0u};
  }
}

// For the whole block. Reports the first bad offset, and gives NaN to the rows of every sequence that is not good.
__device__ __forceinline__ void spoil_bad_sequences(const Plans& plans, int count) {
  const Packing& packing = plans.packing;
  const Results& results = plans.results;
  bool is_reported = threadIdx.x > 0;
  for_each_sequence(plans, {0, count}, {}, [&](int ordinal, Ends start, Ends end, bool is_good) {
    if (is_good) return;
    if (!is_reported) {
      const bool is_of_keys = ends_of(plans, ordinal).query == end.query;
      const int entry = entry_of(packing, ordinal);
      report(packing.mailbox, is_of_keys ? BadIndex::KeyOffset : BadIndex::QueryOffset, entry, 0,
             offset_at(packing, is_of_keys ? packing.key_offsets : packing.query_offsets, entry),
             is_of_keys ? plans.keys : plans.queries);
      is_reported = true;
    }
    fill_with_nans(results.of_queries, start.query, end.query);
    fill_with_nans(results.of_keys[0], start.key, end.key);
    fill_with_nans(results.of_keys[1], start.key, end.key);
    for (int head = 0; results.per_query != nullptr && head < results.of_queries.heads; ++head) {
      float* line = results.per_query + int64_t(head) * plans.queries * results.floats;
#pragma unroll 1
      for (int i = start.query * results.floats + threadIdx.x; i < end.query * results.floats; i += kThreads)
        line[i] = NAN;
    }
  });
}

// Four classes to a doubling, the longest first.
__device__ __forceinline__ int length_class(int length) {
  return kLengthClasses - 1 - int((__float_as_uint(float(length + 1)) >> 21) - (127 << 2));
}

template <int kPlans>
__global__ void __launch_bounds__(kThreads) plan_packed_kernel(const Plans plans) {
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
  if (__syncthreads_or(!are_all_good)) spoil_bad_sequences(plans, count);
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
    const int queries = end.query - start.query, keys = end.key - start.key, index = ordinal - kOutsideSequences / 2;
    Sequence sequence{index < plans.packing.sequences ? index : -1, end.query, end.key, 0,
                      Band::of(queries, keys, plans.packing.window)};
    for_each_plan(queries, keys, [&](int plan, int tiles, int rank) {
      const Tiling& tiling = plans.tilings[plan];
      const int first_slot = atomicAdd(&class_next[rank], tiles);
      if (plan == 0) sequence.first_block = first_slot * tiling.heads;
      const PackedTiles::Slot slot{sequence, first_slot,
                                   TileOrder::plan(sequence.band, tiling.heads, tiles * tiling.parts,
                                                   TileOrder::Tail::modest(tiling.workers), tiling.group_size)};
      for (int tile = 0; tile < tiles; ++tile) plans.tiles[plan].slots[first_slot + tile] = slot;
    });
  });
}

// The tiling of the queries comes first.
template <int kPlans>
Plans launch_plans(const ForwardParams& params, const Tiling (&tilings)[kPlans], const Results& results,
                   const Launch& launch) {
  Plans plans{params.variations.packing, params.band.queries, params.band.keys, {}, {}, results};
  for (int plan = 0; plan < kPlans; ++plan) {
    const Tiling& tiling = plans.tilings[plan] = tilings[plan];
    const int slots = most_packed_tiles(plans.packing, plan == 0 ? plans.queries : plans.keys, tiling.size);
    auto* memory = static_cast<PackedTiles::Slot*>(launch.allocate(slots * sizeof(PackedTiles::Slot) + sizeof(int)));
    const int tickets_per_slot = tiling.heads * tiling.parts;
    plans.tiles[plan] = {memory, reinterpret_cast<int*>(memory + slots), tickets_per_slot, slots * tickets_per_slot};
  }
  launch_kernel<plan_packed_kernel<kPlans>>({1, kThreads}, launch, plans);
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
  return launch_plans<1>(params, {tiling}, {params.out, {}, reinterpret_cast<float*>(params.stats), 2}, launch)
      .tiles[0];
}

PackedBackward plan_packed_backward(const BackwardParams& params, const Tiling& key_tiling, int block_queries,
                                    const Launch& launch) {
  // One group of all the heads, so that they vary fastest, as they do in memory.
  const int heads = params.forward.query.heads;
  const Tiling query_tiling{block_queries, heads, 0, heads};
  const Results results{params.grad_query, {params.grad_key, params.grad_value}, params.deltas, 1};
  const Plans plans = launch_plans<2>(params.forward, {query_tiling, key_tiling}, results, launch);
  return {plans.tiles[1], plans.tiles[0]};
}

Band typical_band(const ForwardParams& params) {
  if (!params.variations.is_packed()) return params.band;
  const Packing& packing = params.variations.packing;
  const int sequences = larger(packing.sequences, 1);
  return Band::of(ceil_div(params.band.queries, sequences), ceil_div(params.band.keys, sequences), packing.window);
}

}  // namespace attnmux
