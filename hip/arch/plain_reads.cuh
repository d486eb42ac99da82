// Operands from LDS where no read transposes, which is on all but CDNA4. A lane reads 8 bytes of a row at a time, and
// transposes in its registers.
#pragma once

#include "arch/layout.cuh"

namespace attnmux::arch {

constexpr bool kReadsTranspose = false;
constexpr int kRowPadding = 4;  // elements; 8-byte reads of 16 consecutive rows then cover 32 banks

// The depth of an operand's i-th element along a row, for this lane.
__device__ __forceinline__ int depth_in_row(int i) { return lane_depth() + depth_offset(i); }

__device__ __forceinline__ Operand load_row(const uint16_t* row) { return load_row_as_sums(row); }

template <int kPitch>
__device__ __forceinline__ Operand load_left_transposed(const uint16_t* corner) {
  const uint16_t* column = corner + lane_depth() * kPitch + TileLayout::lane_own();
  Vector<uint16_t, 2 * kOperandPairs> elements;
#pragma unroll
  for (int i = 0; i < 2 * kOperandPairs; ++i) elements[i] = column[depth_offset(i) * kPitch];
  return __builtin_bit_cast(Operand, elements);
}

// The even columns go to one tile and the odd ones to the other, so that a lane transposes whole words.
__device__ constexpr int span_column(int tile, int inner) { return 2 * inner + tile; }

// A word for each depth, in their order.
template <int kPitch>
__device__ __forceinline__ void load_right_span(const uint16_t* corner, Operand (&right)[2]) {
  const uint16_t* columns = corner + lane_depth() * kPitch + 2 * lane_right_row();
#pragma unroll
  for (int i = 0; i < 2 * kOperandPairs; ++i) {
    right[i / kOperandPairs][i % kOperandPairs] =
        *reinterpret_cast<const uint32_t*>(columns + depth_offset(i) * kPitch);
  }
}

__device__ __forceinline__ void sort_span(Operand (&right)[2]) {
  const Operand read[2] = {right[0], right[1]};
  const auto word = [&](int depth) { return read[depth / kOperandPairs][depth % kOperandPairs]; };
#pragma unroll
  for (int i = 0; i < kOperandPairs; ++i) {
    right[0][i] = low_halves(word(2 * i), word(2 * i + 1));
    right[1][i] = high_halves(word(2 * i), word(2 * i + 1));
  }
}

// Rounds eight consecutive columns of a span's two tiles, from each one's value `first` on.
template <typename Element>
__device__ __forceinline__ Run round_run(const float* values, int first) {
  Run run{2 * (TileLayout::lane_inner() + first)};
#pragma unroll
  for (int i = 0; i < 4; ++i) run.pairs[i] = pack<Element>(values[first + i], values[TileLayout::kValues + first + i]);
  return run;
}

}  // namespace attnmux::arch
