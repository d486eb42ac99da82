// Launches the portable forward loop on a paged cache. plan.h has the whole picture.
#pragma once

#include "portable/prefill/paged_loader.cuh"

namespace attnmux::portable {

// In stages.cu.
void launch_plan(const PrefillArguments& args, const Launch& launch);
void launch_finish(const PrefillArguments& args, const Launch& launch);

// No accumulator holds 512 columns, so such values go 128 at a time.
template <Family kFamily, int kQK, int kV>
struct PrefillTiles : WithFeatures<LongSums<ForwardTiles<kFamily, kQK, kV <= 256 ? kV : 128>>> {
  static constexpr bool kIsPaged = true;
  using Paged = PagedStorage<PrefillTiles::kKeys>;
};

template <typename Element, int kHeadDim, int kValueDim>
void launch_prefill(const PagedParams& params, const Launch& launch) {
  const DeviceFacts& device = device_facts(launch.device);
  visit_family(device.family, [&](auto family) {
    using Tiles =
        PrefillTiles<first_alike(arch::forward_shape, kHeadDim, decltype(family)::value), kHeadDim, kValueDim>;
    PrefillArguments args =
        describe_prefill(params, {Tiles::kQueries, Tiles::kKeys, device.multiprocessors * Tiles::kBlocks}, launch);
    if (params.cache.capacity > kLongestSum<Element> / Tiles::kKeys * Tiles::kKeys)
      args.long_sums = static_cast<float*>(launch.allocate(args.blocks * kFlushedBytes<Tiles>));
    launch_plan(args, launch);
    launch_kernel<forward_kernel<Element, Tiles, PagedLoader, PagedRows>>(
        {args.blocks, Tiles::kThreads, arch::kDynamicSharedBytes<ForwardStorage<Tiles>>,
         arch::chains_kernels(device.family)},
        launch, args);
    launch_finish(args, launch);
  });
}

}  // namespace attnmux::portable
