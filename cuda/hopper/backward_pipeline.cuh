// What backward's two maths loops share: arguments, shared memory, the loaders, and the way out for gradients.
#pragma once

#include "arch/fragment_map.cuh"
#include "arch/fragment_store.cuh"
#include "common/backward_prepare.cuh"
#include "common/schedule.h"
#include "hopper/pipe.cuh"
#include "hopper/shared_tile.cuh"

namespace attnmux::hopper {

constexpr int kBackwardWarps = 2 * arch::kWarpgroupWarps;  // maths warps

template <typename Tiles>
struct BackwardArguments {
  CUtensorMap query_map, key_map, value_map, grad_out_map;
  TensorView grad_key, grad_value;
  BackwardWorkspace<Tiles::kQueries, Tiles::kHeadDim> workspace;
  Band band;
  ScoreScale scale;
  TileOrder order;  // over KV heads; a rank is a key tile and one of its parts
  int group;        // query heads for each KV head
  int parts;
  float* part_sums;      // dK and dV of each part, if there are several
  unsigned* tickets;     // the rest are workspace counters:
  unsigned* parts_done;  // one for each warp of each key tile
  unsigned* tiles_done;  // one for each warp of each query block; null unless deterministic
};

struct BackwardWork {
  int batch, kv_head, key_tile, part;
  int steps;  // negative when the work has run out
};

// Each maths loop defines its own.
template <typename Tiles, bool kIsWide>
struct BackwardScratch;

template <typename Tiles>
struct BackwardRings {
  using KeyTile = SharedTile<Tiles::kKeys, Tiles::kHeadDim>;
  using ValueTile = SharedTile<Tiles::kKeys, Tiles::kValueDim>;
  using QueryTile = SharedTile<Tiles::kQueries, Tiles::kHeadDim>;
  using GradOutTile = SharedTile<Tiles::kQueries, Tiles::kValueDim>;
  using Block = QueryBlock<Tiles::kQueries>;

  KeyTile key[Tiles::kKeyStages];
  ValueTile value[Tiles::kKeyStages];
  QueryTile query[Tiles::kQueryStages];
  GradOutTile grad_out[Tiles::kGradOutStages];
  BackwardScratch<Tiles, Tiles::kIsWide> scratch;
  Block block[Tiles::kQueryStages];  // travels with Q
  Pipe<Tiles::kKeyStages> key_pipe, value_pipe;
  Pipe<Tiles::kQueryStages> query_pipe;
  Pipe<Tiles::kGradOutStages> grad_out_pipe;
  Pipe<2> score_pipe;
  WorkQueue<BackwardWork> work;
};

// Every tile is drawn by ticket, the first too: in deterministic mode a tile waits for earlier ones, which must
// therefore belong to blocks that are running. Query blocks go from last to first, so that the key tiles of a causal
// head all begin on the same one and stay close together.
template <typename Tiles>
__device__ __forceinline__ void load_query_blocks(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared) {
  using Rings = BackwardRings<Tiles>;
  WorkQueue<BackwardWork>::At work_at;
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

    int head = kv_head * args.group + unsigned(first_step) / blocks.size();
    int block = blocks.end - 1 - unsigned(first_step) % blocks.size();
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const int index = (batch * args.grad_key.heads * args.group + head) * args.workspace.blocks_per_head + block;
      arch::Barrier& query_full =
          shared.query_pipe.claim(query_at, Rings::QueryTile::kBytes + sizeof(typename Rings::Block));
      shared.query[query_at.stage()].load(args.query_map, batch, head, block * Tiles::kQueries, query_full);
      arch::load_bytes(arch::shared_address(&shared.block[query_at.stage()]), args.workspace.blocks + index,
                       sizeof(typename Rings::Block), query_full);
      query_at.advance();
      if constexpr (Tiles::kGradOutStages == 1) {
        Rings::GradOutTile::prefetch(args.grad_out_map, batch, head, block * Tiles::kQueries);
      }
      arch::Barrier& grad_out_full = shared.grad_out_pipe.claim(grad_out_at, Rings::GradOutTile::kBytes);
      shared.grad_out[grad_out_at.stage()].load(args.grad_out_map, batch, head, block * Tiles::kQueries, grad_out_full);
      grad_out_at.advance();
      if (--block < blocks.begin) {
        block = blocks.end - 1;
        ++head;
      }
    }
  }
  shared.work.publish(work_at, {.steps = -1});
}

template <typename Tiles>
__device__ __forceinline__ void load_key_tiles(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared) {
  using Rings = BackwardRings<Tiles>;
  WorkQueue<BackwardWork>::At work_at;
  Cursor<Tiles::kKeyStages> at;
  for (BackwardWork work; (work = shared.work.take_as_thread(work_at)).steps >= 0; at.advance()) {
    const int first_key = work.key_tile * Tiles::kKeys;
    // The slots are busy until the tile before this one ends; by then the data can be in L2.
    if constexpr (Tiles::kKeyStages == 1) {
      Rings::KeyTile::prefetch(args.key_map, work.batch, work.kv_head, first_key);
      Rings::ValueTile::prefetch(args.value_map, work.batch, work.kv_head, first_key);
    }
    arch::Barrier& value_full = shared.value_pipe.claim(at, Rings::ValueTile::kBytes);
    shared.value[at.stage()].load(args.value_map, work.batch, work.kv_head, first_key, value_full);
    arch::Barrier& key_full = shared.key_pipe.claim(at, Rings::KeyTile::kBytes);
    shared.key[at.stage()].load(args.key_map, work.batch, work.kv_head, first_key, key_full);
  }
  shared.key_pipe.drain(at);
}

// dQ is summed transposed and in register order. A strip is one warp's 16 columns of dQ for a whole query block; it
// holds one float4 for each lane and each 8 queries.
template <typename Tiles>
__device__ __forceinline__ float4* grad_query_strip(
    const BackwardWorkspace<Tiles::kQueries, Tiles::kHeadDim>& workspace, int block_index, int strip) {
  float* sums = workspace.grad_query_sums + int64_t(block_index) * workspace.kSumsPerBlock;
  return reinterpret_cast<float4*>(sums + strip * 16 * Tiles::kQueries);
}

template <int kValues>
__device__ __forceinline__ void add_from_registers(float4* target, const float (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues / 4; ++i) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target + i * arch::kWarpSize +
                                                                                   arch::lane_index()),
                 "f"(values[4 * i]), "f"(values[4 * i + 1]), "f"(values[4 * i + 2]), "f"(values[4 * i + 3])
                 : "memory");
  }
}

// In deterministic mode, the key tiles that share a query block add to its dQ in ascending order.
struct AdditionTurn {
  int block_index, earlier_tiles;

  __device__ __forceinline__ void wait(const unsigned* tiles_done, int warp) const {
    if (tiles_done == nullptr) return;
    arch::spin_until([&, counter = tiles_done + int64_t(block_index) * kBackwardWarps + warp] {
      int done;
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(done) : "l"(counter) : "memory");
      return arch::any_lane(done == earlier_tiles);
    });
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  __device__ __forceinline__ void pass(unsigned* tiles_done, int warp) const {
    if (tiles_done == nullptr) return;
    arch::wait_for_stores();
    __threadfence();
    __syncwarp();
    if (arch::is_elected()) atomicAdd(tiles_done + int64_t(block_index) * kBackwardWarps + warp, 1);
  }
};

// When a key tile is cut into parts, each warp parks its sums, and the last to arrive adds them all up in a fixed
// order. Returns whether this warp now holds the tile's whole sums.
template <typename Tiles, typename... Sums>
__device__ __forceinline__ bool gather_parts(const BackwardArguments<Tiles>& args, const BackwardWork& work, int warp,
                                             Sums&... sums) {
  if (args.parts == 1) return true;
  constexpr int kVectors = (sizeof(Sums) + ...) / sizeof(float4);
  const int key_tiles = ceil_div(args.band.keys, Tiles::kKeys);
  const int owner =
      ((work.batch * args.grad_key.heads + work.kv_head) * key_tiles + work.key_tile) * kBackwardWarps + warp;
  const auto for_each_vector = [&](int part, auto visit) {
    float4* parked = reinterpret_cast<float4*>(args.part_sums) +
                     (owner * args.parts + part) * kVectors * arch::kWarpSize + arch::lane_index();
    const auto visit_all = [&]<int kValues>(float (&values)[kValues]) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4, parked += arch::kWarpSize) {
        visit(parked, values[i], values[i + 1], values[i + 2], values[i + 3]);
      }
    };
    (visit_all(sums), ...);
  };

  for_each_vector(work.part, [](float4* parked, float& x, float& y, float& z, float& w) {
    __stcg(parked, float4{x, y, z, w});
    x = y = z = w = 0.f;
  });
  __threadfence();
  __syncwarp();
  const bool is_last = arch::lane_index() == 0 && atomicAdd(args.parts_done + owner, 1) == args.parts - 1;
  if (!arch::any_lane(is_last)) return false;
  __threadfence();
#pragma unroll 1
  for (int part = 0; part < args.parts; ++part) {
    for_each_vector(part, [](float4* parked, float& x, float& y, float& z, float& w) {
      const float4 sum = __ldcg(parked);
      x += sum.x, y += sum.y, z += sum.z, w += sum.w;
    });
  }
  return true;
}

template <typename Element, int kValues>
__device__ __forceinline__ void to_scaled_operand(float (&values)[kValues], float scale,
                                                  uint32_t (&pairs)[kValues / 2]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] *= scale;
  arch::to_operand<Element>(values, pairs);
}

template <int kValues>
__device__ __forceinline__ void clear(float (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = 0.f;
  arch::pin(values);
}

}  // namespace attnmux::hopper
