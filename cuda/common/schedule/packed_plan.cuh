// The steps of planning packed sequences' tiles on the device.
#pragma once

#include "common/index_errors.cuh"
#include "common/schedule/sequences.h"

namespace attnmux {

constexpr int kLengthClasses = 128;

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
__device__ __forceinline__ Ends ends_of(const PackedPlans& plans, int ordinal) {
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
__device__ __forceinline__ void for_each_sequence(const PackedPlans& plans, Range ordinals, Ends farthest,
                                                  Visit visit) {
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

template <int kThreads>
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
template <int kThreads>
__device__ __forceinline__ void spoil_bad_sequences(const PackedPlans& plans, int count) {
  const Packing& packing = plans.packing;
  const PackedResults& results = plans.results;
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
    fill_with_nans<kThreads>(results.of_queries, start.query, end.query);
    fill_with_nans<kThreads>(results.of_keys[0], start.key, end.key);
    fill_with_nans<kThreads>(results.of_keys[1], start.key, end.key);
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

__device__ __forceinline__ Sequence sequence_between(const Packing& packing, int ordinal, Ends start, Ends end) {
  const int index = ordinal - kOutsideSequences / 2;
  return {index < packing.sequences ? index : -1, end.query, end.key, 0,
          Band::of(end.query - start.query, end.key - start.key, packing.window)};
}

__device__ __forceinline__ void fill_slots(PackedTiles::Slot* slots, const Sequence& sequence, const Tiling& tiling,
                                           int first_slot, int tiles) {
  const PackedTiles::Slot slot{sequence, first_slot,
                               TileOrder::plan(sequence.band, tiling.heads, tiles * tiling.parts,
                                               TileOrder::Tail::modest(tiling.workers), tiling.group_size)};
  for (int tile = 0; tile < tiles; ++tile) slots[first_slot + tile] = slot;
}

}  // namespace attnmux
