// Backward's maths for head dims above 128, where dK and dV of 64 keys would not fit one warpgroup's registers.
//
// The warpgroups split S and dP by key, and trade P and dS through shared memory, meeting at one named barrier a step.
// They split dV, dK and dQ by column, a panel at a time, and compute all three transposed. Of three panels, they halve
// the last: dK's by key, and dQ's by query. No shared memory is left for dQ, so it goes from registers to global
// memory, and the clerks only wait and signal.
#pragma once

#include "arch/fragment_store.cuh"
#include "hopper/backward_grad_query.cuh"
#include "hopper/backward_key_sums.cuh"
#include "hopper/backward_softmax.cuh"

namespace attnmux::hopper {

// Two of each: a warpgroup that has passed a step's barrier knows that the other has finished the step before.
template <typename Tiles>
struct BackwardScratch<Tiles, true> {
  SharedTile<Tiles::kKeys, Tiles::kQueries> weights[2], grad_scores[2];
};

template <typename Tiles>
__device__ __forceinline__ void wide_clerk(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                           int warpgroup) {
  Pipe<1>& pipe = shared.visit_pipe[warpgroup];
  typename BackwardRings<Tiles>::VisitQueue::At queue_at;
  Cursor<1> at;
  OwedReport report;
  for (Visit visit; (visit = shared.visits.take_as_thread(queue_at)).index >= 0;) {
    if (visit.awaited > 0) {
      report.settle(args.visits);
      await_turn(args.visits, visit);
    }
    pipe.full(at).arrive();
    report.settle(args.visits);
    at.advance();
    pipe.wait_until_empty(at);
    report.owe(visit);
  }
  report.settle(args.visits);
}

// Sends out the first or second piece of a warpgroup's share of dQ. `query` and `column` are this warp's first.
template <typename Element, typename Tiles, int kValues>
__device__ __forceinline__ void send_grad_query(const BackwardArguments<Tiles>& args, const Visit& visit, int warpgroup,
                                                int piece, int query, int column, float (&share)[kValues]) {
  float4* sums = reinterpret_cast<float4*>(own_sums(args, visit, warpgroup)) +
                 piece * kShareQueries / 8 * arch::kWarpgroupSize +
                 arch::not_hoisted(threadIdx.x) % arch::kWarpgroupSize;
  const auto for_each_vector = [&](auto visit_vector) {
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      visit_vector(sums + i / 4 * arch::kWarpgroupSize, share[i], share[i + 1], share[i + 2], share[i + 3]);
    }
  };
  const auto kind = VisitKind(arch::uniform(int(visit.kind)));
  if (completes(kind)) {
    if (kind == VisitKind::Last) {
      for_each_vector([](float4* vector, float& x, float& y, float& z, float& w) {
        const float4 sum = __ldcg(vector);
        x += sum.x, y += sum.y, z += sum.z, w += sum.w;
      });
    }
    uint32_t pairs[kValues / 2];
    round_scaled<Element>(share, args.scale, pairs);
    arch::store_rows_transposed(pairs,
                                arch::Corner::of(args.grad_query, visit.batch, visit.head, visit.row + query, column));
  } else if (kind == VisitKind::First) {
    for_each_vector([](float4* vector, float x, float y, float z, float w) { __stcg(vector, float4{x, y, z, w}); });
  } else {
    for_each_vector([](float4* vector, float x, float y, float z, float w) {
      asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(vector), "f"(x), "f"(y), "f"(z),
                   "f"(w)
                   : "memory");
    });
  }
}

template <typename Element, typename Tiles>
__device__ __forceinline__ void wide_maths(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                           int warp) {
  static_assert(Tiles::kQueries == 64 && Tiles::kHeadDim >= 192 && Tiles::kValueDim % 128 == 0);
  constexpr bool kHalvesPanel = Tiles::kHeadDim == 192;
  constexpr int kOwnKeys = Tiles::kKeys / 2, kValuePanels = Tiles::kValueDim / kPanelColumns / 2;
  using Map = arch::QueriesAsRows<kOwnKeys, arch::kWarpgroupWarps>;
  const int warpgroup = warp / arch::kWarpgroupWarps, own_key = warpgroup * kOwnKeys;
  // A warpgroup has two pieces of dK and of dQ.
  const auto panel_of = [&](int piece) { return !kHalvesPanel ? 2 * warpgroup + piece : piece ? 2 : warpgroup; };
  const auto half_of = [&](int piece) { return kHalvesPanel && piece ? warpgroup : 0; };
  const auto own_column = [&](int panel) { return panel * kPanelColumns + warp % arch::kWarpgroupWarps * 16; };
  TileQueue::At work_at;
  Cursor<Tiles::kKeyStages> key_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  Cursor<2> trade_at;
  Cursor<1> visit_at;

  for (int steps; (steps = arch::uniform(shared.work.peek(work_at).steps)) >= 0;) {
    const auto& key = shared.key[key_at.stage()];
    const auto& value = shared.value[key_at.stage()];
    const int first_key = arch::uniform(shared.work.peek(work_at).key_tile) * Tiles::kKeys;
    const int sequence = Tiles::kIsVaried ? arch::uniform(shared.work.peek(work_at).sequence) : 0;
    float first_grad_key[Tiles::kKeys / 2], second_grad_key[(kHalvesPanel ? kOwnKeys : Tiles::kKeys) / 2];
    float grad_value[kValuePanels][Tiles::kKeys / 2];
    const auto with_all_sums = [&](auto action) {
      if constexpr (kValuePanels == 1) {
        return action(first_grad_key, second_grad_key, grad_value[0]);
      } else {
        return action(first_grad_key, second_grad_key, grad_value[0], grad_value[1]);
      }
    };
    with_all_sums([](auto&... sums) { (clear(sums), ...); });

    wait_until_both_full(shared.key_pipe, key_at, shared.value_pipe, key_at);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, trade_at.advance()) {
      with_all_sums([&](auto&... sums) { park_if_long<Element>(args, step, warp, sums...); });
      const auto& query = shared.query[query_at.stage()];
      const auto& grad_out = shared.grad_out[grad_out_at.stage()];
      auto& all_weights = shared.scratch.weights[trade_at.stage()];
      auto& all_grad_scores = shared.scratch.grad_scores[trade_at.stage()];
      float weights[Map::kValues], gradient[Map::kValues];
      uint32_t rounded_weights[Map::kValues / 2], grad_scores[Map::kValues / 2];
      shared.query_pipe.wait_until_full(query_at);
      StepSoftmax<Element, Tiles, Map, kOwnKeys, kOwnKeys> softmax(args, shared, query_at.stage(), sequence,
                                                                   first_key + own_key);
      const LaneValues<Map> bias = softmax.exponent_bias(), delta = softmax.delta();
      arch::start_product<Element, Tiles::kHeadDim>(weights, query.template operand<SumOver::Columns>(),
                                                    key.template operand<SumOver::Columns>(own_key), false);
      shared.grad_out_pipe.wait_until_full(grad_out_at);
      arch::start_product<Element, Tiles::kValueDim>(gradient, grad_out.template operand<SumOver::Columns>(),
                                                     value.template operand<SumOver::Columns>(own_key), false);
      if constexpr (Tiles::kFlavour == Flavour::Full) {
        softmax.run_full(weights, gradient, rounded_weights, grad_scores);
      } else {
        arch::finish_products<1>(weights);
        softmax.ready_scores(weights);
        softmax.weigh(weights, bias);
        arch::to_operand<Element>(weights, rounded_weights);
      }
      all_weights.write_transposed(rounded_weights, own_key, 0);
      if constexpr (Tiles::kFlavour != Flavour::Full) {
        arch::finish_products<0>(gradient);
        to_score_gradient<Map>(gradient, weights, delta);
        arch::to_operand<Element>(gradient, grad_scores);
      }
      all_grad_scores.write_transposed(grad_scores, own_key, 0);
      arch::fence_for_async_reads();
      arch::named_barrier_sync(1, kBackwardWarps * arch::kWarpSize);

      // dV goes first to free dO. Each piece of dQ leaves the registers while a piece of dK runs.
#pragma unroll
      for (int i = 0; i < kValuePanels; ++i) {
        arch::start_product<Element, Tiles::kQueries>(
            grad_value[i], grad_out.template operand<SumOver::Rows>(0, warpgroup * kValuePanels + i),
            all_weights.template operand<SumOver::Columns>(), true);
      }
      const auto run_piece = [&]<int kPiece>(auto& grad_key) {
        constexpr int kPieceQueries = kHalvesPanel && kPiece ? Tiles::kQueries / 2 : Tiles::kQueries;
        const int panel = panel_of(kPiece), first_query = half_of(kPiece) * kPieceQueries;
        float grad_query[kPieceQueries / 2];
        arch::start_product<Element, Tiles::kKeys>(grad_query, key.template operand<SumOver::Rows>(0, panel),
                                                   all_grad_scores.template operand<SumOver::Rows>(0, 0, first_query),
                                                   false);
        if constexpr (kPiece == 0) {
          arch::finish_products<1>(grad_value[0], grad_value[kValuePanels - 1]);
          shared.grad_out_pipe.release(grad_out_at);
        }
        arch::start_product<Element, Tiles::kQueries>(
            grad_key, query.template operand<SumOver::Rows>(0, panel),
            all_grad_scores.template operand<SumOver::Columns>(half_of(kPiece) * kOwnKeys), true);
        if constexpr (kPiece == 0) shared.visit_pipe[warpgroup].wait_until_full(visit_at);
        arch::finish_products<1>(grad_query);
        send_grad_query<Element>(args, shared.visit[query_at.stage()], warpgroup, kPiece, first_query,
                                 own_column(panel), grad_query);
      };
      run_piece.template operator()<0>(first_grad_key);
      run_piece.template operator()<1>(second_grad_key);
      __syncwarp();
      shared.visit_pipe[warpgroup].release(visit_at);
      arch::finish_products<0>(first_grad_key, second_grad_key);
      shared.query_pipe.release(query_at);
    }
    shared.value_pipe.empty(key_at).arrive_as_warp();
    shared.key_pipe.release(key_at);

    const BackwardWork work = shared.work.take_as_warp(work_at);
    if (!with_all_sums([&](auto&... sums) { return complete_sums<Element>(args, work, warp, sums...); })) continue;
    const auto& own = shared.sequences.get(work.sequence, args.tiles);
    const auto corner = [&](const TensorView& gradient, int panel, int half) {
      const int row = args.tiles.key_row(own) + first_key + half * kOwnKeys;
      return arch::Corner::of(gradient, own.key_batch, work.kv_head, row, own_column(panel));
    };
#pragma unroll
    for (int i = 0; i < kValuePanels; ++i) {
      uint32_t pairs[Tiles::kKeys / 4];
      round_grad_value<Element>(grad_value[i], args, pairs);
      arch::store_rows_transposed(pairs, corner(args.grad_value, warpgroup * kValuePanels + i, 0));
    }
    const auto store_piece = [&]<int kValues>(float (&grad_key)[kValues], int piece) {
      uint32_t pairs[kValues / 2];
      round_scaled<Element>(grad_key, args.scale, pairs);
      arch::store_rows_transposed(pairs, corner(args.grad_key, panel_of(piece), half_of(piece)));
    };
    store_piece(first_grad_key, 0);
    store_piece(second_grad_key, 1);
  }
}

}  // namespace attnmux::hopper
