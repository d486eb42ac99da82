// Attention forward for both vendors. A block takes a tile of one head's queries and streams K and V past it.
//
// Roles: each warp owns some of the queries, with their softmax and their rows of O, in registers. All threads copy.
//
// Shared memory: one block of K, one of V, and Q unless the warps hold it in registers.
//
// Barriers: two in a step. The first says that K has arrived and V's buffer is free, so V travels while Q*K runs. The
// second says that V has arrived and K's buffer is free, so the next K travels during the softmax and P*V.
#pragma once

#include "common/long_sum.cuh"
#include "portable/order.h"
#include "portable/product.cuh"
#include "portable/tiles.h"

namespace attnmux::portable {

constexpr int kSoftmaxSlack = 8;

struct ForwardArguments {
  ForwardParams params;
  ScoreScale scale;
  BlockOrder order;
  int group;         // query heads for each KV head
  float* long_sums;  // a place for each warp of each block; null unless Tiles::kIsLong
};

struct ForwardWork {
  int batch, head, kv_head;
  Range keys;
};

// For one block: its output, and four references for each thread. The host cannot ask ParkedOutput, which depends on
// the warp size.
template <typename Tiles>
constexpr size_t kParkedBytes = (Tiles::kQueries * Tiles::kValueDim + 4 * Tiles::kThreads) * sizeof(float);

template <typename Tiles>
struct ForwardStorage {
  using Query = SharedMatrix<Tiles::kQueries, Tiles::kHeadDim>;
  using Key = SharedMatrix<Tiles::kKeys, Tiles::kHeadDim>;
  using Value = SharedMatrix<Tiles::kKeys, Tiles::kValueDim>;

  std::conditional_t<Tiles::kHoldsQueries, Unused, Query> query;
  Key key;
  Value value;
  ForwardWork work;  // kept here because the loop has no registers to spare
};

template <typename Element, typename Tiles>
__device__ __forceinline__ void forward_tile(const ForwardArguments& args) {
  using Storage = ForwardStorage<Tiles>;
  using Scores = Sums<Tiles::kWarpQueries, Tiles::kKeys>;
  using Output = Sums<Tiles::kWarpQueries, Tiles::kValueDim>;
  using ScoreMap = OwnQueries<Scores>;
  using OutMap = OwnQueries<Output>;
  constexpr int kLongestKeys = kLongestSum<Element> / Tiles::kKeys * Tiles::kKeys;
  constexpr int kWarps = Tiles::kThreads / arch::kWarpSize;
  static_assert(ParkedOutput<OutMap>::kBytes * kWarps == kParkedBytes<Tiles>);
  static_assert(sizeof(Storage) <= Tiles::kSharedLimit);
  auto& shared = arch::block_storage<Storage>();
  const ForwardParams& params = args.params;
  const Band& band = params.band;

  const auto [flat_head, rank] = args.order.at(blockIdx.x);
  const int batch = unsigned(flat_head) / params.query.heads, head = unsigned(flat_head) % params.query.heads;
  const int tile_query = (args.order.share.ranks - 1 - rank) * Tiles::kQueries;
  const int warp_row = arch::warp_index() * Tiles::kWarpQueries, warp_query = tile_query + warp_row;
  ForwardWork work{batch, head, int(unsigned(head) / args.group), band.keys_seen_by(tile_query, Tiles::kQueries)};
  if (threadIdx.x == 0) shared.work = work;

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

  Output out;
  OnlineSoftmax<ScoreMap, kSoftmaxSlack> softmax;
  softmax.reset();
  // One turn, unless there are more keys than an accumulator may sum (common/long_sum.cuh).
  for (int first_key = work.keys.begin;;) {
    const int end_key = Tiles::kIsLong ? smaller(work.keys.end, first_key + kLongestKeys) : work.keys.end;
    RowCopy<typename Storage::Key, Tiles::kThreads> key_copy(params.key, work.batch, work.kv_head, first_key);
    RowCopy<typename Storage::Value, Tiles::kThreads> value_copy(params.value, work.batch, work.kv_head, first_key);
    key_copy.start(shared.key, end_key - first_key);
    key_copy.finish(shared.key);
    arch::wait_for_copies();
#pragma unroll 1
    for (; first_key < end_key; first_key += Tiles::kKeys) {
      Scores scores;
      value_copy.start(shared.value, end_key - first_key);
      add_product_transposed<Element, Tiles::kHeadDim>(scores, queries, shared.key.from(0));
      value_copy.finish(shared.value);
      arch::wait_for_copies();

      // After the last block this reads nothing, which is cheaper than a branch.
      key_copy.start(shared.key, end_key - first_key - Tiles::kKeys);
      prepare_scores<ScoreMap>(scores.values, args.scale, band,
                               {warp_query, Tiles::kWarpQueries, first_key, Tiles::kKeys});
      softmax.exponentiate(scores.values, args.scale, [&] { softmax.template rescale<OutMap>(out.values); });
      add_product<Element, Tiles::kKeys>(out, rounded<Element>(scores), shared.value.from(0));
      key_copy.finish(shared.key);
      arch::wait_for_copies();
    }

    work = shared.work;
    if (!Tiles::kIsLong || work.keys.size() <= kLongestKeys) break;
    float* block_sums = args.long_sums + blockIdx.x * (kParkedBytes<Tiles> / sizeof(float));
    const ParkedOutput<OutMap> parked(block_sums, threadIdx.x / arch::kWarpSize);
    if (first_key - work.keys.begin > kLongestKeys) parked.add_to(out.values, softmax, args.scale);
    if (first_key >= work.keys.end) break;
    parked.take(out.values, softmax);
  }

  float normaliser[ScoreMap::kQueries];
  const int64_t head_start = int64_t(work.batch * params.out.heads + work.head) * band.queries;
  softmax.finish(normaliser, args.scale, params.stats ? params.stats + head_start : nullptr, warp_query, band.queries);
#pragma unroll
  for (int i = 0; i < Output::kValues; ++i) out.values[i] *= normaliser[OutMap::query_slot(i)];
  store_sums<Element>(out, params.out, work.batch, work.head, warp_query, 0);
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
  const BlockOrder order =
      BlockOrder::plan(params.band, query.batch * query.heads, ceil_div(query.length, Tiles::kQueries),
                       device_facts(launch.device), Tiles::kBlocks);
  void* long_sums = Tiles::kIsLong ? launch.allocate(order.tiles() * kParkedBytes<Tiles>) : nullptr;
  launch_kernel<forward_kernel<Element, Tiles>>(
      {order.tiles(), Tiles::kThreads, arch::kDynamicSharedBytes<ForwardStorage<Tiles>>}, launch,
      ForwardArguments{params, ScoreScale::of(params.scale), order, group, static_cast<float*>(long_sums)});
}

template <typename Element, int kHeadDim, int kValueDim, Flavour kFlavour>
void launch_forward(const ForwardParams& params, const Launch& launch) {
  visit_family(device_facts(launch.device).family, [&](auto family) {
    constexpr Family kFamily = first_alike(arch::forward_shape, wider(kHeadDim, kValueDim), decltype(family)::value);
    using Tiles = ForwardTiles<kFamily, kHeadDim, kValueDim>;
    if (widest_reach(params.band, Tiles::kQueries, params.band.keys) <= kLongestSum<Element>) {
      launch_forward_tiled<Element, Tiles>(params, launch);
    } else {
      launch_forward_tiled<Element, LongSums<Tiles>>(params, launch);
    }
  });
}

}  // namespace attnmux::portable
