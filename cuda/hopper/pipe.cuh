// Rings of shared-memory slots between a producer and its consumers.
#pragma once

#include <bit>

#include "arch/cluster.cuh"

namespace attnmux::hopper {

// Where one party stands in a ring. Each party keeps its own.
template <int kStages>
class Cursor {
  static constexpr uint32_t kLap = std::bit_ceil(unsigned(kStages));

 public:
  __device__ __forceinline__ uint32_t stage() const { return count_ % kLap; }
  __device__ __forceinline__ uint32_t parity() const { return count_ / kLap % 2; }
  __device__ __forceinline__ bool has_moved() const { return count_ != 0; }
  __device__ __forceinline__ void advance() { count_ += stage() + 1 == kStages ? kLap - kStages + 1 : 1; }

 private:
  uint32_t count_ = 0;  // skips the stages that do not exist, so that reading it takes no division
};

// The barriers of a ring: a slot is `full` once written, and `empty` once every consumer warp has released it.
template <int kStages>
class Pipe {
 public:
  using At = Cursor<kStages>;

  __device__ __forceinline__ void init(int producers, int consumer_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(producers);
      empty_[stage].init(consumer_warps);
    }
  }

  __device__ __forceinline__ arch::Barrier& full(const At& at) { return full_[at.stage()]; }
  __device__ __forceinline__ arch::Barrier& empty(const At& at) { return empty_[at.stage()]; }
  __device__ __forceinline__ void wait_until_full(const At& at) { full(at).wait(at.parity()); }
  __device__ __forceinline__ void wait_until_empty(const At& at) { empty(at).wait(at.parity() ^ 1); }

  __device__ __forceinline__ bool is_empty(const At& at) { return empty(at).has_ended(at.parity() ^ 1); }

  // For a loader: waits for the slot, and gives the barrier on which `bytes` must now land.
  __device__ __forceinline__ arch::Barrier& claim(const At& at, int bytes) {
    wait_until_empty(at);
    full(at).arrive_expecting(bytes);
    return full(at);
  }

  // For a whole consumer warp.
  __device__ __forceinline__ void release(At& at) {
    empty(at).arrive_as_warp();
    at.advance();
  }

  // The same for a slot that both blocks of a pair fill.
  __device__ __forceinline__ void release_in_pair(At& at) {
    arch::arrive_in_both_as_warp(empty(at));
    at.advance();
  }

  // A block must not end while its peer may still release a slot.
  __device__ __forceinline__ void wait_until_all_empty(At at) {
    for (int stage = 0; stage < kStages; ++stage, at.advance()) wait_until_empty(at);
  }

  // In a debug build a loader stays until all its slots are back. Named barriers cannot time out, but a warp stuck at
  // one still holds a slot, so this wait bounds them too.
  __device__ __forceinline__ void drain(const At& at) {
    if constexpr (arch::kBoundedWaits) wait_until_all_empty(at);
  }

 private:
  arch::Barrier full_[kStages], empty_[kStages];
};

// Asks both barriers at once, so that their round trips overlap.
template <int kFirstStages, int kSecondStages>
__device__ __forceinline__ void wait_until_both_full(Pipe<kFirstStages>& first, const Cursor<kFirstStages>& first_at,
                                                     Pipe<kSecondStages>& second,
                                                     const Cursor<kSecondStages>& second_at) {
  arch::spin_until([&] {
    return first.full(first_at).has_ended(first_at.parity()) & second.full(second_at).has_ended(second_at.parity());
  });
}

// Passes the tiles that one thread draws on to the block's other roles. `Item` is a struct of ints.
template <typename Item, int kStages = 2>
class WorkQueue {
 public:
  using Work = Item;
  using At = Cursor<kStages>;

  __device__ __forceinline__ void init(int readers) { pipe_.init(1, readers); }

  __device__ __forceinline__ void publish(At& at, const Work& work) {
    pipe_.wait_until_empty(at);
    slots_[at.stage()] = work;
    pipe_.full(at).arrive();
    at.advance();
  }

  __device__ __forceinline__ Work take_as_thread(At& at) {
    pipe_.wait_until_full(at);
    const Work work = slots_[at.stage()];
    pipe_.empty(at).arrive();
    at.advance();
    return work;
  }

  // Leaves the work in the queue, for a reader that has no registers to keep it in.
  __device__ __forceinline__ const Work& peek(const At& at) {
    pipe_.wait_until_full(at);
    return slots_[at.stage()];
  }

  __device__ __forceinline__ void drop_as_warp(At& at) { pipe_.release(at); }

  __device__ __forceinline__ Work take_as_warp(At& at) {
    pipe_.wait_until_full(at);
    Work work = slots_[at.stage()];
#pragma unroll
    for (int i = 0; i < sizeof(Work) / sizeof(int); ++i) {
      int& field = reinterpret_cast<int*>(&work)[i];
      field = arch::uniform(field);
    }
    pipe_.release(at);
    return work;
  }

 private:
  Work slots_[kStages];
  Pipe<kStages> pipe_;
};

// Keeps a thread in each block of a pair on the same course: the first block's asks, and both get the answer.
//
// An arrival in the peer does not wait for the loads before it. So a slot is given back only at the next question, by
// when its answer has been used.
class Relay {
 public:
  using At = Cursor<2>;

  __device__ __forceinline__ void init() { pipe_.init(1, 1); }

  template <int kBlocks, typename Ask>
  __device__ __forceinline__ uint2 agree(At& at, Ask ask) {
    if constexpr (kBlocks == 1) return ask();
    const At slot = at;
    at.advance();
    if (arch::rank_in_pair() == 0) {
      const uint2 answer = ask();
      pipe_.wait_until_empty(slot);
      arch::store_in_peer(answers_[slot.stage()], answer, pipe_.full(slot));
      return answer;
    }
    if (slot.has_moved()) arch::arrive_in_peer(pipe_.empty(at));
    pipe_.full(slot).arrive_expecting(sizeof(uint2));
    pipe_.wait_until_full(slot);
    return answers_[slot.stage()];
  }

  // After the last question: waits for the last slot that the peer will give back.
  __device__ __forceinline__ void close(const At& at) {
    if (arch::rank_in_pair() == 0) pipe_.wait_until_empty(at);
  }

 private:
  uint2 answers_[2];
  Pipe<2> pipe_;
};

}  // namespace attnmux::hopper
