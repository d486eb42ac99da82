// A block's weights on their way from the warpgroup that made them to the other. Both hold the same rows
// in the same lanes, so each thread has a place of its own.
#pragma once

#include "arch/barrier.cuh"

namespace attnmux::hopper {

template <int kPairs>
class Handover {
 public:
  template <typename Softmax>
  __device__ __forceinline__ void put(const uint32_t (&weights)[kPairs], const Softmax& softmax) {
#pragma unroll
    for (int i = 0; i < kPairs; i += 4)
      weights_[i / 4][thread()] = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
    states_[thread()] = {softmax.row_max(0), softmax.row_max(1), softmax.row_sum(0), softmax.row_sum(1)};
  }

  template <typename Softmax, typename Scale>
  __device__ __forceinline__ void take(uint32_t (&weights)[kPairs], Softmax& softmax, const Scale& scale) const {
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      const uint4 four = weights_[i / 4][thread()];
      weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
    }
    const float4 state = states_[thread()];
    softmax.follow({state.x, state.y}, {state.z, state.w}, scale);
  }

 private:
  static __device__ __forceinline__ unsigned thread() { return threadIdx.x % arch::kWarpgroupSize; }

  uint4 weights_[kPairs / 4][arch::kWarpgroupSize];
  float4 states_[arch::kWarpgroupSize];
};

}  // namespace attnmux::hopper
