// Backward's consumers for head dims of 192 and 128, where dK and dV of 64 keys would not fit one warpgroup's
// registers.
//
// The warpgroups split S and dP by key, and trade P and dS through shared memory, meeting at one named barrier a step.
// They split dV, dK and dQ by column, a panel at a time, and compute all three transposed. They halve the third panel:
// dK's by key, and dQ's by query. dQ leaves as direct.cuh says.
#pragma once

#include "hopper/backward/direct.cuh"
#include "hopper/backward/softmax.cuh"

namespace attnmux::hopper {

// Two of each: a warpgroup that has passed a step's barrier knows that the other has finished the step before.
template <typename Tiles>
struct BackwardScratch<Tiles, Loop::Wide> {
  SharedTile<Tiles::kKeys, Tiles::kQueries> weights[2], grad_scores[2];
};

template <typename Element, typename Tiles>
__device__ __forceinline__ void wide_consumer(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                              int warp) {
  static_assert(Tiles::kQueries == 64 && Tiles::kHeadDim == 192 && Tiles::kValueDim == 128);
  constexpr int kOwnKeys = Tiles::kKeys / 2, kHalvedPanel = 2;
  using Map = arch::QueriesAsRows<kOwnKeys, arch::kWarpgroupWarps>;
  const int warpgroup = warp / arch::kWarpgroupWarps, own_warp = warp % arch::kWarpgroupWarps;
  const int own_key = warpgroup * kOwnKeys;
  KeyTileFrame<Element, Tiles> tile(args, shared, warp);
  Cursor<Tiles::kKeyStages> key_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  Cursor<2> trade_at;
  Cursor<2> turn_at;

  while (tile.open()) {
    const auto& key = shared.key[key_at.stage()];
    const auto& value = shared.value[key_at.stage()];
    float grad_key[Tiles::kKeys / 2], halved_grad_key[kOwnKeys / 2], grad_value[Tiles::kKeys / 2];
    clear(grad_key);
    clear(halved_grad_key);
    clear(grad_value);

    wait_until_both_full(shared.key_pipe, key_at, shared.value_pipe, key_at);
    const auto run_step = [&](int) {
      const auto& query = shared.query[query_at.stage()];
      const auto& grad_out = shared.grad_out[grad_out_at.stage()];
      auto& all_weights = shared.scratch.weights[trade_at.stage()];
      auto& all_grad_scores = shared.scratch.grad_scores[trade_at.stage()];
      float weights[Map::kValues], gradient[Map::kValues];
      uint32_t rounded_weights[Map::kValues / 2], grad_scores[Map::kValues / 2];
      shared.query_pipe.wait_until_full(query_at);
      RingSoftmax<Element, Tiles, Map, kOwnKeys> softmax(
          {args, shared, int(query_at.stage()), tile.sequence(), tile.first_key() + own_key});
      const LaneValues<Map> bias = softmax.exponent_bias(), delta = softmax.delta();

      // S = Q K^T and dP = dO V^T
      arch::start_mma<Element, Tiles::kHeadDim>(weights, query.template operand<SumOver::Columns>(),
                                                key.template operand<SumOver::Columns>(own_key), false);
      shared.grad_out_pipe.wait_until_full(grad_out_at);
      arch::start_mma<Element, Tiles::kValueDim>(gradient, grad_out.template operand<SumOver::Columns>(),
                                                 value.template operand<SumOver::Columns>(own_key), false);

      // P = exp(S - LSE) and dS = P (dP - delta), for both warpgroups to read
      if constexpr (Tiles::kFeatureSet == FeatureSet::Full) {
        softmax.run(weights, gradient, rounded_weights, grad_scores);
      } else {
        arch::wait_for_mmas<1>(weights);
        softmax.ready_scores(weights);
        softmax.exponentiate(weights, bias);
        arch::to_operand<Element>(weights, rounded_weights);
      }
      all_weights.write_transposed(rounded_weights, own_key, 0);
      if constexpr (Tiles::kFeatureSet != FeatureSet::Full) {
        arch::wait_for_mmas<0>(gradient);
        to_score_gradient<Map>(gradient, weights, delta);
        arch::to_operand<Element>(gradient, grad_scores);
      }
      all_grad_scores.write_transposed(grad_scores, own_key, 0);
      arch::fence_for_async_reads();
      arch::named_barrier_sync(1, kBackwardWarps * arch::kWarpSize);

      // dV += P^T dO goes first, to free dO. Each piece of dQ = dS K leaves the registers while a piece of
      // dK += dS^T Q runs.
      arch::start_mma<Element, Tiles::kQueries>(grad_value, grad_out.template operand<SumOver::Rows>(0, warpgroup),
                                                all_weights.template operand<SumOver::Columns>(), true);
      const auto run_piece = [&]<bool kIsHalved>(auto& key_sums) {
        constexpr int kPieceQueries = Tiles::kQueries >> kIsHalved;
        const int panel = kIsHalved ? kHalvedPanel : warpgroup, half = kIsHalved ? warpgroup : 0;
        float grad_query[kPieceQueries / 2];
        arch::start_mma<Element, Tiles::kKeys>(
            grad_query, key.template operand<SumOver::Rows>(0, panel),
            all_grad_scores.template operand<SumOver::Rows>(0, 0, half * kPieceQueries), false);
        if constexpr (!kIsHalved) {
          arch::wait_for_mmas<1>(grad_value);
          shared.grad_out_pipe.release(grad_out_at);
        }
        arch::start_mma<Element, Tiles::kQueries>(key_sums, query.template operand<SumOver::Rows>(0, panel),
                                                  all_grad_scores.template operand<SumOver::Columns>(half * kOwnKeys),
                                                  true);
        if constexpr (!kIsHalved) shared.turn_pipe[warpgroup].wait_until_full(turn_at);
        arch::wait_for_mmas<1>(grad_query);
        const int offset = (3 * warpgroup + 2 * kIsHalved) * kShareSums / 2;
        send_grad_query<Element>(args, shared.turn[query_at.stage()], offset, half * kPieceQueries,
                                 panel * kPanelColumns + own_warp * 16, grad_query);
      };
      run_piece.template operator()<false>(grad_key);
      run_piece.template operator()<true>(halved_grad_key);
      __syncwarp();
      shared.turn_pipe[warpgroup].release(turn_at);
      arch::wait_for_mmas<0>(grad_key, halved_grad_key);
      shared.query_pipe.release(query_at);
      trade_at.advance();
    };
    tile.run_steps(run_step, grad_key, halved_grad_key, grad_value);
    shared.value_pipe.empty(key_at).arrive_as_warp();
    shared.key_pipe.release(key_at);

    if (!tile.close(grad_key, halved_grad_key, grad_value)) continue;
    const auto store = [&](const auto& pairs, const TensorView& gradient, int panel, int key) {
      arch::store_rows_transposed(pairs, tile.corner_of(gradient, key, panel * kPanelColumns + own_warp * 16));
    };
    uint32_t pairs[Tiles::kKeys / 4], halved_pairs[kOwnKeys / 4];
    round_grad_value<Element, Tiles::kFeatureSet>(grad_value, args.dropout, pairs);
    store(pairs, args.grad_value, warpgroup, 0);
    round_scaled<Element>(grad_key, args.scale, pairs);
    store(pairs, args.grad_key, warpgroup, 0);
    round_scaled<Element>(halved_grad_key, args.scale, halved_pairs);
    store(halved_pairs, args.grad_key, kHalvedPanel, own_key);
  }
}

}  // namespace attnmux::hopper
