// Backward's maths for head dims above 128, where dK and dV of 64 keys would not fit one warpgroup's registers.
//
// The warpgroups split S and dP by key, and trade P and dS through shared memory, meeting at one named barrier a step.
// They split dV, dK and dQ by column, two panels each, and compute all three transposed.
#pragma once

#include "hopper/backward_pipeline.cuh"

namespace attnmux::hopper {

// Two of each: a warpgroup that has passed a step's barrier knows that the other has finished the step before.
template <typename Tiles>
struct BackwardScratch<Tiles, true> {
  SharedTile<Tiles::kKeys, Tiles::kQueries> weights[2], grad_scores[2];
};

template <typename Element, typename Tiles>
__device__ __forceinline__ void wide_maths(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                           int warp) {
  static_assert(Tiles::kQueries == 64 && Tiles::kHeadDim == 256 && Tiles::kValueDim == 256);
  constexpr int kOwnKeys = Tiles::kKeys / 2;
  using Map = arch::QueriesAsRows<kOwnKeys, arch::kWarpgroupWarps>;
  const int warpgroup = warp / arch::kWarpgroupWarps, own_key = warpgroup * kOwnKeys, own_panel = warpgroup * 2;
  const int own_strip = own_panel * arch::kWarpgroupWarps + warp % arch::kWarpgroupWarps;
  WorkQueue<BackwardWork>::At work_at;
  Cursor<Tiles::kKeyStages> key_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  Cursor<2> trade_at;

  for (BackwardWork work; (work = shared.work.take_as_warp(work_at)).steps >= 0;) {
    const auto& key = shared.key[key_at.stage()];
    const auto& value = shared.value[key_at.stage()];
    const int first_key = work.key_tile * Tiles::kKeys;
    float grad_key[2][Tiles::kKeys / 2], grad_value[2][Tiles::kKeys / 2];
#pragma unroll
    for (int i = 0; i < 2; ++i) clear(grad_key[i]), clear(grad_value[i]);

    shared.value_pipe.wait_until_full(key_at);
    shared.key_pipe.wait_until_full(key_at);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, trade_at.advance()) {
      const auto& query = shared.query[query_at.stage()];
      const auto& block = shared.block[query_at.stage()];
      const auto& grad_out = shared.grad_out[grad_out_at.stage()];
      auto& all_weights = shared.scratch.weights[trade_at.stage()];
      auto& all_grad_scores = shared.scratch.grad_scores[trade_at.stage()];
      float weights[Map::kValues], gradient[Map::kValues];
      uint32_t pairs[Map::kValues / 2];
      shared.query_pipe.wait_until_full(query_at);
      arch::start_product<Element, Tiles::kHeadDim>(weights, query.template operand<SumOver::Columns>(),
                                                    key.template operand<SumOver::Columns>(own_key), false);
      shared.grad_out_pipe.wait_until_full(grad_out_at);
      arch::start_product<Element, Tiles::kValueDim>(gradient, grad_out.template operand<SumOver::Columns>(),
                                                     value.template operand<SumOver::Columns>(own_key), false);
      const QueryBlockHeader header = block.header;
      const ScoreBlock position{header.first_query, Tiles::kQueries, first_key + own_key, kOwnKeys};
      arch::finish_products<1>(weights);
      recompute_weights<Map>(weights, block, header, 0, args.workspace.offsets, args.scale, args.band, position);
      arch::to_operand<Element>(weights, pairs);
      all_weights.write_transposed(pairs, own_key, 0);
      arch::finish_products<0>(gradient);
      to_score_gradient<Map>(gradient, weights, block, 0);
      arch::to_operand<Element>(gradient, pairs);
      all_grad_scores.write_transposed(pairs, own_key, 0);
      arch::fence_for_async_reads();
      arch::named_barrier_sync(1, kBackwardWarps * arch::kWarpSize);

      // dV goes first to free dO's single stage. Each panel of dQ leaves the registers while a panel of dK runs.
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        arch::start_product<Element, Tiles::kQueries>(grad_value[i],
                                                      grad_out.template operand<SumOver::Rows>(0, own_panel + i),
                                                      all_weights.template operand<SumOver::Columns>(), true);
      }
      const AdditionTurn turn{header.index, work.key_tile - header.first_key_tile};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float grad_query[Tiles::kQueries / 2];
        arch::start_product<Element, Tiles::kKeys>(grad_query, key.template operand<SumOver::Rows>(0, own_panel + i),
                                                   all_grad_scores.template operand<SumOver::Rows>(), false);
        if (i == 0) {
          arch::finish_products<1>(grad_value[0], grad_value[1]);
          shared.grad_out_pipe.release(grad_out_at);
        }
        arch::start_product<Element, Tiles::kQueries>(grad_key[i],
                                                      query.template operand<SumOver::Rows>(0, own_panel + i),
                                                      all_grad_scores.template operand<SumOver::Columns>(), true);
        arch::finish_products<1>(grad_query);
        if (i == 0) turn.wait(args.tiles_done, warp);
        if (!Tiles::kAblate || args.parts > 100)
          add_from_registers(
              grad_query_strip<Tiles>(args.workspace, turn.block_index, own_strip + i * arch::kWarpgroupWarps),
              grad_query);
      }
      arch::finish_products<0>(grad_key[0], grad_key[1]);
      shared.query_pipe.release(query_at);
      turn.pass(args.tiles_done, warp);
    }
    shared.value_pipe.empty(key_at).arrive_as_warp();
    shared.key_pipe.release(key_at);

    if (gather_parts(args, work, warp, grad_key[0], grad_key[1], grad_value[0], grad_value[1])) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = (own_strip + i * arch::kWarpgroupWarps) * 16;
        uint32_t pairs[Tiles::kKeys / 4];
        arch::to_operand<Element>(grad_value[i], pairs);
        arch::store_rows_transposed(pairs,
                                    arch::Corner::of(args.grad_value, work.batch, work.kv_head, first_key, column));
        to_scaled_operand<Element>(grad_key[i], args.scale.early * args.scale.folded, pairs);
        arch::store_rows_transposed(pairs,
                                    arch::Corner::of(args.grad_key, work.batch, work.kv_head, first_key, column));
      }
    }
  }
}

}  // namespace attnmux::hopper
