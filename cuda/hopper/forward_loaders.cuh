// The arguments and the shared memory of forward's kernel, and its two loader threads.
#pragma once

#include "hopper/pipe.cuh"
#include "hopper/shared_tile.cuh"
#include "hopper/tile_source.cuh"

namespace attnmux::hopper {

struct ForwardArguments {
  arch::TensorMap query_map, key_map, value_map, out_map;
  TensorView out;
  RowStats* stats;
  ScoreScale scale;
  int group;          // query heads for each KV head
  int pairs_heads;    // 1 if it does, else 0; `tiles` then counts pairs
  float* long_sums;   // null when no tile is too long for one sum
  unsigned* tickets;  // null when every block has one tile
  TileSource tiles;
  ScoreChanges changes;
  SharedBias bias;
  Dropout dropout;
  const float* sinks;
  bool has_exact_scale;  // a power of two, with which one FMA rounds a biased score as backward's two steps do
};

template <typename Tiles>
ATTNMUX_INLINE int pairs_heads(const ForwardArguments& args) {
  return Tiles::kMayPairHeads ? args.pairs_heads : 0;
}

// Of each of a tile's heads.
template <typename Tiles>
ATTNMUX_INLINE int tile_queries(const ForwardArguments& args) {
  return 64 * Tiles::kWarpgroups >> pairs_heads<Tiles>(args);
}

// A second Q stage lets the next tile's first product start early, and lets O leave through the first.
template <typename Tiles>
constexpr bool kHasSpareQuery = Tiles::kQueryStages > 1;

struct ForwardWork {
  int sequence;  // a handle of the shelf's
  int head, first_query;
  Range key_blocks;  // with a mask, places in its list; empty when the work has run out
};

template <typename Tiles>
using ForwardBiasLayout =
    BiasLayout<arch::QueriesAsRows<Tiles::kKeys, arch::kWarpgroupWarps>, 64 * Tiles::kWarpgroups, Tiles::kKeys, false>;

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
  SequenceShelf<Tiles::kIsVaried, 5> sequences;  // two with the maths warps, two in the queue, and one being drawn
  StepNote notes[Tiles::kKeyStages];             // travel with K
};

// The key blocks of a tile of queries: those of the band, or a mask's list. Queries with no key get one hidden block,
// which gives them their zeros.
template <typename Tiles>
class KeyBlocks {
  static constexpr int kQueries = ForwardStorage<Tiles>::kQueries;

 public:
  __device__ __forceinline__ KeyBlocks(const ForwardArguments& args, const Sequence& sequence, int head,
                                       int first_query) {
    const MaskTable& table = args.changes.table;
    if (Tiles::kIsVaried && table.lists != nullptr) {
      const int tile = unsigned(first_query) / kQueries;
      places_ = {0, *table.count_at_queries(sequence.index, head, tile)};
      list_ = table.list_at_queries(sequence.index, head, tile);
    } else {
      places_ = sequence.band.keys_seen_by(first_query, tile_queries<Tiles>(args)).blocks(Tiles::kKeys);
    }
  }

  __device__ __forceinline__ Range places() const { return places_.size() == 0 ? Range{0, 1} : places_; }

  __device__ __forceinline__ MaskTile at(const ForwardArguments& args, int place) const {
    if (Tiles::kIsVaried && places_.size() == 0) return {0, Cover::Empty};
    return list_ == nullptr ? MaskTile{place, args.changes.table.unlisted} : list_[place];
  }

 private:
  Range places_;
  const MaskTile* list_ = nullptr;
};

template <typename Tiles>
__device__ __forceinline__ void load_queries_and_keys(const ForwardArguments& args, ForwardStorage<Tiles>& shared) {
  using Storage = ForwardStorage<Tiles>;
  WorkQueue<ForwardWork>::At work_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kKeyStages> key_at;
  int shelf_at = 0;
  const unsigned tiles = args.tiles.tickets<Tiles::kIsVaried>();
  for (unsigned ticket = blockIdx.x; ticket < tiles;) {
    const DrawnTile tile = args.tiles.at<Tiles::kIsVaried>(ticket);
    const int head = tile.head << pairs_heads<Tiles>(args);
    const int first_query = (tile.ranks - 1 - tile.rank) * tile_queries<Tiles>(args);
    const int handle = shared.sequences.put(shelf_at, tile.sequence);
    const KeyBlocks<Tiles> blocks(args, tile.sequence, head, first_query);
    const Range places = blocks.places();
    shared.work.publish(work_at, {handle, head, first_query, places});

    const auto& sequence = shared.sequences.get(handle, args.tiles);
    const auto load_key = [&, kv_head = unsigned(head) / args.group](int place) {
      const MaskTile block = blocks.at(args, place);
      const int first_key = block.index * Tiles::kKeys;
      if constexpr (Tiles::kIsVaried) {
        const StepNote note(args.changes, args.bias, sequence.band,
                            {first_query, Storage::kQueries, first_key, Tiles::kKeys}, block.cover, block.index);
        shared.key_pipe.wait_until_empty(key_at);
        shared.notes[key_at.stage()] = note;
      }
      const int batch = sequence.key_batch, row = args.tiles.key_row(sequence) + first_key;
      arch::Barrier& full = shared.key_pipe.claim(key_at, Storage::KeyTile::kBytes);
      shared.key[key_at.stage()].load(args.key_map, batch, kv_head, row, full);
      key_at.advance();
    };
    // A single Q stage comes free only after the slot for the first K does.
    const int batch = sequence.query_batch, row = args.tiles.query_row(sequence) + first_query;
    int place = places.end - 1;
    if constexpr (!kHasSpareQuery<Tiles>) {
      Storage::QueryTile::prefetch(args.query_map, batch, head, row);
      load_key(place--);
    }
    arch::Barrier& full = shared.query_pipe.claim(query_at, Storage::QueryTile::kBytes);
    shared.query[query_at.stage()].load(args.query_map, batch, head, row, full);
    query_at.advance();
#pragma unroll 1
    while (place >= places.begin) load_key(place--);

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
    const auto& sequence = shared.sequences.get(work.sequence, args.tiles);
    const KeyBlocks<Tiles> blocks(args, sequence, work.head, work.first_query);
    const int batch = sequence.key_batch, kv_head = unsigned(work.head) / args.group;
    const int first_row = args.tiles.key_row(sequence);
#pragma unroll 1
    for (int place = work.key_blocks.end - 1; place >= work.key_blocks.begin; --place) {
      const int row = first_row + blocks.at(args, place).index * Tiles::kKeys;
      arch::Barrier& full = shared.value_pipe.claim(value_at, ForwardStorage<Tiles>::ValueTile::kBytes);
      shared.value[value_at.stage()].load(args.value_map, batch, kv_head, row, full);
      value_at.advance();
    }
  }
  shared.value_pipe.drain(value_at);
}

}  // namespace attnmux::hopper
