// What the binding hands to a kernel family. Plain data: nothing here sees torch or a GPU runtime.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/features.h"

namespace attnmux {

struct BFloat16 {};
struct Float16 {};
enum class ElementType { BFloat16, Float16, Float32 };

// A (batch, heads, length, width) tensor. Every row is contiguous, starts on a 16-byte boundary and holds a multiple
// of 8 elements. Strides count elements.
template <typename Entry>
struct View {
  Entry* data;
  int64_t batch_stride, head_stride, row_stride;
  int batch, heads, length, width;

  ATTNMUX_INLINE Entry* row(int batch_index, int head, int position) const {
    return data + batch_index * batch_stride + head * head_stride + position * row_stride;
  }
};

// The Triton kernels also take fp32 in one, and never call `row`.
using TensorView = View<uint16_t>;

// A query's LSE is `offset + log_sum`. They are kept apart because their sum loses `log_sum` when scores are huge.
struct alignas(8) RowStats {
  float offset, log_sum;
};

struct ForwardParams {
  ElementType element;
  TensorView query, key, value, out;
  RowStats* stats;  // contiguous (batch, heads, queries); null when nobody will read it
  Band band;        // of packed sequences, only the numbers of tokens count
  float scale;
  Features features;
};

// The gradient of a DistanceBias is summed along diagonals of square tiles with this side, from the bottom left one on.
// Entry i of a diagonal is for the scores that lie i + 1 - kDistanceTile keys right of a tile's own diagonal.
constexpr int kDistanceTile = 64;

ATTNMUX_INLINE int count_tile_diagonals(int queries, int keys) {
  return ceil_div(queries, kDistanceTile) + ceil_div(keys, kDistanceTile) - 1;
}

struct BackwardParams {
  ForwardParams forward;
  TensorView grad_out, grad_query, grad_key, grad_value;
  const float* grad_lse;  // contiguous (batch, heads, queries), or null
  // To be filled, if not null: rowsum(dO * O) less `grad_lse`, and 0 for a row with no key. Laid out as `grad_lse`.
  float* deltas;
  MaskView grad_mask;  // to be filled, if there is one; it is summed along the axes of stride 0. Comes with `deltas`.
  // If not 0, `grad_mask` is fp32, and its first axis has so many sums, each over an even share of the batch.
  int grad_mask_parts;
  // To be filled, if not null: (batch, heads, diagonals of tiles, 2 * kDistanceTile). Comes with `deltas`.
  float* grad_distances;
  bool deterministic;
};

// The scratch memory of one call: a buffer from Python, where running out of memory is torch's own error. If it is too
// short, the rest of the call is a rehearsal, which launches nothing and only adds up what it would take.
struct Workspace {
  static constexpr size_t kAlignment = 256;

  uintptr_t address = kAlignment;  // never null, since kernel arguments use null for what is absent
  size_t size = 0, taken = 0;
};

struct Launch {
  int device;
  void* stream;
  Workspace* workspace;

  // Uninitialised device memory for the work that this call puts on the stream.
  void* allocate(size_t bytes) const {
    const size_t offset = ceil_div(workspace->taken, Workspace::kAlignment) * Workspace::kAlignment;
    workspace->taken = offset + bytes;
    return reinterpret_cast<void*>(workspace->address + offset);
  }

  bool is_rehearsal() const { return workspace->taken > workspace->size; }
};

// Each native library defines these two. They throw on failure.
void run_forward(const ForwardParams& params, const Launch& launch);
void run_backward(const BackwardParams& params, const Launch& launch);

}  // namespace attnmux
