// Causal masks and windows as one band of the score matrix, and the ranges of work that follow from it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integer.h"

namespace attnmux {

// Query q sees key k when lowest <= k - q <= highest. Lengths stay below 2^30, so no sum here overflows.
struct Band {
  int queries, keys;
  int lowest, highest;

  // `left` and `right` are inclusive distances from the diagonal; a negative one opens its side.
  static Band around_diagonal(int queries, int keys, int64_t left, int64_t right, bool bottom_right) {
    const int64_t diagonal = bottom_right ? keys - queries : 0;
    const int64_t open = int64_t(queries) + keys;
    const int64_t lowest = diagonal - (left < 0 ? open : std::min(left, open));
    const int64_t highest = diagonal + (right < 0 ? open : std::min(right, open));
    return {queries, keys, int(std::max<int64_t>(lowest, -queries)), int(std::min<int64_t>(highest, keys))};
  }

  ATTNMUX_INLINE bool is_full() const { return lowest <= 1 - queries && highest >= keys - 1; }

  // The keys that any of `count` queries from `first` sees.
  ATTNMUX_INLINE Range keys_seen_by(int first, int count) const {
    if (first >= queries) return {0, 0};
    return {larger(first + lowest, 0), smaller(smaller(first + count, queries) + highest, keys)};
  }

  // The queries that see any of `count` keys from `first`.
  ATTNMUX_INLINE Range queries_seeing(int first, int count) const {
    return {larger(first - highest, 0), smaller(smaller(first + count, keys) - lowest, queries)};
  }
};

}  // namespace attnmux
