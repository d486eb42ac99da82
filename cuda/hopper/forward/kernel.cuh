// Launches forward on tensors. roles.cuh has the kernel.
#pragma once

#include <cmath>
#include <stdexcept>
#include <utility>

#include "hopper/forward/head_rows.cuh"
#include "hopper/forward/roles.cuh"
#include "hopper/host.h"
#include "hopper/tiles.h"

namespace attnmux::hopper {

// Whether two warpgroups take two heads' queries. Otherwise the last tile of every head would leave one idle, while
// other tiles wait.
inline bool should_pair_heads(const TensorView& query, int kv_heads, int workers) {
  const int64_t single_tiles = int64_t(query.batch) * query.heads * ceil_div(query.length, 128);
  return query.heads / kv_heads % 2 == 0 && ceil_div(query.length, 64) % 2 == 1 && single_tiles > workers;
}

// Fills in what the loader needs for Q and K, and where the results go.
template <typename Tiles>
LaunchShape plan_forward(ForwardArguments& args, const ForwardParams& params, const Launch& launch) {
  using Storage = ForwardStorage<Tiles>;
  const int workers = device_facts(launch.device).multiprocessors * Tiles::kBlocks;
  const TensorView &query = params.query, &key = params.key;
  const Features& features = params.features;
  const bool is_packed = features.is_packed(), has_mask = features.mask.data != nullptr;
  args.group = query.heads / key.heads;
  args.pairs_heads = Tiles::kMayPairHeads && should_pair_heads(query, key.heads, workers);
  args.query_map = tensor_map(query, tile_queries<Tiles>(args), is_packed, 1 + args.pairs_heads);
  args.key_map = tensor_map(key, Tiles::kKeys, is_packed);
  args.out = params.out;
  args.stats = params.stats;
  args.sinks = features.sinks;

  const int slots = is_packed ? most_packed_tiles(features.packing, query.length, Storage::kQueries) : 0;
  const int ranks = ceil_div(query.length, tile_queries<Tiles>(args)), heads = query.heads >> args.pairs_heads;
  const int most_tiles = heads * (is_packed ? slots : query.batch * ranks), blocks = smaller(most_tiles, workers);
  const bool plans_in_blocks =
      slots <= TmaLoader<void, Tiles>::kMostOwnSlots && features.packing.sequences <= kMostOwnSequences;
  // The counter may need clearing, which must not come between a pass and the kernel chained to it.
  args.tile_counter = most_tiles > blocks ? zeroed_counters(1, launch) : nullptr;
  args.tiles = {params.band, {}, heads};
  if (is_packed) {
    args.plans = packed_forward_plans(params, {Storage::kQueries, heads, workers});
    args.tiles.packed = plans_in_blocks ? args.plans.tiles[0] : plan_packed_tiles(args.plans, launch);
  } else {
    // As many tiles as have their keys in L2 together go strictly longest first.
    const TileOrder::Tail sorted{(Tiles::kHeadDim <= 128 ? 4 : 3) * workers, ranks};
    const auto tail = params.band.is_lopsided() && !has_mask ? sorted : TileOrder::Tail::modest(workers);
    args.tiles.order = TileOrder::plan(params.band, query.batch * args.tiles.heads, ranks, tail, 1, has_mask);
  }
  const size_t shared_bytes = sizeof(Storage) + (plans_in_blocks ? slots * sizeof(PackedTiles::Slot) : 0);
  return {blocks, kForwardThreads<Tiles>, shared_bytes, true};  // a chained launch also takes the host less time
}

template <typename Element, typename Tiles>
void launch_forward_tiled(const ForwardParams& params, const Launch& launch) {
  const Features& features = params.features;
  ForwardArguments args;
  const LaunchShape shape = plan_forward<Tiles>(args, params, launch);
  args.value_map = tensor_map(params.value, Tiles::kKeys, features.is_packed());
  if (kHasSpareQuery<Tiles>) args.out_map = tensor_map(params.out, 16, features.is_packed());
  args.scale = score_scale(params);
  int exponent;
  args.scales_with_bias = std::frexp(params.scale, &exponent) == 0.5f && features.slopes.data == nullptr;
  args.has_mask_pairs = has_aligned_pairs(features.mask);
  args.dropout = features.dropout;
  args.finds_max_logit = features.finds_max_logit;
  if (args.finds_max_logit && !Tiles::kMayFindMaxLogit)
    throw std::invalid_argument("attnmux: no kernel for so wide a head finds the largest scores");

  args.changes = ScoreChanges::of(params, MaskTable::in_place(features.mask));
  args.bias = {};
  if constexpr (Tiles::kHasFeatures) {
    const int64_t waves = ceil_div(args.tiles.most_tiles(), shape.blocks);
    const int64_t steps = waves * ceil_div(params.band.keys, Tiles::kKeys);
    constexpr bool kLoadsEarly = HeadRows<Element, Tiles>::kLoadsBiasEarly;
    const SharedBias in_place = bias_in_place(features.mask);
    // Loaded under the first MMA, a mask costs little where it lies. One wave would not end sooner for skipped tiles.
    const bool stays_in_place = kLoadsEarly && in_place.values != nullptr && steps <= (waves == 1 ? 24 : 16);
    if (!stays_in_place && pays_for_pass(features.mask, steps, HeadRows<Element, Tiles>::kReadsBools)) {
      args.changes.table = forward_mask_table(params, kTileQueries<Tiles>, Tiles::kKeys, launch);
      rank_query_tiles(args.changes.table, params, launch);
    }
    if (!stays_in_place && steps > 4) {
      args.bias =
          copy_shared_bias<Element, ForwardBiasLayout<Tiles>, kLoadsEarly>(params, args.changes.table, nullptr, launch);
    }
    if (args.bias.values == nullptr) args.bias = in_place;
  }
  args.long_sums = ForwardFragments<Element, Tiles>::allocate_long_sums(params.key.length, shape.blocks, launch);
  launch_kernel<forward_kernel<Element, Tiles, TmaLoader, HeadRows>>(shape, launch, args);
}

// Whether the scores are only hidden or dropped.
inline bool is_unbiased(const ForwardParams& params) {
  return !score_scale(params).is_early && !params.features.finds_max_logit;
}

inline bool has_only_softcap(const ForwardParams& params) {
  Features others = params.features;
  return std::exchange(others.softcap, 0.f) != 0.f && others.feature_set() == FeatureSet::Plain &&
         !others.finds_max_logit;
}

inline bool has_long_runs(const ForwardParams& params) {
  constexpr int kFewestKeys = 1536;
  const Band band = typical_band(params);
  return band.keys_seen_by(band.queries / 2, 1).size() >= kFewestKeys && params.features.mask.data == nullptr &&
         !score_scale(params).is_early;
}

// Picks among the kernels that share these tiles, which give the same bits. Each adds about 3 s to the build, so only
// the commonest calls have a choice.
template <typename Element, typename Tiles>
void launch_leanest(const ForwardParams& params, const Launch& launch) {
  constexpr FeatureSet kSet = Tiles::kFeatureSet;
  constexpr bool kIs128 = Tiles::kHeadDim == 128, kIsCommon = kIs128 || Tiles::kHeadDim == 64;
  if constexpr (Tiles::kMayBias && kHasUnbiasedTwin<Tiles>) {
    if (is_unbiased(params)) return launch_leanest<Element, Unbiased<Tiles>>(params, launch);
  }
  constexpr bool kIsCommonMasked = kSet == FeatureSet::Masked && kIs128 && std::is_same_v<Element, BFloat16>;
  if constexpr (!Tiles::kMayBias && Tiles::kWarpgroups > 1 &&
                (kSet == FeatureSet::Plain ? kIsCommon : kIsCommonMasked)) {
    if (has_long_runs(params)) return launch_forward_tiled<Element, Straight<Tiles>>(params, launch);
  }
  launch_forward_tiled<Element, Tiles>(params, launch);
}

// A step of three warpgroups takes only an eighth longer than one of two, so two pay only if they add no wave.
inline bool prefers_two_warpgroups(const TensorView& query, int kv_heads, int workers) {
  const int64_t heads = int64_t(query.batch) * query.heads, shares = ceil_div(query.length, 64);
  const int64_t tiles_of_two =
      should_pair_heads(query, kv_heads, workers) ? heads / 2 * shares : heads * ceil_div<int64_t>(shares, 2);
  return 8 * ceil_div<int64_t>(tiles_of_two, workers) <
         9 * ceil_div<int64_t>(heads * ceil_div<int64_t>(shares, 3), workers);
}

// Short sequences pad smaller tiles less. But larger steps are faster where they are nearly whole, or on narrow heads
// where many of them have a float mask to read.
template <typename Tiles>
bool prefers_one_warpgroup(const ForwardParams& params, int workers) {
  const TensorView& query = params.query;
  const int keys = params.key.length, longest = Tiles::kHeadDim <= 64 || Tiles::kHasFeatures ? 3 * kFewKeys : 192;
  if (has_few_keys(params)) return true;
  if (larger(query.length, keys) > longest || params.features.is_packed() || keys == 128) return false;
  const bool are_many = query.length > 64 && int64_t(query.batch) * query.heads > workers;
  return !(keys < 128 && are_many && Tiles::kHeadDim <= 64 && params.features.mask.is_float());
}

template <typename Element, int kHeadDim, int kValueDim, FeatureSet kFeatureSet>
void launch_forward(const ForwardParams& params, const Launch& launch) {
  using Tiles = std::conditional_t<(kValueDim > 256), WideForwardTiles<kHeadDim, kValueDim, kFeatureSet>,
                                   ForwardTiles<kHeadDim, kValueDim, kFeatureSet>>;
  constexpr bool kIsBf16 = std::is_same_v<Element, BFloat16>;
  if constexpr (kFeatureSet == FeatureSet::Plain && has_plain_max_logit(kIsBf16, kHeadDim, kValueDim)) {
    if (params.features.finds_max_logit) return launch_forward_tiled<Element, WithMaxLogit<Tiles>>(params, launch);
  }
  // Narrower heads gain nothing from it, and models with a softcap run in bf16.
  if constexpr (kFeatureSet == FeatureSet::Full && built::kSoftcap && kValueDim == 256 && kIsBf16) {
    using Capped = WithSoftcap<ForwardTiles<kHeadDim, kValueDim, FeatureSet::Plain>>;
    if (has_only_softcap(params)) return launch_forward_tiled<Element, Capped>(params, launch);
  }
  const int workers = device_facts(launch.device).multiprocessors;
  if constexpr (kHeadDim <= 128) {
    using Small = ForwardTiles<kHeadDim, kValueDim, kFeatureSet, 1>;
    if constexpr (kHeadDim == 96) {
      const int keys = params.key.length;
      if (kFewKeys < keys && keys < 128) return launch_forward_tiled<Element, OneStep<Small>>(params, launch);
    }
    if (prefers_one_warpgroup<Tiles>(params, workers)) {
      if constexpr (kFeatureSet != FeatureSet::Full || kHeadDim == 64) {
        return launch_leanest<Element, Small>(params, launch);
      } else if (is_unbiased(params)) {
        return launch_forward_tiled<Element, Unbiased<Small>>(params, launch);
      }
    }
  }
  if constexpr (Tiles::kWarpgroups == 3) {
    if (prefers_two_warpgroups(params.query, params.key.heads, workers)) {
      return launch_forward_tiled<Element, ForwardTiles<kHeadDim, kValueDim, kFeatureSet, 2>>(params, launch);
    }
  }
  launch_leanest<Element, Tiles>(by_sequence(params), launch);
}

}  // namespace attnmux::hopper
