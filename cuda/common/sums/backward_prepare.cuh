// Backward's workspace, and the pass that fills it before the main kernel.
#pragma once

#include "common/host.h"
#include "common/schedule/sequences.h"
#include "common/scores/softmax_gradient.cuh"

namespace attnmux {

// Everything is linear in the sequence length.
template <int kQueries, int kHeadDim>
struct BackwardWorkspace {
  static constexpr int kSumsPerBlock = kQueries * kHeadDim;

  float* grad_query_sums;  // kSumsPerBlock for each summed block, in whatever order the main kernel likes
  QueryBlock<kQueries>* blocks;
  float* offsets;      // kQueries for each block
  unsigned* counters;  // zero when the main kernel starts
  int64_t counter_count;
  int blocks_per_head, block_count;
  int summed_blocks;  // the first ones; the others, of short packed sequences, meet one tile of keys at most

  // For a block's index, see `Sequence::block_index`.
  static BackwardWorkspace sized_for(const ForwardParams& params, int tile_keys) {
    const TensorView& query = params.query;
    BackwardWorkspace self{};
    if (const Packing& packing = params.features.packing; params.features.is_packed()) {
      self.blocks_per_head = most_packed_tiles(packing, query.length, kQueries);
      self.block_count = query.heads * self.blocks_per_head;
      self.summed_blocks =
          query.heads * leading_packed_tiles(packing, query.length, kQueries, params.key.length, tile_keys);
    } else {
      self.blocks_per_head = ceil_div(query.length, kQueries);
      self.block_count = self.summed_blocks = query.batch * query.heads * self.blocks_per_head;
    }
    return self;
  }

  BackwardWorkspace allocated(int64_t counter_count, const Launch& launch) const {
    BackwardWorkspace self = *this;
    self.counter_count = counter_count;
    self.grad_query_sums = static_cast<float*>(launch.allocate(sizeof(float) * summed_blocks * kSumsPerBlock));
    self.blocks = static_cast<QueryBlock<kQueries>*>(launch.allocate(sizeof(QueryBlock<kQueries>) * block_count));
    self.offsets = static_cast<float*>(launch.allocate(sizeof(float) * block_count * kQueries));
    self.counters = static_cast<unsigned*>(launch.allocate(sizeof(unsigned) * counter_count));
    return self;
  }

  struct Place {
    int batch, head, first_query, index;
  };

  // The query block of this thread block, in a pass with one for each. Heads vary fastest, as they do in most models'
  // memory. The order is reversed so that each pass starts on what the one before it left in L2.
  __device__ __forceinline__ Place place_of_thread_block(unsigned heads, int lag = 0) const {
    const unsigned order = block_count - 1 - (blockIdx.x - lag);
    const int head = order % heads, position = order / heads % blocks_per_head, batch = order / heads / blocks_per_head;
    return {batch, head, position * kQueries, int((batch * heads + head) * blocks_per_head + position)};
  }
};

constexpr int kPrepareLanesPerQuery = 4;

template <int kQueries, int kHeadDim>
struct PrepareArguments {
  TensorView out, grad_out, grad_query;
  const RowStats* stats;
  const float* grad_lse;
  float* deltas;
  Band band;
  BackwardWorkspace<kQueries, kHeadDim> workspace;
  PackedTiles packed_blocks;
  MaskTable table;
  int group, tile_keys;
  bool is_unfolded;  // whatever the offsets are
  bool clears_sums;
  int lag;  // with lists, see backward_prepare_kernel
};

// For a whole thread block.
template <int kQueries, int kHeadDim>
__device__ __forceinline__ void clear_grad_query(const PrepareArguments<kQueries, kHeadDim>& args,
                                                 const Sequence& sequence,
                                                 typename BackwardWorkspace<kQueries, kHeadDim>::Place place) {
  const int query = place.first_query + threadIdx.x / kPrepareLanesPerQuery;
  if (query >= sequence.band.queries) return;
  uint16_t* row = args.grad_query.row(place.batch, place.head, sequence.query_row(args.out) + query);
#pragma unroll 1
  for (int column = threadIdx.x % kPrepareLanesPerQuery * 8; column < args.grad_query.width;
       column += kPrepareLanesPerQuery * 8)
    *reinterpret_cast<uint4*>(row + column) = uint4{};
}

// For a whole thread block, with kPrepareLanesPerQuery threads for each query.
template <typename Element, int kValueDim, int kQueries, int kHeadDim>
__device__ __forceinline__ void prepare_block(const PrepareArguments<kQueries, kHeadDim>& args,
                                              const Sequence& sequence,
                                              typename BackwardWorkspace<kQueries, kHeadDim>::Place place,
                                              bool is_packed) {
  constexpr int kLanes = kPrepareLanesPerQuery, kThreads = kQueries * kLanes, kPieces = kValueDim / 8 / kLanes;
  const TensorView& out = args.out;
  const auto& workspace = args.workspace;
  const int row = threadIdx.x / kLanes, lane = threadIdx.x % kLanes, query = place.first_query + row;
  const bool is_real = query < sequence.band.queries;
  const auto own_row = [&](const TensorView& tensor) {
    return tensor.row(place.batch, place.head, sequence.query_row(out) + query);
  };

  const bool clears_sums = args.clears_sums && place.index < workspace.summed_blocks;
  if (clears_sums) {
    float4* sums = reinterpret_cast<float4*>(workspace.grad_query_sums + int64_t(place.index) * kQueries * kHeadDim);
#pragma unroll
    for (int i = 0; i < kHeadDim / 4 / kLanes; ++i) sums[i * kThreads + threadIdx.x] = make_float4(0.f, 0.f, 0.f, 0.f);
  }

  // The pass is bound by latency, so every load starts at once: none is behind a branch or has an address of its own.
  const int64_t flat_query = sequence.flat_query(out, place.head, is_packed) + query;
  const RowStats stats = is_real ? args.stats[flat_query] : RowStats{0.f, -INFINITY};
  const float grad_lse = is_real && args.grad_lse != nullptr ? args.grad_lse[flat_query] : 0.f;
  const uint4* out_row = reinterpret_cast<const uint4*>(own_row(out)) + lane;
  const uint4* grad_row = reinterpret_cast<const uint4*>(own_row(args.grad_out)) + lane;
  const int chunks = is_real ? out.width / 8 - lane : 0;
  uint4 outs[kPieces] = {}, grads[kPieces] = {};
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    if (piece * kLanes < chunks) outs[piece] = out_row[piece * kLanes], grads[piece] = grad_row[piece * kLanes];
  }

  const Range key_tiles = sequence.band.keys_seen_by(place.first_query, kQueries).blocks(args.tile_keys);

  float row_sum = 0.f;
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) row_sum = add_products<Element>(row_sum, outs[piece], grads[piece]);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) row_sum += arch::shuffle_xor(row_sum, distance);

  if (!clears_sums && key_tiles.size() == 0) clear_grad_query(args, sequence, place);

  const bool is_huge = fabsf(QueryTerms::offset_of(stats)) * kLog2E > kLargestFoldedOffset;
  const bool is_unfolded = __syncthreads_or(args.is_unfolded || is_huge);
  QueryBlock<kQueries>& block = workspace.blocks[place.index];
  if (lane == 0) {
    const QueryTerms terms = QueryTerms::of(stats, row_sum, grad_lse, is_huge);
    block.exponent_bias[row] = terms.exponent_bias;
    block.delta[row] = terms.delta;
    if (args.deltas != nullptr && is_real) args.deltas[flat_query] = terms.delta;
    if (is_unfolded) workspace.offsets[int64_t(place.index) * kQueries + row] = terms.offset;
  }
  if (threadIdx.x == 0) {
    block.header = {place.index, place.first_query, is_unfolded, key_tiles.begin};
  }
}

// On a multiprocessor; 0 leaves it to the compiler, which would fit one too few of the first and spill in the second.
template <int kQueries, int kValueDim, bool kIsPacked>
constexpr int kPrepareBlocks = kQueries == 128 && !kIsPacked ? 3
                               : kValueDim > 128             ? 2
                                                             : 0;

// A thread block takes one query block. The host's bound on packed ones may be far too high, so there it takes several.
//
// A mask's table is still being made while the first blocks run. So whether it lists no key for a query block is asked
// by the thread block `lag` later, and the grid has so many more.
template <typename Element, int kQueries, int kHeadDim, int kValueDim, bool kIsPacked>
__global__ void __launch_bounds__(kQueries* kPrepareLanesPerQuery, (kPrepareBlocks<kQueries, kValueDim, kIsPacked>))
    backward_prepare_kernel(const PrepareArguments<kQueries, kHeadDim> args) {
  constexpr int kThreads = kQueries * kPrepareLanesPerQuery;
  arch::let_next_kernel_start();
  const auto& workspace = args.workspace;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
#pragma unroll 1
  for (int64_t i = thread; i < workspace.counter_count; i += int64_t(gridDim.x) * kThreads) workspace.counters[i] = 0;

  if constexpr (kIsPacked) {
#pragma unroll 1
    for (unsigned tile_index = blockIdx.x; tile_index < args.packed_blocks.tile_count(); tile_index += gridDim.x) {
      const PackedTiles::Slot& slot = args.packed_blocks.slot(tile_index);
      const auto [head, block] = args.packed_blocks.position(slot, tile_index);
      const Sequence sequence = slot.sequence;
      const int index = sequence.block_index(head, block, kQueries);
      prepare_block<Element, kValueDim>(args, sequence, {sequence.query_batch, head, block * kQueries, index}, true);
    }
  } else {
    int contributors = 1;
    if (args.lag > 0 && blockIdx.x >= args.lag) {
      const auto [batch, head, query, _] = workspace.place_of_thread_block(args.out.heads, args.lag);
      arch::wait_for_previous_kernel();
      contributors = *args.table.count_at_queries(batch, unsigned(head) / args.group, query / kQueries);
    }
    if (blockIdx.x < workspace.block_count) {
      const auto place = workspace.place_of_thread_block(args.out.heads);
      prepare_block<Element, kValueDim>(args, Sequence::of_batch(place.batch, args.band), place, false);
    }
    if (contributors == 0) {
      const auto place = workspace.place_of_thread_block(args.out.heads, arch::not_hoisted(args.lag));
      clear_grad_query(args, Sequence::of_batch(place.batch, args.band), place);
    }
  }
}

// What a main kernel has planned before its prepare pass. The last two are empty where they do not apply.
struct PreparePlan {
  int tile_keys;
  // A main kernel whose first visit to a block stores the sums needs no zeros there, but needs them in the dQ of a
  // block that it never visits.
  bool clears_sums;
  PackedTiles packed_blocks;
  MaskTable table;
};

// `params` come from `by_sequence`.
template <typename Element, int kValueDim, bool kHasFeatures, int kQueries, int kHeadDim>
void launch_prepare(const BackwardParams& params, const BackwardWorkspace<kQueries, kHeadDim>& workspace,
                    const PreparePlan& plan, const Launch& launch) {
  const ForwardParams& forward = params.forward;
  constexpr int kLongestLag = 2048;  // about as many as run while a TileMask is listed
  const int lag = plan.table.lists == nullptr ? 0 : smaller(workspace.block_count, kLongestLag);
  const PrepareArguments<kQueries, kHeadDim> args{forward.out,
                                                  params.grad_out,
                                                  params.grad_query,
                                                  forward.stats,
                                                  params.grad_lse,
                                                  params.deltas,
                                                  forward.band,
                                                  workspace,
                                                  plan.packed_blocks,
                                                  plan.table,
                                                  forward.query.heads / forward.key.heads,
                                                  plan.tile_keys,
                                                  !kHasFeatures && score_scale(forward).is_early,
                                                  plan.clears_sums,
                                                  lag};
  constexpr int kThreads = kQueries * kPrepareLanesPerQuery;
  if constexpr (kHasFeatures && built::kVarlen) {
    if (forward.features.is_packed()) {
      const int blocks = larger(workspace.summed_blocks, smaller(workspace.block_count, 1024));
      return launch_kernel<backward_prepare_kernel<Element, kQueries, kHeadDim, kValueDim, true>>({blocks, kThreads},
                                                                                                  launch, args);
    }
  }
  launch_kernel<backward_prepare_kernel<Element, kQueries, kHeadDim, kValueDim, false>>(
      {workspace.block_count + lag, kThreads, 0, lag > 0}, launch, args);
}

}  // namespace attnmux
