// The two ends of a row of attention over a cache: who it is, and how its result is written.
#pragma once

#include <cfloat>

#include "portable/serving/arguments.h"
#include "portable/serving/indices.cuh"

namespace attnmux::portable {

struct RowOwner {
  int query;  // counted from its sequence's first
  int head;

  // `row` counts among the sequence's rows of this KV head.
  static __device__ __forceinline__ RowOwner of(const PagedArguments& args, int kv_head, int row) {
    const int query = row / args.group;
    return {query, (kv_head - query) * args.group + row};
  }
};

__device__ __forceinline__ float sink_of(const PagedParams& params, int head) {
  return built::kSinks && params.sinks.data != nullptr ? float_at(params.sinks, head) : -INFINITY;
}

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
      sum.softmax.row_max = fmaxf(sum.softmax.row_max, parts[part].softmax.row_max);
#pragma unroll
    for (int part = 0; part < kCount; ++part) {
      const float weight = exp_of(parts[part].softmax.row_max - sum.softmax.row_max);
      sum.softmax.row_sum = fmaf(parts[part].softmax.row_sum, weight, sum.softmax.row_sum);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum.sums[i] = fmaf(parts[part].sums[i], weight, sum.sums[i]);
    }
    return sum;
  }

  __device__ __forceinline__ Eight normalised(float scale, float largest_output) const {
    const float factor = softmax.row_sum == 0.f ? 0.f : scale * arch::reciprocal(softmax.row_sum);
    const float limit = largest_output * arch::reciprocal(fabsf(factor));
    Eight result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = without_overshoot(sums[i], limit) * factor;
    return result;
  }
};

// All that writing a row's result takes, found ahead of it.
struct RowEnd {
  Row out;
  float* lse;  // null if nobody wants it
  float value_scale = 0.f, sink = -INFINITY;

  static __device__ __forceinline__ RowEnd at(const PagedParams& params, int sequence, int token, int head) {
    return {Row::of(params.out, params.cache.value.width, sequence, token, head),
            params.lse.data == nullptr ? nullptr : &fp32_at(params.lse, sequence, token, head)};
  }

  // For a row that has met all its keys.
  __device__ __forceinline__ void write(const PagedArguments& args, int column, Partial result) const {
    const PagedParams& params = args.params;
    if (sink != -INFINITY) result = Partial::sum_of({result, {{sink, 1.f}}});
    out.store(column, result.normalised(value_scale, args.largest_output));
    if (column > 0 || lse == nullptr) return;
    const auto [row_max, row_sum] = result.softmax;
    const RowStats stats{row_sum == 0.f ? 0.f : row_max, arch::log2(row_sum) * (1.f / kLog2OfE)};
    lse[0] = params.lse_is_stats ? stats.offset : stats.offset + stats.log_sum;
    if (params.lse_is_stats) lse[1] = stats.log_sum;
  }
};

// For a whole grid. Packed tokens that belong to no sequence get NaN, or 0 and -inf if they lie before a sound first
// offset or after a sound last one. While all offsets are sound, only those two matter.
__device__ __forceinline__ void fill_unowned_tokens(const PagedArguments& args, Offsets offsets, int threads,
                                                    int thread = threadIdx.x) {
  const PagedParams& params = args.params;
  const Batch& batch = params.batch;
  if (offsets == Offsets::Complete) return;
  const bool has_bad_offsets = offsets == Offsets::Bad;
  if (has_bad_offsets) report_bad_offsets(batch, BadIndex::QueryOffset, params.mailbox, threads, thread);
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
      for (int work = thread; work < params.heads * chunks; work += threads)
        RowEnd::at(params, 0, token, work / chunks).write(args, work % chunks * 8, nothing);
    }
    starts_well = offset >= farthest, farthest = larger(farthest, offset);
  }
}

}  // namespace attnmux::portable
