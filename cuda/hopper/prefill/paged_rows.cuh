// Forward's Rows for a paged cache: a tile's rows are the queries of a whole GQA group.
#pragma once

#include "arch/fragment_store.cuh"
#include "hopper/forward/fragments.cuh"
#include "hopper/prefill/fp16_queries.cuh"
#include "hopper/prefill/paged_loader.cuh"

namespace attnmux::hopper {

template <typename Element, typename Tiles>
class PagedRows {
  using Fragments = ForwardFragments<Element, Tiles>;
  using ScoreMap = typename Fragments::ScoreMap;
  using OutMap = typename Fragments::OutMap;

 public:
  using Arguments = PrefillArguments;
  using Storage = PagedStorage<Tiles>;
  static constexpr bool kWritesThroughQuery = false;

  __device__ __forceinline__ PagedRows(const Arguments& args, Storage& shared, int warp)
      : args_(args), shared_(shared), index_(warp / arch::kWarpgroupWarps) {}

  __device__ __forceinline__ ScoreScale scale(const PagedWork& work) const {
    ScoreScale scale = tile(work).scale;
    scale.folded_log2 = work.folded_log2;
    return scale;
  }

  __device__ __forceinline__ int top_block(const PagedWork& work) const {
    return first_row() == 0 || work.has_own_rows ? work.key_blocks.end - 1 : work.key_blocks.begin;
  }

  // Long sums are cut at fixed slots, so that a row's bits do not depend on its tile.
  static __device__ __forceinline__ int blocks_before(int top, unsigned chunk) { return chunk - 1 - top % chunk; }

  // Once Q has landed.
  __device__ __forceinline__ void meet_queries(const PagedWork& work) {
    if (!has_bf16_rows()) return;
    constexpr int kSharers = Tiles::kSplitsColumns ? Tiles::kWarpgroups : 1;
    const auto sync = [&] {
      arch::named_barrier_sync(kConvertedBarrier + index_ / kSharers, kSharers * arch::kWarpgroupSize);
    };
    queries_.template convert<kSharers>(shared_.query[query_at_.stage()], first_row(), tile(work).rows,
                                        index_ % kSharers, sync);
    query_at_.advance();
  }

  __device__ __forceinline__ void change_scores(typename Fragments::Scores& scores, const PagedWork& work, int block) {
    if constexpr (Tiles::kIsFp8) queries_.scale_back(scores);
    if (portable::contains(work.unchanged, block)) return;
    const bool is_whole = block >= tile(work).whole.begin && block < tile(work).whole.end;
    if (arch::any_lane(tile(work).scale.is_early)) {
      rows(work).scale_and_bias(scores, block * Tiles::kKeys);
      if constexpr (portable::prefill_takes_mask(Tiles::kHeadDim) && !Tiles::kIsFp8 && !Tiles::kValueIsKey)
        rows(work).template add_mask<Element>(scores, block * Tiles::kKeys);
    }
    if (!arch::any_lane(is_whole)) rows(work).template mask<Tiles::kKeys>(scores, block * Tiles::kKeys);
    __syncwarp();
  }

  __device__ __forceinline__ void write(const PagedWork& work, typename Fragments::Output& sums,
                                        const typename Fragments::Softmax& softmax) const {
    const int first_column = Tiles::kSplitsColumns ? arch::not_hoisted(index_ * Fragments::kColumns) : 0;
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
      return PrefillStages<Tiles>::arrive(args_, tile(work));
    }
    if (has_bf16_rows()) return write_whole<BFloat16>(sums, normaliser, places, {first_column, first_column + columns});
    write_whole<Element>(sums, normaliser, places, {first_column, first_column + columns});
  }

  // Nothing is dropped, and O leaves from registers.
  __device__ __forceinline__ void enter(const PagedWork&) {}
  __device__ __forceinline__ void meet_keys(const PagedWork&, int, bool) {}
  __device__ __forceinline__ void await_scores(const PagedWork&, bool) {}
  __device__ __forceinline__ void meet_scores(const typename Fragments::Scores&) const {}
  __device__ __forceinline__ bool has_dropout() const { return false; }
  __device__ __forceinline__ void drop_weights(const PagedWork&, typename Fragments::Weights&) {}
  __device__ __forceinline__ void release_output() {}

 private:
  static constexpr int kConvertedBarrier = 1 + Tiles::kWarpgroups;  // after the ping-pong's

  // Of Q and O, in an instance that multiplies in fp16 whatever they are.
  __device__ __forceinline__ bool has_bf16_rows() const {
    return Tiles::kIsFp8 && args_.params.query.type == portable::Scalar::BFloat16;
  }

  template <typename Out>
  __device__ __forceinline__ void write_whole(typename Fragments::Output& sums,
                                              const float (&normaliser)[ScoreMap::kQueries],
                                              char* const (&places)[ScoreMap::kQueries], Range columns) const {
    write_rounded_parts<Out, Tiles>(sums, normaliser, [&]<int kPairs>(const uint32_t (&pairs)[kPairs], int column) {
#pragma unroll
      for (int slot = 0; slot < ScoreMap::kQueries; ++slot) {
        const arch::Corner row{reinterpret_cast<uint16_t*>(places[slot]) + columns.begin, 0, places[slot] ? 8 : 0,
                               columns.size()};
#pragma unroll
        for (int i = 0; i < kPairs / 4; ++i)
          row.store_8x16(0, column + i * 16, pairs[4 * i + slot], pairs[4 * i + 2 + slot]);
      }
      __syncwarp();
    });
  }

  __device__ __forceinline__ const PrefillTile& tile(const PagedWork& work) const { return shared_.work[work]; }

  __device__ __forceinline__ int first_row() const { return Tiles::kSplitsColumns ? 0 : index_ * 64; }

  __device__ __forceinline__ portable::TileRows<ScoreMap> rows(const PagedWork& work) const {
    return {args_, tile(work), int(arch::not_hoisted(first_row()))};
  }

  const Arguments& args_;
  Storage& shared_;
  const int index_;  // among the consumer warpgroups
  Cursor<Tiles::kQueryStages> query_at_;
  Fp16Queries<ScoreMap> queries_;
};

}  // namespace attnmux::hopper
