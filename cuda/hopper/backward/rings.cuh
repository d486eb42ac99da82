// The arguments and the shared memory of backward's main kernel.
#pragma once

#include "common/sums/backward_prepare.cuh"
#include "hopper/pipe.cuh"
#include "hopper/shared_tile.cuh"
#include "hopper/tile_source.cuh"
#include "hopper/tiles.h"

namespace attnmux::hopper {

// Two warpgroups of a block hold its dK and dV. Two also send a step's dQ: the same, or one in each block of a pair.
constexpr int kBackwardWarpgroups = 2;
constexpr int kBackwardWarps = kBackwardWarpgroups * arch::kWarpgroupWarps;

// Of this thread block's share of a key tile.
template <typename Tiles>
__device__ __forceinline__ int first_block_key(int key_tile) {
  return key_tile * Tiles::kKeys + (Tiles::kBlocks > 1 ? arch::rank_in_pair() * Tiles::kBlockKeys : 0);
}

// dQ is computed in shares of this many queries by one panel.
constexpr int kShareQueries = 64;

// Orders the turns at one query block's dQ sums.
struct alignas(8) DqSemaphore {
  unsigned arrived;  // key tiles
  unsigned done;     // warpgroups
};

template <typename Tiles>
struct BackwardArguments {
  arch::TensorMap query_map, key_map, value_map, grad_out_map, grad_query_map, grad_key_map, grad_value_map;
  TensorView grad_query, grad_key, grad_value;
  BackwardWorkspace<Tiles::kQueries, Tiles::kSumColumns> workspace;
  ScoreScale scale;
  TileSource tiles;      // over KV heads; a rank is a key tile and one of its parts
  int group;             // query heads for each KV head
  int parts, cut_tiles;  // so many of a head's first key tiles have so many parts, and the others one
  bool deterministic;
  bool uses_semaphore;      // see grad_query.cuh
  bool is_spread;           // see QueryWalk
  float* part_sums;         // dK and dV of each part, if there are several
  float* long_sums;         // dK and dV of each thread block, if a part can be too long for one sum
  DqSemaphore* semaphores;  // from here on, workspace counters: one for each query block
  unsigned* tile_counter;   //
  unsigned* parts_done;     // one for each warp of each key tile
  ScoreChanges changes;
  SharedBias bias;
  Dropout dropout;
};

// Only the narrow loop has a use for a shared bias.
template <typename Tiles>
constexpr bool kSharesBias = Tiles::kHasFeatures && Tiles::kIsNarrow;

template <typename Tiles>
using BackwardBiasLayout =
    BiasLayout<arch::KeysAsRows<Tiles::kQueries, arch::kWarpgroupWarps>, Tiles::kQueries, Tiles::kKeys, true>;

struct BackwardWork {
  int sequence;  // a handle of the sequence ring's
  int kv_head, key_tile;
  int number;  // among the parts of all cut tiles, where one tile's are neighbours; negative for a whole tile
  int steps;   // negative when the work has run out
};

// A step's place among those that sum one query block's dQ. Without a semaphore it is uncounted.
enum class TurnKind : int { Uncounted, First, Middle, Last, Only };

__device__ __forceinline__ bool completes(TurnKind kind) { return kind >= TurnKind::Last; }

// One step's turn at the dQ sums of its query block. See grad_query.cuh.
struct DqTurn {
  int index;             // of the block; negative when the work has run out
  int batch, head, row;  // in the views
  TurnKind kind;
  unsigned awaited;  // what DqSemaphore::done must reach before the sums may be touched
};

// Each consumer loop defines its own.
template <typename Tiles, Loop kLoop>
struct BackwardScratch;

using TileQueue = WorkQueue<BackwardWork, 4>;

template <typename Tiles>
struct BackwardRings {
  using KeyTile = SharedTile<Tiles::kBlockKeys, Tiles::kHeadDim, Tiles::kIsPaired>;
  using ValueTile = SharedTile<Tiles::kBlockKeys, Tiles::kValueDim, Tiles::kIsPaired>;
  using QueryTile = SharedTile<Tiles::kQueries, Tiles::kHeadDim, Tiles::kIsPaired>;
  using GradOutTile = SharedTile<Tiles::kQueries, Tiles::kValueDim, Tiles::kIsPaired>;
  using Block = QueryBlock<Tiles::kQueries>;
  using TurnQueue = WorkQueue<DqTurn, 8>;

  KeyTile key[Tiles::kKeyStages];
  ValueTile value[Tiles::kKeyStages];
  QueryTile query[Tiles::kQueryStages];
  GradOutTile grad_out[Tiles::kGradOutStages];
  BackwardScratch<Tiles, Tiles::kLoop> scratch;
  Block block[Tiles::kQueryStages];  // travels with Q
  DqTurn turn[Tiles::kQueryStages];  // as do these
  StepMetadata metadata[Tiles::kQueryStages];
  Pipe<Tiles::kKeyStages> key_pipe, value_pipe;
  Pipe<Tiles::kQueryStages> query_pipe;
  Pipe<Tiles::kGradOutStages> grad_out_pipe;
  Pipe<2> score_pipe;
  Pipe<Tiles::kIsNarrow ? 1 : 2> turn_pipe[kBackwardWarpgroups];
  Pipe<1> factor_pipe;  // these two serve a pair
  Relay relay;
  TileQueue work;
  TurnQueue turns;
  SequenceRing<Tiles::kHasFeatures, 6>
      sequences;  // one with the consumer warps, four in the queue, and one being drawn

  __device__ __forceinline__ void init() {
    constexpr int kWarps = arch::kWarpgroupWarps;
    work.init(Tiles::kWarpgroups * kWarps + 1);
    key_pipe.init(1, 2 * kWarps);
    query_pipe.init(1, 2 * kWarps);
    for (auto& pipe : turn_pipe) pipe.init(1, kWarps);
    if constexpr (Tiles::kIsPaired) {
      value_pipe.init(1, kWarps);
      grad_out_pipe.init(1, 4 * kWarps);
      score_pipe.init(kWarps, 2 * kWarps);
      factor_pipe.init(kWarps, kWarps);
      turns.init(kWarps + 2);
      relay.init();
    } else {
      value_pipe.init(1, 2 * kWarps);
      grad_out_pipe.init(1, 2 * kWarps);
      score_pipe.init(2 * kWarps, 2 * kWarps);
      turns.init(2);
    }
  }
};

}  // namespace attnmux::hopper
