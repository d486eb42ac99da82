// What the host works out for the decode kernel and its merge. decode_schedule.cuh explains tasks, teams and pieces.
#pragma once

#include "common/output_range.cuh"
#include "portable/divisor.h"
#include "portable/serving.h"

namespace attnmux::portable {

// A task as its merge knows it. `team` has its first piece, and the next teams have the others.
struct CutTask {
  int pieces;  // below 2 there is nothing to merge
  int team, sequence, first_token, first_row, rows;
};

// What a piece leaves of one row, beside its sums of values.
struct alignas(8) Softmax {
  float largest, total;
};

// How a cache's rows lie in memory.
enum class Layout {
  Rows,       // contiguous and aligned
  Runs,       // in aligned runs of 16 bytes along the width, which lie apart; for keys only
  Columns,    // in such runs along the slots of a page; for values only
  Scattered,  // in any other way
};

struct DecodeArguments {
  DecodeParams params;
  Layout key_layout, value_layout;
  Divisor kv_heads, page_size;
  Divisor group;  // query heads for each KV head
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
  float largest_output;  // that is finite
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
    const auto has_aligned_rows = [](const Array<4>& array, int width) {
      const int64_t* strides = array.strides;
      return bytes_of(array.type) == 2 && strides[3] == 2 && width % 8 == 0 &&
             (reinterpret_cast<uintptr_t>(array.data) | strides[0] | strides[1] | strides[2]) % 16 == 0;
    };
    return key_layout == Layout::Rows && value_layout == Layout::Rows && key.width == value.width &&
           std::equal(key.entries.strides, key.entries.strides + 3, value.entries.strides) &&
           has_aligned_rows(params.query, key.width) && has_aligned_rows(params.out, value.width) &&
           params.batch.offsets.data == nullptr && params.cap == 0.f && params.slopes.data == nullptr &&
           params.sparse.block_size == 0 && params.partitions.count == 0 && params.gathered.offsets == nullptr;
  }

  // The same arguments, with constants for what `may_be_plain` has found.
  template <bool kIsPlain>
  ATTNMUX_INLINE DecodeArguments knowing() const {
    DecodeArguments known = *this;
    known.is_plain = kIsPlain;
    if constexpr (kIsPlain) {
      DecodeParams& plain = known.params;
      known.key_layout = known.value_layout = Layout::Rows;
      known.is_regular = splits > 0;
      plain.cache.value.width = plain.cache.key.width;
      for (int axis = 0; axis < 3; ++axis)
        plain.cache.value.entries.strides[axis] = plain.cache.key.entries.strides[axis];
      plain.batch.offsets.data = plain.slopes.data = nullptr;
      plain.cap = 0.f, plain.sparse.block_size = plain.partitions.count = 0, plain.gathered = {};
    } else {
      known.arrivals = nullptr;
    }
    return known;
  }
};

}  // namespace attnmux::portable
