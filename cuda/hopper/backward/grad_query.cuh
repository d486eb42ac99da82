// How the key tiles that share a query block sum its dQ.
//
// Each tile that comes to the block claims a turn from its semaphore. The first stores its fp32 share. The others add
// theirs, in any order, once that store has landed. The last waits for all of them, adds its own in registers and
// writes the rounded dQ. So no pass has to clear or round the sums, which at 1k tokens would be a quarter of the time.
// In deterministic mode the turns go by key tile, and each waits for all before it, as in FlashAttention-3.
//
// A turn waits only for turns that were claimed earlier, by blocks that are running, so no wait is circular. The loader
// claims them, and a dQ writer thread for each consumer warpgroup acquires and releases the semaphore.
//
// Many turns are not worth their waits. Without a semaphore, the prepare pass clears the sums, every tile just adds,
// and a last pass rounds them.
#pragma once

#include "arch/fragment_store.cuh"
#include "hopper/backward/rings.cuh"

namespace attnmux::hopper {

// `place` is the key tile's among the block's `contributors`, in ascending order. `agree` gives a pair of blocks one
// place.
template <typename Tiles, typename Agree>
__device__ __forceinline__ DqTurn claim_turn(const BackwardArguments<Tiles>& args, int index, int batch, int head,
                                             int row, unsigned place, int contributors, Agree agree) {
  if (!Tiles::kAlwaysUsesSemaphore && !args.uses_semaphore) return {index, batch, head, row, TurnKind::Uncounted, 0};
  unsigned done = 0;
  if (!args.deterministic && contributors > 1) {
    const uint2 counts = agree([&] {
      uint2 old;
      asm volatile("{ .reg .b64 counts; atom.acquire.gpu.global.add.u64 counts, [%2], 1; mov.b64 {%0, %1}, counts; }"
                   : "=r"(old.x), "=r"(old.y)
                   : "l"(args.semaphores + index)
                   : "memory");
      return old;
    });
    place = counts.x, done = counts.y;
  }
  const bool is_last = place == contributors - 1;
  const unsigned awaited = kBackwardWarpgroups * (is_last || args.deterministic ? place : min(place, 1u));
  const TurnKind kind = place == 0 ? (is_last ? TurnKind::Only : TurnKind::First)
                        : is_last  ? TurnKind::Last
                                   : TurnKind::Middle;
  return {index, batch, head, row, kind, done >= awaited ? 0 : awaited};
}

__device__ __forceinline__ bool has_turn(const DqSemaphore* semaphores, const DqTurn& turn) {
  unsigned done;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(done) : "l"(&semaphores[turn.index].done) : "memory");
  return done >= turn.awaited;
}

__device__ __forceinline__ void await_turn(const DqSemaphore* semaphores, const DqTurn& turn) {
  if (turn.awaited > 0) arch::spin_until([&] { return has_turn(semaphores, turn); });
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// A turn that has been sent but not yet counted as done. Counting takes a trip to L2 and back, so a dQ writer first
// lets its warpgroup go on, unless that means waiting for a turn: the turn may hang on this count.
class PendingRelease {
 public:
  __device__ __forceinline__ void defer(const DqTurn& turn) {
    index_ = turn.kind == TurnKind::First || turn.kind == TurnKind::Middle ? turn.index : -1;
  }

  __device__ __forceinline__ void release(DqSemaphore* semaphores) {
    if (index_ < 0) return;
    arch::wait_for_stores();
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&semaphores[index_].done) : "memory");
    index_ = -1;
  }

 private:
  int index_ = -1;
};

constexpr int kShareSums = kShareQueries * kPanelColumns;

template <typename Tiles>
constexpr int kShares = Tiles::kQueries / kShareQueries * Tiles::kSumColumns / kPanelColumns;

// One share of a block's sums, in the register order of the warpgroup that makes it.
template <typename Tiles>
__device__ __forceinline__ float* sums_of(const BackwardArguments<Tiles>& args, const DqTurn& turn, int share) {
  return args.workspace.grad_query_sums + (int64_t(turn.index) * kShares<Tiles> + share) * kShareSums;
}

// Rounds the sums of a launch that had no semaphores: a thread block for each query block, and a warpgroup for each
// share.
template <typename Element, typename Tiles>
__global__ void __launch_bounds__(kShares<Tiles>* arch::kWarpgroupSize)
    backward_finish_kernel(const BackwardWorkspace<Tiles::kQueries, Tiles::kSumColumns> workspace,
                           const TensorView grad_query, const float scale) {
  constexpr int kVectors = kShareQueries / 8, kPanels = Tiles::kSumColumns / kPanelColumns;
  const auto place = workspace.place_of_thread_block(grad_query.heads);
  const int warp = arch::warp_index(), share = warp / arch::kWarpgroupWarps;
  const int row = place.first_query + share / kPanels * kShareQueries;
  const int column = share % kPanels * kPanelColumns + warp % arch::kWarpgroupWarps * 16;
  // The narrow loop sends a vector from every thread of a warp in turn, and the paired one from those of a warpgroup.
  constexpr unsigned kSenders = Tiles::kIsNarrow ? arch::kWarpSize : arch::kWarpgroupSize;
  const float4* sums =
      reinterpret_cast<const float4*>(workspace.grad_query_sums + int64_t(place.index) * workspace.kSumsPerBlock) +
      threadIdx.x / kSenders * kVectors * kSenders + threadIdx.x % kSenders;
  arch::wait_for_previous_kernel();
  if (column >= grad_query.width) return;
  uint32_t pairs[2 * kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const float4 sum = __ldcs(sums + i * kSenders);
    pairs[2 * i] = arch::pack<Element>(sum.x * scale, sum.y * scale);
    pairs[2 * i + 1] = arch::pack<Element>(sum.z * scale, sum.w * scale);
  }
  arch::store_rows_transposed(pairs, arch::Corner::of(grad_query, place.batch, place.head, row, column));
}

}  // namespace attnmux::hopper
