// What the host works out for the decode kernel and its merge. schedule.cuh explains tasks, teams and pieces.
#pragma once

#include "arch/decode.cuh"
#include "portable/serving/arguments.h"

namespace attnmux::portable {

// A task as its merge knows it. `team` has its first piece, and the next teams have the others.
struct CutTask {
  int pieces;  // below 2 there is nothing to merge
  int team, sequence, first_token, first_row, rows;
};

struct DecodeArguments : PagedArguments {
  int teams;
  Divisor splits;          // 0 for equal shares
  bool is_regular;         // each sequence is one task of `splits` pieces, whatever its length
  bool is_plain;           // see `may_be_plain`
  bool reads_far_ahead;    // as many steps as the tile table allows, and else one
  int brief_steps;         // if no block takes more, the whole stream is brief
  int tile_rows;           // the most that a task has
  CutTask* cut_tasks;      // for each team; null unless the merge kernel must be told
  bool lists_by_sequence;  // `cut_tasks` is for each sequence instead, since those are fewer and each is one task
  // See kHeadroom. The sums of values stay `unshift` = 2^headroom times too small until a row is written.
  float headroom, unshift;
  Softmax* piece_softmax;
  float* piece_sums;
  Divisor chunks;        // of eight columns, in a row of the result
  unsigned* arrivals;    // finished pieces, for each team and KV head, if a task's last block merges it
  Divisor merge_lanes;   // that take one chunk of one row, a power of two
  Divisor merge_blocks;  // for each task and KV head

  ATTNMUX_INLINE CutTask regular_task(int sequence) const {
    return {splits, sequence * splits, sequence, 0, 0, tile_rows};
  }

  // Most calls are a few queries over a cache of ordinary rows. They get instances of their own, in which the compiler
  // knows all this: code that runs once is fetched at the latency of memory, so its length is a short call's time.
  bool may_be_plain() const {
    const CacheSide &key = params.cache.key, &value = params.cache.value;
    const auto is_aligned = [](const Array<4>& array, int width) {
      const int64_t* strides = array.strides;
      return bytes_of(array.type) == 2 && strides[3] == 2 && width % 8 == 0 &&
             (reinterpret_cast<uintptr_t>(array.data) | strides[0] | strides[1] | strides[2]) % 16 == 0;
    };
    const bool is_common_type = arch::kIsFnuzCommon || key.entries.type < Scalar::E4M3Fnuz;
    return has_aligned_rows() && is_common_type && key.width == value.width &&
           std::equal(key.entries.strides, key.entries.strides + 3, value.entries.strides) &&
           is_aligned(params.query, key.width) && is_aligned(params.out, value.width) && params.softcap == 0.f &&
           params.slopes.data == nullptr && params.sparse.block_size == 0 && params.partitions.count == 0;
  }

  // The same arguments, with constants for what `may_be_plain` has found.
  template <bool kIsPlain, bool kMayBePacked, bool kMayBeDense = !kMayBePacked>
  ATTNMUX_INLINE DecodeArguments knowing() const {
    DecodeArguments known = *this;
    known.is_plain = kIsPlain;
    if constexpr (kIsPlain) {
      PagedParams& plain = known.params;
      known.key_layout = known.value_layout = Layout::Rows;
      if (kMayBePacked != kMayBeDense) known.is_regular = kMayBeDense && splits > 0;
      if (!kMayBePacked) plain.batch.offsets.data = nullptr;
      plain.cache.value.width = plain.cache.key.width;
      for (int axis = 0; axis < 3; ++axis)
        plain.cache.value.entries.strides[axis] = plain.cache.key.entries.strides[axis];
      plain.slopes.data = nullptr;
      known.softcap = {}, plain.sparse.block_size = plain.partitions.count = 0;
    } else {
      known.arrivals = nullptr;
    }
    return known;
  }
};

struct MaskedArguments : DecodeArguments {
  // With constants for what a dense call lacks too.
  template <bool kIsPlain, bool kMayBePacked, bool kMayBeDense>
  ATTNMUX_INLINE MaskedArguments knowing() const {
    MaskedArguments known{DecodeArguments::knowing<kIsPlain, kMayBePacked, kMayBeDense>()};
    PagedParams& dense = known.params;
    known.key_layout = known.value_layout = Layout::Rows;
    dense.batch.offsets.data = dense.starts.data = dense.cache.table.data = dense.cache.lengths.data = nullptr;
    dense.cache.key.scales.data = dense.cache.value.scales.data = nullptr;
    dense.sparse.block_size = dense.partitions.count = 0;
    return known;
  }
};

}  // namespace attnmux::portable
