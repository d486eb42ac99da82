// The gradient of a float attn_mask. A block owns one tile of it, and visits every tile of scores that the mask is
// broadcast to. It recomputes S and dP there and sums dS in registers, so it needs no workspace and no atomics.
//
// A small mask under a large batch would leave a few blocks a long walk each. Its gradient is asked for in parts, and a
// block then owns one tile of one part, and visits only that part's share of the batch.
//
// Roles: each warp owns some of the queries. All threads copy.
//
// Shared memory: the tile's entries, which hold the bias and at the end the sums, and two stages. A stage is a panel of
// columns of Q and K, or of dO and V, so one kernel serves every head dim.
//
// Barriers: one for each panel. It says that the panel has arrived and that the other stage is free for the next.
#include "portable/backward/mask_gradient.cuh"

#include "arch/families.h"
#include "common/host.h"
#include "common/scores/softmax_gradient.cuh"
#include "portable/mma.cuh"

namespace attnmux::portable {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * arch::kWarpSize;
constexpr int kKeys = 64, kPanelColumns = 64;

template <int kQueriesOfWarp>
struct MaskGradientTiles {
  static constexpr int kWarpQueries = kQueriesOfWarp, kQueries = kWarps * kWarpQueries;
  using Scores = Sums<kWarpQueries, kKeys>;
  using Map = OwnQueries<Scores>;
};
using WholeTiles = MaskGradientTiles<arch::kMaskGradientWarpQueries>;
using PartTiles = MaskGradientTiles<16>;  // such masks have few rows

struct Arguments {
  TensorView query, key, value, grad_out;
  const RowStats* stats;
  const float* deltas;
  MaskView gradient;
  Band band;
  ScoreScale scale;
  ScoreChanges changes;
  Dropout dropout;
  int group;  // query heads for each KV head
};

template <typename Tiles>
struct Storage {
  struct Stage {
    SharedMatrix<Tiles::kQueries, kPanelColumns> left;
    SharedMatrix<kKeys, kPanelColumns> right;
  };

  Stage stages[2];
  alignas(16) float entries[Tiles::kQueries][kKeys + 8];
};
static_assert(sizeof(Storage<WholeTiles>) <= arch::shared_bytes(arch::Family(0)));  // the family that has the least

struct Place {
  int key_tile, query_tile, head, batch;
};

// The tiles of scores that a block visits, from `here` on.
template <int kQueries>
class Walk {
 public:
  Place here;

  __device__ __forceinline__ explicit Walk(const Arguments& args) {
    const MaskView& gradient = args.gradient;
    unsigned rest = blockIdx.x;
    const auto share = [&](int64_t stride, unsigned count, int& first, int& end) {
      first = 0, end = count;
      if (stride != 0) first = rest % count, end = first + 1, rest /= count;
    };
    share(gradient.key_stride, ceil_div(args.band.keys, kKeys), first_.key_tile, end_.key_tile);
    share(gradient.query_stride, ceil_div(args.band.queries, kQueries), first_.query_tile, end_.query_tile);
    share(gradient.head_stride, args.query.heads, first_.head, end_.head);
    share(gradient.batch_stride, args.query.batch, first_.batch, end_.batch);
    here = first_;
  }

  // Takes the batch entry that the block was dealt for the number of a part.
  __device__ __forceinline__ void widen_to_part(int batch, int parts) {
    const int part = first_.batch, size = batch / parts, longer = batch % parts;
    first_.batch = part * size + smaller(part, longer);
    end_.batch = first_.batch + size + (part < longer);
    here = first_;
  }

  // Leaves out the rows and columns of tiles that miss the band.
  __device__ __forceinline__ void keep_to(const Band& band) {
    const auto narrow = [](int& first, int& end, Range tiles) {
      first = larger(first, tiles.begin), end = smaller(end, tiles.end);
      return first < end;
    };
    const Range keys =
        band.keys_seen_by(first_.query_tile * kQueries, (end_.query_tile - first_.query_tile) * kQueries);
    const Range queries = band.queries_seeing(first_.key_tile * kKeys, (end_.key_tile - first_.key_tile) * kKeys);
    const bool meets_band = narrow(first_.key_tile, end_.key_tile, keys.blocks(kKeys)) &&
                            narrow(first_.query_tile, end_.query_tile, queries.blocks(kQueries));
    here = first_;
    if (!meets_band) here.batch = end_.batch;
  }

  __device__ __forceinline__ bool is_over() const { return here.batch == end_.batch; }

  __device__ __forceinline__ void advance() {
    if (++here.key_tile < end_.key_tile) return;
    here.key_tile = first_.key_tile;
    if (++here.query_tile < end_.query_tile) return;
    here.query_tile = first_.query_tile;
    if (++here.head < end_.head) return;
    here.head = first_.head;
    ++here.batch;
  }

 private:
  Place first_, end_;
};

// The two sides of an MMA, from a tile's first query and key on.
struct Factors {
  TensorView left, right;

  template <int kQueries>
  static __device__ __forceinline__ Factors at(TensorView left, TensorView right, const Walk<kQueries>& walk,
                                               int group) {
    const Place& place = walk.here;
    left.data = left.row(place.batch, place.head, place.query_tile * kQueries);
    right.data = right.row(place.batch, unsigned(place.head) / group, place.key_tile * kKeys);
    left.length -= place.query_tile * kQueries, right.length -= place.key_tile * kKeys;
    return {left, right};
  }
};

// Multiplies panel by panel, always one panel behind the copies.
template <typename Element, typename Tiles>
class PanelStream {
 public:
  __device__ __forceinline__ PanelStream(Storage<Tiles>& shared, const Factors& first)
      : shared_(shared), coming_(first) {
    copy_during([] {});
  }

  // Takes the MMA of the factors given last, and starts to copy those that `next` returns.
  template <typename Next>
  __device__ __forceinline__ void multiply(typename Tiles::Scores& sums, Next next) {
    bool is_last;
#pragma unroll 1
    do {
      auto& stage = shared_.stages[free_ ^ 1];
      is_last = coming_.left.width <= kPanelColumns;
      coming_.left.data += kPanelColumns, coming_.right.data += kPanelColumns;
      coming_.left.width -= kPanelColumns, coming_.right.width -= kPanelColumns;
      if (is_last) coming_ = next();
      arch::wait_for_copies();
      copy_during([&] {
        mma_transposed<Element, kPanelColumns>(sums, rows_of(stage.left.from(arch::warp_index() * Tiles::kWarpQueries)),
                                               stage.right.from(0));
      });
    } while (!is_last);
  }

 private:
  template <typename Work>
  __device__ __forceinline__ void copy_during(Work work) {
    auto& stage = shared_.stages[free_];
    RowCopy<decltype(stage.left), kThreads, true> left(coming_.left, 0, 0, 0);
    RowCopy<decltype(stage.right), kThreads, true> right(coming_.right, 0, 0, 0);
    left.start(stage.left, coming_.left.length);
    right.start(stage.right, coming_.right.length);
    work();
    left.finish(stage.left);
    right.finish(stage.right);
    free_ ^= 1;
  }

  Storage<Tiles>& shared_;
  Factors coming_;
  int free_ = 0;
};

// Calls `visit(entry, i)` for each of this lane's scores.
template <typename Tiles, typename Visit>
__device__ __forceinline__ void for_own_entries(Storage<Tiles>& shared, Visit visit) {
  using Map = typename Tiles::Map;
  float (*rows)[kKeys + 8] = shared.entries + threadIdx.x / arch::kWarpSize * Tiles::kWarpQueries + Tile::lane_own();
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    visit(rows[Map::query_offset(Map::query_slot(i))][Tile::lane_inner() + Map::key_offset(i)], i);
  }
}

// The mask is broadcast wherever its gradient is, so one tile of it serves the whole walk.
template <typename Type, typename Tiles>
__device__ __forceinline__ void read_bias(Storage<Tiles>& shared, const Arguments& args, const Place& tile) {
  constexpr int kQueries = Tiles::kQueries;
  const MaskView& mask = args.changes.mask;
  const int column = threadIdx.x % kKeys, key = tile.key_tile * kKeys + column;
  const auto* values = mask.of_head<const Stored<Type>>(tile.batch, tile.head) + key * mask.key_stride;
#pragma unroll 16
  for (int row = threadIdx.x / kKeys; row < kQueries; row += kThreads / kKeys) {
    const int query = tile.query_tile * kQueries + row;
    const bool is_real = query < args.band.queries && key < args.band.keys;
    shared.entries[row][column] = widen<Type>(is_real ? values[int64_t(query) * mask.query_stride] : Stored<Type>{});
  }
}

template <typename Type, typename Tiles>
__device__ __forceinline__ void write_gradient(Storage<Tiles>& shared, const Arguments& args, const Place& tile) {
  constexpr int kQueries = Tiles::kQueries;
  const MaskView& gradient = args.gradient;
  const int first_query = tile.query_tile * kQueries, column = threadIdx.x % kKeys,
            key = tile.key_tile * kKeys + column;
  if (gradient.key_stride == 0) {
    for (int row = threadIdx.x; row < kQueries; row += kThreads) {
      for (int other = 1; other < kKeys; ++other) shared.entries[row][0] += shared.entries[row][other];
    }
    __syncthreads();
  }
  if (gradient.query_stride == 0 && threadIdx.x < kKeys) {
    for (int other = 1; other < kQueries; ++other) shared.entries[0][column] += shared.entries[other][column];
  }
  if (key >= (gradient.key_stride ? args.band.keys : 1)) return;
  const int rows = gradient.query_stride ? smaller(kQueries, args.band.queries - first_query) : 1;
  auto* values = gradient.of_head<Stored<Type>>(tile.batch, tile.head) + key;
  for (int row = threadIdx.x / kKeys; row < rows; row += kThreads / kKeys) {
    Stored<Type>& value = values[int64_t(first_query + row) * gradient.query_stride];
    if constexpr (std::is_same_v<Type, float>) {
      value = shared.entries[row][column];
    } else {
      value = arch::pack<Type>(shared.entries[row][column], 0.f);
    }
  }
}

template <typename Element, typename Tiles>
__device__ __forceinline__ void sum_score_gradients(typename Tiles::Scores& total, Storage<Tiles>& shared,
                                                    const Arguments& args, Walk<Tiles::kQueries> walk) {
  using Map = typename Tiles::Map;
  constexpr int kWarpQueries = Tiles::kWarpQueries, kQueries = Tiles::kQueries;
  const Band& band = args.band;
  PanelStream<Element, Tiles> stream(shared, Factors::at(args.query, args.key, walk, args.group));
#pragma unroll 1
  while (!walk.is_over()) {
    const Place place = walk.here;
    const ScoreBlock block{place.query_tile * kQueries + arch::warp_index() * kWarpQueries, kWarpQueries,
                           place.key_tile * kKeys, kKeys};
    RowStats stats[Map::kQueries];
    float deltas[Map::kQueries];
#pragma unroll
    for (int q = 0; q < Map::kQueries; ++q) {
      const int query = block.first_query + Map::lane_query() + Map::query_offset(q);
      const int64_t flat_query = int64_t(place.batch * args.query.heads + place.head) * band.queries + query;
      stats[q] = query < band.queries ? args.stats[flat_query] : RowStats{0.f, -INFINITY};
      deltas[q] = query < band.queries ? args.deltas[flat_query] : 0.f;
    }

    typename Tiles::Scores weights, gradient;
    stream.multiply(weights, [&] { return Factors::at(args.grad_out, args.value, walk, args.group); });
    scale_and_cap<FeatureSet::Full>(weights.values, args.scale, args.changes);
    if (const HeadValues& slopes = args.changes.slopes; slopes.data != nullptr) {
      const float slope = slopes.data[place.batch * slopes.batch_stride + place.head * slopes.head_stride];
      add_alibi<Map>(weights.values, slope, band, block);
    }
    for_own_entries(shared, [&](float bias, int i) { weights.values[i] += bias; });
    mask_scores<Map>(weights.values, band, block);
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const RowStats& row = stats[Map::query_slot(i)];
      const float exponent_bias = row.log_sum == -INFINITY ? -INFINITY : -row.log_sum * kLog2E;
      weights.values[i] = arch::exp2(fmaf(weights.values[i] - row.offset, kLog2E, exponent_bias));
    }

    KeptScores<Map> kept;
    if (args.dropout.state != nullptr) kept.draw(args.dropout, place.batch, place.head, block);
    stream.multiply(gradient, [&] {
      walk.advance();
      Factors next = Factors::at(args.query, args.key, walk, args.group);
      if (walk.is_over()) next.left.length = next.right.length = 0;
      return next;
    });
    if (args.dropout.state != nullptr) kept.drop(gradient.values);
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      const float centred = fmaf(gradient.values[i], args.dropout.keep_scale, -deltas[Map::query_slot(i)]);
      total.values[i] = fmaf(weights.values[i], centred, total.values[i]);
    }
  }
}

// Leaves the walk's sums in the entries.
template <typename Element, typename Tiles>
__device__ __forceinline__ void sum_tile(Storage<Tiles>& shared, const Arguments& args, Walk<Tiles::kQueries> walk,
                                         const Place& tile, bool has_fp32_bias) {
  walk.keep_to(args.band);
  typename Tiles::Scores total;
  if (!walk.is_over()) {
    has_fp32_bias ? read_bias<float>(shared, args, tile) : read_bias<Element>(shared, args, tile);
    sum_score_gradients<Element>(total, shared, args, walk);
  }
  for_own_entries(shared, [&](float& entry, int i) { entry = total.values[i]; });
  arch::wait_for_copies();
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) mask_gradient_kernel(const Arguments args) {
  ATTNMUX_STATE_SHARED_BYTES(Storage<WholeTiles>);
  auto& shared = arch::block_storage<Storage<WholeTiles>>();
  const bool is_fp32 = args.gradient.type == MaskType::Float32;
  const Walk<WholeTiles::kQueries> walk(args);
  const Place tile = walk.here;
  sum_tile<Element>(shared, args, walk, tile, is_fp32);
  is_fp32 ? write_gradient<float>(shared, args, tile) : write_gradient<Element>(shared, args, tile);
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) mask_gradient_parts_kernel(const Arguments args, const int parts) {
  ATTNMUX_STATE_SHARED_BYTES(Storage<PartTiles>);
  auto& shared = arch::block_storage<Storage<PartTiles>>();
  Walk<PartTiles::kQueries> walk(args);
  const Place tile = walk.here;
  walk.widen_to_part(args.query.batch, parts);
  sum_tile<Element>(shared, args, walk, tile, args.changes.mask.type == MaskType::Float32);
  write_gradient<float>(shared, args, tile);
}

// Has a block for each tile of so many batch entries, or parts.
template <typename Tiles>
LaunchShape shape_for(const Arguments& args, int batch, const Launch& launch) {
  const MaskView& gradient = args.gradient;
  const int tiles = batch * (gradient.head_stride ? args.query.heads : 1) *
                    (gradient.query_stride ? ceil_div(args.band.queries, Tiles::kQueries) : 1) *
                    (gradient.key_stride ? ceil_div(args.band.keys, kKeys) : 1);
  return {tiles, kWarps * arch::warp_size(device_facts(launch.device).family),
          arch::kDynamicSharedBytes<Storage<Tiles>>};
}

template <typename Element>
void launch_instance(const Arguments& args, int parts, const Launch& launch) {
  if (parts > 0) {
    launch_kernel<mask_gradient_parts_kernel<Element>>(shape_for<PartTiles>(args, parts, launch), launch, args, parts);
  } else {
    const int batch = args.gradient.batch_stride ? args.query.batch : 1;
    launch_kernel<mask_gradient_kernel<Element>>(shape_for<WholeTiles>(args, batch, launch), launch, args);
  }
}

}  // namespace

void launch_mask_gradient_kernel(const BackwardParams& params, const Launch& launch) {
  const MaskView& gradient = params.grad_mask;
  if (gradient.data == nullptr) return;
  const ForwardParams& forward = params.forward;
  const TensorView& query = forward.query;
  const Arguments args{query,
                       forward.key,
                       forward.value,
                       params.grad_out,
                       forward.stats,
                       params.deltas,
                       gradient,
                       forward.band,
                       score_scale(forward),
                       ScoreChanges::of(forward, {}),
                       forward.features.dropout,
                       query.heads / forward.key.heads};
  if (forward.element == ElementType::BFloat16) {
    launch_instance<BFloat16>(args, params.grad_mask_parts, launch);
  } else {
    launch_instance<Float16>(args, params.grad_mask_parts, launch);
  }
}

}  // namespace attnmux::portable
