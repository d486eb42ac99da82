// An fp8 cache is multiplied in fp16, to which one instruction widens two values; to bf16 that takes five. So a tile of
// bf16 queries is turned to fp16 where it lies. An element keeps all its bits unless it is under 2^-11 of its row's
// largest. A row that fp16's range would not allow that is scaled by a power of two, and its scores are scaled back.
#pragma once

#include "arch/fragment_map.cuh"
#include "hopper/shared_tile.cuh"

namespace attnmux::hopper {

// For a consumer warp. The four lanes that hold a row's scores share out its columns.
template <typename Map>
class Fp16Queries {
  static constexpr uint32_t kOne = 127 << 7, kUnscaled = kOne << 16 | kOne;
  static constexpr int kLeastExponent = 127 - 6, kMostExponent = 127 + 14;

 public:
  // The rows from `rows` on only pad the tile, and become zeros. kSharers warpgroups have the same rows, and meet in
  // `sync`.
  template <int kSharers, int kRows, int kColumns, typename Sync>
  __device__ __forceinline__ void convert(SharedTile<kRows, kColumns>& tile, int first_row, int rows, int sharer,
                                          Sync sync) {
    const int own_chunk = arch::not_hoisted(threadIdx.x) % 4;
#pragma unroll 1
    for (int slot = 0; slot < Map::kQueries; ++slot) {
      const int row = first_row + Map::lane_query() + Map::query_offset(slot);
      const auto read = [&](int chunk) { return row < rows ? tile.chunk_at(row, own_chunk + chunk) : uint4{}; };
      uint32_t largest = 0;
#pragma unroll 2
      for (int chunk = 0; chunk < kColumns / 8; chunk += 4) {
        const auto [x, y, z, w] = read(chunk);
        for (const uint32_t pair : {x, y, z, w}) largest = __vmaxu2(largest, pair & 0x7fff7fff);
      }
      const float row_max = Map::max_over_keys(max(largest >> 16, largest & 0xffff));
      const int exponent = int(row_max) >> 7;
      const bool fits = row_max == 0.f || (exponent >= kLeastExponent && exponent <= kMostExponent);
      const int shift = fits ? 0 : kMostExponent - larger(exponent, 32);
      const auto in_fp16 = [factor = __uint_as_float((127 + shift) << 23)](uint32_t pair) {
        const float2 values = arch::unpack<BFloat16>(pair);
        return arch::pack<Float16>(values.x * factor, values.y * factor);
      };
      if constexpr (kSharers > 1) sync();
#pragma unroll 2
      for (int chunk = 4 * sharer; chunk < kColumns / 8; chunk += 4 * kSharers) {
        const auto [x, y, z, w] = read(chunk);
        tile.chunk_at(row, own_chunk + chunk) = {in_fp16(x), in_fp16(y), in_fp16(z), in_fp16(w)};
      }
      factors_ = factors_ >> 16 | (127 - shift) << 23;
    }
    arch::fence_for_async_reads();
    __syncwarp();
    sync();
  }

  __device__ __forceinline__ void scale_back(float (&scores)[Map::kValues]) const {
    if (!arch::any_lane(factors_ != kUnscaled)) return;
    const float2 factors = arch::unpack<BFloat16>(factors_);
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) scores[i] *= Map::query_slot(i) == 0 ? factors.x : factors.y;
  }

 private:
  uint32_t factors_ = kUnscaled;  // for the lane's two rows, in bf16
};

}  // namespace attnmux::hopper
