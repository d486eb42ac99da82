// Launches Hopper's forward loop on a paged cache. portable/prefill/plan.h has the whole picture.
#pragma once

#include <numeric>

#include "hopper/forward/roles.cuh"
#include "hopper/host.h"
#include "hopper/prefill/paged_rows.cuh"
#include "hopper/tiles.h"

namespace attnmux::hopper {

// Its batch axis counts pages. Two fp8 entries pass for one element.
inline arch::TensorMap page_map(const portable::Cache& cache, const portable::CacheSide& side, int box_rows) {
  const int64_t* bytes = side.entries.strides;
  return tensor_map({reinterpret_cast<uint16_t*>(side.entries.data), bytes[0] / 2, bytes[2] / 2, bytes[1] / 2,
                     cache.pages, cache.heads, cache.page_size, row_bytes(side) / 2},
                    box_rows, false);
}

// Heads and tokens trade places, since a tile has a token's heads side by side. Returns whether a box is a full tile.
inline bool map_queries(PrefillArguments& args, int tile_rows) {
  const portable::Batch& batch = args.params.batch;
  const portable::Array<4>& query = args.params.query;
  const bool is_packed = batch.offsets.data != nullptr;
  const int heads = smaller(args.group, tile_rows);
  const int64_t batch_bytes = is_packed ? query.strides[1] : query.strides[0];
  const bool repeats = batch_bytes == 0 || query.strides[1] == 0 || query.strides[2] == 0;
  if (repeats || larger(args.group, tile_rows) % heads != 0 || batch.tokens * args.group < tile_rows) return false;
  args.query_map = tensor_map(
      {reinterpret_cast<uint16_t*>(query.data), batch_bytes / 2, query.strides[1] / 2, query.strides[2] / 2,
       is_packed ? 1 : batch.sequences, batch.tokens, args.params.heads, ceil_div(args.params.cache.key.width, 8) * 8},
      heads, false, tile_rows / heads);
  return true;
}

template <typename Element, typename Tiles>
void launch_prefill_tiled(const portable::PagedParams& params, const Launch& launch) {
  using Storage = PagedStorage<Tiles>;
  const int workers = device_facts(launch.device).multiprocessors;
  PrefillArguments args{portable::describe_prefill(params, {Storage::kQueries, Tiles::kKeys, workers}, launch)};
  const portable::Cache& cache = params.cache;
  constexpr int kWarpRows = Tiles::kKeys / Tiles::kCopyWarps;
  if (args.has_aligned_rows())
    args.run_rows = cache.capacity == cache.page_size ? Tiles::kKeys : std::gcd(cache.page_size, Tiles::kKeys);
  if (args.run_rows >= kLeastBoxRows<Tiles>) {
    args.box_rows = args.run_rows;
    args.slot_step = larger(args.box_rows, kBoxSpacing<Tiles>) % cache.page_size;
    args.first_panels = ~0u / ((1u << ceil_div(args.box_rows, kWarpRows)) - 1);  // every one, second or fourth
    args.key_map = page_map(cache, cache.key, args.box_rows);
    args.value_map = page_map(cache, cache.value, args.box_rows);
  }
  args.has_query_map = Tiles::kMapsQueries && map_queries(args, Storage::kQueries);
  args.long_sums = ForwardFragments<Element, Tiles>::allocate_long_sums(params.cache.capacity, args.blocks, launch);
  args.progress =
      reinterpret_cast<PrefillProgress*>(zeroed_counters(sizeof(PrefillProgress) / sizeof(unsigned), launch));
  launch_kernel<forward_kernel<Element, Tiles, PagedLoader, PagedRows>>(
      {args.blocks, kForwardThreads<Tiles>, sizeof(Storage), true}, launch, args);
}

template <typename Element, int kHeadDim, int kValueDim, bool kIsFp8>
void launch_prefill_of(const portable::PagedParams& params, const Launch& launch) {
  if constexpr (kValueDim > 256) {
    if (is_latent(params.cache) && params.mask.data == nullptr)
      return launch_prefill_tiled<Element, PrefillTiles<kHeadDim, kValueDim, kIsFp8, true>>(params, launch);
  }
  launch_prefill_tiled<Element, PrefillTiles<kHeadDim, kValueDim, kIsFp8, false>>(params, launch);
}

template <typename Element, int kHeadDim, int kValueDim>
void launch_prefill(const portable::PagedParams& params, const Launch& launch) {
  if constexpr (built::kFp8) {
    if (is_fp8(params.cache.key.entries.type))
      return launch_prefill_of<Float16, kHeadDim, kValueDim, true>(params, launch);  // see fp16_queries.cuh
  }
  launch_prefill_of<Element, kHeadDim, kValueDim, false>(params, launch);
}

}  // namespace attnmux::hopper
