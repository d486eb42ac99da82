// Forward's Loader for a paged cache. Whole warps copy (paged_stream.cuh).
//   warps 0 and 1   copy K, and warp 0 draws the tiles
//   warps 2 and 3   copy Q and V. If V is part of K, all four share Q and K instead.
#pragma once

#include "hopper/forward/rings.cuh"
#include "hopper/prefill/stages.cuh"
#include "hopper/prefill/tile_queue.cuh"
#include "portable/prefill/tile_rows.cuh"

namespace attnmux::hopper {

template <typename Tiles>
struct PagedStorage : ForwardRings<Tiles, PlannedTiles> {
  arch::Barrier landed[2][Tiles::kKeyStages];  // of V and K: an fp8 block is there, and yet to be widened
  int rank;                                    // among the blocks, by when they started
  bool is_last;                                // of the blocks to leave, in a call with a bad index value
};

template <typename Element, typename Tiles>
class PagedLoader {
  using Storage = PagedStorage<Tiles>;
  using At = Cursor<Tiles::kKeyStages>;
  static constexpr int kCopyThreads = Tiles::kCopyWarps * arch::kWarpSize;
  // A tile is drawn so many steps before the last of the one before: in time, but hardly before the block is free.
  static constexpr int kLeadSteps = 3;

 public:
  // For the whole block.
  static __device__ __forceinline__ void set_up(const PrefillArguments& args, Storage& shared) {
    if (threadIdx.x == 0) shared.init(kCopyThreads, arch::kWarpgroupWarps);
    if (threadIdx.x < 2 * Tiles::kKeyStages) shared.landed[threadIdx.x % 2][threadIdx.x / 2].init(kCopyThreads);
    if (threadIdx.x == 0 && args.box_rows > 0) {
      arch::prefetch_map(args.key_map);
      arch::prefetch_map(args.value_map);
    }
    if (Tiles::kMapsQueries && threadIdx.x == 0 && args.has_query_map) arch::prefetch_map(args.query_map);
    arch::wait_for_previous_kernel();
    PrefillStages<Tiles>::plan(args, shared.query, shared.rank);
    // The panels past a head's width are never copied, nor the rows that pad a tile. Huge ones would slow the softmax.
    constexpr int kTileBytes = sizeof(shared.query) + sizeof(shared.key) + sizeof(shared.value);
    for (int i = threadIdx.x; i < kTileBytes / sizeof(uint4); i += blockDim.x)
      reinterpret_cast<uint4*>(&shared)[i] = {};
    arch::fence_for_async_reads();
    __syncthreads();
  }

  template <bool kIsLoader>
  static __device__ __forceinline__ bool has_first_tile(const PrefillArguments& args, Storage& shared) {
    if (kIsLoader && arch::warp_index() == 0) {
      PrefillStages<Tiles>::await_plan(args);
      Drawer drawer(args);
      drawer.start(args);
      drawer.publish(args, shared, {});
    }
    return shared.work.has_first();
  }

  // For the loader warps, and for the consumer warps, once no tile is left.
  static __device__ __forceinline__ void leave() { PrefillStages<Tiles>::leave(); }

  static __device__ __forceinline__ void finish(const PrefillArguments& args, Storage& shared) {
    PrefillStages<Tiles>::finish(args, shared.is_last);
  }

  static __device__ __forceinline__ void run(const PrefillArguments& args, Storage& shared, int warp) {
    if (warp < Tiles::kCopyWarps) {
      stream<true>(args, shared, warp);
    } else if constexpr (!Tiles::kValueIsKey) {
      stream<false>(args, shared, warp);
    }
    arch::end_stream_step();
    arch::wait_for_stream<0>();
  }

 private:
  // For a whole warp.
  struct Drawer {
    portable::TileDraw draw;
    bool has_started = false;

    explicit __device__ __forceinline__ Drawer(const PrefillArguments& args) : draw(*args.queues) {}

    __device__ __forceinline__ void start(const PrefillArguments& args) {
      if (!has_started && arch::lane_index() == 0) draw.start(*args.queues);
      has_started = true;
      __syncwarp();
    }

    __device__ __forceinline__ void publish(const PrefillArguments& args, Storage& shared, const PlannedTiles::At& at) {
      const int index = arch::uniform(arch::lane_index() == 0 ? draw.finish(*args.queues) : 0);
      shared.work.publish(at, args.tiles, index);
      has_started = false;
    }
  };

  static __device__ __forceinline__ void copy_queries(const PrefillArguments& args, typename Storage::QueryTile& target,
                                                      const PrefillTile& tile, arch::Barrier& full) {
    const unsigned thread = arch::not_hoisted(threadIdx.x) % kCopyThreads;
    if (Tiles::kMapsQueries && args.has_query_map && arch::uniform(tile.rows) == Storage::kQueries) {
      if (thread == 0) {
        const auto [query, head] = portable::RowOwner::of(args, tile.kv_head, tile.first_row);
        const bool is_packed = args.params.batch.offsets.data != nullptr;
        full.arrive(kCopyThreads - 1);
        full.arrive_expecting(Storage::QueryTile::kBytes);
        target.load(args.query_map, is_packed ? 0 : tile.sequence, tile.first_token + query, head, full);
      }
      return __syncwarp();
    }
    const PrefillTile own = tile;  // or every copy would have it read again
#pragma unroll 2
    for (int row = thread / 8; row < own.rows; row += kCopyThreads / 8) {
      const char* source = portable::row_of(args.params.query, args, own, row) + thread % 8 * 16;
#pragma unroll
      for (int first = 0; first < Tiles::kHeadDim / 8; first += 8) {
        const int chunk = first + thread % 8;
        arch::ChunkCopies<1>().start(0, &target.chunk_at(row, chunk), source + first * 16,
                                     chunk * 8 < args.params.cache.key.width);
      }
    }
    __syncwarp();
    full.arrive_when_copied();
  }

  // While their stage is still in use.
  static __device__ __forceinline__ void prefetch_queries(const PrefillArguments& args, const PrefillTile& tile) {
#pragma unroll 1
    for (int row = arch::not_hoisted(threadIdx.x) % kCopyThreads; row < tile.rows; row += kCopyThreads) {
      const char* source = portable::row_of(args.params.query, args, tile, row);
#pragma unroll 1
      for (int column = 0; column < args.params.cache.key.width; column += 64) arch::prefetch_line(source + 2 * column);
    }
    __syncwarp();
  }

  template <bool kIsKey>
  static __device__ __forceinline__ void stream(const PrefillArguments& args, Storage& shared, int warp) {
    using Stream = PagedStream<Element, Tiles, kIsKey ? Tiles::kHeadDim : Tiles::kValueDim>;
    const portable::CacheSide& side = kIsKey ? args.params.cache.key : args.params.cache.value;
    auto& pipe = kIsKey ? shared.key_pipe : shared.value_pipe;
    const auto slot_at = [&](const At& at) -> auto& {
      if constexpr (kIsKey) {
        return shared.key[at.stage()];
      } else {
        return shared.value[at.stage()];
      }
    };
    const auto landing = [&](const At& at) -> auto& {
      return Tiles::kIsFp8 ? shared.landed[kIsKey][at.stage()] : pipe.full(at);
    };
    // For what this lane has written itself, or has yet to widen.
    const auto hand_over = [&](At at) {
      if (Tiles::kIsFp8 && args.has_aligned_rows()) {
        landing(at).wait(at.parity());
        if constexpr (Tiles::kIsFp8) Stream::widen(slot_at(at), side.entries.type);
      }
      arch::fence_for_async_reads();
      pipe.full(at).arrive();
    };

    PlannedTiles::At work_at;
    Cursor<Tiles::kQueryStages> query_at;
    At at, before;
    Drawer drawer(args);
    for (PagedWork work; (work = shared.work.take_as_warp(work_at)).key_blocks.size() > 0;) {
      const Range blocks = work.key_blocks;
      Stream source(args, side, shared.work[work], blocks.end - 1, warp);
      const auto load_queries = [&] {
        shared.query_pipe.wait_until_empty(query_at);
        copy_queries(args, shared.query[query_at.stage()], shared.work[work], shared.query_pipe.full(query_at));
        query_at.advance();
      };
      if constexpr (kIsKey == Tiles::kValueIsKey && !kHasSpareQuery<Tiles>) prefetch_queries(args, shared.work[work]);
      if constexpr (!kIsKey) load_queries();
#pragma unroll 1
      for (int block = blocks.end - 1; block >= blocks.begin; --block, before = at, at.advance()) {
        (Tiles::kValueIsKey ? shared.value_pipe : pipe).wait_until_empty(at);
        // More in flight than the memory needs only lengthens its queues, in which each new piece then waits.
        if (kIsKey && Tiles::kHoldsBackBrief && source.is_brief() && at.has_moved()) pipe.wait_until_full(before);
        if (source.has_boxes(block)) {
          source.start_boxes(slot_at(at), block, kIsKey ? args.key_map : args.value_map, landing(at));
        } else {
          source.start(slot_at(at), block);
          if (args.has_aligned_rows()) landing(at).arrive_when_copied();
          if (!Tiles::kIsFp8 && !args.has_aligned_rows()) hand_over(at);
        }
        // A single Q stage comes free only after two slots for the next tile's keys do.
        if (Tiles::kValueIsKey && block == larger(blocks.end - 2, blocks.begin)) load_queries();
        const int left = block - blocks.begin;
        if constexpr (Tiles::kIsFp8) {
#pragma unroll 1
          for (int age = Tiles::kWidensLate && block < blocks.end - 1; age >= (Tiles::kWidensLate && left > 0); --age)
            hand_over(age == 1 ? before : at);
        }

        // Among short tiles, the draw runs a whole tile further ahead.
        const int publishing = smaller(kLeadSteps, blocks.size()) - 1;
        if (!kIsKey || warp != 0 || left > kLeadSteps || left < publishing) continue;
        drawer.start(args);
        if (left > publishing) continue;
        drawer.publish(args, shared, work_at);
        if (blocks.size() <= kLeadSteps) drawer.start(args);
      }
    }
  }
};

}  // namespace attnmux::hopper
