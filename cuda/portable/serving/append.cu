// Writes new keys and values into a cache, and rotates tokens in place. A block takes one token, and a thread eight
// columns or eight rotary pairs of one head at a time. One warp finds a packed token's sequence, and tells the others
// through shared memory.
//
// A token with no place is reported and left out. One with no row in the rotary table is reported and rotated to NaN.
#include "common/host.h"
#include "portable/serving/indices.cuh"

namespace attnmux::portable {
namespace {

constexpr int kAppendThreads = 256;

// Writes eight pairs from `first_pair` on, rotated and divided. Both rows may be the same. A position of -1 gives NaN.
template <bool kTakesFp8>
__device__ __forceinline__ void rotate_pairs(const Row& source, const Row& target, const Rotary& rotary, int position,
                                             int first_pair, float divisor) {
  const bool is_interleaved = rotary.is_interleaved;
  const int pairs = rotary.pairs, row = larger(position, 0);
  if (position < 0) divisor = NAN;
  const int columns[2] = {is_interleaved ? 2 * first_pair : first_pair,
                          is_interleaved ? 2 * first_pair + 8 : pairs + first_pair};
  const int ends[2] = {is_interleaved ? 2 * pairs : pairs, 2 * pairs};
  const Row cosines = Row::of(rotary.cosines, pairs, row), sines = Row::of(rotary.sines, pairs, row);
  const Fetched fetched[4] = {source.up_to(ends[0]).fetch(columns[0]), source.up_to(ends[1]).fetch(columns[1]),
                              cosines.fetch(first_pair), sines.fetch(first_pair)};
  const Eight halves[2] = {source.decode(fetched[0]), source.decode(fetched[1])};
  const Eight cosine = cosines.decode(fetched[2]), sine = sines.decode(fetched[3]);
  Eight turned[2];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float x = is_interleaved ? halves[i / 4][i % 4 * 2] : halves[0][i];
    const float y = is_interleaved ? halves[i / 4][i % 4 * 2 + 1] : halves[1][i];
    turned[0][i] = (x * cosine[i] - y * sine[i]) / divisor;
    turned[1][i] = (y * cosine[i] + x * sine[i]) / divisor;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Eight result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = is_interleaved ? turned[i % 2][half * 4 + i / 2] : turned[half][i];
    target.up_to(ends[half]).template store<kTakesFp8>(columns[half], result);
  }
}

struct Destination {
  int sequence, token;
  int position;    // in the rotary table, or -1
  int page, slot;  // the page is -1 for a token that has no place
};

__device__ __forceinline__ Destination destination_of(const AppendParams& params, int block) {
  constexpr Destination kNowhere{0, 0, 0, -1, 0};
  __shared__ int packed_sequence;
  const Batch& batch = params.batch;
  const Cache& cache = params.cache;
  const bool reports = threadIdx.x == 0;
  if (params.slots.data != nullptr) {
    const int64_t slot = wide_index_at(params.slots, block), slots = int64_t(cache.pages) * cache.page_size;
    if (reports && slot >= slots) report(params.mailbox, BadIndex::Slot, block, 0, slot, slots);
    if (slot < 0 || slot >= slots) return kNowhere;
    return {block, 0, 0, int(uint64_t(slot) / cache.page_size), int(uint64_t(slot) % cache.page_size)};
  }
  int sequence = block / batch.tokens;
  const int token = block % batch.tokens;
  if (batch.offsets.data != nullptr) {
    report_bad_offsets(batch, BadIndex::AppendOffset, params.mailbox, kAppendThreads);
    if (arch::warp_index() == 0) {
      const int found = sequence_with(batch, token);
      if (threadIdx.x == 0) packed_sequence = found;
    }
    __syncthreads();
    sequence = packed_sequence;
    if (sequence < 0) return kNowhere;
  }
  const auto report_length = [&](BadIndex kind, int limit) {
    if (reports) report(params.mailbox, kind, sequence, 0, wide_index_at(cache.lengths, sequence), limit);
  };
  const unsigned length = index_at(cache.lengths, sequence),
                 position = length + token - tokens_of(batch, sequence).begin;
  if (length > unsigned(cache.capacity) || position >= unsigned(cache.capacity)) {
    report_length(length > unsigned(cache.capacity) ? BadIndex::Length : BadIndex::NoRoom, cache.capacity);
    return kNowhere;
  }
  const int column = position / cache.page_size;
  const int page = cache.table.data == nullptr ? sequence : index_at(cache.table, sequence, column);
  if (!is_page(cache, page)) {
    if (reports) report_page(cache, sequence, column, params.mailbox);
    return kNowhere;
  }
  const bool lacks_angle = params.rotary.pairs > 0 && position >= unsigned(params.rotary.positions);
  if (lacks_angle) report_length(BadIndex::NoRotaryRoom, params.rotary.positions);
  return {sequence, token, lacks_angle ? -1 : int(position), page, int(position - column * cache.page_size)};
}

// For the whole grid.
__device__ __forceinline__ void write_ends(const AppendParams& params) {
  const Batch& batch = params.batch;
#pragma unroll 1
  for (int64_t sequence = int64_t(blockIdx.x) * kAppendThreads + threadIdx.x; sequence < batch.sequences;
       sequence += int64_t(gridDim.x) * kAppendThreads) {
    const int64_t length = wide_index_at(params.cache.lengths, sequence);
    const uint64_t tokens = batch.offsets.data == nullptr ? batch.tokens
                                                          : uint64_t(wide_index_at(batch.offsets, sequence + 1)) -
                                                                wide_index_at(batch.offsets, sequence);
    const int64_t end = length < 0 ? length : length + tokens;
    if (params.ends.type == Scalar::Int64) {
      *reinterpret_cast<int64_t*>(params.ends.at(sequence)) = end;
    } else {
      *reinterpret_cast<int*>(params.ends.at(sequence)) = end;
    }
  }
}

__global__ void __launch_bounds__(kAppendThreads) append_kernel(const AppendParams params) {
  const Cache& cache = params.cache;
  if (params.ends.data != nullptr) write_ends(params);
  const auto [sequence, token, position, page, slot] = destination_of(params, blockIdx.x);
  if (page < 0) return;
  const int pairs = params.rotary.pairs, rotated_units = ceil_div(pairs, 8);
  const int key_units = rotated_units + ceil_div(cache.key.width - 2 * pairs, 8);
  const int units = key_units + ceil_div(cache.value.width, 8);
  for (int work = threadIdx.x; work < cache.heads * units; work += kAppendThreads) {
    const int head = work / units, unit = work % units;
    const bool is_key = unit < key_units;
    const Row source = is_key ? Row::of(params.key, cache.key.width, sequence, token, head)
                              : Row::of(params.value, cache.value.width, sequence, token, head);
    const Row target = is_key ? Row::of(cache.key, page, slot, head) : Row::of(cache.value, page, slot, head);
    const float divisor = is_key ? scale_of(cache.key, head) : scale_of(cache.value, head);
    if (unit < rotated_units) {
      rotate_pairs<true>(source, target, params.rotary, position, unit * 8, divisor);
      continue;
    }
    const int column = is_key ? 2 * pairs + (unit - rotated_units) * 8 : (unit - key_units) * 8;
    Eight values = source.load(column);
    if (divisor != 1.f) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] /= divisor;
    }
    target.store<true>(column, values);
  }
}

__global__ void __launch_bounds__(kAppendThreads) rotate_kernel(const RotateParams params) {
  const int token = blockIdx.x, pairs = params.rotary.pairs, units = ceil_div(pairs, 8);
  uint64_t sum = wide_index_at(params.positions, token);
  if (params.offsets.data != nullptr) sum += wide_index_at(params.offsets, token);
  const int position = sum < uint64_t(params.rotary.positions) ? int(sum) : -1;
  if (position < 0 && threadIdx.x == 0)
    report(params.mailbox, BadIndex::Position, token, 0, sum, params.rotary.positions);
  for (int work = threadIdx.x; work < (params.heads[0] + params.heads[1]) * units; work += kAppendThreads) {
    const int head = work / units;
    const Row row = head < params.heads[0] ? Row::of(params.tensors[0], 2 * pairs, token, head)
                                           : Row::of(params.tensors[1], 2 * pairs, token, head - params.heads[0]);
    rotate_pairs<false>(row, row, params.rotary, position, work % units * 8, 1.f);
  }
}

}  // namespace

void run_append(const AppendParams& params, const Launch& launch) {
  const Batch& batch = params.batch;
  const int tokens = batch.offsets.data == nullptr ? batch.sequences * batch.tokens : batch.tokens;
  launch_kernel<append_kernel>({tokens, kAppendThreads}, launch, params);
}

void run_rotate(const RotateParams& params, const Launch& launch) {
  launch_kernel<rotate_kernel>({params.tokens, kAppendThreads}, launch, params);
}

}  // namespace attnmux::portable
