// What the binding hands to the kernels for serving: decode, prefill, append, rotate and merge. Plain data, like
// common/params.h. These kernels read any strides and take most dtypes at run time, so nothing is copied or converted
// for them.
#pragma once

#include "common/params.h"

namespace attnmux::portable {

enum class Scalar { BFloat16, Float16, Float32, Int32, Int64, Bool, E4M3, E5M2, E4M3Fnuz, E5M2Fnuz };

ATTNMUX_INLINE constexpr bool is_fp8(Scalar type) { return type >= Scalar::E4M3; }

ATTNMUX_INLINE constexpr int bytes_of(Scalar type) {
  return type >= Scalar::Bool ? 1 : type <= Scalar::Float16 ? 2 : type == Scalar::Int64 ? 8 : 4;
}

// Counts of tokens, slots and pages stay below this, so that no sum of two and a window's side overflows.
constexpr int kCountLimit = 1 << 29;

// Strides count bytes. An absent tensor has no data.
template <int kRank>
struct Array {
  char* data = nullptr;
  int64_t strides[kRank] = {};
  Scalar type = {};

  // Trailing indices may be left out.
  template <typename... Indices>
  ATTNMUX_INLINE char* at(Indices... indices) const {
    int64_t offset = 0;
    int axis = 0;
    ((offset += indices * strides[axis++]), ...);
    return data + offset;
  }
};

// The keys or the values of a cache. A row may be cut into groups of 2^group_shift elements.
struct CacheSide {
  Array<4> entries;  // (page, slot, head, column in its group)
  int64_t group_stride;
  int group_shift, width;
  Array<1> scales;  // for each head; an entry stands for itself times its scale and the factor
  float factor;
};

struct Cache {
  CacheSide key, value;
  Array<2> table;    // without one, sequence i has the one page i
  Array<1> lengths;  // without them, every sequence is full
  int pages, page_size, heads, capacity;
};

// New tokens are (sequence, token, head, column). Packed ones have a sequence stride of 0, and offsets.
struct Batch {
  int sequences;
  int tokens;  // of each sequence, or of all if they are packed
  Array<1> offsets;
};

// Keeps the last `local_blocks` blocks of keys, and those whose index plus a head's offset divides by `stride`.
struct BlockSparse {
  int block_size = 0;  // 0 keeps every key
  int local_blocks, stride, first_offset, head_step, kv_head_step;
};

// The softmax of each run of kKeys keys, for one query a sequence: (sequence, head, run), and a column.
struct Partitions {
  static constexpr int kKeys = 512;

  int count = 0;
  Array<3> maxima, totals;
  Array<4> outputs;
};

// (sequence, head, query, key), of bool, fp32 or the cache's type.
struct DenseMask : Array<4> {
  uint32_t hiding_bits;  // of an entry that is false, or -inf
};

struct PagedParams {
  Batch batch;
  Cache cache;
  int heads;
  Array<4> query, out;
  Array<3> lse;          // (sequence, token, head)
  bool lse_is_stats;     // each LSE is a RowStats
  Array<1> starts;       // each sequence's slots of left padding
  Array<2> slopes;       // (sequence, head)
  Array<1> sinks;        // (head)
  float scale, softcap;  // a cap of 0 is none
  Window window;
  int splits;  // of each sequence's keys, or 0 to leave that to the plan. For prefill alone
  BlockSparse sparse;
  Partitions partitions;
  Array<3> tree;  // (sequence, token, new key); with it the window is open to the right. For prefill alone
  int tree_columns;
  int64_t* mailbox;  // see common/index_errors.cuh; null if there is no index to be bad
  DenseMask mask;    // only a dense call with aligned rows has one, and in prefill only on wide heads
};

// Narrower heads have the decode kernel for that.
ATTNMUX_INLINE constexpr bool prefill_takes_mask(int head_dim) {
  return (built::kMask || built::kBias) && head_dim > 256;
}

struct Rotary {
  Array<2> cosines, sines;  // (position, pair)
  int positions = 0, pairs = 0;
  bool is_interleaved = false;
};

struct AppendParams {
  Batch batch;
  Cache cache;
  Array<4> key, value;
  Array<1> slots;  // if given, the place of each sequence's one token, counted through the whole cache
  Array<1> ends;   // if given, takes each sequence's new length, or its old one if that is negative
  Rotary rotary;
  int64_t* mailbox;
};

struct RotateParams {
  int tokens, heads[2];
  Array<3> tensors[2];  // (token, head, column), changed in place
  Array<1> positions, offsets;
  Rotary rotary;
  int64_t* mailbox;
};

constexpr int kMostMergedParts = 16;

// Attention over some keys, or its gradient.
struct State {
  Array<4> values;
  Array<3> lse;
};

struct MergeParams {
  int sizes[3], width, count;
  State whole;  // the result; in backward its gradient, whose LSE may be absent
  State parts[kMostMergedParts];
};

struct MergeBackwardParams {
  MergeParams merge;
  State gradients[kMostMergedParts];
};

// (batch, head, position, column), with an int32 for each row that says whether it is marked.
struct MarkedRows {
  int batch, heads, length, width;
  Array<4> values;
  Array<3> marks;
};

struct MarkParams {
  MarkedRows rows;
  Array<4> stats;
  float huge_offset;
  int* any;  // set to 1 if a row is marked
};

void run_mark_unsound(const MarkParams& params, const Launch& launch);
void run_copy_marked(const MarkedRows& rows, const Array<4>& source, const Launch& launch);
void run_decode(const PagedParams& params, const Launch& launch);
void run_prefill(const PagedParams& params, const Launch& launch);
void run_append(const AppendParams& params, const Launch& launch);
void run_rotate(const RotateParams& params, const Launch& launch);
void run_merge(const MergeParams& params, const Launch& launch);
void run_merge_backward(const MergeBackwardParams& params, const Launch& launch);

}  // namespace attnmux::portable
