// Forward's Loader for tensors, with its arguments and shared memory.
//   warp 0, one thread   draws tile indices, publishes each tile, and loads its Q and its K blocks
//   warp 1, one thread   loads V blocks; being apart from K, it never holds back a key that is needed sooner
#pragma once

#include "arch/wgmma_bytes.cuh"
#include "common/masks/tile_list.cuh"
#include "common/scores/max_logit.cuh"
#include "hopper/forward/own_plan.cuh"
#include "hopper/forward/rings.cuh"
#include "hopper/tile_source.cuh"

namespace attnmux::hopper {

struct ForwardArguments {
  arch::TensorMap query_map, key_map, value_map, out_map;
  TensorView out;
  RowStats* stats;
  ScoreScale scale;
  int group;               // query heads for each KV head
  int pairs_heads;         // 1 if it does, else 0; `tiles` then counts pairs
  float* long_sums;        // null when no tile is too long for one sum
  unsigned* tile_counter;  // null when every block has one tile
  TileSource tiles;
  PackedPlans plans;  // of packed sequences whose tiles each block plans for itself
  ScoreChanges changes;
  SharedBias bias;
  Dropout dropout;
  const float* sinks;
  bool finds_max_logit;
  bool has_mask_pairs;    // see `has_aligned_pairs`
  bool scales_with_bias;  // in one FMA, which with a power of two rounds a score as backward's two steps do
};

template <typename Tiles>
ATTNMUX_INLINE int pairs_heads(const ForwardArguments& args) {
  return Tiles::kMayPairHeads ? args.pairs_heads : 0;
}

// Of each of a tile's heads.
template <typename Tiles>
ATTNMUX_INLINE int tile_queries(const ForwardArguments& args) {
  return kTileQueries<Tiles> >> pairs_heads<Tiles>(args);
}

struct ForwardWork {
  int sequence;  // a handle of the sequence ring's
  int head, first_query;
  Range key_blocks;  // with a mask, places in its list; empty when the work has run out
};

template <typename Tiles>
using ForwardBiasLayout =
    BiasLayout<arch::QueriesAsRows<Tiles::kKeys, arch::kWarpgroupWarps>, kTileQueries<Tiles>, Tiles::kKeys, false>;

template <typename Tiles>
struct ForwardStorage : ForwardRings<Tiles, WorkQueue<ForwardWork>> {
  SequenceRing<Tiles::kHasFeatures, 5> sequences;  // two with the consumers, two in the queue, and one being drawn
  StepMetadata metadata[Tiles::kKeyStages];        // travels with K
  const PackedTiles::Slot* slots;
  unsigned tile_count;
  int sequence_at;  // the loader has no register for it
  std::conditional_t<(Tiles::kChannels > 0), arch::IntegerBias, char> integer_bias;
  std::conditional_t<Tiles::kMayFindMaxLogit, MaxLogits<kTileQueries<Tiles>>, char> max_logits;

  // A block that plans its own packed tiles keeps their slots after this struct.
  __device__ __forceinline__ PackedTiles::Slot* own_slots() { return reinterpret_cast<PackedTiles::Slot*>(this + 1); }
};

template <typename Element, typename Tiles>
class TmaLoader {
  using Storage = ForwardStorage<Tiles>;
  using List = KeyTiles<Tiles::kKeys, Tiles::kHasFeatures>;
  static constexpr int kThreads = (Tiles::kWarpgroups + 1) * arch::kWarpgroupSize;
  static constexpr int kValueRows = Tiles::kChannels > 0 ? Tiles::kChannels : Tiles::kKeys;
  static constexpr bool kMayBePacked = Tiles::kHasFeatures && Tiles::kWarpgroups > 1;

 public:
  // Up to so many slots, planning in every block is quicker than a kernel that does it for all.
  static constexpr int kMostOwnSlots =
      kMayBePacked ? smaller((kMostSharedBytes - sizeof(Storage)) / sizeof(PackedTiles::Slot), 256) : 0;

  // For the whole block.
  static __device__ __forceinline__ void set_up(const ForwardArguments& args, Storage& shared) {
    if (threadIdx.x == 0) {
      arch::prefetch_map(args.query_map);
      arch::prefetch_map(args.key_map);
      arch::prefetch_map(args.value_map);
      shared.init(1, 1);
      arch::fence_for_async_reads();
    }
    __syncthreads();
    arch::wait_for_previous_kernel();
  }

  // For the whole block, once its roles have parted. They count on a first tile, and bad offsets may leave none.
  template <bool kIsLoader>
  static __device__ __forceinline__ bool has_first_tile(const ForwardArguments& args, Storage& shared) {
    if constexpr (kMayBePacked) {
      constexpr int kPlanBarrier = 14, kBlockBarrier = 15;
      if constexpr (kIsLoader) {
        const PackedTiles& packed = args.tiles.packed;
        const bool is_own = args.tiles.is_packed<true>() && packed.slots == nullptr;
        auto& scratch = reinterpret_cast<OwnPlanScratch&>(shared.key);
        const unsigned count =
            is_own ? packed.tiles_per_slot * plan_own_tiles(args.plans, shared.own_slots(), scratch, kPlanBarrier)
                   : args.tiles.tile_count<true>();
        if (threadIdx.x == 0) shared.slots = is_own ? shared.own_slots() : packed.slots, shared.tile_count = count;
        arch::fence_for_async_reads();
      }
      arch::named_barrier_sync(kBlockBarrier, kThreads);
      return !arch::any_lane(blockIdx.x >= shared.tile_count);
    }
    return true;
  }

  static __device__ __forceinline__ void run(const ForwardArguments& args, Storage& shared, int warp) {
    if (warp == 0 && arch::is_elected()) load_queries_and_keys(args, shared);
    if (warp == 1 && arch::is_elected()) load_values(args, shared);
  }

 private:
  static __device__ __forceinline__ List list_of(const ForwardArguments& args, const Sequence& sequence, int head,
                                                 int first_query) {
    return {args.changes.table, sequence, head, int(unsigned(first_query) / Storage::kQueries),
            sequence.band.keys_seen_by(first_query, tile_queries<Tiles>(args))};
  }

  // Queries with no key get one hidden block, which gives them their zeros.
  struct Steps {
    List list;
    Range listed = list.positions().blocks(Tiles::kKeys);

    __device__ __forceinline__ Range blocks() const { return listed.size() == 0 ? Range{0, 1} : listed; }
    __device__ __forceinline__ MaskTile at(int block) const {
      return Tiles::kHasFeatures && listed.size() == 0 ? MaskTile{0, Cover::Empty} : list.whole_tile(block);
    }
  };

  static __device__ __forceinline__ void load_queries_and_keys(const ForwardArguments& args, Storage& shared) {
    WorkQueue<ForwardWork>::At work_at;
    Cursor<Tiles::kQueryStages> query_at;
    Cursor<Tiles::kKeyStages> key_at;
    shared.sequence_at = 0;
    const auto tiles = [&] { return kMayBePacked ? shared.tile_count : args.tiles.tile_count<false>(); };
    for (unsigned tile_index = blockIdx.x; tile_index < tiles();) {
      const DrawnTile tile = args.tiles.at<kMayBePacked>(tile_index, shared.slots);
      const int head = tile.head << pairs_heads<Tiles>(args);
      int query_tile = tile.ranks - 1 - tile.rank;
      if (Tiles::kHasFeatures)
        query_tile = args.changes.table.tile_of_rank(tile.sequence.index, head, tile.rank, query_tile);
      const int first_query = query_tile * tile_queries<Tiles>(args);
      const int handle = shared.sequences.put(shared.sequence_at, tile.sequence);
      const auto& sequence = shared.sequences.get(handle, args.tiles);
      const Steps steps{list_of(args, sequence, head, first_query)};
      const Range blocks = steps.blocks();
      shared.work.publish(work_at, {handle, head, first_query, blocks});

      const auto load_key = [&, kv_head = unsigned(head) / args.group](int block) {
        const MaskTile keys = steps.at(block);
        const int first_key = keys.index * Tiles::kKeys;
        if constexpr (Tiles::kHasFeatures) {
          const StepMetadata metadata(args.changes, args.bias, sequence.band,
                                      {first_query, Storage::kQueries, first_key, Tiles::kKeys}, keys.cover,
                                      keys.index);
          shared.key_pipe.wait_until_empty(key_at);
          shared.metadata[key_at.stage()] = metadata;
        }
        const int batch = sequence.key_batch, row = args.tiles.key_row(sequence) + first_key;
        arch::Barrier& full = shared.key_pipe.claim(key_at, Storage::KeyTile::kBytes);
        shared.key[key_at.stage()].load(args.key_map, batch, kv_head, row, full);
        key_at.advance();
      };
      // A single Q stage comes free only after the slot for the first K does.
      const int batch = sequence.query_batch, row = args.tiles.query_row(sequence) + first_query;
      int block = blocks.end - 1;
      if constexpr (!kHasSpareQuery<Tiles>) {
        Storage::QueryTile::prefetch(args.query_map, batch, head, row);
        load_key(block--);
      }
      arch::Barrier& full = shared.query_pipe.claim(query_at, Storage::QueryTile::kBytes);
      shared.query[query_at.stage()].load(args.query_map, batch, head, row, full);
      query_at.advance();
#pragma unroll 1
      while (block >= blocks.begin) load_key(block--);

      // Every tile draws once, so the counter wraps back to zero with the launch's last draw.
      tile_index = args.tile_counter == nullptr ? tiles() : gridDim.x + atomicInc(args.tile_counter, tiles() - 1);
    }
    shared.work.publish(work_at, {});
  }

  static __device__ __forceinline__ void load_values(const ForwardArguments& args, Storage& shared) {
    WorkQueue<ForwardWork>::At work_at;
    Cursor<Tiles::kKeyStages> value_at;
    for (ForwardWork work; (work = shared.work.take_as_thread(work_at)).key_blocks.size() > 0;) {
      const auto& sequence = shared.sequences.get(work.sequence, args.tiles);
      const Steps steps{list_of(args, sequence, work.head, work.first_query)};
      const int kv_head = unsigned(work.head) / args.group;
      int batch = sequence.key_batch, first_row = args.tiles.key_row(sequence);
      if (Tiles::kChannels > 0 && args.tiles.is_packed<true>())
        first_row = first_tile_slot(batch - sequence.band.keys, sequence.index, Tiles::kKeys) * kValueRows, batch = 0;
#pragma unroll 1
      for (int block = work.key_blocks.end - 1; block >= work.key_blocks.begin; --block) {
        const int row = first_row + steps.at(block).index * kValueRows;
        arch::Barrier& full = shared.value_pipe.claim(value_at, Storage::ValueTile::kBytes);
        shared.value[value_at.stage()].load(args.value_map, batch, kv_head, row, full);
        value_at.advance();
      }
    }
    shared.value_pipe.drain(value_at);
  }
};

}  // namespace attnmux::hopper
