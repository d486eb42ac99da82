// The shared memory between forward's loader and its consumers.
#pragma once

#include "hopper/forward/handover.cuh"
#include "hopper/pipe.cuh"
#include "hopper/shared_tile.cuh"

namespace attnmux::hopper {

// A second Q stage lets the next tile's first MMA start early.
template <typename Tiles>
constexpr bool kHasSpareQuery = Tiles::kQueryStages > 1;

template <typename Tiles>
constexpr int kTileQueries = Tiles::kSplitsColumns ? 64 : 64 * Tiles::kWarpgroups;

// A token that the consumer warpgroups pass round named barriers.
template <int kWarpgroups>
class PingPong {
 public:
  explicit __device__ __forceinline__ PingPong(int warpgroup) : index_(warpgroup) {}

  __device__ __forceinline__ void wait() const {
    if constexpr (kWarpgroups > 1) arch::named_barrier_sync(1 + index_, 2 * arch::kWarpgroupSize);
  }

  __device__ __forceinline__ void pass() const {
    const int next = index_ + 1 == kWarpgroups ? 0 : index_ + 1;
    if constexpr (kWarpgroups > 1) arch::named_barrier_arrive(1 + next, 2 * arch::kWarpgroupSize);
  }

 private:
  const int index_;
};

// The queue's `Work` describes a tile of queries. Its `key_blocks` are the steps, and are empty when the work has run
// out.
template <typename Tiles, typename Queue>
struct ForwardRings {
  static constexpr int kQueries = kTileQueries<Tiles>, kConsumerWarps = Tiles::kWarpgroups * arch::kWarpgroupWarps;
  using Work = typename Queue::Work;
  using WorkAt = typename Queue::At;
  using QueryTile = SharedTile<kQueries, Tiles::kHeadDim>;
  using KeyTile = SharedTile<Tiles::kKeys, Tiles::kHeadDim>;
  using ValueTile = SharedTile<(Tiles::kChannels > 0 ? Tiles::kChannels : Tiles::kKeys), Tiles::kValueDim>;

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
    query_pipe.init(producers, kConsumerWarps);
    key_pipe.init(producers, kQueries / 16);
    value_pipe.init(producers, kConsumerWarps);
    work.init(kConsumerWarps + loaders);
  }
};

}  // namespace attnmux::hopper
