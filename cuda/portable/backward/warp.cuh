// The MMAs of backward's main kernel. kernel.cuh explains the roles.
#pragma once

#include "portable/backward/key_operands.cuh"

namespace attnmux::portable {

// One warp's part of a key tile. Its members all live in registers.
template <typename Element, typename Tiles>
class BackwardWarp {
  using Storage = BackwardStorage<Tiles>;
  using Stage = typename Storage::Stage;
  static constexpr int kKeyColumns = Tiles::kHeadDim / Tiles::kTeamSize;
  static constexpr int kValueColumns = Tiles::kValueDim / Tiles::kTeamSize;
  using Scores = Sums<Tiles::kTeamKeys, Tiles::kSlice>;
  using Map = OwnKeys<Scores>;

 public:
  __device__ __forceinline__ BackwardWarp(const BackwardArguments<Tiles>& args, Storage& shared,
                                          const KeyOperands<Tiles>& operands, const Sequence& sequence, int key_tile)
      : args_(args),
        shared_(shared),
        operands_(operands),
        sequence_(sequence),
        key_tile_(key_tile),
        warp_(arch::warp_index()) {
    if constexpr (Tiles::kHoldsKeys) {
      arch::start_as_accumulators(grad_value_.values);
      arch::start_as_accumulators(grad_key_.values);
    }
  }

  // Computes P and dS for this warp's queries, leaves them for the others, and adds their share of dV and dK.
  __device__ __forceinline__ void take_own_queries(Stage& stage, const StepFacts& step) {
#pragma unroll 1
    for (int done = 0; done < Tiles::kWarpQueries; done += Tiles::kSlice) {
      const int query = member() * Tiles::kWarpQueries + done;
      const QueryBlockHeader header = stage.block.header;
      Scores weights, gradient;

      // S^T = K Q^T, and P = exp(S - LSE)
      mma_transposed<Element, Tiles::kHeadDim, Tiles::kReadsAhead>(weights, operands_.keys(team_row()),
                                                                   stage.query.from(query));
      const ScoreBlock position{header.first_query + query, Tiles::kSlice, first_key(), Tiles::kTeamKeys};
      if constexpr (Tiles::kHasFeatures) {
        add_weight_gradient(gradient, stage, query);
        differentiate_softmax(weights, gradient, stage, query, header, position, step);
      } else {
        prepare_recomputed_scores<Map, Tiles::kQueries>(weights.values, header, args_.workspace.offsets, args_.scale,
                                                        args_.band, position);
        recompute_weights<Map>(weights.values, {stage.block.exponent_bias, query}, args_.scale);
      }

      // dV += P^T dO
      const auto rounded_weights = rounded<Element>(weights);
      mma<Element, Tiles::kSlice, Tiles::kReadsAhead>(grad_value_, rounded_weights, grad_out_columns(stage, query));
      if constexpr (Tiles::kTeamSize > 1) rounded_weights.store(shared_.weights.from(team_row(), query));

      // dP^T = V dO^T and dS = P (dP - delta), unless the features needed them sooner
      if constexpr (!Tiles::kHasFeatures) {
        add_weight_gradient(gradient, stage, query);
        to_score_gradient<Map>(gradient.values, weights.values, {stage.block.delta, query});
      }

      // dK += dS^T Q
      const auto grad_scores = rounded<Element>(gradient);
      if constexpr (Storage::kTransposesScores) {
        grad_scores.store_transposed(shared_.grad_scores.from(query, team_row()));
      } else {
        grad_scores.store(shared_.grad_scores.from(team_row(), query));
      }
      mma<Element, Tiles::kSlice, Tiles::kReadsAhead>(grad_key_, grad_scores, query_columns(stage, query));
    }
  }

  // The same two sums, over the queries of the team's other warps.
  __device__ __forceinline__ void take_team_queries(Stage& stage) {
    if constexpr (Tiles::kTeamSize > 1) {
#pragma unroll
      for (int other = 1; other < Tiles::kTeamSize; ++other) {
        const int query = (member() ^ other) * Tiles::kWarpQueries;
        mma<Element, Tiles::kWarpQueries>(grad_value_, stored_in(shared_.weights.from(team_row(), query)),
                                          grad_out_columns(stage, query));
        mma<Element, Tiles::kWarpQueries>(grad_key_, stored_in(shared_.grad_scores.from(team_row(), query)),
                                          query_columns(stage, query));
      }
    }
  }

  // dQ += dS K. In deterministic mode, the key tiles that share a query block add to its dQ in ascending order.
  __device__ __forceinline__ void add_grad_query(const QueryBlockHeader& header, const StepFacts& step) {
    using Pieces = GradQueryPieces<Tiles>;
    const auto tiles_done = [&] {
      return args_.workspace.counters + 1 + int64_t(header.index) * Tiles::kWarps + arch::not_hoisted(warp_);
    };
    float* block_sums = args_.workspace.grad_query_sums + int64_t(header.index) * args_.workspace.kSumsPerBlock;
#pragma unroll
    for (int first = 0; first < Pieces::kCount; first += Tiles::kWarps) {
      const unsigned piece = first + warp_;
      if (Pieces::kCount % Tiles::kWarps != 0 && piece >= Pieces::kCount) break;
      const int query = Pieces::query(piece), column = Pieces::column(piece);
      Sums<Pieces::kQueries, kSpanColumns> sums;
      mma<Element, Tiles::kKeys, Tiles::kReadsAhead>(sums, grad_scores_of(query), operands_.key_span(column));
      if (Tiles::kHasFeatures && header.index >= args_.workspace.summed_blocks) {
        const TensorView& gradient = args_.grad_query.gradient;
#pragma unroll
        for (float& value : sums.values) value *= args_.grad_query.scale;
        store_sums<Element>(sums, gradient, sequence_.query_batch, step.head,
                            sequence_.query_row(gradient) + header.first_query + query, column);
        continue;
      }
      if (first == 0 && args_.deterministic) {
        const bool is_listed = Tiles::kHasFeatures && step.turn >= 0;
        arch::wait_for_count(tiles_done(), is_listed ? step.turn : shared_.home.key_tile - header.first_key_tile);
      }
      for_each_vector<Tiles::kHeadDim>(sums, block_sums, query, column,
                                       [](float* place, const float* values) { arch::add_to_global(place, values); });
    }
    if (args_.deterministic) arch::count_up(tiles_done());
  }

  // Adds dK and dV to their sums in memory, and starts them again from zero.
  __device__ __forceinline__ void flush() {
    flush_gradient<Tiles::kValueDim>(grad_value_, args_.grad_value);
    flush_gradient<Tiles::kHeadDim>(grad_key_, args_.grad_key);
  }

  __device__ __forceinline__ void store() {
    store_gradient(grad_value_, args_.grad_value);
    store_gradient(grad_key_, args_.grad_key);
  }

 private:
  __device__ __forceinline__ int member() const { return warp_ % Tiles::kTeamSize; }
  __device__ __forceinline__ int team_row() const { return portable::team_row<Tiles>(warp_); }
  __device__ __forceinline__ int first_key() const { return key_tile_ * Tiles::kKeys + team_row(); }

  __device__ __forceinline__ auto query_columns(Stage& stage, int query) const {
    return stage.query.from(query, member() * kKeyColumns);
  }
  __device__ __forceinline__ auto grad_out_columns(Stage& stage, int query) const {
    return stage.grad_out.from(query, member() * kValueColumns);
  }

  __device__ __forceinline__ auto grad_scores_of(int query) const {
    if constexpr (Storage::kTransposesScores) {
      return stored_in(shared_.grad_scores.from(query));
    } else {
      return columns_of(shared_.grad_scores.from(0, query));
    }
  }

  __device__ __forceinline__ void add_weight_gradient(Scores& gradient, Stage& stage, int query) const {
    mma_transposed<Element, Tiles::kValueDim, Tiles::kReadsAhead>(gradient, operands_.values(team_row()),
                                                                  stage.grad_out.from(query));
  }

  // Turns S and dP into the weights that dropout keeps, and dS.
  __device__ __forceinline__ void differentiate_softmax(Scores& weights, Scores& gradient, Stage& stage, int query,
                                                        const QueryBlockHeader& header, const ScoreBlock& position,
                                                        const StepFacts& step) const {
    KeptScores<Map> kept;
    if (built::kDropout && args_.dropout.state != nullptr)
      kept.draw(args_.dropout, sequence_.index, step.head, position);
    centre_gradient<Map>(gradient.values, kept, args_.dropout.keep_scale, {stage.block.delta, query});
    scale_and_cap<FeatureSet::Full>(weights.values, args_.scale, args_.changes);
    apply_cap_slope(gradient.values, weights.values, args_.changes);
    bias_and_mask<FeatureSet::Full, Element, Map, Tiles::kTeamKeys>(
        weights.values, args_.changes, {sequence_.index, step.head, sequence_.band}, position, step.cover);
    if (header.is_unfolded) {
      subtract_offsets<Map, Tiles::kQueries>(weights.values, header, args_.workspace.offsets, args_.scale,
                                             position.first_query);
    }
    recompute_weights<Map>(weights.values, {stage.block.exponent_bias, query}, args_.scale);
    multiply_by_weights(gradient.values, weights.values, kept);
  }

  // No other warp adds to these places, so the order of the additions is fixed.
  template <int kColumns, int kOwnColumns>
  __device__ __forceinline__ void flush_gradient(Sums<Tiles::kTeamKeys, kOwnColumns>& sums,
                                                 const GradientSums& target) {
    const int64_t row = shared_.home.sums_row + team_row();
    for_each_vector<kColumns>(sums, target.sums + row * kColumns, 0, member() * kOwnColumns, arch::add_to_global);
    sums = {};
  }

  template <int kOwnColumns>
  __device__ __forceinline__ void store_gradient(Sums<Tiles::kTeamKeys, kOwnColumns>& sums,
                                                 const GradientSums& target) {
#pragma unroll
    for (float& value : sums.values) value *= target.scale;
    const KeyTileHome& home = shared_.home;
    store_sums<Element>(sums, target.gradient, home.batch, home.kv_head, home.row + team_row(), member() * kOwnColumns);
  }

  const BackwardArguments<Tiles>& args_;
  Storage& shared_;
  const KeyOperands<Tiles>& operands_;
  const Sequence& sequence_;
  const int key_tile_;
  const unsigned warp_;
  Sums<Tiles::kTeamKeys, kKeyColumns> grad_key_;
  Sums<Tiles::kTeamKeys, kValueColumns> grad_value_;
};

}  // namespace attnmux::portable
