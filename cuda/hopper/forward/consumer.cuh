// Attention forward on Hopper: the kernel and its main loop. Persistent blocks, usually one for each SM, draw tiles of
// 64 rows a warpgroup. The loop takes two parts:
//   Loader   draws the tiles, follows their lists of keys, and fills the rings of Q, K and V (tma_loader.cuh, or
//            prefill/paged_loader.cuh)
//   Rows     knows which query and head a row is: what changes its scores, and where its result goes (head_rows.cuh,
//            or prefill/paged_rows.cuh)
//
// Roles (warp specialisation and ping-pong, as in FlashAttention-3)
//   the first warpgroup    is the Loader's
//   consumer warpgroups    start S = Q K^T for block j together with O += P V for block j-1, then take the softmax of
//                          block j. They take turns to start MMAs, so that one's softmax runs under another's MMAs.
//   a follower             takes the second warpgroup's place where O is too wide for one. It is handed each P, and
//                          sums the other half of O's columns, as in FlashAttention-3 and FFPA.
//
// Shared memory: rings.cuh, and what the parts add.
//
// Barriers: each ring is a Pipe. K is released when its scores land, V when its MMA ends, and Q after the tile's last
// scores or, if O leaves through it, by the Rows. The ping-pong is a token passed round named barriers; every warpgroup
// takes it once for each key block of the tile, also for blocks that it skips. With a follower, whoever has the token
// owns the Handover.
//
// Key blocks run from last to first, which puts a causal tile's skipped and masked blocks at its start.
#pragma once

#include "arch/fragment_map.cuh"
#include "common/sums/long_sum.cuh"
#include "hopper/forward/rings.cuh"

namespace attnmux::hopper {

// How a warpgroup holds S, P and O.
template <typename Element, typename Tiles>
struct ForwardFragments {
  using ScoreMap = arch::QueriesAsRows<Tiles::kKeys, arch::kWarpgroupWarps>;
  static constexpr int kColumns = Tiles::kValueDim / (Tiles::kSplitsColumns ? Tiles::kWarpgroups : 1);
  using OutMap = arch::QueriesAsRows<kColumns, arch::kWarpgroupWarps>;
  using Scores = float[ScoreMap::kValues];
  using Weights = uint32_t[ScoreMap::kValues / 2];
  using Output = float[OutMap::kValues];
  using Softmax = OnlineSoftmax<Element, ScoreMap, Tiles::kSlack, true, Tiles::kHasFeatures>;
  using Flushed = FlushedOutput<OutMap>;
  static constexpr int kLongestSumBlocks = std::bit_floor(unsigned(kLongestSum<Element> / Tiles::kKeys));

  // For a launch of `blocks` that may meet so many keys; null if one sum can hold them.
  static float* allocate_long_sums(int keys, int blocks, const Launch& launch) {
    const size_t bytes = blocks * Tiles::kWarpgroups * arch::kWarpgroupWarps * Flushed::kBytes;
    return keys > kLongestSumBlocks * Tiles::kKeys ? static_cast<float*>(launch.allocate(bytes)) : nullptr;
  }
};

// Normalises O and gives `write` its rounded pairs. They are written before they are known to be finite, so that
// nothing waits for the answer, and again if they were not.
template <typename Element, typename OutMap, typename Write>
__device__ __forceinline__ void write_rounded(float (&sums)[OutMap::kValues],
                                              const float (&normaliser)[OutMap::kQueries], Write write) {
  const auto round_and_write = [&] {
    uint32_t pairs[OutMap::kValues / 2];
#pragma unroll
    for (int i = 0; i < OutMap::kValues; i += 2) {
      const float factor = normaliser[OutMap::query_slot(i)];
      pairs[i / 2] = arch::pack<Element>(sums[i] * factor, sums[i + 1] * factor);
    }
    const bool is_finite = arch::are_finite<Element>(pairs);
    write(pairs);
    return is_finite;
  };
#pragma unroll 1
  for (bool is_mended = false; arch::any_lane(!round_and_write()) && !is_mended; is_mended = true)
    remove_overshoot<Element, OutMap>(sums, normaliser);
}

// The same a part at a time, where no registers are left for all of O's pairs. `write` is also given a part's column.
template <typename Element, typename Tiles, int kValues, typename Write>
__device__ __forceinline__ void write_rounded_parts(float (&sums)[kValues], const float (&normaliser)[2], Write write) {
  using PartMap = arch::QueriesAsRows<Tiles::kSplitsColumns ? 64 : 2 * kValues, arch::kWarpgroupWarps>;
#pragma unroll
  for (int first = 0; first < kValues; first += PartMap::kValues) {
    auto& part = reinterpret_cast<float (&)[PartMap::kValues]>(sums[first]);
    write_rounded<Element, PartMap>(part, normaliser, [&](const auto& pairs) { write(pairs, 2 * first); });
  }
}

// One consumer warpgroup. Its members all live in registers.
template <typename Element, typename Tiles, typename Rows>
class ForwardConsumer {
  using Fragments = ForwardFragments<Element, Tiles>;
  using Weights = typename Fragments::Weights;
  using Storage = typename Rows::Storage;
  using Work = typename Storage::Work;
  static constexpr int kLongestSumBlocks = Fragments::kLongestSumBlocks;

 public:
  __device__ __forceinline__ ForwardConsumer(const typename Rows::Arguments& args, Storage& shared, int warp)
      : long_sums_(args.long_sums),
        shared_(shared),
        warp_(warp),
        index_(warp / arch::kWarpgroupWarps),
        turn_(index_),
        rows_(args, shared, warp) {}

  __device__ __forceinline__ void run() {
    if (!Tiles::kSplitsColumns && index_ == Tiles::kWarpgroups - 1) turn_.pass();
    Work work = shared_.work.take_as_warp(work_at_);
    open_tile(work);
    while (true) {
      // P = exp(S - row_max) for the first block, which has no O to rescale
      const int top = rows_.top_block(work);
      rows_.enter(work);
      accept_scores(work, top);
      softmax_.start(scores_, rows_.scale(work), Tiles::kValueDim <= 128);  // wider heads lack the register
      round_weights(work, weights_);
      rows_.release_output();

#pragma unroll 1
      for (int summed = 1; summed <= top - work.key_blocks.begin; ++summed) {
        // S = Q K^T for this block, and O += P V for the one before
        hand_over();
        shared_.key_pipe.wait_until_full(key_at_);
        rows_.meet_keys(work, key_at_.stage(), false);
        start_scores();
        start_output(summed > 1);
        turn_.pass();

        // P = exp(S - row_max), at first on the bet that row_max holds
        arch::wait_for_mmas<1>(scores_);
        accept_scores(work, top - summed);
        exponentiate_and_finish_output(work);
        flush_if_long(work, top, summed);
      }

      // The last O += P V, if possible with the next tile's first S = Q K^T behind it, and O /= row_sum
      const bool has_output = top > work.key_blocks.begin;
      hand_over();
      if constexpr (Tiles::kSplitsColumns) turn_.pass();
      const Work next = shared_.work.take_as_warp(work_at_);
      const bool has_next = next.key_blocks.size() > 0;
      if (kHasSpareQuery<Tiles> && has_next && rows_.top_block(next) == next.key_blocks.end - 1) {
        start_output(has_output);
        start_first_scores(next);
        arch::wait_for_mmas<1>(out_);
        close_tile(work);
        arch::wait_for_mmas<0>(scores_);
      } else {
        start_output(has_output);
        arch::wait_for_mmas<0>(out_);
        close_tile(work);
        if (!has_next) break;
        open_tile(next);
      }
      work = next;
    }
    rows_.release_output();
  }

  __device__ __forceinline__ void follow() {
    turn_.pass();
    softmax_.reset();
    for (Work work; (work = shared_.work.take_as_warp(work_at_)).key_blocks.size() > 0;) {
      const int top = rows_.top_block(work);
#pragma unroll 1
      for (int summed = 0;; ++summed) {
        // O += P V
        turn_.wait();
        shared_.handover.take(weights_, softmax_, rows_.scale(work));
        if (summed > 0) {
          softmax_.template rescale<typename Fragments::OutMap>(out_);
          flush_if_long(work, top, summed);
        }
        start_output(summed > 0);
        turn_.pass();
        arch::wait_for_mmas<0>(out_);
        if (summed == top - work.key_blocks.begin) break;
        shared_.value_pipe.release(value_at_);
      }
      close_tile(work);
    }
  }

 private:
  __device__ __forceinline__ typename Fragments::Flushed flushed_output() const {
    return {long_sums_, int(blockIdx.x * Storage::kConsumerWarps + warp_)};
  }

  // O goes to memory before its sum grows too long.
  __device__ __forceinline__ void flush_if_long(const Work& work, int top, int summed) {
    if (const int count = summed + Rows::blocks_before(top, kLongestSumBlocks); count % kLongestSumBlocks == 0) {
      if (count > kLongestSumBlocks) flushed_output().add_to(out_, softmax_, rows_.scale(work));
      flushed_output().flush(out_, softmax_);
      arch::pin(out_);
    }
  }

  __device__ __forceinline__ void hand_over() {
    if constexpr (Tiles::kSplitsColumns) {
      turn_.wait();
      shared_.handover.put(weights_, softmax_);
    }
  }

  __device__ __forceinline__ void start_scores() {
    constexpr int kHeld = Tiles::kHeldColumns, kPanel = kHeld / kPanelColumns;
    const auto keys_from = [&](int panel) {
      return shared_.key[key_at_.stage()].template operand<SumOver::Columns>(0, panel);
    };
    if constexpr (!Tiles::kSplitsColumns) turn_.wait();
    if constexpr (kHeld > 0) arch::start_mma<Element, kHeld>(scores_, held_query_, keys_from(0), false);
    arch::start_mma<Element, Tiles::kHeadDim - kHeld>(
        scores_, shared_.query[query_at_.stage()].template operand<SumOver::Columns>(index_ * 64, kPanel),
        keys_from(kPanel), kHeld > 0);
  }

  __device__ __forceinline__ void start_first_scores(const Work& work) {
    wait_until_both_full(shared_.query_pipe, query_at_, shared_.key_pipe, key_at_);
    rows_.meet_keys(work, key_at_.stage(), true);
    if constexpr (Tiles::kHeldColumns > 0) shared_.query[query_at_.stage()].read_rows(warp_ * 16, held_query_);
    start_scores();
    if constexpr (!Tiles::kSplitsColumns) turn_.pass();
  }

  __device__ __forceinline__ void start_output(bool accumulate) {
    if constexpr (!Tiles::kValueIsKey) shared_.value_pipe.wait_until_full(value_at_);
    const int panel = Tiles::kSplitsColumns ? index_ * Fragments::kColumns / kPanelColumns : 0;
    arch::start_mma<Element, Tiles::kKeys>(
        out_, weights_, shared_.values_at(value_at_.stage()).template operand<SumOver::Rows>(0, panel), accumulate);
  }

  // With no branch between them, dropout's integer work runs under the exponentials.
  __device__ __forceinline__ bool try_exponentiate(const Work& work, Weights& weights) {
    if (!rows_.has_dropout()) return softmax_.try_exponentiate(scores_, weights, rows_.scale(work), [] {});
    return softmax_.try_exponentiate(scores_, weights, rows_.scale(work), [&] { rows_.drop_weights(work, weights); });
  }

  __device__ __forceinline__ void round_weights(const Work& work, Weights& weights) {
    arch::to_operand<Element>(scores_, weights);
    rows_.drop_weights(work, weights);
  }

  __device__ __forceinline__ void finish_output() {
    arch::wait_for_mmas<0>(out_);
    shared_.value_pipe.release(value_at_);
  }

  // The running MMA reads the weights, so new ones can be rounded under it only into registers of their own. ptxas
  // moves a wait to the top of its basic block, so the branches must meet between it and the work that it follows.
  __device__ __forceinline__ void exponentiate_and_finish_output(const Work& work) {
    if constexpr (Tiles::kExponentiatesEarly) {
      Weights next;
      if (!try_exponentiate(work, next)) {
        softmax_.exponentiate(scores_, rows_.scale(work));
        round_weights(work, next);
      }
      finish_output();
      arch::replace_operand(weights_, next);
      softmax_.template rescale<typename Fragments::OutMap>(out_);
    } else {
      finish_output();
      if (try_exponentiate(work, weights_)) return;
      softmax_.exponentiate(scores_, rows_.scale(work));
      softmax_.template rescale<typename Fragments::OutMap>(out_);
      round_weights(work, weights_);
    }
  }

  __device__ __forceinline__ void accept_scores(const Work& work, int block) {
    shared_.key_pipe.release(key_at_);
    if (block == work.key_blocks.begin) {
      if constexpr (!Rows::kWritesThroughQuery) shared_.query_pipe.empty(query_at_).arrive_as_warp();
      query_at_.advance();
    }
    rows_.change_scores(scores_, work, block);
  }

  // Lets the blocks above this warpgroup's diagonal go by, then computes the first scores.
  __device__ __forceinline__ void open_tile(const Work& work) {
#pragma unroll 1
    for (int block = work.key_blocks.end - 1; block > rows_.top_block(work); --block) {
      turn_.wait();
      turn_.pass();
      rows_.release_output();
      shared_.key_pipe.wait_until_full(key_at_);
      shared_.key_pipe.release(key_at_);
      if constexpr (!Tiles::kValueIsKey) shared_.value_pipe.wait_until_full(value_at_);
      shared_.value_pipe.release(value_at_);
    }
    start_first_scores(work);
    arch::wait_for_mmas<0>(scores_);
  }

  __device__ __forceinline__ void close_tile(const Work& work) {
    shared_.value_pipe.release(value_at_);
    const int top = rows_.top_block(work);
    if (Rows::blocks_before(top, kLongestSumBlocks) + top - work.key_blocks.begin >= kLongestSumBlocks)
      flushed_output().add_to(out_, softmax_, rows_.scale(work));
    rows_.write(work, out_, softmax_);
  }

  float* const& long_sums_;
  Storage& shared_;
  const int warp_, index_;  // among the consumer warps, and the consumer warpgroups
  const PingPong<Tiles::kWarpgroups> turn_;
  Rows rows_;
  typename Storage::WorkAt work_at_;
  Cursor<Tiles::kQueryStages> query_at_;
  Cursor<Tiles::kKeyStages> key_at_;
  Cursor<Tiles::kKeyStages> value_at_;
  typename Fragments::Softmax softmax_;
  typename Fragments::Scores scores_;
  Weights weights_;
  uint32_t held_query_[larger(Tiles::kHeldColumns / 4, 1)];
  typename Fragments::Output out_;
};

template <typename Tiles>
constexpr int kForwardThreads = (Tiles::kWarpgroups + 1) * arch::kWarpgroupSize;

template <typename Element, typename Tiles, template <typename, typename> class Loader,
          template <typename, typename> class Rows>
__global__ void __launch_bounds__(kForwardThreads<Tiles>, Tiles::kBlocks)
    forward_kernel(const __grid_constant__ typename Rows<Element, Tiles>::Arguments args) {
  auto& shared = shared_storage<typename Rows<Element, Tiles>::Storage>();
  Loader<Element, Tiles>::set_up(args, shared);
  const int warp = arch::warp_index();
  if (warp < arch::kWarpgroupWarps) {
    if (!Loader<Element, Tiles>::template has_first_tile<true>(args, shared)) return;
    arch::shrink_registers<Tiles::kLoaderRegisters>();
    Loader<Element, Tiles>::run(args, shared, warp);
  } else {
    if (!Loader<Element, Tiles>::template has_first_tile<false>(args, shared)) return;
    using Consumer = ForwardConsumer<Element, Tiles, Rows<Element, Tiles>>;
    if constexpr (Tiles::kSplitsColumns) {
      if (warp >= 2 * arch::kWarpgroupWarps) {
        arch::grow_registers<Tiles::kFollowerRegisters>();
        return Consumer(args, shared, arch::kWarpgroupWarps + unsigned(warp) % arch::kWarpgroupWarps).follow();
      }
    }
    arch::grow_registers<Tiles::kConsumerRegisters>();
    Consumer(args, shared,
             Tiles::kSplitsColumns ? unsigned(warp) % arch::kWarpgroupWarps : warp - arch::kWarpgroupWarps)
        .run();
  }
}

}  // namespace attnmux::hopper
