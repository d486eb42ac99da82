// The tile table of the portable kernels on AMD. Its rows fit each family's LDS and registers; none has been timed.
// CDNA's were chosen by the counts that `make audit` prints.
#pragma once

#include "portable/shapes.h"

namespace attnmux::arch {

enum class Family {
  Rdna3,  // gfx110x and gfx115x
  Rdna4,  // gfx120x
  Cdna2,  // gfx90a, and gfx942, which has the same 16-bit MFMA and as much LDS
  Cdna4,  // gfx950
};
constexpr int kFamilies = 4;

// The host pass parses device code too, and takes it for CDNA's.
#if defined(__GFX11__)
constexpr Family kFamily = Family::Rdna3;
#elif defined(__GFX12__)
constexpr Family kFamily = Family::Rdna4;
#elif defined(__gfx950__)
constexpr Family kFamily = Family::Cdna4;
#else
constexpr Family kFamily = Family::Cdna2;
#endif

constexpr bool is_rdna(Family family) { return family == Family::Rdna3 || family == Family::Rdna4; }
constexpr int warp_size(Family family) { return is_rdna(family) ? 32 : 64; }
constexpr int shared_bytes(Family family) { return 1024 * (family == Family::Cdna4 ? 160 : 64); }

// HIP's second launch bound counts the waves on each of a multiprocessor's four SIMDs.
constexpr int occupancy_bound(int threads, int blocks) { return (blocks * threads / warp_size(kFamily) + 3) / 4; }

constexpr bool is_targeted([[maybe_unused]] Family family) {
#if defined(__HIP_DEVICE_COMPILE__)
  return family == kFamily;
#else
  return false;
#endif
}

constexpr portable::ForwardShape forward_shape(Family family, int head_dim) {
  // warps, warp_queries, keys, holds_queries, blocks, reads_ahead
  if (head_dim > 256) return {2, 16, family == Family::Cdna4 ? 32 : 16, false, 1};
  if (!is_rdna(family)) {
    if (head_dim <= 64) return {4, 32, 64, true, 2, 4};
    if (head_dim <= 128) return {8, 32, 64, true, 1, 4};
    return {8, 16, 32, true, 1, 8};
  }
  // RDNA's multiprocessor is a workgroup processor, with LDS for two blocks.
  if (head_dim <= 64) return {8, 16, 64, true, 2};
  if (head_dim <= 128) return {8, 16, 32, true, 2};
  return {4, 16, 16, false, 2};
}

template <bool kHasFeatures>
constexpr portable::BackwardShape backward_shape(Family family, int head_dim) {
  using portable::Held;
  // teams, team_keys, team_size, slice, slices, stages, blocks, held, reads_ahead
  if (family == Family::Cdna4) {
    if (head_dim <= 64 && kHasFeatures) return {8, 32, 1, 32, 2, 1, 1, Held::Values, 4};
    if (head_dim <= 64) return {8, 32, 1, 64, 1, 1, 1, Held::Values, 4};
    if (head_dim <= 128 && kHasFeatures) return {8, 16, 1, 32, 1, 1, 1, Held::Values, 4};
    if (head_dim <= 128) return {8, 32, 1, 32, 1, 1, 1, Held::Values};
    return {2, 32, 2, 32, 1, 1, 1};
  }
  if (family == Family::Cdna2) {
    if (head_dim <= 64) return {8, 32, 1, 32, 1, 1, 1, Held::Values, 4};
    if (head_dim <= 128) return {4, 48, 1, kHasFeatures ? 16 : 32, 1, 1, 1, Held::KeysAndValues, 4};  // 512 registers
    return {2, 16, 1, 16, 1, 1, 1};
  }
  if (head_dim <= 64) return {8, 16, 1, 32, 1, 1, 1};
  if (head_dim <= 128) return {4, 16, 2, 16, 1, 1, 1};
  return {1, 16, 2, 16, 1, 1, 1};
}

constexpr int kMaskGradientWarpQueries = 16;

}  // namespace attnmux::arch
