// The frame that every consumer loop has round a key tile: starting its dK and dV, keeping them unbiased, and
// completing them.
#pragma once

#include "arch/fragment_map.cuh"
#include "arch/fragment_store.cuh"
#include "common/sums/long_sum.cuh"
#include "hopper/backward/rings.cuh"

namespace attnmux::hopper {

// The warps that hold a tile's sums. Below, `warp` counts among them.
template <typename Tiles>
constexpr int kTileWarps = Tiles::kBlocks * kBackwardWarps;

template <typename Tiles>
using KeySumBuffer = FlushBuffer<(Tiles::kHeadDim + (Tiles::kIsPaired ? 0 : Tiles::kValueDim)) / 2>;

template <typename Element, typename Tiles>
constexpr int kLongestSumSteps = std::bit_floor(unsigned(kLongestSum<Element> / Tiles::kQueries));

template <int kValues>
__device__ __forceinline__ void clear(float (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = 0.f;
  arch::pin(values);
}

// One warp's way through the key tiles of its block:
//   while (tile.open()) { clear the sums; tile.run_steps(...); if (tile.close(...)) store them; }
template <typename Element, typename Tiles>
class KeyTileFrame {
  static constexpr int kLongestSteps = kLongestSumSteps<Element, Tiles>;

 public:
  __device__ __forceinline__ KeyTileFrame(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared, int warp)
      : args_(args), shared_(shared), warp_(warp) {}

  // False when the work has run out. Until `close` the work stays in its queue, as the loops have no registers for it.
  __device__ __forceinline__ bool open() {
    if ((steps_ = arch::uniform(shared_.work.peek(work_at_).steps)) < 0) return false;
    first_key_ = first_block_key<Tiles>(arch::uniform(shared_.work.peek(work_at_).key_tile));
    sequence_ = Tiles::kHasFeatures ? arch::uniform(shared_.work.peek(work_at_).sequence) : 0;
    return true;
  }

  __device__ __forceinline__ int steps() const { return steps_; }
  __device__ __forceinline__ int first_key() const { return first_key_; }  // of this thread block's share
  __device__ __forceinline__ int sequence() const { return sequence_; }

  // `run_step(step)` adds to the sums, and leaves none of their MMAs running.
  template <typename Step, typename... Sums>
  __device__ __forceinline__ void run_steps(Step run_step, Sums&... sums) const {
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      if (step % kLongestSteps == 0 && step != 0) {
        const auto buffer = long_sums();
        if (step > kLongestSteps) buffer.add_to(sums...);
        buffer.flush(sums...);
        (arch::pin(sums), ...);
      }
      run_step(step);
    }
  }

  // Returns whether this warp now holds the tile's whole sums. When a tile is cut into parts, each part's warp flushes
  // its sums, and the last to arrive adds them all up in a fixed order.
  template <typename... Sums>
  __device__ __forceinline__ bool close(Sums&... sums) {
    work_ = shared_.work.take_as_warp(work_at_);
    if (work_.steps > kLongestSteps) long_sums().add_to(sums...);
    if (args_.parts == 1 || (Tiles::kHasFeatures && arch::any_lane(work_.number < 0))) return true;
    const int tile = unsigned(work_.number) / args_.parts, owner = tile * kTileWarps<Tiles> + warp_;
    part_sums(work_.number).flush(sums...);
    __threadfence();
    __syncwarp();
    const bool is_last = arch::lane_index() == 0 && atomicAdd(args_.parts_done + owner, 1) == args_.parts - 1;
    if (!arch::any_lane(is_last)) return false;
    __threadfence();
#pragma unroll 1
    for (int part = 0; part < args_.parts; ++part) part_sums(tile * args_.parts + part).add_to(sums...);
    return true;
  }

  // After `close`: where one of the block's keys lies in dK and dV.
  __device__ __forceinline__ arch::BoxStart place_of(int key, int column = 0) const {
    const auto& own = shared_.sequences.get(work_.sequence, args_.tiles);
    const int first_key = Tiles::kIsNarrow ? work_.key_tile * Tiles::kKeys : first_key_;  // whichever is in a register
    return {own.key_batch, work_.kv_head, args_.tiles.key_row(own) + first_key + key, column};
  }

  __device__ __forceinline__ arch::Corner corner_of(const TensorView& gradient, int key, int column = 0) const {
    const arch::BoxStart at = place_of(key, column);
    return arch::Corner::of(gradient, at.batch, at.head, at.row, at.column);
  }

 private:
  __device__ __forceinline__ KeySumBuffer<Tiles> long_sums() const {
    return {args_.long_sums, int(blockIdx.x / Tiles::kBlocks * kTileWarps<Tiles> + warp_)};
  }
  __device__ __forceinline__ KeySumBuffer<Tiles> part_sums(int number) const {
    return {args_.part_sums, number * kTileWarps<Tiles> + warp_};
  }

  const BackwardArguments<Tiles>& args_;
  BackwardRings<Tiles>& shared_;
  const int warp_;
  TileQueue::At work_at_;
  int steps_, first_key_, sequence_;
  BackwardWork work_;
};

// dQ and dK take the softmax scale only as they are rounded.
template <typename Element, int kValues>
__device__ __forceinline__ void round_scaled(float (&values)[kValues], const ScoreScale& scale,
                                             uint32_t (&pairs)[kValues / 2]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] *= scale.early * scale.folded;
  arch::to_operand<Element>(values, pairs);
}

// And dV takes dropout's.
template <typename Element, FeatureSet kFeatureSet, int kValues>
__device__ __forceinline__ void round_grad_value(float (&values)[kValues], const Dropout& dropout,
                                                 uint32_t (&pairs)[kValues / 2]) {
  if constexpr (kFeatureSet == FeatureSet::Full) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= dropout.keep_scale;
  }
  arch::to_operand<Element>(values, pairs);
}

}  // namespace attnmux::hopper
