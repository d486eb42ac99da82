// The whole of backward in one kernel, for small heads whose keys fit one tile. No query block then meets another tile,
// so dQ needs no sums in memory, and its statistics are worked out where they are used, with no pass before.
//
// Such a call is bound by memory. A block is one warpgroup, and two share an SM. It takes KV heads at a fixed stride,
// and for each steps through the query blocks of its GQA group. One of its threads loads two steps ahead.
//
// Shared memory: two stages of K and V, two of Q, O and dO, and P and dS, transposed, for the MMAs that sum over
// queries.
//
// Barriers: a step's tiles land on its stage's barrier, with K and V if it is a head's first. The block meets once P
// and dS are written, and again when the step is done with its stage.
#pragma once

#include "arch/fragment_store.cuh"
#include "hopper/backward/few_keys_step.cuh"
#include "hopper/backward/key_sums.cuh"
#include "hopper/host.h"

namespace attnmux::hopper {

template <typename Tiles>
struct FewKeysStorage {
  using KeyTile = SharedTile<Tiles::kKeys, Tiles::kHeadDim>;
  using QueryTile = SharedTile<kShareQueries, Tiles::kHeadDim>;

  KeyTile key[2], value[2];
  QueryTile query[2], out[2], grad_out[2];
  SharedTile<Tiles::kKeys, kShareQueries> weights, grad_scores;
  arch::Barrier full[2];

  __device__ __forceinline__ void load(const FewKeysArguments& args, const FewKeysPlace& step, int stage) {
    if (!step.exists(args)) return;
    const int batch = step.batch(args), head = step.head(args);
    full[stage].arrive_expecting(3 * QueryTile::kBytes + (step.opens_head() ? 2 * KeyTile::kBytes : 0));
    if (step.opens_head()) {
      key[step.key_stage].load(args.key_map, batch, step.kv_head(args), 0, full[stage]);
      value[step.key_stage].load(args.value_map, batch, step.kv_head(args), 0, full[stage]);
    }
    query[stage].load(args.query_map, batch, head, step.first_query, full[stage]);
    out[stage].load(args.out_map, batch, head, step.first_query, full[stage]);
    grad_out[stage].load(args.grad_out_map, batch, head, step.first_query, full[stage]);
  }
};

template <typename Element, typename Tiles>
__global__ void __launch_bounds__(arch::kWarpgroupSize, Tiles::kBlocks)
    few_keys_backward_kernel(const __grid_constant__ FewKeysArguments args) {
  static_assert(Tiles::kHeadDim == kPanelColumns && Tiles::kValueDim == kPanelColumns);
  using Map = FewKeysMap;
  using Rows = FewKeysRows<Tiles::kHasFeatures>;
  auto& shared = shared_storage<FewKeysStorage<Tiles>>();
  const int warp = arch::warp_index();
  const auto in_one_thread = [&](auto action) {
    if (warp == 0 && arch::is_elected()) action();
    __syncwarp();
  };
  FewKeysPlace step{int(blockIdx.x)};
  in_one_thread([&] {
    for (arch::Barrier& full : shared.full) full.init(1);
    arch::fence_for_async_reads();
    shared.load(args, step, 0);
    shared.load(args, step.next(args), 1);
  });
  if constexpr (Tiles::kHasFeatures) arch::wait_for_previous_kernel();
  Rows upcoming(args, step);
  __syncthreads();

  float grad_key[Tiles::kKeys / 2], grad_value[Tiles::kKeys / 2];  // transposed
  clear(grad_key);
  clear(grad_value);
#pragma unroll 1
  for (Cursor<2> at; step.exists(args); at.advance()) {
    const FewKeysPlace next = step.next(args);
    const Rows rows = upcoming;
    upcoming = {args, next};
    const auto &key = shared.key[step.key_stage], &value = shared.value[step.key_stage];
    const auto &query = shared.query[at.stage()], &grad_out = shared.grad_out[at.stage()];
    float weights[Map::kValues], gradient[Map::kValues];

    // S = Q K^T and dP = dO V^T
    shared.full[at.stage()].wait(at.parity());
    arch::start_mma<Element, Tiles::kHeadDim>(weights, query.template operand<SumOver::Columns>(),
                                              key.template operand<SumOver::Columns>(), false);
    arch::start_mma<Element, Tiles::kValueDim>(gradient, grad_out.template operand<SumOver::Columns>(),
                                               value.template operand<SumOver::Columns>(), false);

    // P = exp(S - LSE), and dS = P (dP - delta)
    uint32_t rounded_weights[Map::kValues / 2], grad_scores[Map::kValues / 2];
    StepSoftmax<Element, Tiles, Map, FewKeysStep<Element, Tiles>> softmax(
        {args, step, rows, shared.out[at.stage()], grad_out});
    softmax.run(weights, gradient, rounded_weights, grad_scores);
    softmax.add_bias_gradient(grad_scores);
    shared.weights.write_transposed(rounded_weights, 0, 0);
    shared.grad_scores.write_transposed(grad_scores, 0, 0);
    arch::fence_for_async_reads();
    __syncthreads();

    // dQ = dS K, dV^T += dO^T P and dK^T += Q^T dS
    float grad_query[Tiles::kHeadDim / 2];
    arch::start_mma<Element, Tiles::kKeys>(grad_query, grad_scores, key.template operand<SumOver::Rows>(), false);
    arch::start_mma<Element, kShareQueries>(grad_value, grad_out.template operand<SumOver::Rows>(),
                                            shared.weights.template operand<SumOver::Columns>(), !step.opens_head());
    arch::start_mma<Element, kShareQueries>(grad_key, query.template operand<SumOver::Rows>(),
                                            shared.grad_scores.template operand<SumOver::Columns>(),
                                            !step.opens_head());
    arch::wait_for_mmas<0>(grad_query, grad_value, grad_key);
    __syncthreads();
    in_one_thread([&] { shared.load(args, next.next(args), at.stage()); });

    const int batch = step.batch(args), kv_head = step.kv_head(args);
    uint32_t query_pairs[Tiles::kHeadDim / 4];
    round_scaled<Element>(grad_query, args.scale, query_pairs);
    arch::store_rows(query_pairs,
                     arch::Corner::of(args.grad_query, batch, step.head(args), step.first_query + warp * 16));
    if (next.opens_head()) {
      uint32_t pairs[Tiles::kKeys / 4];
      round_grad_value<Element, Tiles::kFeatureSet>(grad_value, args.dropout, pairs);
      arch::store_rows_transposed(pairs, arch::Corner::of(args.grad_value, batch, kv_head, 0, warp * 16));
      round_scaled<Element>(grad_key, args.scale, pairs);
      arch::store_rows_transposed(pairs, arch::Corner::of(args.grad_key, batch, kv_head, 0, warp * 16));
    }
    step = next;
  }
}

// Only KV heads run side by side here, so many steps for few of them are left to the main kernel, which cuts them up.
template <typename Element>
bool suits_few_keys_kernel(const ForwardParams& params, const Launch& launch) {
  constexpr int kFewSteps = 4;
  const TensorView &query = params.query, &key = params.key;
  const int64_t steps = int64_t(ceil_div(query.length, kShareQueries)) * (query.heads / key.heads);
  const bool fills_chip = 4 * int64_t(key.batch) * key.heads >= 3 * device_facts(launch.device).multiprocessors;
  return has_few_keys(params) && steps * kShareQueries <= kLongestSum<Element> && (steps <= kFewSteps || fills_chip);
}

template <typename Element, typename Tiles>
void launch_few_keys_backward(const BackwardParams& params, const Launch& launch) {
  const ForwardParams& forward = params.forward;
  const TensorView& key = forward.key;
  FewKeysArguments args{tensor_map(forward.query, kShareQueries, false),
                        tensor_map(key, Tiles::kKeys, false),
                        tensor_map(forward.value, Tiles::kKeys, false),
                        tensor_map(forward.out, kShareQueries, false),
                        tensor_map(params.grad_out, kShareQueries, false),
                        params.grad_query,
                        params.grad_key,
                        params.grad_value,
                        forward.stats,
                        params.grad_lse,
                        params.deltas,
                        forward.band,
                        score_scale(forward),
                        forward.query.heads / key.heads};
  const int blocks = smaller(key.batch * key.heads, device_facts(launch.device).multiprocessors * Tiles::kBlocks);
  if constexpr (Tiles::kHasFeatures) {
    const int64_t waves = ceil_div(key.batch * key.heads, blocks);
    args.changes = ScoreChanges::of(forward, MaskTable::in_place(forward.features.mask));
    if (pays_for_pass(args.changes.mask, waves * args.group * ceil_div(forward.band.queries, kShareQueries)))
      args.changes.table = forward_mask_table(forward, kShareQueries, Tiles::kKeys, launch);
    args.bias = copy_shared_bias<Element, FewKeysBiasLayout>(forward, args.changes.table, &params, launch);
    args.dropout = forward.features.dropout;
  }
  const bool has_pass = args.changes.table.had_pass() || args.bias.values != nullptr || args.bias.gradient != nullptr;
  launch_kernel<few_keys_backward_kernel<Element, Tiles>>(
      {blocks, arch::kWarpgroupSize, sizeof(FewKeysStorage<Tiles>), has_pass}, launch, args);
  if constexpr (Tiles::kHasFeatures) finish_mask_gradient<Element, FewKeysBiasLayout>(args.bias, params, launch);
}

}  // namespace attnmux::hopper
