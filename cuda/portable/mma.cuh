// A warp's matrix multiply-accumulates (MMAs), built from the tiles of arch/matrix.cuh, which explains the own and
// inner axes.
#pragma once

#include "portable/shared_matrix.cuh"

namespace attnmux::portable {

using Tile = arch::TileLayout;
constexpr int kSpanColumns = 32;

// kOwn by kInner sums in a warp's registers, zero at first.
template <int kOwn, int kInner>
struct Sums {
  static constexpr int kOwnTiles = kOwn / 16, kInnerTiles = kInner / 16;
  static constexpr int kValues = kOwnTiles * kInnerTiles * Tile::kValues;

  float values[kValues] = {};

  __device__ __forceinline__ float* tile(int own, int inner) {
    return values + (own * kInnerTiles + inner) * Tile::kValues;
  }

  static __device__ constexpr int own_slot(int i) {
    return i / Tile::kValues / kInnerTiles * Tile::kOwnSlots + Tile::own_slot(i % Tile::kValues);
  }
  static __device__ constexpr int inner_slot(int i) {
    return i / Tile::kValues % kInnerTiles * Tile::kInnerSlots + Tile::inner_slot(i % Tile::kValues);
  }
  static __device__ constexpr int own_offset(int slot) {
    return slot / Tile::kOwnSlots * 16 + Tile::own_offset(slot % Tile::kOwnSlots);
  }
  static __device__ constexpr int inner_offset(int slot) {
    return slot / Tile::kInnerSlots * 16 + Tile::inner_offset(slot % Tile::kInnerSlots);
  }
};

// The fragment maps (see arch/fragment_map.cuh) of sums whose own axis is the queries, and the keys. What only masks
// and epilogues need is not hoisted.
template <typename Scores>
struct OwnQueries {
  static constexpr int kValues = Scores::kValues, kQueries = Scores::kOwnTiles * Tile::kOwnSlots;

  static __device__ __forceinline__ int lane_query() { return arch::not_hoisted(Tile::lane_own()); }
  static __device__ __forceinline__ int lane_key() { return arch::not_hoisted(Tile::lane_inner()); }
  static __device__ constexpr int query_slot(int i) { return Scores::own_slot(i); }
  static __device__ constexpr int query_offset(int slot) { return Scores::own_offset(slot); }
  static __device__ constexpr int key_offset(int i) { return Scores::inner_offset(Scores::inner_slot(i)); }

  static __device__ __forceinline__ float max_over_keys(float value) {
    return over_keys(value, [](float a, float b) { return fmaxf(a, b); });
  }
  static __device__ __forceinline__ float sum_over_keys(float value) {
    return over_keys(value, [](float a, float b) { return a + b; });
  }

 private:
  template <typename Combine>
  static __device__ __forceinline__ float over_keys(float value, Combine combine) {
#pragma unroll
    for (int bit = Tile::kFirstInnerBit; bit <= Tile::kLastInnerBit; bit *= 2) {
      value = combine(value, arch::shuffle_xor(value, bit));
    }
    return value;
  }
};

template <typename Scores>
struct OwnKeys {
  static constexpr int kValues = Scores::kValues, kQueries = Scores::kInnerTiles * Tile::kInnerSlots;

  static __device__ __forceinline__ int lane_query() { return Tile::lane_inner(); }
  static __device__ __forceinline__ int lane_key() { return arch::not_hoisted(Tile::lane_own()); }
  static __device__ constexpr int query_slot(int i) { return Scores::inner_slot(i); }
  static __device__ constexpr int query_offset(int slot) { return Scores::inner_offset(slot); }
  static __device__ constexpr int key_offset(int i) { return Scores::own_offset(Scores::own_slot(i)); }
};

// A left side gives the operand for an own tile and a step of the depth. It reads the rows of a shared matrix,
template <int kPitch>
__device__ __forceinline__ auto rows_of(Submatrix<kPitch> matrix) {
  return [=](int own, int step) { return arch::load_left<kPitch>(matrix.at(own * 16, step * arch::kDepth)); };
}

// or the rounded sums that were stored there,
template <int kPitch>
__device__ __forceinline__ auto stored_in(Submatrix<kPitch> matrix) {
  return [=](int own, int step) { return arch::load_stored_left<kPitch>(matrix.at(own * 16, step * arch::kDepth)); };
}

// or its columns,
template <int kPitch>
__device__ __forceinline__ auto columns_of(Submatrix<kPitch> matrix) {
  return
      [=](int own, int step) { return arch::load_left_transposed<kPitch>(matrix.at(step * arch::kDepth, own * 16)); };
}

// or the rows of a tensor,
__device__ __forceinline__ auto rows_of(const TensorView& tensor, int batch, int head, int first_row) {
  return [=, &tensor](int own, int step) {
    const int row = first_row + own * 16, column = step * arch::kDepth;
    return arch::load_left_global(tensor.row(batch, head, row) + column, tensor.row_stride, tensor.length - row,
                                  tensor.width - column);
  };
}

// or it is held in registers.
template <int kOwn, int kDepth>
class HeldLeft {
  static constexpr int kOwnTiles = kOwn / 16, kSteps = kDepth / arch::kDepth;
  static_assert(kDepth % arch::kDepth == 0);

 public:
  template <typename Left>
  __device__ __forceinline__ void take(const Left& left) {
#pragma unroll
    for (int i = 0; i < kOwnTiles * kSteps; ++i) operands_[i] = left(i / kSteps, i % kSteps);
  }

  __device__ __forceinline__ const arch::Operand& operator()(int own, int step) const {
    return operands_[own * kSteps + step];
  }

  template <int kPitch>
  __device__ __forceinline__ void store(Submatrix<kPitch> matrix) const {
#pragma unroll
    for (int i = 0; i < kOwnTiles * kSteps; ++i) {
      arch::store_left<kPitch>(matrix.at(i / kSteps * 16, i % kSteps * arch::kDepth), operands_[i]);
    }
  }

  template <int kPitch>
  __device__ __forceinline__ void store_transposed(Submatrix<kPitch> matrix) const {
#pragma unroll
    for (int i = 0; i < kOwnTiles * kSteps; ++i) {
      arch::store_left_transposed<kPitch>(matrix.at(i % kSteps * arch::kDepth, i / kSteps * 16), operands_[i]);
    }
  }

 private:
  arch::Operand operands_[kOwnTiles * kSteps];
};

struct Span {
  arch::Operand halves[2];
};

// A right side of `mma` is a shared matrix, or one span of it that is held in registers.
template <int kPitch>
__device__ __forceinline__ Span load_span(Submatrix<kPitch> matrix, int step, int span) {
  Span operands;
  arch::load_right_span<kPitch>(matrix.at(step * arch::kDepth, span * kSpanColumns), operands.halves);
  return operands;
}

template <int kDepth>
class HeldSpan {
 public:
  template <int kPitch>
  __device__ __forceinline__ void take(Submatrix<kPitch> matrix) {
#pragma unroll
    for (int step = 0; step < kDepth / arch::kDepth; ++step) {
      steps_[step] = load_span(matrix, step, 0);
      arch::sort_span(steps_[step].halves);
    }
  }

  friend __device__ __forceinline__ Span load_span(const HeldSpan& held, int step, int) { return held.steps_[step]; }

 private:
  Span steps_[kDepth / arch::kDepth];
};

template <typename Element, int kOwn, int kInner>
__device__ __forceinline__ HeldLeft<kOwn, kInner> rounded(Sums<kOwn, kInner>& sums) {
  HeldLeft<kOwn, kInner> left;
  left.take([&](int own, int step) { return arch::round_to_left<Element>(sums.tile(own, step * arch::kDepth / 16)); });
  return left;
}

// For a grid of operands that an MMA asks for step by step: each is read kAhead places before it is asked for.
template <int kSteps, int kInStep, int kAhead, typename Read, typename Operands>
class ReadAhead {
 public:
  explicit __device__ __forceinline__ ReadAhead(const Read& read) : read_(read) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) start(i);
  }

  __device__ __forceinline__ auto operator()(int index, int step) {
    start(step * kInStep + index + kAhead);
    return operands_[step * kInStep + index];
  }

 private:
  __device__ __forceinline__ void start(int i) {
    if (i < kSteps * kInStep) operands_[i] = read_(i % kInStep, i / kInStep);
  }

  const Read& read_;
  Operands operands_[kSteps * kInStep];
};

template <int kSteps, int kInStep, int kAhead, typename Read>
__device__ __forceinline__ decltype(auto) reading_ahead(const Read& read) {
  if constexpr (kAhead == 0) {
    return read;
  } else {
    return ReadAhead<kSteps, kInStep, kAhead, Read, std::remove_cvref_t<decltype(read(0, 0))>>(read);
  }
}

// sums += left * transpose(right). `left` is `rows_of` something. Each operand is read once, and serves a whole row or
// column of tiles. kAhead counts right operands.
template <typename Element, int kDepth, int kAhead = 0, int kOwn, int kInner, typename Left, int kPitch>
__device__ __forceinline__ void mma_transposed(Sums<kOwn, kInner>& sums, const Left& left, Submatrix<kPitch> right) {
  constexpr int kSteps = kDepth / arch::kDepth, kLeftsAhead = ceil_div(kAhead, kInner / 16) * kOwn / 16;
  const auto read = [right](int inner, int step) {
    return arch::load_right<kPitch>(right.at(inner * 16, step * arch::kDepth));
  };
  auto&& next_left = reading_ahead<kSteps, kOwn / 16, kLeftsAhead>(left);
  auto&& next_right = reading_ahead<kSteps, kInner / 16, kAhead>(read);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    HeldLeft<kOwn, arch::kDepth> lefts;
    lefts.take([&](int own, int) { return next_left(own, step); });
#pragma unroll
    for (int inner = 0; inner < kInner / 16; ++inner) {
      const arch::Operand operand = next_right(inner, step);
      if constexpr (kAhead > 0) arch::keep_reads_ahead();
#pragma unroll
      for (int own = 0; own < kOwn / 16; ++own) {
        arch::multiply_tile<Element>(sums.tile(own, inner), lefts(own, 0), operand);
      }
    }
  }
  arch::end_mma(sums.values);
}

// sums += left * right. `left` is any kind but `rows_of`. The order of the columns inside each span is the
// architecture's: see `store_sums`.
template <typename Element, int kDepth, int kAhead = 0, int kOwn, int kInner, typename Left, typename Right>
__device__ __forceinline__ void mma(Sums<kOwn, kInner>& sums, const Left& left, const Right& right) {
  static_assert(kInner % kSpanColumns == 0 && kDepth % arch::kDepth == 0);
  constexpr int kSteps = kDepth / arch::kDepth, kSpans = kInner / kSpanColumns;
  const auto read = [&](int span, int step) { return load_span(right, step, span); };
  auto&& next_left = reading_ahead<kSteps, kOwn / 16, kAhead / 2 / kSpans * kOwn / 16>(left);
  auto&& next_span = reading_ahead<kSteps, kSpans, kAhead / 2>(read);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    HeldLeft<kOwn, arch::kDepth> lefts;
    lefts.take([&](int own, int) { return next_left(own, step); });
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      Span operands = next_span(span, step);
      if constexpr (kAhead > 0) arch::keep_reads_ahead();
      if constexpr (!std::is_same_v<Right, HeldSpan<kDepth>>) arch::sort_span(operands.halves);
#pragma unroll
      for (int i = 0; i < 2 * kOwn / 16; ++i) {
        const int own = i % (kOwn / 16), half = i / (kOwn / 16);
        arch::multiply_tile<Element>(sums.tile(own, 2 * span + half), lefts(own, 0), operands.halves[half]);
      }
    }
  }
  arch::end_mma(sums.values);
}

// Rounds the result of `mma` and writes the part of it that lies inside the tensor.
template <typename Element, int kOwn, int kInner>
__device__ __forceinline__ void store_sums(Sums<kOwn, kInner>& sums, const TensorView& tensor, int batch, int head,
                                           int first_row, int first_column) {
#pragma unroll
  for (int own = 0; own < kOwn / 16; ++own) {
#pragma unroll
    for (int span = 0; span < kInner / kSpanColumns; ++span) {
      const int row = first_row + own * 16, column = first_column + span * kSpanColumns;
      arch::store_span<Element>(sums.tile(own, 2 * span), tensor.row(batch, head, row) + column, tensor.row_stride,
                                tensor.length - row, tensor.width - column);
    }
  }
}

}  // namespace attnmux::portable
