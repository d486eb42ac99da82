// Attention forward on Hopper. One persistent block for each SM draws tiles of 64 queries a warpgroup.
//
// Roles
//   warp 0, one thread   draws tickets, publishes each tile, and loads its Q and its K blocks
//   warp 1, one thread   loads V blocks; being apart from K, it never holds back a key that is needed sooner
//   maths warpgroups     start Q*K for block j together with P*V for block j-1, then take the softmax of block j.
//                        They take turns to start products, so that one's softmax runs under another's products.
//
// Shared memory: rings of Q, K and V tiles. With two Q stages, O leaves through the rows that held its Q.
//
// Barriers: each ring is a Pipe. K is released when its scores land, V when its product ends, and Q after the tile's
// last scores or, if O leaves through it, once TMA has read O. The turn is a token passed round named barriers; every
// warpgroup takes it once for each key block of the tile, also for blocks that it skips.
//
// Key blocks run from last to first, which puts a causal tile's skipped and masked blocks at its start.
#pragma once

#include "arch/fragment_map.cuh"
#include "arch/fragment_store.cuh"
#include "common/long_sum.cuh"
#include "common/schedule.h"
#include "hopper/host.h"
#include "hopper/pipe.cuh"
#include "hopper/shared_tile.cuh"
#include "hopper/tiles.h"

namespace attnmux::hopper {

struct ForwardArguments {
  CUtensorMap query_map, key_map, value_map, out_map;
  TensorView out;
  RowStats* stats;
  Band band;
  ScoreScale scale;
  TileOrder order;
  int group;          // query heads for each KV head
  float* long_sums;   // null when no tile is too long for one sum
  unsigned* tickets;  // null when every block has one tile
};

// A second Q stage lets the next tile's first product start early, and lets O leave through the first.
template <typename Tiles>
constexpr bool kHasSpareQuery = Tiles::kQueryStages > 1;

struct ForwardWork {
  int batch, head, first_query;
  Range key_blocks;  // empty when the work has run out
};

template <typename Tiles>
struct ForwardStorage {
  static constexpr int kQueries = 64 * Tiles::kWarpgroups;
  using QueryTile = SharedTile<kQueries, Tiles::kHeadDim>;
  using KeyTile = SharedTile<Tiles::kKeys, Tiles::kHeadDim>;
  using ValueTile = SharedTile<Tiles::kKeys, Tiles::kValueDim>;

  QueryTile query[Tiles::kQueryStages];
  KeyTile key[Tiles::kKeyStages];
  ValueTile value[Tiles::kKeyStages];
  Pipe<Tiles::kQueryStages> query_pipe;
  Pipe<Tiles::kKeyStages> key_pipe;
  Pipe<Tiles::kKeyStages> value_pipe;
  WorkQueue<ForwardWork> work;
};

template <typename Tiles>
__device__ __forceinline__ void load_queries_and_keys(const ForwardArguments& args, ForwardStorage<Tiles>& shared) {
  using Storage = ForwardStorage<Tiles>;
  WorkQueue<ForwardWork>::At work_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kKeyStages> key_at;
  const unsigned tiles = args.order.tiles();
  for (unsigned ticket = blockIdx.x; ticket < tiles;) {
    const auto [flat_head, rank] = args.order.at(ticket);
    const int batch = unsigned(flat_head) / args.out.heads, head = unsigned(flat_head) % args.out.heads;
    const int first_query = (args.order.ranks - 1 - rank) * Storage::kQueries;
    Range blocks = args.band.keys_seen_by(first_query, Storage::kQueries).blocks(Tiles::kKeys);
    if (blocks.size() == 0) blocks = {0, 1};  // one masked block gives queries with no key their zeros
    shared.work.publish(work_at, {batch, head, first_query, blocks});

    const auto load_key = [&, kv_head = unsigned(head) / args.group](int block) {
      arch::Barrier& full = shared.key_pipe.claim(key_at, Storage::KeyTile::kBytes);
      shared.key[key_at.stage()].load(args.key_map, batch, kv_head, block * Tiles::kKeys, full);
      key_at.advance();
    };
    // A single Q stage comes free only after the slot for the first K does.
    int block = blocks.end - 1;
    if constexpr (!kHasSpareQuery<Tiles>) {
      Storage::QueryTile::prefetch(args.query_map, batch, head, first_query);
      load_key(block--);
    }
    arch::Barrier& full = shared.query_pipe.claim(query_at, Storage::QueryTile::kBytes);
    shared.query[query_at.stage()].load(args.query_map, batch, head, first_query, full);
    query_at.advance();
#pragma unroll 1
    while (block >= blocks.begin) load_key(block--);

    // Every tile draws once, so the counter wraps back to zero with the launch's last draw.
    ticket = args.tickets == nullptr ? tiles : gridDim.x + atomicInc(args.tickets, tiles - 1);
  }
  shared.work.publish(work_at, {});
}

template <typename Tiles>
__device__ __forceinline__ void load_values(const ForwardArguments& args, ForwardStorage<Tiles>& shared) {
  WorkQueue<ForwardWork>::At work_at;
  Cursor<Tiles::kKeyStages> value_at;
  for (ForwardWork work; (work = shared.work.take_as_thread(work_at)).key_blocks.size() > 0;) {
    const int kv_head = unsigned(work.head) / args.group;
#pragma unroll 1
    for (int block = work.key_blocks.end - 1; block >= work.key_blocks.begin; --block) {
      arch::Barrier& full = shared.value_pipe.claim(value_at, ForwardStorage<Tiles>::ValueTile::kBytes);
      shared.value[value_at.stage()].load(args.value_map, work.batch, kv_head, block * Tiles::kKeys, full);
      value_at.advance();
    }
  }
  shared.value_pipe.drain(value_at);
}

// One maths warpgroup. Its members all live in registers.
template <typename Element, typename Tiles>
class ForwardWarpgroup {
  using ScoreMap = arch::QueriesAsRows<Tiles::kKeys, arch::kWarpgroupWarps>;
  using OutMap = arch::QueriesAsRows<Tiles::kValueDim, arch::kWarpgroupWarps>;

 public:
  using Parked = ParkedOutput<OutMap>;
  static constexpr int kLongestSumBlocks = std::bit_floor(unsigned(kLongestSum<Element> / Tiles::kKeys));

  __device__ __forceinline__ ForwardWarpgroup(const ForwardArguments& args, ForwardStorage<Tiles>& shared, int warp)
      : args_(args), shared_(shared), warp_(warp), index_(warp / arch::kWarpgroupWarps) {}

  __device__ __forceinline__ void run() {
    if (index_ == Tiles::kWarpgroups - 1) pass_turn();
    ForwardWork work = shared_.work.take_as_warp(work_at_);
    open_tile(work);
    while (true) {
      const int top = top_block(work);
      softmax_.reset();
      accept_scores(work, top);
      softmax_.exponentiate(scores_, args_.scale);
      arch::to_operand<Element>(scores_, weights_);
      release_output_rows();

#pragma unroll 1
      for (int summed = 1; summed <= top - work.key_blocks.begin; ++summed) {
        shared_.key_pipe.wait_until_full(key_at_);
        start_scores();
        start_output(summed > 1);
        pass_turn();
        arch::finish_products<1>(scores_);
        accept_scores(work, top - summed);
        arch::finish_products<0>(out_);
        shared_.value_pipe.release(value_at_);
        if (!softmax_.template try_to_weigh<Element>(scores_, weights_, args_.scale)) {
          softmax_.exponentiate(scores_, args_.scale);
          softmax_.template rescale<OutMap>(out_);
          arch::to_operand<Element>(scores_, weights_);
        }
        if (summed % kLongestSumBlocks == 0) {
          if (summed > kLongestSumBlocks) parked_output().add_to(out_, softmax_, args_.scale);
          parked_output().take(out_, softmax_);
          arch::pin(out_);
        }
      }

      const bool has_output = top > work.key_blocks.begin;
      const ForwardWork next = shared_.work.take_as_warp(work_at_);
      const bool has_next = next.key_blocks.size() > 0;
      if (kHasSpareQuery<Tiles> && has_next && top_block(next) == next.key_blocks.end - 1) {
        start_output(has_output);
        start_first_scores();
        arch::finish_products<1>(out_);
        close_tile(work);
        arch::finish_products<0>(scores_);
      } else {
        start_output(has_output);
        arch::finish_products<0>(out_);
        close_tile(work);
        if (!has_next) break;
        open_tile(next);
      }
      work = next;
    }
    release_output_rows();
  }

 private:
  __device__ __forceinline__ int first_query(const ForwardWork& work) const { return work.first_query + index_ * 64; }

  // The last key block that this warpgroup's own queries see, or else the tile's first.
  __device__ __forceinline__ int top_block(const ForwardWork& work) const {
    const Range blocks = args_.band.keys_seen_by(first_query(work), 64).blocks(Tiles::kKeys);
    return larger(blocks.end - 1, work.key_blocks.begin);
  }

  __device__ __forceinline__ Parked parked_output() const {
    return Parked(args_.long_sums, blockIdx.x * Tiles::kWarpgroups * arch::kWarpgroupWarps + warp_);
  }

  __device__ __forceinline__ void take_turn() { arch::named_barrier_sync(1 + index_, 2 * arch::kWarpgroupSize); }

  __device__ __forceinline__ void pass_turn() {
    const int next = index_ + 1 == Tiles::kWarpgroups ? 0 : index_ + 1;
    arch::named_barrier_arrive(1 + next, 2 * arch::kWarpgroupSize);
  }

  __device__ __forceinline__ void start_scores() {
    take_turn();
    arch::start_product<Element, Tiles::kHeadDim>(
        scores_, shared_.query[query_at_.stage()].template operand<SumOver::Columns>(index_ * 64),
        shared_.key[key_at_.stage()].template operand<SumOver::Columns>(), false);
  }

  __device__ __forceinline__ void start_first_scores() {
    wait_until_both_full(shared_.query_pipe, query_at_, shared_.key_pipe, key_at_);
    start_scores();
    pass_turn();
  }

  __device__ __forceinline__ void start_output(bool accumulate) {
    shared_.value_pipe.wait_until_full(value_at_);
    arch::start_product<Element, Tiles::kKeys>(
        out_, weights_, shared_.value[value_at_.stage()].template operand<SumOver::Rows>(), accumulate);
  }

  __device__ __forceinline__ void accept_scores(const ForwardWork& work, int block) {
    shared_.key_pipe.release(key_at_);
    if (block == work.key_blocks.begin) {
      if constexpr (!kHasSpareQuery<Tiles>) shared_.query_pipe.empty(query_at_).arrive_as_warp();
      query_at_.advance();
    }
    prepare_scores<ScoreMap>(scores_, args_.scale, args_.band,
                             {first_query(work), 64, block * Tiles::kKeys, Tiles::kKeys});
  }

  // Lets the blocks above this warpgroup's diagonal go by, then computes the first scores.
  __device__ __forceinline__ void open_tile(const ForwardWork& work) {
#pragma unroll 1
    for (int block = work.key_blocks.end - 1; block > top_block(work); --block) {
      take_turn();
      pass_turn();
      release_output_rows();
      shared_.key_pipe.wait_until_full(key_at_);
      shared_.key_pipe.release(key_at_);
      shared_.value_pipe.wait_until_full(value_at_);
      shared_.value_pipe.release(value_at_);
    }
    start_first_scores();
    arch::finish_products<0>(scores_);
  }

  __device__ __forceinline__ void close_tile(const ForwardWork& work) {
    shared_.value_pipe.release(value_at_);
    if (top_block(work) - work.key_blocks.begin >= kLongestSumBlocks)
      parked_output().add_to(out_, softmax_, args_.scale);
    const TensorView& out = args_.out;
    const int64_t head_start = int64_t(work.batch * out.heads + work.head) * out.length;
    float normaliser[ScoreMap::kQueries];
    softmax_.finish(normaliser, args_.scale, args_.stats ? args_.stats + head_start : nullptr, first_query(work),
                    out.length);
    uint32_t pairs[OutMap::kValues / 2];
#pragma unroll
    for (int i = 0; i < OutMap::kValues; i += 2) {
      const float factor = normaliser[OutMap::query_slot(i)];
      pairs[i / 2] = arch::pack<Element>(out_[i] * factor, out_[i + 1] * factor);
    }
    const int row = work.first_query + warp_ * 16;
    if constexpr (kHasSpareQuery<Tiles>) {
      shared_.query[output_at_.stage()].store_through(warp_ * 16, pairs, args_.out_map, work.batch, work.head, row);
      holds_output_rows_ = true;
    } else {
      arch::store_rows(pairs, arch::Corner::of(out, work.batch, work.head, row));
    }
  }

  // Put off until TMA has had time to read the previous tile's output.
  __device__ __forceinline__ void release_output_rows() {
    if (!kHasSpareQuery<Tiles> || !holds_output_rows_) return;
    arch::wait_for_store_reads();
    shared_.query_pipe.release(output_at_);
    holds_output_rows_ = false;
  }

  const ForwardArguments& args_;
  ForwardStorage<Tiles>& shared_;
  const int warp_, index_;  // among the maths warps, and the maths warpgroups
  WorkQueue<ForwardWork>::At work_at_;
  Cursor<Tiles::kQueryStages> query_at_, output_at_;
  Cursor<Tiles::kKeyStages> key_at_;
  Cursor<Tiles::kKeyStages> value_at_;
  bool holds_output_rows_ = false;
  OnlineSoftmax<ScoreMap, Tiles::kSlack> softmax_;
  float scores_[ScoreMap::kValues];
  uint32_t weights_[ScoreMap::kValues / 2];
  float out_[OutMap::kValues];
};

template <typename Element, typename Tiles>
__global__ void __launch_bounds__((Tiles::kWarpgroups + 1) * arch::kWarpgroupSize, 1)
    forward_kernel(const __grid_constant__ ForwardArguments args) {
  constexpr int kMathsWarps = Tiles::kWarpgroups * arch::kWarpgroupWarps;
  auto& shared = shared_storage<ForwardStorage<Tiles>>();
  if (threadIdx.x == 0) {
    arch::prefetch_map(args.query_map);
    arch::prefetch_map(args.key_map);
    arch::prefetch_map(args.value_map);
    shared.query_pipe.init(1, kMathsWarps);
    shared.key_pipe.init(1, kMathsWarps);
    shared.value_pipe.init(1, kMathsWarps);
    shared.work.init(kMathsWarps + 1);
    arch::fence_for_async_reads();
  }
  __syncthreads();

  const int warp = arch::warp_index();
  if (warp < arch::kWarpgroupWarps) {
    arch::shrink_registers<Tiles::kWarpgroups == 2 ? 24 : 32>();
    if (warp == 0 && arch::is_elected()) load_queries_and_keys(args, shared);
    if (warp == 1 && arch::is_elected()) load_values(args, shared);
  } else {
    arch::grow_registers<Tiles::kWarpgroups == 2 ? 240 : 160>();
    ForwardWarpgroup<Element, Tiles>(args, shared, warp - arch::kWarpgroupWarps).run();
  }
}

template <typename Element, typename Tiles>
void launch_forward_tiled(const ForwardParams& params, const Launch& launch) {
  using Storage = ForwardStorage<Tiles>;
  const DeviceFacts& device = device_facts(launch.device);
  const TensorView &query = params.query, &key = params.key;
  ForwardArguments args;
  args.query_map = tensor_map(query, Storage::kQueries);
  args.key_map = tensor_map(key, Tiles::kKeys);
  args.value_map = tensor_map(params.value, Tiles::kKeys);
  if (kHasSpareQuery<Tiles>) args.out_map = tensor_map(params.out, 16);
  args.out = params.out;
  args.stats = params.stats;
  args.band = params.band;
  args.scale = ScoreScale::of(params.scale);
  args.group = query.heads / key.heads;
  args.order = TileOrder::plan(params.band, query.batch * query.heads, ceil_div(query.length, Storage::kQueries),
                               device.multiprocessors);
  const int blocks = smaller(args.order.tiles(), device.multiprocessors);
  using Warpgroup = ForwardWarpgroup<Element, Tiles>;
  const size_t parked_bytes = blocks * Tiles::kWarpgroups * arch::kWarpgroupWarps * Warpgroup::Parked::kBytes;
  const bool is_long = key.length > Warpgroup::kLongestSumBlocks * Tiles::kKeys;
  args.long_sums = is_long ? static_cast<float*>(launch.allocate(parked_bytes)) : nullptr;
  args.tickets = args.order.tiles() > blocks ? ticket_counter(launch) : nullptr;
  launch_kernel<forward_kernel<Element, Tiles>>(
      {blocks, (Tiles::kWarpgroups + 1) * arch::kWarpgroupSize, sizeof(Storage)}, launch, args);
}

template <typename Element, int kHeadDim, int kValueDim, Flavour kFlavour>
void launch_forward(const ForwardParams& params, const Launch& launch) {
  launch_forward_tiled<Element, ForwardTiles<kHeadDim, kValueDim>>(params, launch);
}

}  // namespace attnmux::hopper
