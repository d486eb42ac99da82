// Gradients that several blocks contribute to, kept in fp32 and in register order until a last kernel rounds them.
#pragma once

#include "common/host.h"
#include "common/schedule/sequences.h"
#include "portable/mma.cuh"

namespace attnmux::portable {

struct alignas(arch::kAddWidth * sizeof(float)) SumVector {
  float values[arch::kAddWidth];
};

// A matrix of kColumns is a row-major grid of spans, and a span is a row of vectors for each lane in turn, so that a
// warp's accesses are contiguous. Calls `visit(place, values)` for each of this lane's vectors of `sums`, which start
// at `row` and `column`.
template <int kColumns, int kOwn, int kInner, typename Visit>
__device__ __forceinline__ void for_each_vector(Sums<kOwn, kInner>& sums, float* matrix, int row, int column,
                                                Visit visit) {
  float* first = matrix + (row * kColumns + column * 16 + int(arch::not_hoisted(arch::lane_index())) * arch::kAddWidth);
#pragma unroll
  for (int own = 0; own < kOwn / 16; ++own) {
#pragma unroll
    for (int i = 0; i < kInner / 16 * Tile::kValues; i += arch::kAddWidth) {
      visit(first + own * 16 * kColumns + i * arch::kWarpSize, sums.tile(own, 0) + i);
    }
  }
}

// `parts` matrices for each head, each of `rows` (a multiple of 16), whose sum times `scale` is the head's gradient.
struct GradientSums {
  float* sums;
  TensorView gradient;
  int rows, parts;
  float scale;

  ATTNMUX_INLINE int64_t first_row(int flat_head, int part) const { return (int64_t(flat_head) * parts + part) * rows; }
};

// In the sums of packed sequences, each sequence starts on a tile: at its first slot for keys, and at its first block
// for queries. Only as many tiles as fit `rows` have sums; the main kernel writes the others' gradients itself.
struct PackedSums {
  PackedTiles tiles;  // has no slots if the call is not packed
  int tile_rows;
  bool is_of_keys;
};

// 16 rows of a gradient, and where their sums are. `row` may be past the gradient's end.
struct Strip {
  int batch, head, row;
  int64_t sums_row;

  static __device__ __forceinline__ Strip at(unsigned index, const GradientSums& args, const PackedSums& packed) {
    const TensorView& gradient = args.gradient;
    const Strip spare{0, 0, gradient.length, 0};
    if (packed.tiles.slots == nullptr) {
      const unsigned head_strips = ceil_div(gradient.length, 16), flat_head = index / head_strips;
      if (flat_head >= unsigned(gradient.batch * gradient.heads)) return spare;
      const int row = index % head_strips * 16;
      return {int(flat_head / gradient.heads), int(flat_head % gradient.heads), row,
              args.first_row(flat_head, 0) + row};
    }
    const unsigned tile_strips = packed.tile_rows / 16, tile_index = index / tile_strips;
    if (tile_index >= packed.tiles.tile_count()) return spare;
    const PackedTiles::Slot& slot = packed.tiles.slot(tile_index);
    const Sequence& sequence = slot.sequence;
    const auto [head, tile] = packed.tiles.position(slot, tile_index);
    const int row = tile * packed.tile_rows + index % tile_strips * 16;
    if (packed.is_of_keys) {
      if (slot.first_slot + tile >= args.rows / packed.tile_rows) return spare;
      const int64_t sums_row = args.first_row(head, 0) + slot.first_slot * packed.tile_rows + row;
      return {sequence.key_batch, head, sequence.key_row(gradient) + row, sums_row};
    }
    const int64_t sums_row = int64_t(sequence.block_index(head, 0, packed.tile_rows)) * packed.tile_rows + row;
    if (sums_row >= int64_t(args.rows) * gradient.heads) return spare;
    return {sequence.query_batch, head, sequence.query_row(gradient) + row, sums_row};
  }
};

constexpr int kFinishThreads = 256, kFinishColumns = 64;

// Each warp takes 16 rows of kFinishColumns. The last come first, because they are the likeliest to be in L2.
template <typename Element, int kColumns>
__global__ void __launch_bounds__(kFinishThreads)
    backward_finish_kernel(const GradientSums args, const PackedSums packed) {
  constexpr int kPanels = kColumns / kFinishColumns;
  const TensorView& gradient = args.gradient;
  const int64_t warp = int64_t(gridDim.x - 1 - blockIdx.x) * (kFinishThreads / arch::kWarpSize) + arch::warp_index();
  const Strip strip = Strip::at(warp / kPanels, args, packed);
  const int column = warp % kPanels * kFinishColumns;
  if (strip.row >= gradient.length || column >= gradient.width) return;

  Sums<16, kFinishColumns> total;
  for (int part = 0; part < args.parts; ++part) {
    float* rows = args.sums + (strip.sums_row + int64_t(part) * args.rows) * kColumns;
    for_each_vector<kColumns>(total, rows, 0, column, [](const float* place, float* values) {
      const SumVector vector = *reinterpret_cast<const SumVector*>(place);
#pragma unroll
      for (int i = 0; i < arch::kAddWidth; ++i) values[i] += vector.values[i];
    });
  }
#pragma unroll
  for (float& value : total.values) value *= args.scale;
  store_sums<Element>(total, gradient, strip.batch, strip.head, strip.row, column);
}

template <typename Element, int kColumns>
void launch_finish(const GradientSums& args, const PackedSums& packed, int warp_size, const Launch& launch) {
  const TensorView& gradient = args.gradient;
  const int64_t strips = packed.tiles.slots != nullptr
                             ? int64_t(packed.tiles.most_tiles) * (packed.tile_rows / 16)
                             : int64_t(gradient.batch) * gradient.heads * ceil_div(gradient.length, 16);
  const int blocks = ceil_div<int64_t>(strips * (kColumns / kFinishColumns), kFinishThreads / warp_size);
  launch_kernel<backward_finish_kernel<Element, kColumns>>({blocks, kFinishThreads}, launch, args, packed);
}

}  // namespace attnmux::portable
