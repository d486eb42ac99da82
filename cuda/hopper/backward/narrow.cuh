// Backward's consumers for head dims up to 128. Each warpgroup owns 64 of the tile's keys, with their dK and dV.
//
// S and dP are computed with keys as rows, so P and dS are already the register operands of dV and dK. Only dS passes
// through shared memory, for dQ, which sums over both warpgroups' keys. dQ runs one step behind, so the warpgroups
// need not meet, and one's softmax runs under the other's MMAs. A step is:
//   start S; hand the dQ of two steps ago to the dQ writer; start dP; softmax;
//   start dV, dK and the previous step's dQ; share dS while they run.
#pragma once

#include "hopper/backward/grad_query.cuh"
#include "hopper/backward/key_sums.cuh"
#include "hopper/backward/softmax.cuh"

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

  // Between a warpgroup and its dQ writer: its share of dQ on the way out, or on a last turn the sums on the way in,
  // and then the rounded result.
  union DqStaging {
    float4 sums[arch::kWarpgroupWarps][kShareQueries / 8][arch::kWarpSize];  // a warp has 16 columns
    SharedTile<kShareQueries, kPanelColumns> rounded;
  };

  SharedTile<Tiles::kQueries, Tiles::kKeys> grad_scores[2];  // a panel from each warpgroup
  DqStaging staging[kBackwardWarpgroups];
};

template <typename Tiles>
__device__ __forceinline__ void narrow_dq_writer(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                                 int warpgroup) {
  using Scratch = BackwardScratch<Tiles, Loop::Narrow>;
  // dQ's traffic is what fills L2's bandwidth, so the columns past the head dim stay behind.
  const int columns = args.grad_query.width - Scratch::own_panel(warpgroup) * kPanelColumns;
  const int bytes =
      smaller(ceil_div(larger(columns, 1), 16), arch::kWarpgroupWarps) * sizeof(Scratch::DqStaging::sums[0]);
  const uint32_t staging = arch::shared_address(&shared.scratch.staging[warpgroup]);
  Pipe<1>& pipe = shared.turn_pipe[warpgroup];
  typename BackwardRings<Tiles>::TurnQueue::At queue_at;
  Cursor<1> at;
  PendingRelease pending;
  for (DqTurn turn; (turn = shared.turns.take_as_thread(queue_at)).index >= 0;) {
    float* sums = sums_of(args, turn, warpgroup);
    if (turn.kind == TurnKind::Last) {
      if (turn.awaited > 0) pending.release(args.semaphores);
      await_turn(args.semaphores, turn);
      pipe.full(at).arrive_expecting(bytes);
      arch::load_bytes(staging, sums, bytes, pipe.full(at));
    } else {
      pipe.full(at).arrive();
    }
    pending.release(args.semaphores);
    if (turn.kind == TurnKind::Middle) await_turn(args.semaphores, turn);
    at.advance();
    pipe.wait_until_empty(at);

    arch::fence_for_async_reads();  // here, where no consumer waits for it
    if (completes(turn.kind)) {
      const int row = turn.row + Scratch::own_query(warpgroup), column = Scratch::own_panel(warpgroup) * kPanelColumns;
      arch::store_box(args.grad_query_map, {turn.batch, turn.head, row, column}, staging);
    } else if (turn.kind == TurnKind::First) {
      arch::store_bytes(sums, staging, bytes);
    } else {
      arch::add_floats(sums, staging, bytes);
    }
    arch::commit_stores();
    arch::wait_for_store_reads();
    pending.defer(turn);
  }
  pending.release(args.semaphores);
}

template <typename Element, typename Tiles, int kValues>
__device__ __forceinline__ void stage_grad_query(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                                 int warpgroup, Cursor<1>& at, TurnKind kind,
                                                 float (&grad_query)[kValues]) {
  auto& staging = shared.scratch.staging[warpgroup];
  auto& sums = staging.sums[threadIdx.x / arch::kWarpSize % arch::kWarpgroupWarps];
  shared.turn_pipe[warpgroup].wait_until_full(at);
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
      const float4 sum = kind == TurnKind::Last ? sums[i / 4][arch::lane_index()] : float4{};
      pairs[i / 2] = arch::pack<Element>((grad_query[i] + sum.x) * scale, (grad_query[i + 1] + sum.y) * scale);
      pairs[i / 2 + 1] = arch::pack<Element>((grad_query[i + 2] + sum.z) * scale, (grad_query[i + 3] + sum.w) * scale);
    }
    arch::named_barrier_sync(3 + warpgroup, arch::kWarpgroupSize);  // all have read the sums that this overwrites
    staging.rounded.write_transposed(pairs, 0, 0);
  }
  __syncwarp();
  shared.turn_pipe[warpgroup].release(at);
}

// Keeps the two warpgroups out of step, with named barriers 1 and 2. This is FlashAttention-3's ping-pong. Left alone
// they would run in step, and the tensor cores would idle through both softmaxes.
template <bool kPingPongs>
class PingPong {
  static constexpr int kThreads = kBackwardWarpgroups * arch::kWarpgroupSize;

 public:
  explicit __device__ __forceinline__ PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }

  __device__ __forceinline__ void wait() const {
    if constexpr (kPingPongs) arch::named_barrier_sync(1 + warpgroup_, kThreads);
  }
  __device__ __forceinline__ void pass() const {
    if constexpr (kPingPongs) arch::named_barrier_arrive(2 - warpgroup_, kThreads);
  }
  __device__ __forceinline__ void before_first_scores() const {
    if (!kPingPongs && warpgroup_ == 1) arch::named_barrier_sync(1, kThreads);
  }
  __device__ __forceinline__ void after_first_softmax() const {
    if (!kPingPongs && warpgroup_ == 0) arch::named_barrier_arrive(1, kThreads);
  }

 private:
  const int warpgroup_;
};

template <typename Element, typename Tiles>
__device__ __forceinline__ void narrow_consumer(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                                int warp) {
  using Map = arch::KeysAsRows<Tiles::kQueries, arch::kWarpgroupWarps>;
  using Scratch = BackwardScratch<Tiles, Loop::Narrow>;
  // MMAs starve ordinary shared loads, so the statistics are asked for early, where there are registers for them.
  constexpr bool kLoadsEarly = Map::kQueries <= 16;
  const int warpgroup = warp / arch::kWarpgroupWarps;
  KeyTileFrame<Element, Tiles> tile(args, shared, warp);
  Cursor<Tiles::kKeyStages> key_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  Cursor<2> write_at, read_at;
  Cursor<1> turn_at;
  const PingPong<Tiles::kPingPongs> ping_pong(warpgroup);

  for (; tile.open(); key_at.advance()) {
    auto& key = shared.key[key_at.stage()];
    auto& value = shared.value[key_at.stage()];
    const int steps = tile.steps();
    float grad_key[Tiles::kHeadDim / 2], grad_value[Tiles::kValueDim / 2], grad_query[kShareQueries / 2];
    TurnKind previous_kind{}, older_kind{};
    clear(grad_key);
    clear(grad_value);
    clear(grad_query);

    const auto start_grad_query = [&] {
      shared.score_pipe.wait_until_full(read_at);
      const auto& grad_scores = shared.scratch.grad_scores[read_at.stage()];
      arch::start_mma<Element, Tiles::kKeys>(
          grad_query, key.template operand<SumOver::Rows>(0, Scratch::own_panel(warpgroup)),
          grad_scores.template operand<SumOver::Columns>(Scratch::own_query(warpgroup)), false);
    };
    const auto finish_grad_query = [&] {
      arch::wait_for_mmas<0>(grad_query);
      shared.score_pipe.release(read_at);
    };

    wait_until_both_full(shared.key_pipe, key_at, shared.value_pipe, key_at);
    if (steps > 0) ping_pong.before_first_scores();
    const auto run_step = [&](int step) {
      const auto& query = shared.query[query_at.stage()];
      const auto& grad_out = shared.grad_out[grad_out_at.stage()];
      float weights[Map::kValues], gradient[Map::kValues];
      shared.query_pipe.wait_until_full(query_at);
      int first_key = tile.first_key() + warpgroup * 64;
      if constexpr (Tiles::kFeatureSet == FeatureSet::Full) first_key = arch::not_hoisted(first_key);
      RingSoftmax<Element, Tiles, Map> softmax({args, shared, int(query_at.stage()), tile.sequence(), first_key});
      const TurnKind kind = shared.turn[query_at.stage()].kind;

      // S^T = K Q^T
      ping_pong.wait();
      arch::start_mma<Element, Tiles::kHeadDim>(weights, key.template operand<SumOver::Columns>(warpgroup * 64),
                                                query.template operand<SumOver::Columns>(), false);
      // dQ finished long ago, but without this wait ptxas would add one for S.
      arch::wait_for_mmas<1>(grad_query);
      if (step >= 2) stage_grad_query<Element>(args, shared, warpgroup, turn_at, older_kind, grad_query);
      LaneValues<Map> bias = softmax.exponent_bias();

      // dP^T = V dO^T
      shared.grad_out_pipe.wait_until_full(grad_out_at);
      arch::start_mma<Element, Tiles::kValueDim>(gradient, value.template operand<SumOver::Columns>(warpgroup * 64),
                                                 grad_out.template operand<SumOver::Columns>(), false);
      ping_pong.pass();

      // P = exp(S - LSE), and dS = P (dP - delta)
      uint32_t rounded_weights[Map::kValues / 2], grad_scores[Map::kValues / 2];
      if constexpr (Tiles::kFeatureSet == FeatureSet::Full) {
        softmax.run(weights, gradient, rounded_weights, grad_scores);
      } else {
        arch::wait_for_mmas<1>(weights);
        softmax.ready_scores(weights);
        softmax.exponentiate(weights, kLoadsEarly ? bias : softmax.exponent_bias());
        arch::pin(weights);
        const LaneValues<Map> delta = softmax.delta();
        arch::wait_for_mmas<0>(gradient);
        to_score_gradient<Map>(gradient, weights, kLoadsEarly ? delta : softmax.delta());
        arch::to_operand<Element>(weights, rounded_weights);
        arch::to_operand<Element>(gradient, grad_scores);
      }
      arch::pin(rounded_weights);
      arch::pin(grad_scores);

      // dV += P^T dO, dK += dS^T Q, and the previous step's dQ = dS K
      const auto run_gradients = [&]<bool kHasPrevious>() {
        ping_pong.wait();
        arch::start_mma<Element, Tiles::kQueries>(grad_value, rounded_weights,
                                                  grad_out.template operand<SumOver::Rows>(), true);
        arch::start_mma<Element, Tiles::kQueries>(grad_key, grad_scores, query.template operand<SumOver::Rows>(), true);
        if constexpr (kHasPrevious) start_grad_query();
        ping_pong.pass();
        shared.score_pipe.wait_until_empty(write_at);
        shared.scratch.grad_scores[write_at.stage()].write_transposed(grad_scores, 0, warpgroup);
        arch::fence_for_async_reads();
        __syncwarp();
        shared.score_pipe.full(write_at).arrive_as_warp();
        write_at.advance();
        softmax.add_bias_gradient(grad_scores);
        arch::wait_for_mmas<kHasPrevious>(grad_value, grad_key);
        shared.grad_out_pipe.release(grad_out_at);
        shared.query_pipe.release(query_at);
      };
      if (step == 0) {
        ping_pong.after_first_softmax();
        run_gradients.template operator()<false>();
        clear(grad_query);  // or its registers would stay reserved through the softmax
      } else {
        run_gradients.template operator()<true>();
        finish_grad_query();
      }
      older_kind = previous_kind;
      previous_kind = TurnKind(arch::uniform(int(kind)));
    };
    tile.run_steps(run_step, grad_key, grad_value);

    // dV and then dK leave through this warp's own rows of V, between the last two shares of dQ.
    if (steps >= 2) stage_grad_query<Element>(args, shared, warpgroup, turn_at, older_kind, grad_query);
    const bool has_sums = tile.close(grad_key, grad_value);
    const auto store = [&](const auto& pairs, const arch::TensorMap& map) {
      const arch::BoxStart at = tile.place_of(warp * 16);
      if (has_sums) value.store_through(warp * 16, pairs, map, at.batch, at.head, at.row);
    };
    uint32_t value_pairs[Tiles::kValueDim / 4], key_pairs[Tiles::kHeadDim / 4];
    round_grad_value<Element, Tiles::kFeatureSet>(grad_value, args.dropout, value_pairs);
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
    if (steps >= 1) stage_grad_query<Element>(args, shared, warpgroup, turn_at, previous_kind, grad_query);
    arch::wait_for_store_reads();
    __syncwarp();
    shared.value_pipe.empty(key_at).arrive_as_warp();
  }
}

}  // namespace attnmux::hopper
