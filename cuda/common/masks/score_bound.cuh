// A bound on the magnitude of a call's scores, found on the device: the scale times the longest query and key. It says
// whether a finite entry of a float mask is low enough to hide its score. The tensors are read only if a sample of the
// mask has many such entries.
#pragma once

#include <cmath>

#include "common/host.h"
#include "common/masks/mask_values.cuh"
#include "common/sums/dot_product.cuh"

namespace attnmux {

constexpr float kDeepMaskValue = -8192.f;  // just above the -1e4 that many models hide scores with
constexpr int kBoundThreads = 1024;

// The squares of the longest rows, as the bits of floats. Those of one sign are ordered as their bits, with NaN last.
struct LongestRows {
  enum { kQuery, kKey, kOther, kCount };
  static constexpr unsigned kUnknown = 0x7fffffff;

  unsigned squares[kCount];

  // For a whole block, with this in shared memory. `visit` calls `raise`.
  template <typename Visit>
  __device__ __forceinline__ void find(Visit visit) {
    if (threadIdx.x < kCount) squares[threadIdx.x] = 0;
    __syncthreads();
    visit();
    __syncthreads();
  }

  // For a whole warp.
  __device__ __forceinline__ void raise(int which, unsigned square) {
#pragma unroll
    for (int distance = 1; distance < arch::kWarpSize; distance *= 2)
      square = max(square, arch::shuffle_xor(square, distance));
    if (arch::lane_index() == 0) atomicMax(squares + which, square);
  }
};

struct ScoreBound {
  LongestRows* parts;  // one from each block of the pass; null with no pass
  int blocks;
  float scale, cap;

  // For a whole block. It is NaN unless the data are finite, since a weight of 0 would not hide them then.
  __device__ __forceinline__ float value() const {
    __shared__ LongestRows all;
    if (parts == nullptr) return NAN;
    all.find([&] {
#pragma unroll 1
      for (int which = 0; which < LongestRows::kCount; ++which) {
        unsigned square = 0;
        for (int part = threadIdx.x; part < blocks; part += blockDim.x)
          square = max(square, parts[part].squares[which]);
        all.raise(which, square);
      }
    });
    const auto length = [](int which) { return sqrtf(__uint_as_float(all.squares[which])); };
    const float bound = scale * length(LongestRows::kQuery) * length(LongestRows::kKey);
    return bound + length(LongestRows::kOther) < INFINITY ? fminf(bound, cap) : NAN;
  }
};

struct BoundArguments {
  TensorView tensors[4];  // Q, K, V and, in backward, dO
  int count;
  MaskView mask;
};

// For a whole block. Every block takes the same sample. The lowest value of a wide type needs no bound.
template <typename Type>
__device__ __forceinline__ bool is_often_deep(const BoundArguments& args) {
  const TensorView &query = args.tensors[0], &key = args.tensors[1];
  const auto spread = [](unsigned odd, int size) { return int(__umulhi((threadIdx.x + 1) * odd, size)); };
  const auto* head = args.mask.of_head<const Stored<Type>>(spread(0xdb4f0b91, query.batch),  //
                                                           spread(0xbbe05633, query.heads));
  const float value = widen<Type>(head[int64_t(spread(0xa0f2ec75, query.length)) * args.mask.query_stride +
                                       spread(0x89e18285, key.length) * args.mask.key_stride]);
  const float floor = std::is_same_v<Type, Float16> ? -INFINITY : kLowestMaskValue<Type>;
  return __syncthreads_count(value > floor && value <= kDeepMaskValue) >= kBoundThreads / 32;
}

// The square of the longest row among this block's share. Eight lanes share a row.
template <typename Element>
__device__ __forceinline__ unsigned longest_row(const TensorView& tensor) {
  constexpr int kLanes = 8, kRows = kBoundThreads / kLanes;
  const unsigned strips = ceil_div(tensor.length, kRows), all_strips = tensor.batch * tensor.heads * strips;
  unsigned longest = 0;
#pragma unroll 1
  for (unsigned strip = blockIdx.x; strip < all_strips; strip += gridDim.x) {
    const unsigned head = strip % tensor.heads, rest = strip / tensor.heads;
    const int position = smaller(rest % strips * kRows + threadIdx.x / kLanes, tensor.length - 1);
    const uint4* row = reinterpret_cast<const uint4*>(tensor.row(rest / strips, head, position));
    float square = 0.f;
#pragma unroll 2
    for (int chunk = threadIdx.x % kLanes; chunk < tensor.width / 8; chunk += kLanes)
      square = add_products<Element>(square, row[chunk], row[chunk]);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) square += arch::shuffle_xor(square, distance);
    longest = max(longest, __float_as_uint(fabsf(square)));
  }
  return longest;
}

template <typename Element, typename Type>
__global__ void __launch_bounds__(kBoundThreads) longest_rows_kernel(const BoundArguments args, LongestRows* parts) {
  __shared__ LongestRows own;
  const bool is_wanted = is_often_deep<Type>(args);
  own.find([&] {
    if (!is_wanted) return own.raise(LongestRows::kOther, LongestRows::kUnknown);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < args.count) own.raise(smaller(i, LongestRows::kOther), longest_row<Element>(args.tensors[i]));
    }
  });
  if (threadIdx.x == 0) parts[blockIdx.x] = own;
}

// For a mask of `Type`. There is no pass where the tiles that it could spare cost less than it does. fp16 has one more
// often, since even its lowest value needs it. With few rows for each key, the call too takes only as long as reading.
template <typename Element, typename Type>
ScoreBound bound_scores(const ForwardParams& params, const TensorView* grad_out, const Launch& launch) {
  constexpr int kFewestKeys = 512, kFewestRows = 256;
  constexpr int64_t kFewestScores = std::is_same_v<Type, Float16> ? 0 : 1 << 27;
  const Features& features = params.features;
  const TensorView& query = params.query;
  const int64_t rows = int64_t(query.batch) * query.heads * query.length;
  if (features.slopes.data != nullptr || params.key.length < kFewestKeys || rows < kFewestScores / params.key.length)
    return {};
  if (grad_out == nullptr && rows < int64_t(kFewestRows) * query.batch * params.key.heads) return {};
  const int blocks = 2 * device_facts(launch.device).multiprocessors;
  const auto parts = static_cast<LongestRows*>(launch.allocate(blocks * sizeof(LongestRows)));
  const BoundArguments args{
      {query, params.key, params.value, grad_out ? *grad_out : TensorView{}}, grad_out ? 4 : 3, features.mask};
  launch_kernel<longest_rows_kernel<Element, Type>>({blocks, kBoundThreads}, launch, args, parts);
  return {parts, blocks, std::abs(params.scale), features.softcap != 0.f ? features.softcap : INFINITY};
}

}  // namespace attnmux
