// Finds a prefill tile's keys and values in their pages, and reads the entries that no plain copy can take.
#pragma once

#include "portable/prefill/plan.h"

namespace attnmux::portable {

// A key's entry of the block table, on its way from memory. It is that of the nearest key that the tile sees, so no
// unused entry is ever read.
class PageLookup {
 public:
  PageLookup() = default;

  __device__ __forceinline__ PageLookup(const PrefillArguments& args, int sequence, Range keys, int key) {
    const Array<2>& table = args.params.cache.table;
    page_ = {table.data == nullptr ? sequence : 0, 0};
    if (table.data == nullptr || keys.size() == 0) return;
    page_ = Index::fetch(table.at(sequence, clamped(key, keys.begin, keys.end - 1) / args.page_size), table.type);
  }

  // A page outside the cache spoils its sequence, and page 0 is read in its place.
  __device__ __forceinline__ int page(const PrefillArguments& args, int sequence) const {
    const Cache& cache = args.params.cache;
    const int page = page_.value(cache.table.type);
    if (is_page(cache, page)) return page;
    args.spoil(sequence);
    return 0;
  }

 private:
  Index page_;
};

__device__ __forceinline__ bool contains(Range range, int position) {
  return unsigned(position - range.begin) < unsigned(range.size());
}

// Eight columns of a row as 16-bit values, read an entry at a time. Those past the width are zero.
template <typename Element, bool kIsFp8>
__device__ __forceinline__ uint4 gather_chunk(const CacheSide& side, const char* row, int column) {
  using Entry = std::conditional_t<kIsFp8, uint8_t, uint16_t>;
  uint64_t low = 0, high = 0;
#pragma unroll 1
  for (int at = smaller(column + 8, side.width) - 1; at >= column; --at) {
    high = high << 16 | low >> 48;
    low = low << 8 * sizeof(Entry) | *reinterpret_cast<const Entry*>(row + at * side.entries.strides[3]);
  }
  uint4 chunk{uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)};
  if constexpr (kIsFp8)
    visit_fp8(side.entries.type, [&](auto type) { chunk = widen_eight<Element, type.value>(chunk.x, chunk.y); });
  return chunk;
}

}  // namespace attnmux::portable
