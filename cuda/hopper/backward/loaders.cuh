// Backward's loader threads.
#pragma once

#include "common/masks/tile_list.cuh"
#include "hopper/backward/grad_query.cuh"

namespace attnmux::hopper {

template <typename Tiles>
__device__ __forceinline__ int stride_of_parts(const BackwardArguments<Tiles>& args) {
  return Tiles::kAlwaysUsesSemaphore || args.uses_semaphore ? 1 : args.parts;
}

// The order of a key tile's steps, over query blocks and the heads of the GQA group.
//
// Normally every tile walks down from its last block, all heads of a block together, so that the tiles of a KV head
// travel through L2 side by side, and turns in a fixed order cost only their first wait. Where the order is free,
// spread tiles keep out of each other's way: head after head, each starts at its own diagonal and walks up if the band
// ends there, or else down and round. The parts of a tile take runs of its steps or, with no semaphores, alternate
// steps, which keeps them side by side.
class QueryWalk {
 public:
  template <typename Tiles>
  __device__ __forceinline__ QueryWalk(const BackwardArguments<Tiles>& args, Range blocks, unsigned key_tile,
                                       unsigned first_step, bool goes_round)
      : blocks_(blocks), goes_round_(goes_round) {
    const unsigned inner = args.is_spread ? blocks.size() : args.group;
    outer_ = first_step / inner;
    inner_ = first_step % inner;
    turned_ = key_tile * Tiles::kKeys / Tiles::kQueries % blocks.size();
  }

  template <typename Tiles>
  __device__ __forceinline__ int head_in_group(const BackwardArguments<Tiles>& args) const {
    return args.is_spread ? outer_ : inner_;
  }

  template <typename Tiles>
  __device__ __forceinline__ int block(const BackwardArguments<Tiles>& args) const {
    if (!args.is_spread) return blocks_.end - 1 - outer_;
    if (!goes_round_) return blocks_.begin + inner_;
    const int block = blocks_.end - 1 - turned_ - inner_;
    return block < blocks_.begin ? block + blocks_.size() : block;
  }

  template <typename Tiles>
  __device__ __forceinline__ void advance(const BackwardArguments<Tiles>& args) {
    const int inner = args.is_spread ? blocks_.size() : args.group;
#pragma unroll 1
    for (inner_ += stride_of_parts(args); inner_ >= inner; inner_ -= inner) ++outer_;
  }

 private:
  Range blocks_;
  bool goes_round_;
  int outer_, inner_, turned_;
};

template <typename Tiles>
__device__ __forceinline__ bool are_all_blocks(const QueryTiles& blocks, const Band& band) {
  return band.is_full() && (blocks.list == nullptr || blocks.places.size() * Tiles::kQueries >= band.queries);
}

template <typename Tiles>
__device__ __forceinline__ MaskTile block_at(const QueryTiles& blocks, const MaskTable& table, int place,
                                             const Band& band, int key_tile) {
  if (blocks.list != nullptr) return blocks.list[place];
  const Range key_tiles = band.keys_seen_by(place * Tiles::kQueries, Tiles::kQueries).blocks(Tiles::kKeys);
  return {place, table.unlisted, key_tile - key_tiles.begin, key_tiles.size()};
}

struct KeyTilePart {
  int key_tile, part, parts, number;  // see BackwardWork

  template <typename Tiles>
  static __device__ __forceinline__ KeyTilePart of(const BackwardArguments<Tiles>& args, const DrawnTile& tile) {
    const int place = unsigned(tile.rank) / args.parts, part = unsigned(tile.rank) % args.parts;
    const MaskTable& table = args.changes.table;
    if (!Tiles::kHasFeatures || table.ranked == nullptr)
      return {place, part, args.parts, tile.first_of_head + tile.rank};
    const int cut_ranks = args.cut_tiles * args.parts, batch = tile.sequence.index;
    if (tile.rank >= cut_ranks)
      return {table.tile_of_rank(batch, tile.head, tile.rank - cut_ranks + args.cut_tiles, 0), 0, 1, -1};
    return {table.tile_of_rank(batch, tile.head, place, 0), part, args.parts,
            (batch * args.tiles.heads + tile.head) * cut_ranks + tile.rank};
  }
};

// Every tile is drawn from the counter, the first too: in deterministic mode a tile waits for earlier ones, which must
// therefore belong to blocks that are running.
template <typename Tiles>
__device__ __forceinline__ void load_query_blocks(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared) {
  using Rings = BackwardRings<Tiles>;
  constexpr int kBlockBytes = sizeof(typename Rings::Block);
  TileQueue::At work_at;
  typename Rings::TurnQueue::At turn_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  Relay::At relay_at;
  int sequence_at = 0;
  const auto agree = [&](auto ask) { return shared.relay.template agree<Tiles::kBlocks>(relay_at, ask); };
  const auto draw = [&] { return uint2{atomicAdd(args.tile_counter, 1), 0}; };
  for (unsigned tile_index; (tile_index = agree(draw).x) < args.tiles.template tile_count<Tiles::kHasFeatures>();) {
    const DrawnTile tile = args.tiles.template at<Tiles::kHasFeatures>(tile_index, args.tiles.packed.slots);
    const int kv_head = tile.head;
    const auto [key_tile, part, parts, number] = KeyTilePart::of(args, tile);
    const int handle = shared.sequences.put(sequence_at, tile.sequence);
    const auto blocks = QueryTiles::of<Tiles>(args.changes.table, tile.sequence, kv_head, key_tile);
    const unsigned tile_steps = blocks.places.size() * args.group;
    const bool alternates = stride_of_parts(args) > 1;
    const unsigned part_steps = ceil_div<unsigned>(tile_steps - (alternates ? part : 0), parts);
    const int first_step = alternates ? part : part * part_steps;
    const int steps = alternates ? part_steps : larger(smaller(part_steps, tile_steps - first_step), 0);
    shared.work.publish(work_at, {handle, kv_head, key_tile, number, steps});
    if (steps == 0) continue;

    const auto& sequence = shared.sequences.get(handle, args.tiles);
    QueryWalk walk(args, blocks.places, key_tile, first_step, are_all_blocks<Tiles>(blocks, sequence.band));
#pragma unroll 1
    for (int left = steps; left > 0; --left, walk.advance(args)) {
      const MaskTile block = block_at<Tiles>(blocks, args.changes.table, walk.block(args), sequence.band, key_tile);
      const int batch = sequence.query_batch, head = kv_head * args.group + walk.head_in_group(args);
      const int index = sequence.block_index(head, block.index, Tiles::kQueries);
      const int first_query = block.index * Tiles::kQueries, row = args.tiles.query_row(sequence) + first_query;
      const StepMetadata metadata(args.changes, args.bias, sequence.band,
                                  {first_query, Tiles::kQueries, key_tile * Tiles::kKeys, Tiles::kKeys}, block.cover,
                                  args.bias.tile(batch, head, block.index, key_tile));
      const DqTurn turn = claim_turn(args, index, batch, head, row, block.place, block.contributors, agree);
      shared.turns.publish(turn_at, turn);
      shared.query_pipe.wait_until_empty(query_at);
      shared.turn[query_at.stage()] = turn;
      if constexpr (Tiles::kHasFeatures) shared.metadata[query_at.stage()] = metadata;
      arch::Barrier& query_full = shared.query_pipe.claim(query_at, Rings::QueryTile::kBytes + kBlockBytes);
      if constexpr (Tiles::kIsPaired) {
        shared.query[query_at.stage()].load_in_pair(args.query_map, batch, head, row, query_full);
      } else {
        shared.query[query_at.stage()].load(args.query_map, batch, head, row, query_full);
      }
      arch::load_bytes(arch::shared_address(&shared.block[query_at.stage()]), args.workspace.blocks + index,
                       kBlockBytes, query_full);
      query_at.advance();
      if constexpr (!Tiles::kIsPaired) {
        arch::Barrier& grad_out_full = shared.grad_out_pipe.claim(grad_out_at, Rings::GradOutTile::kBytes);
        shared.grad_out[grad_out_at.stage()].load(args.grad_out_map, batch, head, row, grad_out_full);
        grad_out_at.advance();
      }
    }
  }
  shared.work.publish(work_at, {.steps = -1});
  shared.turns.publish(turn_at, {.index = -1});
  arch::let_next_kernel_start();
  if constexpr (Tiles::kIsPaired) {
    shared.relay.close(relay_at);
    shared.query_pipe.wait_until_all_empty(query_at);
  }
}

// A pair's rings are so short that dO needs a thread of its own, which never waits for Q or for a dQ turn.
template <typename Tiles>
__device__ __forceinline__ void load_grad_outs(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared) {
  using Rings = BackwardRings<Tiles>;
  typename Rings::TurnQueue::At turn_at;
  Cursor<Tiles::kGradOutStages> at;
  for (DqTurn turn; (turn = shared.turns.take_as_thread(turn_at)).index >= 0; at.advance()) {
    arch::Barrier& full = shared.grad_out_pipe.claim(at, Rings::GradOutTile::kBytes);
    shared.grad_out[at.stage()].load_in_pair(args.grad_out_map, turn.batch, turn.head, turn.row, full);
  }
  shared.grad_out_pipe.wait_until_all_empty(at);
}

template <typename Tiles>
__device__ __forceinline__ void load_key_tiles(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared) {
  using Rings = BackwardRings<Tiles>;
  TileQueue::At work_at;
  Cursor<Tiles::kKeyStages> at;
  for (BackwardWork work; (work = shared.work.take_as_thread(work_at)).steps >= 0; at.advance()) {
    const auto& sequence = shared.sequences.get(work.sequence, args.tiles);
    const int batch = sequence.key_batch, row = args.tiles.key_row(sequence) + first_block_key<Tiles>(work.key_tile);
    // The slots are busy until the tile before this one ends; by then the data can be in L2.
    if constexpr (Tiles::kKeyStages == 1) {
      Rings::KeyTile::prefetch(args.key_map, batch, work.kv_head, row);
      Rings::ValueTile::prefetch(args.value_map, batch, work.kv_head, row);
    }
    const auto load = [&](auto& tiles, const arch::TensorMap& map, auto& pipe, int more_bytes = 0) {
      tiles[at.stage()].load(map, batch, work.kv_head, row, pipe.claim(at, sizeof(tiles[0]) + more_bytes));
    };
    // Each loop's order is that in which it frees them.
    if constexpr (Tiles::kIsPaired) {
      auto& peer_key = shared.scratch.peer_key[at.stage()];
      const int peer_row = row + (arch::rank_in_pair() ? -Tiles::kBlockKeys : Tiles::kBlockKeys);
      load(shared.value, args.value_map, shared.value_pipe);
      load(shared.key, args.key_map, shared.key_pipe, sizeof(peer_key));
      peer_key.load(args.key_map, batch, work.kv_head, peer_row, shared.key_pipe.full(at),
                    shared.scratch.first_panel());
    } else {
      load(shared.key, args.key_map, shared.key_pipe);
      load(shared.value, args.value_map, shared.value_pipe);
    }
  }
  shared.value_pipe.drain(at);
}

}  // namespace attnmux::hopper
