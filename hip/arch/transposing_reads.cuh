// Operands from LDS on CDNA4, whose reads can transpose. Its 64 banks serve a read of one address at twice the rate of
// a pair of reads, so rows are read 16 bytes at a time. Which lanes read together is from HipKittens' measurements.
#pragma once

#include "arch/layout.cuh"

namespace attnmux::arch {

constexpr bool kReadsTranspose = true;

// Elements. Rows are then an odd number of 8 banks apart, at which neither kind of read has a conflict.
constexpr int kRowPadding = 16;

// A lane has eight consecutive depths. That is not the order of rounded sums, but only another row ever meets it.
__device__ __forceinline__ int depth_in_row(int i) { return lane_index() / 16 * 8 + i; }

__device__ __forceinline__ Operand load_row(const uint16_t* row) {
  return *reinterpret_cast<const Operand*>(row + depth_in_row(0));
}

// Each 16 lanes read four rows of 16 columns, and each is given one column.
template <int kPitch>
__device__ __forceinline__ Operand load_left_transposed(const uint16_t* corner) {
  using Four = __attribute__((address_space(3))) Vector<short, 4>;
  const uint16_t* first = corner + lane_index() / 4 * kPitch + lane_index() % 4 * 4;
  const auto read = [&](int row) {
    const auto column = __builtin_amdgcn_ds_read_tr16_b64_v4i16((Four*)(first + row * kPitch));
    return __builtin_bit_cast(Vector<uint32_t, 2>, column);
  };
  Operand operand;
  operand.lo = read(0), operand.hi = read(16);
  return operand;
}

__device__ constexpr int span_column(int tile, int inner) { return tile * 16 + inner; }

template <int kPitch>
__device__ __forceinline__ void load_right_span(const uint16_t* corner, Operand (&right)[2]) {
  right[0] = load_left_transposed<kPitch>(corner);
  right[1] = load_left_transposed<kPitch>(corner + 16);
}

__device__ __forceinline__ void sort_span(Operand (&)[2]) {}

// Neighbouring groups of lanes trade four columns of one tile for four of the other, and then have eight in a row.
template <typename Element>
__device__ __forceinline__ Run round_run(const float* values, int) {
  const int group = lane_index() / 16;
  Run run{group % 2 * 16 + group / 2 * 8};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto traded =
        __builtin_amdgcn_permlane16_swap(pack<Element>(values[2 * i], values[2 * i + 1]),
                                         pack<Element>(values[2 * i + 4], values[2 * i + 5]), false, false);
    run.pairs[i] = traded[0], run.pairs[2 + i] = traded[1];
  }
  return run;
}

}  // namespace attnmux::arch
