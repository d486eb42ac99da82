// AMD's matrix units, as cuda/portable sees them. cuda/arch/matrix.cuh explains each name.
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

constexpr int kRowPadding = 4;  // elements; 8-byte reads of 16 consecutive rows then cover 32 banks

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

// The depth of an operand's i-th element, counted from `lane_depth()`.
__device__ constexpr int depth_offset(int i) { return i / kRunLength * 16 + i % kRunLength; }

// Builds an operand from four consecutive depths at a time.
template <typename Read>
__device__ __forceinline__ Operand gather_fours(Read read) {
  Operand operand;
#pragma unroll
  for (int i = 0; i < kOperandPairs; i += 2) {
    const Vector<uint32_t, 2> four = read(lane_depth() + depth_offset(2 * i));
    operand[i] = four.x;
    operand[i + 1] = four.y;
  }
  return operand;
}

__device__ __forceinline__ Vector<uint32_t, 2> four_at(const uint16_t* first) {
  return *reinterpret_cast<const Vector<uint32_t, 2>*>(first);
}

template <int kPitch>
__device__ __forceinline__ Operand load_left(const uint16_t* corner) {
  return gather_fours([row = corner + TileLayout::lane_own() * kPitch](int depth) { return four_at(row + depth); });
}

template <int kPitch>
__device__ __forceinline__ Operand load_right(const uint16_t* corner) {
  return gather_fours([row = corner + lane_right_row() * kPitch](int depth) { return four_at(row + depth); });
}

__device__ __forceinline__ Operand load_left_global(const uint16_t* corner, int64_t row_stride, int rows, int columns) {
  const int row = TileLayout::lane_own();
  return gather_fours([&](int depth) {
    return row < rows && depth < columns ? four_at(corner + row * row_stride + depth) : Vector<uint32_t, 2>{};
  });
}

template <int kPitch>
__device__ __forceinline__ Operand load_left_transposed(const uint16_t* corner) {
  const uint16_t* column = corner + lane_depth() * kPitch + TileLayout::lane_own();
  Vector<uint16_t, 2 * kOperandPairs> elements;
#pragma unroll
  for (int i = 0; i < 2 * kOperandPairs; ++i) elements[i] = column[depth_offset(i) * kPitch];
  return __builtin_bit_cast(Operand, elements);
}

// The even columns go to one tile and the odd ones to the other, so a lane transposes whole words in its registers.
template <int kPitch>
__device__ __forceinline__ void load_right_span(const uint16_t* corner, Operand (&right)[2]) {
  constexpr uint32_t kLowHalves = 0x05040100, kHighHalves = 0x07060302;
  const uint16_t* columns = corner + lane_depth() * kPitch + 2 * lane_right_row();
#pragma unroll
  for (int i = 0; i < kOperandPairs; ++i) {
    const uint32_t upper = *reinterpret_cast<const uint32_t*>(columns + depth_offset(2 * i) * kPitch);
    const uint32_t lower = *reinterpret_cast<const uint32_t*>(columns + depth_offset(2 * i + 1) * kPitch);
    right[0][i] = __builtin_amdgcn_perm(lower, upper, kLowHalves);
    right[1][i] = __builtin_amdgcn_perm(lower, upper, kHighHalves);
  }
}

template <int kPitch>
__device__ __forceinline__ void store_left(uint16_t* corner, const Operand& left) {
  const auto own = to_sums(left);
  uint16_t* row = corner + TileLayout::lane_own() * kPitch + TileLayout::lane_inner();
#pragma unroll
  for (int i = 0; i < kSumPairs; i += 2) {
    *reinterpret_cast<Vector<uint32_t, 2>*>(row + depth_offset(2 * i)) = {own[i], own[i + 1]};
  }
}

template <typename Element>
__device__ __forceinline__ Operand round_to_left(const float* values) {
  Vector<uint32_t, kSumPairs> rounded;
#pragma unroll
  for (int i = 0; i < kSumPairs; ++i) rounded[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
  return from_sums(rounded);
}

template <typename Element>
__device__ __forceinline__ void multiply_tile(float* sums, const Operand& left, const Operand& right) {
  Vector<float, TileLayout::kValues> tile;
#pragma unroll
  for (int i = 0; i < TileLayout::kValues; ++i) tile[i] = sums[i];
  tile = multiply<Element>(left, right, tile);
#pragma unroll
  for (int i = 0; i < TileLayout::kValues; ++i) sums[i] = tile[i];
}

// Clang sinks an MMA below later branches but leaves its loads above them, which RDNA has too few registers for.
template <int kValues>
__device__ __forceinline__ void end_mma(float (&sums)[kValues]) {
  if constexpr (is_rdna(kFamily)) pin(sums);
}

template <typename Element>
__device__ __forceinline__ void store_span(const float* values, uint16_t* corner, int64_t row_stride, int rows,
                                           int columns) {
  const int row = TileLayout::lane_own();
#pragma unroll
  for (int first = 0; first < TileLayout::kValues; first += 4) {
    Vector<uint32_t, 4> eight;
#pragma unroll
    for (int i = 0; i < 4; ++i) eight[i] = pack<Element>(values[first + i], values[TileLayout::kValues + first + i]);
    const int column = 2 * (TileLayout::lane_inner() + first);
    if (row < rows && column < columns) {
      *reinterpret_cast<Vector<uint32_t, 4>*>(corner + row * row_stride + column) = eight;
    }
  }
}

}  // namespace attnmux::arch
