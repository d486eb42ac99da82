// A warp's dK and dV accumulators over one key tile: starting them, keeping them unbiased, and completing them.
#pragma once

#include "arch/fragment_map.cuh"
#include "common/long_sum.cuh"
#include "hopper/backward_rings.cuh"

namespace attnmux::hopper {

// The warps that hold a tile's sums. Below, `warp` counts among them.
template <typename Tiles>
constexpr int kTileWarps = Tiles::kBlocks * kBackwardWarps;

template <typename Tiles>
using KeySumParking = Parking<(Tiles::kHeadDim + (Tiles::kIsPaired ? 0 : Tiles::kValueDim)) / 2>;

template <typename Tiles>
__device__ __forceinline__ KeySumParking<Tiles> long_sum_parking(const BackwardArguments<Tiles>& args, int warp) {
  return {args.long_sums, int(blockIdx.x / Tiles::kBlocks * kTileWarps<Tiles> + warp)};
}

template <typename Element, typename Tiles>
constexpr int kLongestSumSteps = std::bit_floor(unsigned(kLongestSum<Element> / Tiles::kQueries));

template <int kValues>
__device__ __forceinline__ void clear(float (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = 0.f;
  arch::pin(values);
}

// Call before each step, with no product running.
template <typename Element, typename Tiles, typename... Sums>
__device__ __forceinline__ void park_if_long(const BackwardArguments<Tiles>& args, int step, int warp, Sums&... sums) {
  constexpr int kSteps = kLongestSumSteps<Element, Tiles>;
  if (step % kSteps != 0 || step == 0) return;
  const auto parking = long_sum_parking(args, warp);
  if (step > kSteps) parking.add_to(sums...);
  parking.take(sums...);
  (arch::pin(sums), ...);
}

// Returns whether this warp now holds the tile's whole sums. When a tile is cut into parts, each part's warp parks its
// sums, and the last to arrive adds them all up in a fixed order.
template <typename Element, typename Tiles, typename... Sums>
__device__ __forceinline__ bool complete_sums(const BackwardArguments<Tiles>& args, const BackwardWork& work, int warp,
                                              Sums&... sums) {
  if (work.steps > kLongestSumSteps<Element, Tiles>) long_sum_parking(args, warp).add_to(sums...);
  if (args.parts == 1) return true;
  const int tile = unsigned(work.number) / args.parts, owner = tile * kTileWarps<Tiles> + warp;
  KeySumParking<Tiles>(args.part_sums, work.number * kTileWarps<Tiles> + warp).take(sums...);
  __threadfence();
  __syncwarp();
  const bool is_last = arch::lane_index() == 0 && atomicAdd(args.parts_done + owner, 1) == args.parts - 1;
  if (!arch::any_lane(is_last)) return false;
  __threadfence();
#pragma unroll 1
  for (int part = 0; part < args.parts; ++part) {
    KeySumParking<Tiles>(args.part_sums, (tile * args.parts + part) * kTileWarps<Tiles> + warp).add_to(sums...);
  }
  return true;
}

// dQ and dK take the softmax scale only as they are rounded.
template <typename Element, int kValues>
__device__ __forceinline__ void round_scaled(float (&values)[kValues], const ScoreScale& scale,
                                             uint32_t (&pairs)[kValues / 2]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] *= scale.early * scale.folded;
  arch::to_operand<Element>(values, pairs);
}

// And dV takes dropout's.
template <typename Element, Flavour kFlavour, int kValues>
__device__ __forceinline__ void round_grad_value(float (&values)[kValues], const Dropout& dropout,
                                                 uint32_t (&pairs)[kValues / 2]) {
  if constexpr (kFlavour == Flavour::Full) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= dropout.keep_scale;
  }
  arch::to_operand<Element>(values, pairs);
}

}  // namespace attnmux::hopper
