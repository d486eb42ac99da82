// Writes the rows that a prefill call's forward loop has not: those of split tiles, and of sequences with no key or
// with a bad index value.
//
// A strand is what one thread merges: some chunks of eight columns from one row. It has several if the pieces are few,
// so that as many loads travel at once either way. Each piece stands for a share of its tile's strands.
#pragma once

#include "portable/prefill/plan.h"
#include "portable/serving/results.cuh"

namespace attnmux::portable {

constexpr int kChunksAtOnce = 8, kLongStrand = 4, kFewPieces = 4;

__device__ __forceinline__ unsigned row_strands(const PrefillArguments& args, const PrefillTile& tile) {
  return tile.pieces > kFewPieces ? args.piece_width / 8 : ceil_div<unsigned>(args.piece_width, 8 * kLongStrand);
}

// Shares are whole multiples of 32, so the last pieces may have none.
__device__ __forceinline__ Range share_of(const PrefillArguments& args, const PrefillTile& tile) {
  const int all = tile.rows * row_strands(args, tile), each = ceil_div<unsigned>(all, 32 * larger(tile.pieces, 1)) * 32;
  return {smaller(tile.piece * each, all), smaller((tile.piece + 1) * each, all)};
}

// Over all pieces in a fixed order. The sums stay an average, which cannot overflow.
template <int kChunks>
__device__ __forceinline__ Softmax merge_pieces(const PrefillArguments& args, const PrefillTile& tile, int row,
                                                const int (&columns)[kChunks], Eight (&sums)[kChunks]) {
  constexpr int kAtOnce = kChunksAtOnce / kChunks;
  Softmax merged{-FLT_MAX, 0.f};
#pragma unroll 1
  for (int first = 0; first < tile.pieces; first += kAtOnce) {
    RowStats stats[kAtOnce];
    Partial parts[kAtOnce][kChunks];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t place = tile.first_sum + smaller(first + i, tile.pieces - 1) * tile.rows + row;
      stats[i] = args.piece_stats[place];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int column = smaller(columns[chunk], args.piece_width - 8);
        parts[i][chunk] = Partial::load({}, args.piece_sums + place * args.piece_width + column);
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool is_empty = first + i >= tile.pieces || stats[i].log_sum == -INFINITY;
      const float part_max = is_empty ? -FLT_MAX : stats[i].offset, row_max = fmaxf(merged.row_max, part_max);
      const float kept = merged.row_sum * exp_of(merged.row_max - row_max);
      const float added = (is_empty ? 0.f : exp_of(stats[i].log_sum)) * exp_of(part_max - row_max);
      if (added == 0.f) continue;
      const float inverse = arch::reciprocal(kept + added);
      merged = {row_max, kept + added};
#pragma unroll
      for (int j = 0; j < 8 * kChunks; ++j)
        sums[j / 8][j % 8] = fmaf(sums[j / 8][j % 8], kept * inverse, parts[i][j / 8].sums[j % 8] * (added * inverse));
    }
  }
  return merged;
}

template <int kChunks>
__device__ __forceinline__ void finish_strand(const PrefillArguments& args, const PrefillTile& tile, bool is_spoilt,
                                              unsigned strand) {
  const PagedParams& params = args.params;
  const unsigned strands = row_strands(args, tile), row = strand / strands;
  int columns[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) columns[chunk] = (strand % strands + chunk * strands) * 8;
  const auto [query, head] = RowOwner::of(args, tile.kv_head, tile.first_row + row);
  RowEnd end = RowEnd::at(params, tile.sequence, tile.first_token + query, head);
  end.out = end.out.plain_if(true);  // see row_of
  end.out.width = args.piece_width;
  end.sink = sink_of(params, head);
  Eight sums[kChunks] = {};
  const Softmax softmax = is_spoilt ? Softmax{-FLT_MAX, NAN} : merge_pieces(args, tile, row, columns, sums);
  end.value_scale = tile.value_scale / PrefillArguments::kPieceScale * softmax.row_sum;
  // A loop, as this code mostly runs once, and so at the speed at which it is fetched.
#pragma unroll 1
  for (int column = columns[0]; column < args.piece_width; column += 8 * strands) {
    end.write(args, column, {softmax, sums[0]});
#pragma unroll
    for (int chunk = 1; chunk < kChunks; ++chunk) sums[chunk - 1] = sums[chunk];
  }
}

// For one of `threads` that write a piece's share.
__device__ __forceinline__ void finish_share(const PrefillArguments& args, const PrefillTile& tile, bool is_spoilt,
                                             int thread, int threads) {
  if (is_spoilt && (tile.piece | tile.first_row | tile.kv_head) == 0)
    find_bad_index(args.params, tile.sequence, thread, threads);
  const Range share = share_of(args, tile);
#pragma unroll 1
  for (int strand = share.begin + thread; strand < share.end; strand += threads) {
    if (is_spoilt || tile.pieces > kFewPieces) {
      finish_strand<1>(args, tile, is_spoilt, strand);
    } else {
      finish_strand<kLongStrand>(args, tile, false, strand);
    }
  }
}

}  // namespace attnmux::portable
