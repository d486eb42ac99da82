// Adds a dense call's attn_mask to the scores of a group's rows. It is read where it lies, with any strides.
#pragma once

#include "portable/serving/results.cuh"

namespace attnmux::portable {

// Calls `visit` with a function that loads an entry's bits.
template <typename Visit>
__device__ __forceinline__ void with_entry_load(Scalar type, Visit visit) {
  if (built::kMask && (!built::kBias || type == Scalar::Bool)) {
    visit([](const char* entry) -> uint32_t { return *reinterpret_cast<const uint8_t*>(entry); });
  } else if (type == Scalar::Float32) {
    visit([](const char* entry) -> uint32_t { return *reinterpret_cast<const uint32_t*>(entry); });
  } else {
    visit([](const char* entry) -> uint32_t { return *reinterpret_cast<const uint16_t*>(entry); });
  }
}

// A lane's entries for the scores that come next. Nothing waits for them until `apply`.
template <typename Element, typename Map, int kSlots>
class MaskEntries {
 public:
  __device__ __forceinline__ void set_row(const PagedParams& params, int slot, int sequence, RowOwner owner) {
    rows_[slot] = params.mask.at(sequence, owner.head, owner.query);
  }

  // A key past the last gets the last one's entry, and is hidden anyway.
  __device__ __forceinline__ void fetch(const PagedParams& params, int first_key) {
    const int lane_key = first_key + Map::lane_key(), last = params.cache.capacity - 1;
    with_entry_load(params.mask.type, [&](auto load) {
#pragma unroll
      for (int i = 0; i < Map::kValues; ++i) {
        const int slot = Map::query_slot(i), key = smaller(lane_key + Map::key_offset(i), last);
        if (slot < kSlots) bits_[i] = load(rows_[slot] + key * params.mask.strides[3]);
      }
    });
  }

  // Adding -inf would not hide a score that has overflowed, or is NaN.
  __device__ __forceinline__ void apply(const PagedParams& params, float (&scores)[Map::kValues]) const {
    const Scalar type = params.mask.type;
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      if (Map::query_slot(i) >= kSlots) continue;
      const float bias = type == Scalar::Float32 ? __uint_as_float(bits_[i]) : arch::unpack<Element>(bits_[i]).x;
      const float biased = built::kBias && type != Scalar::Bool ? scores[i] + bias : scores[i];
      scores[i] = bits_[i] == params.mask.hiding_bits ? -INFINITY : biased;
    }
  }

 private:
  const char* rows_[kSlots];
  uint32_t bits_[Map::kValues];
};

}  // namespace attnmux::portable
