// Reads 32 entries of a mask's row, where they lie, as bits. Float entries up to `limit` count as hidden.
#pragma once

#include "common/masks/mask_values.cuh"

namespace attnmux {

constexpr float kNearDeep = -1024.f;  // see `low_limit` in mask_table.cu

// Up to 32 entries of a row, as bits.
struct Word {
  uint32_t kept, biased, low;
  bool is_near_deep;  // some kept entry is

  // The other's first entry goes to `bit`, which may be negative.
  __device__ __forceinline__ void insert(const Word& other, int bit) {
    const auto moved = [bit](uint32_t bits) { return bit < 0 ? bits >> -bit : bits << bit; };
    kept |= moved(other.kept), biased |= moved(other.biased), low |= moved(other.low);
    is_near_deep |= other.is_near_deep;
  }
};

template <typename Type>
__device__ __forceinline__ void take_entry(Word& word, int bit, Stored<Type> stored, float limit) {
  if constexpr (std::is_same_v<Type, bool>) {
    word.kept |= uint32_t(stored != 0) << bit;
  } else {
    const float value = widen<Type>(stored);
    const bool is_kept = !(value <= limit);
    word.kept |= uint32_t(is_kept) << bit;
    word.biased |= uint32_t(is_kept && value != 0.f) << bit;
    word.low |= uint32_t(!is_kept && value != -INFINITY) << bit;
    word.is_near_deep |= is_kept && value <= kNearDeep;
  }
}

template <typename Type>
__device__ __forceinline__ Word repeat_entry(Stored<Type> stored, float limit, uint32_t places) {
  Word word{};
  take_entry<Type>(word, 0, stored, limit);
  return {word.kept * places, word.biased * places, word.low * places, word.is_near_deep};
}

// Most of a float mask's vectors hold one value, which is then judged once.
template <typename Type>
__device__ __forceinline__ Word take_vector(uint4 vector, float limit) {
  const bool has_one_part = vector.x == vector.y && vector.x == vector.z && vector.x == vector.w;
  if constexpr (std::is_same_v<Type, float>) {
    if (has_one_part) return repeat_entry<Type>(__uint_as_float(vector.x), limit, 0xf);
  } else if constexpr (!std::is_same_v<Type, bool>) {
    if (has_one_part && vector.x >> 16 == uint16_t(vector.x)) return repeat_entry<Type>(vector.x, limit, 0xff);
  }
  Word word{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t part = i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
    if constexpr (std::is_same_v<Type, bool>) {
      word.kept |= (part & 0x01010101) * 0x10204080 >> 28 << 4 * i;  // the product lines up the four bytes' low bits
    } else if constexpr (std::is_same_v<Type, float>) {
      take_entry<Type>(word, i, __uint_as_float(part), limit);
    } else {
      take_entry<Type>(word, 2 * i, uint16_t(part), limit);
      take_entry<Type>(word, 2 * i + 1, uint16_t(part >> 16), limit);
    }
  }
  return word;
}

// The entries from `first_key` on, read as the aligned vectors that hold them. Bits past the last key hold anything.
template <typename Type>
__device__ __forceinline__ Word read_word(const Stored<Type>* row, int first_key, int keys, bool is_broadcast,
                                          float limit) {
  constexpr int kEntries = sizeof(uint4) / sizeof(Stored<Type>), kAtOnce = sizeof(Stored<Type>) == 1 ? 3 : 4;
  if (is_broadcast) return repeat_entry<Type>(*row, limit, ~0u);
  Word word{};
  const Stored<Type>* first = row + first_key;
  const int count = smaller(keys - first_key, 32), last_whole = smaller(keys - first_key - kEntries, 31);
  int bit = -int(reinterpret_cast<uintptr_t>(first) % sizeof(uint4) / sizeof(Stored<Type>));
#pragma unroll 1
  while (bit <= last_whole) {
    uint4 vectors[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      vectors[i] = bit + i * kEntries <= last_whole ? reinterpret_cast<const uint4*>(first + bit)[i] : uint4{};
#pragma unroll
    for (int i = 0; i < kAtOnce && bit <= last_whole; ++i, bit += kEntries)
      word.insert(take_vector<Type>(vectors[i], limit), bit);
  }
  // A vector that ends past the row may end past the mask. Unrolled whole, this makes Hopper's forward spill.
  if (bit < count) {
    Word rest{};
#pragma unroll 3
    for (int i = 0; i < kEntries - 1; ++i) take_entry<Type>(rest, i, first[smaller(bit + i, count - 1)], limit);
    word.insert(rest, bit);
  }
  return word;
}

}  // namespace attnmux
