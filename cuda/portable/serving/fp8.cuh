// The four fp8 formats. The fnuz ones have no negative zero and no infinity, and their NaN is the sign bit alone.
#pragma once

#include "arch/decode.cuh"
#include "portable/serving/params.h"

namespace attnmux::portable {

// Rounds to nearest even, and saturates.
__device__ __forceinline__ uint32_t to_fp8(float value, Scalar type) {
  const bool is_e4m3 = type == Scalar::E4M3 || type == Scalar::E4M3Fnuz, is_fnuz = type >= Scalar::E4M3Fnuz;
  const int dropped = is_e4m3 ? 20 : 21, bias = (is_e4m3 ? 7 : 15) + is_fnuz;
  const float largest = !is_e4m3 ? 57344.f : is_fnuz ? 240.f : 448.f;
  const float magnitude = fminf(fabsf(value), largest);
  // Adding a power of two whose last bit is one step of the format leaves the count of those steps in the low bits.
  const int least_exponent = 128 - bias, exponent = larger(__float_as_uint(magnitude) >> 23, least_exponent);
  const uint32_t shifter = uint32_t(exponent + dropped) << 23;
  const uint32_t steps = __float_as_uint(magnitude + __uint_as_float(shifter)) - shifter;
  const uint32_t bits = steps + ((exponent - least_exponent) << (23 - dropped));
  if (value != value) return is_fnuz ? 0x80 : 0x7f;
  return is_fnuz && bits == 0 ? 0 : bits | (__float_as_uint(value) >> 24 & 0x80);
}

// The even or the odd two of four fp8 values, as a pair of fp16 ones. Every value is exact.
template <Scalar kType>
__device__ __forceinline__ uint32_t widen_fp8(uint32_t four, bool takes_odd) {
  constexpr uint32_t kBoth = 0x10001, kSigns = 0x8000 * kBoth, kMagnitudes = 0x7f00 * kBoth;
  if constexpr (kType == Scalar::E4M3 && arch::kWidensE4M3)
    return arch::widen_e4m3(__byte_perm(four, 0, 0x3120), takes_odd);
  const uint32_t high = (takes_odd ? four : four << 8) & (kSigns | kMagnitudes);
  if constexpr (kType == Scalar::E5M2) return high;
  const uint32_t signs = high & kSigns, magnitudes = high & kMagnitudes;
  if constexpr (kType == Scalar::E4M3) {
    const uint32_t nans = (magnitudes + 0x100 * kBoth) & kSigns;
    return arch::multiply_pairs(signs | (magnitudes | nans) >> 1, 0x5c00 * kBoth);  // times 2^8
  }
  const uint32_t lone_signs = signs & ~(magnitudes + kMagnitudes), nans = lone_signs - (lone_signs >> 6);
  if constexpr (kType == Scalar::E4M3Fnuz) {
    return arch::multiply_pairs(signs | magnitudes >> 1 | nans, 0x5800 * kBoth);  // times 2^7
  }
  // Half the fp16 value of the same bits. Large ones are halved in the exponent, whose last value is no infinity here.
  const uint32_t large = high >> 4 & 0x400 * kBoth;
  return arch::multiply_pairs((high - large) | nans, 0x3800 * kBoth + large);
}

// Eight fp8 values, in their order, as 16-bit ones.
template <typename Element, Scalar kType>
__device__ __forceinline__ uint4 widen_eight(uint32_t low, uint32_t high) {
  const auto widen_four = [](uint32_t four) -> uint2 {
    if constexpr (std::is_same_v<Element, Float16> && kType == Scalar::E4M3 && arch::kWidensE4M3)
      return {arch::widen_e4m3(four, false), arch::widen_e4m3(four, true)};
    const uint32_t even = widen_fp8<kType>(four, false), odd = widen_fp8<kType>(four, true);
    if constexpr (std::is_same_v<Element, Float16>)
      return {(even & 0xffff) | odd << 16, even >> 16 | (odd & 0xffff0000)};
    const float2 evens = arch::unpack<Float16>(even), odds = arch::unpack<Float16>(odd);
    return {arch::pack<Element>(evens.x, odds.x), arch::pack<Element>(evens.y, odds.y)};
  };
  const uint2 first = widen_four(low), second = widen_four(high);
  return {first.x, first.y, second.x, second.y};
}

// Calls `visit` with the format as a type.
template <typename Visit>
__device__ __forceinline__ void visit_fp8(Scalar type, Visit visit) {
  if (type == Scalar::E4M3) return visit(std::integral_constant<Scalar, Scalar::E4M3>());
  if (type == Scalar::E5M2) return visit(std::integral_constant<Scalar, Scalar::E5M2>());
  if (type == Scalar::E4M3Fnuz) return visit(std::integral_constant<Scalar, Scalar::E4M3Fnuz>());
  visit(std::integral_constant<Scalar, Scalar::E5M2Fnuz>());
}

}  // namespace attnmux::portable
