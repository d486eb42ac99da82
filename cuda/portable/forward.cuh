// Attention forward for both vendors. A block takes a tile of one head's queries and streams K and V past it.
//
// Roles: each warp owns some of the queries, with their softmax and their rows of O, in registers. All threads copy.
//
// Shared memory: one block of K, one of V, and Q unless the warps hold it in registers.
//
// Barriers: two in a step. The first says that K has arrived and V's buffer is free, so V travels while Q*K runs. The
// second says that V has arrived and K's buffer is free, so the next K travels during the softmax and P*V.
#pragma once

#include "common/dropout.cuh"
#include "common/long_sum.cuh"
#include "common/score_changes.cuh"
#include "portable/order.h"
#include "portable/product.cuh"
#include "portable/tiles.h"

namespace attnmux::portable {

constexpr int kSoftmaxSlack = 8;

struct ForwardArguments {
  ForwardParams params;
  ScoreScale scale;
  Schedule schedule;
  int group;         // query heads for each KV head
  float* long_sums;  // a place for each warp of each block that may need one; null unless the sums are long
  ScoreChanges changes;
};

struct ForwardWork {
  int batch, head, kv_head;
  Range positions;  // see KeyWalk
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

struct KeyStep {
  int first_key;
  int rows;  // that may be read from there on
  Cover cover;
};

// The keys that a tile of queries visits, as one range of positions. A position is a key, unless there is a mask. Then
// the positions are those of its listed tiles, laid end to end.
template <typename Tiles>
class KeyWalk {
 public:
  __device__ __forceinline__ KeyWalk(const MaskTable& table, const Sequence& sequence, int head, int query_tile)
      : positions_(sequence.band.keys_seen_by(query_tile * Tiles::kQueries, Tiles::kQueries)),
        keys_(sequence.band.keys),
        table_(table) {
    if constexpr (Tiles::kIsVaried) {
      positions_.begin -= positions_.begin % (table.unlisted == Cover::Bits ? Tiles::kKeys : 16);  // 16 for dropout
      if (table.lists == nullptr) return;
      list_ = table.list_at_queries(sequence.index, head, query_tile);
      positions_ = {0, *table.count_at_queries(sequence.index, head, query_tile) * Tiles::kKeys};
    }
  }

  __device__ __forceinline__ Range positions() const { return positions_; }

  __device__ __forceinline__ KeyStep at(int position, int end) const {
    if (list_ == nullptr || position >= end) return {position, end - position, table_.unlisted};
    const MaskTile& tile = list_[unsigned(position) / Tiles::kKeys];
    return {tile.index * Tiles::kKeys, keys_ - tile.index * Tiles::kKeys, tile.cover};
  }

 private:
  Range positions_;
  int keys_;
  const MaskTable& table_;
  const MaskTile* list_ = nullptr;
};

template <typename Element, typename Map>
__device__ __forceinline__ void normalise(float (&out)[Map::kValues], const float (&normaliser)[Map::kQueries]) {
  float magnitude[Map::kQueries] = {};  // a sum is cheaper than a maximum, and errs only toward the slow path
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) magnitude[Map::query_slot(i)] += fabsf(out[i]);
  bool may_overshoot = false;
#pragma unroll
  for (int q = 0; q < Map::kQueries; ++q) may_overshoot |= magnitude[q] * normaliser[q] > kLargestFinite<Element>;
  if (arch::any_lane(may_overshoot)) remove_overshoot<Element, Map>(out, normaliser);
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) out[i] *= normaliser[Map::query_slot(i)];
}

template <typename Element, typename Tiles>
__device__ __forceinline__ void forward_tile(const ForwardArguments& args) {
  using Storage = ForwardStorage<Tiles>;
  using Scores = Sums<Tiles::kWarpQueries, Tiles::kKeys>;
  using Output = Sums<Tiles::kWarpQueries, Tiles::kValueDim>;
  using ScoreMap = OwnQueries<Scores>;
  using OutMap = OwnQueries<Output>;
  constexpr bool kIsVaried = Tiles::kIsVaried;
  constexpr int kLongestKeys = kLongestSum<Element> / Tiles::kKeys * Tiles::kKeys;
  constexpr int kWarps = Tiles::kThreads / arch::kWarpSize;
  static_assert(ParkedOutput<OutMap>::kBytes * kWarps == kParkedBytes<Tiles>);
  static_assert(sizeof(Storage) <= Tiles::kSharedLimit && Tiles::kQueries <= kMostTileQueries);
  auto& shared = arch::block_storage<Storage>();
  const ForwardParams& params = args.params;
  const Dropout& dropout = params.variations.dropout;

  if (args.schedule.is_spare<Tiles>(blockIdx.x)) return;
  const BlockWork own = args.schedule.at<Tiles>(blockIdx.x, params.query.heads, params.band);
  const Sequence& sequence = own.sequence;
  const Band& band = sequence.band;
  const int tiles = kIsVaried ? ceil_div(band.queries, Tiles::kQueries) : args.schedule.dense.share.ranks;
  const int tile_query = (tiles - 1 - own.rank) * Tiles::kQueries;
  const int warp_row = arch::warp_index() * Tiles::kWarpQueries, warp_query = tile_query + warp_row;
  const KeyWalk<Tiles> walk(args.changes.table, sequence, own.head, tiles - 1 - own.rank);
  ForwardWork work{sequence.query_batch, own.head, int(unsigned(own.head) / args.group), walk.positions()};
  if (threadIdx.x == 0) shared.work = work;

  const auto queries = [&] {
    const int row = first_row<Tiles>(params.query, band.queries);
    if constexpr (Tiles::kHoldsQueries) {
      HeldLeft<Tiles::kWarpQueries, Tiles::kHeadDim> held;
      held.take(rows_of(params.query, work.batch, work.head, row + warp_query));
      return held;
    } else {
      RowCopy<typename Storage::Query, Tiles::kThreads> copy(params.query, work.batch, work.head, row + tile_query);
      copy.start(shared.query, band.queries - tile_query);
      copy.finish(shared.query);
      return rows_of(shared.query.from(warp_row));
    }
  }();

  Output out;
  OnlineSoftmax<Element, ScoreMap, kSoftmaxSlack, false> softmax;
  softmax.reset();
  // One turn, unless there are more keys than an accumulator may sum (common/long_sum.cuh).
  const bool may_park = Tiles::kIsLong && (!kIsVaried || args.long_sums != nullptr);
  for (int position = work.positions.begin;;) {
    const int end = may_park ? smaller(work.positions.end, position + kLongestKeys) : work.positions.end;
    KeyStep step = walk.at(position, end);
    const int batch = kIsVaried ? sequence.key_batch : work.batch;
    const int row = first_row<Tiles>(params.key, band.keys) + step.first_key;
    RowCopy<typename Storage::Key, Tiles::kThreads> key_copy(params.key, batch, work.kv_head, row);
    RowCopy<typename Storage::Value, Tiles::kThreads> value_copy(params.value, batch, work.kv_head, row);
    key_copy.start(shared.key, step.rows);
    key_copy.finish(shared.key);
    arch::wait_for_copies();
#pragma unroll 1
    for (; position < end; position += Tiles::kKeys) {
      if constexpr (!kIsVaried) step = walk.at(position, end);  // spares the registers that would carry it
      const KeyStep next = walk.at(position + Tiles::kKeys, end);
      Scores scores;
      value_copy.start(shared.value, step.rows);
      add_product_transposed<Element, Tiles::kHeadDim>(scores, queries, shared.key.from(0));
      value_copy.finish(shared.value);
      arch::wait_for_copies();

      if constexpr (kIsVaried) {
        key_copy.skip_rows(next.first_key - step.first_key - Tiles::kKeys);
        value_copy.skip_rows(next.first_key - step.first_key - Tiles::kKeys);
      }
      // After the last block this reads nothing, which is cheaper than a branch.
      key_copy.start(shared.key, next.rows);
      const ScoreBlock block{warp_query, Tiles::kWarpQueries, step.first_key, Tiles::kKeys};
      if constexpr (kIsVaried) {
        scale_and_cap<Flavour::Full>(scores.values, args.scale, args.changes);
        bias_and_mask<Element, ScoreMap, Tiles::kKeys>(scores.values, args.changes, {sequence.index, own.head, band},
                                                       block, step.cover);
      } else {
        prepare_scores<ScoreMap>(scores.values, args.scale, band, block);
      }
      softmax.exponentiate(scores.values, args.scale, [&] { softmax.template rescale<OutMap>(out.values); });
      if (kIsVaried && built::kDropout && dropout.state != nullptr) {
        KeptScores<ScoreMap> kept;
        kept.draw(dropout, sequence.index, own.head, block);
        kept.drop(scores.values);
      }
      add_product<Element, Tiles::kKeys>(out, rounded<Element>(scores), shared.value.from(0));
      key_copy.finish(shared.key);
      arch::wait_for_copies();
      step = next;
    }

    work = shared.work;
    if (!may_park || work.positions.size() <= kLongestKeys) break;
    float* block_sums = args.long_sums + blockIdx.x * (kParkedBytes<Tiles> / sizeof(float));
    const ParkedOutput<OutMap> parked(block_sums, threadIdx.x / arch::kWarpSize);
    if (position - work.positions.begin > kLongestKeys) parked.add_to(out.values, softmax, args.scale);
    if (position >= work.positions.end) break;
    parked.take(out.values, softmax);
  }

  float normaliser[ScoreMap::kQueries];
  const int64_t head_start = kIsVaried ? sequence.flat_query(params.out, work.head, args.schedule.is_packed<Tiles>())
                                       : int64_t(work.batch * params.out.heads + work.head) * band.queries;
  const float* sinks = kIsVaried && built::kSinks && sequence.index >= 0 ? params.variations.sinks : nullptr;
  softmax.finish(normaliser, args.scale, kIsVaried ? dropout.keep_scale : 1.f,
                 params.stats ? params.stats + head_start : nullptr, warp_query, band.queries,
                 sinks ? sinks + work.head : nullptr);
  normalise<Element, OutMap>(out.values, normaliser);
  store_sums<Element>(out, params.out, work.batch, work.head, first_row<Tiles>(params.out, band.queries) + warp_query,
                      0);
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
void launch_forward_tiled(const ForwardParams& params, bool is_long, const Launch& launch) {
  const DeviceFacts& device = device_facts(launch.device);
  const TensorView& query = params.query;
  ForwardArguments args{params, ScoreScale::of(params.scale)};
  args.group = query.heads / params.key.heads;
  args.schedule.dense =
      BlockOrder::plan(params.band, query.batch * query.heads, ceil_div(query.length, Tiles::kQueries), device,
                       Tiles::kBlocks, params.variations.mask.data != nullptr);
  if constexpr (Tiles::kIsVaried) {
    args.params = by_sequence(params);
    args.scale = score_scale(params);
    args.changes = ScoreChanges::of(params, forward_mask_table(params, Tiles::kQueries, Tiles::kKeys, launch));
    if (params.variations.is_packed())
      args.schedule.packed = plan_packed_tiles(args.params, {Tiles::kQueries, query.heads, 0}, launch);
  }
  const int blocks = args.schedule.blocks();
  if (is_long) {
    constexpr int kLongestKeys = kLongestSum<Element> - Tiles::kKeys;
    const Variations& variations = params.variations;
    const int parking = !variations.is_packed()
                            ? blocks
                            : query.heads * leading_packed_tiles(variations.packing, query.length, Tiles::kQueries,
                                                                 params.key.length, kLongestKeys);
    args.long_sums = static_cast<float*>(launch.allocate(parking * kParkedBytes<Tiles>));
  }
  launch_kernel<forward_kernel<Element, Tiles>>(
      {blocks, Tiles::kThreads, arch::kDynamicSharedBytes<ForwardStorage<Tiles>>}, launch, args);
}

template <typename Element, int kHeadDim, int kValueDim, Flavour kFlavour>
void launch_forward(const ForwardParams& params, const Launch& launch) {
  visit_family(device_facts(launch.device).family, [&](auto family) {
    constexpr Family kFamily = first_alike(arch::forward_shape, wider(kHeadDim, kValueDim), decltype(family)::value);
    using Tiles = ForwardTiles<kFamily, kHeadDim, kValueDim>;
    const bool is_long = widest_reach(params.band, Tiles::kQueries, params.band.keys) > kLongestSum<Element>;
    if constexpr (kFlavour != Flavour::Plain) {
      launch_forward_tiled<Element, Varied<LongSums<Tiles>>>(params, is_long, launch);
    } else if (is_long) {
      launch_forward_tiled<Element, LongSums<Tiles>>(params, true, launch);
    } else {
      launch_forward_tiled<Element, Tiles>(params, false, launch);
    }
  });
}

}  // namespace attnmux::portable
