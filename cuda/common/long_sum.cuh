// Keeps very long sums unbiased. Matrix units round toward zero as they accumulate, so a sum of n terms of one sign
// comes out about n * 2^-28 too small. Before that can show in the result, the accumulator is parked in memory, where
// its stretches are added with rounding to nearest.
#pragma once

#include "common/softmax.cuh"

namespace attnmux {

// The bias over this many terms is a quarter of the result's own rounding error.
template <typename Element>
constexpr int kLongestSum = std::is_same_v<Element, Float16> ? 1 << 14 : 1 << 17;

// Global memory for kValues fp32 values from each lane of a warp, in register order.
template <int kValues>
class Parking {
  static_assert(kValues % 4 == 0);

 public:
  static constexpr size_t kBytes = kValues * arch::kWarpSize * sizeof(float);

  __device__ __forceinline__ Parking(float* memory, int place)
      : lane_first_(reinterpret_cast<float4*>(memory) +
                    arch::not_hoisted(place * (kValues / 4 * arch::kWarpSize) + arch::lane_index())) {}

  // Moves the arrays here, one after the other, and leaves zeros.
  template <typename... Arrays>
  __device__ __forceinline__ void take(Arrays&... arrays) const {
    float4* next = lane_first_;
    (take_one(next, arrays), ...);
  }

  template <typename... Arrays>
  __device__ __forceinline__ void add_to(Arrays&... arrays) const {
    const float4* next = lane_first_;
    (add_one(next, arrays, [](int) { return 1.f; }), ...);
  }

  // For two arrays, where the weight of the second one's value i follows from the first.
  template <typename First, typename Second, typename Weight>
  __device__ __forceinline__ void add_weighted_to(First& first, Second& second, Weight weight) const {
    const float4* next = lane_first_;
    add_one(next, first, [](int) { return 1.f; });
    add_one(next, second, weight);
  }

 private:
  template <int kCount>
  static __device__ __forceinline__ void take_one(float4*& next, float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4, next += arch::kWarpSize) {
      *next = make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
      values[i] = values[i + 1] = values[i + 2] = values[i + 3] = 0.f;
    }
  }

  template <int kCount, typename Weight>
  static __device__ __forceinline__ void add_one(const float4*& next, float (&values)[kCount], Weight weight) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4, next += arch::kWarpSize) {
      const float4 parked = arch::load_coherent(next);
      values[i] += weight(i) * parked.x;
      values[i + 1] += weight(i + 1) * parked.y;
      values[i + 2] += weight(i + 2) * parked.z;
      values[i + 3] += weight(i + 3) * parked.w;
    }
  }

  float4* lane_first_;
};

// Forward's output accumulator, parked with the softmax references that it is relative to.
template <typename OutMap>
class ParkedOutput {
  static constexpr int kReferences = ceil_div(OutMap::kQueries, 4) * 4;
  using Memory = Parking<kReferences + OutMap::kValues>;

 public:
  static constexpr size_t kBytes = Memory::kBytes;

  __device__ __forceinline__ ParkedOutput(float* memory, int place) : memory_(memory, place) {}

  template <typename Softmax>
  __device__ __forceinline__ void take(float (&out)[OutMap::kValues], const Softmax& softmax) const {
    float references[kReferences] = {};
#pragma unroll
    for (int q = 0; q < OutMap::kQueries; ++q) references[q] = softmax.reference(q);
    memory_.take(references, out);
  }

  template <typename Softmax>
  __device__ __forceinline__ void add_to(float (&out)[OutMap::kValues], const Softmax& softmax,
                                         const ScoreScale& scale) const {
    float references[kReferences] = {};
    memory_.add_weighted_to(references, out, [&](int i) {
      const int q = OutMap::query_slot(i);
      return arch::exp2((references[q] - softmax.reference(q)) * scale.folded_log2);
    });
  }

 private:
  Memory memory_;
};

}  // namespace attnmux
