// Attention backward for both vendors, in three kernels.
//   prepare   row statistics for each query block, and zeros for dQ's fp32 sums (common/backward_prepare.cuh)
//   main      a block keeps one tile of keys, with their dK and dV in registers, while the query blocks of every head
//             in the GQA group stream by. It adds each step's dQ to the sums.
//   finish    scales and rounds dQ (gradient_sums.cuh); also dK and dV, if few key tiles had to be cut into parts or
//             their sums were too long for an accumulator (common/long_sum.cuh)
//
// Roles: a team of warps owns some of the keys. Keys are the own axis of S and dP, so P and dS are the left operands of
// dV and dK as they stand. Where dK and dV would not fit one warp's registers, the team splits their columns; its warps
// then also split the queries, and trade P and dS through shared memory. dQ sums over all keys, so it reads dS from
// shared memory, and the warps share it out in pieces. All threads copy.
//
// Shared memory: K, V, dS, P if teams trade it, and one or two stages of Q, dO and their statistics.
//
// Barriers: two in a step. The first says that the step's stage has arrived and that P and dS are free, the second that
// they are written. The next stage travels while dQ runs. If teams trade and there is only one stage, a third barrier
// says that it is free.
#pragma once

#include "common/backward_prepare.cuh"
#include "common/long_sum.cuh"
#include "portable/gradient_sums.cuh"
#include "portable/order.h"
#include "portable/tiles.h"

namespace attnmux::portable {

template <typename Element, typename Tiles>
constexpr int kLongestSumSteps = kLongestSum<Element> / Tiles::kQueries;

template <typename Tiles>
struct BackwardArguments {
  TensorView query, key, value, grad_out;
  GradientSums grad_key, grad_value;  // `sums` is null if one block's accumulators can hold the whole sum
  BackwardWorkspace<Tiles::kQueries, Tiles::kHeadDim> workspace;
  Band band;
  ScoreScale scale;
  BlockOrder order;  // over KV heads; a rank is a key tile and one of its parts
  int group;         // query heads for each KV head
  // Then the workspace's counters are a ticket, and the key tiles done for each warp's share of each query block.
  bool deterministic;
};

template <typename Tiles>
struct BackwardStorage {
  using Key = SharedMatrix<Tiles::kKeys, Tiles::kHeadDim>;
  using Value = SharedMatrix<Tiles::kKeys, Tiles::kValueDim>;
  using Query = SharedMatrix<Tiles::kQueries, Tiles::kHeadDim>;
  using GradOut = SharedMatrix<Tiles::kQueries, Tiles::kValueDim>;
  using Scores = SharedMatrix<Tiles::kKeys, Tiles::kQueries>;
  struct Stage {
    Query query;
    GradOut grad_out;
    QueryBlock<Tiles::kQueries> block;
  };

  Key key;
  Value value;
  Scores grad_scores;
  Stage stages[Tiles::kStages];
  std::conditional_t<(Tiles::kTeamSize > 1), Scores, Unused> weights;
  unsigned ticket;
  int flat_head, part;  // kept here because the loop has no registers to spare
};

// One part of a key tile's steps: it starts at `head` and `block`. A head's query blocks go from last to first, so that
// the key tiles of a causal head all begin on the same one and stay close together.
struct Steps {
  Range blocks;
  int head, block, count;

  template <typename Tiles>
  static __device__ __forceinline__ Steps of(const BackwardArguments<Tiles>& args, int kv_head, int key_tile,
                                             unsigned part) {
    const Range blocks = args.band.queries_seeing(key_tile * Tiles::kKeys, Tiles::kKeys).blocks(Tiles::kQueries);
    const unsigned tile_steps = blocks.size() * args.group, head_steps = larger(blocks.size(), 1);
    const unsigned part_steps = ceil_div<unsigned>(tile_steps, args.grad_key.parts), first = part * part_steps;
    return {blocks, int(kv_head * args.group + first / head_steps), int(blocks.end - 1 - first % head_steps),
            smaller(part_steps, tile_steps - first)};
  }
};

// Copies what each step needs, one step after another.
template <typename Tiles>
class StepLoader {
  using Storage = BackwardStorage<Tiles>;
  using Stage = typename Storage::Stage;
  static constexpr int kBlockChunks = sizeof(Stage::block) / sizeof(uint4);
  static_assert(kBlockChunks <= Tiles::kThreads);

 public:
  __device__ __forceinline__ StepLoader(const BackwardArguments<Tiles>& args, int batch, const Steps& steps)
      : args_(args),
        steps_(steps),
        index_((batch * args.query.heads + steps.head) * args.workspace.blocks_per_head + steps.block),
        query_copy_(args.query, batch, steps.head, steps.block * Tiles::kQueries),
        grad_out_copy_(args.grad_out, batch, steps.head, steps.block * Tiles::kQueries) {}

  // Whether the latest `start` found a step. If not, it read nothing.
  __device__ __forceinline__ bool has_step() const { return steps_.count >= 0; }
  __device__ __forceinline__ unsigned steps_left() const { return steps_.count + 1; }  // counting that one

  __device__ __forceinline__ void start(Stage& stage) {
    --steps_.count;
    const int rows = has_step() ? args_.band.queries - steps_.block * Tiles::kQueries : 0;
    query_copy_.start(stage.query, rows);
    grad_out_copy_.start(stage.grad_out, rows);
    if (threadIdx.x < kBlockChunks) {
      block_copy_.start(0, own_chunk(&stage.block), own_chunk(args_.workspace.blocks + index_), has_step());
    }
    const bool is_head_done = steps_.block == steps_.blocks.begin;
    const int blocks = is_head_done ? steps_.blocks.size() - 1 : -1;
    const auto distance = [&](const TensorView& tensor) {
      return (is_head_done ? tensor.head_stride : 0) + (blocks - 1) * Tiles::kQueries * tensor.row_stride;
    };
    query_copy_.advance(distance(args_.query));
    grad_out_copy_.advance(distance(args_.grad_out));
    index_ += (is_head_done ? args_.workspace.blocks_per_head : 0) + blocks;
    steps_.block += blocks;
  }

  __device__ __forceinline__ void finish(Stage& stage) {
    query_copy_.finish(stage.query);
    grad_out_copy_.finish(stage.grad_out);
    if (threadIdx.x < kBlockChunks) block_copy_.finish(0, own_chunk(&stage.block));
  }

 private:
  static __device__ __forceinline__ uint4* own_chunk(void* block) { return static_cast<uint4*>(block) + threadIdx.x; }

  const BackwardArguments<Tiles>& args_;
  Steps steps_;
  int index_;  // of the next query block, in the workspace
  RowCopy<typename Storage::Query, Tiles::kThreads> query_copy_;
  RowCopy<typename Storage::GradOut, Tiles::kThreads> grad_out_copy_;
  arch::ChunkCopies<1> block_copy_;
};

// One warp's part of a key tile. Its members all live in registers.
template <typename Element, typename Tiles>
class BackwardWarp {
  using Storage = BackwardStorage<Tiles>;
  using Stage = typename Storage::Stage;
  static constexpr int kKeyColumns = Tiles::kHeadDim / Tiles::kTeamSize;
  static constexpr int kValueColumns = Tiles::kValueDim / Tiles::kTeamSize;

 public:
  __device__ __forceinline__ BackwardWarp(const BackwardArguments<Tiles>& args, Storage& shared, int key_tile)
      : args_(args), shared_(shared), key_tile_(key_tile), warp_(arch::warp_index()) {}

  // Computes P and dS for this warp's queries, leaves them for the others, and adds their share of dV and dK.
  __device__ __forceinline__ void take_own_queries(Stage& stage) {
    using Scores = Sums<Tiles::kTeamKeys, Tiles::kSlice>;
    using Map = OwnKeys<Scores>;
#pragma unroll 1
    for (int done = 0; done < Tiles::kWarpQueries; done += Tiles::kSlice) {
      const int query = member() * Tiles::kWarpQueries + done;
      const QueryBlockHeader header = stage.block.header;
      Scores weights, gradient;
      add_product_transposed<Element, Tiles::kHeadDim>(weights, rows_of(shared_.key.from(team_row())),
                                                       stage.query.from(query));
      const ScoreBlock position{header.first_query + query, Tiles::kSlice, first_key(), Tiles::kTeamKeys};
      prepare_recomputed_scores<Map, Tiles::kQueries>(weights.values, header, args_.workspace.offsets, args_.scale,
                                                      args_.band, position);
      recompute_weights<Map>(weights.values, header, {stage.block.exponent_bias, query}, args_.scale);
      const auto rounded_weights = rounded<Element>(weights);
      add_product<Element, Tiles::kSlice>(grad_value_, rounded_weights, grad_out_columns(stage, query));
      if constexpr (Tiles::kTeamSize > 1) rounded_weights.store(shared_.weights.from(team_row(), query));

      add_product_transposed<Element, Tiles::kValueDim>(gradient, rows_of(shared_.value.from(team_row())),
                                                        stage.grad_out.from(query));
      to_score_gradient<Map>(gradient.values, weights.values, {stage.block.delta, query});
      const auto grad_scores = rounded<Element>(gradient);
      grad_scores.store(shared_.grad_scores.from(team_row(), query));
      add_product<Element, Tiles::kSlice>(grad_key_, grad_scores, query_columns(stage, query));
    }
  }

  __device__ __forceinline__ void take_team_queries(Stage& stage) {
    if constexpr (Tiles::kTeamSize > 1) {
#pragma unroll
      for (int other = 1; other < Tiles::kTeamSize; ++other) {
        const int query = (member() ^ other) * Tiles::kWarpQueries;
        add_product<Element, Tiles::kWarpQueries>(grad_value_, rows_of(shared_.weights.from(team_row(), query)),
                                                  grad_out_columns(stage, query));
        add_product<Element, Tiles::kWarpQueries>(grad_key_, rows_of(shared_.grad_scores.from(team_row(), query)),
                                                  query_columns(stage, query));
      }
    }
  }

  // In deterministic mode, the key tiles that share a query block add to its dQ in ascending order.
  __device__ __forceinline__ void add_grad_query(const QueryBlockHeader& header) {
    constexpr int kSpans = Tiles::kHeadDim / kSpanColumns;
    constexpr int kPieceQueries = Tiles::kQueries / 32 * kSpans >= Tiles::kWarps ? 32 : 16;
    constexpr int kPieces = Tiles::kQueries / kPieceQueries * kSpans;
    const auto tiles_done = [&] {
      return args_.workspace.counters + 1 + int64_t(header.index) * Tiles::kWarps + arch::not_hoisted(warp_);
    };
    float* block_sums = args_.workspace.grad_query_sums + int64_t(header.index) * args_.workspace.kSumsPerBlock;
#pragma unroll
    for (int first = 0; first < kPieces; first += Tiles::kWarps) {
      const unsigned piece = first + warp_;
      if (kPieces % Tiles::kWarps != 0 && piece >= kPieces) break;
      const int query = piece / kSpans * kPieceQueries, column = piece % kSpans * kSpanColumns;
      Sums<kPieceQueries, kSpanColumns> sums;
      add_product<Element, Tiles::kKeys>(sums, columns_of(shared_.grad_scores.from(0, query)),
                                         shared_.key.from(0, column));
      if (first == 0 && args_.deterministic) arch::wait_for_count(tiles_done(), key_tile_ - header.first_key_tile);
      for_each_vector<Tiles::kHeadDim>(sums, block_sums, query, column,
                                       [](float* place, const float* values) { arch::add_to_global(place, values); });
    }
    if (args_.deterministic) arch::count_up(tiles_done());
  }

  // Adds dK and dV to their sums in memory, and starts them again from zero.
  __device__ __forceinline__ void park() {
    park_gradient<Tiles::kValueDim>(grad_value_, args_.grad_value);
    park_gradient<Tiles::kHeadDim>(grad_key_, args_.grad_key);
  }

  __device__ __forceinline__ void store() {
    store_gradient(grad_value_, args_.grad_value);
    store_gradient(grad_key_, args_.grad_key);
  }

 private:
  __device__ __forceinline__ int member() const { return warp_ % Tiles::kTeamSize; }
  __device__ __forceinline__ int team_row() const { return warp_ / Tiles::kTeamSize * Tiles::kTeamKeys; }
  __device__ __forceinline__ int first_key() const { return key_tile_ * Tiles::kKeys + team_row(); }

  __device__ __forceinline__ auto query_columns(Stage& stage, int query) const {
    return stage.query.from(query, member() * kKeyColumns);
  }
  __device__ __forceinline__ auto grad_out_columns(Stage& stage, int query) const {
    return stage.grad_out.from(query, member() * kValueColumns);
  }

  // No other warp adds to these places, so the order of the additions is fixed.
  template <int kColumns, int kOwnColumns>
  __device__ __forceinline__ void park_gradient(Sums<Tiles::kTeamKeys, kOwnColumns>& sums, const GradientSums& target) {
    const int64_t row = (int64_t(shared_.flat_head) * target.parts + shared_.part) * target.rows + first_key();
    for_each_vector<kColumns>(sums, target.sums + row * kColumns, 0, member() * kOwnColumns, arch::add_to_global);
    sums = {};
  }

  template <int kOwnColumns>
  __device__ __forceinline__ void store_gradient(Sums<Tiles::kTeamKeys, kOwnColumns>& sums,
                                                 const GradientSums& target) {
#pragma unroll
    for (float& value : sums.values) value *= target.scale;
    const unsigned flat_head = shared_.flat_head, heads = target.gradient.heads;
    store_sums<Element>(sums, target.gradient, flat_head / heads, flat_head % heads, first_key(),
                        member() * kOwnColumns);
  }

  const BackwardArguments<Tiles>& args_;
  Storage& shared_;
  const int key_tile_;
  const unsigned warp_;
  Sums<Tiles::kTeamKeys, kKeyColumns> grad_key_;
  Sums<Tiles::kTeamKeys, kValueColumns> grad_value_;
};

template <typename Element, typename Tiles>
__device__ __forceinline__ void backward_tile(const BackwardArguments<Tiles>& args) {
  using Storage = BackwardStorage<Tiles>;
  static_assert(sizeof(Storage) <= Tiles::kSharedLimit);
  auto& shared = arch::block_storage<Storage>();

  // A tile that waits for earlier ones must know that they are running, so it takes its place in the order they start.
  unsigned ticket = blockIdx.x;
  if (args.deterministic) {
    if (threadIdx.x == 0) shared.ticket = atomicAdd(args.workspace.counters, 1u);
    __syncthreads();
    ticket = arch::uniform(shared.ticket);
  }
  const auto [flat_head, rank] = args.order.at(ticket);
  const int batch = unsigned(flat_head) / args.key.heads, kv_head = unsigned(flat_head) % args.key.heads;
  const int key_tile = unsigned(rank) / args.grad_key.parts, part = unsigned(rank) % args.grad_key.parts;
  if (threadIdx.x == 0) shared.flat_head = flat_head, shared.part = part;

  const int first_key = key_tile * Tiles::kKeys, keys = args.band.keys - first_key;
  RowCopy<typename Storage::Key, Tiles::kThreads> key_copy(args.key, batch, kv_head, first_key);
  RowCopy<typename Storage::Value, Tiles::kThreads> value_copy(args.value, batch, kv_head, first_key);
  key_copy.start(shared.key, keys);
  value_copy.start(shared.value, keys);
  StepLoader<Tiles> loader(args, batch, Steps::of(args, kv_head, key_tile, part));
  loader.start(shared.stages[0]);
  key_copy.finish(shared.key);
  value_copy.finish(shared.value);
  loader.finish(shared.stages[0]);
  arch::wait_for_copies();

  BackwardWarp<Element, Tiles> warp(args, shared, key_tile);
#pragma unroll 1
  for (int at = 0; loader.has_step(); at ^= Tiles::kStages - 1) {
    auto &stage = shared.stages[at], &next = shared.stages[at ^ (Tiles::kStages - 1)];
    warp.take_own_queries(stage);
    const QueryBlockHeader header = stage.block.header;  // before the stage is given up
    __syncthreads();
    warp.take_team_queries(stage);
    if constexpr (Tiles::kStages == 1 && Tiles::kTeamSize > 1) __syncthreads();
    loader.start(next);
    warp.add_grad_query(header);
    loader.finish(next);
    arch::wait_for_copies();
    if (args.grad_key.sums != nullptr && loader.steps_left() % kLongestSumSteps<Element, Tiles> == 0) warp.park();
  }
  if (args.grad_key.sums == nullptr) warp.store();
}

template <typename Element, typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kBlocks)
    backward_kernel(const BackwardArguments<Tiles> args) {
  ATTNMUX_STATE_SHARED_BYTES(BackwardStorage<Tiles>);
  if constexpr (Tiles::kIsTargeted) {
    backward_tile<Element, Tiles>(args);
  } else {
    arch::trap();
  }
}

template <typename Element, typename Tiles>
void launch_backward_tiled(const BackwardParams& params, const Launch& launch) {
  constexpr int kHeadDim = Tiles::kHeadDim, kValueDim = Tiles::kValueDim, kWarpSize = Tiles::kThreads / Tiles::kWarps;
  const DeviceFacts& device = device_facts(launch.device);
  const ForwardParams& forward = params.forward;
  const TensorView &query = forward.query, &key = forward.key;
  BackwardArguments<Tiles> args{query, key, forward.value, params.grad_out};
  args.band = forward.band;
  args.scale = ScoreScale::of(forward.scale);
  args.group = query.heads / key.heads;
  args.deterministic = params.deterministic;

  const int kv_heads = key.batch * key.heads, key_tiles = ceil_div(key.length, Tiles::kKeys);
  const int parts = choose_parts(args.band, kv_heads, args.group, Tiles::kQueries, Tiles::kKeys,
                                 device.multiprocessors * Tiles::kBlocks);
  args.order = BlockOrder::plan(args.band, kv_heads, key_tiles * parts, device, Tiles::kBlocks);
  const int64_t most_steps =
      ceil_div<int64_t>(widest_reach(args.band, Tiles::kKeys, query.length), Tiles::kQueries) * args.group;
  const bool is_parked = parts > 1 || most_steps > kLongestSumSteps<Element, Tiles>;
  const auto gradient_sums = [&](const TensorView& gradient, size_t columns, float scale) {
    float* sums = is_parked ? allocate_zeros(args.order.tiles() * columns * Tiles::kKeys, launch) : nullptr;
    return GradientSums{sums, gradient, key_tiles * Tiles::kKeys, parts, scale};
  };
  args.grad_key = gradient_sums(params.grad_key, kHeadDim, forward.scale);
  args.grad_value = gradient_sums(params.grad_value, kValueDim, 1.f);
  const int head_blocks = ceil_div(query.length, Tiles::kQueries), blocks = query.batch * query.heads * head_blocks;
  const int64_t counters = params.deterministic ? 1 + int64_t(blocks) * Tiles::kWarps : 0;
  args.workspace = decltype(args.workspace)::sized_for(forward).allocated(counters, launch);

  launch_prepare<Element, kValueDim>(params, args.workspace, {Tiles::kKeys, true, true, {}, {}}, launch);
  launch_kernel<backward_kernel<Element, Tiles>>(
      {args.order.tiles(), Tiles::kThreads, arch::kDynamicSharedBytes<BackwardStorage<Tiles>>}, launch, args);
  launch_finish<Element, kHeadDim>(
      {args.workspace.grad_query_sums, params.grad_query, head_blocks * Tiles::kQueries, 1, forward.scale}, kWarpSize,
      launch);
  if (!is_parked) return;
  launch_finish<Element, kHeadDim>(args.grad_key, kWarpSize, launch);
  launch_finish<Element, kValueDim>(args.grad_value, kWarpSize, launch);
}

template <typename Element, int kHeadDim, int kValueDim, Flavour kFlavour>
void launch_backward(const BackwardParams& params, const Launch& launch) {
  visit_family(device_facts(launch.device).family, [&](auto family) {
    constexpr Family kFamily = first_alike(arch::backward_shape, wider(kHeadDim, kValueDim), decltype(family)::value);
    launch_backward_tiled<Element, BackwardTiles<kFamily, kHeadDim, kValueDim>>(params, launch);
  });
}

}  // namespace attnmux::portable
