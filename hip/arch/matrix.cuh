// AMD's matrix units, as cuda/portable sees them. cuda/arch/matrix.cuh explains each name.
#pragma once

#if defined(__gfx950__)
#include "arch/transposing_reads.cuh"
#else
#include "arch/plain_reads.cuh"
#endif

namespace attnmux::arch {

template <int kPitch>
__device__ __forceinline__ Operand load_left(const uint16_t* corner) {
  return load_row(corner + TileLayout::lane_own() * kPitch);
}

template <int kPitch>
__device__ __forceinline__ Operand load_right(const uint16_t* corner) {
  return load_row(corner + lane_right_row() * kPitch);
}

__device__ __forceinline__ Operand load_left_global(const uint16_t* corner, int64_t row_stride, int rows, int columns) {
  const int row = TileLayout::lane_own();
  return gather_fours([&](int i) {
    const int depth = depth_in_row(i);
    return row < rows && depth < columns ? four_at(corner + row * row_stride + depth) : Vector<uint32_t, 2>{};
  });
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

template <int kPitch>
__device__ __forceinline__ void store_left_transposed(uint16_t* corner, const Operand& left) {
  const auto own = to_sums(left);
  uint16_t* column = corner + TileLayout::lane_inner() * kPitch + TileLayout::lane_own();
#pragma unroll
  for (int i = 0; i < 2 * kSumPairs; ++i) column[depth_offset(i) * kPitch] = own[i / 2] >> i % 2 * 16;
}

template <int kPitch>
__device__ __forceinline__ Operand load_stored_left(const uint16_t* corner) {
  return load_row_as_sums(corner + TileLayout::lane_own() * kPitch);
}

// Only CDNA4 has an instruction that rounds to bf16, and ties to even take 5.5 others a value. This takes 2.5: it adds
// half of the last place, so ties go away from zero. The addition is in floating point, which keeps any NaN a NaN.
template <typename Element>
__device__ __forceinline__ uint32_t pack_operand(float low, float high) {
  if constexpr (kFamily == Family::Cdna4 || !std::is_same_v<Element, BFloat16>) return pack<Element>(low, high);
  const auto nudged = [](float value) {
    const float power = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, value) & 0xff800000);
    return __builtin_bit_cast(uint32_t, fmaf(power, 0x1p-8f, value));
  };
  return high_halves(nudged(low), nudged(high));
}

template <typename Element>
__device__ __forceinline__ Operand round_to_left(const float* values) {
  Vector<uint32_t, kSumPairs> rounded;
#pragma unroll
  for (int i = 0; i < kSumPairs; ++i) rounded[i] = pack_operand<Element>(values[2 * i], values[2 * i + 1]);
  return from_sums(rounded);
}

template <typename Element>
__device__ __forceinline__ void multiply_tile(float* sums, const Operand& left, const Operand& right) {
  Vector<float, TileLayout::kValues> tile;
  __builtin_memcpy(&tile, sums, sizeof(tile));
  tile = multiply<Element>(left, right, tile);
  __builtin_memcpy(sums, &tile, sizeof(tile));
}

// If sums start as constants, ROCm's LLVMs carry them round a loop in vector registers, and copy them at every turn.
template <int kValues>
__device__ __forceinline__ void start_as_accumulators(float (&sums)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; i += TileLayout::kValues) multiply_tile<BFloat16>(sums + i, {}, {});
}

__device__ __forceinline__ void keep_reads_ahead() {
  constexpr int kVector = 0x2, kScalar = 0x4, kTranscendental = 0x400;  // the instructions that may still pass
  __builtin_amdgcn_sched_barrier(kVector | kScalar | kTranscendental);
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
    const Run run = round_run<Element>(values, first);
    if (row < rows && run.column < columns) {
      *reinterpret_cast<Vector<uint32_t, 4>*>(corner + row * row_stride + run.column) = run.pairs;
    }
  }
}

}  // namespace attnmux::arch
