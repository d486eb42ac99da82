// The shared memory between forward's loader and its consumers.
#pragma once

#include "hopper/forward/handover.cuh"
#include "hopper/pipe.cuh"
#include "hopper/shared_tile.cuh"

namespace attnmux::hopper {

// A second Q stage lets the next tile's first MMA start early.
template <typename Tiles>
constexpr bool kHasSpareQuery = Tiles::kQueryStages > 1;

// The queue's `Work` describes a tile of queries. Its `key_blocks` are the steps, and are empty when the work has run
// out.
template <typename Tiles, typename Queue>
struct ForwardRings {
  static constexpr int kQueries = Tiles::kSplitsColumns ? 64 : 64 * Tiles::kWarpgroups,
                       kConsumerWarps = Tiles::kWarpgroups * arch::kWarpgroupWarps;
  using Work = typename Queue::Work;
  using WorkAt = typename Queue::At;
  using QueryTile = SharedTile<kQueries, Tiles::kHeadDim>;
  using KeyTile = SharedTile<Tiles::kKeys, Tiles::kHeadDim>;
  using ValueTile = SharedTile<Tiles::kKeys, Tiles::kValueDim>;

  QueryTile query[Tiles::kQueryStages];
  KeyTile key[Tiles::kKeyStages];
  std::conditional_t<Tiles::kValueIsKey, char, ValueTile> value[Tiles::kKeyStages];
  Pipe<Tiles::kQueryStages> query_pipe;
  Pipe<Tiles::kKeyStages> key_pipe;
  Pipe<Tiles::kKeyStages> value_pipe;
  Queue work;
  std::conditional_t<Tiles::kSplitsColumns, Handover<Tiles::kKeys / 4>, char> handover;

  __device__ __forceinline__ const auto& values_at(int stage) const {
    if constexpr (Tiles::kValueIsKey) {
      return key[stage];
    } else {
      return value[stage];
    }
  }

  // `producers` arrive for each slot, and `loaders` read the work that another one draws.
  __device__ __forceinline__ void init(int producers, int loaders) {
    query_pipe.init(producers, kQueries / 16);
    key_pipe.init(producers, kQueries / 16);
    value_pipe.init(producers, kConsumerWarps);
    work.init(kConsumerWarps + loaders);
  }
};

}  // namespace attnmux::hopper
