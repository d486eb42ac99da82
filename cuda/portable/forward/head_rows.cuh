// Forward's Rows for tensors: a tile's rows are consecutive queries of one head.
#pragma once

#include "common/scores/dropout.cuh"
#include "common/scores/score_changes.cuh"
#include "portable/forward/loop.cuh"
#include "portable/order.h"

namespace attnmux::portable {

struct ForwardArguments {
  ForwardParams params;
  ScoreScale scale;
  Schedule schedule;
  int group;         // query heads for each KV head
  float* long_sums;  // a place for each warp of each block that may need one; null unless the sums are long
  ScoreChanges changes;
};

template <typename Element, typename Tiles>
class HeadRows {
  using Fragments = ForwardFragments<Element, Tiles>;
  using ScoreMap = typename Fragments::ScoreMap;
  static constexpr bool kHasFeatures = Tiles::kHasFeatures;

 public:
  using Arguments = ForwardArguments;

  // A block has one tile, or is spare.
  template <typename Visit>
  static __device__ __forceinline__ void for_each_tile(const Arguments& args, ForwardStorage<Tiles>&, Visit visit) {
    if (!args.schedule.is_spare<Tiles>(blockIdx.x)) visit(HeadRows(args));
  }

  static __device__ __forceinline__ int chunk_start(int position, int) { return position; }
  static __device__ constexpr bool is_idle() { return false; }

  explicit __device__ __forceinline__ HeadRows(const Arguments& args)
      : args_(args),
        own_(args.schedule.at<Tiles>(blockIdx.x, args.params.query.heads, args.params.band)),
        tile_(own_tile()),
        warp_row_(arch::warp_index() * Tiles::kWarpQueries),
        warp_query_(tile_query() + warp_row_) {
    with_max_logits([](auto& logits, int row) { logits.template reset<ScoreMap>(row); });
  }

  __device__ __forceinline__ const Sequence& sequence() const { return own_.sequence; }
  __device__ __forceinline__ const ScoreScale& scale() const { return args_.scale; }

  __device__ __forceinline__ KeyTiles<Tiles::kKeys, kHasFeatures> key_tiles() const {
    const MaskTable& table = args_.changes.table;
    Range keys = band().keys_seen_by(tile_query(), Tiles::kQueries);
    if constexpr (kHasFeatures)
      keys.begin -= keys.begin % (table.unlisted == Cover::Bits ? Tiles::kKeys : 16);  // 16 for dropout
    return {table, sequence(), own_.head, tile_, keys};
  }

  __device__ __forceinline__ ForwardWork work(Range positions) const {
    return {sequence().query_batch, own_.head, int(unsigned(own_.head) / args_.group), positions};
  }

  // Gives the left side of S = Q K^T.
  __device__ __forceinline__ auto load_queries(const ForwardWork& work, ForwardStorage<Tiles>& shared) const {
    const TensorView& query = args_.params.query;
    const int row = first_row<Tiles>(query, band().queries);
    if constexpr (Tiles::kHoldsQueries) {
      HeldLeft<Tiles::kWarpQueries, Tiles::kHeadDim> held;
      held.take(rows_of(query, work.batch, work.head, row + warp_query()));
      return held;
    } else {
      RowCopy<typename ForwardStorage<Tiles>::Query, Tiles::kThreads> copy(query, work.batch, work.head,
                                                                           row + tile_query());
      copy.start(shared.query, band().queries - tile_query());
      copy.finish(shared.query);
      return rows_of(shared.query.from(warp_row_));
    }
  }

  __device__ __forceinline__ void change_scores(float (&scores)[ScoreMap::kValues], const KeyTile& keys) const {
    if constexpr (kHasFeatures) {
      scale_and_cap<FeatureSet::Full>(scores, args_.scale, args_.changes);
      bias_and_mask<FeatureSet::Full, Element, ScoreMap, Tiles::kKeys>(
          scores, args_.changes, {sequence().index, arch::uniform_not_hoisted(own_.head), band()}, score_block(keys),
          keys.cover);
      with_max_logits([&](auto& logits, int row) { logits.template meet<ScoreMap>(scores, row); });
    } else {
      prepare_scores<ScoreMap>(scores, args_.scale, band(), score_block(keys));
    }
  }

  __device__ __forceinline__ void drop_weights(float (&weights)[ScoreMap::kValues], const KeyTile& keys) const {
    const Dropout& dropout = args_.params.features.dropout;
    if (!kHasFeatures || !built::kDropout || dropout.state == nullptr) return;
    KeptScores<ScoreMap> kept;
    kept.draw(dropout, sequence().index, own_.head, score_block(keys));
    kept.drop(weights);
  }

  __device__ __forceinline__ void write(const ForwardWork& work, typename Fragments::Output& out,
                                        const typename Fragments::Softmax& softmax) const {
    const ForwardParams& params = args_.params;
    float normaliser[ScoreMap::kQueries];
    const int64_t head_start = kHasFeatures
                                   ? sequence().flat_query(params.out, work.head, args_.schedule.is_packed<Tiles>())
                                   : int64_t(work.batch * params.out.heads + work.head) * band().queries;
    const float* sinks = kHasFeatures && built::kSinks && sequence().index >= 0 ? params.features.sinks : nullptr;
    const float* sink = sinks ? sinks + work.head : nullptr;
    const auto restate = [&](RowStats stats, int slot) {
      with_max_logits(
          [&](auto& logits, int row) { stats = logits.template take<ScoreMap>(stats, args_.scale, row, slot, sink); });
      return stats;
    };
    softmax.finish(normaliser, args_.scale, kHasFeatures ? params.features.dropout.keep_scale : 1.f,
                   params.stats ? params.stats + head_start : nullptr, warp_query(), band().queries, sink, restate);
    normalise<Element, typename Fragments::OutMap>(out.values, normaliser);
    store_sums<Element>(out, params.out, work.batch, work.head,
                        first_row<Tiles>(params.out, band().queries) + warp_query(), 0);
  }

 private:
  template <typename Visit>
  __device__ __forceinline__ void with_max_logits(Visit visit) const {
    if constexpr (kHasFeatures) {
      if (args_.params.features.finds_max_logit)
        visit(arch::block_storage<ForwardStorage<Tiles>>().max_logits, warp_query_ % Tiles::kQueries);
    }
  }

  __device__ __forceinline__ int own_tile() const {
    if constexpr (!kHasFeatures) return args_.schedule.dense.share.ranks - 1 - own_.rank;
    const int last_first = ceil_div(band().queries, Tiles::kQueries) - 1 - own_.rank;
    return arch::uniform(args_.changes.table.tile_of_rank(sequence().index, own_.head, own_.rank, last_first));
  }

  __device__ __forceinline__ const Band& band() const { return own_.sequence.band; }
  __device__ __forceinline__ int tile_query() const { return tile_ * Tiles::kQueries; }
  __device__ __forceinline__ int warp_query() const { return warp_query_; }
  __device__ __forceinline__ ScoreBlock score_block(const KeyTile& keys) const {
    return {Tiles::kIsLong ? arch::uniform_not_hoisted(warp_query()) : warp_query(), Tiles::kWarpQueries,
            keys.first_key, Tiles::kKeys};
  }

  const Arguments& args_;
  const BlockWork own_;
  const int tile_, warp_row_, warp_query_;
};

}  // namespace attnmux::portable
