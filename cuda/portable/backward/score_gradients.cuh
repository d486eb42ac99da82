// What the gradients of a mask and of a bias by distance share. A block walks over tiles of scores, recomputes S and dP
// there, and sums dS in registers, so it needs no atomics.
//
// Roles: each warp owns some of the queries. All threads copy.
//
// Shared memory: the tile's entries, which at the end hold the sums, and two stages. A stage is a panel of
// columns of Q and K, or of dO and V, so one kernel serves every head dim.
//
// Barriers: one for each panel. It says that the panel has arrived and that the other stage is free for the next.
#pragma once

#include "common/scores/softmax_gradient.cuh"
#include "portable/mma.cuh"

namespace attnmux::portable::score_gradients {

constexpr int kWarps = 4, kThreads = kWarps * arch::kWarpSize;
constexpr int kKeys = 64, kPanelColumns = 64;

template <int kQueriesOfWarp>
struct GradientTiles {
  static constexpr int kWarpQueries = kQueriesOfWarp, kQueries = kWarps * kWarpQueries;
  using Scores = Sums<kWarpQueries, kKeys>;
  using Map = OwnQueries<Scores>;
};

struct Arguments {
  TensorView query, key, value, grad_out;
  const RowStats* stats;
  const float* deltas;
  Band band;
  ScoreScale scale;
  ScoreChanges changes;
  Dropout dropout;
  int group;  // query heads for each KV head

  static Arguments of(const BackwardParams& params, const MaskTable& table) {
    const ForwardParams& forward = params.forward;
    return {forward.query,
            forward.key,
            forward.value,
            params.grad_out,
            forward.stats,
            params.deltas,
            forward.band,
            score_scale(forward),
            ScoreChanges::of(forward, table),
            forward.features.dropout,
            forward.query.heads / forward.key.heads};
  }
};

template <typename Tiles>
struct Storage {
  struct Stage {
    SharedMatrix<Tiles::kQueries, kPanelColumns> left;
    SharedMatrix<kKeys, kPanelColumns> right;
  };

  Stage stages[2];
  alignas(16) float entries[Tiles::kQueries][kKeys + 8];
};

struct Place {
  int key_tile, query_tile, head, batch;
};

// The two sides of an MMA, from a tile's first query and key on.
struct Factors {
  TensorView left, right;

  template <int kQueries>
  static __device__ __forceinline__ Factors at(TensorView left, TensorView right, const Place& place, int group) {
    left.data = left.row(place.batch, place.head, place.query_tile * kQueries);
    right.data = right.row(place.batch, unsigned(place.head) / group, place.key_tile * kKeys);
    left.length -= place.query_tile * kQueries, right.length -= place.key_tile * kKeys;
    return {left, right};
  }
};

// Multiplies panel by panel, always one panel behind the copies.
template <typename Element, typename Tiles>
class PanelStream {
 public:
  __device__ __forceinline__ PanelStream(Storage<Tiles>& shared, const Factors& first)
      : shared_(shared), coming_(first) {
    copy_during([] {});
  }

  // Takes the MMA of the factors given last, and starts to copy those that `next` returns.
  template <typename Next>
  __device__ __forceinline__ void multiply(typename Tiles::Scores& sums, Next next) {
    bool is_last;
#pragma unroll 1
    do {
      auto& stage = shared_.stages[free_ ^ 1];
      is_last = coming_.left.width <= kPanelColumns;
      coming_.left.data += kPanelColumns, coming_.right.data += kPanelColumns;
      coming_.left.width -= kPanelColumns, coming_.right.width -= kPanelColumns;
      if (is_last) coming_ = next();
      arch::wait_for_copies();
      copy_during([&] {
        mma_transposed<Element, kPanelColumns>(sums, rows_of(stage.left.from(arch::warp_index() * Tiles::kWarpQueries)),
                                               stage.right.from(0));
      });
    } while (!is_last);
  }

 private:
  template <typename Work>
  __device__ __forceinline__ void copy_during(Work work) {
    auto& stage = shared_.stages[free_];
    RowCopy<decltype(stage.left), kThreads, true> left(coming_.left, 0, 0, 0);
    RowCopy<decltype(stage.right), kThreads, true> right(coming_.right, 0, 0, 0);
    left.start(stage.left, coming_.left.length);
    right.start(stage.right, coming_.right.length);
    work();
    left.finish(stage.left);
    right.finish(stage.right);
    free_ ^= 1;
  }

  Storage<Tiles>& shared_;
  Factors coming_;
  int free_ = 0;
};

// Calls `visit(entry, i)` for each of this lane's scores.
template <typename Tiles, typename Visit>
__device__ __forceinline__ void for_own_entries(Storage<Tiles>& shared, Visit visit) {
  using Map = typename Tiles::Map;
  float (*rows)[kKeys + 8] = shared.entries + threadIdx.x / arch::kWarpSize * Tiles::kWarpQueries + Tile::lane_own();
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    visit(rows[Map::query_offset(Map::query_slot(i))][Tile::lane_inner() + Map::key_offset(i)], i);
  }
}

// Adds up dS over a walk that is not over. `finish_scores(scores, place, block)` follows `scale_and_cap`.
template <typename Element, typename Tiles, typename Walk, typename FinishScores>
__device__ __forceinline__ void sum_score_gradients(typename Tiles::Scores& total, Storage<Tiles>& shared,
                                                    const Arguments& args, Walk& walk, FinishScores finish_scores) {
  using Map = typename Tiles::Map;
  constexpr int kWarpQueries = Tiles::kWarpQueries, kQueries = Tiles::kQueries;
  const Band& band = args.band;
  PanelStream<Element, Tiles> stream(shared, Factors::at<kQueries>(args.query, args.key, walk.here, args.group));
#pragma unroll 1
  while (!walk.is_over()) {
    const Place place = walk.here;
    const ScoreBlock block{place.query_tile * kQueries + arch::warp_index() * kWarpQueries, kWarpQueries,
                           place.key_tile * kKeys, kKeys};
    RowStats stats[Map::kQueries];
    float deltas[Map::kQueries];
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q) {
      const int query = block.first_query + Map::lane_query() + Map::query_offset(q);
      const int64_t flat_query = int64_t(place.batch * args.query.heads + place.head) * band.queries + query;
      stats[q] = query < band.queries ? args.stats[flat_query] : RowStats{0.f, -INFINITY};
      deltas[q] = query < band.queries ? args.deltas[flat_query] : 0.f;
    }

    typename Tiles::Scores weights, gradient;
    stream.multiply(weights, [&] { return Factors::at<kQueries>(args.grad_out, args.value, walk.here, args.group); });
    scale_and_cap<FeatureSet::Full>(weights.values, args.scale, args.changes);
    finish_scores(weights.values, place, block);
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const RowStats& row = stats[Map::query_slot(i)];
      const float exponent_bias = row.log_sum == -INFINITY ? -INFINITY : -row.log_sum * kLog2E;
      weights.values[i] = arch::exp2(fmaf(weights.values[i] - row.offset, kLog2E, exponent_bias));
    }

    KeptScores<Map> kept;
    if (args.dropout.state != nullptr) kept.draw(args.dropout, place.batch, place.head, block);
    stream.multiply(gradient, [&] {
      walk.advance();
      Factors next = Factors::at<kQueries>(args.query, args.key, walk.here, args.group);
      if (walk.is_over()) next.left.length = next.right.length = 0;
      return next;
    });
    if (args.dropout.state != nullptr) kept.drop(gradient.values);
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const float centred = fmaf(gradient.values[i], args.dropout.keep_scale, -deltas[Map::query_slot(i)]);
      total.values[i] = fmaf(weights.values[i], centred, total.values[i]);
    }
  }
}

}  // namespace attnmux::portable::score_gradients
