// Copies keys and values out of their pages, for the sequences that a prefill kernel will serve. One warp decides who
// gets a place, and then each warp of a second kernel copies a token at a time. There is no shared memory.
#include "common/host.h"
#include "portable/arrays.cuh"

namespace attnmux::portable {
namespace {

constexpr int kThreads = 256, kBlocksEach = 8;

// They are the last of the sequence's.
__device__ __forceinline__ int keys_wanted(const GatherParams& params, int sequence) {
  const DecodeParams& attention = params.attention;
  const int queries = tokens_of(attention.batch, sequence).size(), keys = slots_of(attention, sequence).size();
  if (queries < params.least_queries) return 0;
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
    if (first + lane <= sequences) params.attention.gathered[first + lane] = own_offset;
  }
}

__global__ void __launch_bounds__(kThreads) gather_kernel(const GatherParams params) {
  constexpr int kWarps = kThreads / arch::kWarpSize;
  const Cache& cache = params.attention.cache;
  const int* offsets = params.attention.gathered;
  const int sequences = params.attention.batch.sequences, tokens = offsets[sequences];
  const int chunks = ceil_div(larger(cache.key.width, cache.value.width), 8);
  for (int token = blockIdx.x * kWarps + arch::warp_index(); token < tokens; token += gridDim.x * kWarps) {
    const int sequence = sequence_holding(token, sequences, [offsets](int index) { return offsets[index]; });
    const int position = slots_of(params.attention, sequence).end - (offsets[sequence + 1] - token);
    const int entry = cache.table.data ? index_at(cache.table, sequence, position / cache.page_size) : sequence;
    const int page = clamped(entry, 0, cache.pages - 1), slot = position % cache.page_size;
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
