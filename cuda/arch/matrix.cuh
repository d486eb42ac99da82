// The matrix unit of sm80 and later, as cuda/portable sees it. hip/arch has a header of the same name for AMD.
//
// An MMA is sums[own][inner] += left[own][depth] * right[inner][depth], in tiles of 16 by 16. A lane has few own
// indices and several inner ones, laid out so that a rounded tile of sums is the left operand of an MMA over its
// inner axis. `corner` points into a matrix in shared memory whose rows are kPitch elements apart.
#pragma once

#include "arch/fragment_store.cuh"
#include "arch/intrinsics.cuh"

namespace attnmux::arch {

constexpr int kDepth = 16;
constexpr bool kReadsTranspose = true;  // and so `store_left_transposed` is not needed
constexpr int kRowPadding = 8;          // elements; it spreads any eight consecutive rows over all banks

// Value i of a lane is at (lane_own() + own_offset(own_slot(i)), lane_inner() + inner_offset(inner_slot(i))).
struct TileLayout {
  static constexpr int kValues = 8, kOwnSlots = 2, kInnerSlots = 4;

  static __device__ __forceinline__ int lane_own() { return lane_index() / 4; }
  static __device__ __forceinline__ int lane_inner() { return lane_index() % 4 * 2; }
  static __device__ constexpr int own_slot(int i) { return i / 2 % 2; }
  static __device__ constexpr int inner_slot(int i) { return i / 4 * 2 + i % 2; }
  static __device__ constexpr int own_offset(int slot) { return slot * 8; }
  static __device__ constexpr int inner_offset(int slot) { return slot / 2 * 8 + slot % 2; }

  // Lanes whose indices differ only in the bits from the first to the last of these have the same own indices.
  static constexpr int kFirstInnerBit = 1, kLastInnerBit = 2;
};

// 16 own or inner indices by kDepth, as four 8x8 matrices.
struct Operand {
  uint32_t pairs[4];
};

// Where this lane's row starts, if the second of the four matrices lies below the first, or else beside it.
template <int kPitch, bool kGoesDown>
__device__ __forceinline__ uint32_t matrix_row_address(const uint16_t* corner) {
  const int lane = lane_index();
  const int offset = kGoesDown ? lane % 16 * kPitch + lane / 16 * 8 : (lane % 8 + lane / 16 * 8) * kPitch + (lane & 8);
  return uint32_t(__cvta_generic_to_shared(corner)) + offset * uint32_t(sizeof(uint16_t));
}

template <bool kTransposes>
__device__ __forceinline__ Operand load_matrices(uint32_t address) {
  Operand x;
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.pairs[0]), "=r"(x.pairs[1]), "=r"(x.pairs[2]), "=r"(x.pairs[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.pairs[0]), "=r"(x.pairs[1]), "=r"(x.pairs[2]), "=r"(x.pairs[3])
                 : "r"(address));
  }
  return x;
}

// The depth runs along the matrix's rows, or, for the transposed loads, down its columns.
template <int kPitch>
__device__ __forceinline__ Operand load_left(const uint16_t* corner) {
  return load_matrices<false>(matrix_row_address<kPitch, true>(corner));
}

template <int kPitch>
__device__ __forceinline__ Operand load_right(const uint16_t* corner) {
  return load_matrices<false>(matrix_row_address<kPitch, false>(corner));
}

template <int kPitch>
__device__ __forceinline__ Operand load_left_transposed(const uint16_t* corner) {
  return load_matrices<true>(matrix_row_address<kPitch, false>(corner));
}

// `load_left` from global memory, where `rows` and `columns` exist from `corner` on. The rest is zero, and not read.
__device__ __forceinline__ Operand load_left_global(const uint16_t* corner, int64_t row_stride, int rows, int columns) {
  Operand left;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = TileLayout::lane_own() + i % 2 * 8, column = TileLayout::lane_inner() + i / 2 * 8;
    const uint32_t* pair = reinterpret_cast<const uint32_t*>(corner + row * row_stride + column);
    left.pairs[i] = row < rows && column < columns ? *pair : 0;
  }
  return left;
}

// A span is 32 columns, dealt to two tiles in a way that only this function and `store_span` know.
template <int kPitch>
__device__ __forceinline__ void load_right_span(const uint16_t* corner, Operand (&right)[2]) {
  right[0] = load_matrices<true>(matrix_row_address<kPitch, true>(corner));
  right[1] = load_matrices<true>(matrix_row_address<kPitch, true>(corner + 16));
}

// Finishes what `load_right_span` read, once that is needed.
__device__ __forceinline__ void sort_span(Operand (&)[2]) {}

// Leaves rounded sums in their rows, and takes them back. `load_left` may have the depths in another order.
template <int kPitch>
__device__ __forceinline__ void store_left(uint16_t* corner, const Operand& left) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   matrix_row_address<kPitch, true>(corner)),
               "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3])
               : "memory");
#else
  uint16_t* first = corner + TileLayout::lane_own() * kPitch + TileLayout::lane_inner();
#pragma unroll
  for (int i = 0; i < 4; ++i) *reinterpret_cast<uint32_t*>(first + i % 2 * 8 * kPitch + i / 2 * 8) = left.pairs[i];
#endif
}

template <int kPitch>
__device__ void store_left_transposed(uint16_t* corner, const Operand& left);

template <int kPitch>
__device__ __forceinline__ Operand load_stored_left(const uint16_t* corner) {
  return load_left<kPitch>(corner);
}

// Rounds the kDepth / 16 tiles that start at `values`.
template <typename Element>
__device__ __forceinline__ Operand round_to_left(const float* values) {
  Operand left;
#pragma unroll
  for (int i = 0; i < 4; ++i) left.pairs[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
  return left;
}

#define ATTNMUX_MMA(type)                                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                        \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                  \
      : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "r"(right.pairs[2 * half]), \
        "r"(right.pairs[2 * half + 1]))

template <typename Element>
__device__ __forceinline__ void multiply_tile(float* sums, const Operand& left, const Operand& right) {
#pragma unroll
  for (int half = 0; half < 2; ++half, sums += 4) {
    if constexpr (std::is_same_v<Element, BFloat16>) {
      ATTNMUX_MMA("bf16");
    } else {
      ATTNMUX_MMA("f16");
    }
  }
}

#undef ATTNMUX_MMA

// For a GPU with separate registers for sums. They must be zero, and stay so.
template <int kValues>
__device__ void start_as_accumulators(float (&sums)[kValues]);

// For a compiler that would sink each read to its MMA, and then wait for it.
__device__ __forceinline__ void keep_reads_ahead() {}

// Marks the end of an MMA, for a compiler that would otherwise put it off until its sums are needed.
template <int kValues>
__device__ __forceinline__ void end_mma(float (&)[kValues]) {}

// Rounds a span's two tiles and writes them to global memory, where `rows` and `columns` exist from `corner` on.
template <typename Element>
__device__ __forceinline__ void store_span(const float* values, uint16_t* corner, int64_t row_stride, int rows,
                                           int columns) {
  uint32_t pairs[TileLayout::kValues];
#pragma unroll
  for (int i = 0; i < TileLayout::kValues; ++i) pairs[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
  store_rows(pairs, Corner{corner, row_stride, rows, columns});
}

}  // namespace attnmux::arch
