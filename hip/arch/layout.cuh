// Where a lane's sums and operands lie in a tile.
//
// A lane has one own index. Of every 16 depths it holds a run of kRunLength, from `lane_depth()` on, and in a right
// operand it stands for the inner index `lane_right_row()`. cdna.cuh and rdna.cuh define those, and the instruction.
#pragma once

#if defined(__GFX11__) || defined(__GFX12__)
#include "arch/rdna.cuh"
#else
#include "arch/cdna.cuh"
#endif

namespace attnmux::arch {

struct TileLayout {
  static constexpr int kValues = 16 * 16 / kWarpSize, kOwnSlots = 1, kInnerSlots = kValues;

  static __device__ __forceinline__ int lane_own() { return lane_index() % 16; }
  static __device__ __forceinline__ int lane_inner() { return inner_of_group(lane_index() / 16); }
  static __device__ constexpr int own_slot(int) { return 0; }
  static __device__ constexpr int inner_slot(int i) { return i; }
  static __device__ constexpr int own_offset(int) { return 0; }
  static __device__ constexpr int inner_offset(int slot) { return slot; }

  static constexpr int kFirstInnerBit = 16, kLastInnerBit = kWarpSize / 2;
};

constexpr int kOperandPairs = sizeof(Operand) / sizeof(uint32_t);
constexpr int kSumPairs = kDepth / 16 * TileLayout::kValues / 2;  // of the rounded sums that make one operand

// The depth of an operand's i-th element, counted from `lane_depth()`, if it is made of rounded sums.
__device__ constexpr int depth_offset(int i) { return i / kRunLength * 16 + i % kRunLength; }

// Builds an operand from four elements at a time. `read` is given the first one's number.
template <typename Read>
__device__ __forceinline__ Operand gather_fours(Read read) {
  Operand operand;
#pragma unroll
  for (int i = 0; i < kOperandPairs; i += 2) {
    const Vector<uint32_t, 2> four = read(2 * i);
    operand[i] = four.x;
    operand[i + 1] = four.y;
  }
  return operand;
}

__device__ __forceinline__ Vector<uint32_t, 2> four_at(const uint16_t* first) {
  return *reinterpret_cast<const Vector<uint32_t, 2>*>(first);
}

// Reads a row's depths in the order in which rounded sums have them.
__device__ __forceinline__ Operand load_row_as_sums(const uint16_t* row) {
  return gather_fours([row](int i) { return four_at(row + (lane_depth() + depth_offset(i))); });
}

// Eight 16-bit elements of a row.
struct Run {
  int column;
  Vector<uint32_t, 4> pairs;
};

}  // namespace attnmux::arch
