// What a block of backward's main kernel is given, what it keeps in shared memory, and how its steps get there.
#pragma once

#include "common/masks/tile_list.cuh"
#include "common/sums/backward_prepare.cuh"
#include "portable/backward/gradient_sums.cuh"
#include "portable/order.h"

namespace attnmux::portable {

template <typename Tiles>
struct BackwardArguments {
  TensorView query, key, value, grad_out;
  GradientSums grad_query;
  GradientSums grad_key, grad_value;  // `sums` is null if one block's accumulators can hold the whole sum
  BackwardWorkspace<Tiles::kQueries, Tiles::kHeadDim> workspace;
  Band band;
  ScoreScale scale;
  Schedule schedule;  // over KV heads; a rank is a key tile and one of its parts
  int group;          // query heads for each KV head
  // Then the workspace's counters are the next tile index, and the key tiles done for each warp's share of each query
  // block.
  bool deterministic;
  ScoreChanges changes;
  Dropout dropout;
};

// Where a key tile's dK and dV go, and which tile it is.
struct KeyTileHome {
  int batch, kv_head, row;  // in the gradients
  int64_t sums_row;         // negative if it has no place in the sums
  int key_tile;
};

template <typename Tiles>
struct BackwardStorage {
  using Key = SharedMatrix<Tiles::kKeys, Tiles::kHeadDim>;
  using Value = SharedMatrix<Tiles::kKeys, Tiles::kValueDim>;
  using Query = SharedMatrix<Tiles::kQueries, Tiles::kHeadDim>;
  using GradOut = SharedMatrix<Tiles::kQueries, Tiles::kValueDim>;
  using Scores = SharedMatrix<Tiles::kKeys, Tiles::kQueries>;
  // Each warp reads all of dS by queries, so where reads cannot transpose, its writer does. Teams also read it by keys.
  static constexpr bool kTransposesScores = !arch::kReadsTranspose && Tiles::kTeamSize == 1;
  using GradScores = std::conditional_t<kTransposesScores, SharedMatrix<Tiles::kQueries, Tiles::kKeys>, Scores>;
  struct Stage {
    Query query;
    GradOut grad_out;
    QueryBlock<Tiles::kQueries> block;
  };

  std::conditional_t<Tiles::kHoldsKeys, Unused, Key> key;
  std::conditional_t<Tiles::kHoldsValues, Unused, Value> value;
  union {
    struct {
      GradScores grad_scores;
      Stage stages[Tiles::kStages];
    };
    std::conditional_t<Tiles::kHoldsKeys, Key, Unused> passing_key;
  };
  std::conditional_t<(Tiles::kTeamSize > 1), Scores, Unused> weights;
  unsigned tile_index;
  KeyTileHome home;  // kept here because the loop has no registers to spare
};

// The first of a warp's keys in its tile.
template <typename Tiles>
__device__ __forceinline__ int team_row(unsigned warp) {
  return warp / Tiles::kTeamSize * Tiles::kTeamKeys;
}

// One part of a key tile's steps, less the first few if those are `skipped`. It starts at `head` and `block`. A head's
// query blocks go from last to first, so that the key tiles of a causal head all begin on the same one and stay close
// together. With a mask, `blocks` and `block` count the entries of the tile's `list`.
struct Steps {
  Range blocks;
  int head, block, count;
  const MaskTile* list;

  template <typename Tiles>
  static __device__ __forceinline__ Steps of(const BackwardArguments<Tiles>& args, const Sequence& sequence,
                                             int kv_head, int key_tile, unsigned part, unsigned skipped) {
    const auto [blocks, list] = QueryTiles::of<Tiles>(args.changes.table, sequence, kv_head, key_tile);
    const unsigned tile_steps = blocks.size() * args.group, head_steps = larger(blocks.size(), 1);
    const unsigned part_steps = ceil_div<unsigned>(tile_steps, args.grad_key.parts),
                   first = part * part_steps + skipped;
    return {blocks, int(kv_head * args.group + first / head_steps), int(blocks.end - 1 - first % head_steps),
            smaller(part_steps - skipped, tile_steps - first), list};
  }

  __device__ __forceinline__ MaskTile first_tile(const MaskTable& table) const {
    return list != nullptr && count > 0 ? list[block] : MaskTile{block, table.unlisted, -1, 0};
  }
};

// What only a kernel with features needs to know about a step.
struct StepFacts {
  int head;
  Cover cover;
  int turn;  // the key tile's, among those that add to the block's dQ; negative if it follows from the band
};

// Copies what each step needs, one step after another.
template <typename Tiles>
class StepLoader {
  using Storage = BackwardStorage<Tiles>;
  using Stage = typename Storage::Stage;
  static constexpr int kBlockChunks = sizeof(Stage::block) / sizeof(uint4);
  static_assert(kBlockChunks <= Tiles::kThreads);

 public:
  __device__ __forceinline__ StepLoader(const BackwardArguments<Tiles>& args, const Sequence& sequence,
                                        const Steps& steps)
      : args_(args),
        steps_(steps),
        queries_(sequence.band.queries),
        index_(sequence.block_index(steps.head, steps.block, Tiles::kQueries)),
        coming_(steps.first_tile(args.changes.table)),
        query_copy_(args.query, sequence.query_batch, steps.head,
                    first_row<Tiles>(args.query, queries_) + steps.block * Tiles::kQueries),
        grad_out_copy_(args.grad_out, sequence.query_batch, steps.head,
                       first_row<Tiles>(args.query, queries_) + steps.block * Tiles::kQueries) {}

  // Whether the latest `start` found a step. If not, it read nothing.
  __device__ __forceinline__ bool has_step() const { return steps_.count >= 0; }
  __device__ __forceinline__ unsigned steps_left() const { return steps_.count + 1; }  // counting that one
  __device__ __forceinline__ StepFacts facts() const { return facts_; }

  __device__ __forceinline__ void start(Stage& stage) {
    --steps_.count;
    // The copies follow `steps_.block`, and take a detour to the block that is listed there.
    const int detour = Tiles::kHasFeatures ? coming_.index - steps_.block : 0;
    if constexpr (Tiles::kHasFeatures) {
      facts_ = {steps_.head, coming_.cover, coming_.place};
      query_copy_.skip_rows(detour * Tiles::kQueries);
      grad_out_copy_.skip_rows(detour * Tiles::kQueries);
    }
    const int rows = has_step() ? queries_ - (steps_.block + detour) * Tiles::kQueries : 0;
    query_copy_.start(stage.query, rows);
    grad_out_copy_.start(stage.grad_out, rows);
    block_copy_ = {};  // as in RowCopy
    if (threadIdx.x < kBlockChunks) {
      block_copy_.start(0, own_chunk(&stage.block), own_chunk(args_.workspace.blocks + index_ + detour), has_step());
    }
    const bool is_head_done = steps_.block == steps_.blocks.begin;
    const int blocks = is_head_done ? steps_.blocks.size() - 1 : -1;
    const auto distance = [&](const TensorView& tensor) {
      return (is_head_done ? tensor.head_stride : 0) + (blocks - detour - 1) * Tiles::kQueries * tensor.row_stride;
    };
    query_copy_.advance(distance(args_.query));
    grad_out_copy_.advance(distance(args_.grad_out));
    index_ += (is_head_done ? ceil_div<unsigned>(queries_, Tiles::kQueries) : 0) + blocks;
    steps_.block += blocks;
    steps_.head += is_head_done;
    coming_ = steps_.first_tile(args_.changes.table);  // a step ahead, so that nothing waits for it
  }

  __device__ __forceinline__ void finish(Stage& stage) {
    query_copy_.finish(stage.query);
    grad_out_copy_.finish(stage.grad_out);
    if (threadIdx.x < kBlockChunks) block_copy_.finish(0, own_chunk(&stage.block));
  }

 private:
  // Warps that hold V have no registers left for these addresses.
  static __device__ __forceinline__ uint4* own_chunk(void* block) {
    return static_cast<uint4*>(block) + (Tiles::kHoldsValues ? arch::not_hoisted(threadIdx.x) : threadIdx.x);
  }

  const BackwardArguments<Tiles>& args_;
  Steps steps_;
  const int queries_;
  int index_;  // of the next query block, in the workspace
  MaskTile coming_;
  StepFacts facts_{};
  RowCopy<typename Storage::Query, Tiles::kThreads> query_copy_;
  RowCopy<typename Storage::GradOut, Tiles::kThreads> grad_out_copy_;
  arch::ChunkCopies<1> block_copy_;
};

}  // namespace attnmux::portable
