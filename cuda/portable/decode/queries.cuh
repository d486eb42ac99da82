// A piece's rows of Q on their way from global to shared memory.
#pragma once

#include "portable/decode/rows.cuh"

namespace attnmux::portable {

// A thread takes eight columns of every few rows. A plain call's are all fetched at once, and else one at a time.
template <typename Tiles>
struct FetchedQueries {
  static constexpr int kRowLanes = Tiles::kHeadDim / 8, kRowsAtOnce = Tiles::kThreads / kRowLanes;
  static constexpr int kRounds = Tiles::kIsPlain ? ceil_div(Tiles::kMostRows, kRowsAtOnce) : 1;

  Fetched rounds[kRounds] = {};

  FetchedQueries() = default;

  __device__ __forceinline__ FetchedQueries(const DecodeArguments& args, const CutTask& task, int kv_head,
                                            int first_row) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const unsigned thread = arch::not_hoisted(threadIdx.x);
      const int row = first_row + round * kRowsAtOnce + thread / kRowLanes;
      if (row >= task.rows) continue;
      const auto [query, head] = RowOwner::of(args, kv_head, task.first_row + row);
      rounds[round] =
          Row::of(args.params.query, args.params.cache.key.width, task.sequence, task.first_token + query, head)
              .plain_if(args.is_plain)
              .fetch(thread % kRowLanes * 8);
    }
  }
};

// For an fp8 cache each row is scaled by a power of two that puts its largest element near the top of fp16's range.
template <typename Tiles, typename Storage>
__device__ __forceinline__ void store_query(const Eight& values, int row, int column, Storage& shared) {
  using Element = typename Tiles::Element;
  uint32_t* pairs = reinterpret_cast<uint32_t*>(shared.query().from(row).corner);
  if constexpr (Tiles::kIsFp8) {
    float largest = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i]));
    const int exponent = larger(over_lanes<Tiles::kHeadDim / 8>(int(__float_as_uint(largest) >> 23), larger), 32);
    const float factor = __uint_as_float((254 + 14 - exponent) << 23);
    if (column == 0) shared.row_scales[row] = __uint_as_float((exponent - 14) << 23);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int parity = i / 2, first = i % 2 * 4 + parity;
      pairs[(parity * Tiles::kHeadDim + column) / 4 + i % 2] =
          arch::pack<Element>(values[first] * factor, values[first + 2] * factor);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[column / 2 + i] = arch::pack<Element>(values[2 * i], values[2 * i + 1]);
  }
}

template <typename Tiles, typename Storage>
__device__ __forceinline__ void store_queries(const DecodeArguments& args, const CutTask& task, int kv_head, int rows,
                                              FetchedQueries<Tiles> next, Storage& shared) {
  using Queries = FetchedQueries<Tiles>;
  constexpr int kStride = Queries::kRounds * Queries::kRowsAtOnce;
  const unsigned thread = arch::not_hoisted(threadIdx.x);
  const Row source = Row{nullptr, 0, args.params.query.type}.plain_if(args.is_plain);
#pragma unroll 1
  for (int first = 0; first < rows; first += kStride) {
    const Queries fetched = next;
    next = Tiles::kIsPlain ? Queries() : Queries(args, task, kv_head, first + kStride);
#pragma unroll
    for (int round = 0; round < Queries::kRounds; ++round) {
      const int row = first + round * Queries::kRowsAtOnce + thread / Queries::kRowLanes;
      if (row < rows)
        store_query<Tiles>(source.decode(fetched.rounds[round]), row, thread % Queries::kRowLanes * 8, shared);
    }
  }
}

}  // namespace attnmux::portable
