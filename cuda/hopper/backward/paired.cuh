// Backward's consumers when both head dims are above 128. One SM has registers for the dK and dV of only 64 to 80 such
// keys, and with so few, adding dQ would take all that L2 can do. So a pair of blocks takes the tile, 64 keys each.
// They share each load of Q and dO, trade their dS, and each makes half of dQ's columns from all 128 keys.
//
// A block's warpgroups each have their own MMAs, and nothing but their pipes keeps them in step:
//   the first    S, P and dV. It leaves P in shared memory, unrounded.
//   the second   dP, dS and dK. It leaves dS in both blocks.
//   the third    dQ, transposed, a panel at a time (direct.cuh)
// S and dP are computed with keys as rows, so P and dS are already the register operands of dV and dK.
#pragma once

#include "hopper/backward/direct.cuh"
#include "hopper/backward/key_sums.cuh"
#include "hopper/backward/softmax.cuh"

namespace attnmux::hopper {

using PairedMap = arch::KeysAsRows<kShareQueries, arch::kWarpgroupWarps>;

template <typename Tiles>
struct BackwardScratch<Tiles, Loop::Paired> {
  static constexpr int kOwnPanels = 2;  // of dQ; of three, the second block has one
  static __device__ __forceinline__ int first_panel() { return arch::rank_in_pair() * kOwnPanels; }

  SharedTile<Tiles::kBlockKeys, kOwnPanels * kPanelColumns, true> peer_key[Tiles::kKeyStages];  // travels with K
  SharedTile<Tiles::kBlockKeys, Tiles::kQueries, true> own_grad_scores[2], peer_grad_scores[2];
  float4 factors[PairedMap::kValues / 4][arch::kWarpgroupSize];  // of dS, in register order
};

// In the three loops, `warp` counts inside its warpgroup.
template <typename Element, typename Tiles>
__device__ __forceinline__ void paired_grad_query(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                                  int warp) {
  using Scratch = BackwardScratch<Tiles, Loop::Paired>;
  const Scratch& scratch = shared.scratch;
  const int panels = smaller(Tiles::kHeadDim / kPanelColumns - Scratch::first_panel(), Scratch::kOwnPanels);
  TileQueue::At work_at;
  typename BackwardRings<Tiles>::TurnQueue::At queue_at;
  Cursor<Tiles::kKeyStages> key_at;
  Cursor<2> score_at;
  Cursor<2> turn_at;
  for (int steps; (steps = shared.work.take_as_warp(work_at).steps) >= 0; shared.key_pipe.release(key_at)) {
    shared.key_pipe.wait_until_full(key_at);
#pragma unroll 1
    for (; steps > 0; --steps) {
      shared.score_pipe.wait_until_full(score_at);
#pragma unroll 1
      for (int own = 0; own < panels; ++own) {
        // dQ^T = K^T dS^T, over both blocks' keys
        const int panel = Scratch::first_panel() + own;
        float share[kShareQueries / 2];
        const auto start = [&](const auto& keys, const auto& grad_scores, bool accumulate) {
          arch::start_mma<Element, Tiles::kBlockKeys>(
              share, keys, grad_scores[score_at.stage()].template operand<SumOver::Rows>(), accumulate);
        };
        start(shared.key[key_at.stage()].template operand<SumOver::Rows>(0, panel), scratch.own_grad_scores, false);
        start(scratch.peer_key[key_at.stage()].template operand<SumOver::Rows>(0, own), scratch.peer_grad_scores, true);
        shared.turn_pipe[0].wait_until_full(turn_at);
        const DqTurn& turn = shared.turns.peek(queue_at);
        arch::wait_for_mmas<0>(share);
        if (own == panels - 1) shared.score_pipe.release_in_pair(score_at);
        const int column = panel * kPanelColumns + warp * 16;
        if (column < args.grad_query.width) send_grad_query<Element>(args, turn, panel * kShareSums, 0, column, share);
        __syncwarp();
      }
      shared.turn_pipe[0].release(turn_at);
      shared.turns.drop_as_warp(queue_at);
    }
  }
}

// Starts a step's part of dK or dV. ptxas holds each instruction to the registers that the launch gives a thread,
// whatever it has since, so 256 columns go in halves.
template <typename Element, int kValues, int kPairs, typename Tile>
__device__ __forceinline__ void start_adding(float (&sums)[kValues], uint32_t (&left)[kPairs], const Tile& right) {
  constexpr int kAtOnce = kValues > 96 ? kValues / 2 : kValues;
#pragma unroll
  for (int first = 0; first < kValues; first += kAtOnce) {
    arch::start_mma<Element, 4 * kPairs>(reinterpret_cast<float (&)[kAtOnce]>(sums[first]), left,
                                         right.template operand<SumOver::Rows>(0, 2 * first / kPanelColumns), true);
  }
}

// The life of a warpgroup that sums dK or dV. `run_step` adds one step, from this block's K or V.
template <typename Element, int kColumns, typename Tiles, typename Tile, typename Step, typename Round>
__device__ __forceinline__ void sum_key_tiles(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                              int tile_warp, Pipe<Tiles::kKeyStages>& pipe, const Tile* tiles,
                                              const TensorView& result, Step run_step, Round round) {
  Cursor<Tiles::kKeyStages> at;
  for (KeyTileFrame<Element, Tiles> tile(args, shared, tile_warp); tile.open();) {
    float sums[kColumns / 2];
    clear(sums);
    pipe.wait_until_full(at);
    tile.run_steps([&](int) { run_step(sums, tiles[at.stage()].template operand<SumOver::Columns>(), tile); }, sums);
    pipe.release(at);

    if (!tile.close(sums)) continue;
    uint32_t pairs[kColumns / 4];
    round(sums, pairs);
    arch::store_rows(pairs, tile.corner_of(result, tile_warp % arch::kWarpgroupWarps * 16));
  }
}

template <typename Element, typename Tiles>
__device__ __forceinline__ void paired_grad_value(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                                  int warp) {
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  Cursor<1> factor_at;
  const auto run_step = [&](auto& grad_value, const auto& keys, const auto& tile) {
    // S^T = K Q^T, and P = exp(S - LSE)
    float scores[PairedMap::kValues];
    uint32_t weights[PairedMap::kValues / 2];
    shared.query_pipe.wait_until_full(query_at);
    RingSoftmax<Element, Tiles, PairedMap> softmax(
        {args, shared, int(query_at.stage()), tile.sequence(), tile.first_key()});
    arch::start_mma<Element, Tiles::kHeadDim>(
        scores, keys, shared.query[query_at.stage()].template operand<SumOver::Columns>(), false);
    softmax.to_weights_and_factors(scores, weights);
    query_at.advance();

    // dV += P^T dO, while P goes to the second warpgroup
    shared.grad_out_pipe.wait_until_full(grad_out_at);
    start_adding<Element>(grad_value, weights, shared.grad_out[grad_out_at.stage()]);
    shared.factor_pipe.wait_until_empty(factor_at);
#pragma unroll
    for (int i = 0; i < PairedMap::kValues; i += 4) {
      shared.scratch.factors[i / 4][threadIdx.x % arch::kWarpgroupSize] = {scores[i], scores[i + 1], scores[i + 2],
                                                                           scores[i + 3]};
    }
    __syncwarp();
    shared.factor_pipe.full(factor_at).arrive_as_warp();
    factor_at.advance();
    arch::wait_for_mmas<0>(grad_value);
    shared.grad_out_pipe.release_in_pair(grad_out_at);
  };
  sum_key_tiles<Element, Tiles::kValueDim>(args, shared, arch::rank_in_pair() * kBackwardWarps + warp, shared.key_pipe,
                                           shared.key, args.grad_value, run_step, [&](auto& sums, auto& pairs) {
                                             round_grad_value<Element, Tiles::kFeatureSet>(sums, args.dropout, pairs);
                                           });
}

// Only this warpgroup releases Q: by the time that it has P, the first is done with Q.
template <typename Element, typename Tiles>
__device__ __forceinline__ void paired_grad_key(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                                int warp) {
  auto& scratch = shared.scratch;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  Cursor<1> factor_at;
  Cursor<2> score_at;
  const auto run_step = [&](auto& grad_key, const auto& values, const auto&) {
    // dP^T = V dO^T
    float gradient[PairedMap::kValues];
    uint32_t grad_scores[PairedMap::kValues / 2];
    shared.grad_out_pipe.wait_until_full(grad_out_at);
    arch::start_mma<Element, Tiles::kValueDim>(
        gradient, values, shared.grad_out[grad_out_at.stage()].template operand<SumOver::Columns>(), false);
    arch::wait_for_mmas<0>(gradient);
    shared.grad_out_pipe.release_in_pair(grad_out_at);

    // dS = P (dP - delta)
    wait_until_both_full(shared.query_pipe, query_at, shared.factor_pipe, factor_at);
    const LaneValues<PairedMap> delta(shared.block[query_at.stage()].delta, 0);
#pragma unroll
    for (int first = 0; first < PairedMap::kValues; first += 4) {
      const float4 vector = scratch.factors[first / 4][threadIdx.x % arch::kWarpgroupSize];
      const float factors[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        gradient[i] = score_gradient<Tiles::kFeatureSet>(gradient[i], factors[i - first], args.dropout.keep_scale,
                                                         delta.of_slot[PairedMap::query_slot(i)]);
      }
    }
    arch::to_operand<Element>(gradient, grad_scores);
    arch::pin(grad_scores);
    shared.factor_pipe.release(factor_at);

    // dK += dS^T Q, while dS goes to both blocks
    start_adding<Element>(grad_key, grad_scores, shared.query[query_at.stage()]);
    shared.score_pipe.wait_until_empty(score_at);
    scratch.own_grad_scores[score_at.stage()].write_and_share(
        warp * 16, grad_scores, scratch.peer_grad_scores[score_at.stage()], shared.score_pipe.full(score_at));
    score_at.advance();
    arch::wait_for_mmas<0>(grad_key);
    shared.query_pipe.release_in_pair(query_at);
  };
  sum_key_tiles<Element, Tiles::kHeadDim>(
      args, shared, arch::rank_in_pair() * kBackwardWarps + arch::kWarpgroupWarps + warp, shared.value_pipe,
      shared.value, args.grad_key, run_step,
      [&](auto& sums, auto& pairs) { round_scaled<Element>(sums, args.scale, pairs); });
  shared.score_pipe.wait_until_all_empty(score_at);
}

template <typename Element, typename Tiles>
__device__ __forceinline__ void paired_consumer(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                                int warp) {
  static_assert(Tiles::kQueries == kShareQueries && Tiles::kBlockKeys == 64 && Tiles::kHeadDim >= Tiles::kValueDim);
  const int warpgroup = warp / arch::kWarpgroupWarps, own_warp = warp % arch::kWarpgroupWarps;
  if (warpgroup == 0) {
    arch::grow_registers<Tiles::kPairedRegisters.grad_value>();
    paired_grad_value<Element>(args, shared, own_warp);
  } else if (warpgroup == 1) {
    arch::grow_registers<Tiles::kPairedRegisters.grad_key>();
    paired_grad_key<Element>(args, shared, own_warp);
  } else {
    arch::shrink_registers<Tiles::kPairedRegisters.grad_query>();
    paired_grad_query<Element>(args, shared, own_warp);
  }
}

}  // namespace attnmux::hopper
