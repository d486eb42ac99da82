// A step of backward_few_keys.cuh: which queries it takes, and its way from S and dP to P and dS.
#pragma once

#include "arch/fragment_map.cuh"
#include "hopper/backward_rings.cuh"

namespace attnmux::hopper {

using FewKeysMap = arch::QueriesAsRows<kFewKeys, arch::kWarpgroupWarps>;
using FewKeysBiasLayout = BiasLayout<FewKeysMap, kShareQueries, kFewKeys, false>;

struct FewKeysArguments {
  arch::TensorMap query_map, key_map, value_map, out_map, grad_out_map;
  TensorView grad_query, grad_key, grad_value;
  const RowStats* stats;
  const float* grad_lse;
  float* deltas;
  Band band;
  ScoreScale scale;
  int group;  // query heads for each KV head
  ScoreChanges changes;
  SharedBias bias;
  Dropout dropout;
};

// A step of one thread block.
struct FewKeysStep {
  int flat_kv_head;  // counted across the batch
  int head_in_group = 0, first_query = 0;
  int key_stage = 0;

  __device__ __forceinline__ bool exists(const FewKeysArguments& args) const {
    return flat_kv_head < args.grad_key.batch * args.grad_key.heads;
  }
  __device__ __forceinline__ bool opens_head() const { return head_in_group == 0 && first_query == 0; }
  __device__ __forceinline__ int batch(const FewKeysArguments& args) const {
    return unsigned(flat_kv_head) / args.grad_key.heads;
  }
  __device__ __forceinline__ int kv_head(const FewKeysArguments& args) const {
    return unsigned(flat_kv_head) % args.grad_key.heads;
  }
  __device__ __forceinline__ int head(const FewKeysArguments& args) const {
    return kv_head(args) * args.group + head_in_group;
  }

  __device__ __forceinline__ FewKeysStep next(const FewKeysArguments& args) const {
    if (first_query + kShareQueries < args.band.queries)
      return {flat_kv_head, head_in_group, first_query + kShareQueries, key_stage};
    if (head_in_group + 1 < args.group) return {flat_kv_head, head_in_group + 1, 0, key_stage};
    return {int(flat_kv_head + gridDim.x), 0, 0, key_stage ^ 1};
  }
};

// Made a step early, so that what it reads from global memory is there in time.
template <typename Element, Flavour kFlavour>
class FewKeysSoftmax {
  using Map = FewKeysMap;
  using Bias = BiasFragment<Element, FewKeysBiasLayout>;
  static constexpr bool kIsVaried = kFlavour != Flavour::Plain;

 public:
  __device__ __forceinline__ FewKeysSoftmax(const FewKeysArguments& args, const FewKeysStep& step) {
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q) {
      const int64_t query = flat_query(args, step, q);
      stats_[q] = query >= 0 ? args.stats[query] : RowStats{0.f, -INFINITY};
      grad_lse_[q] = query >= 0 && args.grad_lse != nullptr ? args.grad_lse[query] : 0.f;
    }
    const MaskTable& table = args.changes.table;
    if (kIsVaried) cover_ = table.unlisted;
    if (kIsVaried && table.lists != nullptr && step.exists(args)) {
      const int batch = step.batch(args), head = step.head(args), tile = step.first_query / kShareQueries;
      listed_ = *table.count_at_queries(batch, head, tile);
      cover_ = table.list_at_queries(batch, head, tile)->cover;
    }
  }

  // Call it while the two products run.
  template <typename Tile>
  __device__ __forceinline__ void run(const FewKeysArguments& args, const FewKeysStep& step, const Tile& out,
                                      const Tile& grad_out, float (&scores)[Map::kValues],
                                      float (&gradient)[Map::kValues], uint32_t (&weight_pairs)[Map::kValues / 2],
                                      uint32_t (&gradient_pairs)[Map::kValues / 2]) const {
    const ScoredHead at{step.batch(args), step.head(args), args.band};
    const ScoreBlock position{step.first_query, kShareQueries, 0, kFewKeys};
    const int bias_tile = args.bias.tile(at.batch, at.head, step.first_query / kShareQueries, 0);
    StepNote note(args.changes, args.bias, args.band, position, listed_ ? cover_ : Cover::Empty, 0);
    note.make_uniform();
    Bias bias{};
    if (kIsVaried && note.adds_shared_bias()) bias.load(args.bias, bias_tile);
    KeptScores<Map> kept;
    if (kFlavour == Flavour::Full && built::kDropout && args.dropout.state != nullptr)
      kept.draw(args.dropout, at.batch, at.head, position);
    QueryTerms terms[Map::kQueries];
    LaneValues<Map> delta;
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q) {
      terms[q] = QueryTerms::of(stats_[q], row_sum(out, grad_out, q), grad_lse_[q], true);
      delta.of_slot[q] = terms[q].delta;
      const int64_t query = flat_query(args, step, q);
      if (args.deltas != nullptr && query >= 0 && Map::lane_key() == 0) args.deltas[query] = terms[q].delta;
    }
    __syncwarp();

    arch::finish_products<0>(scores, gradient);
    centre_gradient<Map>(gradient, kept, kFlavour == Flavour::Full ? args.dropout.keep_scale : 1.f, delta);
    scale_and_cap<kFlavour>(scores, args.scale, args.changes);
    if constexpr (kFlavour == Flavour::Full) apply_cap_slope(gradient, scores, args.changes);
    if constexpr (kIsVaried) {
      if (note.adds_shared_bias()) bias.add_to(scores);
      bias_and_mask<Element, Map, 32>(scores, args.changes, at, position, note.cover());
    } else {
      mask_scores<Map>(scores, args.band, position);
    }
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const QueryTerms& own = terms[Map::query_slot(i)];
      scores[i] = arch::exp2(fmaf(__fmul_rn(scores[i], args.scale.folded) - own.offset, kLog2E, own.exponent_bias));
      gradient[i] *= scores[i];
    }
    if constexpr (kFlavour == Flavour::Full) kept.unrelated_copy().drop(scores);
    arch::to_operand<Element>(scores, weight_pairs);
    arch::to_operand<Element>(gradient, gradient_pairs);
    if (kIsVaried && args.bias.gradient != nullptr) Bias::add_gradient(args.bias, bias_tile, gradient_pairs);
  }

 private:
  // Negative for padding.
  static __device__ __forceinline__ int64_t flat_query(const FewKeysArguments& args, const FewKeysStep& step,
                                                       int slot) {
    const int query = step.first_query + Map::lane_query() + Map::query_offset(slot);
    if (!step.exists(args) || query >= args.band.queries) return -1;
    return (int64_t(step.flat_kv_head) * args.group + step.head_in_group) * args.band.queries + query;
  }

  template <typename Tile>
  static __device__ __forceinline__ float row_sum(const Tile& out, const Tile& grad_out, int slot) {
    const int row = Map::lane_query() + Map::query_offset(slot), chunk = arch::lane_index() % 4 * 2;
    const float half = add_products<Element>(0.f, out.chunk(row, chunk), grad_out.chunk(row, chunk));
    return Map::sum_over_keys(add_products<Element>(half, out.chunk(row, chunk + 1), grad_out.chunk(row, chunk + 1)));
  }

  RowStats stats_[Map::kQueries];
  float grad_lse_[Map::kQueries];
  int listed_ = 1;  // tiles in the mask's list
  Cover cover_ = Cover::Whole;
};

}  // namespace attnmux::hopper
