// The dense call's attn_mask, read where it lies, with any strides. It is read twice. A warp that copies keys first
// finds those that no row sees, and leaves them out: they cost no bandwidth, and a NaN in them reaches no MMA. A warp
// that multiplies then takes the entries of its scores, which are mostly in the cache by then.
#pragma once

#include "common/scores/score_changes.cuh"
#include "portable/decode/rows.cuh"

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

// Which of the keys that a warp copies some row of the piece sees. Each lane looks at a step of its own, so the warp
// waits for the mask only once in as many steps as it has lanes.
template <typename Tiles>
class SeenKeys {
 public:
  __device__ __forceinline__ void begin(const Piece& piece) { piece_ = &piece; }

  // To each step in turn. `first` is the warp's first slot in it.
  __device__ __forceinline__ void advance(const MaskedArguments& args, int kv_head, int first) {
    const int lane = steps_++ % arch::kWarpSize;
    if (lane == 0)
      own_ = scan(args, *piece_, kv_head, first + arch::not_hoisted(arch::lane_index()) * Tiles::kStepKeys);
    current_ = arch::shuffle(own_, lane);
  }

  // Counted from `first`. No key outside the piece is seen.
  __device__ __forceinline__ bool has(int key) const { return current_ >> key & 1; }

 private:
  // The last query comes first, since under a causal mask it settles the most keys.
  static __device__ __forceinline__ uint32_t scan(const MaskedArguments& args, const Piece& piece, int kv_head,
                                                  int first) {
    const int last = smaller(piece.slots.end - first, Tiles::kWarpKeys) - 1;
    const uint32_t in_piece = bits_below(last + 1) & ~bits_below(piece.slots.begin - first);
    uint32_t unseen = in_piece;
    const char* previous = nullptr;
#pragma unroll 1
    for (int row = piece.task.rows - 1; row >= 0 && arch::any_lane(unseen != 0); --row) {
      const auto [query, head] = RowOwner::of(args, kv_head, piece.task.first_row + row);
      const char* entries = args.mask.at(piece.task.sequence, head, query, first);
      if (entries != previous && unseen != 0) {
        with_entry_load(args.mask.type, [&](auto load) {
#pragma unroll 4
          for (int key = 0; key < Tiles::kWarpKeys; ++key)
            unseen &= ~(uint32_t(load(entries + smaller(key, last) * args.mask.strides[3]) != args.hiding_bits) << key);
        });
      }
      previous = entries;
    }
    return in_piece & ~unseen;
  }

  const Piece* piece_;
  unsigned steps_ = 0;
  uint32_t own_ = 0, current_;  // a bit for each key
};

// A lane's entries for the scores that come next. Nothing waits for them until `apply`.
template <typename Element, typename Map, int kSlots>
class MaskEntries {
 public:
  __device__ __forceinline__ void set_row(const MaskedArguments& args, int slot, int sequence, RowOwner owner) {
    rows_[slot] = args.mask.at(sequence, owner.head, owner.query);
  }

  // A key past the last gets the last one's entry, and is hidden anyway.
  __device__ __forceinline__ void fetch(const MaskedArguments& args, int first_key) {
    const int lane_key = first_key + Map::lane_key(), last = args.params.cache.capacity - 1;
    with_entry_load(args.mask.type, [&](auto load) {
#pragma unroll
      for (int i = 0; i < Map::kValues; ++i) {
        const int slot = Map::query_slot(i), key = smaller(lane_key + Map::key_offset(i), last);
        if (slot < kSlots) bits_[i] = load(rows_[slot] + key * args.mask.strides[3]);
      }
    });
  }

  // Adding -inf would not hide a score that has overflowed, or is NaN.
  __device__ __forceinline__ void apply(const MaskedArguments& args, float (&scores)[Map::kValues]) const {
    const Scalar type = args.mask.type;
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      if (Map::query_slot(i) >= kSlots) continue;
      const float bias = type == Scalar::Float32 ? __uint_as_float(bits_[i]) : arch::unpack<Element>(bits_[i]).x;
      const float biased = built::kBias && type != Scalar::Bool ? scores[i] + bias : scores[i];
      scores[i] = bits_[i] == args.hiding_bits ? -INFINITY : biased;
    }
  }

 private:
  const char* rows_[kSlots];
  uint32_t bits_[Map::kValues];
};

}  // namespace attnmux::portable
