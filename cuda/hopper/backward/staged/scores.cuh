// The first kernel of the staged backward: P and dS of a chunk, to memory. Persistent blocks take its tiles in turn.
//
// Roles: one thread of the first warpgroup loads. Two consumer warpgroups have 64 queries each.
// Shared memory and barriers: a StagedRing, whose steps are the panels of Q and K, and then those of dO and V.
#pragma once

#include "arch/fragment_store.cuh"
#include "hopper/backward/staged/chunk.cuh"

namespace attnmux::hopper {

using StagedScoreMap = arch::QueriesAsRows<kStagedTile, arch::kWarpgroupWarps>;
using StagedScoresRing = StagedRing<StagedBox[2], 6>;

struct StagedScoresArguments : StagedArguments {
  const RowStats* stats;
  const float* deltas;
  int key_panels, value_panels;
};

struct StagedTile {
  StagedHead at;
  int query_tile, key_tile;  // in the chunk
  Cover cover;
};

template <typename Visit>
__device__ __forceinline__ void for_each_staged_tile(const StagedArguments& args, Visit visit) {
  const StagedChunk& chunk = args.chunk;
  const unsigned across = chunk.key_tiles.size(), down = chunk.query_tiles.size(), members = chunk.members.size();
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < chunk.heads() * down * across; index += gridDim.x) {
    // Each row starts one tile further on, or some blocks would get only the tiles that a causal band leaves out.
    const unsigned row = index / across, head = row / down;
    StagedTile tile{args.head_at(head / members, head % members), int(row % down), int((index + row) % across)};
    tile.cover = args.cover(tile.at, tile.query_tile, tile.key_tile);
    visit(tile);
  }
}

// The Step of StepSoftmax, for one warpgroup's half of a tile.
class StagedStep : public LaneTerms<StagedScoreMap> {
  using Map = StagedScoreMap;

 public:
  using Arguments = StagedScoresArguments;
  static constexpr int kKeyAlignment = kStagedTile;
  static constexpr bool kMayShareBias = false;

  __device__ __forceinline__ StagedStep(const Arguments& args, const StagedTile& tile, int warpgroup)
      : args_(args),
        at_{tile.at.batch, tile.at.head, args.band},
        position_{(args.chunk.query_tiles.begin + tile.query_tile) * kStagedTile + warpgroup * 64, 64,
                  (args.chunk.key_tiles.begin + tile.key_tile) * kStagedTile, kStagedTile} {
    metadata = {args.changes, {}, args.band, position_, tile.cover, 0};
    const int64_t head_start = (int64_t(at_.batch) * args.kv_heads * args.group + at_.head) * args.band.queries;
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q) {
      const int query = position_.first_query + Map::lane_query() + Map::query_offset(q);
      const int64_t place = head_start + smaller(query, args.band.queries - 1);
      RowStats stats = args.stats[place];
      stats.log_sum = query < args.band.queries ? stats.log_sum : -INFINITY;
      set(q, QueryTerms::of(stats, args.deltas[place], 0.f, true));
    }
  }

  __device__ __forceinline__ const Arguments& arguments() const { return args_; }
  __device__ __forceinline__ int batch() const { return at_.batch; }
  __device__ __forceinline__ bool warp_has_keys() const { return true; }
  __device__ __forceinline__ int head() const { return at_.head; }
  __device__ __forceinline__ ScoredHead scored() const { return at_; }
  __device__ __forceinline__ ScoreBlock position() const { return position_; }

  __device__ __forceinline__ void prepare_plain_scores(float (&scores)[Map::kValues]) const {
    prepare_scores<Map>(scores, args_.scale, args_.band, position_);
  }

  StepMetadata metadata;

 private:
  const Arguments& args_;
  const ScoredHead at_;
  const ScoreBlock position_;
};

__device__ __forceinline__ void load_staged_operands(const StagedScoresArguments& args, StagedScoresRing& ring) {
  Cursor<6> at;
  for_each_staged_tile(args, [&](const StagedTile& tile) {
    if (tile.cover == Cover::Empty) return;
    const int query = (args.chunk.query_tiles.begin + tile.query_tile) * kStagedTile;
    const int key = (args.chunk.key_tiles.begin + tile.key_tile) * kStagedTile;
    const auto load = [&](const arch::TensorMap& left, const arch::TensorMap& right, int panels) {
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        ring.fill(at, [&](auto& stage, arch::Barrier& full) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            stage.left[half].load(left, tile.at.batch, tile.at.head, query + half * 64, full, panel);
            stage.right[half].load(right, tile.at.batch, tile.at.kv_head, key + half * 64, full, panel);
          }
        });
      }
    };
    load(args.query_map, args.key_map, args.key_panels);
    load(args.grad_out_map, args.value_map, args.value_panels);
  });
  ring.pipe.drain(at);
}

template <typename Element, typename Tiles>
__device__ __forceinline__ void stage_scores(const StagedScoresArguments& args, StagedScoresRing& ring, int warp) {
  using Map = StagedScoreMap;
  const int warpgroup = warp / arch::kWarpgroupWarps;
  Cursor<6> at;
  for_each_staged_tile(args, [&](const StagedTile& tile) {
    if (arch::any_lane(tile.cover == Cover::Empty)) return;
    StepSoftmax<Element, Tiles, Map, StagedStep> softmax(StagedStep(args, tile, warpgroup));
    const auto multiply = [&](float (&sums)[Map::kValues], int panels) {
      ring.sum(at, panels, sums, [&](const auto& stage, bool accumulate) {
        arch::start_mma<Element, kPanelColumns>(sums, stage.left[warpgroup].template operand<SumOver::Columns>(),
                                                stage.right[0].template operand<SumOver::Columns>(), accumulate);
      });
    };

    // S = Q K^T, and dP = dO V^T
    float scores[Map::kValues], gradient[Map::kValues];
    multiply(scores, args.key_panels);
    multiply(gradient, args.value_panels);

    // P = exp(S - LSE), and dS = P (dP - delta)
    uint32_t weight_pairs[Map::kValues / 2], gradient_pairs[Map::kValues / 2];
    softmax.run(scores, gradient, weight_pairs, gradient_pairs);
    const auto corner = [&](int place) {
      return arch::Corner{args.scores.row(place, tile.query_tile, tile.key_tile * kStagedTile + warp * 16), kStagedTile,
                          16, kStagedTile};
    };
    arch::store_rows(weight_pairs, corner(tile.at.place));
    arch::store_rows(gradient_pairs, corner(args.chunk.heads() + tile.at.place));
  });
}

template <typename Element, typename Tiles>
__global__ void __launch_bounds__(kStagedThreads, 1)
    staged_scores_kernel(const __grid_constant__ StagedScoresArguments args) {
  auto& ring = shared_storage<StagedScoresRing>();
  ring.set_up();
  if (const int warp = arch::warp_index(); warp >= arch::kWarpgroupWarps) {
    arch::grow_registers<232>();
    stage_scores<Element, Tiles>(args, ring, warp - arch::kWarpgroupWarps);
  } else {
    arch::shrink_registers<40>();
    if (warp == 0 && arch::is_elected()) load_staged_operands(args, ring);
  }
}

}  // namespace attnmux::hopper
