// Attention of few queries over many keys, paged or dense, at the speed of memory. A block takes one KV head, packs
// the queries of its group into the rows of one tile, and streams its team's share of the keys past them
// (schedule.cuh). The pieces of a task that was cut are then merged (merge.cuh). This is split-KV decoding, as in
// Flash-Decoding.
//
// Roles: in a step each warp copies its own few keys and values. With up to 16 rows it also multiplies just those.
// With more, each warp takes 16 rows, and as many warps as hold all rows share their keys. At the end of a piece the
// warps that had the same rows add up their results.
//
// Shared memory: Q, and a ring of steps, which afterwards holds the sums. If Q is to be held in registers, it passes
// through the ring's last stage instead.
//
// Barriers: one in a step, which says that this step has arrived and that the one before is done with. A second comes
// first where chunks wait in registers, and says that their target is free.
#pragma once

#include "portable/decode/merge.cuh"
#include "portable/decode/plan.h"
#include "portable/decode/queries.cuh"
#include "portable/decode/warp.cuh"

namespace attnmux::portable {

template <typename Tiles>
struct DecodeStorage {
  using Query = SharedMatrix<Tiles::kRows, Tiles::kHeadDim>;

  union Stage {
    KeysAndValues<Tiles> buffers[Tiles::kWarps];
    std::conditional_t<Tiles::kPassesQueries, Query, Unused> passing_query;
  };

  union {
    Stage ring[Tiles::kStages];
    float sums[Tiles::kRows][Tiles::kHeadDim + 4];
  };
  std::conditional_t<Tiles::kPassesQueries, Unused, Query> lasting_query;
  Softmax softmax[Tiles::kRows];
  float row_scales[Tiles::kRows];
  bool is_last;    // of its task's blocks to finish
  bool is_spoilt;  // by a bad index value

  __device__ __forceinline__ Query& query() {
    if constexpr (Tiles::kPassesQueries) {
      return ring[Tiles::kStages - 1].passing_query;
    } else {
      return lasting_query;
    }
  }
};

// Adds up the warps' results. Those for one row lie `rows_apart` apart.
template <typename Tiles>
__device__ __forceinline__ void finish_piece(const DecodeArguments& args, const Piece& piece, int kv_head,
                                             int rows_apart, DecodeStorage<Tiles>& shared) {
  constexpr int kRowLanes = Tiles::kHeadDim / 8;
  const unsigned thread = arch::not_hoisted(threadIdx.x);
  const int column = thread % kRowLanes * 8;
  if (column >= args.params.cache.value.width) return;
#pragma unroll 1
  for (int row = thread / kRowLanes; row < piece.task.rows; row += Tiles::kThreads / kRowLanes) {
    Partial parts[Tiles::kWarps];
#pragma unroll
    for (int warp = 0; warp < Tiles::kWarps; ++warp) {
      const int from = row + warp * rows_apart;
      if (warp * rows_apart < Tiles::kRows)
        parts[warp] = Partial::load(shared.softmax[from], shared.sums[from] + column);
    }
    Partial result = Partial::sum_of(parts);
    if (shared.is_spoilt) result.softmax.row_sum = NAN;
    if (args.params.partitions.count > 0 && piece.length > 0)
      write_partition(args, piece, kv_head, row, column, result);
    if (piece.task.pieces == 1) {
      end_of(args, piece.task, kv_head, row).write(args, column, result);
    } else {
      PiecePlaces(args, piece.task, kv_head, row, column).store(piece.number, result, column == 0);
    }
  }
}

template <typename Tiles>
__device__ __forceinline__ void attend_piece(const typename Tiles::Arguments& args, const Piece& piece, int kv_head) {
  auto& shared = arch::block_storage<DecodeStorage<Tiles>>();
  const int warp = arch::warp_index();
  const int row_warps = Tiles::row_warps(piece.task.rows);
  const int first_row = (warp & (row_warps - 1)) * 16, first_buffer = warp & -row_warps;
  // Plain rows can be read from any slot on, which spares a short window a step.
  const int origin = Tiles::kIsPlain ? piece.slots.begin : 0;
  const Range steps = Range{piece.slots.begin - origin, piece.slots.end - origin}.blocks(Tiles::kStepKeys);
  const auto first_slot = [origin](int step, int buffer) {
    return origin + step * Tiles::kStepKeys + buffer * Tiles::kWarpKeys;
  };

  CacheLoader<Tiles> loader(args, piece, kv_head, first_slot(steps.begin, warp));
  const FetchedQueries<Tiles> first_queries(args, piece.task, kv_head, 0);
  const auto start = [&](int step, int stage) {
    if (step < steps.end) loader.start(shared.ring[stage].buffers[warp], first_slot(step, warp));
    arch::end_stream_step();
  };
  const int ahead = args.reads_far_ahead ? Tiles::kStepsAhead : smaller(Tiles::kStepsAhead, 1);
#pragma unroll 1
  for (int stage = 0; stage < ahead + Tiles::kFillsRing; ++stage) start(steps.begin + stage, stage);
  if (threadIdx.x == 0) shared.is_spoilt = false;

  store_queries(args, piece.task, kv_head, 16 * row_warps, first_queries, shared);
  __syncthreads();
  const auto queries = [&] {
    if constexpr (Tiles::kHoldsQueries) {
      HeldLeft<16, Tiles::kHeadDim> held;
      held.take(rows_of(shared.query().from(first_row)));
      return held;
    } else {
      return [&](int own, int step) { return rows_of(shared.query().from(arch::not_hoisted(first_row)))(own, step); };
    }
  }();
  WarpAttention<Tiles> attention(args, piece, kv_head, first_row, shared.row_scales + first_row);
  if constexpr (Tiles::kIsMasked) attention.expect(first_slot(steps.begin, first_buffer));

#pragma unroll 1
  for (int step = steps.begin, stage = 0; step < steps.end; ++step) {
    auto& buffers = shared.ring[stage].buffers;
    if constexpr (Tiles::kStepsAhead == 0) loader.start(buffers[warp], first_slot(step, warp));
    if constexpr (arch::kStreamsThroughRegisters) __syncthreads();
    const bool is_ring_full = Tiles::kFillsRing && step == steps.begin;
    ahead > 1 || is_ring_full ? arch::wait_for_stream<larger(Tiles::kStepsAhead - 1, int(Tiles::kFillsRing))>()
                              : arch::wait_for_stream<0>();
    loader.finish(buffers[warp], first_slot(step, warp));
    __syncthreads();
    if (ahead > 0 && !is_ring_full)
      start(step + ahead, stage + ahead - (stage + ahead >= Tiles::kStages ? Tiles::kStages : 0));
    stage = stage + 1 == Tiles::kStages ? 0 : stage + 1;
    if (row_warps > 1 && first_row >= piece.task.rows) continue;
    const auto take = [&](auto at_once) {
#pragma unroll 1
      for (int buffer = first_buffer; buffer < first_buffer + row_warps; buffer += at_once) {
        const int slot = first_slot(step, buffer);
        if (slot < piece.slots.end) attention.template take<decltype(at_once)::value>(queries, buffers + buffer, slot);
        if constexpr (Tiles::kIsMasked)
          attention.expect(buffer + 1 < first_buffer + row_warps ? slot + Tiles::kWarpKeys
                                                                 : first_slot(step + 1, first_buffer));
      }
    };
    if (Tiles::kBuffersAtOnce > 1 && row_warps >= Tiles::kBuffersAtOnce) {
      take(std::integral_constant<int, Tiles::kBuffersAtOnce>());
    } else {
      take(std::integral_constant<int, 1>());
    }
  }

  __syncthreads();
  attention.write(shared.softmax + warp * 16, shared.sums + warp * 16);
  // A bad page spoils its whole sequence, so one piece of each of its tiles looks at them all.
  const bool has_seen_fault = piece.slots.end < 0 || loader.has_met_bad_page();
  // The general instances have no register for the exact answer.
  const bool may_have_other_tiles =
      Tiles::kIsPlain ? piece.has_other_tiles : piece.task.first_row + piece.task.rows >= Tiles::kTileRows;
  const bool may_miss_fault = Tiles::kMayBePacked && piece.number == 0 && may_have_other_tiles;
  if (has_seen_fault || may_miss_fault) {
    const int skip = has_seen_fault ? 0 : threadIdx.x, step = has_seen_fault ? 1 : Tiles::kThreads;
    if (find_bad_index(args.params, piece.task.sequence, skip, step)) shared.is_spoilt = true;
  }
  __syncthreads();
  finish_piece(args, piece, kv_head, 16 * row_warps, shared);
  if (args.arrivals != nullptr && piece.task.pieces > 1) arch::drain_stores();
  __syncthreads();
  if (args.arrivals == nullptr || piece.task.pieces == 1) return;
  constexpr int kAtOnce = Tiles::kHeadDim <= 64 ? 4 : 8;  // pieces, in about the registers that the loop has left
  merge_task<Tiles::kThreads, kAtOnce>(args, piece.task, kv_head, 0,
                                       [&] { return arrive(args, piece.task, kv_head, shared.is_last); });
}

template <typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, arch::occupancy_bound(Tiles::kThreads, Tiles::kBlocks))
    decode_kernel(const typename Tiles::Arguments given) {
  ATTNMUX_STATE_SHARED_BYTES(DecodeStorage<Tiles>);
  if constexpr (Tiles::kIsTargeted) {
    static_assert(sizeof(DecodeStorage<Tiles>) <= Tiles::kSharedLimit && Partitions::kKeys % Tiles::kStepKeys == 0);
    arch::let_next_kernel_start();
    const auto args = given.template knowing<Tiles::kIsPlain, Tiles::kMayBePacked, Tiles::kMayBeDense>();
    const int team = int(blockIdx.x) / args.kv_heads, kv_head = int(blockIdx.x) % args.kv_heads;
    const bool reports = args.cut_tasks != nullptr && kv_head == 0 && threadIdx.x == 0;
    if (reports && !args.lists_by_sequence) args.cut_tasks[team].pieces = 0;
    DecodeSchedule<Tiles> schedule(args, team);
    for (Piece piece; schedule.next(piece);) {
      const auto list_task = [&] {
        if (reports && piece.number == 0)
          args.cut_tasks[args.lists_by_sequence ? piece.task.sequence : team] = piece.task;
        arch::sync_lanes();  // or ptxas takes the whole loop for divergent
      };
      // Either order is right. These are the ones in which ptxas spills nothing.
      if (Tiles::kIsPlain) list_task();
      attend_piece<Tiles>(args, piece, kv_head);
      if (!Tiles::kIsPlain) list_task();
    }
    if (schedule.has_left_keyless()) fill_keyless(args, schedule.offsets(), team, kv_head, Tiles::kThreads);
    fill_unowned_tokens(args, schedule.offsets(), Tiles::kThreads);
  } else {
    arch::trap();
  }
}

// In decode.cu.
void merge_cut_tasks(const DecodeArguments& args, const Launch& launch);

template <typename Tiles>
void launch_decode_tiled(typename Tiles::Arguments args, const Launch& launch) {
  constexpr int kStepBytes = Tiles::kWarps * sizeof(KeysAndValues<Tiles>);
  args.is_plain = Tiles::kIsPlain;
  plan_decode(args,
              {Tiles::kThreads, Tiles::kTileRows, Tiles::kStepKeys, kStepBytes, Tiles::kStepsAhead, Tiles::kBlocks},
              launch);
  launch_kernel<decode_kernel<Tiles>>(
      {args.teams * args.kv_heads, Tiles::kThreads, arch::kDynamicSharedBytes<DecodeStorage<Tiles>>}, launch, args);
  if (args.piece_sums != nullptr && args.arrivals == nullptr) merge_cut_tasks(args, launch);
}

template <typename Stored, int kHeadDim>
void launch_decode(const PagedParams& params, const Launch& launch) {
  const DeviceFacts& device = device_facts(launch.device);
  visit_family(device.family, [&](auto family) {
    constexpr auto kFamily = first_alike(arch::decode_shape, kHeadDim, decltype(family)::value);
    using General = DecodeTiles<kFamily, Stored, kHeadDim, 0>;
    const DecodeArguments args = describe_decode(params);
    const Batch& batch = params.batch;
    const bool is_packed = batch.offsets.data != nullptr;
    const bool is_packed_decodes =
        args.may_be_plain() && is_packed && batch.tokens <= batch.sequences && args.group <= kFewRows;
    const int64_t rows = args.may_be_plain() && !is_packed ? int64_t(batch.tokens) * args.group : INT_MAX;
    if constexpr (General::kShape.has_more_instances) {
      const int64_t tasks = int64_t(is_packed ? batch.tokens : batch.sequences) * args.kv_heads;
      const bool is_short = most_keys_seen(params) <= kShortCapacity ||
                            (params.cache.lengths.data == nullptr && params.cache.capacity <= kShortDenseCapacity);
      if ((is_packed_decodes || rows <= kFewRows) && params.mask.data == nullptr && is_short &&
          tasks > General::kBlocks * device.multiprocessors)
        return launch_decode_tiled<DecodeTiles<kFamily, Stored, kHeadDim, kFewRows, true, true>>(args, launch);
    }
    if constexpr (General::kShape.has_more_instances || General::kSharesPlainInstance) {
      if (is_packed_decodes)
        return launch_decode_tiled<DecodeTiles<kFamily, Stored, kHeadDim, kFewRows, true>>(args, launch);
    }
    if constexpr (!General::kIsFp8 && (built::kMask || built::kBias)) {
      if (params.mask.data != nullptr) {
        const MaskedArguments masked{args};
        if (rows > kFewRows) return launch_decode_tiled<Masked<General>>(masked, launch);
        return launch_decode_tiled<Masked<DecodeTiles<kFamily, Stored, kHeadDim, kFewRows>>>(masked, launch);
      }
    }
    using FewRows = DecodeTiles<kFamily, Stored, kHeadDim, kFewRows, General::kSharesPlainInstance>;
    if (rows <= kFewRows) return launch_decode_tiled<FewRows>(args, launch);
    if constexpr (General::kShape.has_more_instances && !General::kIsFp8) {
      if (rows <= kSomeRows)
        return launch_decode_tiled<DecodeTiles<kFamily, Stored, kHeadDim, kSomeRows>>(args, launch);
      if (rows <= kManyRows)
        return launch_decode_tiled<DecodeTiles<kFamily, Stored, kHeadDim, kManyRows>>(args, launch);
    }
    launch_decode_tiled<General>(args, launch);
  });
}

}  // namespace attnmux::portable
