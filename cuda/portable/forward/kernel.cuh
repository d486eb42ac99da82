// Launches forward on tensors. loop.cuh has the kernel.
#pragma once

#include "portable/forward/contiguous_loader.cuh"

namespace attnmux::portable {

template <typename Element, typename Tiles>
void launch_forward_tiled(const ForwardParams& params, bool is_long, const Launch& launch) {
  const DeviceFacts& device = device_facts(launch.device);
  const TensorView& query = params.query;
  ForwardArguments args{params, ScoreScale::of(params.scale)};
  args.group = query.heads / params.key.heads;
  args.schedule.dense =
      BlockOrder::plan(params.band, query.batch * query.heads, ceil_div(query.length, Tiles::kQueries), device,
                       Tiles::kBlocks, params.features.mask.data != nullptr);
  if constexpr (Tiles::kHasFeatures) {
    args.params = by_sequence(params);
    args.scale = score_scale(params);
    args.changes = ScoreChanges::of(params, forward_mask_table(params, Tiles::kQueries, Tiles::kKeys, launch));
    rank_query_tiles(args.changes.table, params, launch);
    if (params.features.is_packed())
      args.schedule.packed =
          plan_packed_tiles(packed_forward_plans(args.params, {Tiles::kQueries, query.heads, 0}), launch);
  }
  const int blocks = args.schedule.blocks();
  if (is_long) {
    constexpr int kLongestKeys = kLongestSum<Element> - Tiles::kKeys;
    const Features& features = params.features;
    const int flushing_blocks =
        !features.is_packed() ? blocks
                              : query.heads * leading_packed_tiles(features.packing, query.length, Tiles::kQueries,
                                                                   params.key.length, kLongestKeys);
    args.long_sums = static_cast<float*>(launch.allocate(flushing_blocks * kFlushedBytes<Tiles>));
  }
  launch_kernel<forward_kernel<Element, Tiles, ContiguousLoader, HeadRows>>(
      {blocks, Tiles::kThreads, arch::kDynamicSharedBytes<ForwardStorage<Tiles>>}, launch, args);
}

template <typename Element, int kHeadDim, int kValueDim, FeatureSet kFeatureSet>
void launch_forward(const ForwardParams& params, const Launch& launch) {
  visit_family(device_facts(launch.device).family, [&](auto family) {
    constexpr Family kFamily = first_alike(arch::forward_shape, wider(kHeadDim, kValueDim), decltype(family)::value);
    using Tiles = ForwardTiles<kFamily, kHeadDim, kValueDim>;
    const bool is_long = widest_reach(params.band, Tiles::kQueries, params.band.keys) > kLongestSum<Element>;
    if constexpr (kFeatureSet != FeatureSet::Plain) {
      launch_forward_tiled<Element, WithFeatures<LongSums<Tiles>>>(params, is_long, launch);
    } else if (is_long) {
      launch_forward_tiled<Element, LongSums<Tiles>>(params, true, launch);
    } else {
      launch_forward_tiled<Element, Tiles>(params, false, launch);
    }
  });
}

}  // namespace attnmux::portable
