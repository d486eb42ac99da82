// What a consumer warpgroup of forward holds in its registers, and how O leaves them.
#pragma once

#include <bit>

#include "arch/fragment_map.cuh"
#include "common/sums/long_sum.cuh"
#include "hopper/shared_tile.cuh"

namespace attnmux::hopper {

// How a warpgroup holds S, P and O.
template <typename Element, typename Tiles>
struct ForwardFragments {
  using ScoreMap = arch::QueriesAsRows<Tiles::kKeys, arch::kWarpgroupWarps>;
  static constexpr int kColumns = Tiles::kValueDim / (Tiles::kSplitsColumns ? Tiles::kWarpgroups : 1);
  using OutMap = arch::QueriesAsRows<kColumns, arch::kWarpgroupWarps>;
  using Scores = float[ScoreMap::kValues];
  using Weights = uint32_t[ScoreMap::kValues / 2];
  using Output = float[OutMap::kValues];
  using Softmax = OnlineSoftmax<Element, ScoreMap, Tiles::kSlack, true, Tiles::kHasFeatures>;
  using Flushed = FlushedOutput<OutMap>;
  static constexpr int kLongestSumBlocks = std::bit_floor(unsigned(kLongestSum<Element> / Tiles::kKeys));

  // For a launch of `blocks` that may meet so many keys; null if one sum can hold them.
  static float* allocate_long_sums(int keys, int blocks, const Launch& launch) {
    const size_t bytes = blocks * Tiles::kWarpgroups * arch::kWarpgroupWarps * Flushed::kBytes;
    return keys > kLongestSumBlocks * Tiles::kKeys ? static_cast<float*>(launch.allocate(bytes)) : nullptr;
  }
};

// Normalises O and gives `write` its rounded pairs. They are written before they are known to be finite, so that
// nothing waits for the answer, and again if they were not.
template <typename Element, typename OutMap, typename Write>
__device__ __forceinline__ void write_rounded(float (&sums)[OutMap::kValues],
                                              const float (&normaliser)[OutMap::kQueries], Write write) {
  const auto round_and_write = [&] {
    uint32_t pairs[OutMap::kValues / 2];
#pragma unroll
    for (int i = 0; i < OutMap::kValues; i += 2) {
      const float factor = normaliser[OutMap::query_slot(i)];
      pairs[i / 2] = arch::pack<Element>(sums[i] * factor, sums[i + 1] * factor);
    }
    const bool is_finite = arch::are_finite<Element>(pairs);
    write(pairs);
    return is_finite;
  };
#pragma unroll 1
  for (bool is_mended = false; arch::any_lane(!round_and_write()) && !is_mended; is_mended = true)
    remove_overshoot<Element, OutMap>(sums, normaliser);
}

// The same a part at a time, where no registers are left for all of O's pairs. `write` is also given a part's column.
template <typename Element, typename Tiles, int kValues, typename Write>
__device__ __forceinline__ void write_rounded_parts(float (&sums)[kValues], const float (&normaliser)[2], Write write) {
  using PartMap = arch::QueriesAsRows<Tiles::kSplitsColumns ? 64 : 2 * kValues, arch::kWarpgroupWarps>;
#pragma unroll
  for (int first = 0; first < kValues; first += PartMap::kValues) {
    auto& part = reinterpret_cast<float (&)[PartMap::kValues]>(sums[first]);
    write_rounded<Element, PartMap>(part, normaliser, [&](const auto& pairs) { write(pairs, 2 * first); });
  }
}

}  // namespace attnmux::hopper
