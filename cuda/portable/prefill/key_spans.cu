#include "portable/prefill/key_spans.h"

#include "common/host.h"
#include "portable/serving/indices.cuh"

namespace attnmux::portable {
namespace {

constexpr int kSpanThreads = 256, kMailboxWords = 16;

__global__ void __launch_bounds__(kSpanThreads)
    key_spans_kernel(const Batch queries, const Batch keys, Range* spans, int64_t* mailbox) {
  report_bad_offsets(queries, BadIndex::QueryOffset, mailbox, kSpanThreads);
  const bool has_bad_offsets = judge_offsets(keys) == Offsets::Bad;
  if (has_bad_offsets) report_bad_offsets(keys, BadIndex::KeyOffset, mailbox, kSpanThreads);
  const int sequence = blockIdx.x * kSpanThreads + threadIdx.x;
  if (sequence >= keys.sequences) return;
  const Range span{offset_at(keys, sequence), offset_at(keys, sequence + 1)};
  int farthest = 0;
#pragma unroll 1
  for (int entry = 0; has_bad_offsets && entry < sequence; ++entry) farthest = larger(farthest, offset_at(keys, entry));
  spans[sequence] = span.begin >= farthest && span.end >= span.begin ? span : Range{0, -1};
}

}  // namespace

void span_packed_keys(PagedParams& params, const Array<1>& key_offsets, const Launch& launch) {
  const int sequences = params.batch.sequences;
  char* spans = static_cast<char*>(launch.allocate(sequences * sizeof(Range)));
  launch_kernel<key_spans_kernel>({ceil_div(sequences, kSpanThreads), kSpanThreads}, launch, params.batch,
                                  Batch{sequences, params.cache.capacity, key_offsets}, reinterpret_cast<Range*>(spans),
                                  params.mailbox);
  params.starts = {spans + offsetof(Range, begin), {sizeof(Range)}, Scalar::Int32};
  params.cache.lengths = {spans + offsetof(Range, end), {sizeof(Range)}, Scalar::Int32};
  params.mailbox = static_cast<int64_t*>(launch.allocate(kMailboxWords * sizeof(int64_t)));
}

}  // namespace attnmux::portable
