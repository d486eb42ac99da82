// Backward's two loader threads.
#pragma once

#include "hopper/backward_grad_query.cuh"

namespace attnmux::hopper {

// The order of a key tile's steps, over query blocks and the heads of the GQA group.
//
// Normally every tile walks down from its last block, all heads of a block together, so that the tiles of a KV head
// travel through L2 side by side, and a fixed line costs only its first wait. Spread tiles keep out of each other's way
// in a free line: head after head, each starts at its own diagonal and walks up if the band ends there, or else down
// and round.
class QueryWalk {
 public:
  template <typename Tiles>
  __device__ __forceinline__ QueryWalk(const BackwardArguments<Tiles>& args, Range blocks, unsigned key_tile,
                                       unsigned first_step)
      : blocks_(blocks) {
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
    if (!args.band.is_full()) return blocks_.begin + inner_;
    const int block = blocks_.end - 1 - turned_ - inner_;
    return block < blocks_.begin ? block + blocks_.size() : block;
  }

  template <typename Tiles>
  __device__ __forceinline__ void advance(const BackwardArguments<Tiles>& args) {
    if (++inner_ < (args.is_spread ? blocks_.size() : args.group)) return;
    inner_ = 0;
    ++outer_;
  }

 private:
  Range blocks_;
  int outer_, inner_, turned_;
};

// Every tile is drawn by ticket, the first too: in deterministic mode a tile waits for earlier ones, which must
// therefore belong to blocks that are running.
template <typename Tiles>
__device__ __forceinline__ void load_query_blocks(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared) {
  using Rings = BackwardRings<Tiles>;
  constexpr int kBlockBytes = sizeof(typename Rings::Block);
  TileQueue::At work_at;
  typename Rings::VisitQueue::At visit_at;
  Cursor<Tiles::kQueryStages> query_at;
  Cursor<Tiles::kGradOutStages> grad_out_at;
  for (unsigned ticket; (ticket = atomicAdd(args.tickets, 1)) < args.order.tiles();) {
    const auto [flat_head, rank] = args.order.at(ticket);
    const unsigned key_tile = unsigned(rank) / args.parts, part = unsigned(rank) % args.parts;
    const Range blocks = args.band.queries_seeing(key_tile * Tiles::kKeys, Tiles::kKeys).blocks(Tiles::kQueries);
    const unsigned tile_steps = blocks.size() * args.group, part_steps = ceil_div<unsigned>(tile_steps, args.parts);
    const int first_step = part * part_steps, steps = larger(smaller(part_steps, tile_steps - first_step), 0);
    const int batch = unsigned(flat_head) / args.grad_key.heads, kv_head = unsigned(flat_head) % args.grad_key.heads;
    shared.work.publish(work_at, {batch, kv_head, int(key_tile), int(part), steps});
    if (steps == 0) continue;

    QueryWalk walk(args, blocks, key_tile, first_step);
#pragma unroll 1
    for (int left = steps; left > 0; --left, walk.advance(args)) {
      const int head = kv_head * args.group + walk.head_in_group(args), block = walk.block(args);
      const int index = (batch * args.grad_query.heads + head) * args.workspace.blocks_per_head + block;
      const int first_query = block * Tiles::kQueries;
      const Visit visit = join_line(args, index, batch, head, first_query, key_tile);
      shared.visits.publish(visit_at, visit);
      shared.query_pipe.wait_until_empty(query_at);
      shared.visit[query_at.stage()] = visit;
      arch::Barrier& query_full = shared.query_pipe.claim(query_at, Rings::QueryTile::kBytes + kBlockBytes);
      shared.query[query_at.stage()].load(args.query_map, batch, head, first_query, query_full);
      arch::load_bytes(arch::shared_address(&shared.block[query_at.stage()]), args.workspace.blocks + index,
                       kBlockBytes, query_full);
      query_at.advance();
      if constexpr (Tiles::kGradOutStages == 1)
        Rings::GradOutTile::prefetch(args.grad_out_map, batch, head, first_query);
      arch::Barrier& grad_out_full = shared.grad_out_pipe.claim(grad_out_at, Rings::GradOutTile::kBytes);
      shared.grad_out[grad_out_at.stage()].load(args.grad_out_map, batch, head, first_query, grad_out_full);
      grad_out_at.advance();
    }
  }
  shared.work.publish(work_at, {.steps = -1});
  shared.visits.publish(visit_at, {.index = -1});
}

template <typename Tiles>
__device__ __forceinline__ void load_key_tiles(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared) {
  using Rings = BackwardRings<Tiles>;
  TileQueue::At work_at;
  Cursor<Tiles::kKeyStages> at;
  for (BackwardWork work; (work = shared.work.take_as_thread(work_at)).steps >= 0; at.advance()) {
    const int first_key = work.key_tile * Tiles::kKeys;
    // The slots are busy until the tile before this one ends; by then the data can be in L2.
    if constexpr (Tiles::kKeyStages == 1) {
      Rings::KeyTile::prefetch(args.key_map, work.batch, work.kv_head, first_key);
      Rings::ValueTile::prefetch(args.value_map, work.batch, work.kv_head, first_key);
    }
    arch::Barrier& key_full = shared.key_pipe.claim(at, Rings::KeyTile::kBytes);
    shared.key[at.stage()].load(args.key_map, work.batch, work.kv_head, first_key, key_full);
    arch::Barrier& value_full = shared.value_pipe.claim(at, Rings::ValueTile::kBytes);
    shared.value[at.stage()].load(args.value_map, work.batch, work.kv_head, first_key, value_full);
  }
  shared.value_pipe.drain(at);
}

}  // namespace attnmux::hopper
