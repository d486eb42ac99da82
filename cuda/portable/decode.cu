// The host side of the decode kernel, and the kernel that merges the pieces of its cut tasks.
//
// The merge is a launch of its own, because letting the last block merge takes counters that start at zero, and memory
// that a graph or another stream may use has none. Where launches chain, its launch overlaps the decode kernel.
#include "portable/decode.cuh"

#include <stdexcept>

#include "instances.h"

namespace attnmux::portable {

#define ATTNMUX_DECLARE(Stored, head_dim) \
  extern template void launch_decode<Stored, head_dim>(const DecodeParams&, const Launch&);
ATTNMUX_DECODE_INSTANCES(ATTNMUX_DECLARE)
#undef ATTNMUX_DECLARE

namespace {

// Many small blocks fit a multiprocessor, so the merge is one wave however many tasks were cut.
constexpr int kMergeThreads = 128, kMergeBlocks = 10;
constexpr int kMostSplits = 128;
constexpr int kShortCapacity = 256;  // cutting so few keys gains less than the merge costs

struct MergeGrid {
  int lanes;   // that take eight columns of one row, a power of two
  int blocks;  // for each task and KV head
};

// Each lane adds every few pieces, and then the lanes add up their results, all in a fixed order.
__global__ void __launch_bounds__(kMergeThreads, kMergeBlocks)
    decode_finish_kernel(const DecodeArguments args, const MergeGrid grid) {
  const unsigned kv_heads = args.params.cache.heads, chunks = args.piece_width / 8, lanes = grid.lanes;
  const unsigned at_once = kMergeThreads / lanes, lane = threadIdx.x % lanes, own = threadIdx.x / lanes;
  const unsigned block = blockIdx.x % grid.blocks, kv_head = blockIdx.x / grid.blocks % kv_heads;
  const CutTask* listed =
      args.cut_tasks + arch::not_hoisted(blockIdx.x / grid.blocks / kv_heads * larger(args.splits, 1));
  arch::wait_for_previous_kernel();
  const CutTask task = *listed;
  if (task.pieces < 2) return;
  for (unsigned first = block * at_once; first < task.rows * chunks; first += grid.blocks * at_once) {
    const int row = (first + own) / chunks, column = (first + own - row * chunks) * 8;
    const int pieces = row < task.rows ? task.pieces : 0;
    const auto load = [&](int piece) {
      const int64_t place = args.place_of(task, kv_head, row, piece);
      return Partial::load(args.piece_softmax[place], args.piece_sums + place * args.piece_width + column);
    };
    Partial result;
#pragma unroll 1
    for (int piece = lane; piece < pieces; piece += 2 * lanes) {
      const Partial one = load(piece), other = load(smaller(piece + lanes, pieces - 1));
      result.add(one);
      if (int(piece + lanes) < pieces) result.add(other);
    }
    float largest = result.softmax.largest;
    for (unsigned bit = 1; bit < lanes; bit *= 2) largest = fmaxf(largest, arch::shuffle_xor(largest, bit));
    result.add({{largest, 0.f}});
#pragma unroll 1
    for (unsigned bit = 1; bit < lanes; bit *= 2) {
      result.softmax.total += arch::shuffle_xor(result.softmax.total, bit);
#pragma unroll
      for (int i = 0; i < 8; ++i) result.sums[i] += arch::shuffle_xor(result.sums[i], bit);
    }
    if (lane == 0 && pieces > 0) finish_row(args, task, kv_head, row, column, result);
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
    // Tasks that are alike, and nearly divide the teams, are better cut where no team gets the ends of two.
    const bool are_alike = cache.lengths.data == nullptr;
    if (are_alike && teams % most_tasks <= teams / 8) {
      args.splits = std::min<int64_t>(teams / most_tasks, ceil_div(cache.capacity, kLeastShare * grid.step_keys));
      teams = most_tasks * args.splits;
    }
  }
  if (teams * cache.heads > INT_MAX / 2) {
    throw std::invalid_argument("attnmux: too many sequences, heads and splits for one call");
  }
  args.teams = teams;
  args.lists_by_sequence = args.splits == 0 && !is_packed && rows <= grid.rows && batch.sequences <= teams;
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
  const DeviceFacts& device = device_facts(launch.device);
  const int sequences = args.params.batch.sequences;
  const int listed = args.lists_by_sequence ? sequences : args.teams / larger(args.splits, 1);
  const int tasks = listed * args.params.cache.heads,
            pieces = args.splits ? args.splits : ceil_div(args.teams, sequences);
  MergeGrid grid{4};
  while (grid.lanes < 32 && 2 * grid.lanes < pieces) grid.lanes *= 2;
  const int needed = ceil_div(args.tile_rows * args.piece_width / 8 * grid.lanes, kMergeThreads);
  grid.blocks = smaller(needed, larger(device.multiprocessors * kMergeBlocks / tasks, 1));
  const LaunchShape shape{tasks * grid.blocks, kMergeThreads, 0, arch::chains_kernels(device.family)};
  launch_kernel<decode_finish_kernel>(shape, launch, args, grid);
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
