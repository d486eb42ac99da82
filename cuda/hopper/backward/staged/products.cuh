// The second kernel of the staged backward: dQ = dS K, dK = dS^T Q and dV = P^T dO over a chunk. A block sums one tile
// of rows by 256 columns of one of them.
//
// Roles: one thread of the first warpgroup loads. Two consumer warpgroups have 64 rows each.
// Shared memory and barriers: a StagedRing, with two steps for each tile of scores.
#pragma once

#include "arch/fragment_store.cuh"
#include "common/sums/long_sum.cuh"
#include "hopper/backward/staged/chunk.cuh"

namespace attnmux::hopper {

constexpr int kStagedColumns = 256;
constexpr int kMostStagedTiles = 64;  // along a side of a chunk: a bit for each

using StagedProductsRing = StagedRing<SharedTile<64, kStagedColumns>, 4>;
using StagedSums = FlushBuffer<kStagedColumns / 2>;

// One of the three products.
struct StagedProduct {
  enum Kind { kQuery, kKey, kValue } kind;
  TensorView result;
  float factor;
  int tiles, parts;  // of rows in each head, and of columns
  int blocks;
  // A result that several chunks add to waits in `sums` from the first until the last.
  bool is_first, is_last;
  float* sums;
  int summed_tiles, first_summed;  // that `sums` holds of each head, and the chunk's first among them
};

struct StagedProductsArguments : StagedArguments {
  StagedProduct products[3];  // the longest sums first
};

class ProductTile {
 public:
  // For whole warps.
  explicit __device__ __forceinline__ ProductTile(const StagedProductsArguments& args) : args_(args) {
    const StagedChunk& chunk = args.chunk;
    unsigned index = blockIdx.x;
    product_ = args.products;
    while (index >= product_->blocks) index -= product_++->blocks;
    // The first keys and the last queries have the longest sums under a causal band.
    const unsigned heads = is_of_queries() ? chunk.heads() : chunk.planes.size(), line = index / product_->parts;
    part_ = index % product_->parts, head_ = line % heads;
    tile_ = is_of_queries() ? product_->tiles - 1 - line / heads : line / heads;

    const int others = is_of_queries() ? chunk.key_tiles.size() : chunk.query_tiles.size();
#pragma unroll 1
    for (int first = 0; first < others; first += arch::kWarpSize) {
      const int other = first + arch::lane_index();
      const bool is_met = other < others && args.cover(head(0), query_tile(other), key_tile(other)) != Cover::Empty;
      met_ |= arch::lanes_where(is_met) << first;
    }
  }

  __device__ __forceinline__ void load(StagedProductsRing& ring) const {
    const StagedChunk& chunk = args_.chunk;
    const auto kind = product_->kind;
    const arch::TensorMap& right = is_of_queries()               ? args_.key_map
                                   : kind == StagedProduct::kKey ? args_.query_map
                                                                 : args_.grad_out_map;
    const int first_other = is_of_queries() ? chunk.key_tiles.begin : chunk.query_tiles.begin;
    Cursor<4> at;
#pragma unroll 1
    for (int member = 0; member < members(); ++member) {
      const StagedHead own = head(member);
      const int place = own.place + (kind == StagedProduct::kValue ? 0 : chunk.heads());
#pragma unroll 1
      for (uint64_t left = met_; left != 0; left &= left - 1) {
        const int other = __ffsll(left) - 1;
#pragma unroll 1
        for (int step = 0; step < 2; ++step) {
          ring.fill(at, [&](auto& stage, arch::Barrier& full) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
              const int row = key_tile(other) * kStagedTile + (is_of_queries() ? half : step) * 64;
              stage.left[half].load(args_.scores_map, place, query_tile(other), row, full,
                                    is_of_queries() ? step : half);
            }
            stage.right.load(right, own.batch, is_of_queries() ? own.kv_head : own.head,
                             (first_other + other) * kStagedTile + step * 64, full,
                             part_ * (kStagedColumns / kPanelColumns));
          });
        }
      }
    }
    ring.pipe.drain(at);
  }

  template <typename Element>
  __device__ __forceinline__ void sum(StagedProductsRing& ring, int warp) const {
    const StagedProduct& product = *product_;
    const int steps = arch::uniform(2 * members() * __popcll(met_)), warpgroup = warp / arch::kWarpgroupWarps;
    if (steps == 0 && !product.is_first && !product.is_last) return;
    float sums[kStagedColumns / 2];
    Cursor<4> at;
    const auto multiply = [&]<SumOver kAxis>() {
      ring.sum(at, steps, sums, [&](const auto& stage, bool accumulate) {
        arch::start_mma<Element, 64>(sums, stage.left[warpgroup].template operand<kAxis>(),
                                     stage.right.template operand<SumOver::Rows>(), accumulate);
      });
    };
    if (steps == 0) {
#pragma unroll
      for (float& sum : sums) sum = 0.f;
    } else if (arch::any_lane(is_of_queries())) {
      multiply.template operator()<SumOver::Columns>();
    } else {
      multiply.template operator()<SumOver::Rows>();
    }

    const int64_t line = int64_t(head_) * product.summed_tiles + product.first_summed + tile_;
    const StagedSums earlier(product.sums + (line * product.parts + part_) * kStagedTile * kStagedColumns, warp);
    if (!product.is_first) earlier.add_to(sums);
    if (!product.is_last) return earlier.flush(sums);

#pragma unroll
    for (float& sum : sums) sum *= product.factor;
    uint32_t pairs[kStagedColumns / 4];
    arch::to_operand<Element>(sums, pairs);
    const StagedHead own = head(0);
    const int first_tile = is_of_queries() ? args_.chunk.query_tiles.begin : args_.chunk.key_tiles.begin;
    arch::store_rows(pairs, arch::Corner::of(product.result, own.batch, is_of_queries() ? own.head : own.kv_head,
                                             (first_tile + tile_) * kStagedTile + warp * 16, part_ * kStagedColumns));
  }

 private:
  __device__ __forceinline__ bool is_of_queries() const { return product_->kind == StagedProduct::kQuery; }
  __device__ __forceinline__ int query_tile(int other) const { return is_of_queries() ? tile_ : other; }
  __device__ __forceinline__ int key_tile(int other) const { return is_of_queries() ? other : tile_; }

  // The query heads that the tile sums over.
  __device__ __forceinline__ int members() const { return is_of_queries() ? 1 : args_.chunk.members.size(); }
  __device__ __forceinline__ StagedHead head(int member) const {
    const unsigned all = args_.chunk.members.size();
    return is_of_queries() ? args_.head_at(head_ / all, head_ % all) : args_.head_at(head_, member);
  }

  const StagedProductsArguments& args_;
  const StagedProduct* product_;
  int head_, tile_, part_;  // in the chunk
  uint64_t met_ = 0;        // the tiles of the other axis
};

template <typename Element>
__global__ void __launch_bounds__(kStagedThreads, 1)
    staged_products_kernel(const __grid_constant__ StagedProductsArguments args) {
  auto& ring = shared_storage<StagedProductsRing>();
  const ProductTile tile(args);
  ring.set_up();
  if (const int warp = arch::warp_index(); warp >= arch::kWarpgroupWarps) {
    arch::grow_registers<224>();
    tile.sum<Element>(ring, warp - arch::kWarpgroupWarps);
  } else {
    arch::shrink_registers<56>();
    if (warp == 0 && arch::is_elected()) tile.load(ring);
  }
}

}  // namespace attnmux::hopper
