// Attention forward for both vendors. A block takes a tile of one head's queries and streams K and V past it.
//
// Roles: each warp owns some of the queries, with their softmax and their rows of O, in registers. All threads copy.
//
// Shared memory: one block of K, one of V, and Q unless the warps hold it in registers.
//
// Barriers: two in a step. The first says that K has arrived and V's buffer is free, so V travels while Q*K runs. The
// second says that V has arrived and K's buffer is free, so the next K travels during the softmax and P*V.
#pragma once

#include "common/softmax.cuh"
#include "portable/order.h"
#include "portable/product.cuh"
#include "portable/tiles.h"

namespace attnmux::portable {

constexpr int kSoftmaxSlack = 8;

struct ForwardArguments {
  ForwardParams params;
  ScoreScale scale;
  BlockOrder order;
  int group;  // query heads for each KV head
};

template <typename Tiles>
struct ForwardStorage {
  using Query = SharedMatrix<Tiles::kQueries, Tiles::kHeadDim>;
  using Key = SharedMatrix<Tiles::kKeys, Tiles::kHeadDim>;
  using Value = SharedMatrix<Tiles::kKeys, Tiles::kValueDim>;

  std::conditional_t<Tiles::kHoldsQueries, Unused, Query> query;
  Key key;
  Value value;
  int batch, head;  // parked for the epilogue, because the loop has no registers to spare
};

template <typename Element, typename Tiles>
__device__ __forceinline__ void forward_tile(const ForwardArguments& args) {
  using Storage = ForwardStorage<Tiles>;
  using Scores = Sums<Tiles::kWarpQueries, Tiles::kKeys>;
  using Output = Sums<Tiles::kWarpQueries, Tiles::kValueDim>;
  using ScoreMap = OwnQueries<Scores>;
  using OutMap = OwnQueries<Output>;
  static_assert(sizeof(Storage) <= Tiles::kSharedLimit);
  auto& shared = arch::block_storage<Storage>();
  const ForwardParams& params = args.params;
  const Band& band = params.band;

  const auto [flat_head, rank] = args.order.at(blockIdx.x);
  const int batch = unsigned(flat_head) / params.query.heads, head = unsigned(flat_head) % params.query.heads;
  if (threadIdx.x == 0) shared.batch = batch, shared.head = head;
  const int kv_head = unsigned(head) / args.group;
  const int tile_query = (args.order.share.ranks - 1 - rank) * Tiles::kQueries;
  const int warp_row = arch::warp_index() * Tiles::kWarpQueries, warp_query = tile_query + warp_row;
  const Range blocks = band.keys_seen_by(tile_query, Tiles::kQueries).blocks(Tiles::kKeys);

  const auto queries = [&] {
    if constexpr (Tiles::kHoldsQueries) {
      HeldLeft<Tiles::kWarpQueries, Tiles::kHeadDim> held;
      held.take(rows_of(params.query, batch, head, warp_query));
      return held;
    } else {
      RowCopy<typename Storage::Query, Tiles::kThreads> copy(params.query, batch, head, tile_query);
      copy.start(shared.query, band.queries - tile_query);
      copy.finish(shared.query);
      return rows_of(shared.query.from(warp_row));
    }
  }();

  const Range keys{blocks.begin * Tiles::kKeys, smaller(blocks.end * Tiles::kKeys, band.keys)};
  RowCopy<typename Storage::Key, Tiles::kThreads> key_copy(params.key, batch, kv_head, keys.begin);
  RowCopy<typename Storage::Value, Tiles::kThreads> value_copy(params.value, batch, kv_head, keys.begin);
  key_copy.start(shared.key, keys.size());
  key_copy.finish(shared.key);
  arch::wait_for_copies();

  Output out;
  OnlineSoftmax<ScoreMap, kSoftmaxSlack> softmax;
  softmax.reset();
#pragma unroll 1
  for (int first_key = keys.begin; first_key < keys.end; first_key += Tiles::kKeys) {
    Scores scores;
    value_copy.start(shared.value, keys.end - first_key);
    add_product_transposed<Element, Tiles::kHeadDim>(scores, queries, shared.key.from(0));
    value_copy.finish(shared.value);
    arch::wait_for_copies();

    // After the last block this reads nothing, which is cheaper than a branch.
    key_copy.start(shared.key, keys.end - first_key - Tiles::kKeys);
    prepare_scores<ScoreMap>(scores.values, args.scale, band,
                             {warp_query, Tiles::kWarpQueries, first_key, Tiles::kKeys});
    softmax.exponentiate(scores.values, args.scale, [&] { softmax.template rescale<OutMap>(out.values); });
    add_product<Element, Tiles::kKeys>(out, rounded<Element>(scores), shared.value.from(0));
    key_copy.finish(shared.key);
    arch::wait_for_copies();
  }

  float normaliser[ScoreMap::kQueries];
  const int64_t head_start = int64_t(shared.batch * params.out.heads + shared.head) * band.queries;
  softmax.finish(normaliser, args.scale, params.stats ? params.stats + head_start : nullptr, warp_query, band.queries);
#pragma unroll
  for (int i = 0; i < Output::kValues; ++i) out.values[i] *= normaliser[OutMap::query_slot(i)];
  store_sums<Element>(out, params.out, shared.batch, shared.head, warp_query, 0);
}

template <typename Element, typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kBlocks) forward_kernel(const ForwardArguments args) {
  ATTNMUX_STATE_SHARED_BYTES(ForwardStorage<Tiles>);
  if constexpr (Tiles::kIsTargeted) {
    forward_tile<Element, Tiles>(args);
  } else {
    arch::trap();
  }
}

template <typename Element, typename Tiles>
void launch_forward_tiled(const ForwardParams& params, const Launch& launch) {
  const TensorView &query = params.query, &key = params.key;
  const int group = query.heads / key.heads;
  const int64_t kv_bytes = int64_t(key.length) * (key.width + params.value.width) * sizeof(uint16_t);
  const BlockOrder order =
      BlockOrder::plan(params.band, query.batch * query.heads, ceil_div(query.length, Tiles::kQueries), group, kv_bytes,
                       device_facts(launch.device), Tiles::kBlocks);
  launch_kernel<forward_kernel<Element, Tiles>>(
      {order.tiles(), Tiles::kThreads, arch::kDynamicSharedBytes<ForwardStorage<Tiles>>}, launch,
      ForwardArguments{params, ScoreScale::of(params.scale), order, group});
}

template <typename Element, int kHeadDim, int kValueDim>
void launch_forward(const ForwardParams& params, const Launch& launch) {
  visit_family(device_facts(launch.device).family, [&](auto family) {
    constexpr Family kFamily = first_alike(arch::forward_shape, wider(kHeadDim, kValueDim), decltype(family)::value);
    launch_forward_tiled<Element, ForwardTiles<kFamily, kHeadDim, kValueDim>>(params, launch);
  });
}

}  // namespace attnmux::portable
