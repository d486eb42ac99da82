// Adds up the pieces of a cut task: in the last of its blocks to finish, if that is little work, and else in a kernel
// of its own (decode.cu), which the whole chip shares.
#pragma once

#include "portable/decode/rows.cuh"

namespace attnmux::portable {

// Each lane adds every few pieces, kAtOnce at a time, and then the lanes add up their results, all in a fixed order.
// `block` is this one's number among those that share the task. `await_pieces` comes before any is read, once
// their places are known, and may call the merge off.
template <int kThreads, int kAtOnce, typename Await>
__device__ __forceinline__ void merge_task(const DecodeArguments& args, const CutTask& task, int kv_head, int block,
                                           Await await_pieces) {
  const int lanes = args.merge_lanes, together = kThreads / args.merge_lanes, thread = arch::not_hoisted(threadIdx.x);
  const int lane = thread % args.merge_lanes, own = thread / args.merge_lanes;
  const int start = block * together;
#pragma unroll 1
  for (int first = start; first < task.rows * args.chunks; first += args.merge_blocks * together) {
    const int row = (first + own) / args.chunks, column = (first + own) % args.chunks * 8;
    const int pieces = row < task.rows ? task.pieces : 0;
    const PiecePlaces places(args, task, kv_head, row, column);
    const RowEnd end = end_of(args, task, kv_head, smaller(row, task.rows - 1));
    if (first == start && !await_pieces()) return;
    Partial result;
#pragma unroll 1
    for (int piece = lane; piece < pieces; piece += kAtOnce * lanes) {
      Partial parts[kAtOnce + 1] = {result};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (piece + i * lanes < pieces) parts[i + 1] = places.load(piece + i * lanes);
      }
      result = Partial::sum_of(parts);
    }
    float row_max = result.softmax.row_max;
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) row_max = fmaxf(row_max, arch::shuffle_xor(row_max, bit));
    result = Partial::sum_of({result, {{row_max, 0.f}}});
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) {
      result.softmax.row_sum += arch::shuffle_xor(result.softmax.row_sum, bit);
#pragma unroll
      for (int i = 0; i < 8; ++i) result.sums[i] += arch::shuffle_xor(result.sums[i], bit);
    }
    if (lane == 0 && pieces > 0) end.write(args, column, result);
  }
}

// For the whole block, after a barrier: publishes its piece. Returns whether it is the task's last, and so can read
// them all. The last leaves the counter at zero for the next launch.
__device__ __forceinline__ bool arrive(const DecodeArguments& args, const CutTask& task, int kv_head,
                                       bool& shared_answer) {
  if (threadIdx.x == 0) {
    unsigned* counter = args.arrivals + (task.team * args.kv_heads + kv_head);
    shared_answer = arch::count_arrival(counter) == unsigned(task.pieces - 1);
    if (shared_answer) *counter = 0;
  }
  __syncthreads();
  return arch::uniform(shared_answer);
}

}  // namespace attnmux::portable
