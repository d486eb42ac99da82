// The consumer warpgroups of the 8-bit forward. The loader and the rings are those of forward/roles.cuh.
//
// An 8-bit MMA sums in too few bits for a long context, so each block's P V starts from zero, and is added to O by
// FMAs, as in SageAttention2. The softmax takes longer than the MMAs, so nothing is gained by taking turns at those. A
// warpgroup waits for each of its own, and as many warpgroups run as the registers allow.
#pragma once

#include "arch/fragment_store.cuh"
#include "hopper/eight_bit/softmax.cuh"
#include "hopper/forward/tma_loader.cuh"
#include "hopper/tiles.h"

namespace attnmux::hopper {

struct EightBitArguments : ForwardArguments {
  ByteOperands bytes;
  bool writes_fp16;
};

template <typename Tiles>
class EightBitConsumer {
  using Map = BlockSoftmax::Map;
  using Storage = ForwardStorage<Tiles>;
  // Registers hold no more than O and the scores. So P V is made a part of O's columns at a time, in the registers of a
  // piece of the scores, which must be as wide for ptxas to share them.
  static constexpr int kDim = Tiles::kChannels, kWidth = Tiles::kWarpgroups > 2 ? 64 : 128;
  static constexpr int kParts = kDim / kWidth, kPieces = kByteTile / kWidth, kPieceValues = kWidth / 2;

 public:
  __device__ __forceinline__ EightBitConsumer(const EightBitArguments& args, Storage& shared, int warp)
      : args_(args), shared_(shared), warp_(warp), index_(warp / arch::kWarpgroupWarps) {}

  __device__ __forceinline__ void run() {
    for (ForwardWork work; (work = shared_.work.take_as_warp(work_at_)).key_blocks.size() > 0;) {
      open_tile(work);
#pragma unroll 1
      for (int block = work.key_blocks.end - 1; block >= work.key_blocks.begin; --block) {
        // S = Q K^T
        const float key_scale = key_scales_ != nullptr ? key_scales_[block] : 1.f;
        start_scores();

        // P = exp(S - the block's largest)
        accept_scores(work, block, key_scale);
        softmax_.template exponentiate<Tiles::kIsInt8>(scores_, factor_, zero_, weights_, out_);

        // O += share P V
        add_products();
      }
      write(work);
    }
  }

 private:
  __device__ __forceinline__ const Sequence& sequence(const ForwardWork& work) const {
    return shared_.sequences.get(work.sequence, args_.tiles);
  }
  __device__ __forceinline__ bool is_packed() const { return args_.tiles.is_packed<true>(); }
  __device__ __forceinline__ int first_query(const ForwardWork& work) const { return work.first_query + index_ * 64; }

  __device__ __forceinline__ int query_of(const ForwardWork& work, int slot) const {
    return first_query(work) + Map::lane_query() + Map::query_offset(slot);
  }

  // The place of the sequence's first query among the statistics.
  __device__ __forceinline__ int64_t head_start(const ForwardWork& work) const {
    const Sequence& own = sequence(work);
    const int64_t line = int64_t(is_packed() ? 0 : own.index) * args_.out.heads + work.head;
    return line * args_.out.length + (is_packed() ? own.query_batch - own.band.queries : 0);
  }

  // A query's scale, and what its scores lack for the keys' mean. Rows that pad a tile repeat its last.
  __device__ __forceinline__ float2 terms_of(const ForwardWork& work, int slot) const {
    if constexpr (!Tiles::kIsInt8) return {1.f, 0.f};
    return args_.bytes.query_terms[head_start(work) + smaller(query_of(work, slot), sequence(work).band.queries - 1)];
  }

  // False, but ptxas cannot tell, and so must give an MMA the registers of the one before. It would otherwise keep
  // both, and spill O.
  static __device__ __forceinline__ bool takes_over() { return blockIdx.y > 0; }

  __device__ __forceinline__ void start_scores() {
    shared_.key_pipe.wait_until_full(key_at_);
    const auto queries = shared_.query[query_at_.stage()].template operand<SumOver::Columns>(index_ * 64);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto keys = shared_.key[key_at_.stage()].template operand<SumOver::Columns>(piece * kWidth);
      const bool follows_product = piece == kPieces - 1 && takes_over();
      if constexpr (Tiles::kIsInt8) {
        arch::start_int8_mma<kDim>(pieces_[piece], shared_.integer_bias, queries, keys, follows_product);
      } else {
        arch::start_e4m3_mma<kDim>(pieces_[piece], queries, keys, follows_product);
      }
    }
  }

  __device__ __forceinline__ void open_tile(const ForwardWork& work) {
    const Sequence& own = sequence(work);
    const int slot = is_packed() ? first_tile_slot(own.key_batch - own.band.keys, own.index, kByteTile) : 0;
    const int kv_head = unsigned(work.head) / args_.group;
    const bool has_scales = arch::any_lane(own.band.keys > 0);  // unlike the rows outside every sequence
    key_scales_ =
        has_scales ? args_.bytes.key_scales + args_.bytes.slot_of(is_packed() ? 0 : own.index, kv_head, slot) : nullptr;
#pragma unroll
    for (int q = 0; q < 2; ++q) query_scale_[q] = has_scales ? terms_of(work, q).x : 1.f;
    softmax_.reset();
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) out_[i] = 0.f;
    shared_.query_pipe.wait_until_full(query_at_);
  }

  __device__ __forceinline__ void accept_scores(const ForwardWork& work, int block, float key_scale) {
    const bool needs_mask = shared_.metadata[key_at_.stage()].needs_bias_or_mask();
#pragma unroll
    for (int q = 0; q < 2; ++q) factor_[q] = fmaf(query_scale_[q] * key_scale, kLog2E, FLT_MIN);
    // A cap needs the true scores, and a factor that is not positive would not keep their order.
    const bool scales_now = args_.changes.softcap.is_on() | (factor_[0] <= 0.f) | (factor_[1] <= 0.f);
    const bool is_last = block == work.key_blocks.begin, is_usual = !arch::any_lane(needs_mask | scales_now | is_last);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) arch::wait_for_mmas<0>(pieces_[piece]);
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) scores_[i] = __uint_as_float(pieces_[i / kPieceValues][i % kPieceValues]);
    shared_.key_pipe.release(key_at_);
    zero_ = Tiles::kIsInt8 ? arch::IntegerBias::kValue : 0.f;
    if (is_usual) return;
    if (is_last) shared_.query_pipe.release(query_at_);
    if (arch::any_lane(scales_now)) scale_and_cap(work, key_scale);
    if (arch::any_lane(needs_mask))
      mask_scores<Map>(scores_, scored_head(sequence(work), 0).band,
                       {first_query(work), 64, block * kByteTile, kByteTile});
  }

  __device__ __forceinline__ void scale_and_cap(const ForwardWork& work, float key_scale) {
    const Softcap& softcap = args_.changes.softcap;
    float shift[2] = {};
    if (softcap.is_on()) shift[0] = terms_of(work, 0).y, shift[1] = terms_of(work, 1).y;
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const int q = Map::query_slot(i);
      scores_[i] = fmaf(scores_[i] - zero_, query_scale_[q] * key_scale, shift[q]);
    }
    if (softcap.is_on()) softcap.apply_with(scores_, arch::rough_tanh);  // which is fine enough for e4m3
    factor_[0] = factor_[1] = kLog2E, zero_ = 0.f;
  }

  __device__ __forceinline__ void add_products() {
    auto& product = pieces_[kPieces - 1];
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) product[i] = __float_as_uint(scores_[Map::kValues - kPieceValues + i]);
    shared_.value_pipe.wait_until_full(value_at_);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const auto values = shared_.value[value_at_.stage()].template operand<SumOver::Columns>(part * kWidth);
      arch::start_e4m3_mma<kByteTile>(product, weights_, values, takes_over());
      arch::wait_for_mmas<0>(product);
      if (part == kParts - 1) shared_.value_pipe.release(value_at_);
#pragma unroll
      for (int i = 0; i < kPieceValues; ++i) {
        float& sum = out_[part * kPieceValues + i];
        sum = fmaf(__uint_as_float(product[i]), softmax_.share(Map::query_slot(i)), sum);
      }
    }
  }

  __device__ __forceinline__ void write(const ForwardWork& work) {
    const Sequence& own = sequence(work);
    const float sink = built::kSinks && args_.sinks != nullptr && own.index >= 0 ? args_.sinks[work.head] : -INFINITY;
    float normaliser[2];
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const float shift = args_.changes.softcap.is_on() ? 0.f : terms_of(work, q).y;
      const float lse = softmax_.finish_row(q, shift, sink, normaliser[q]);
      if (args_.stats != nullptr && query_of(work, q) < own.band.queries && Map::lane_key() == 0)
        args_.stats[head_start(work) + query_of(work, q)] = lse == -INFINITY ? RowStats{0.f, lse} : RowStats{lse, 0.f};
    }
    __syncwarp();
    const float* scales = args_.bytes.value_scales(larger(own.index, 0), unsigned(work.head) / args_.group);
    const int row = args_.tiles.query_row(own) + work.first_query + warp_ * 16;
#pragma unroll
    for (int column = 0; column < kDim; column += 64) {
      uint32_t pairs[16];
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        const float2 scale = *reinterpret_cast<const float2*>(scales + column + Map::lane_key() + Map::key_offset(i));
        const float factor = normaliser[Map::query_slot(i)], *sums = &out_[column / 2 + i];
        // Rounded weights can add up to more than their sum did. With no key, nothing else here was ever written.
        const uint32_t pair =
            arch::pack_finite(sums[0] * factor * scale.x, sums[1] * factor * scale.y, args_.writes_fp16);
        pairs[i / 2] = factor == 0.f ? 0 : pair;
      }
      arch::store_rows(pairs, arch::Corner::of(args_.out, own.query_batch, work.head, row, column));
    }
  }

  const EightBitArguments& args_;
  Storage& shared_;
  const int warp_, index_;  // among the consumer warps, and the consumer warpgroups
  typename Storage::WorkAt work_at_;
  Cursor<Tiles::kQueryStages> query_at_;
  Cursor<Tiles::kKeyStages> key_at_, value_at_;
  BlockSoftmax softmax_;
  const float* key_scales_;
  float query_scale_[2], factor_[2];
  float zero_;  // what a score of 0 reads as
  uint32_t pieces_[kPieces][kPieceValues] = {};
  BlockSoftmax::Scores scores_;
  uint32_t weights_[Map::kValues / 4];
  float out_[kDim / 2];
};

}  // namespace attnmux::hopper
