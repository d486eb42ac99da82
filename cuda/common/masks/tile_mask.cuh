// Reads one head of a TileMask, in either form. attnmux/backends/_tile_mask.py defines them.
#pragma once

#include "arch/intrinsics.cuh"
#include "common/features.h"

namespace attnmux {

// What a rectangle of scores may hold. Both may be set where only one is so.
struct Mixture {
  bool keeps, hides;
};

// Of the 32 keys from `first_key`.
__device__ __forceinline__ uint32_t bits_within(Range keys, int first_key) {
  const auto below = [first_key](int key) {
    return uint32_t((uint64_t(1) << smaller(larger(key - first_key, 0), 32)) - 1);
  };
  return below(keys.end) & ~below(keys.begin);
}

class TiledHead {
 public:
  __device__ __forceinline__ TiledHead(const MaskView& mask, const TileBits& bits, int batch, int head)
      : table_(mask.of_head<const int>(batch, head)), columns_(mask.query_stride), bits_(bits) {}

  __device__ __forceinline__ Mixture mixture(Range queries, Range keys) const {
    const Range rows = queries.blocks(kSide), columns = keys.blocks(kSide);
    Mixture mixture{};
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int column = columns.begin; column < columns.end; ++column) {
        const int tile = tile_at(row, column);
        mixture.keeps |= tile != kEmpty, mixture.hides |= tile != kWhole;
      }
    }
    return mixture;
  }

  // The words of the queries in one row of tiles lie side by side. The last row and column stand in for any beyond.
  __device__ __forceinline__ const uint32_t* words(unsigned query, unsigned index, int queries) const {
    const int64_t tile = tile_at(unsigned(smaller(query, queries - 1)) / kSide, smaller(index / kWords, columns_ - 1));
    return bits_.words + (tile * kWords + index % kWords) * kSide + query % kSide;
  }

  __device__ __forceinline__ uint32_t word(int query, int index) const { return *words(query, index, query + 1); }

 private:
  static constexpr int kSide = TileBits::kSide, kWords = kSide / 32, kEmpty = 0, kWhole = 1;

  // An exported program can be given any table, and must not follow it out of the pool.
  __device__ __forceinline__ int tile_at(int row, int column) const {
    return smaller(larger(table_[int64_t(row) * columns_ + column], 0), bits_.tiles - 1);
  }

  const int* table_;
  int columns_;
  TileBits bits_;
};

class IntervalHead {
 public:
  __device__ __forceinline__ IntervalHead(const MaskView& mask, const TileBits&, int batch, int head)
      : rows_(reinterpret_cast<const Row*>(mask.of_head<const int>(batch, head))) {}

  __device__ __forceinline__ Mixture mixture(Range queries, Range keys) const {
    Mixture mixture{};
#pragma unroll 4
    for (int query = queries.begin; query < queries.end; ++query) {
      const Row row = rows_[query];
      const auto meets = [&](Range seen) { return larger(seen.begin, keys.begin) < smaller(seen.end, keys.end); };
      const auto holds = [&](Range seen) { return (seen.begin <= keys.begin) & (keys.end <= seen.end); };
      mixture.keeps |= meets(row.first) | meets(row.second);
      mixture.hides |= !(holds(row.first) | holds(row.second));
    }
    return mixture;
  }

  __device__ __forceinline__ bool keeps(int query, int key) const {
    const Row row = rows_[query];
    return ((row.first.begin <= key) & (key < row.first.end)) | ((row.second.begin <= key) & (key < row.second.end));
  }

  __device__ __forceinline__ uint32_t bits_from(int query, int first_key) const {
    const Row row = rows_[query];
    return bits_within(row.first, first_key) | bits_within(row.second, first_key);
  }

  __device__ __forceinline__ uint32_t word(int query, int index) const { return bits_from(query, index * 32); }

 private:
  struct Row {
    Range first, second;
  };

  const Row* rows_;
};

}  // namespace attnmux
