// wgmma on 8-bit operands, which must both be contiguous along the sum. Two of them take the room of a 16-bit element,
// so tiles and descriptors are those of wgmma.cuh.
#pragma once

#include "arch/barrier.cuh"
#include "arch/wgmma.cuh"

namespace attnmux::arch {

// An int8 product that starts from the bits of 1.5 * 2^23 needs no conversion: as a float, it is that much too great.
// One more MMA puts those bits in place, from a tile of one byte that is 96 in e4m3 and 4096 in e5m2.
class alignas(128) IntegerBias {
 public:
  static constexpr float kValue = 0x1.8p23f;

  // For the whole block. A barrier must follow.
  __device__ __forceinline__ void init() {
    for (int i = threadIdx.x; i < kWords; i += blockDim.x) words_[i] = 0x6c6c6c6c;
    fence_for_async_reads();
  }

  // Unswizzled: each 8 rows are two blocks of 128 bytes.
  __device__ __forceinline__ uint64_t descriptor() const {
    return uint64_t(256 >> 4) << 32 | (128 >> 4) << 16 | shared_address(words_) >> 4;
  }

 private:
  static constexpr int kWords = 128 * 32 / 4;  // the widest operand
  uint32_t words_[kWords];
};

enum class Bytes { E4m3, Int8, Bias };

// Sums are held as bits, so that the same registers serve every kind.
#pragma push_macro("ATTNMUX_FOUR")
#undef ATTNMUX_FOUR
#define ATTNMUX_FOUR(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define ATTNMUX_ISSUE_BYTES(shape, values, operands, ...)                                            \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #values ", 0; wgmma.mma_async.sync.aligned." shape \
               " {" ATTNMUX_SLOTS_##values "}, " operands "; }"                                      \
               : ATTNMUX_VALUES_##values                                                             \
               : "r"(uint32_t(accumulate)), __VA_ARGS__)
#define ATTNMUX_BYTE_SHAPE(shape, values, two, five)                                                                   \
  template <Bytes kKind>                                                                                               \
  __device__ __forceinline__ void issue_bytes(uint32_t (&d)[values], uint64_t a, uint64_t b, bool accumulate) {        \
    if (kKind == Bytes::E4m3) ATTNMUX_ISSUE_BYTES(shape ".f32.e4m3.e4m3", values, two ", p, 1, 1", "l"(a), "l"(b));    \
    if (kKind == Bytes::Bias) ATTNMUX_ISSUE_BYTES(shape ".f32.e4m3.e5m2", values, two ", p, 1, 1", "l"(a), "l"(b));    \
    if (kKind == Bytes::Int8) ATTNMUX_ISSUE_BYTES(shape ".s32.s8.s8", values, two ", p", "l"(a), "l"(b));              \
  }                                                                                                                    \
  __device__ __forceinline__ void issue_bytes(uint32_t (&d)[values], const uint32_t* a, uint64_t b, bool accumulate) { \
    ATTNMUX_ISSUE_BYTES(shape ".f32.e4m3.e4m3", values, five ", p, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),  \
                        "l"(b));                                                                                       \
  }

// d (+)= a * b, 32 deep.
ATTNMUX_BYTE_SHAPE("m64n64k32", 32, "%33, %34", "{%33, %34, %35, %36}, %37")
ATTNMUX_BYTE_SHAPE("m64n128k32", 64, "%65, %66", "{%65, %66, %67, %68}, %69")
#undef ATTNMUX_BYTE_SHAPE
#undef ATTNMUX_ISSUE_BYTES
#pragma pop_macro("ATTNMUX_FOUR")

// Starts sum (+)= a * b in e4m3, kDepth deep, as one group. `a` is a SharedOperand or an array from `to_e4m3_operand`.
template <int kDepth, int kValues, typename A, typename B>
__device__ __forceinline__ void start_e4m3_mma(uint32_t (&sum)[kValues], A&& a, const B& b, bool accumulate) {
  constexpr bool kIsHeld = std::is_array_v<std::remove_reference_t<A>>;
  if constexpr (kIsHeld) pin(a);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < kDepth / 32; ++step) {
    if constexpr (kIsHeld) {
      issue_bytes(sum, &a[4 * step], b.descriptor(step), accumulate || step > 0);
    } else {
      issue_bytes<Bytes::E4m3>(sum, a.descriptor(step), b.descriptor(step), accumulate || step > 0);
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The same for sum (+)= bias + a * b in int8, on SharedOperands.
template <int kDepth, int kValues, typename A, typename B>
__device__ __forceinline__ void start_int8_mma(uint32_t (&sum)[kValues], const IntegerBias& bias, const A& a,
                                               const B& b, bool accumulate) {
  static_assert(kDepth * 127 * 127 < 1 << 22, "the sum must stay inside the bias's mantissa");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue_bytes<Bytes::Bias>(sum, bias.descriptor(), bias.descriptor(), accumulate);
#pragma unroll
  for (int step = 0; step < kDepth / 32; ++step)
    issue_bytes<Bytes::Int8>(sum, a.descriptor(step), b.descriptor(step), true);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The first goes to the lowest byte. They saturate, and a NaN stays one.
__device__ __forceinline__ uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// Two 16-bit elements that saturate too.
__device__ __forceinline__ uint32_t pack_finite(float low, float high, bool is_fp16) {
  uint32_t fp16, bf16;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %3, %2; cvt.rn.satfinite.bf16x2.f32 %1, %3, %2;"
      : "=&r"(fp16), "=&r"(bf16)
      : "f"(low), "f"(high));
  return is_fp16 ? fp16 : bf16;
}

// An accumulator's lane has two columns of each eight, and an operand's four of each sixteen. So that no value changes
// lanes, the other operand is permuted instead: this is the column that its `place` among sixteen meets.
__device__ constexpr int column_at(int place) { return place / 4 * 2 + place % 2 + place / 2 % 2 * 8; }

template <int kValues>
__device__ __forceinline__ void to_e4m3_operand(const float (&values)[kValues], uint32_t (&operand)[kValues / 4]) {
#pragma unroll
  for (int i = 0; i < kValues / 4; ++i) {
    const int first = i / 2 * 8 + i % 2 * 2;
    operand[i] = pack_e4m3(values[first], values[first + 1], values[first + 4], values[first + 5]);
  }
}

}  // namespace attnmux::arch
