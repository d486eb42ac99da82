// Causal masks and windows as one band of the score matrix, and the ranges of work that follow from it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/built.h"
#include "common/integer.h"

namespace attnmux {

// How far from the diagonal a query sees, inclusive, and the corner that the diagonal touches.
struct Window {
  static constexpr int kOpen = 1 << 30;  // beyond any length

  int left, right;
  bool bottom_right;

  // A negative side is open.
  static Window of(int64_t left, int64_t right, bool bottom_right) {
    const auto side = [](int64_t reach) { return reach < 0 || reach > kOpen ? kOpen : int(reach); };
    return {side(left), side(right), bottom_right};
  }
};

// Query q sees key k when lowest <= k - q <= highest. Lengths stay below 2^30, so no sum here overflows.
struct Band {
  int queries, keys;
  int lowest, highest;
  int diagonal;  // its k - q, from which ALiBi measures

  static ATTNMUX_INLINE Band of(int queries, int keys, const Window& window) {
    const int diagonal = window.bottom_right ? keys - queries : 0;
    return {queries, keys, larger(diagonal - window.left, -queries), smaller(diagonal + window.right, keys), diagonal};
  }

  ATTNMUX_INLINE bool is_full() const { return lowest <= 1 - queries && highest >= keys - 1; }

  // Whether some query sees over twice as many keys as another, as under a causal mask with few keys before it.
  ATTNMUX_INLINE bool is_lopsided() const {
    const int first = keys_seen_by(0, 1).size(), last = keys_seen_by(queries - 1, 1).size();
    return larger(first, last) / 2 > smaller(first, last);
  }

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
