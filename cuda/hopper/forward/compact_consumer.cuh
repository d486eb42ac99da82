// Forward's main loop with one copy of each stage, for kernels whose features take much code. A launch prefetches only
// the first 64 KB of a kernel, and on an H100 each further KB then takes half a microsecond to run for the first time.
// In exchange a tile takes about 0.4 microseconds longer.
#pragma once

#include "hopper/forward/consumer.cuh"

namespace attnmux::hopper {

template <typename Element, typename Tiles, typename Rows>
class CompactConsumer : ForwardConsumer<Element, Tiles, Rows> {
  using Base = ForwardConsumer<Element, Tiles, Rows>;
  using Base::accept_scores, Base::close_tile, Base::exponentiate_and_finish_output, Base::flush_if_long,
      Base::follows_at_once, Base::open_tile, Base::start_first_scores, Base::start_output;
  using Base::index_, Base::out_, Base::rows_, Base::scores_, Base::shared_, Base::softmax_, Base::turn_,
      Base::weights_, Base::work_at_;
  using typename Base::Fragments, typename Base::Work;
  static_assert(!Tiles::kRunsStraight);

 public:
  using Base::Base;

  __device__ __forceinline__ void run() {
    if (index_ == Tiles::kWarpgroups - 1) turn_.pass();
    Work work = shared_.work.take_as_warp(work_at_);
    for (bool is_open = false;;) {
      if (!is_open) open_tile(work);
      const int top = rows_.top_block(work);
      rows_.enter(work);
      reset();
#pragma unroll 1
      for (int summed = 0;;) {
        // P = exp(S - row_max)
        accept_scores(work, top - summed);
        exponentiate_and_finish_output(work, summed == 0);
        if (summed > 0) flush_if_long(work, top, summed);
        if (++summed > top - work.key_blocks.begin) break;

        // S = Q K^T for the next block, and O += P V for this one
        this->template start_step<true>(work, true);
      }

      // The last O += P V, if possible with the next tile's first S = Q K^T behind it, and O /= row_sum
      const Work next = shared_.work.take_as_warp(work_at_);
      is_open = follows_at_once(next);
      start_output(true);
      if constexpr (kHasSpareQuery<Tiles>) start_first_scores(next, is_open);
      arch::wait_for_mmas<kHasSpareQuery<Tiles>>(out_);
      close_tile(work);
      if constexpr (kHasSpareQuery<Tiles>) arch::wait_for_mmas<0>(scores_);
      if (next.key_blocks.size() <= 0) break;
      work = next;
    }
    rows_.release_output();
  }

 private:
  // To ptxas, a P V may be running where the loop begins. Given no new operands for it, it keeps the last tile's
  // weights in their registers, and serialises the MMAs.
  __device__ __forceinline__ void reset() {
    softmax_.reset();
#pragma unroll
    for (int i = 0; i < Fragments::OutMap::kValues; ++i) out_[i] = 0.f;
#pragma unroll
    for (int i = 0; i < Fragments::ScoreMap::kValues / 2; ++i) weights_[i] = 0;
  }
};

}  // namespace attnmux::hopper
