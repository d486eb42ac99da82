// Backward's maths for head dims up to 128. Each warpgroup owns 64 of the tile's keys, with their dK and dV.
//
// S and dP are computed with keys as rows, so P and dS are already the register operands of dV and dK. Only dS passes
// through shared memory, for dQ, which sums over both warpgroups' keys. dQ runs one step behind, so the warpgroups
// need not meet, and one's softmax runs under the other's products. A step is:
//   start S; hand the dQ of two steps ago to the clerk; start dP; softmax;
//   start dV, dK and the previous step's dQ; share dS while they run.
#pragma once

#include "hopper/backward_grad_query.cuh"
#include "hopper/backward_key_sums.cuh"
#include "hopper/backward_softmax.cuh"

namespace attnmux::hopper {

template <typename Tiles>
struct BackwardScratch<Tiles, Loop::Narrow> {
  // dQ is split between the warpgroups by column if it has two panels, and else by query. It is computed transposed.
  static constexpr bool kSplitsColumns = Tiles::kHeadDim > kPanelColumns;
  static_assert(Tiles::kQueries * Tiles::kSumColumns == kBackwardWarpgroups * kShareQueries * kPanelColumns);
  static __device__ __forceinline__ int own_panel(int warpgroup) { return kSplitsColumns ? warpgroup : 0; }
  static __device__ __forceinline__ int own_query(int warpgroup) {
    return kSplitsColumns ? 0 : warpgroup * kShareQueries;
  }

  // Between a warpgroup and its clerk: its share of dQ on the way out, or on a last visit the sums on the way in, and
  // then the rounded result.
  union Tray {
    float4 sums[arch::kWarpgroupWarps][kShareQueries / 8][arch::kWarpSize];  // a warp has 16 columns
    SharedTile<kShareQueries, kPanelColumns> rounded;
  };

  SharedTile<Tiles::kQueries, Tiles::kKeys> grad_scores[2];  // a panel from each warpgroup
  Tray tray[kBackwardWarpgroups];
};

template <typename Tiles>
__device__ __forceinline__ void narrow_clerk(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                             int warpgroup) {
  using Scratch = BackwardScratch<Tiles, Loop::Narrow>;
  // dQ's traffic is what fills L2's bandwidth, so the columns past the head dim stay behind.
  const int columns = args.grad_query.width - Scratch::own_panel(warpgroup) * kPanelColumns;
  const int bytes = smaller(ceil_div(larger(columns, 1), 16), arch::kWarpgroupWarps) * sizeof(Scratch::Tray::sums[0]);
  const uint32_t tray = arch::shared_address(&shared.scratch.tray[warpgroup]);
  Pipe<1>& pipe = shared.visit_pipe[warpgroup];
  typename BackwardRings<Tiles>::VisitQueue::At queue_at;
  Cursor<1> at;
  OwedReport report;
  for (Visit visit; (visit = shared.visits.take_as_thread(queue_at)).index >= 0;) {
    float* sums = sums_of(args, visit, warpgroup);
    if (visit.kind == VisitKind::Last) {
      if (visit.awaited > 0) report.settle(args.visits);
      await_turn(args.visits, visit);
      pipe.full(at).arrive_expecting(bytes);
      arch::load_bytes(tray, sums, bytes, pipe.full(at));
    } else {
      pipe.full(at).arrive();
    }
    report.settle(args.visits);
    if (visit.kind == VisitKind::Middle) await_turn(args.visits, visit);
    at.advance();
    pipe.wait_until_empty(at);

    arch::fence_for_async_reads();  // here, where no maths waits for it
    if (completes(visit.kind)) {
      const int row = visit.row + Scratch::own_query(warpgroup), column = Scratch::own_panel(warpgroup) * kPanelColumns;
      arch::store_box(args.grad_query_map, {visit.batch, visit.head, row, column}, tray);
    } else if (visit.kind == VisitKind::First) {
      arch::store_bytes(sums, tray, bytes);
    } else {
      arch::add_floats(sums, tray, bytes);
    }
    arch::commit_stores();
    arch::wait_for_store_reads();
    report.owe(visit);
  }
  report.settle(args.visits);
}

template <typename Element, typename Tiles, int kValues>
__device__ __forceinline__ void fill_tray(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                          int warpgroup, Cursor<1>& at, VisitKind kind, float (&grad_query)[kValues]) {
  auto& tray = shared.scratch.tray[warpgroup];
  auto& sums = tray.sums[threadIdx.x / arch::kWarpSize % arch::kWarpgroupWarps];
  shared.visit_pipe[warpgroup].wait_until_full(at);
  if (!completes(kind)) {
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      sums[i / 4][arch::lane_index()] = {grad_query[i], grad_query[i + 1], grad_query[i + 2], grad_query[i + 3]};
    }
  } else {
    const float scale = args.scale.early * args.scale.folded;
    uint32_t pairs[kValues / 2];
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const float4 sum = kind == VisitKind::Last ? sums[i / 4][arch::lane_index()] : float4{};
      pairs[i / 2] = arch::pack<Element>((grad_query[i] + sum.x) * scale, (grad_query[i + 1] + sum.y) * scale);
      pairs[i / 2 + 1] = arch::pack<Element>((grad_query[i + 2] + sum.z) * scale, (grad_query[i + 3] + sum.w) * scale);
    }
    arch::named_barrier_sync(3 + warpgroup, arch::kWarpgroupSize);  // all have read the sums that this overwrites
    tray.rounded.write_transposed(pairs, 0, 0);
  }
  __syncwarp();
  shared.visit_pipe[warpgroup].release(at);
}

// Keeps the two warpgroups out of step, with named barriers 1 and 2. Left alone they would run in step, and the
// tensor cores would idle through both softmaxes.
template <bool kTakesTurns>
class Stagger {
  static constexpr int kThreads = kBackwardWarpgroups * arch::kWarpgroupSize;

 public:
  explicit __device__ __forceinline__ Stagger(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) pass_turn();
  }

  __device__ __forceinline__ void take_turn() const {
    if constexpr (kTakesTurns) arch::named_barrier_sync(1 + warpgroup_, kThreads);
  }
  __device__ __forceinline__ void pass_turn() const {
    if constexpr (kTakesTurns) arch::named_barrier_arrive(2 - warpgroup_, kThreads);
  }
  __device__ __forceinline__ void before_first_scores() const {
    if (!kTakesTurns && warpgroup_ == 1) arch::named_barrier_sync(1, kThreads);
  }
  __device__ __forceinline__ void after_first_softmax() const {
    if (!kTakesTurns && warpgroup_ == 0) arch::named_barrier_arrive(1, kThreads);
  }

 private:
  const int warpgroup_;
};

template <typename Element, typename Tiles>
__device__ __forceinline__ void narrow_maths(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                             int warp) {
  using Map = arch::KeysAsRows<Tiles::kQueries, arch::kWarpgroupWarps>;
  using Scratch = BackwardScratch<Tiles, Loop::Narrow>;
  // Products starve ordinary shared loads, so the statistics are asked for early, where there are registers for them.
  constexpr bool kLoadsEarly = Map::kQueries <= 16;
  const int warpgroup = warp / arch::kWarpgroupWarps;
  TileQueue::At work_at;
  Cursor<Tiles::kKeyStages> key_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  Cursor<2> write_at, read_at;
  Cursor<1> visit_at;
  const Stagger<Tiles::kTakesTurns> stagger(warpgroup);

  for (int steps; (steps = arch::uniform(shared.work.peek(work_at).steps)) >= 0; key_at.advance()) {
    auto& key = shared.key[key_at.stage()];
    auto& value = shared.value[key_at.stage()];
    const int first_key = arch::uniform(shared.work.peek(work_at).key_tile) * Tiles::kKeys + warpgroup * 64;
    const int sequence = Tiles::kIsVaried ? arch::uniform(shared.work.peek(work_at).sequence) : 0;
    float grad_key[Tiles::kHeadDim / 2], grad_value[Tiles::kValueDim / 2], grad_query[kShareQueries / 2];
    VisitKind previous_kind{}, older_kind{};
    clear(grad_key);
    clear(grad_value);
    clear(grad_query);

    const auto start_grad_query = [&] {
      shared.score_pipe.wait_until_full(read_at);
      const auto& grad_scores = shared.scratch.grad_scores[read_at.stage()];
      arch::start_product<Element, Tiles::kKeys>(
          grad_query, key.template operand<SumOver::Rows>(0, Scratch::own_panel(warpgroup)),
          grad_scores.template operand<SumOver::Columns>(Scratch::own_query(warpgroup)), false);
    };
    const auto finish_grad_query = [&] {
      arch::finish_products<0>(grad_query);
      shared.score_pipe.release(read_at);
    };

    wait_until_both_full(shared.key_pipe, key_at, shared.value_pipe, key_at);
    if (steps > 0) stagger.before_first_scores();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      park_if_long<Element>(args, step, warp, grad_key, grad_value);
      const auto& query = shared.query[query_at.stage()];
      const auto& grad_out = shared.grad_out[grad_out_at.stage()];
      float weights[Map::kValues], gradient[Map::kValues];
      shared.query_pipe.wait_until_full(query_at);
      StepSoftmax<Element, Tiles, Map> softmax(args, shared, query_at.stage(), sequence, first_key);
      const VisitKind kind = shared.visit[query_at.stage()].kind;
      stagger.take_turn();
      arch::start_product<Element, Tiles::kHeadDim>(weights, key.template operand<SumOver::Columns>(warpgroup * 64),
                                                    query.template operand<SumOver::Columns>(), false);
      // dQ finished long ago, but without this wait ptxas would add one for S.
      arch::finish_products<1>(grad_query);
      if (step >= 2) fill_tray<Element>(args, shared, warpgroup, visit_at, older_kind, grad_query);
      LaneValues<Map> bias = softmax.exponent_bias();
      shared.grad_out_pipe.wait_until_full(grad_out_at);
      arch::start_product<Element, Tiles::kValueDim>(gradient, value.template operand<SumOver::Columns>(warpgroup * 64),
                                                     grad_out.template operand<SumOver::Columns>(), false);
      stagger.pass_turn();

      uint32_t rounded_weights[Map::kValues / 2], grad_scores[Map::kValues / 2];
      if constexpr (Tiles::kFlavour == Flavour::Full) {
        softmax.run_full(weights, gradient, rounded_weights, grad_scores);
      } else {
        arch::finish_products<1>(weights);
        softmax.ready_scores(weights);
        softmax.weigh(weights, kLoadsEarly ? bias : softmax.exponent_bias());
        arch::pin(weights);
        const LaneValues<Map> delta = softmax.delta();
        arch::finish_products<0>(gradient);
        to_score_gradient<Map>(gradient, weights, kLoadsEarly ? delta : softmax.delta());
        arch::to_operand<Element>(weights, rounded_weights);
        arch::to_operand<Element>(gradient, grad_scores);
      }
      arch::pin(rounded_weights);
      arch::pin(grad_scores);

      const auto run_gradients = [&]<bool kHasPrevious>() {
        stagger.take_turn();
        arch::start_product<Element, Tiles::kQueries>(grad_value, rounded_weights,
                                                      grad_out.template operand<SumOver::Rows>(), true);
        arch::start_product<Element, Tiles::kQueries>(grad_key, grad_scores, query.template operand<SumOver::Rows>(),
                                                      true);
        if constexpr (kHasPrevious) start_grad_query();
        stagger.pass_turn();
        shared.score_pipe.wait_until_empty(write_at);
        shared.scratch.grad_scores[write_at.stage()].write_transposed(grad_scores, 0, warpgroup);
        arch::fence_for_async_reads();
        __syncwarp();
        shared.score_pipe.full(write_at).arrive_as_warp();
        write_at.advance();
        softmax.add_bias_gradient(grad_scores);
        arch::finish_products<kHasPrevious>(grad_value, grad_key);
        shared.grad_out_pipe.release(grad_out_at);
        shared.query_pipe.release(query_at);
      };
      if (step == 0) {
        stagger.after_first_softmax();
        run_gradients.template operator()<false>();
        clear(grad_query);  // or its registers would stay reserved through the softmax
      } else {
        run_gradients.template operator()<true>();
        finish_grad_query();
      }
      older_kind = previous_kind;
      previous_kind = VisitKind(arch::uniform(int(kind)));
    }

    // dV and then dK leave through this warp's own rows of V, between the last two shares of dQ.
    if (steps >= 2) fill_tray<Element>(args, shared, warpgroup, visit_at, older_kind, grad_query);
    const BackwardWork work = shared.work.take_as_warp(work_at);
    const bool has_sums = complete_sums<Element>(args, work, warp, grad_key, grad_value);
    const auto store = [&](const auto& pairs, const arch::TensorMap& map) {
      const auto& own = shared.sequences.get(work.sequence, args.tiles);
      const int row = args.tiles.key_row(own) + work.key_tile * Tiles::kKeys + warp * 16;
      if (has_sums) value.store_through(warp * 16, pairs, map, own.key_batch, work.kv_head, row);
    };
    uint32_t value_pairs[Tiles::kValueDim / 4], key_pairs[Tiles::kHeadDim / 4];
    round_grad_value<Element, Tiles::kFlavour>(grad_value, args.dropout, value_pairs);
    round_scaled<Element>(grad_key, args.scale, key_pairs);
    store(value_pairs, args.grad_value_map);
    if (steps >= 1) {
      start_grad_query();
      finish_grad_query();
    } else {
      clear(grad_query);
    }
    shared.key_pipe.empty(key_at).arrive_as_warp();
    arch::wait_for_store_reads();
    __syncwarp();
    store(key_pairs, args.grad_key_map);
    if (steps >= 1) fill_tray<Element>(args, shared, warpgroup, visit_at, previous_kind, grad_query);
    arch::wait_for_store_reads();
    __syncwarp();
    shared.value_pipe.empty(key_at).arrive_as_warp();
  }
}

}  // namespace attnmux::hopper
