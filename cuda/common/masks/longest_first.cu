// Sorts the tiles of a mask's table by the length of their lists.
#include "arch/intrinsics.cuh"
#include "common/host.h"
#include "common/masks/mask_table.h"

namespace attnmux {
namespace {

constexpr int kRankThreads = 256, kRankLanes = 32;  // the second share a tile

// With fewer tiles on the axis, this launch costs more than the order gains.
constexpr int kFewestQueryTiles = 512, kFewestKeyTiles = 256;

// Neighbours share their loads through L2, so lists of about the mean length all stay in one class. Longer ones have
// four classes to a doubling.
__device__ __forceinline__ int list_class(int count, float mean) {
  return count > 1.5f * mean ? __float_as_uint(float(count)) >> 21 : 0;
}

template <typename Term>
__device__ __forceinline__ auto sum_over_tiles(int tiles, Term term) {
  decltype(term(0)) sum = 0;
#pragma unroll 8
  for (int tile = threadIdx.x % kRankLanes; tile < tiles; tile += kRankLanes) sum += term(tile);
#pragma unroll
  for (int bit = 1; bit < kRankLanes; bit *= 2) sum += arch::shuffle_xor(sum, bit);
  return sum;
}

// A tile's rank is the number of tiles that go before it.
__global__ void __launch_bounds__(kRankThreads) rank_tiles_kernel(const MaskTable table, const bool is_by_keys) {
  arch::let_next_kernel_start();
  const int tiles = is_by_keys ? table.key_tiles : table.query_tiles,
            blocks = ceil_div(tiles, kRankThreads / kRankLanes);
  const int64_t first = int64_t(blockIdx.x / blocks) * (table.query_tiles + table.key_tiles);
  const int* counts = table.counts + first + (is_by_keys ? table.query_tiles : 0);
  const int tile = (blockIdx.x % blocks * kRankThreads + threadIdx.x) / kRankLanes;
  arch::wait_for_previous_kernel();
  const float mean = sum_over_tiles(tiles, [&](int other) { return float(counts[other]); }) / tiles;
  const int own = list_class(counts[smaller(tile, tiles - 1)], mean);
  const int rank = sum_over_tiles(tiles, [&](int other) {
    const int theirs = list_class(counts[other], mean);
    return int(theirs == own ? (is_by_keys ? other < tile : other > tile) : theirs > own);
  });
  if (tile < tiles && threadIdx.x % kRankLanes == 0) table.ranked[first + rank] = tile;
}

void rank_tiles(MaskTable& table, const ForwardParams& params, bool is_by_keys, const Launch& launch) {
  const int tiles = is_by_keys ? table.key_tiles : table.query_tiles, planes = table.batches * table.heads;
  if (!params.features.mask.is_tile_mask() || table.lists == nullptr) return;
  if (tiles < (is_by_keys ? kFewestKeyTiles : kFewestQueryTiles)) return;
  table.ranked =
      static_cast<int*>(launch.allocate(size_t(planes) * (table.query_tiles + table.key_tiles) * sizeof(int)));
  const int blocks = planes * ceil_div(tiles, kRankThreads / kRankLanes);
  if constexpr (built::kMask)
    launch_kernel<rank_tiles_kernel>({blocks, kRankThreads, 0, true}, launch, table, is_by_keys);
}

}  // namespace

void rank_query_tiles(MaskTable& table, const ForwardParams& params, const Launch& launch) {
  rank_tiles(table, params, false, launch);
}

// In deterministic mode a tile waits for those left of it, which must therefore start first.
void rank_key_tiles(MaskTable& table, const BackwardParams& params, const Launch& launch) {
  if (!params.deterministic) rank_tiles(table, params.forward, true, launch);
}

}  // namespace attnmux
