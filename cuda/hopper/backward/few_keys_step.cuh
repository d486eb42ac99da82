// A step of few_keys.cuh: which queries it takes, and what StepSoftmax needs to know of them.
#pragma once

#include "arch/fragment_map.cuh"
#include "hopper/backward/softmax.cuh"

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

// Where one thread block stands.
struct FewKeysPlace {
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

  __device__ __forceinline__ FewKeysPlace next(const FewKeysArguments& args) const {
    if (first_query + kShareQueries < args.band.queries)
      return {flat_kv_head, head_in_group, first_query + kShareQueries, key_stage};
    if (head_in_group + 1 < args.group) return {flat_kv_head, head_in_group + 1, 0, key_stage};
    return {int(flat_kv_head + gridDim.x), 0, 0, key_stage ^ 1};
  }
};

// What a step reads from global memory. It is fetched a step early, to be there in time.
template <bool kHasFeatures>
struct FewKeysRows {
  using Map = FewKeysMap;

  RowStats stats[Map::kQueries];
  float grad_lse[Map::kQueries];
  int listed = 1;  // tiles in the mask's list
  Cover cover = Cover::Whole;

  __device__ __forceinline__ FewKeysRows(const FewKeysArguments& args, const FewKeysPlace& place) {
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q) {
      const int64_t query = flat_query(args, place, q);
      stats[q] = query >= 0 ? args.stats[query] : RowStats{0.f, -INFINITY};
      grad_lse[q] = query >= 0 && args.grad_lse != nullptr ? args.grad_lse[query] : 0.f;
    }
    const MaskTable& table = args.changes.table;
    if (kHasFeatures) cover = table.unlisted;
    if (kHasFeatures && table.lists != nullptr && place.exists(args)) {
      const int batch = place.batch(args), head = place.head(args), tile = place.first_query / kShareQueries;
      listed = *table.count_at_queries(batch, head, tile);
      cover = table.list_at_queries(batch, head, tile)->cover;
    }
  }

  // Negative for padding.
  static __device__ __forceinline__ int64_t flat_query(const FewKeysArguments& args, const FewKeysPlace& place,
                                                       int slot) {
    const int query = place.first_query + Map::lane_query() + Map::query_offset(slot);
    if (!place.exists(args) || query >= args.band.queries) return -1;
    return (int64_t(place.flat_kv_head) * args.group + place.head_in_group) * args.band.queries + query;
  }
};

// The Step of StepSoftmax. Make it while the two MMAs run, since it works out delta and asks for the bias.
template <typename Element, typename Tiles>
class FewKeysStep : public LaneTerms<FewKeysMap> {
  using Map = FewKeysMap;
  using Rows = FewKeysRows<Tiles::kHasFeatures>;

 public:
  using Arguments = FewKeysArguments;
  using Bias = BiasFragment<Element, FewKeysBiasLayout>;
  static constexpr int kKeyAlignment = 32;  // the first key is 0
  static constexpr bool kMayShareBias = Tiles::kHasFeatures;

  template <typename Tile>
  __device__ __forceinline__ FewKeysStep(const Arguments& args, const FewKeysPlace& place, const Rows& rows,
                                         const Tile& out, const Tile& grad_out)
      : args_(args), at_{place.batch(args), place.head(args), args.band}, first_query_(place.first_query) {
    const int bias_tile = args.bias.tile(at_.batch, at_.head, first_query_ / kShareQueries, 0);
    metadata = {args.changes, args.bias, args.band, position(), rows.listed ? rows.cover : Cover::Empty, bias_tile};
    metadata.make_uniform();
    if (kMayShareBias && metadata.adds_shared_bias()) bias_.load(args.bias, bias_tile);
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q) {
      const QueryTerms terms = QueryTerms::of(rows.stats[q], row_dot(out, grad_out, q), rows.grad_lse[q], true);
      set(q, terms);
      const int64_t query = Rows::flat_query(args, place, q);
      if (args.deltas != nullptr && query >= 0 && Map::lane_key() == 0) args.deltas[query] = terms.delta;
    }
    __syncwarp();
  }

  __device__ __forceinline__ const Arguments& arguments() const { return args_; }
  __device__ __forceinline__ int batch() const { return at_.batch; }
  __device__ __forceinline__ bool warp_has_keys() const { return true; }
  __device__ __forceinline__ int head() const { return at_.head; }
  __device__ __forceinline__ ScoredHead scored() const { return at_; }
  __device__ __forceinline__ ScoreBlock position() const { return {first_query_, kShareQueries, 0, kFewKeys}; }
  __device__ __forceinline__ const Bias& shared_bias() const { return bias_; }

  __device__ __forceinline__ void prepare_plain_scores(float (&scores)[Map::kValues]) const {
    scale_if_early(scores, args_.scale);
    mask_scores<Map>(scores, args_.band, position());
  }

  StepMetadata metadata;

 private:
  template <typename Tile>
  static __device__ __forceinline__ float row_dot(const Tile& out, const Tile& grad_out, int slot) {
    const int row = Map::lane_query() + Map::query_offset(slot), chunk = arch::lane_index() % 4 * 2;
    const float half = add_products<Element>(0.f, out.chunk(row, chunk), grad_out.chunk(row, chunk));
    return Map::sum_over_keys(add_products<Element>(half, out.chunk(row, chunk + 1), grad_out.chunk(row, chunk + 1)));
  }

  const Arguments& args_;
  const ScoredHead at_;
  const int first_query_;
  Bias bias_{};
};

}  // namespace attnmux::hopper
