// Forward's main loop, for warpgroups that have rows of their own. roles.cuh has the whole picture.
#pragma once

#include "hopper/forward/fragments.cuh"
#include "hopper/forward/rings.cuh"

namespace attnmux::hopper {

// One consumer warpgroup. Its members all live in registers.
template <typename Element, typename Tiles, typename Rows>
class ForwardConsumer {
 protected:
  using Fragments = ForwardFragments<Element, Tiles>;
  using Weights = typename Fragments::Weights;
  using Storage = typename Rows::Storage;
  using Work = typename Storage::Work;
  static constexpr int kLongestSumBlocks = Fragments::kLongestSumBlocks;
  static constexpr bool kRemembers =
      Tiles::kValueDim <= 128;  // see OnlineSoftmax::start; wider heads lack the register

 public:
  __device__ __forceinline__ ForwardConsumer(const typename Rows::Arguments& args, Storage& shared, int warp)
      : long_sums_(args.long_sums),
        shared_(shared),
        warp_(warp),
        index_(warp / arch::kWarpgroupWarps),
        turn_(index_),
        rows_(args, shared, warp) {}

  __device__ __forceinline__ void run() {
    if (index_ == Tiles::kWarpgroups - 1) turn_.pass();
    Work work = shared_.work.take_as_warp(work_at_);
    open_tile(work);
    while (true) {
      // P = exp(S - row_max) for the first block, which has no O to rescale
      const int top = rows_.top_block(work);
      rows_.enter(work);
      accept_scores(work, top);
      rows_.meet_scores(scores_);
      softmax_.start(scores_, rows_.scale(work), kRemembers);
      round_weights(work, weights_);
      rows_.release_output();

#pragma unroll 1
      for (int summed = 1; summed <= top - work.key_blocks.begin; ++summed) {
        if (!try_straight_run(work, top, summed)) run_step<Step::Any>(work, top, summed);
        flush_if_long(work, top, summed);
      }

      // The last O += P V, if possible with the next tile's first S = Q K^T behind it, and O /= row_sum
      const bool has_output = top > work.key_blocks.begin;
      const Work next = shared_.work.take_as_warp(work_at_);
      if (follows_at_once(next)) {
        start_output(has_output);
        start_first_scores(next);
        arch::wait_for_mmas<1>(out_);
        close_tile(work);
        arch::wait_for_mmas<0>(scores_);
      } else {
        start_output(has_output);
        arch::wait_for_mmas<0>(out_);
        close_tile(work);
        if (next.key_blocks.size() <= 0) break;
        open_tile(next);
      }
      work = next;
    }
    rows_.release_output();
  }

 protected:
  enum class Step { Any, Betting, Tracking };  // the last two need no mask

  // S = Q K^T for a block, and O += P V for the one before. Returns once S has landed.
  template <bool kMayChange>
  __device__ __forceinline__ void start_step(const Work& work, bool has_output) {
    shared_.key_pipe.wait_until_full(key_at_);
    if constexpr (kMayChange) rows_.meet_keys(work, key_at_.stage(), false);
    turn_.wait();
    start_scores();
    start_output(has_output);
    turn_.pass();
    if constexpr (kMayChange) rows_.await_scores(work, false);
    arch::wait_for_mmas<1>(scores_);
  }

  template <Step kStep>
  __device__ __forceinline__ void run_step(const Work& work, int top, int summed) {
    start_step<kStep == Step::Any>(work, summed > 1);

    // P = exp(S - row_max), at first on the bet that row_max holds, unless it is tracked
    release_operands(work, top - summed);
    if constexpr (kStep == Step::Any) rows_.change_scores(scores_, work, top - summed);
    if constexpr (kStep == Step::Tracking) {
      constexpr bool kWaitsFirst = Tiles::kWarpgroups == 3;  // their short P V is over anyway
      if constexpr (kWaitsFirst) finish_output();
      rows_.meet_scores(scores_);
      softmax_.track(scores_, rows_.scale(work));
      if constexpr (!kWaitsFirst) finish_output();
      softmax_.template always_rescale<typename Fragments::OutMap>(out_);
      round_weights(work, weights_);
    } else {
      exponentiate_and_finish_output(work);
    }
  }

  // Takes some of the next steps if they need no mask, and leaves `summed` at the last. An MMA needs all four warps in
  // the same loop, so they vote on whether to track row_max.
  __device__ __forceinline__ bool try_straight_run(const Work& work, int top, int& summed) {
    if constexpr (Tiles::kRunsStraight) {
      constexpr int kMostSteps = 32, kVoteBarrier = 1 + Tiles::kWarpgroups;  // after the ping-pong's
      static_assert(kLongestSumBlocks % kMostSteps == 0);                    // so no run passes a flush
      const int steps = smaller(rows_.unmasked_blocks(work, top - summed), (-summed & (kMostSteps - 1)) + 1);
      if (steps < 1) return false;
      const auto run = [&, last = summed + steps - 1]<Step kStep> {
#pragma unroll 1
        for (;; ++summed) {
          run_step<kStep>(work, top, summed);
          if (summed == last) return;
        }
      };
      if (arch::named_barrier_any(kVoteBarrier + index_, arch::kWarpgroupSize, softmax_.is_unsettled())) {
        run.template operator()<Step::Tracking>();
      } else {
        run.template operator()<Step::Betting>();
      }
    }
    return Tiles::kRunsStraight;
  }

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

  __device__ __forceinline__ void meet_queries(const Work& work) {
    rows_.meet_queries(work);
    const int first_row = warp_ * 16 % Storage::kQueries;
    if constexpr (Tiles::kHeldColumns > 0) shared_.query[query_at_.stage()].read_rows(first_row, held_query_);
  }

  __device__ __forceinline__ void start_scores() {
    constexpr int kHeld = Tiles::kHeldColumns, kPanel = kHeld / kPanelColumns;
    const auto keys_from = [&](int panel) {
      return shared_.key[key_at_.stage()].template operand<SumOver::Columns>(0, panel);
    };
    const int first_row = Tiles::kSplitsColumns ? 0 : index_ * 64;
    if constexpr (kHeld > 0) arch::start_mma<Element, kHeld>(scores_, held_query_, keys_from(0), false);
    arch::start_mma<Element, Tiles::kHeadDim - kHeld>(
        scores_, shared_.query[query_at_.stage()].template operand<SumOver::Columns>(first_row, kPanel),
        keys_from(kPanel), kHeld > 0);
  }

  // Whether a tile's first S = Q K^T can start before the last tile is written.
  __device__ __forceinline__ bool follows_at_once(const Work& next) const {
    return kHasSpareQuery<Tiles> && next.key_blocks.size() > 0 && rows_.top_block(next) == next.key_blocks.end - 1;
  }

  // Unwanted, the MMA still runs, on whatever the stages hold. Under a condition, ptxas would serialise all MMAs.
  __device__ __forceinline__ void start_first_scores(const Work& work, bool is_wanted = true) {
    if (is_wanted) {
      wait_until_both_full(shared_.query_pipe, query_at_, shared_.key_pipe, key_at_);
      rows_.meet_keys(work, key_at_.stage(), true);
      meet_queries(work);
      turn_.wait();
    }
    start_scores();
    if (is_wanted) {
      turn_.pass();
      rows_.await_scores(work, true);
    }
  }

  __device__ __forceinline__ void start_output(bool accumulate) {
    if constexpr (!Tiles::kValueIsKey) shared_.value_pipe.wait_until_full(value_at_);
    const int panel = Tiles::kSplitsColumns ? index_ * Fragments::kColumns / kPanelColumns : 0;
    arch::start_mma<Element, Tiles::kKeys>(
        out_, weights_, shared_.values_at(value_at_.stage()).template operand<SumOver::Rows>(0, panel), accumulate);
  }

  // With no branch between them, dropout's integer work runs under the exponentials.
  __device__ __forceinline__ bool try_exponentiate(const Work& work, Weights& weights) {
    if (!rows_.has_dropout())
      return softmax_.try_exponentiate(scores_, weights, rows_.scale(work), [&] { rows_.meet_scores(scores_); });
    return softmax_.try_exponentiate(scores_, weights, rows_.scale(work), [&] {
      rows_.drop_weights(work, weights);
      rows_.meet_scores(scores_);
    });
  }

  __device__ __forceinline__ void exponentiate(const Work& work, bool is_first) {
    rows_.meet_scores(scores_);
    softmax_.exponentiate(scores_, rows_.scale(work), is_first, kRemembers);
  }

  __device__ __forceinline__ void round_weights(const Work& work, Weights& weights) {
    arch::to_operand<Element>(scores_, weights);
    rows_.drop_weights(work, weights);
  }

  __device__ __forceinline__ void finish_output(bool is_first = false) {
    arch::wait_for_mmas<0>(out_);
    if constexpr (Tiles::kIsCompact) arch::pin(weights_);  // see CompactConsumer::reset
    if (!is_first) shared_.value_pipe.release(value_at_);
  }

  // The running MMA reads the weights, so new ones can be rounded under it only into registers of their own. ptxas
  // moves a wait to the top of its basic block, so the branches must meet between it and the work that it follows.
  // Only the compact loop brings a tile's first block here, which has no MMA running.
  __device__ __forceinline__ void exponentiate_and_finish_output(const Work& work, bool is_first = false) {
    if constexpr (Tiles::kExponentiatesEarly) {
      Weights next;
      if (is_first || !try_exponentiate(work, next)) {
        exponentiate(work, is_first);
        round_weights(work, next);
        if (is_first) rows_.release_output();
      }
      finish_output(is_first);
      arch::replace_operand(weights_, next);
      softmax_.template rescale<typename Fragments::OutMap>(out_);
    } else {
      finish_output(is_first);
      if (!is_first && try_exponentiate(work, weights_)) return;
      exponentiate(work, is_first);
      softmax_.template rescale<typename Fragments::OutMap>(out_);
      round_weights(work, weights_);
      if (is_first) rows_.release_output();
    }
  }

  __device__ __forceinline__ void release_operands(const Work& work, int block) {
    shared_.key_pipe.release(key_at_);
    if (block == work.key_blocks.begin) {
      if constexpr (!Rows::kWritesThroughQuery) shared_.query_pipe.empty(query_at_).arrive_as_warp();
      query_at_.advance();
    }
  }

  __device__ __forceinline__ void accept_scores(const Work& work, int block) {
    release_operands(work, block);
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
      shared_.value_pipe.wait_until_full(value_at_);
      shared_.value_pipe.release(value_at_);
    }
    start_first_scores(work);
    arch::wait_for_mmas<0>(scores_);
  }

  __device__ __forceinline__ void close_tile(const Work& work) {
    shared_.value_pipe.release(value_at_);
    write_tile(work);
  }

  __device__ __forceinline__ void write_tile(const Work& work) {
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

}  // namespace attnmux::hopper
