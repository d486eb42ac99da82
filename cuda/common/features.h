// All that sets a call apart from plain attention. Plain data, which the binding fills; a zeroed member is absent.
#pragma once

#include <cstdint>

#include "common/masks/band.h"

namespace attnmux {

// Each kernel is compiled once for each feature set, and a feature set serves all that the ones before it do.
enum class FeatureSet {
  Plain,
  Masked,  // masks, ALiBi, sinks and packed sequences
  Full,    // softcap, dropout and a bias by distance too
};

// The buckets whose plain instances can find each row's largest score. Every full one can.
namespace hopper {
constexpr bool has_plain_max_logit(bool is_bf16, int head_dim, int value_dim) {
  return is_bf16 && head_dim % 64 == 0 && value_dim <= 128;
}
}  // namespace hopper
namespace portable {
constexpr bool has_plain_max_logit(bool, int, int) { return false; }
}  // namespace portable

enum class MaskType {
  Intervals = -2,  // the two forms of a TileMask: see masks/tile_mask.cuh
  Tiles,
  None,
  Bool,
  Element,  // the query's type, if that has 16 bits
  Float32,
};

// A (batch, heads, queries, keys) tensor. Strides count elements, and are 0 along an axis that is broadcast.
struct MaskView {
  void* data;
  MaskType type;
  int64_t batch_stride, head_stride;
  int query_stride;
  int key_stride;  // 0 or 1

  ATTNMUX_INLINE bool is_tile_mask() const { return type < MaskType::None; }
  ATTNMUX_INLINE bool is_float() const { return type >= MaskType::Element; }

  template <typename Value>
  ATTNMUX_INLINE Value* of_head(int batch, int head) const {
    return static_cast<Value*>(data) + batch * batch_stride + head * head_stride;
  }
};

// The distinct tiles of a MaskType::Tiles, each of (kSide / 32) words by kSide queries.
struct TileBits {
  static constexpr int kSide = 128;

  const uint32_t* words;
  int tiles;
};

// A number for each head of each sequence.
struct HeadValues {
  const float* data;
  int batch_stride, head_stride;
};

// A bias for each head, by how far the key lies right of the query. `data` points at the entry for 0. So many zeros lie
// before the first entry and after the last that the scores which only pad a tile may read them.
struct DistanceBias : HeadValues {
  static constexpr int kMargin = 256;
};

// attnmux/backends/_math/dropout.py defines the mask.
struct Dropout {
  const int64_t* state;    // the seed and the offset
  uint32_t threshold;      // a 16-bit draw below this is dropped
  float keep_scale = 1.f;  // 1 when there is no dropout, and 0 when it keeps nothing
};

// Sequences laid end to end along the length of tensors with a batch of one.
struct Packing {
  const void *query_offsets, *key_offsets;  // `sequences` + 1 each
  bool is_int64;
  int sequences;
  bool skips_outside;  // rows outside every sequence may be left unwritten
  Window window;       // inside each sequence
  int64_t* mailbox;    // see index_errors.cuh
};

struct Features {
  MaskView mask;
  HeadValues slopes;
  const float* sinks;  // one for each head; forward only, since the row statistics count them
  float softcap;
  Dropout dropout;
  Packing packing;
  TileBits tile_bits;
  DistanceBias distances;  // never beside a float mask, or packed sequences
  bool finds_max_logit;    // and makes it the offset of each row's statistics

  ATTNMUX_INLINE bool is_packed() const { return built::kVarlen && packing.query_offsets != nullptr; }
  ATTNMUX_INLINE bool biases_scores() const {
    return mask.is_float() || slopes.data != nullptr || distances.data != nullptr;
  }
  ATTNMUX_INLINE bool changes_scores() const { return biases_scores() || softcap != 0.f; }

  FeatureSet feature_set() const {
    if (softcap != 0.f || dropout.state != nullptr || distances.data != nullptr) return FeatureSet::Full;
    const bool is_masked = mask.data != nullptr || slopes.data != nullptr || sinks != nullptr || is_packed();
    return is_masked ? FeatureSet::Masked : FeatureSet::Plain;
  }
};

}  // namespace attnmux
