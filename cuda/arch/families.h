// The tile table of the portable kernels on NVIDIA. GPUs are told apart by the shared memory that a block may have.
// Only an H100 was timed; the other families get its rows where they fit.
#pragma once

#include "portable/shapes.h"

namespace attnmux::arch {

enum class Family {
  Shared99K,   // sm86, sm89, sm120
  Shared163K,  // sm80, sm87
  Shared227K,  // sm90, sm100
};
constexpr int kFamilies = 3;

constexpr int warp_size(Family) { return 32; }

constexpr int shared_bytes(Family family) {
  return 1024 * (family == Family::Shared99K ? 99 : family == Family::Shared163K ? 163 : 227);
}

// The second argument of `__launch_bounds__`, for so many blocks on a multiprocessor.
constexpr int occupancy_bound(int /*threads*/, int blocks) { return blocks; }

// Whether the code being compiled can meet a GPU of this family. Machine code for sm80 also runs on sm86 and sm89.
constexpr bool is_targeted([[maybe_unused]] Family family) {
#if !defined(__CUDA_ARCH__)
  return false;
#elif __CUDA_ARCH__ < 890
  return family == Family::Shared99K || (family == Family::Shared163K && __CUDA_ARCH__ != 860);
#elif __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
  return family == Family::Shared99K;
#else
  return family == Family::Shared227K;
#endif
}

constexpr portable::ForwardShape forward_shape(Family family, int head_dim) {
  // warps, warp_queries, keys, holds_queries, blocks
  if (head_dim > 256) return {4, 16, 16, false, 1};
  if (head_dim <= 64 && family == Family::Shared227K) return {4, 32, 48, false, 3};
  if (head_dim <= 64) return {4, 32, 64, false, 2};
  if (head_dim <= 128 && family == Family::Shared99K) return {8, 16, 64, false, 1};
  if (head_dim <= 128) return {4, 32, 48, false, 2};
  if (family == Family::Shared99K) return {4, 16, 32, false, 1};
  return {8, 16, family == Family::Shared227K ? 96 : 64, false, 1};
}

template <bool kHasFeatures>
constexpr portable::BackwardShape backward_shape(Family family, int head_dim) {
  // teams, team_keys, team_size, slice, slices, stages, blocks
  if (head_dim <= 64) return {4, 32, 1, 32, 2, 1, 2};
  if (family == Family::Shared99K) {
    if (head_dim <= 128) return {2, 32, 2, 16, 1, 2, 1};
    return {2, 16, 2, 16, 1, 1, 1};
  }
  const int stages = family == Family::Shared227K ? 2 : 1;
  if (head_dim <= 128) return {4, 32, 2, 32, 1, stages, 1};
  return {2, 32, 4, 16, 1, stages, 1};
}

constexpr int kMaskGradientWarpQueries = 32;

}  // namespace attnmux::arch
