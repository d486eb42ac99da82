// Loads and stores for tensors whose dtype and strides are known only at run time.
#pragma once

#include <climits>

#include "portable/serving/fp8.cuh"

namespace attnmux::portable {

constexpr float kLog2OfE = 1.4426950408889634f;

__device__ __forceinline__ int clamped(int value, int lowest, int highest) {
  return smaller(larger(value, lowest), highest);
}

__device__ __forceinline__ float exp_of(float x) { return arch::exp2(x * kLog2OfE); }

// An int32 or int64 on its way from memory. Nothing waits for it until `value`, which saturates to 32 bits.
struct Index {
  int low, high;

  static __device__ __forceinline__ Index fetch(const char* source, Scalar type) {
    const int* words = reinterpret_cast<const int*>(source);
    return {words[0], words[type == Scalar::Int64]};
  }

  __device__ __forceinline__ int value(Scalar type) const {
    return type != Scalar::Int64 || high == low >> 31 ? low : high < 0 ? INT_MIN : INT_MAX;
  }
};

template <int kRank, typename... Indices>
__device__ __forceinline__ int index_at(const Array<kRank>& array, Indices... indices) {
  return Index::fetch(array.at(indices...), array.type).value(array.type);
}

template <int kRank, typename... Indices>
__device__ __forceinline__ float float_at(const Array<kRank>& array, Indices... indices) {
  const char* source = array.at(indices...);
  if (array.type == Scalar::Float32) return *reinterpret_cast<const float*>(source);
  const uint32_t bits = *reinterpret_cast<const uint16_t*>(source);
  return array.type == Scalar::BFloat16 ? arch::unpack<BFloat16>(bits).x : arch::unpack<Float16>(bits).x;
}

template <typename... Indices>
__device__ __forceinline__ float& fp32_at(const Array<3>& array, Indices... indices) {
  return *reinterpret_cast<float*>(array.at(indices...));
}

__device__ __forceinline__ float scale_of(const CacheSide& side, int head) {
  return side.scales.data == nullptr ? side.factor : float_at(side.scales, head) * side.factor;
}

// Eight values on their way from memory.
struct Fetched {
  uint32_t words[8];
};

struct Eight {
  float values[8];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

// The last axis of a tensor, up to `width`. Eight values move at once where their addresses allow it.
struct Row {
  char* data;
  int64_t stride;
  Scalar type;
  int width;
  int group_shift = 30;
  int64_t group_stride = 0;
  bool is_plain = false;  // known to be 16-bit, in whole aligned runs of eight

  template <int kRank, typename... Indices>
  static __device__ __forceinline__ Row of(const Array<kRank>& array, int width, Indices... indices) {
    static_assert(sizeof...(Indices) == kRank - 1);
    return {array.at(indices...), array.strides[kRank - 1], array.type, width};
  }

  static __device__ __forceinline__ Row of(const CacheSide& side, int page, int slot, int head) {
    const Array<4>& entries = side.entries;
    return {entries.at(page, slot, head),
            entries.strides[3],
            entries.type,
            side.width,
            side.group_shift,
            side.group_stride};
  }

  __device__ __forceinline__ Row up_to(int end) const { return {data, stride, type, end, group_shift, group_stride}; }

  __device__ __forceinline__ Row plain_if(bool condition) const {
    if (!condition) return *this;
    return {data, 2, type == Scalar::BFloat16 ? Scalar::BFloat16 : Scalar::Float16, width, 30, 0, true};
  }

  __device__ __forceinline__ char* at(int column) const {
    return data + (column >> group_shift) * group_stride + (column & ((1 << group_shift) - 1)) * stride;
  }

  // Of bf16, fp16 or fp32. Columns past the width are zero.
  __device__ __forceinline__ Fetched fetch(int column) const {
    Fetched fetched{};
    if (is_packed(column)) {
      const uint4* source = reinterpret_cast<const uint4*>(at(column));
      unzip(source[0], fetched.words);
      if (type == Scalar::Float32) unzip(source[1], fetched.words + 4);
    } else if (!is_plain && column < width) {
      const bool is_wide = type == Scalar::Float32;
#pragma unroll 1
      for (int i = 7; i >= 0; --i) {  // pushed in from below, since a register cannot be picked by a variable
        uint32_t bits = 0;
        if (column + i < width) bits = is_wide ? load_as<uint32_t>(column + i) : load_as<uint16_t>(column + i);
#pragma unroll
        for (int word = 7; word > 0; --word) {
          const uint32_t below = fetched.words[word - 1];
          fetched.words[word] = is_wide ? below : fetched.words[word] << 16 | below >> 16;
        }
        fetched.words[0] = is_wide ? bits : fetched.words[0] << 16 | bits;
      }
    }
    return fetched;
  }

  __device__ __forceinline__ Eight decode(const Fetched& fetched) const {
    if (type == Scalar::BFloat16) return unpack<BFloat16>(fetched);
    if (type == Scalar::Float16) return unpack<Float16>(fetched);
    Eight eight;
#pragma unroll
    for (int i = 0; i < 8; ++i) eight[i] = __uint_as_float(fetched.words[i]);
    return eight;
  }

  __device__ __forceinline__ Eight load(int column) const { return decode(fetch(column)); }

  // Columns past the width are left out.
  template <bool kTakesFp8 = false>
  __device__ __forceinline__ void store(int column, const Eight& eight) const {
    uint32_t words[8] = {};
    if (kTakesFp8 && is_fp8(type)) {
#pragma unroll
      for (int i = 0; i < 8; ++i) words[i / 4] |= to_fp8(eight[i], type) << i % 4 * 8;
    } else if (type == Scalar::BFloat16) {
      pack<BFloat16>(eight, words);
    } else if (type == Scalar::Float16) {
      pack<Float16>(eight, words);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) words[i] = __float_as_uint(eight[i]);
    }
    const int bytes = bytes_of(type);
    if (!is_plain && !is_packed(column)) {
#pragma unroll 1
      for (int end = smaller(column + 8, width); column < end; ++column) {
        if (kTakesFp8 && bytes == 1) *reinterpret_cast<uint8_t*>(at(column)) = words[0];
        if (bytes == 2) *reinterpret_cast<uint16_t*>(at(column)) = words[0];
        if (bytes == 4) *reinterpret_cast<uint32_t*>(at(column)) = words[0];
#pragma unroll
        for (int i = 0; i < 7; ++i) words[i] = (uint64_t(words[i + 1]) << 32 | words[i]) >> 8 * bytes;
      }
    } else if (kTakesFp8 && bytes == 1) {
      *reinterpret_cast<uint2*>(at(column)) = {words[0], words[1]};
    } else {
      uint4* target = reinterpret_cast<uint4*>(at(column));
      target[0] = {words[0], words[1], words[2], words[3]};
      if (bytes == 4) target[1] = {words[4], words[5], words[6], words[7]};
    }
  }

 private:
  __device__ __forceinline__ bool is_packed(int column) const {
    if (is_plain) return column < width;
    const uint32_t misalignment = uint32_t(reinterpret_cast<uintptr_t>(at(column))) & (is_fp8(type) ? 7 : 15);
    return stride == bytes_of(type) && column + 8 <= width && misalignment == 0 &&
           column >> group_shift == (column + 7) >> group_shift;
  }

  template <typename Bits>
  __device__ __forceinline__ uint32_t load_as(int column) const {
    return *reinterpret_cast<const Bits*>(at(column));
  }

  static __device__ __forceinline__ void unzip(uint4 four, uint32_t* words) {
    words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
  }

  template <typename Element>
  static __device__ __forceinline__ Eight unpack(const Fetched& fetched) {
    Eight eight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = arch::unpack<Element>(fetched.words[i]);
      eight[2 * i] = pair.x, eight[2 * i + 1] = pair.y;
    }
    return eight;
  }

  template <typename Element>
  static __device__ __forceinline__ void pack(const Eight& eight, uint32_t* words) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = arch::pack<Element>(eight[2 * i], eight[2 * i + 1]);
  }
};

__device__ __forceinline__ float from_lane(float value, int lane) {
  return __uint_as_float(arch::shuffle(__float_as_uint(value), lane));
}

__device__ __forceinline__ int64_t from_lane(int64_t value, int lane) {
  return uint64_t(arch::shuffle(uint32_t(value >> 32), lane)) << 32 | arch::shuffle(uint32_t(value), lane);
}

// Combines a value over each aligned group of kLanes lanes.
template <int kLanes, typename Value, typename Combine>
__device__ __forceinline__ Value over_lanes(Value value, Combine combine) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) value = combine(value, arch::shuffle_xor(value, bit));
  return value;
}

}  // namespace attnmux::portable
