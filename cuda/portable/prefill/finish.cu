// Writes the rows that a prefill call's forward kernel has not: those of split tiles, of sequences with no key or with
// a bad index value, and of tokens outside every sequence. Each piece's block merges a share of its tile's rows.
#include "portable/prefill/plan.h"
#include "portable/serving/results.cuh"

namespace attnmux::portable {
namespace {

constexpr int kThreads = 256, kBlocksEach = 4;

// Eight columns of a row, over all its pieces in a fixed order. The sums stay an average, which cannot overflow.
__device__ __forceinline__ Partial merge_pieces(const PrefillArguments& args, const PrefillTile& tile, int row,
                                                int column) {
  constexpr int kAtOnce = 4;
  Partial result;
#pragma unroll 1
  for (int first = 0; first < tile.pieces; first += kAtOnce) {
    Partial parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t place = tile.first_sum + smaller(first + i, tile.pieces - 1) * tile.rows + row;
      const RowStats stats = args.piece_stats[place];
      const bool is_empty = first + i >= tile.pieces || stats.log_sum == -INFINITY;
      const Softmax softmax{is_empty ? -FLT_MAX : stats.offset, is_empty ? 0.f : exp_of(stats.log_sum)};
      parts[i] = Partial::load(softmax, args.piece_sums + place * args.piece_width + column);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Softmax &old = result.softmax, &part = parts[i].softmax;
      const float row_max = fmaxf(old.row_max, part.row_max);
      const float kept = old.row_sum * exp_of(old.row_max - row_max),
                  added = part.row_sum * exp_of(part.row_max - row_max);
      if (added == 0.f) continue;
      const float inverse = arch::reciprocal(kept + added);
      result.softmax = {row_max, kept + added};
#pragma unroll
      for (int j = 0; j < 8; ++j)
        result.sums[j] = fmaf(result.sums[j], kept * inverse, parts[i].sums[j] * (added * inverse));
    }
  }
  return result;
}

__global__ void __launch_bounds__(kThreads, kBlocksEach) prefill_finish_kernel(const PrefillArguments args) {
  const PagedParams& params = args.params;
  const int chunks = args.piece_width / 8;
  // The plan was complete before this started. Only the forward kernel's results, and its bad pages, need a wait.
  PrefillQueues queues = *args.queues;
  if (!queues.has_unfinished) {
    arch::wait_for_previous_kernel();
    queues.has_unfinished = *static_cast<volatile int*>(&args.queues->has_unfinished);
  }
  fill_unowned_tokens(args, queues.offsets, kThreads);
#pragma unroll 1
  for (int index = (queues.has_unfinished ? 0 : queues.ends[kLight]) + blockIdx.x; index < queues.ends[kKeyless];
       index += gridDim.x) {
    const PrefillTile tile = args.tiles.load(index);
    arch::wait_for_previous_kernel();
    const bool is_spoilt = args.is_spoilt[tile.sequence];
    if (tile.pieces == 1 && !is_spoilt) continue;
    if (is_spoilt && (tile.piece | tile.first_row | tile.kv_head) == 0)
      find_bad_index(params, tile.sequence, threadIdx.x, kThreads);
    const int all = tile.rows * chunks, share = ceil_div<unsigned>(all, larger(tile.pieces, 1));
#pragma unroll 1
    for (int work = tile.piece * share + threadIdx.x; work < smaller((tile.piece + 1) * share, all); work += kThreads) {
      const int row = unsigned(work) / chunks, column = unsigned(work) % chunks * 8;
      const auto [query, head] = RowOwner::of(args, tile.kv_head, tile.first_row + row);
      const Partial result = is_spoilt ? Partial{{-FLT_MAX, NAN}} : merge_pieces(args, tile, row, column);
      RowEnd end = RowEnd::at(params, tile.sequence, tile.first_token + query, head);
      end.value_scale = tile.value_scale / PrefillArguments::kPieceScale * result.softmax.row_sum;
      end.sink = sink_of(params, head);
      end.write(args, column, result);
    }
  }
  arch::wait_for_previous_kernel();  // or this kernel could end first
}

}  // namespace

void finish_prefill(const PrefillArguments& args, const Launch& launch) {
  const DeviceFacts& device = device_facts(launch.device);
  const int blocks = smaller(args.blocks, device.multiprocessors) * kBlocksEach;
  launch_kernel<prefill_finish_kernel>({blocks, kThreads, 0, arch::chains_kernels(device.family)}, launch, args);
}

}  // namespace attnmux::portable
