// Copies keys and values out of their pages, for the sequences that a prefill kernel will serve. One warp decides who
// gets a place, and then each warp of a second kernel copies a token at a time. There is no shared memory.
//
// A sequence with a bad length or page is left to the decode kernel, which reports it.
#include "common/host.h"
#include "portable/indices.cuh"

namespace attnmux::portable {
namespace {

constexpr int kThreads = 256, kBlocksEach = 8;

// They are the last of the sequence's.
__device__ __forceinline__ int keys_wanted(const GatherParams& params, int sequence) {
  const DecodeParams& attention = params.attention;
  const int queries = tokens_of(attention.batch, sequence).size(), keys = slots_of(attention, sequence).size();
  if (queries < params.least_queries || keys < 0) return 0;
  return attention.bottom_right ? smaller(keys, queries + attention.left) : keys;
}

__global__ void __launch_bounds__(kThreads) place_kernel(const GatherParams params) {
  if (threadIdx.x >= arch::kWarpSize) return;
  const int sequences = params.attention.batch.sequences, lane = threadIdx.x;
  int taken = 0;
  for (int first = 0; first <= sequences; first += arch::kWarpSize) {
    const int own_keys = first + lane < sequences ? keys_wanted(params, first + lane) : 0;
    int own_offset = 0;
#pragma unroll 1
    for (int turn = 0; turn < arch::kWarpSize; ++turn) {
      const int keys = arch::shuffle(own_keys, turn);
      if (turn == lane) own_offset = taken;
      if (keys <= params.room - taken) taken += keys;
    }
    if (first + lane <= sequences) params.attention.gathered.offsets[first + lane] = own_offset;
    if (first + lane < sequences) params.attention.gathered.has_bad_page[first + lane] = false;
  }
}

// The last sequence whose offset is not past this token.
__device__ __forceinline__ int sequence_holding(int token, int sequences, const int* offsets) {
  int first = 0;
  for (int end = sequences; end - first > 1;) {
    const int middle = (first + end) / 2;
    (offsets[middle] <= token ? first : end) = middle;
  }
  return first;
}

__global__ void __launch_bounds__(kThreads) gather_kernel(const GatherParams params) {
  constexpr int kWarps = kThreads / arch::kWarpSize;
  const Cache& cache = params.attention.cache;
  const int* offsets = params.attention.gathered.offsets;
  const int sequences = params.attention.batch.sequences, tokens = offsets[sequences];
  const int chunks = ceil_div(larger(cache.key.width, cache.value.width), 8);
  for (int token = blockIdx.x * kWarps + arch::warp_index(); token < tokens; token += gridDim.x * kWarps) {
    const int sequence = sequence_holding(token, sequences, offsets);
    const int position = slots_of(params.attention, sequence).end - (offsets[sequence + 1] - token);
    const int page = cache.table.data ? index_at(cache.table, sequence, position / cache.page_size) : sequence;
    const int slot = position % cache.page_size;
    if (!is_page(cache, page)) {
      params.attention.gathered.has_bad_page[sequence] = true;
      continue;
    }
    for (int work = arch::lane_index(); work < cache.heads * chunks; work += arch::kWarpSize) {
      const int head = work / chunks, column = work % chunks * 8;
      const Row key = Row::of(cache.key, page, slot, head), value = Row::of(cache.value, page, slot, head);
      const Fetched fetched[2] = {key.fetch(column), value.fetch(column)};
      Row::of(params.key, key.width, token, head).store(column, key.decode(fetched[0]));
      Row::of(params.value, value.width, token, head).store(column, value.decode(fetched[1]));
    }
  }
}

}  // namespace

void run_gather(const GatherParams& params, const Launch& launch) {
  const int blocks = smaller(ceil_div(params.room, 4), device_facts(launch.device).multiprocessors * kBlocksEach);
  launch_kernel<place_kernel>({1, kThreads}, launch, params);
  launch_kernel<gather_kernel>({blocks, kThreads}, launch, params);
}

}  // namespace attnmux::portable
