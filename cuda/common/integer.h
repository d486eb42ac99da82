// Integer helpers for host and device code alike.
#pragma once

#if defined(__CUDACC__) || defined(__HIP__)
#define ATTNMUX_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define ATTNMUX_INLINE inline
#endif

namespace attnmux {

template <typename Integer>
ATTNMUX_INLINE constexpr Integer ceil_div(Integer count, Integer size) {
  return (count + size - 1) / size;
}

ATTNMUX_INLINE constexpr int smaller(int a, int b) { return a < b ? a : b; }
ATTNMUX_INLINE constexpr int larger(int a, int b) { return a > b ? a : b; }

// The half-open interval [begin, end).
struct Range {
  int begin, end;

  ATTNMUX_INLINE constexpr int size() const { return end - begin; }

  // The blocks of `block_size` positions that this range touches; {0, 0} if it is empty.
  ATTNMUX_INLINE constexpr Range blocks(unsigned block_size) const {
    if (end <= begin) return {0, 0};
    return {int(begin / block_size), int(ceil_div(unsigned(end), block_size))};
  }
};

}  // namespace attnmux
