// Turns a tile index into a tile of some sequence, and tells the block's other roles about that sequence.
#pragma once

#include "common/schedule/sequences.h"
#include "common/scores/score_changes.cuh"
#include "hopper/shared_bias.cuh"

namespace attnmux::hopper {

struct DrawnTile {
  Sequence sequence;
  int head, rank, ranks;
  int first_of_head;  // numbers the tiles of all heads, once the rank is added
};

// A kernel argument. A plain kernel's tiles are never packed, which is known when it is compiled.
struct TileSource {
  Band band;  // of the whole tensors
  TileOrder order;
  int heads;
  int blocks_per_batch;  // in backward's workspace
  PackedTiles packed;

  template <bool kHasFeatures>
  ATTNMUX_INLINE bool is_packed() const {
    return kHasFeatures && built::kVarlen && packed.tiles_per_slot > 0;
  }

  int most_tiles() const { return is_packed<true>() ? packed.most_tiles : order.tiles(); }

  template <bool kHasFeatures>
  __device__ __forceinline__ unsigned tile_count() const {
    return is_packed<kHasFeatures>() ? packed.tile_count() : order.tiles();
  }

  // `slots` are those of `packed`, or the block's own.
  template <bool kHasFeatures>
  __device__ __forceinline__ DrawnTile at(unsigned tile_index, const PackedTiles::Slot* slots) const {
    if (is_packed<kHasFeatures>()) {
      const PackedTiles::Slot& slot = slots[tile_index / packed.tiles_per_slot];
      const auto [head, rank] = packed.position(slot, tile_index);
      const int first_of_head = slot.first_slot * packed.tiles_per_slot + head * slot.order.ranks;
      return {slot.sequence, head, rank, slot.order.ranks, first_of_head};
    }
    const auto [flat_head, rank] = order.at(tile_index);
    return {Sequence::of_batch(unsigned(flat_head) / heads, band, blocks_per_batch), int(unsigned(flat_head) % heads),
            rank, order.ranks, flat_head * order.ranks};
  }

  // Sequence::query_row and key_row, in a form that folds to 0 in a plain kernel.
  __device__ __forceinline__ int query_row(const Sequence& sequence) const {
    return band.queries - sequence.band.queries;
  }
  __device__ __forceinline__ int key_row(const Sequence& sequence) const { return band.keys - sequence.band.keys; }
};

// Consumer warps have no registers for a sequence, so the drawing thread leaves it in shared memory and passes on a
// handle. kKept must cover every tile from the oldest in use to the one being drawn. A plain kernel needs only the
// batch index, which is then the handle.
template <bool kHasFeatures, int kKept>
class SequenceRing {
 public:
  __device__ __forceinline__ int put(int& next, const Sequence& sequence) {
    if constexpr (kHasFeatures) {
      const int handle = next;
      next = handle + 1 == kKept ? 0 : handle + 1;
      sequences_[handle] = sequence;
      return handle;
    } else {
      return sequence.index;
    }
  }

  __device__ __forceinline__ decltype(auto) get(int handle, const TileSource& source) const {
    if constexpr (kHasFeatures) {
      return (sequences_[handle]);
    } else {
      return Sequence::of_batch(handle, source.band, source.blocks_per_batch);
    }
  }

 private:
  Sequence sequences_[kHasFeatures ? kKept : 1];
};

// What a loader tells the consumer warps about a step of a kernel with features, in one word.
class StepMetadata {
 public:
  StepMetadata() = default;

  // `block` is the whole tile of scores. `index` is forward's key block, or backward's tile of a shared bias.
  __device__ __forceinline__ StepMetadata(const ScoreChanges& changes, const SharedBias& bias, const Band& band,
                                          const ScoreBlock& block, Cover cover, int index) {
    const bool adds_shared_bias =
        cover == Cover::Biased && bias.values != nullptr && !(bias.is_in_place && block.splits_last_pair(band));
    if (adds_shared_bias) cover = Cover::Whole;
    word_ = index << 4 | adds_shared_bias << 3 | int(cover) << 1 |
            (cover != Cover::Whole || changes.biases_every_tile || block.needs_mask(band));
  }

  __device__ __forceinline__ void make_uniform() { word_ = arch::uniform(word_); }
  __device__ __forceinline__ bool needs_bias_or_mask() const { return word_ & 1; }
  __device__ __forceinline__ Cover cover() const { return Cover(word_ >> 1 & 3); }
  __device__ __forceinline__ bool adds_shared_bias() const { return word_ & 8; }
  __device__ __forceinline__ int index() const { return word_ >> 4; }

 private:
  int word_;
};

// Branches on these must be uniform, and the compiler cannot tell that shared memory is.
__device__ __forceinline__ ScoredHead scored_head(const Sequence& sequence, int head) {
  const Band& band = sequence.band;
  return {
      arch::uniform(sequence.index),
      arch::uniform(head),
      {band.queries, arch::uniform(band.keys), arch::uniform(band.lowest), arch::uniform(band.highest), band.diagonal}};
}

}  // namespace attnmux::hopper
