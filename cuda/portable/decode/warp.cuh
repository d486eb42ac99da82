// One warp's attention of 16 rows over the keys that the decode kernel deals to it.
//
// An fp8 cache is multiplied in fp16. Each 16-bit operand of its raw bytes gives two: one of the even columns and one
// of the odd ones. So Q has its even columns first, and the sums of values are put in order when they are written.
#pragma once

#include "common/scores/score_changes.cuh"
#include "portable/decode/loader.cuh"
#include "portable/decode/rows.cuh"
#include "portable/decode/tiles.h"
#include "portable/mma.cuh"

namespace attnmux::portable {

template <typename Tiles>
class WarpAttention {
  using Arguments = typename Tiles::Arguments;
  using Element = typename Tiles::Element;
  using Matrix = typename KeysAndValues<Tiles>::Matrix;
  using Scores = Sums<16, Tiles::kWarpKeys>;
  using Map = OwnQueries<Scores>;
  // A lane's slots past these hold rows that a call with few never has.
  static constexpr int kSlots =
      Tiles::kHasFewRows && Tile::own_offset(Tile::kOwnSlots - 1) >= kFewRows ? 1 : Tile::kOwnSlots;
  static constexpr int kParities = Tiles::kIsFp8 ? 2 : 1;
  static constexpr int kSpans = Matrix::kColumns / kSpanColumns, kSteps = Matrix::kColumns / arch::kDepth;
  static constexpr int kKeySteps = Tiles::kWarpKeys / arch::kDepth;

 public:
  // `row_scales` undo what was done to the warp's rows of Q.
  __device__ __forceinline__ WarpAttention(const Arguments& args, const Piece& piece, int kv_head, int first_row,
                                           const float* row_scales)
      : args_(args), piece_(piece), kv_head_(kv_head), first_row_(first_row) {
    const PagedParams& params = args.params;
    const float scale = params.scale * scale_of(params.cache.key, kv_head);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const RowOwner owner = owner_of(slot);
      rows_.diagonal[slot] = piece.first_diagonal + owner.query;
      scale_[slot] = Tiles::kIsFp8 ? scale * row_scales[row_of(slot)] : scale;
      rows_.slope[slot] =
          params.slopes.data == nullptr ? 0.f : float_at(params.slopes, piece.task.sequence, owner.head);
      softmax_[slot] = Partial().softmax;
      if constexpr (Tiles::kIsMasked) mask_.set_row(args.params, slot, piece.task.sequence, owner);
    }
  }

  // With a mask, names the first slot of the next `take`, as early as it is known.
  __device__ __forceinline__ void expect(int first_slot) {
    static_assert(Tiles::kBuffersAtOnce == 1);
    mask_.fetch(args_.params, first_slot);
  }

  // Neighbouring buffers that are taken at once share one rescaling of the sums.
  template <int kBuffers, typename Left>
  __device__ __forceinline__ void take(const Left& queries, KeysAndValues<Tiles>* buffers, int first_slot) {
    // S = Q K^T
    Scores scores[kBuffers];
    with_widening([&](auto widen) {
#pragma unroll
      for (int i = 0; i < kBuffers; ++i) multiply_keys(scores[i], queries, buffers[i].key, widen);
    });

    // P = exp(S - row_max)
#pragma unroll
    for (int i = 0; i < kBuffers; ++i) change(scores[i].values, first_slot + i * Tiles::kWarpKeys + Map::lane_key());
    float decay[kSlots];
    exponentiate(scores, decay);
    decltype(rounded<Element>(scores[0])) weights[kBuffers];
#pragma unroll
    for (int i = 0; i < kBuffers; ++i) weights[i] = rounded<Element>(scores[i]);

    // O = O * decay + P V
    if (KeysAndValues<Tiles>::kKeepsColumns && args_.value_layout == Layout::Columns) {
      const auto load = [&](int buffer, int key, int column, arch::Operand(&span)[2]) {
#pragma unroll
        for (int tile = 0; tile < 2; ++tile)
          span[tile] = buffers[buffer].value_columns.right_of_columns(column + tile * 16, key);
      };
      return add_values(weights, decay, load, Widening<Scalar::Float16>());
    }
    const auto load = [&](int buffer, int key, int column, arch::Operand(&span)[2]) {
      buffers[buffer].value.right_span(key, column, span);
    };
    with_widening([&](auto widen) { add_values(weights, decay, load, widen); });
  }

  // Leaves the rows that exist in shared memory.
  template <int kPitch>
  __device__ __forceinline__ void write(Softmax* softmax, float (*sums)[kPitch]) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float row_sum = Map::sum_over_keys(softmax_[slot].row_sum) * args_.unshift;
      const int row = row_of(slot), inner = Map::lane_key();
      if (first_row_ + row >= piece_.task.rows) continue;
      if (inner == 0) softmax[row] = {softmax_[slot].row_max, row_sum};
#pragma unroll
      for (int tile = 0; tile < kSpans * kParities * 2; ++tile) {
        const int span = tile / 2 / kParities, parity = tile / 2 % kParities;
#pragma unroll
        for (int i = 0; i < Tile::kValues; ++i) {
          const int column = arch::span_column(tile % 2, inner + Tile::inner_offset(Tile::inner_slot(i)));
          if (Tile::own_slot(i) == slot)
            sums[row][(span * kSpanColumns + column) * kParities + parity] = sums_[tile][i];
        }
      }
    }
  }

 private:
  static __device__ __forceinline__ int row_of(int slot) { return Map::lane_query() + Map::query_offset(slot); }

  // The rows that pad a tile repeat its last.
  __device__ __forceinline__ RowOwner owner_of(int slot) const {
    return RowOwner::of(args_, kv_head_,
                        piece_.task.first_row + smaller(first_row_ + row_of(slot), piece_.task.rows - 1));
  }

  template <Scalar kType>
  struct Widening {
    __device__ __forceinline__ arch::Operand operator()(const arch::Operand& raw, int parity) const {
      if constexpr (!is_fp8(kType)) {
        return raw;
      } else {
        return arch::map_pairs(raw, [parity](uint32_t four) { return widen_fp8<kType>(four, parity); });
      }
    }
  };

  template <Scalar kType, typename Product>
  static __device__ __forceinline__ void branch_for(Product product) {
    arch::mark_branch<int(kType)>();
    product(Widening<kType>());
    arch::mark_branch<int(kType)>();
  }

  template <typename Product>
  __device__ __forceinline__ void with_widening(Product product) const {
    if constexpr (Tiles::kIsFp8) {
      const Scalar type = args_.params.cache.key.entries.type;
      if (type == Scalar::E4M3) return branch_for<Scalar::E4M3>(product);
      if (type == Scalar::E5M2 || (Tiles::kIsPlain && !arch::kIsFnuzCommon)) return branch_for<Scalar::E5M2>(product);
      if (type == Scalar::E4M3Fnuz) return branch_for<Scalar::E4M3Fnuz>(product);
      branch_for<Scalar::E5M2Fnuz>(product);
    } else {
      product(Widening<Scalar::Float16>());
    }
  }

  template <typename Left, typename Widen>
  __device__ __forceinline__ void multiply_keys(Scores& scores, const Left& queries, Matrix& keys, Widen widen) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      arch::Operand lefts[kParities];
#pragma unroll
      for (int parity = 0; parity < kParities; ++parity) lefts[parity] = queries(0, parity * kSteps + step);
#pragma unroll
      for (int tile = 0; tile < Scores::kInnerTiles; ++tile) {
        const int row = tile * 16, column = step * arch::kDepth;
        const arch::Operand raw =
            args_.key_layout == Layout::Runs ? keys.right_of_runs(row, column) : keys.right(row, column);
#pragma unroll
        for (int parity = 0; parity < kParities; ++parity) {
          arch::multiply_tile<Element>(scores.tile(0, tile), lefts[parity], widen(raw, parity));
        }
      }
      arch::end_mma(scores.values);
    }
  }

  // `lane_slot` is that of the lane's first key.
  __device__ __forceinline__ void change(float (&scores)[Map::kValues], int lane_slot) const {
    const PagedParams& params = args_.params;
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i)
      scores[i] = Map::query_slot(i) < kSlots ? scores[i] * scale_[Map::query_slot(i)] : 0.f;
    rows_.cap_and_bias(scores, args_.softcap, !Tiles::kIsPlain && params.slopes.data != nullptr, lane_slot);
    if constexpr (Tiles::kIsMasked) mask_.apply(args_.params, scores);
    rows_.hide(scores, params.window, piece_.slots, lane_slot, [&](int slot, int key) {
      return params.sparse.block_size == 0 ? ~0u : kept_blocks(owner_of(slot).head, key);
    });
    arch::pin(scores);  // or a fused multiply-add would subtract the rounded maximum from an unrounded score
  }

  __device__ __forceinline__ uint32_t kept_blocks(int head, int lane_slot) const {
    const BlockSparse& sparse = args_.params.sparse;
    const unsigned size = sparse.block_size;
    const unsigned offset = sparse.first_offset + head * sparse.head_step + kv_head_ * sparse.kv_head_step;
    const int last_remote = int(unsigned(piece_.length - 1) / size) - sparse.local_blocks;
    uint32_t kept = 0;
#pragma unroll 1
    for (int block = lane_slot / size, begin; (begin = block * size - lane_slot) < Tiles::kWarpKeys; ++block) {
      if (block > last_remote || (block + offset) % sparse.stride == 0)
        kept |= bits_below(begin + size) & ~bits_below(begin);
    }
    return kept;
  }

  template <int kBuffers>
  __device__ __forceinline__ void exponentiate(Scores (&scores)[kBuffers], float (&decay)[kSlots]) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto for_each_score = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kBuffers * Map::kValues; ++i) {
          if (Map::query_slot(i % Map::kValues) == slot) visit(scores[i / Map::kValues].values[i % Map::kValues]);
        }
      };
      const float shift = kHeadroom<Element> > 0 ? -args_.headroom : 0.f;
      float row_max = softmax_[slot].row_max, row_sum = 0.f;
      for_each_score([&](float score) { row_max = fmaxf(row_max, score); });
      row_max = Map::max_over_keys(row_max);
      for_each_score([&](float& score) { row_sum += score = arch::exp2(fmaf(score - row_max, kLog2OfE, shift)); });
      decay[slot] = exp_of(softmax_[slot].row_max - row_max);
      softmax_[slot] = {row_max, softmax_[slot].row_sum * decay[slot] + row_sum};
    }
  }

  // Each MMA starts from zero and is added in fp32, so no length shows the matrix unit's rounding toward zero.
  template <int kBuffers, typename Left, typename Load, typename Widen>
  __device__ __forceinline__ void add_values(const Left (&weights)[kBuffers], const float (&decay)[kSlots],
                                             Load load_span, Widen widen) {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      float fresh[kParities * 2][Tile::kValues] = {};
#pragma unroll
      for (int i = 0; i < kBuffers * kKeySteps; ++i) {
        const int buffer = i / kKeySteps, step = i % kKeySteps;
        arch::Operand raw[2];
        load_span(buffer, step * arch::kDepth, span * kSpanColumns, raw);
#pragma unroll
        for (int tile = 0; tile < kParities * 2; ++tile) {
          arch::multiply_tile<Element>(fresh[tile], weights[buffer](0, step), widen(raw[tile % 2], tile / 2));
        }
      }
#pragma unroll
      for (int tile = 0; tile < kParities * 2; ++tile) {
        auto& sums = sums_[span * kParities * 2 + tile];
#pragma unroll
        for (int i = 0; i < Tile::kValues; ++i) {
          if (Tile::own_slot(i) < kSlots) sums[i] = fmaf(sums[i], decay[Tile::own_slot(i)], fresh[tile][i]);
        }
        arch::end_mma(sums);
      }
    }
  }

  // First, where an empty one takes no room. The size of this class shows in how ptxas assigns registers.
  [[no_unique_address]] std::conditional_t<Tiles::kIsMasked, MaskEntries<Element, Map, kSlots>, Unused> mask_;
  const Arguments& args_;
  const Piece& piece_;
  const int kv_head_, first_row_;
  PackedRowChanges<Map, kSlots> rows_;
  float scale_[kSlots];
  Softmax softmax_[kSlots];  // the total is this lane's share only, and shifted as the sums are
  float sums_[kSpans * kParities * 2][Tile::kValues] = {};
};

}  // namespace attnmux::portable
