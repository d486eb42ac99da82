// The host side of the decode kernel, and the kernel that merges the pieces of its cut tasks.
//
// The merge is a launch of its own, because letting the last block merge takes counters that start at zero, and memory
// that a graph or another stream may use has none. Where launches chain, it is already waiting when decode ends.
#include "portable/decode.cuh"

#include <stdexcept>

#include "instances.h"

namespace attnmux::portable {

#define ATTNMUX_DECLARE(Stored, head_dim) \
  extern template void launch_decode<Stored, head_dim>(const DecodeParams&, const Launch&);
ATTNMUX_DECODE_INSTANCES(ATTNMUX_DECLARE)
#undef ATTNMUX_DECLARE

namespace {

constexpr int kMergeThreads = 128, kMergeBatch = 4, kMostMergeRows = 8, kMostSplits = 128;
constexpr int kShortCapacity = 256;  // cutting so few keys gains less than the merge costs

// A block takes one row at a time. Each thread adds eight columns of every few pieces, in a fixed order.
__global__ void __launch_bounds__(kMergeThreads) decode_finish_kernel(const DecodeArguments args, int row_blocks) {
  __shared__ Softmax softmax[kMergeThreads];
  __shared__ float4 sums[kMergeThreads][2];
  const unsigned kv_heads = args.params.cache.heads, row_lanes = args.piece_width / 8,
                 turns = kMergeThreads / row_lanes;
  const int team = blockIdx.x / row_blocks / kv_heads * larger(args.splits, 1);
  const int kv_head = blockIdx.x / row_blocks % kv_heads, turn = threadIdx.x / row_lanes,
            column = threadIdx.x % row_lanes * 8;
  arch::wait_for_previous_kernel();
  const CutTask task = args.cut_tasks[team];
  if (task.pieces == 0) return;
  for (int row = blockIdx.x % row_blocks; row < task.rows; row += row_blocks) {
    Partial result;
#pragma unroll 1
    for (int first = turn; first < task.pieces && turn < int(turns); first += kMergeBatch * turns) {
      Partial batch[kMergeBatch];
#pragma unroll
      for (int i = 0; i < kMergeBatch; ++i) {
        const int64_t place = args.place_of(task, team, kv_head, row, smaller(first + i * turns, task.pieces - 1));
        batch[i] = Partial::load(args.piece_softmax[place], args.piece_sums + place * args.piece_width + column);
      }
#pragma unroll
      for (int i = 0; i < kMergeBatch; ++i) {
        if (int(first + i * turns) < task.pieces) result.add(batch[i]);
      }
    }
    softmax[threadIdx.x] = result.softmax;
    result.store_sums(&sums[threadIdx.x][0].x);
    __syncthreads();
    if (turn == 0) {
      for (int other = 1; other < smaller(turns, task.pieces); ++other) {
        const int thread = other * row_lanes + threadIdx.x;
        result.add(Partial::load(softmax[thread], &sums[thread][0].x));
      }
      finish_row(args, task, kv_head, row, column, result);
    }
    __syncthreads();
  }
}

Layout layout_of(const CacheSide& side, int page_size, bool takes_columns, int64_t& run_stride) {
  const Array<4>& entries = side.entries;
  const int bytes = bytes_of(entries.type), run = 16 / bytes;
  const bool is_grouped = (1 << side.group_shift) < side.width;
  const int64_t outer = reinterpret_cast<uintptr_t>(entries.data) | entries.strides[0] | entries.strides[2];
  run_stride = is_grouped ? side.group_stride : 16;
  if (entries.strides[3] == bytes && side.width % run == 0 && (outer | entries.strides[1] | run_stride) % 16 == 0 &&
      (!is_grouped || (1 << side.group_shift) == run)) {
    return Layout::Rows;
  }
  const bool is_columns = entries.strides[1] == bytes && page_size % run == 0 && (outer | entries.strides[3]) % 16 == 0;
  return takes_columns && is_columns && !is_grouped ? Layout::Columns : Layout::Scattered;
}

template <typename Stored>
bool holds(Scalar type) {
  if (std::is_same_v<Stored, Float8>) return is_fp8(type);
  return type == (std::is_same_v<Stored, BFloat16> ? Scalar::BFloat16 : Scalar::Float16);
}

}  // namespace

DecodeArguments plan_decode(const DecodeParams& params, const DecodeGrid& grid, const Launch& launch) {
  const Batch& batch = params.batch;
  const Cache& cache = params.cache;
  DecodeArguments args{params};
  args.key_layout = layout_of(cache.key, cache.page_size, false, args.key_run_stride);
  args.value_layout = layout_of(cache.value, cache.page_size, true, args.value_run_stride);
  args.group = params.heads / cache.heads;
  args.splits = params.partitions.count > 0 ? params.partitions.count : smaller(params.splits, kMostSplits);
  if (args.splits == 0 && cache.capacity <= kShortCapacity) args.splits = 1;

  const bool is_packed = batch.offsets.data != nullptr;
  const int64_t rows = int64_t(batch.tokens) * args.group;
  const int64_t most_tasks =
      is_packed ? rows / grid.rows + batch.sequences : ceil_div<int64_t>(rows, grid.rows) * batch.sequences;
  int64_t teams = most_tasks * args.splits;
  if (args.splits == 0) {
    // One wave if that leaves few places empty, and else so many that the last one matters little.
    const int places = device_facts(launch.device).multiprocessors * grid.blocks;
    const int64_t most_cost = most_tasks * (ceil_div(cache.capacity, grid.step_keys) + 1);
    teams = places % cache.heads <= places / 4 ? places / cache.heads : ceil_div(4 * places, cache.heads);
    teams = std::min(teams, ceil_div<int64_t>(most_cost, kLeastShare));
    if (teams == 1 && most_tasks == 1) args.splits = 1;
  }
  if (teams * cache.heads > INT_MAX / kMostMergeRows) {
    throw std::invalid_argument("attnmux: too many sequences, heads and splits for one call");
  }
  args.teams = teams;
  args.tile_rows = std::min<int64_t>(rows, grid.rows);
  args.piece_width = ceil_div(cache.value.width, 8) * 8;
  if (args.splits == 1 || teams == 1) return args;

  const int64_t all_rows = is_packed ? rows : rows * batch.sequences;
  const size_t places = cache.heads * (args.splits == 0 ? 2 * teams * args.tile_rows : all_rows * args.splits);
  const size_t sum_bytes = places * args.piece_width * sizeof(float), softmax_bytes = places * sizeof(Softmax);
  char* memory = static_cast<char*>(launch.allocate(sum_bytes + softmax_bytes + teams * sizeof(CutTask)));
  args.piece_sums = reinterpret_cast<float*>(memory);
  args.piece_softmax = reinterpret_cast<Softmax*>(memory + sum_bytes);
  args.cut_tasks = reinterpret_cast<CutTask*>(memory + sum_bytes + softmax_bytes);
  return args;
}

void merge_cut_tasks(const DecodeArguments& args, const Launch& launch) {
  const int row_blocks = smaller(args.tile_rows, kMostMergeRows);
  const int blocks = args.teams / larger(args.splits, 1) * args.params.cache.heads * row_blocks;
  const bool is_chained = arch::chains_kernels(device_facts(launch.device).family);
  launch_kernel<decode_finish_kernel>({blocks, kMergeThreads, 0, is_chained}, launch, args, row_blocks);
}

void run_decode(const DecodeParams& params, const Launch& launch) {
  const Cache& cache = params.cache;
#define ATTNMUX_TRY(Stored, head_dim)                                                                  \
  if (holds<Stored>(cache.key.entries.type) && larger(cache.key.width, cache.value.width) <= head_dim) \
    return launch_decode<Stored, head_dim>(params, launch);
  ATTNMUX_DECODE_INSTANCES(ATTNMUX_TRY)
#undef ATTNMUX_TRY
  throw std::invalid_argument("attnmux: no decode kernel was built for this dtype and these head dims");
}

}  // namespace attnmux::portable
