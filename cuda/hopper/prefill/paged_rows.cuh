// Forward's Rows for a paged cache: a tile's rows are the queries of a whole GQA group.
#pragma once

#include "arch/fragment_store.cuh"
#include "hopper/forward/consumer.cuh"
#include "hopper/prefill/paged_loader.cuh"

namespace attnmux::hopper {

template <typename Element, typename Tiles>
class PagedRows {
  using Fragments = ForwardFragments<Element, Tiles>;
  using ScoreMap = typename Fragments::ScoreMap;
  using OutMap = typename Fragments::OutMap;

 public:
  using Arguments = PrefillArguments;
  using Storage = ForwardRings<Tiles, PlannedTiles>;
  static constexpr bool kWritesThroughQuery = false;

  __device__ __forceinline__ PagedRows(const Arguments& args, Storage& shared, int warp)
      : args_(args), shared_(shared), index_(warp / arch::kWarpgroupWarps) {}

  __device__ __forceinline__ ScoreScale scale(const PagedWork& work) const {
    ScoreScale scale = tile(work).scale;
    scale.folded_log2 = work.folded_log2;
    return scale;
  }

  __device__ __forceinline__ int top_block(const PagedWork& work) const {
    return first_row() == 0 || work.has_second_half ? work.key_blocks.end - 1 : work.key_blocks.begin;
  }

  // Long sums are cut at fixed slots, so that a row's bits do not depend on its tile.
  static __device__ __forceinline__ int blocks_before(int top, unsigned chunk) { return chunk - 1 - top % chunk; }

  __device__ __forceinline__ void change_scores(typename Fragments::Scores& scores, const PagedWork& work, int block) {
    if (portable::contains(work.unchanged, block)) return;
    const bool is_whole = block >= tile(work).whole.begin && block < tile(work).whole.end;
    if (arch::any_lane(tile(work).scale.is_early)) rows(work).scale_and_bias(scores, block * Tiles::kKeys);
    if (!arch::any_lane(is_whole)) rows(work).template mask<Tiles::kKeys>(scores, block * Tiles::kKeys);
    __syncwarp();
  }

  __device__ __forceinline__ void write(const PagedWork& work, typename Fragments::Output& sums,
                                        const typename Fragments::Softmax& softmax) const {
    const int first_column = Tiles::kSplitsColumns ? index_ * 2 * OutMap::kValues : 0;
    const int columns = args_.piece_width - first_column;
    float normaliser[ScoreMap::kQueries];
    char* places[ScoreMap::kQueries];
    rows(work).finish(softmax, scale(work), first_column == 0, normaliser, places);
    __syncwarp();
    if (arch::uniform(tile(work).pieces) > 1) {
#pragma unroll
      for (int i = 0; i < OutMap::kValues; i += 2) {
        const int slot = OutMap::query_slot(i);
        float* place =
            reinterpret_cast<float*>(places[slot]) + first_column + OutMap::lane_key() + OutMap::key_offset(i);
        if (places[slot] != nullptr && OutMap::key_offset(i) < columns)
          *reinterpret_cast<float2*>(place) = {sums[i] * normaliser[slot], sums[i + 1] * normaliser[slot]};
      }
      __syncwarp();
      return;
    }
    write_rounded<Element, OutMap>(sums, normaliser, [&](const auto& pairs) {
#pragma unroll
      for (int slot = 0; slot < ScoreMap::kQueries; ++slot) {
        const arch::Corner row{reinterpret_cast<uint16_t*>(places[slot]) + first_column, 0, places[slot] ? 8 : 0,
                               columns};
#pragma unroll
        for (int i = 0; i < OutMap::kValues / 8; ++i)
          row.store_8x16(0, i * 16, pairs[4 * i + slot], pairs[4 * i + 2 + slot]);
      }
      __syncwarp();
    });
  }

  // Nothing travels with K, nothing is dropped, and O leaves from registers.
  __device__ __forceinline__ void enter(const PagedWork&) {}
  __device__ __forceinline__ void meet_keys(const PagedWork&, int, bool) {}
  __device__ __forceinline__ bool has_dropout() const { return false; }
  __device__ __forceinline__ void drop_weights(const PagedWork&, typename Fragments::Weights&) {}
  __device__ __forceinline__ void release_output() {}

 private:
  __device__ __forceinline__ const PrefillTile& tile(const PagedWork& work) const { return shared_.work[work]; }

  __device__ __forceinline__ int first_row() const { return Tiles::kSplitsColumns ? 0 : index_ * 64; }

  __device__ __forceinline__ portable::TileRows<ScoreMap> rows(const PagedWork& work) const {
    return {args_, tile(work), int(arch::not_hoisted(first_row()))};
  }

  const Arguments& args_;
  const Storage& shared_;
  const int index_;  // among the consumer warpgroups
};

}  // namespace attnmux::hopper
