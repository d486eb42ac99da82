// What the two kernels of the staged backward share: a chunk of scores, and the ring that feeds their MMAs.
#pragma once

#include "hopper/backward/softmax.cuh"

namespace attnmux::hopper {

constexpr int kStagedTile = 128;  // queries and keys
constexpr int kStagedThreads = 3 * arch::kWarpgroupSize, kStagedConsumerWarps = 2 * arch::kWarpgroupWarps;

// The scores that are in memory at one time.
struct StagedChunk {
  Range planes;   // KV heads, counted across the batch
  Range members;  // of each one's GQA group
  Range query_tiles, key_tiles;

  ATTNMUX_INLINE int heads() const { return planes.size() * members.size(); }
};

// One of a chunk's query heads.
struct StagedHead {
  int batch, kv_head, head;
  int place;  // in the chunk
};

struct StagedArguments {
  arch::TensorMap query_map, key_map, value_map, grad_out_map, scores_map;  // their boxes have 64 rows
  // The batch axis counts a chunk's heads, for P and then again for dS. A head is a tile of queries, and its rows are
  // the tiles of keys one after the other, so that each tile is contiguous.
  TensorView scores;
  StagedChunk chunk;
  Band band;
  ScoreScale scale;
  int kv_heads, group;
  ScoreChanges changes;
  Dropout dropout;

  __device__ __forceinline__ StagedHead head_at(int plane, int member) const {
    const unsigned flat = chunk.planes.begin + plane;
    const int kv_head = flat % kv_heads;
    return {int(flat / kv_heads), kv_head, kv_head * group + chunk.members.begin + member,
            plane * chunk.members.size() + member};
  }

  // A tile whose cover is Empty is neither written nor read. The tiles are counted from the chunk's first.
  __device__ __forceinline__ Cover cover(const StagedHead& at, int query_tile, int key_tile) const {
    query_tile += chunk.query_tiles.begin, key_tile += chunk.key_tiles.begin;
    const Range seen = band.keys_seen_by(query_tile * kStagedTile, kStagedTile).blocks(kStagedTile);
    if (key_tile < seen.begin || key_tile >= seen.end) return Cover::Empty;
    return changes.table.cover(at.batch, at.kv_head, query_tile, key_tile);
  }
};

using StagedBox = SharedTile<64, kPanelColumns>;

// Each stage is one step, 64 deep, of both warpgroups' MMAs: a left box for each, and the right side that they share.
template <typename Right, int kStages>
struct StagedRing {
  struct Stage {
    StagedBox left[2];
    Right right;
  };

  Stage stages[kStages];
  Pipe<kStages> pipe;

  // For the whole block.
  __device__ __forceinline__ void set_up() {
    if (threadIdx.x == 0) {
      pipe.init(1, kStagedConsumerWarps);
      arch::fence_for_async_reads();
    }
    __syncthreads();
  }

  // For the loader. `load` is given the next stage, and the barrier for its bytes.
  template <typename Load>
  __device__ __forceinline__ void fill(Cursor<kStages>& at, Load load) {
    load(stages[at.stage()], pipe.claim(at, sizeof(Stage)));
    at.advance();
  }

  // For a consumer: sums the next `steps` stages, at least one, with one step's MMAs queued behind another's.
  template <int kValues, typename Start>
  __device__ __forceinline__ void sum(Cursor<kStages>& at, int steps, float (&sums)[kValues], Start start) {
    Cursor<kStages> read = at;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      pipe.wait_until_full(at);
      start(stages[at.stage()], step > 0);
      arch::wait_for_mmas<1>();
      if (step > 0) pipe.release(read);
    }
    arch::wait_for_mmas<0>(sums);
    pipe.release(read);
  }
};

}  // namespace attnmux::hopper
