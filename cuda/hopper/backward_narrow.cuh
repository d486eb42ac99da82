// Backward's maths for head dims up to 128. Each warpgroup owns 64 of the tile's keys, with their dK and dV.
//
// S and dP are computed with keys as rows, so P and dS are already the register operands of dV and dK. Only dS passes
// through shared memory, for dQ, which sums over both warpgroups' keys. dQ runs one step behind, so the warpgroups
// never meet at a barrier: they drift apart, and one's softmax runs under the other's products.
#pragma once

#include "hopper/backward_pipeline.cuh"

namespace attnmux::hopper {

template <typename Tiles>
struct BackwardScratch<Tiles, false> {
  // dQ is split between the warpgroups by column if it has two panels, and else by query.
  static constexpr bool kSplitsColumns = Tiles::kHeadDim > kPanelColumns;
  static constexpr int kOwnQueries = kSplitsColumns ? Tiles::kQueries : Tiles::kQueries / 2;

  SharedTile<Tiles::kQueries, Tiles::kKeys> grad_scores[2];  // a panel from each warpgroup
  struct Staged {
    float4 v[kBackwardWarps][kOwnQueries / 8][arch::kWarpSize];
  };
  struct None {};
  [[no_unique_address]] std::conditional_t<Tiles::kStagesGradQuery, Staged, None> grad_query;
};

template <typename Element, typename Tiles>
__device__ __forceinline__ void narrow_maths(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                             int warp) {
  using Map = arch::KeysAsRows<Tiles::kQueries, arch::kWarpgroupWarps>;
  using Scratch = BackwardScratch<Tiles, false>;
  const int warpgroup = warp / arch::kWarpgroupWarps;
  const int own_panel = Scratch::kSplitsColumns ? warpgroup : 0;
  const int own_query = Scratch::kSplitsColumns ? 0 : warpgroup * Scratch::kOwnQueries;
  WorkQueue<BackwardWork>::At work_at;
  Cursor<Tiles::kKeyStages> key_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  Cursor<2> write_at, read_at;

  for (BackwardWork work; (work = shared.work.take_as_warp(work_at)).steps >= 0;) {
    const auto& key = shared.key[key_at.stage()];
    const auto& value = shared.value[key_at.stage()];
    const int first_key = work.key_tile * Tiles::kKeys + warpgroup * 64;
    float grad_key[Tiles::kHeadDim / 2], grad_value[Tiles::kValueDim / 2], grad_query[Scratch::kOwnQueries / 2];
    AdditionTurn pending{};
    clear(grad_key);
    clear(grad_value);

    const auto start_grad_query = [&] {
      shared.score_pipe.wait_until_full(read_at);
      arch::start_product<Element, Tiles::kKeys>(
          grad_query, key.template operand<SumOver::Rows>(0, own_panel),
          shared.scratch.grad_scores[read_at.stage()].template operand<SumOver::Columns>(own_query), false);
    };
    const auto add_grad_query = [&] {
      shared.score_pipe.release(read_at);
      if (Tiles::kAblate && args.parts < 100) return;
      const int strip = own_panel * arch::kWarpgroupWarps + warp % arch::kWarpgroupWarps;
      float4* target =
          grad_query_strip<Tiles>(args.workspace, pending.block_index, strip) + own_query / 8 * arch::kWarpSize;
      pending.wait(args.tiles_done, warp);
      if constexpr (Tiles::kStagesGradQuery) {
        auto& staged = shared.scratch.grad_query.v[warp];
        arch::wait_for_store_reads();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < Scratch::kOwnQueries / 8; ++i) {
          staged[i][arch::lane_index()] = {grad_query[4 * i], grad_query[4 * i + 1], grad_query[4 * i + 2],
                                           grad_query[4 * i + 3]};
        }
        arch::fence_for_async_reads();
        __syncwarp();
        if (arch::is_elected()) {
          arch::add_floats(&target->x, arch::shared_address(staged), sizeof(staged));
          arch::commit_stores();
        }
      } else {
        add_from_registers(target, grad_query);
      }
      pending.pass(args.tiles_done, warp);
    };

    shared.value_pipe.wait_until_full(key_at);
    shared.key_pipe.wait_until_full(key_at);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step) {
      const auto& query = shared.query[query_at.stage()];
      const auto& block = shared.block[query_at.stage()];
      const auto& grad_out = shared.grad_out[grad_out_at.stage()];
      float weights[Map::kValues], gradient[Map::kValues];
      shared.query_pipe.wait_until_full(query_at);
      arch::start_product<Element, Tiles::kHeadDim>(weights, key.template operand<SumOver::Columns>(warpgroup * 64),
                                                    query.template operand<SumOver::Columns>(), false);
      shared.grad_out_pipe.wait_until_full(grad_out_at);
      arch::start_product<Element, Tiles::kValueDim>(gradient, value.template operand<SumOver::Columns>(warpgroup * 64),
                                                     grad_out.template operand<SumOver::Columns>(), false);
      const QueryBlockHeader header = block.header;
      const ScoreBlock position{header.first_query, Tiles::kQueries, first_key, 64};
      arch::finish_products<1>(weights);
      recompute_weights<Map>(weights, block, header, 0, args.workspace.offsets, args.scale, args.band, position);
      arch::pin(weights);
      shared.score_pipe.wait_until_empty(write_at);  // here, it also keeps the exponentials above the next wait
      arch::finish_products<0>(gradient);
      to_score_gradient<Map>(gradient, weights, block, 0);

      uint32_t rounded_weights[Map::kValues / 2], grad_scores[Map::kValues / 2];
      arch::to_operand<Element>(weights, rounded_weights);
      arch::to_operand<Element>(gradient, grad_scores);
      const AdditionTurn turn{header.index, work.key_tile - header.first_key_tile};
      const auto share_grad_scores = [&] {
        shared.scratch.grad_scores[write_at.stage()].write_transposed(grad_scores, 0, warpgroup);
        arch::fence_for_async_reads();
        __syncwarp();
        shared.score_pipe.full(write_at).arrive_as_warp();
        write_at.advance();
      };
      const auto start_own_gradients = [&] {
        arch::start_product<Element, Tiles::kQueries>(grad_value, rounded_weights,
                                                      grad_out.template operand<SumOver::Rows>(), true);
        share_grad_scores();
        arch::start_product<Element, Tiles::kQueries>(grad_key, grad_scores, query.template operand<SumOver::Rows>(),
                                                      true);
      };
      const auto release_operands = [&] {
        shared.grad_out_pipe.release(grad_out_at);
        shared.query_pipe.release(query_at);
      };
      if (step == 0) {
        start_own_gradients();
        arch::finish_products<0>(grad_value, grad_key);
        release_operands();
      } else if constexpr (Tiles::kGradQueryFirst) {
        start_grad_query();
        start_own_gradients();
        arch::finish_products<2>(grad_query);
        add_grad_query();
        arch::finish_products<0>(grad_value, grad_key);
        release_operands();
      } else {
        start_own_gradients();
        start_grad_query();
        arch::finish_products<1>(grad_value, grad_key);
        release_operands();
        arch::finish_products<0>(grad_query);
        add_grad_query();
      }
      pending = turn;
    }

    shared.value_pipe.empty(key_at).arrive_as_warp();
    if (work.steps > 0) {
      start_grad_query();
      arch::finish_products<0>(grad_query);
      shared.key_pipe.release(key_at);
      add_grad_query();
    } else {
      shared.key_pipe.release(key_at);
    }

    if (gather_parts(args, work, warp, grad_key, grad_value)) {
      const int row = work.key_tile * Tiles::kKeys + warp * 16;
      uint32_t value_pairs[Tiles::kValueDim / 4], key_pairs[Tiles::kHeadDim / 4];
      arch::to_operand<Element>(grad_value, value_pairs);
      arch::store_rows(value_pairs, arch::Corner::of(args.grad_value, work.batch, work.kv_head, row));
      to_scaled_operand<Element>(grad_key, args.scale.early * args.scale.folded, key_pairs);
      arch::store_rows(key_pairs, arch::Corner::of(args.grad_key, work.batch, work.kv_head, row));
    }
  }
  if constexpr (Tiles::kStagesGradQuery) arch::wait_for_stores();
}

}  // namespace attnmux::hopper
