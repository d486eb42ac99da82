// Decode reads a dense call's attn_mask twice. A warp that copies keys first finds those that no row sees, and leaves
// them out: they cost no bandwidth, and a NaN in them reaches no MMA. A warp that multiplies then takes the entries of
// its scores, which are mostly in the cache by then.
#pragma once

#include "common/scores/score_changes.cuh"
#include "portable/decode/rows.cuh"
#include "portable/serving/mask_entries.cuh"

namespace attnmux::portable {

// Which of the keys that a warp copies some row of the piece sees. Its lanes look at different steps, so the warp waits
// for the mask only once in many. With more rows, four lanes share those of a step.
template <typename Tiles>
class SeenKeys {
 public:
  __device__ __forceinline__ void begin(const Piece& piece) { piece_ = &piece; }

  // To each step in turn. `first` is the warp's first slot in it.
  __device__ __forceinline__ void advance(const MaskedArguments& args, int kv_head, int first) {
    const int source = steps_++ * kSharers % arch::kWarpSize;
    if (source == 0) {
      const unsigned lane = arch::not_hoisted(arch::lane_index());
      own_ = scan(args, *piece_, kv_head, first + lane / kSharers * Tiles::kStepKeys, lane % kSharers);
#pragma unroll
      for (int distance = 1; distance < kSharers; distance *= 2) own_ |= arch::shuffle_xor(own_, distance);
    }
    current_ = arch::shuffle(own_, source);
  }

  // Counted from `first`. No key outside the piece is seen.
  __device__ __forceinline__ bool has(int key) const { return current_ >> key & 1; }

 private:
  static constexpr int kSharers = Tiles::kHasFewRows ? 1 : 4;

  // The sequence's last query comes first, even in another task: under a causal mask it settles every key.
  static __device__ __forceinline__ uint32_t scan(const MaskedArguments& args, const Piece& piece, int kv_head,
                                                  int first, int share) {
    const DenseMask& mask = args.params.mask;
    const int last = smaller(piece.slots.end - first, Tiles::kWarpKeys) - 1;
    const uint32_t in_piece = bits_below(last + 1) & ~bits_below(piece.slots.begin - first);
    uint32_t unseen = in_piece;
    const char* previous = nullptr;
#pragma unroll 1
    for (int left = piece.task.rows; left > -kSharers && arch::any_lane(unseen != 0); left -= kSharers) {
      const int row = left == piece.task.rows ? args.params.batch.tokens * args.group - 1
                                              : piece.task.first_row + larger(left + share, 0);
      const auto [query, head] = RowOwner::of(args, kv_head, row);
      const char* entries = mask.at(piece.task.sequence, head, query, first);
      if (entries != previous && unseen != 0) {
        with_entry_load(mask.type, [&](auto load) {
#pragma unroll 4
          for (int key = 0; key < Tiles::kWarpKeys; ++key)
            unseen &= ~(uint32_t(load(entries + smaller(key, last) * mask.strides[3]) != mask.hiding_bits) << key);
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

}  // namespace attnmux::portable
