// Backward's two loader threads.
#pragma once

#include "hopper/backward_grad_query.cuh"

namespace attnmux::hopper {

// The order of a key tile's steps: query blocks, and within each the heads of the GQA group.
//
// Normally every tile walks down from its last block, so the tiles of a head travel together through L2, and a fixed
// line costs only its first wait. Spread tiles keep out of each other's way in a free line: each starts at its own
// diagonal, and walks up if the band ends there, or else down and round.
struct QueryWalk {
  Range blocks;
  int block, head_in_group, direction;

  __device__ __forceinline__ QueryWalk(Range seen, unsigned first_step, unsigned group, bool is_spread, bool is_full,
                                       unsigned diagonal)
      : blocks(seen), head_in_group(first_step % group), direction(is_spread && !is_full ? 1 : -1) {
    const unsigned passed = first_step / group + (is_spread && is_full ? diagonal : 0);
    block = direction > 0 ? blocks.begin + passed : blocks.end - 1 - passed % blocks.size();
  }

  __device__ __forceinline__ void advance(int group) {
    if (++head_in_group < group) return;
    head_in_group = 0;
    block += direction;
    if (block < blocks.begin) block = blocks.end - 1;
  }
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

    QueryWalk walk(blocks, first_step, args.group, args.is_spread, args.band.is_full(),
                   key_tile * Tiles::kKeys / Tiles::kQueries);
#pragma unroll 1
    for (int left = steps; left > 0; --left, walk.advance(args.group)) {
      const int head = kv_head * args.group + walk.head_in_group, block = walk.block;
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
