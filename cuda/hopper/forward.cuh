// Attention forward on Hopper. Persistent blocks, usually one for each SM, draw tiles of 64 queries a warpgroup.
//
// Roles
//   warp 0, one thread   draws tickets, publishes each tile, and loads its Q and its K blocks
//   warp 1, one thread   loads V blocks; being apart from K, it never holds back a key that is needed sooner
//   maths warpgroups     start Q*K for block j together with P*V for block j-1, then take the softmax of block j.
//                        They take turns to start products, so that one's softmax runs under another's products.
//
// Shared memory (forward_loaders.cuh): rings of Q, K and V tiles. With two Q stages, O leaves through the rows that
// held its Q.
//
// Barriers: each ring is a Pipe. K is released when its scores land, V when its product ends, and Q after the tile's
// last scores or, if O leaves through it, once TMA has read O. The turn is a token passed round named barriers; every
// warpgroup takes it once for each key block of the tile, also for blocks that it skips.
//
// Key blocks run from last to first, which puts a causal tile's skipped and masked blocks at its start.
#pragma once

#include <cmath>

#include "arch/fragment_map.cuh"
#include "arch/fragment_store.cuh"
#include "common/dropout.cuh"
#include "common/long_sum.cuh"
#include "hopper/forward_loaders.cuh"
#include "hopper/host.h"
#include "hopper/tiles.h"

namespace attnmux::hopper {

// One maths warpgroup. Its members all live in registers.
template <typename Element, typename Tiles>
class ForwardWarpgroup {
  using ScoreMap = arch::QueriesAsRows<Tiles::kKeys, arch::kWarpgroupWarps>;
  using OutMap = arch::QueriesAsRows<Tiles::kValueDim, arch::kWarpgroupWarps>;
  using Weights = uint32_t[ScoreMap::kValues / 2];
  static constexpr bool kLoadsBiasEarly =
      Tiles::kFlavour == Flavour::Masked && Tiles::kValueDim <= 64;  // registers allow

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
      if constexpr (Tiles::kIsVaried && !kLoadsBiasEarly) batch_ = arch::uniform(sequence(work).index);
      if (has_dropout()) dropout_stream_ = {args_.dropout, batch_, work.head};
      accept_scores(work, top);
      softmax_.start(scores_, args_.scale);
      arch::to_operand<Element>(scores_, weights_);
      drop_weights(work, weights_);
      release_output_rows();

#pragma unroll 1
      for (int summed = 1; summed <= top - work.key_blocks.begin; ++summed) {
        shared_.key_pipe.wait_until_full(key_at_);
        read_note();
        if constexpr (kLoadsBiasEarly) load_bias(work);
        start_scores();
        start_output(summed > 1);
        pass_turn();
        arch::finish_products<1>(scores_);
        accept_scores(work, top - summed);
        if (!finish_output_and_try_to_weigh(work)) {
          softmax_.exponentiate(scores_, args_.scale);
          softmax_.template rescale<OutMap>(out_);
          arch::to_operand<Element>(scores_, weights_);
          drop_weights(work, weights_);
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
        start_first_scores(next);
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
  __device__ __forceinline__ int head_offset() const { return index_ & pairs_heads<Tiles>(args_); }

  __device__ __forceinline__ int first_query(const ForwardWork& work) const {
    return work.first_query + (index_ - head_offset()) * 64;
  }

  __device__ __forceinline__ decltype(auto) sequence(const ForwardWork& work) const {
    return shared_.sequences.get(work.sequence, args_.tiles);
  }

  __device__ __forceinline__ ScoreBlock score_block(const ForwardWork& work, int block) const {
    return {first_query(work), 64, block * Tiles::kKeys, Tiles::kKeys};
  }

  // The last key block that this warpgroup's own queries see, or else the tile's first.
  __device__ __forceinline__ int top_block(const ForwardWork& work) const {
    if (Tiles::kIsVaried && args_.changes.table.lists != nullptr) return work.key_blocks.end - 1;
    const Range blocks = sequence(work).band.keys_seen_by(first_query(work), 64).blocks(Tiles::kKeys);
    return larger((Tiles::kIsVaried ? arch::uniform(blocks.end) : blocks.end) - 1, work.key_blocks.begin);
  }

  __device__ __forceinline__ Parked parked_output() const {
    return Parked(args_.long_sums, blockIdx.x * Tiles::kWarpgroups * arch::kWarpgroupWarps + warp_);
  }

  __device__ __forceinline__ void take_turn() {
    if constexpr (Tiles::kWarpgroups > 1) arch::named_barrier_sync(1 + index_, 2 * arch::kWarpgroupSize);
  }

  __device__ __forceinline__ void pass_turn() {
    const int next = index_ + 1 == Tiles::kWarpgroups ? 0 : index_ + 1;
    if constexpr (Tiles::kWarpgroups > 1) arch::named_barrier_arrive(1 + next, 2 * arch::kWarpgroupSize);
  }

  // Call once K has landed.
  __device__ __forceinline__ void read_note() {
    if constexpr (Tiles::kIsVaried) {
      note_ = shared_.notes[key_at_.stage()];
      note_.make_uniform();
    }
  }

  __device__ __forceinline__ void load_bias(const ForwardWork& work) {
    bias_ = {};  // or its registers would stay reserved through the softmax
    if (!note_.adds_shared_bias()) return;
    const unsigned query_tile = unsigned(work.first_query) / ForwardStorage<Tiles>::kQueries;
    bias_.load(args_.bias, args_.bias.tile(batch_, work.head, query_tile, note_.index()));
  }

  __device__ __forceinline__ void start_scores() {
    take_turn();
    arch::start_product<Element, Tiles::kHeadDim>(
        scores_, shared_.query[query_at_.stage()].template operand<SumOver::Columns>(index_ * 64),
        shared_.key[key_at_.stage()].template operand<SumOver::Columns>(), false);
  }

  __device__ __forceinline__ void start_first_scores(const ForwardWork& work) {
    wait_until_both_full(shared_.query_pipe, query_at_, shared_.key_pipe, key_at_);
    read_note();
    if constexpr (kLoadsBiasEarly) {  // the tile before may still be closing
      batch_ = arch::uniform(sequence(work).index);
      load_bias(work);
    }
    start_scores();
    pass_turn();
  }

  __device__ __forceinline__ void start_output(bool accumulate) {
    shared_.value_pipe.wait_until_full(value_at_);
    arch::start_product<Element, Tiles::kKeys>(
        out_, weights_, shared_.value[value_at_.stage()].template operand<SumOver::Rows>(), accumulate);
  }

  __device__ __forceinline__ bool has_dropout() const {
    return Tiles::kFlavour == Flavour::Full && built::kDropout && args_.dropout.state != nullptr;
  }

  __device__ __forceinline__ void drop_weights(const ForwardWork& work, Weights& weights) {
    if (has_dropout())
      drop_own_pairs<ScoreMap>(weights, args_.dropout, dropout_stream_, score_block(work, note_.index()));
  }

  // With no branch between them, dropout's integer work runs under the exponentials.
  __device__ __forceinline__ bool try_to_weigh(const ForwardWork& work, Weights& weights) {
    if (!has_dropout()) return softmax_.try_to_weigh(scores_, weights, args_.scale, [] {});
    return softmax_.try_to_weigh(scores_, weights, args_.scale, [&] { drop_weights(work, weights); });
  }

  // The running product reads the weights, so new ones can be made under it only in registers of their own.
  __device__ __forceinline__ bool finish_output_and_try_to_weigh(const ForwardWork& work) {
    Weights next;
    const bool is_weighed = Tiles::kWeighsEarly && try_to_weigh(work, next);
    arch::finish_products<0>(out_);
    shared_.value_pipe.release(value_at_);
    if constexpr (Tiles::kWeighsEarly) {
      arch::replace_operand(weights_, next);
      return is_weighed;
    } else {
      return try_to_weigh(work, weights_);
    }
  }

  __device__ __forceinline__ void accept_scores(const ForwardWork& work, int block) {
    shared_.key_pipe.release(key_at_);
    if (block == work.key_blocks.begin) {
      if constexpr (!kHasSpareQuery<Tiles>) shared_.query_pipe.empty(query_at_).arrive_as_warp();
      query_at_.advance();
    }
    if constexpr (Tiles::kIsVaried) {
      const bool scales_with_bias =
          Tiles::kFlavour == Flavour::Masked && note_.adds_shared_bias() && args_.has_exact_scale;
      if (!scales_with_bias) scale_and_cap<Tiles::kFlavour>(scores_, args_.scale, args_.changes);
      if (note_.adds_shared_bias()) {
        if constexpr (!kLoadsBiasEarly) load_bias(work);
        bias_.add_to(scores_, scales_with_bias ? args_.scale.early : 1.f);
      }
      if (!note_.needs_bias_or_mask()) return;
      bias_and_mask<Element, ScoreMap, Tiles::kKeys>(scores_, args_.changes, scored_head(sequence(work), work.head),
                                                     score_block(work, note_.index()), note_.cover());
    } else {
      prepare_scores<ScoreMap>(scores_, args_.scale, args_.tiles.band, score_block(work, block));
    }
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
    start_first_scores(work);
    arch::finish_products<0>(scores_);
  }

  __device__ __forceinline__ void close_tile(const ForwardWork& work) {
    shared_.value_pipe.release(value_at_);
    if (top_block(work) - work.key_blocks.begin >= kLongestSumBlocks)
      parked_output().add_to(out_, softmax_, args_.scale);
    const TensorView& out = args_.out;
    const auto& own = sequence(work);
    const int head = work.head + head_offset();
    const int64_t head_start = own.flat_query(out, head, args_.tiles.is_packed<Tiles::kIsVaried>());
    const bool has_sink = Tiles::kIsVaried && built::kSinks && args_.sinks != nullptr && arch::uniform(own.index) >= 0;
    float normaliser[ScoreMap::kQueries];
    softmax_.finish(normaliser, args_.scale, Tiles::kFlavour == Flavour::Full ? args_.dropout.keep_scale : 1.f,
                    args_.stats ? args_.stats + head_start : nullptr, first_query(work), own.band.queries,
                    has_sink ? args_.sinks + head : nullptr);
    const int batch = own.query_batch,
              row = args_.tiles.query_row(own) + work.first_query + warp_ * 16 - head_offset() * 64;
    // Returns whether the output was finite. It is written either way, so that nothing waits for the answer.
    const auto write_output = [&] {
      uint32_t pairs[OutMap::kValues / 2];
#pragma unroll
      for (int i = 0; i < OutMap::kValues; i += 2) {
        const float factor = normaliser[OutMap::query_slot(i)];
        pairs[i / 2] = arch::pack<Element>(out_[i] * factor, out_[i + 1] * factor);
      }
      const bool is_finite = arch::are_finite<Element>(pairs);
      if constexpr (kHasSpareQuery<Tiles>) {
        shared_.query[output_at_.stage()].write_rows(warp_ * 16, pairs);
      } else {
        arch::store_rows(pairs, arch::Corner::of(out, batch, head, row));
      }
      return is_finite;
    };
#pragma unroll 1
    for (bool is_mended = false; arch::any_lane(!write_output()) && !is_mended; is_mended = true)
      remove_overshoot<Element, OutMap>(out_, normaliser);
    if constexpr (kHasSpareQuery<Tiles>) {
      shared_.query[output_at_.stage()].template send_rows<Tiles::kValueDim>(warp_ * 16, args_.out_map, batch, head,
                                                                             row);
      holds_output_rows_ = true;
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
  StepNote note_;
  int batch_;  // Sequence::index
  BiasFragment<Element, ForwardBiasLayout<Tiles>> bias_;
  DropoutStream dropout_stream_{};
  OnlineSoftmax<Element, ScoreMap, Tiles::kSlack, true> softmax_;
  float scores_[ScoreMap::kValues];
  Weights weights_;
  float out_[OutMap::kValues];
};

template <typename Element, typename Tiles>
__global__ void __launch_bounds__((Tiles::kWarpgroups + 1) * arch::kWarpgroupSize, Tiles::kBlocks)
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
  if constexpr (Tiles::kIsVaried) {
    arch::wait_for_previous_kernel();
    // The roles count on a first tile, and sequences with bad offsets have none.
    if (arch::any_lane(blockIdx.x >= args.tiles.template tickets<true>())) return;
  }

  const int warp = arch::warp_index();
  if (warp < arch::kWarpgroupWarps) {
    arch::shrink_registers<Tiles::kLoaderRegisters>();
    if (warp == 0 && arch::is_elected()) load_queries_and_keys(args, shared);
    if (warp == 1 && arch::is_elected()) load_values(args, shared);
  } else {
    arch::grow_registers<Tiles::kMathsRegisters>();
    ForwardWarpgroup<Element, Tiles>(args, shared, warp - arch::kWarpgroupWarps).run();
  }
}

// Whether two warpgroups take two heads' queries. Otherwise the last tile of every head would leave one idle, while
// other tiles wait.
inline bool should_pair_heads(const TensorView& query, int kv_heads, int workers) {
  const int64_t single_tiles = int64_t(query.batch) * query.heads * ceil_div(query.length, 128);
  return query.heads / kv_heads % 2 == 0 && ceil_div(query.length, 64) % 2 == 1 && single_tiles > workers;
}

template <typename Element, typename Tiles>
void launch_forward_tiled(const ForwardParams& params, const Launch& launch) {
  using Storage = ForwardStorage<Tiles>;
  const int workers = device_facts(launch.device).multiprocessors * Tiles::kBlocks;
  const TensorView &query = params.query, &key = params.key;
  const Variations& variations = params.variations;
  const bool is_packed = variations.is_packed();
  ForwardArguments args;
  args.group = query.heads / key.heads;
  args.pairs_heads = Tiles::kMayPairHeads && should_pair_heads(query, key.heads, workers);
  args.query_map = tensor_map(query, tile_queries<Tiles>(args), is_packed, 1 + args.pairs_heads);
  args.key_map = tensor_map(key, Tiles::kKeys, is_packed);
  args.value_map = tensor_map(params.value, Tiles::kKeys, is_packed);
  if (kHasSpareQuery<Tiles>) args.out_map = tensor_map(params.out, 16, is_packed);
  args.out = params.out;
  args.stats = params.stats;
  args.scale = score_scale(params);
  int exponent;
  args.has_exact_scale = std::frexp(params.scale, &exponent) == 0.5f;
  args.dropout = variations.dropout;
  args.sinks = variations.sinks;

  // The counter may need clearing, which must not come between a pass and the kernel chained to it.
  const bool has_mask = variations.mask.data != nullptr, has_pass = has_mask || is_packed;
  args.tickets = has_pass ? zeroed_counters(1, launch) : nullptr;
  args.changes = ScoreChanges::of(params, forward_mask_table(params, Storage::kQueries, Tiles::kKeys, launch));
  args.bias = {};
  if constexpr (Tiles::kIsVaried)
    args.bias = copy_shared_bias<Element, ForwardBiasLayout<Tiles>>(params, false, launch);
  args.tiles = {params.band, {}, query.heads >> args.pairs_heads};
  if (is_packed) {
    args.tiles.packed = plan_packed_tiles(params, {Storage::kQueries, query.heads, workers}, launch);
  } else {
    const int ranks = ceil_div(query.length, tile_queries<Tiles>(args));
    // As many tiles as have their keys in L2 together go strictly longest first.
    const TileOrder::Tail sorted{(Tiles::kHeadDim <= 128 ? 4 : 3) * workers, ranks};
    const auto tail = params.band.is_lopsided() && !has_mask ? sorted : TileOrder::Tail::modest(workers);
    args.tiles.order = TileOrder::plan(params.band, query.batch * args.tiles.heads, ranks, tail, 1, has_mask);
  }
  // Packed sequences have at least the tiles of one long one.
  const int sure_tiles = is_packed ? query.heads * ceil_div(query.length, Storage::kQueries) : args.tiles.order.tiles();
  const int blocks = smaller(sure_tiles, workers);
  if (!has_pass && sure_tiles > blocks) args.tickets = zeroed_counters(1, launch);

  using Warpgroup = ForwardWarpgroup<Element, Tiles>;
  const size_t parked_bytes = blocks * Tiles::kWarpgroups * arch::kWarpgroupWarps * Warpgroup::Parked::kBytes;
  const bool is_long = key.length > Warpgroup::kLongestSumBlocks * Tiles::kKeys;
  args.long_sums = is_long ? static_cast<float*>(launch.allocate(parked_bytes)) : nullptr;
  launch_kernel<forward_kernel<Element, Tiles>>(
      {blocks, (Tiles::kWarpgroups + 1) * arch::kWarpgroupSize, sizeof(Storage), has_pass}, launch, args);
}

// A step of three warpgroups takes only an eighth longer than one of two, so two pay only if they add no wave.
inline bool prefers_two_warpgroups(const TensorView& query, int kv_heads, int workers) {
  const int64_t heads = int64_t(query.batch) * query.heads, shares = ceil_div(query.length, 64);
  const int64_t tiles_of_two =
      should_pair_heads(query, kv_heads, workers) ? heads / 2 * shares : heads * ceil_div<int64_t>(shares, 2);
  return 8 * ceil_div<int64_t>(tiles_of_two, workers) <
         9 * ceil_div<int64_t>(heads * ceil_div<int64_t>(shares, 3), workers);
}

template <typename Element, int kHeadDim, int kValueDim, Flavour kFlavour>
void launch_forward(const ForwardParams& params, const Launch& launch) {
  using Tiles = ForwardTiles<kHeadDim, kValueDim, kFlavour>;
  if constexpr (kHeadDim <= 128) {
    if (has_few_keys(params))
      return launch_forward_tiled<Element, ForwardTiles<kHeadDim, kValueDim, kFlavour, 1>>(params, launch);
  }
  if constexpr (Tiles::kWarpgroups == 3) {
    if (prefers_two_warpgroups(params.query, params.key.heads, device_facts(launch.device).multiprocessors)) {
      return launch_forward_tiled<Element, ForwardTiles<kHeadDim, kValueDim, kFlavour, 2>>(params, launch);
    }
  }
  launch_forward_tiled<Element, Tiles>(by_sequence(params), launch);
}

}  // namespace attnmux::hopper
