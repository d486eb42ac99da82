// The two ends of a row in the decode kernel and its merge: who it is, and how its result is written.
#pragma once

#include <cfloat>

#include "portable/decode_schedule.cuh"

namespace attnmux::portable {

struct RowOwner {
  int query;  // counted from its sequence's first
  int head;

  static __device__ __forceinline__ RowOwner of(const DecodeArguments& args, const CutTask& task, int kv_head,
                                                int row) {
    const int query = (task.first_row + row) / args.group;
    return {query, (kv_head - query) * args.group + task.first_row + row};
  }
};

// Eight columns of a row's attention over some keys, not yet normalised.
struct Partial {
  Softmax softmax = {-FLT_MAX, 0.f};  // finite, so that a row with no key yet never computes -inf + inf
  Eight sums = {};

  static __device__ __forceinline__ Partial load(const Softmax& softmax, const float* sums) {
    const float4 low = reinterpret_cast<const float4*>(sums)[0], high = reinterpret_cast<const float4*>(sums)[1];
    return {softmax, {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ __forceinline__ void store_sums(float* target) const {
    reinterpret_cast<float4*>(target)[0] = {sums[0], sums[1], sums[2], sums[3]};
    reinterpret_cast<float4*>(target)[1] = {sums[4], sums[5], sums[6], sums[7]};
  }

  template <int kCount>
  static __device__ __forceinline__ Partial sum_of(const Partial (&parts)[kCount]) {
    Partial sum;
#pragma unroll
    for (int part = 0; part < kCount; ++part)
      sum.softmax.largest = fmaxf(sum.softmax.largest, parts[part].softmax.largest);
#pragma unroll
    for (int part = 0; part < kCount; ++part) {
      const float weight = exp_of(parts[part].softmax.largest - sum.softmax.largest);
      sum.softmax.total = fmaf(parts[part].softmax.total, weight, sum.softmax.total);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum.sums[i] = fmaf(parts[part].sums[i], weight, sum.sums[i]);
    }
    return sum;
  }

  __device__ __forceinline__ Eight normalised(float scale, float largest) const {
    const float factor = softmax.total == 0.f ? 0.f : scale * arch::reciprocal(softmax.total);
    const float limit = largest * arch::reciprocal(fabsf(factor));
    Eight result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = without_overshoot(sums[i], limit) * factor;
    return result;
  }
};

// Where the pieces of a cut task leave eight columns of a row. The pieces lie side by side, as the merge reads them.
// With equal shares, a team has a place for the task that it begins, and another for the one that it goes on with.
class PiecePlaces {
 public:
  __device__ __forceinline__ PiecePlaces(const DecodeArguments& args, const CutTask& task, int kv_head, int row,
                                         int column) {
    int64_t line = int64_t(kv_head) * args.tile_rows + row;
    int width = 2 * args.teams, start = task.team;
    first_ = args.teams;
    if (args.splits > 0) {
      const Batch& batch = args.params.batch;
      const int64_t token = (batch.offsets.data == nullptr ? task.sequence * batch.tokens : 0) + task.first_token;
      line = (token * args.group + task.first_row + row) * args.kv_heads + kv_head;
      width = args.splits, start = first_ = 0;
    }
    softmax_ = args.piece_softmax + line * width + start;
    sums_ = args.piece_sums + ((line * args.chunks + column / 8) * width + start) * 8;
  }

  __device__ __forceinline__ Partial load(int piece) const {
    return Partial::load(softmax_[place_of(piece)], sums_ + place_of(piece) * 8);
  }

  __device__ __forceinline__ void store(int piece, const Partial& partial, bool with_softmax) const {
    partial.store_sums(sums_ + place_of(piece) * 8);
    if (with_softmax) softmax_[place_of(piece)] = partial.softmax;
  }

 private:
  __device__ __forceinline__ int place_of(int piece) const { return piece == 0 ? first_ : piece; }

  Softmax* softmax_;
  float* sums_;
  int first_;
};

// All that writing a row's result takes, found ahead of it.
struct RowEnd {
  Row out;
  float* lse;  // null if nobody wants it
  float value_scale = 0.f, sink = -INFINITY;

  static __device__ __forceinline__ RowEnd at(const DecodeParams& params, int sequence, int token, int head) {
    return {Row::of(params.out, params.cache.value.width, sequence, token, head),
            params.lse.data == nullptr ? nullptr : &fp32_at(params.lse, sequence, token, head)};
  }

  static __device__ __forceinline__ RowEnd of(const DecodeArguments& args, const CutTask& task, int kv_head, int row) {
    const DecodeParams& params = args.params;
    const auto [query, head] = RowOwner::of(args, task, kv_head, row);
    RowEnd end = at(params, task.sequence, task.first_token + query, head);
    end.out = end.out.plain_if(args.is_plain);
    end.value_scale = scale_of(params.cache.value, kv_head) * args.unshift;
    if (built::kSinks && params.sinks.data != nullptr) end.sink = float_at(params.sinks, head);
    return end;
  }

  // For a row that has met all its keys.
  __device__ __forceinline__ void write(const DecodeArguments& args, int column, Partial result) const {
    const DecodeParams& params = args.params;
    if (sink != -INFINITY) result = Partial::sum_of({result, {{sink, 1.f}}});
    out.store(column, result.normalised(value_scale, args.largest_output));
    if (column > 0 || lse == nullptr) return;
    const auto [largest, total] = result.softmax;
    const RowStats stats{total == 0.f ? 0.f : largest, arch::log2(total) * (1.f / kLog2OfE)};
    lse[0] = params.lse_is_stats ? stats.offset : stats.offset + stats.log_sum;
    if (params.lse_is_stats) lse[1] = stats.log_sum;
  }
};

__device__ __forceinline__ void write_partition(const DecodeArguments& args, const Piece& piece, int kv_head, int row,
                                                int column, const Partial& result) {
  const Partitions& partitions = args.params.partitions;
  const CacheSide& value = args.params.cache.value;
  const int sequence = piece.task.sequence, head = RowOwner::of(args, piece.task, kv_head, row).head;
  Row::of(partitions.outputs, value.width, sequence, head, piece.number)
      .store(column, result.normalised(scale_of(value, kv_head) * args.unshift, args.largest_output));
  if (column > 0) return;
  const auto [largest, total] = result.softmax;
  fp32_at(partitions.maxima, sequence, head, piece.number) = total == 0.f ? -INFINITY : largest;
  fp32_at(partitions.totals, sequence, head, piece.number) = total;
}

// For a whole grid. Packed tokens that belong to no sequence get NaN, or 0 and -inf if they lie before a sound first
// offset or after a sound last one. While all offsets are sound, only those two matter.
__device__ __forceinline__ void fill_unowned_tokens(const DecodeArguments& args, Offsets offsets, int threads) {
  const DecodeParams& params = args.params;
  const Batch& batch = params.batch;
  if (offsets == Offsets::Complete) return;
  const bool has_bad_offsets = offsets == Offsets::Bad;
  if (has_bad_offsets) report_bad_offsets(batch, BadIndex::QueryOffset, params.mailbox, threads);
  const int chunks = ceil_div(params.cache.value.width, 8), step = has_bad_offsets ? 1 : batch.sequences;
  int farthest = 0;
  bool starts_well = true;
#pragma unroll 1
  for (int entry = 0; entry <= batch.sequences + step; entry += step) {
    const bool is_outside = entry == 0 || entry > batch.sequences;
    const int offset = entry > batch.sequences ? batch.tokens : offset_at(batch, entry);
    const bool is_good = starts_well && offset >= farthest;
    const Partial nothing{{-FLT_MAX, is_good ? 0.f : NAN}};
#pragma unroll 1
    for (int token = farthest + blockIdx.x; (is_outside || !is_good) && token < offset; token += gridDim.x) {
#pragma unroll 1
      for (int work = threadIdx.x; work < params.heads * chunks; work += threads)
        RowEnd::at(params, 0, token, work / chunks).write(args, work % chunks * 8, nothing);
    }
    starts_well = offset >= farthest, farthest = larger(farthest, offset);
  }
}

}  // namespace attnmux::portable
