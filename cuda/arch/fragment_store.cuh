// Stores a warp's 16 accumulator rows from registers straight to a 16-bit tensor, in whole 32-byte sectors.
#pragma once

#include "arch/intrinsics.cuh"

namespace attnmux::arch {

// A corner of a tensor, and how many of its rows and columns exist from there on.
struct Corner {
  uint16_t* data;
  int64_t row_stride;
  int rows, columns;

  static __device__ __forceinline__ Corner of(const TensorView& tensor, int batch, int head, int row, int column = 0) {
    return {tensor.row(batch, head, row) + column, tensor.row_stride, tensor.length - row, tensor.width - column};
  }

  // Stores two 8x8 matrices side by side. Neighbouring lanes trade halves, so that each holds four adjacent columns.
  __device__ __forceinline__ void store_8x16(int first_row, int first_column, uint32_t left, uint32_t right) const {
    const int lane = lane_index(), lane_row = lane / 4, lane_column = lane % 2 * 8 + (lane & 2) * 2;
    const uint32_t received = shuffle_xor(lane % 2 ? left : right, 1);
    if (first_row < rows - lane_row && first_column < columns - lane_column) {
      uint16_t* target = data + lane_row * row_stride + lane_column + first_row * row_stride + first_column;
      *reinterpret_cast<uint2*>(target) = lane % 2 ? uint2{received, right} : uint2{left, received};
    }
  }
};

template <int kPairs>
__device__ __forceinline__ void store_rows(const uint32_t (&pairs)[kPairs], const Corner& corner) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < kPairs / 4; ++i)
      corner.store_8x16(half * 8, i * 16, pairs[4 * i + half], pairs[4 * i + 2 + half]);
  }
  __syncwarp();  // without it ptxas takes all that follows for divergent, and gives up its uniform registers
}

// The accumulator's 16 rows become 16 columns of the tensor.
template <int kPairs>
__device__ __forceinline__ void store_rows_transposed(const uint32_t (&pairs)[kPairs], const Corner& corner) {
  const auto transposed = [](uint32_t matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
  };
#pragma unroll
  for (int i = 0; i < kPairs / 2; ++i)
    corner.store_8x16(i * 8, 0, transposed(pairs[2 * i]), transposed(pairs[2 * i + 1]));
  __syncwarp();
}

}  // namespace attnmux::arch
