// Keeps very long sums unbiased. Matrix units round toward zero as they accumulate, so a sum of n terms of one sign
// comes out about n * 2^-28 too small. Before that can show in the result, the accumulator is flushed to memory, where
// its chunks are added with rounding to nearest.
#pragma once

#include "common/scores/softmax.cuh"

namespace attnmux {

// The bias over this many terms is a quarter of the result's own rounding error.
template <typename Element>
constexpr int kLongestSum = std::is_same_v<Element, Float16> ? 1 << 14 : 1 << 17;

// Global memory for kValues fp32 values from each lane of a warp, in register order.
template <int kValues>
class FlushBuffer {
  static_assert(kValues % 4 == 0);

 public:
  static constexpr size_t kBytes = kValues * arch::kWarpSize * sizeof(float);

  __device__ __forceinline__ FlushBuffer(float* memory, int place)
      : lane_first_(reinterpret_cast<float4*>(memory) +
                    arch::not_hoisted(place * (kValues / 4 * arch::kWarpSize) + arch::lane_index())) {}

  // Moves the arrays here, one after the other, and leaves zeros.
  template <typename... Arrays>
  __device__ __forceinline__ void flush(Arrays&... arrays) const {
    float4* next = lane_first_;
    (flush_one(next, arrays), ...);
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
  static __device__ __forceinline__ void flush_one(float4*& next, float (&values)[kCount]) {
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
      const float4 flushed = arch::load_coherent(next);
      values[i] += weight(i) * flushed.x;
      values[i + 1] += weight(i + 1) * flushed.y;
      values[i + 2] += weight(i + 2) * flushed.z;
      values[i + 3] += weight(i + 3) * flushed.w;
    }
  }

  float4* lane_first_;
};

// Forward's output accumulator, flushed with the row_max that it is relative to.
template <typename OutMap>
class FlushedOutput {
  static constexpr int kMaxima = ceil_div(OutMap::kQueries, 4) * 4;
  using Memory = FlushBuffer<kMaxima + OutMap::kValues>;

 public:
  static constexpr size_t kBytes = Memory::kBytes;

  __device__ __forceinline__ FlushedOutput(float* memory, int place) : memory_(memory, place) {}

  template <typename Softmax>
  __device__ __forceinline__ void flush(float (&out)[OutMap::kValues], const Softmax& softmax) const {
    float row_max[kMaxima] = {};
#pragma unroll
    for (int q = 0; q < OutMap::kQueries; ++q) row_max[q] = softmax.row_max(q);
    memory_.flush(row_max, out);
  }

  template <typename Softmax>
  __device__ __forceinline__ void add_to(float (&out)[OutMap::kValues], const Softmax& softmax,
                                         const ScoreScale& scale) const {
    float row_max[kMaxima] = {};
    memory_.add_weighted_to(row_max, out, [&](int i) {
      const int q = OutMap::query_slot(i);
      return arch::exp2((row_max[q] - softmax.row_max(q)) * scale.folded_log2);
    });
  }

 private:
  Memory memory_;
};

}  // namespace attnmux
