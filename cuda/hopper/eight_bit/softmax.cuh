// The online softmax for e4m3 weights, which have too little range for a row_max that lags. Each block's weights are
// scaled by that block's own largest, and its product joins the fp32 sums with the block's share. Only the reference of
// those sums lags.
#pragma once

#include "arch/fragment_map.cuh"
#include "common/scores/softmax.cuh"
#include "hopper/eight_bit/operands.cuh"

namespace attnmux::hopper {

class BlockSoftmax {
  static constexpr float kSlack = 20.f, kTop = 8.807354f;  // log2(kLargestE4m3)

 public:
  using Map = arch::QueriesAsRows<kByteTile, arch::kWarpgroupWarps>;
  using Scores = float[Map::kValues];

  __device__ __forceinline__ void reset() {
#pragma unroll
    for (int q = 0; q < 2; ++q) reference_[q] = -FLT_MAX, row_sum_[q] = 0.f;
  }

  // A row's `factor`, which is positive, turns its scores less `zero` into exponents of 2. With kIsCoarse they are
  // rounded so much already that a larger offset may be folded.
  template <bool kIsCoarse, int kValues>
  __device__ __forceinline__ void exponentiate(Scores& scores, const float (&factor)[2], float zero,
                                               uint32_t (&weights)[Map::kValues / 4], float (&out)[kValues]) {
    constexpr float kLargestOffset = kIsCoarse ? 32 * kLargestFoldedOffset : kLargestFoldedOffset;
    float largest[2], level[2], offset[2];  // the largest exponent, and what is still to be taken off the others
    reduce_rows<Map>(scores, largest, [](float a, float b) { return fmaxf(a, b); });
    bool is_unusual = false;
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      largest[q] = Map::max_over_keys(largest[q]);
      level[q] = (largest[q] - zero) * factor[q];
      offset[q] = largest[q] == -INFINITY ? 0.f : largest[q] * factor[q];
      is_unusual |= (level[q] - reference_[q] > kSlack) | (fabsf(offset[q]) > kLargestOffset);
    }
    if (arch::any_lane(is_unusual)) {
      raise_references(level, out);
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        const bool is_huge = fabsf(offset[q]) > kLargestOffset;
        largest[q] = is_huge ? largest[q] : 0.f, offset[q] = is_huge ? 0.f : offset[q];
      }
#pragma unroll
      for (int i = 0; i < Map::kValues; ++i) scores[i] -= largest[Map::query_slot(i)];
    }
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const int q = Map::query_slot(i);
      scores[i] = arch::exp2(fmaf(scores[i], factor[q], kTop - offset[q]));
    }
    arch::to_e4m3_operand(scores, weights);
    float block_sum[2];
    reduce_rows<Map>(scores, block_sum, [](float a, float b) { return a + b; });
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      share_[q] = arch::exp2(level[q] - reference_[q]);
      row_sum_[q] = fmaf(block_sum[q], share_[q], row_sum_[q]);
    }
  }

  // Of the latest block that was exponentiated.
  __device__ __forceinline__ float share(int slot) const { return share_[slot]; }

  // Gives the LSE of scores that are greater by `shift`, beside one more logit, and the normaliser: 0 with no key.
  __device__ __forceinline__ float finish_row(int q, float shift, float sink, float& normaliser) const {
    const float sum = Map::sum_over_keys(row_sum_[q]);
    normaliser = 0.f;
    if (sum == 0.f) return sink;
    const float own = (reference_[q] + (arch::log2(sum) - kTop)) * kLn2 + shift, top = fmaxf(own, sink);
    const float weight = arch::exp2((own - top) * kLog2E), total = weight + arch::exp2((sink - top) * kLog2E);
    normaliser = weight * arch::reciprocal(total * sum);
    return fmaf(arch::log2(total), kLn2, top);
  }

 private:
  template <int kValues>
  __device__ __forceinline__ void raise_references(const float (&level)[2], float (&out)[kValues]) {
    float kept[2];
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const float reference = level[q] - reference_[q] > kSlack ? level[q] : reference_[q];
      kept[q] = arch::exp2(reference_[q] - reference);
      reference_[q] = reference, row_sum_[q] *= kept[q];
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) out[i] *= kept[Map::query_slot(i)];
  }

  float reference_[2], row_sum_[2], share_[2];
};

}  // namespace attnmux::hopper
