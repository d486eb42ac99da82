// Attention of any number of queries over a paged cache, in three launches: a plan, a forward kernel with paged parts
// (portable/prefill or hopper/prefill), and a finish. docs/internals/serving-kernels.md derives the schedule.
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
  int first_diagonal;  // the slot on the diagonal of the sequence's first query
  int piece, pieces;   // a tile with no pieces has no keys, and is left to the finish
  float value_scale;
  Range keys;         // the slots that its rows see
  Range blocks;       // this piece's blocks of keys, counted from slot 0; never empty
  Range whole;        // the blocks of which every row sees every key
  int64_t first_sum;  // the row of `piece_sums` where the tile's first piece starts
  ScoreScale scale;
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
  int has_unfinished;  // heavy or light tiles: split ones, or those with a bad page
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

struct PrefillArguments : PagedArguments {
  TileStore tiles;
  PrefillQueues* queues;
  int* is_spoilt;  // by a bad index value, for each sequence
  // A piece leaves its normalised output, halved so that no rounding overflows, and its statistics.
  static constexpr float kPieceScale = 0.5f;
  float* piece_sums;
  RowStats* piece_stats;
  int piece_width;
  int blocks;        // of the forward kernel
  float* long_sums;  // for each of them; null unless the sums may be long

  __device__ __forceinline__ void spoil(int sequence) const { is_spoilt[sequence] = queues->has_unfinished = true; }
};

struct PrefillGrid {
  int rows, keys;  // of a tile, and of one of its steps
  int workers;     // blocks that run at once
};

// These two launch the kernels before and after the forward one.
PrefillArguments plan_prefill(const PagedParams& params, const PrefillGrid& grid, const Launch& launch);
void finish_prefill(const PrefillArguments& args, const Launch& launch);

}  // namespace attnmux::portable
