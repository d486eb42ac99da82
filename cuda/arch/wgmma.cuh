// Asynchronous warpgroup MMAs over 128-byte-swizzled shared memory (see hopper/shared_tile.cuh).
#pragma once

#include "arch/intrinsics.cuh"
#include "arch/wgmma_shapes.cuh"

namespace attnmux::arch {

constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;

enum class SumOver { Columns, Rows };

// An MMA's operand in a tile of kTileRows rows, and the tile axis that the MMA sums over.
template <int kTileRows, SumOver kAxis>
class SharedOperand {
  static constexpr uint32_t kPanelBytes = kTileRows * kPanelRowBytes;

 public:
  static constexpr int kTransposed = kAxis == SumOver::Rows;

  explicit __device__ __forceinline__ SharedOperand(uint32_t address)
      : low_word_(not_hoisted((address >> 4) + ((kTransposed ? kPanelBytes >> 4 : 1) << 16))) {}

  // The descriptor of the step'th slice of 16 along the summed axis.
  __device__ __forceinline__ uint64_t descriptor(int step) const {
    constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRowStride = uint64_t(8 * kPanelRowBytes >> 4) << 32;
    const uint32_t offset = kTransposed ? step * 16 * kPanelRowBytes : step / 4 * kPanelBytes + step % 4 * 32;
    return kSwizzle128 | kEightRowStride | (low_word_ + (offset >> 4));
  }

 private:
  uint32_t low_word_;  // the start address, and the distance between panels
};

// Starts sum (+)= a * b, kDepth deep, as one group. `a` is a SharedOperand or an array from `to_operand`.
template <typename Element, int kDepth, int kValues, typename A, typename B>
__device__ __forceinline__ void start_mma(float (&sum)[kValues], A&& a, const B& b, bool accumulate) {
  using Left = std::remove_reference_t<A>;
  using Instruction = Wgmma<2 * kValues>;
  if constexpr (std::is_array_v<Left>) pin(a);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    if constexpr (std::is_array_v<Left>) {
      Instruction::template issue<Element, B::kTransposed>(sum, &a[4 * step], b.descriptor(step),
                                                           accumulate || step > 0);
    } else {
      Instruction::template issue<Element, Left::kTransposed, B::kTransposed>(
          sum, a.descriptor(step), b.descriptor(step), accumulate || step > 0);
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Once an MMA has ended, replaces its register operand with one that was made while it ran. ptxas 13 folds a plain
// copy away, and then overwrites the running MMA's registers. So this reads the old value too, times a zero that
// the compiler cannot see. The two forms go to different units, which halves their time.
template <int kPairs>
__device__ __forceinline__ void replace_operand(uint32_t (&operand)[kPairs], const uint32_t (&next)[kPairs]) {
  const uint32_t zero = blockIdx.y;  // a LaunchShape has one dimension
#pragma unroll
  for (int i = 0; i < kPairs; i += 2) {
    asm volatile("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(operand[i]) : "r"(zero), "r"(next[i]));
    asm volatile("mad.lo.u32 %0, %0, %1, %2;" : "+r"(operand[i + 1]) : "r"(zero), "r"(next[i + 1]));
  }
}

// Waits until at most the kStillRunning latest MMAs are unfinished. Name the sums that this makes readable.
template <int kStillRunning, typename... Sums>
__device__ __forceinline__ void wait_for_mmas(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
  (pin(sums), ...);
}

}  // namespace attnmux::arch
