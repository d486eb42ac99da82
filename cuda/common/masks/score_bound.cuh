// A bound on the magnitude of a call's scores, found on the device: the scale times the longest query and key.
#pragma once

#include <cmath>

#include "common/host.h"
#include "common/sums/dot_product.cuh"

namespace attnmux {

struct ScoreBound {
  unsigned* squares;  // of the longest query and the longest key, as the bits of floats; null if not needed
  float factor;

  // NaN if the data hold one.
  __device__ __forceinline__ float value() const {
    return squares == nullptr ? factor : factor * sqrtf(__uint_as_float(squares[0]) * __uint_as_float(squares[1]));
  }
};

constexpr int kLengthThreads = 256, kLengthLanes = 8;  // the lanes share a row

// The first half of the blocks takes the queries.
template <typename Element>
__global__ void __launch_bounds__(kLengthThreads)
    longest_rows_kernel(const TensorView query, const TensorView key, unsigned* squares) {
  constexpr int kRowsAtOnce = kLengthThreads / kLengthLanes;
  const unsigned blocks = gridDim.x / 2;
  const bool is_of_keys = blockIdx.x >= blocks;
  const TensorView tensor = is_of_keys ? key : query;
  const unsigned strips = ceil_div(tensor.length, kRowsAtOnce), all_strips = tensor.batch * tensor.heads * strips;
  unsigned longest = 0;  // floats of one sign are ordered as their bits, with NaN last
  for (unsigned strip = blockIdx.x % blocks; strip < all_strips; strip += blocks) {
    const unsigned head = strip % tensor.heads, rest = strip / tensor.heads;
    const int position = smaller(rest % strips * kRowsAtOnce + threadIdx.x / kLengthLanes, tensor.length - 1);
    const uint4* row = reinterpret_cast<const uint4*>(tensor.row(rest / strips, head, position));
    float square = 0.f;
    for (int chunk = threadIdx.x % kLengthLanes; chunk < tensor.width / 8; chunk += kLengthLanes)
      square = add_products<Element>(square, row[chunk], row[chunk]);
#pragma unroll
    for (int distance = 1; distance < kLengthLanes; distance *= 2) square += arch::shuffle_xor(square, distance);
    longest = max(longest, __float_as_uint(fabsf(square)));
  }
#pragma unroll
  for (int distance = kLengthLanes; distance < arch::kWarpSize; distance *= 2)
    longest = max(longest, arch::shuffle_xor(longest, distance));
  if (arch::lane_index() == 0) atomicMax(squares + is_of_keys, longest);
}

// Counts softcap and ALiBi, but not the mask.
template <typename Element>
ScoreBound bound_scores(const ForwardParams& params, const Launch& launch) {
  const Features& features = params.features;
  if (features.slopes.data != nullptr) return {nullptr, INFINITY};
  if (features.softcap != 0.f) return {nullptr, features.softcap};
  const ScoreBound bound{static_cast<unsigned*>(allocate_zeros(2 * sizeof(unsigned), launch)), std::abs(params.scale)};
  launch_kernel<longest_rows_kernel<Element>>({8 * device_facts(launch.device).multiprocessors, kLengthThreads}, launch,
                                              params.query, params.key, bound.squares);
  return bound;
}

}  // namespace attnmux
