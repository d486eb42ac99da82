// Where the decode kernel and its merge leave a row's pieces and its result.
#pragma once

#include "portable/decode/schedule.cuh"
#include "portable/serving/results.cuh"

namespace attnmux::portable {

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

__device__ __forceinline__ RowEnd end_of(const DecodeArguments& args, const CutTask& task, int kv_head, int row) {
  const PagedParams& params = args.params;
  const auto [query, head] = RowOwner::of(args, kv_head, task.first_row + row);
  RowEnd end = RowEnd::at(params, task.sequence, task.first_token + query, head);
  end.out = end.out.plain_if(args.is_plain);
  end.value_scale = scale_of(params.cache.value, kv_head) * args.unshift;
  end.sink = sink_of(params, head);
  return end;
}

// For a whole grid. Gives the sequences with no key their zeros, a warp for each.
__device__ __forceinline__ void fill_keyless(const DecodeArguments& args, Offsets offsets, int team, int kv_head,
                                             int threads) {
  const PagedParams& params = args.params;
  const int warps = threads / arch::kWarpSize;
#pragma unroll 1
  for (int sequence = team + threadIdx.x / arch::kWarpSize * args.teams; sequence < params.batch.sequences;
       sequence += warps * args.teams) {
    if (slots_of(params, sequence).size() != 0) continue;
    if (args.cut_tasks != nullptr && args.lists_by_sequence) args.cut_tasks[sequence].pieces = 0;
    const Range tokens = tokens_of(params.batch, sequence, offsets == Offsets::Bad);
    const CutTask task{.sequence = sequence, .first_token = tokens.begin};
#pragma unroll 1
    for (int work = arch::lane_index(); work < tokens.size() * args.group * args.chunks; work += arch::kWarpSize)
      end_of(args, task, kv_head, work / args.chunks).write(args, work % args.chunks * 8, {});
  }
}

__device__ __forceinline__ void write_partition(const DecodeArguments& args, const Piece& piece, int kv_head, int row,
                                                int column, const Partial& result) {
  const Partitions& partitions = args.params.partitions;
  const CacheSide& value = args.params.cache.value;
  const int sequence = piece.task.sequence, head = RowOwner::of(args, kv_head, piece.task.first_row + row).head;
  Row::of(partitions.outputs, value.width, sequence, head, piece.number)
      .store(column, result.normalised(scale_of(value, kv_head) * args.unshift, args.largest_output));
  if (column > 0) return;
  const auto [row_max, row_sum] = result.softmax;
  fp32_at(partitions.maxima, sequence, head, piece.number) = row_sum == 0.f ? -INFINITY : row_max;
  fp32_at(partitions.totals, sequence, head, piece.number) = row_sum;
}

}  // namespace attnmux::portable
