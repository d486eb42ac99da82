// Forward's main loop where O is too wide for one warpgroup. Two share a tile's 64 rows, and each sums half of O's
// columns. They score alternate blocks and hand each other P, as in FlashMLA, so that one's softmax runs under the
// other's MMAs. Whoever has the ping-pong's token owns the Handover.
//
// A step counts a tile's blocks in the order of their sum.
#pragma once

#include "hopper/forward/consumer.cuh"

namespace attnmux::hopper {

template <typename Element, typename Tiles, typename Rows>
class WideConsumer : ForwardConsumer<Element, Tiles, Rows> {
  using Base = ForwardConsumer<Element, Tiles, Rows>;
  using Base::finish_output, Base::flush_if_long, Base::meet_queries, Base::round_weights, Base::start_output,
      Base::start_scores, Base::write_tile;
  using Base::index_, Base::key_at_, Base::out_, Base::rows_, Base::scores_, Base::shared_, Base::softmax_, Base::turn_,
      Base::value_at_, Base::weights_, Base::work_at_;
  using typename Base::Fragments, typename Base::Work;
  static_assert(!kHasSpareQuery<Tiles> && Tiles::kKeyStages % 2 == 0);

 public:
  using Base::Base;

  __device__ __forceinline__ void run() {
    for (Work work; (work = shared_.work.take_as_warp(work_at_)).key_blocks.size() > 0;) {
      const int steps = work.key_blocks.size();
      int own = (value_at_.stage() ^ index_) % 2;              // the step of this warpgroup's latest scores
      shared_.query_pipe.full({}).wait(work_at_.stage() ^ 1);  // its one stage is filled once for each tile
      meet_queries(work);
      rows_.enter(work);
      if (own < steps) {
        start_own_scores(work, own == 1);
        accept_own_scores<0>(work, own);
        if (own == 0) {
          softmax_.start(scores_, rows_.scale(work), false);
        } else {
          add_other_block(work, 0);
          softmax_.exponentiate(scores_, rows_.scale(work));
        }
        hand_over(work);
#pragma unroll 1
        while (true) {
          // O += P V for its own block
          prepare_output(work, own);
          start_output(own > 0);
          finish_output();
          if (own + 2 >= steps) break;

          // S = Q K^T for its next, and O += P V for the other's in between
          start_own_scores(work, true);
          own += 2;
          // A ring of K alone has one slot for each warpgroup, which should not wait for the other's softmax.
          if constexpr (!Tiles::kValueIsKey) accept_own_scores<0>(work, own);
          take_over(work);
          prepare_output(work, own - 1);
          start_output(true);

          // P = exp(S - row_max)
          if constexpr (Tiles::kValueIsKey) accept_own_scores<1>(work, own);
          softmax_.exponentiate(scores_, rows_.scale(work));
          finish_output();
          hand_over(work);
        }
      } else {
        shared_.query_pipe.empty({}).arrive_as_warp();
      }
      if ((steps - own) % 2 == 0) add_other_block(work, steps - 1);
      write_tile(work);
      arch::wait_for_mmas<0>();  // none runs, but ptxas would take the whole loop for divergent
    }
  }

 private:
  __device__ __forceinline__ void start_own_scores(const Work& work, bool skips_block) {
    key_at_ = value_at_;
    if (skips_block) key_at_.advance();
    shared_.key_pipe.wait_until_full(key_at_);
    rows_.meet_keys(work, key_at_.stage(), false);
    start_scores();
  }

  template <int kStillRunning>
  __device__ __forceinline__ void accept_own_scores(const Work& work, int step) {
    arch::wait_for_mmas<kStillRunning>(scores_);
    shared_.key_pipe.release(key_at_);
    if (step + 2 >= work.key_blocks.size()) shared_.query_pipe.empty({}).arrive_as_warp();
    rows_.change_scores(scores_, work, work.key_blocks.end - 1 - step);
  }

  __device__ __forceinline__ void hand_over(const Work& work) {
    round_weights(work, weights_);
    shared_.handover.put(weights_, softmax_);
    turn_.pass();
  }

  __device__ __forceinline__ void take_over(const Work& work) {
    turn_.wait();
    shared_.handover.take(weights_, softmax_, rows_.scale(work));
  }

  __device__ __forceinline__ void prepare_output(const Work& work, int step) {
    if (step == 0) return;
    softmax_.template rescale<typename Fragments::OutMap>(out_);
    flush_if_long(work, work.key_blocks.end - 1, step);
  }

  __device__ __forceinline__ void add_other_block(const Work& work, int step) {
    take_over(work);
    prepare_output(work, step);
    start_output(step > 0);
    finish_output();
  }
};

}  // namespace attnmux::hopper
