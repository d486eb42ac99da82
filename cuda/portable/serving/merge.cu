// Merges attention over disjoint sets of keys, and its backward. A part whose LSE is either infinity is empty, and its
// values are ignored. A few neighbouring lanes take one row; there is no shared memory and no barrier.
#include <cfloat>

#include "common/host.h"
#include "portable/serving/arrays.cuh"

namespace attnmux::portable {
namespace {

constexpr int kPartsThreads = 256, kForwardLanes = 8, kBackwardLanes = kMostMergedParts;

struct MergedRow {
  unsigned outer, middle, inner;
  bool is_real;

  template <int kLanes>
  static __device__ __forceinline__ MergedRow of_thread(const MergeParams& params) {
    const unsigned row = blockIdx.x * (kPartsThreads / kLanes) + threadIdx.x / kLanes;
    const unsigned line = row / params.sizes[2], outer = line / params.sizes[1];
    const bool is_real = outer < unsigned(params.sizes[0]);
    return {is_real ? outer : 0, line - outer * params.sizes[1], row - line * params.sizes[2], is_real};
  }

  __device__ __forceinline__ float& lse(const State& state) const { return fp32_at(state.lse, outer, middle, inner); }

  __device__ __forceinline__ Row row(const State& state, int width) const {
    return Row::of(state.values, is_real ? width : 0, outer, middle, inner);
  }
};

__device__ __forceinline__ bool is_empty(float lse) { return fabsf(lse) == INFINITY; }

// One pass, so that a part's LSE and values travel together. A lane has read all parts before it writes, so the
// result's values may be those of a part.
__global__ void __launch_bounds__(kPartsThreads) merge_kernel(const MergeParams params) {
  constexpr int kApart = 8 * kForwardLanes;
  const MergedRow place = MergedRow::of_thread<kForwardLanes>(params);
  if (!place.is_real) return;
  const int first = threadIdx.x % kForwardLanes * 8;
  for (int column = first; column < params.width; column += 2 * kApart) {
    Eight sums[2] = {};
    float largest = -FLT_MAX, total = 0.f;  // kept below 1, so that no sum overflows
#pragma unroll 1
    for (int part = 0; part < params.count; ++part) {
      const Row row = place.row(params.parts[part], params.width);
      const float lse = place.lse(params.parts[part]);
      const Fetched fetched[2] = {row.fetch(column), row.fetch(column + kApart)};
      if (is_empty(lse)) continue;
      const float next = fmaxf(largest, lse), decay = exp_of(largest - next),
                  weight = exp_of(lse - next) / kMostMergedParts;
      largest = next, total = total * decay + weight;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Eight values = row.decode(fetched[half]);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[half][i] = sums[half][i] * decay + values[i] * weight;
      }
    }
    const float normaliser = total == 0.f ? 0.f : 1.f / total;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sum = sums[half][i], mean = sum * normaliser;
        sums[half][i] = fabsf(mean) == INFINITY && fabsf(sum) < INFINITY ? copysignf(FLT_MAX, sum) : mean;
      }
      place.row(params.whole, params.width).store(column + half * kApart, sums[half]);
    }
    if (column == 0) place.lse(params.whole) = largest + logf(total * kMostMergedParts);
  }
}

// With w the weights and p the products of each part with the incoming gradient, the gradient of LSE i is
// w[i] * (p[i] - sum(w * p) + grad_lse). Lane i of a row keeps w[i] and p[i].
__global__ void __launch_bounds__(kPartsThreads) merge_backward_kernel(const MergeBackwardParams backward) {
  const MergeParams& params = backward.merge;
  const auto add = [](float a, float b) { return a + b; };
  const MergedRow place = MergedRow::of_thread<kBackwardLanes>(params);
  const int lane = threadIdx.x % kBackwardLanes, first_lane = arch::lane_index() - lane;
  float own_lse = -INFINITY, own_product = 0.f;
#pragma unroll 1
  for (int part = 0; part < params.count; ++part) {
    if (part == lane) own_lse = place.lse(params.parts[part]);
  }
  if (is_empty(own_lse)) own_lse = -INFINITY;
  const float largest =
      over_lanes<kBackwardLanes>(fmaxf(own_lse, -FLT_MAX), [](float a, float b) { return fmaxf(a, b); });
  const float power = exp_of(own_lse - largest), total = over_lanes<kBackwardLanes>(power, add);
  const float own_weight = is_empty(own_lse) ? 0.f : power / total;

  const Row incoming = place.row(params.whole, params.width);
#pragma unroll 1
  for (int part = 0; part < params.count; ++part) {
    const float weight = from_lane(own_weight, first_lane + part);
    const bool is_ignored = is_empty(from_lane(own_lse, first_lane + part));
    const Row row = place.row(params.parts[part], params.width);
    float product = 0.f;
    for (int column = lane * 8; column < row.width; column += 8 * kBackwardLanes) {
      const Fetched fetched[2] = {incoming.fetch(column), row.fetch(column)};
      Eight gradient = incoming.decode(fetched[0]);
      const Eight values = row.decode(fetched[1]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        product += gradient[i] * values[i];
        gradient[i] = is_ignored ? 0.f : gradient[i] * weight;
      }
      place.row(backward.gradients[part], params.width).store(column, gradient);
    }
    product = over_lanes<kBackwardLanes>(product, add);
    if (part == lane && !is_ignored) own_product = product;
  }

  float centred = own_product - over_lanes<kBackwardLanes>(own_product * own_weight, add);
  if (params.whole.lse.data != nullptr) centred += place.lse(params.whole);
#pragma unroll 1
  for (int part = 0; part < params.count; ++part) {
    if (part == lane && place.is_real)
      place.lse(backward.gradients[part]) = is_empty(own_lse) ? 0.f : centred * own_weight;
  }
}

LaunchShape shape_for(const MergeParams& params, int lanes) {
  return {ceil_div(params.sizes[0] * params.sizes[1] * params.sizes[2], kPartsThreads / lanes), kPartsThreads};
}

}  // namespace

void run_merge(const MergeParams& params, const Launch& launch) {
  launch_kernel<merge_kernel>(shape_for(params, kForwardLanes), launch, params);
}

void run_merge_backward(const MergeBackwardParams& params, const Launch& launch) {
  launch_kernel<merge_backward_kernel>(shape_for(params.merge, kBackwardLanes), launch, params);
}

}  // namespace attnmux::portable
