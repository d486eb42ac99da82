// How the key tiles that share a query block sum its dQ.
//
// Each tile that comes to the block takes a place in line. The first stores its fp32 share. The others add theirs,
// in any order, once that store has landed. The last waits for all of them, adds its own in registers and writes the
// rounded dQ. So no pass has to clear or round the sums, which at 1k tokens would be a quarter of the time. In
// deterministic mode the line is in order of key tile, and each waits for all before it.
//
// A visit waits only for visits that took their places earlier, in blocks that are running, so no wait is circular.
// The loader takes the places, and one clerk thread for each maths warpgroup does the waiting and the signalling.
//
// A long line is not worth its waits. Without one, the prepare pass clears the sums, every tile just adds, and a last
// pass rounds them.
#pragma once

#include "arch/fragment_store.cuh"
#include "hopper/backward_rings.cuh"

namespace attnmux::hopper {

// `place` is the key tile's among the block's `visitors`, in ascending order. `agree` gives a pair of blocks one place.
template <typename Tiles, typename Agree>
__device__ __forceinline__ Visit join_line(const BackwardArguments<Tiles>& args, int index, int batch, int head,
                                           int row, unsigned place, int visitors, Agree agree) {
  if (!Tiles::kAlwaysHasLine && !args.has_line) return {index, batch, head, row, VisitKind::Uncounted, 0};
  unsigned done = 0;
  if (!args.deterministic && visitors > 1) {
    const uint2 counts = agree([&] {
      uint2 old;
      asm volatile("{ .reg .b64 counts; atom.acquire.gpu.global.add.u64 counts, [%2], 1; mov.b64 {%0, %1}, counts; }"
                   : "=r"(old.x), "=r"(old.y)
                   : "l"(args.visits + index)
                   : "memory");
      return old;
    });
    place = counts.x, done = counts.y;
  }
  const bool is_last = place == visitors - 1;
  const unsigned awaited = kBackwardWarpgroups * (is_last || args.deterministic ? place : min(place, 1u));
  const VisitKind kind = place == 0 ? (is_last ? VisitKind::Only : VisitKind::First)
                         : is_last  ? VisitKind::Last
                                    : VisitKind::Middle;
  return {index, batch, head, row, kind, done >= awaited ? 0 : awaited};
}

__device__ __forceinline__ bool has_turn(const VisitCounts* visits, const Visit& visit) {
  unsigned done;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(done) : "l"(&visits[visit.index].done) : "memory");
  return done >= visit.awaited;
}

__device__ __forceinline__ void await_turn(const VisitCounts* visits, const Visit& visit) {
  if (visit.awaited > 0) arch::spin_until([&] { return has_turn(visits, visit); });
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// A visit that has been sent but not yet counted as done. Counting takes a trip to L2 and back, so a clerk first lets
// its warpgroup go on, unless that means waiting for a turn: the turn may hang on this count.
class OwedReport {
 public:
  __device__ __forceinline__ void owe(const Visit& visit) {
    index_ = visit.kind == VisitKind::First || visit.kind == VisitKind::Middle ? visit.index : -1;
  }

  __device__ __forceinline__ void settle(VisitCounts* visits) {
    if (index_ < 0) return;
    arch::wait_for_stores();
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&visits[index_].done) : "memory");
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
__device__ __forceinline__ float* sums_of(const BackwardArguments<Tiles>& args, const Visit& visit, int share) {
  return args.workspace.grad_query_sums + (int64_t(visit.index) * kShares<Tiles> + share) * kShareSums;
}

// Rounds the sums of a launch that had no line: a thread block for each query block, and a warpgroup for each share.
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
