// Reads the lengths, offsets and pages of a call on a KV cache, and reports those that are bad.
//
// An offset is sound if it is within the tokens and not below an earlier one that is. A sequence needs two sound
// offsets to have any tokens, so no two sequences share one.
#pragma once

#include "common/index_errors.cuh"
#include "portable/serving/arrays.cuh"

namespace attnmux::portable {

template <int kRank, typename... Indices>
__device__ __forceinline__ int64_t wide_index_at(const Array<kRank>& array, Indices... indices) {
  const char* source = array.at(indices...);
  return array.type == Scalar::Int64 ? *reinterpret_cast<const int64_t*>(source)
                                     : *reinterpret_cast<const int*>(source);
}

// -1 if it is outside the tokens.
__device__ __forceinline__ int offset_at(const Batch& batch, int entry) {
  const int offset = index_at(batch.offsets, entry);
  return unsigned(offset) <= unsigned(batch.tokens) ? offset : -1;
}

// Offsets are all sound unless one of them is this.
__device__ __forceinline__ bool is_out_of_line(const Batch& batch, int entry) {
  return offset_at(batch, entry) < (entry > 0 ? larger(offset_at(batch, entry - 1), 0) : 0);
}

enum class Offsets { Complete, Partial, Bad };  // complete ones leave no token outside the sequences

// For a whole warp.
__device__ __forceinline__ Offsets judge_offsets(const Batch& batch) {
  if (batch.offsets.data == nullptr) return Offsets::Complete;
  bool is_bad = false, is_partial = false;
#pragma unroll 1
  for (int entry = arch::lane_index(); entry <= batch.sequences; entry += arch::kWarpSize) {
    is_bad |= is_out_of_line(batch, entry);
    is_partial |=
        entry == 0 ? offset_at(batch, entry) > 0 : entry == batch.sequences && offset_at(batch, entry) < batch.tokens;
  }
  return arch::any_lane(is_bad) ? Offsets::Bad : arch::any_lane(is_partial) ? Offsets::Partial : Offsets::Complete;
}

// For a whole grid, or as many of each block's threads.
__device__ __forceinline__ void report_bad_offsets(const Batch& batch, BadIndex kind, int64_t* mailbox, int threads,
                                                   int thread = threadIdx.x) {
#pragma unroll 1
  for (int64_t entry = int64_t(blockIdx.x) * threads + thread; entry <= batch.sequences;
       entry += int64_t(gridDim.x) * threads) {
    if (is_out_of_line(batch, entry))
      report(mailbox, kind, entry, 0, wide_index_at(batch.offsets, entry), batch.tokens);
  }
}

// The tokens of one sequence. Earlier offsets are looked at only if `looks_back`, which bad ones need.
__device__ __forceinline__ Range tokens_of(const Batch& batch, int sequence, bool looks_back = false) {
  if (batch.offsets.data == nullptr) return {0, batch.tokens};
  const Range tokens{offset_at(batch, sequence), offset_at(batch, sequence + 1)};
  int farthest = 0;
#pragma unroll 1
  for (int entry = 0; looks_back && entry < sequence; ++entry) farthest = larger(farthest, offset_at(batch, entry));
  return tokens.begin >= farthest && tokens.end >= tokens.begin ? tokens : Range{0, 0};
}

// For a whole warp. The sequence that has this token, or -1.
__device__ __forceinline__ int sequence_with(const Batch& batch, int token) {
  int farthest = -1;
#pragma unroll 1
  for (int first = 0; first <= batch.sequences; first += arch::kWarpSize) {
    const int entry = first + arch::lane_index(), offset = entry <= batch.sequences ? offset_at(batch, entry) : -1;
    const uint64_t beyond = arch::lanes_where(offset > token);
    const int before = __popcll((beyond - 1) & ~beyond);  // the lanes before the first of those
    if (arch::lane_index() < before) farthest = larger(farthest, offset);
    if (beyond == 0) continue;
    const int sequence = first + before - 1, begin = sequence < 0 ? -1 : offset_at(batch, sequence);
    return begin < 0 || arch::any_lane(farthest > begin) ? -1 : sequence;
  }
  return -1;
}

// The slots of one sequence's keys. The end is negative if its length or its left padding is bad.
__device__ __forceinline__ Range slots_of(const PagedParams& params, int sequence) {
  const Cache& cache = params.cache;
  const int end = cache.lengths.data ? index_at(cache.lengths, sequence) : cache.capacity;
  const int begin = params.starts.data ? index_at(params.starts, sequence) : 0;
  return unsigned(end) <= unsigned(cache.capacity) && unsigned(begin) <= unsigned(end) ? Range{begin, end}
                                                                                       : Range{0, -1};
}

__device__ __forceinline__ bool is_page(const Cache& cache, int entry) {
  return unsigned(entry) < unsigned(cache.pages);
}

__device__ __forceinline__ void report_page(const Cache& cache, int sequence, int column, int64_t* mailbox) {
  report(mailbox, BadIndex::Page, sequence, column, wide_index_at(cache.table, sequence, column), cache.pages);
}

// Reports a sequence's length, its left padding or a page that its queries see, if that is bad. Of the pages it looks
// at one in every `step`, after skipping `skip`.
__device__ __forceinline__ bool find_bad_index(const PagedParams& params, int sequence, int skip, int step) {
  const Cache& cache = params.cache;
  const Range slots = slots_of(params, sequence);
  if (slots.end < 0) {
    const bool is_length = unsigned(index_at(cache.lengths, sequence)) > unsigned(cache.capacity);
    const int64_t value = is_length ? wide_index_at(cache.lengths, sequence) : wide_index_at(params.starts, sequence);
    report(params.mailbox, is_length ? BadIndex::Length : BadIndex::Start, sequence, 0, value, cache.capacity);
    return true;
  }
  if (cache.table.data == nullptr) return false;
  const int queries = tokens_of(params.batch, sequence).size();
  const int diagonal = params.window.bottom_right ? slots.end - queries : slots.begin;
  const Range seen{larger(diagonal - params.window.left, slots.begin),
                   smaller(diagonal + queries + params.window.right, slots.end)};
  const Range columns = seen.blocks(cache.page_size);
  int bad_column = -1;
#pragma unroll 2
  for (int column = columns.begin + skip; column < columns.end; column += step) {
    if (!is_page(cache, index_at(cache.table, sequence, column))) bad_column = column;
  }
  if (bad_column >= 0) report_page(cache, sequence, bad_column, params.mailbox);
  return bad_column >= 0;
}

}  // namespace attnmux::portable
