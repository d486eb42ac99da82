// Launches forward on tensors. consumer.cuh has the kernel.
#pragma once

#include <cmath>

#include "hopper/forward/head_rows.cuh"
#include "hopper/host.h"
#include "hopper/tiles.h"

namespace attnmux::hopper {

// Whether two warpgroups take two heads' queries. Otherwise the last tile of every head would leave one idle, while
// other tiles wait.
inline bool should_pair_heads(const TensorView& query, int kv_heads, int workers) {
  const int64_t single_tiles = int64_t(query.batch) * query.heads * ceil_div(query.length, 128);
  return query.heads / kv_heads % 2 == 0 && ceil_div(query.length, 64) % 2 == 1 && single_tiles > workers;
}

template <typename Element, typename Tiles>
void launch_forward_tiled(const ForwardParams& params, const Launch& launch) {
  using Storage = ForwardStorage<Tiles>;
  const int workers = device_facts(launch.device).multiprocessors * Tiles::kBlocks;
  const TensorView &query = params.query, &key = params.key;
  const Features& features = params.features;
  const bool is_packed = features.is_packed();
  ForwardArguments args;
  args.group = query.heads / key.heads;
  args.pairs_heads = Tiles::kMayPairHeads && should_pair_heads(query, key.heads, workers);
  args.query_map = tensor_map(query, tile_queries<Tiles>(args), is_packed, 1 + args.pairs_heads);
  args.key_map = tensor_map(key, Tiles::kKeys, is_packed);
  args.value_map = tensor_map(params.value, Tiles::kKeys, is_packed);
  if (kHasSpareQuery<Tiles>) args.out_map = tensor_map(params.out, 16, is_packed);
  args.out = params.out;
  args.stats = params.stats;
  args.scale = score_scale(params);
  int exponent;
  args.has_exact_scale = std::frexp(params.scale, &exponent) == 0.5f;
  args.dropout = features.dropout;
  args.sinks = features.sinks;

  const bool has_mask = features.mask.data != nullptr;
  const int slots = is_packed ? most_packed_tiles(features.packing, query.length, Storage::kQueries) : 0;
  const int ranks = ceil_div(query.length, tile_queries<Tiles>(args)), heads = query.heads >> args.pairs_heads;
  const int most_tiles = heads * (is_packed ? slots : query.batch * ranks), blocks = smaller(most_tiles, workers);
  const bool plans_in_blocks =
      slots <= TmaLoader<Element, Tiles>::kMostOwnSlots && features.packing.sequences <= kMostOwnSequences;
  // The counter may need clearing, which must not come between a pass and the kernel chained to it.
  args.tile_counter = most_tiles > blocks ? zeroed_counters(1, launch) : nullptr;
  args.changes = ScoreChanges::of(params, forward_mask_table(params, Storage::kQueries, Tiles::kKeys, launch));
  args.bias = {};
  if constexpr (Tiles::kHasFeatures)
    args.bias = copy_shared_bias<Element, ForwardBiasLayout<Tiles>>(params, args.changes.table, false, launch);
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
  args.long_sums = ForwardFragments<Element, Tiles>::allocate_long_sums(key.length, blocks, launch);
  const size_t shared_bytes = sizeof(Storage) + (plans_in_blocks ? slots * sizeof(PackedTiles::Slot) : 0);
  launch_kernel<forward_kernel<Element, Tiles, TmaLoader, HeadRows>>(
      {blocks, kForwardThreads<Tiles>, shared_bytes, has_mask || !plans_in_blocks}, launch, args);
}

// A step of three warpgroups takes only an eighth longer than one of two, so two pay only if they add no wave.
inline bool prefers_two_warpgroups(const TensorView& query, int kv_heads, int workers) {
  const int64_t heads = int64_t(query.batch) * query.heads, shares = ceil_div(query.length, 64);
  const int64_t tiles_of_two =
      should_pair_heads(query, kv_heads, workers) ? heads / 2 * shares : heads * ceil_div<int64_t>(shares, 2);
  return 8 * ceil_div<int64_t>(tiles_of_two, workers) <
         9 * ceil_div<int64_t>(heads * ceil_div<int64_t>(shares, 3), workers);
}

template <typename Element, int kHeadDim, int kValueDim, FeatureSet kFeatureSet>
void launch_forward(const ForwardParams& params, const Launch& launch) {
  using Tiles = ForwardTiles<kHeadDim, kValueDim, kFeatureSet>;
  if constexpr (kHeadDim <= 128) {
    if (has_few_keys(params))
      return launch_forward_tiled<Element, ForwardTiles<kHeadDim, kValueDim, kFeatureSet, 1>>(params, launch);
  }
  if constexpr (Tiles::kWarpgroups == 3) {
    if (prefers_two_warpgroups(params.query, params.key.heads, device_facts(launch.device).multiprocessors)) {
      return launch_forward_tiled<Element, ForwardTiles<kHeadDim, kValueDim, kFeatureSet, 2>>(params, launch);
    }
  }
  launch_forward_tiled<Element, Tiles>(by_sequence(params), launch);
}

}  // namespace attnmux::hopper
