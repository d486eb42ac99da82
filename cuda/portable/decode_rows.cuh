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
    const int query = unsigned(task.first_row + row) / unsigned(args.group);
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

  __device__ __forceinline__ void add(const Partial& other) {
    const float largest = fmaxf(softmax.largest, other.softmax.largest);
    const float own = exp_of(softmax.largest - largest), others = exp_of(other.softmax.largest - largest);
    softmax = {largest, softmax.total * own + other.softmax.total * others};
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = sums[i] * own + other.sums[i] * others;
  }

  __device__ __forceinline__ Eight normalised(float scale) const {
    const float factor = softmax.total == 0.f ? 0.f : scale * arch::reciprocal(softmax.total);
    Eight result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = sums[i] * factor;
    return result;
  }
};

__device__ __forceinline__ void write_result(const DecodeParams& params, int sequence, int token, int head, int column,
                                             const Partial& result, float value_scale) {
  Row::of(params.out, params.cache.value.width, sequence, token, head).store(column, result.normalised(value_scale));
  if (column > 0 || params.lse.data == nullptr) return;
  const auto [largest, total] = result.softmax;
  const RowStats stats{total == 0.f ? 0.f : largest, arch::log2(total) * (1.f / kLog2OfE)};
  float* target = &fp32_at(params.lse, sequence, token, head);
  target[0] = params.lse_is_stats ? stats.offset : stats.offset + stats.log_sum;
  if (params.lse_is_stats) target[1] = stats.log_sum;
}

// For a row that has met all its keys.
__device__ __forceinline__ void finish_row(const DecodeArguments& args, const CutTask& task, int kv_head, int row,
                                           int column, Partial result) {
  const DecodeParams& params = args.params;
  const auto [query, head] = RowOwner::of(args, task, kv_head, row);
  if (built::kSinks && params.sinks.data != nullptr) {
    const float sink = float_at(params.sinks, head);
    result.add({{sink, 1.f}});
  }
  write_result(params, task.sequence, task.first_token + query, head, column, result,
               scale_of(params.cache.value, kv_head));
}

__device__ __forceinline__ void write_partition(const DecodeArguments& args, const Piece& piece, int kv_head, int row,
                                                int column, const Partial& result) {
  const Partitions& partitions = args.params.partitions;
  const CacheSide& value = args.params.cache.value;
  const int sequence = piece.task.sequence, head = RowOwner::of(args, piece.task, kv_head, row).head;
  Row::of(partitions.outputs, value.width, sequence, head, piece.number)
      .store(column, result.normalised(scale_of(value, kv_head)));
  if (column > 0) return;
  const auto [largest, total] = result.softmax;
  fp32_at(partitions.maxima, sequence, head, piece.number) = total == 0.f ? -INFINITY : largest;
  fp32_at(partitions.totals, sequence, head, piece.number) = total;
}

// Packed tokens that belong to no sequence get 0 and -inf.
__device__ __forceinline__ void clear_unowned_tokens(const DecodeParams& params, int threads) {
  const Batch& batch = params.batch;
  if (batch.offsets.data == nullptr) return;
  const int begin = tokens_of(batch, 0).begin, end = larger(tokens_of(batch, batch.sequences - 1).end, begin);
  const int chunks = ceil_div(params.cache.value.width, 8);
  for (int64_t index = blockIdx.x; index < batch.tokens - (end - begin); index += gridDim.x) {
    const int token = index < begin ? index : index + (end - begin);
#pragma unroll 1
    for (int head = threadIdx.x; head < params.heads; head += threads) {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) write_result(params, 0, token, head, chunk * 8, {}, 0.f);
    }
  }
}

}  // namespace attnmux::portable
