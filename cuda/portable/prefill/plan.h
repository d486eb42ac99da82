// Attention of any number of queries over a paged cache, in three stages: a plan, the forward loop with paged parts,
// and a finish. hopper/prefill runs them in one kernel, and portable/prefill in three.
// docs/internals/serving-kernels.md derives the schedule.
//
// A row is one query of one head. The rows that share a KV head fill tiles together, query after query. A tile's keys
// may be split into pieces, which the finish then merges.
#pragma once

#include "common/host.h"
#include "portable/serving/arguments.h"
#include "portable/serving/indices.cuh"

namespace attnmux::portable {

// One piece of a tile of rows: all that its block needs to know.
struct alignas(16) PrefillTile {
  int sequence, kv_head;
  int first_token, queries;  // of the sequence
  int first_row, rows;
  int first_diagonal;   // the slot on the diagonal of the sequence's first query
  short piece, pieces;  // a tile with no pieces has no keys, and is left to the finish
  int is_brief;         // its keys are read once, in a short call: see arch::StreamPolicy
  float value_scale;
  Range keys;         // from the first slot that its rows see to the last that the sequence's do
  Range blocks;       // this piece's blocks of keys, counted from slot 0; never empty
  Range whole;        // the blocks of which every row sees every key
  int64_t first_sum;  // the row of `piece_sums` where the tile's first piece starts
  ScoreScale scale;
  int arrivals;  // the place of its count, which its pieces share
};

// Of the warps that have written their part of a tile's pieces. Many wait on these, so each has a sector to itself.
struct alignas(32) Arrivals {
  unsigned count;
};

// The plan's tiles. Each is cut into vectors that lie apart, so that a warp writes those of its tiles as whole lines.
struct TileStore {
  static constexpr int kVectors = sizeof(PrefillTile) / sizeof(uint4);

  uint4* vectors;
  int capacity;

  __device__ __forceinline__ uint4* at(int index, int vector) const {
    return vectors + int64_t(vector) * capacity + index;
  }

  __device__ __forceinline__ void store(int index, const PrefillTile& tile) const {
    uint4 own[kVectors];
    __builtin_memcpy(own, &tile, sizeof(tile));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) *at(index, i) = own[i];
  }

  __device__ __forceinline__ PrefillTile load(int index) const {
    uint4 own[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) own[i] = *at(index, i);
    PrefillTile tile;
    __builtin_memcpy(&tile, own, sizeof(tile));
    return tile;
  }
};

// The list of tiles has three parts. Full tiles are bound by arithmetic and nearly empty ones by memory, so running
// both kinds side by side hides one's time in the other's.
enum Queue { kHeavy, kLight, kKeyless, kQueues };

struct PrefillQueues {
  int ends[kQueues];
  int light_blocks;  // that start on the light queue
  unsigned drawn[2];
  int unfinished, longest_share;  // the pieces that have a share in the finish
  unsigned drawn_shares;
  int has_spoilt;  // sequences
  Offsets offsets;
};

// One thread's draws for its block: from the block's own queue, and then from the other.
class TileDraw {
 public:
  explicit __device__ __forceinline__ TileDraw(const PrefillQueues& queues)
      : queue_(int(blockIdx.x) < queues.light_blocks || queues.ends[kHeavy] == 0) {}

  // Nothing waits for the answer until `finish`.
  __device__ __forceinline__ void start(PrefillQueues& queues) { count_ = atomicAdd(&queues.drawn[queue_], 1u); }

  // The tile's index, or -1 if none is left.
  __device__ __forceinline__ int finish(PrefillQueues& queues) {
    if (const int index = index_in(queues); index >= 0) return index;
    queue_ ^= 1;
    start(queues);
    return index_in(queues);
  }

 private:
  __device__ __forceinline__ int index_in(const PrefillQueues& queues) const {
    const int index = (queue_ == kHeavy ? 0 : queues.ends[kHeavy]) + count_;
    return index < queues.ends[queue_] ? index : -1;
  }

  int queue_, count_ = 0;
};

constexpr int kMostOwnSplits = 64;
// In keys that a full tile could have met instead: starting and ending a piece, merging one, and having any merge.
constexpr float kPieceCost = 256, kMergeCost = 384, kFinishCost = 256;

// What only the planner reads.
struct Planning {
  Divisor rows, keys;  // as in PrefillGrid
  int workers;
  struct Load* loads;  // for each sequence
  struct PrefillSlot* slots;
  int brief_steps;            // of all tiles of one KV head
  int most_slots, most_sums;  // the second counts rows of one KV head
  Divisor early_keys;         // of each sequence, that are fetched while the plan is made
};

struct PrefillArguments : PagedArguments {
  Planning planning;
  TileStore tiles, unfinished;  // the second repeats those that are left to the finish
  Arrivals* arrivals;
  PrefillQueues* queues;
  int* is_spoilt;  // by a bad index value, for each sequence
  // A piece leaves its normalised output, halved so that no rounding overflows, and its statistics.
  static constexpr float kPieceScale = 0.5f;
  float* piece_sums;
  RowStats* piece_stats;
  int piece_width;
  int blocks;        // of the forward kernel
  float* long_sums;  // for each of them; null unless the sums may be long

  __device__ __forceinline__ void spoil(int sequence) const { is_spoilt[sequence] = queues->has_spoilt = true; }
};

ATTNMUX_INLINE int early_rows(const PrefillArguments& args) {
  return args.planning.early_keys * args.kv_heads * args.params.batch.sequences;
}

struct PrefillGrid {
  int rows, keys;  // of a tile, and of one of its steps
  int workers;     // blocks that run at once
};

PrefillArguments describe_prefill(const PagedParams& params, const PrefillGrid& grid, const Launch& launch);

}  // namespace attnmux::portable
