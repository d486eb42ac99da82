// Forward's Rows for tensors: a warpgroup's 64 rows are consecutive queries of one head.
#pragma once

#include "arch/fragment_store.cuh"
#include "common/scores/dropout.cuh"
#include "hopper/forward/fragments.cuh"
#include "hopper/forward/mask_in_place.cuh"
#include "hopper/forward/tma_loader.cuh"
#include "hopper/tiles.h"

namespace attnmux::hopper {

template <typename Element, typename Tiles>
class HeadRows {
  using Fragments = ForwardFragments<Element, Tiles>;
  using ScoreMap = typename Fragments::ScoreMap;
  static constexpr FeatureSet kFeatureSet = Tiles::kFeatureSet;

 public:
  using Arguments = ForwardArguments;
  using Storage = ForwardStorage<Tiles>;
  // O then leaves by TMA, through the rows that held its Q.
  static constexpr bool kWritesThroughQuery = kHasSpareQuery<Tiles>;
  static constexpr bool kReadsBools = !(Tiles::kMayBias && kHasUnbiasedTwin<Tiles>);  // with no pass
  static constexpr bool kLoadsBiasEarly =
      kFeatureSet == FeatureSet::Masked && Tiles::kMayBias && Tiles::kValueDim <= 64;  // registers allow

  __device__ __forceinline__ HeadRows(const Arguments& args, Storage& shared, int warp)
      : args_(args),
        shared_(shared),
        warp_(Tiles::kSplitsColumns ? warp % arch::kWarpgroupWarps : warp),
        index_(warp_ / arch::kWarpgroupWarps),
        first_column_(Tiles::kSplitsColumns ? warp / arch::kWarpgroupWarps * Fragments::kColumns : 0) {
    with_max_logits([](auto& logits, int row) { logits.template reset<ScoreMap>(row); });
  }

  __device__ __forceinline__ const ScoreScale& scale(const ForwardWork&) const { return args_.scale; }

  // The last key block that this warpgroup's own queries see, or else the tile's first.
  __device__ __forceinline__ int top_block(const ForwardWork& work) const {
    if (Tiles::kHasFeatures && args_.changes.table.lists != nullptr) return work.key_blocks.end - 1;
    const Range blocks = sequence(work).band.keys_seen_by(first_query(work), 64).blocks(Tiles::kKeys);
    return larger((Tiles::kHasFeatures ? arch::uniform(blocks.end) : blocks.end) - 1, work.key_blocks.begin);
  }

  // How many blocks, from this one down, lie wholly inside the band for this warpgroup's rows.
  __device__ __forceinline__ int unmasked_blocks(const ForwardWork& work, int block) const {
    const Band band = Tiles::kHasFeatures ? scored_head(sequence(work), 0).band : args_.tiles.band;
    if (score_block(work, block).needs_mask(band)) return 0;
    const int first_key = larger(first_query(work) + 63 + band.lowest, 0);  // that the last row sees
    return block + 1 - larger(ceil_div(first_key, Tiles::kKeys), work.key_blocks.begin);
  }

  // That count as summed before a tile's first, when a long sum is cut into chunks.
  static __device__ constexpr int blocks_before(int, int) { return 0; }

  // Once the tile before has been written.
  __device__ __forceinline__ void enter(const ForwardWork& work) {
    if constexpr (Tiles::kHasFeatures && !kLoadsBiasEarly) batch_ = arch::uniform(sequence(work).index);
    if (has_dropout()) dropout_stream_ = {args_.dropout, batch_, work.head};
  }

  __device__ __forceinline__ void meet_queries(const ForwardWork&) {}

  // Once K has landed. At a tile's first keys, the tile before may be unwritten.
  __device__ __forceinline__ void meet_keys(const ForwardWork& work, int stage, bool is_first) {
    if constexpr (Tiles::kHasFeatures) {
      metadata_ = shared_.metadata[stage];
      metadata_.make_uniform();
    }
    if (kLoadsBiasEarly && is_first) batch_ = arch::uniform(sequence(work).index);
  }

  // Once S has started, so that this delays no MMA.
  __device__ __forceinline__ void await_scores(const ForwardWork& work, bool is_first) {
    if constexpr (kLoadsBiasEarly) {
      bias_ = {};  // or its registers would stay reserved through the softmax
      if (!metadata_.adds_shared_bias()) return;
      holds_bias_ = !(is_first && args_.bias.is_in_place);  // that code is too long for more copies
      if (holds_bias_) is_first ? load_bias_copy(work, 0) : load_bias(work);
    }
  }

  __device__ __forceinline__ void change_scores(typename Fragments::Scores& scores, const ForwardWork& work,
                                                int block) {
    if constexpr (Tiles::kHasFeatures) {
      const ScoreBlock own = score_block(work, metadata_.index());
      if constexpr (Tiles::kMayBias) scale_and_bias(scores, work, own);
      if (!metadata_.needs_bias_or_mask()) return;
      const MaskView& mask = args_.changes.mask;
      const ScoredHead at = scored_head(sequence(work), work.head);
      Cover cover = metadata_.cover();
      if (cover == Cover::Biased) prefetch_mask_below<ScoreMap>(mask, at, own);
      if (Tiles::kMayBias && built::kBias && cover == Cover::Biased && mask.is_float()) {
        if (mask.type != MaskType::Float32) {
          add_mask_singly<Element, ScoreMap>(scores, mask, at, own);
        } else if (args_.has_mask_pairs && !own.splits_last_pair(at.band)) {
          add_float32_pairs<ScoreMap>(scores, mask, at, own);
        } else {
          add_mask_singly<float, ScoreMap>(scores, mask, at, own);
        }
        cover = Cover::Whole;
      }
      hide_scores<ScoreMap, Tiles::kKeys, kReadsBools>(scores, args_.changes, at, own, cover);
    } else if constexpr (Tiles::kAlwaysCaps) {
      args_.changes.softcap.apply(scores);
      const ScoreBlock own = score_block(work, block);
      if (own.needs_mask(args_.tiles.band)) mask_scores<ScoreMap>(scores, args_.tiles.band, own);
    } else {
      prepare_scores<ScoreMap>(scores, args_.scale, args_.tiles.band, score_block(work, block));
    }
  }

  // Changed scores, which may come twice.
  __device__ __forceinline__ void meet_scores(const typename Fragments::Scores& scores) const {
    with_max_logits([&](auto& logits, int row) { logits.template meet<ScoreMap>(scores, row); });
  }

  __device__ __forceinline__ bool has_dropout() const {
    return kFeatureSet == FeatureSet::Full && built::kDropout && args_.dropout.state != nullptr;
  }

  __device__ __forceinline__ void drop_weights(const ForwardWork& work, typename Fragments::Weights& weights) {
    if (has_dropout())
      drop_own_pairs<ScoreMap>(weights, args_.dropout, dropout_stream_, score_block(work, metadata_.index()));
  }

  __device__ __forceinline__ void write(const ForwardWork& work, typename Fragments::Output& sums,
                                        const typename Fragments::Softmax& softmax) {
    const TensorView& out = args_.out;
    const auto& own = sequence(work);
    const int head = work.head + head_offset();
    const int64_t head_start = own.flat_query(out, head, args_.tiles.is_packed<Tiles::kHasFeatures>());
    const bool has_sink =
        Tiles::kHasFeatures && built::kSinks && args_.sinks != nullptr && arch::uniform(own.index) >= 0;
    const float* sink = has_sink ? args_.sinks + head : nullptr;
    const auto restate = [&](RowStats stats, int slot) {
      with_max_logits(
          [&](auto& logits, int row) { stats = logits.template take<ScoreMap>(stats, args_.scale, row, slot, sink); });
      return stats;
    };
    float normaliser[ScoreMap::kQueries];
    softmax.finish(normaliser, args_.scale, kFeatureSet == FeatureSet::Full ? args_.dropout.keep_scale : 1.f,
                   args_.stats && first_column_ == 0 ? args_.stats + head_start : nullptr, first_query(work),
                   own.band.queries, sink, restate);
    const int batch = own.query_batch,
              row = args_.tiles.query_row(own) + work.first_query + warp_ * 16 - head_offset() * 64;
    write_rounded_parts<Element, Tiles>(sums, normaliser, [&](const auto& pairs, int column) {
      if constexpr (kWritesThroughQuery) {
        shared_.query[output_at_.stage()].write_rows(warp_ * 16, pairs);
      } else {
        arch::store_rows(pairs, arch::Corner::of(out, batch, head, row, first_column_ + column));
      }
    });
    if constexpr (kWritesThroughQuery) {
      shared_.query[output_at_.stage()].template send_rows<Tiles::kValueDim>(warp_ * 16, args_.out_map, batch, head,
                                                                             row);
      holds_output_ = true;
    }
  }

  // Put off until TMA has had time to read the previous tile's output.
  __device__ __forceinline__ void release_output() {
    if (!kWritesThroughQuery || !holds_output_) return;
    arch::wait_for_store_reads();
    shared_.query_pipe.release(output_at_);
    holds_output_ = false;
  }

 private:
  template <typename Visit>
  __device__ __forceinline__ void with_max_logits(Visit visit) const {
    if constexpr (Tiles::kMayFindMaxLogit) {
      if (Tiles::kFindsMaxLogit || args_.finds_max_logit) visit(shared_.max_logits, index_ * 64);
    }
  }

  __device__ __forceinline__ int head_offset() const { return index_ & pairs_heads<Tiles>(args_); }

  __device__ __forceinline__ int first_query(const ForwardWork& work) const {
    return work.first_query + (index_ - head_offset()) * 64;
  }

  __device__ __forceinline__ decltype(auto) sequence(const ForwardWork& work) const {
    return shared_.sequences.get(work.sequence, args_.tiles);
  }

  __device__ __forceinline__ ScoreBlock score_block(const ForwardWork& work, int block) const {
    return {first_query(work), 64, block * Tiles::kKeys, Tiles::kKeys};
  }

  // All but a float mask that `bias_` cannot hold.
  __device__ __forceinline__ void scale_and_bias(typename Fragments::Scores& scores, const ForwardWork& work,
                                                 const ScoreBlock& own) {
    const bool has_bias = built::kBias && metadata_.adds_shared_bias();
    const bool scales_with_bias = kFeatureSet == FeatureSet::Masked && has_bias && args_.scales_with_bias;
    if (!scales_with_bias) {
      scale_and_cap<kFeatureSet>(scores, args_.scale, args_.changes);
      if (args_.changes.biases_every_tile)
        bias_by_position<kFeatureSet, ScoreMap>(scores, args_.changes, scored_head(sequence(work), work.head), own);
    }
    if (!has_bias) return;
    if (!kLoadsBiasEarly) {
      load_bias(work);
    } else if (!holds_bias_) {
      read_mask_pairs<ScoreMap>(bias_.pairs(), args_.changes.mask, masked_head(work), own);
    }
    if (args_.bias.is_in_place) prefetch_mask_below<ScoreMap>(args_.changes.mask, masked_head(work), own);
    const float factor = scales_with_bias ? args_.scale.early : 1.f;
    if (!kLoadsBiasEarly || !args_.bias.is_float32) return bias_.add_to(scores, factor);
    bias_.add_half_to(scores, 0, factor);
    load_bias_copy(work, 1);
    bias_.add_half_to(scores, 1, factor);
  }

  // A call with a mask is never packed.
  __device__ __forceinline__ ScoredHead masked_head(const ForwardWork& work) const {
    return {batch_, work.head, args_.tiles.band};
  }

  __device__ __forceinline__ void load_bias(const ForwardWork& work) {
    if (!args_.bias.is_in_place) return load_bias_copy(work, 0);
    const ScoreBlock own = score_block(work, metadata_.index());
    read_mask_pairs<ScoreMap>(bias_.pairs(), args_.changes.mask, masked_head(work), own);
  }

  __device__ __forceinline__ void load_bias_copy(const ForwardWork& work, int half) {
    const unsigned query_tile = unsigned(work.first_query) / Storage::kQueries;
    const int tile = args_.bias.tile(batch_, work.head, query_tile, metadata_.index());
    bias_.load(args_.bias, kLoadsBiasEarly ? (tile << args_.bias.is_float32) + half : tile);
  }

  const Arguments& args_;
  Storage& shared_;
  const int warp_, index_;  // among the warps that share out the tile's rows, and their warpgroups
  const int first_column_;
  Cursor<Tiles::kQueryStages> output_at_;
  bool holds_output_ = false, holds_bias_ = false;
  StepMetadata metadata_;
  int batch_;  // Sequence::index
  BiasFragment<Element, ForwardBiasLayout<Tiles>> bias_;
  DropoutStream dropout_stream_{};
};

}  // namespace attnmux::hopper
