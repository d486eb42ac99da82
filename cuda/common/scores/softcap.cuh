// Turns raw scores into cap * tanh(scale * score / cap). The hardware's tanh is too coarse, and the form with an
// exponential cancels near zero, which is where most scores are; there a polynomial is also the cheaper.
#pragma once

#include <cfloat>

#include "common/scores/softmax.cuh"

namespace attnmux {

class Softcap {
 public:
  // A cap of 0 is none.
  static Softcap of(float cap, float scale) {
    Softcap self{};
    if (cap == 0.f) return self;
    const double ratio = std::clamp<double>(double(scale) / cap, -FLT_MAX, FLT_MAX);
    const auto is_moderate = [](double factor) { return std::abs(factor) > 0x1p-12 && std::abs(factor) < 0x1p12; };
    self.cap_ = cap;
    self.inverse_ = 1.f / cap;
    self.ratio_ = ratio;
    self.takes_raw_scores_ = is_moderate(ratio) && is_moderate(scale);
    // A minimax fit of tanh(x) / x in powers of x * x, within 4e-8 up to kPolynomialReach.
    constexpr double kFit[kTerms] = {1, -0.333329575, 0.13320942, -0.0526841479, 0.0164587632};
    double factor = scale;
    for (int i = 0; i < kTerms; ++i, factor *= self.takes_raw_scores_ ? ratio * ratio : 1)
      self.terms_[i] = kFit[i] * factor;
    return self;
  }

  __device__ __forceinline__ bool is_on() const { return built::kSoftcap && cap_ != 0.f; }

  // A score is rounded alike in both branches, since forward and backward may not take the same one.
  template <int kValues>
  __device__ __forceinline__ void apply(float (&scores)[kValues]) const {
    float chains[4] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) chains[i % 4] = fmaxf(chains[i % 4], fabsf(scores[i]));
    const float largest = fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3]));
    if (takes_raw_scores_ && !arch::any_lane(fabsf(largest * ratio_) > kPolynomialReach)) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) scores[i] = near_zero(scores[i], scores[i]);
      return;
    }
    const float to_variable = takes_raw_scores_ ? 1.f : ratio_;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float x = scores[i] * ratio_, near = near_zero(scores[i], __fmul_rn(scores[i], to_variable));
      const float far = __fmul_rn(fmaf(-2.f, arch::reciprocal(1.f + arch::exp2(2.f * kLog2E * x)), 1.f), cap_);
      scores[i] = fabsf(x) > kPolynomialReach ? far : near;
    }
  }

  template <int kValues, typename Tanh>
  __device__ __forceinline__ void apply_with(float (&scores)[kValues], Tanh tanh) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) scores[i] = cap_ * tanh(scores[i] * ratio_);
  }

  // The cap's derivative, from its result.
  __device__ __forceinline__ float slope(float capped) const {
    const float tanh = capped * inverse_;
    return fmaf(-tanh, tanh, 1.f);
  }

 private:
  static constexpr int kTerms = 5;
  static constexpr float kPolynomialReach = 0.55f;

  __device__ __forceinline__ float near_zero(float score, float variable) const {
    const float square = __fmul_rn(variable, variable);
    float sum = terms_[kTerms - 1];
#pragma unroll
    for (int i = kTerms - 2; i >= 0; --i) sum = fmaf(sum, square, terms_[i]);
    return __fmul_rn(score, sum);
  }

  float cap_, inverse_;
  float ratio_;            // scale / cap
  bool takes_raw_scores_;  // the terms hold the ratio's powers too, which is possible unless those are extreme
  float terms_[kTerms];
};

}  // namespace attnmux
