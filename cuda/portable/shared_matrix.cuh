// 16-bit matrices in shared memory, and the copies that fill them.
#pragma once

#include "arch/matrix.cuh"
#include "arch/memory.cuh"
#include "common/built.h"

namespace attnmux::portable {

// A shared matrix from one of its elements on.
template <int kPitch>
struct Submatrix {
  uint16_t* corner;

  __device__ __forceinline__ uint16_t* at(int row, int column) const { return corner + row * kPitch + column; }
};

// Rows are padded rather than swizzled, so that every address of an MMA is one register plus a constant.
template <int kRowCount, int kColumnCount>
struct alignas(16) SharedMatrix {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kPitch = kColumns + arch::kRowPadding;

  uint16_t elements[kRows * kPitch];

  __device__ __forceinline__ Submatrix<kPitch> from(int row, int column = 0) {
    return {elements + row * kPitch + column};
  }
};

// Stands in for a member that a tile shape does not need.
struct Unused {};

// Copies consecutive rows of a tensor into a shared matrix, by all kThreads threads of the block. What lies past the
// tensor's length or width is never read, and arrives as zeros. Eight neighbouring threads take 128 bytes of a row.
template <typename Matrix, int kThreads, bool kMayBeNarrow = built::kUnevenK>
class RowCopy {
  static constexpr int kRowsAtOnce = kThreads / 8, kPanels = Matrix::kColumns / 64;
  static constexpr int kRounds = ceil_div(Matrix::kRows, kRowsAtOnce);
  static_assert(Matrix::kColumns % 64 == 0 && (Matrix::kRows % kRowsAtOnce == 0 || kRounds == 1));

 public:
  __device__ __forceinline__ RowCopy(const TensorView& tensor, int batch, int head, int first_row,
                                     unsigned thread = threadIdx.x)
      : tensor_(tensor), source_(tensor.row(batch, head, first_row + own_row(thread)) + own_column(thread)) {}

  __device__ __forceinline__ void advance(int64_t elements) {
    source_ += elements;
    arch::hide_origin(source_);  // or the compiler keeps a pointer for each round, in registers that the loops lack
  }

  __device__ __forceinline__ void skip_rows(int rows) { advance(rows * tensor_.row_stride); }

  // Takes the next Matrix::kRows rows, of which only the first `rows` are read.
  __device__ __forceinline__ void start(Matrix& target, int rows) {
    if constexpr (Matrix::kRows < kRowsAtOnce) copies_ = {};  // or idle threads would keep the last ones in registers
    for_each_chunk(target, [&](int chunk, uint16_t* place, int row, int column) {
      const bool is_real = (row < rows - own_row()) & (!kMayBeNarrow || column < tensor_.width - own_column());
      copies_.start(chunk, place, source_ + column, is_real);
      if (chunk % kPanels == kPanels - 1) advance(smaller(kRowsAtOnce, Matrix::kRows) * tensor_.row_stride);
    });
  }

  __device__ __forceinline__ void finish(Matrix& target) {
    for_each_chunk(target, [&](int chunk, uint16_t* place, int, int) { copies_.finish(chunk, place); });
  }

 private:
  static __device__ __forceinline__ int own_row(unsigned thread = threadIdx.x) { return thread / 8; }
  static __device__ __forceinline__ int own_column(unsigned thread = threadIdx.x) { return thread % 8 * 8; }

  template <typename Visit>
  static __device__ __forceinline__ void for_each_chunk(Matrix& target, Visit visit) {
    if (Matrix::kRows < kRowsAtOnce && own_row() >= Matrix::kRows) return;
    const auto own = target.from(own_row(), own_column());
#pragma unroll
    for (int chunk = 0; chunk < kRounds * kPanels; ++chunk) {
      const int row = chunk / kPanels * kRowsAtOnce, column = chunk % kPanels * 64;
      visit(chunk, own.at(row, column), row, column);
    }
  }

  const TensorView& tensor_;
  const uint16_t* source_;
  arch::ChunkCopies<kRounds * kPanels> copies_;
};

}  // namespace attnmux::portable
