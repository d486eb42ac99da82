// What the host works out for any attention over a cache: decode's arguments and prefill's start with this.
#pragma once

#include "common/divisor.h"
#include "common/scores/softcap.cuh"
#include "common/sums/output_range.cuh"
#include "portable/serving/params.h"

namespace attnmux::portable {

// What a piece leaves of one row, beside its sums of values.
struct alignas(8) Softmax {
  float row_max, row_sum;
};

// A call that reads no more is brief: see arch::StreamPolicy. It is a few times the size of L2.
constexpr int kBriefBytes = 256 << 20;

// How a cache's rows lie in memory.
enum class Layout {
  Rows,       // contiguous and aligned
  Runs,       // in aligned runs of 16 bytes along the width, which lie apart; for keys only
  Columns,    // in such runs along the slots of a page; for values only
  Scattered,  // in any other way
};

inline Layout layout_of(const CacheSide& side, int page_size, bool is_of_keys) {
  const Array<4>& entries = side.entries;
  const int bytes = bytes_of(entries.type), run = 16 / bytes;
  const bool is_grouped = (1 << side.group_shift) < side.width;
  const int64_t outer = reinterpret_cast<uintptr_t>(entries.data) | entries.strides[0] | entries.strides[2];
  if (entries.strides[3] == bytes && side.width % run == 0 && (outer | entries.strides[1]) % 16 == 0) {
    if (!is_grouped) return Layout::Rows;
    if (is_of_keys && (1 << side.group_shift) == run && side.group_stride % 16 == 0) return Layout::Runs;
  }
  const bool is_columns = entries.strides[1] == bytes && page_size % run == 0 && (outer | entries.strides[3]) % 16 == 0;
  return !is_of_keys && is_columns && !is_grouped ? Layout::Columns : Layout::Scattered;
}

ATTNMUX_INLINE int row_bytes(const CacheSide& side) { return side.width * bytes_of(side.entries.type); }

// A latent (MLA) cache's values are the first columns of its keys.
ATTNMUX_INLINE bool is_latent(const Cache& cache) {
  const Array<4>&key = cache.key.entries, &value = cache.value.entries;
  bool is_view = key.data == value.data && cache.value.width <= cache.key.width;
  for (int axis = 0; axis < 4; ++axis) is_view &= key.strides[axis] == value.strides[axis];
  return is_view;
}

struct PagedArguments {
  PagedParams params;
  Softcap softcap;  // of scaled scores
  Layout key_layout, value_layout;
  Divisor kv_heads, page_size;
  Divisor group;         // query heads for each KV head
  float largest_output;  // that is finite

  ATTNMUX_INLINE bool has_aligned_rows() const { return key_layout == Layout::Rows && value_layout == Layout::Rows; }
};

inline PagedArguments describe_paged(const PagedParams& params) {
  const Cache& cache = params.cache;
  return {params,
          Softcap::of(params.softcap, 1.f),
          layout_of(cache.key, cache.page_size, true),
          layout_of(cache.value, cache.page_size, false),
          cache.heads,
          cache.page_size,
          params.heads / cache.heads,
          params.out.type == Scalar::Float16 ? kLargestFinite<Float16> : kLargestFinite<BFloat16>};
}

}  // namespace attnmux::portable
