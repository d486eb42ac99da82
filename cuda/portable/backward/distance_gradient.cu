// The gradient of a bias by distance. A block walks down one diagonal of one head's tiles, whose scores meet the same
// entries at the same places. score_gradients.cuh has the loop.
#include "arch/families.h"
#include "common/host.h"
#include "portable/backward/mask_gradient.cuh"
#include "portable/backward/score_gradients.cuh"

namespace attnmux::portable {
namespace {

using namespace score_gradients;

using Tiles = GradientTiles<kDistanceTile / kWarps>;
static_assert(kKeys == kDistanceTile && kThreads >= 2 * kDistanceTile);

// Leaves out the tiles that the band or the mask hides.
class DiagonalWalk {
 public:
  Place here;

  __device__ __forceinline__ explicit DiagonalWalk(const Arguments& args) : args_(args) {
    const unsigned diagonals = count_tile_diagonals(args.band.queries, args.band.keys),
                   flat_head = blockIdx.x / diagonals;
    const int query_tiles = ceil_div(args.band.queries, kDistanceTile);
    shift_ = blockIdx.x % diagonals + 1 - query_tiles;
    end_ = smaller(query_tiles, ceil_div(args.band.keys, kDistanceTile) - shift_);
    here.head = flat_head % args.query.heads, here.batch = flat_head / args.query.heads;
    seek(larger(-shift_, 0));
  }

  __device__ __forceinline__ bool is_over() const { return here.query_tile >= end_; }
  __device__ __forceinline__ void advance() { seek(here.query_tile + 1); }

  // Of a tile inside the band.
  __device__ __forceinline__ Cover cover(int query_tile) const {
    return args_.changes.table.cover(here.batch, here.head, query_tile, query_tile + shift_);
  }

 private:
  __device__ __forceinline__ bool is_seen(int query_tile) const {
    const Range tiles = args_.band.keys_seen_by(query_tile * kDistanceTile, kDistanceTile).blocks(kDistanceTile);
    return tiles.begin <= query_tile + shift_ && query_tile + shift_ < tiles.end && cover(query_tile) != Cover::Empty;
  }

  // Lanes try a tile each.
  __device__ __forceinline__ void seek(int first) {
    for (; first < end_; first += arch::kWarpSize) {
      const int own = first + arch::lane_index();
      if (const uint64_t seen = arch::lanes_where(own < end_ && is_seen(own)); seen != 0) {
        first += __popcll(~seen & (seen - 1));
        break;
      }
    }
    here.query_tile = first, here.key_tile = first + shift_;
  }

  const Arguments& args_;
  int shift_, end_;  // the key tile less the query tile, and the end of the query tiles
};

template <typename Element>
__global__ void __launch_bounds__(kThreads) distance_gradient_kernel(const Arguments args, float* gradient) {
  ATTNMUX_STATE_SHARED_BYTES(Storage<Tiles>);
  auto& shared = arch::block_storage<Storage<Tiles>>();
  typename Tiles::Scores total;
  if (DiagonalWalk walk(args); !walk.is_over()) {
    sum_score_gradients<Element>(
        total, shared, args, walk, [&](auto& scores, const Place& place, const ScoreBlock& block) {
          bias_and_mask<FeatureSet::Full, Element, Tiles::Map, kKeys>(
              scores, args.changes, {place.batch, place.head, args.band}, block, walk.cover(place.query_tile));
        });
  }
  for_own_entries(shared, [&](float& entry, int i) { entry = total.values[i]; });
  arch::wait_for_copies();
  if (threadIdx.x >= 2 * kDistanceTile) return;
  const int distance = threadIdx.x + 1 - kDistanceTile;
  float sum = 0.f;
  for (int row = larger(-distance, 0); row < kDistanceTile - larger(distance, 0); ++row)
    sum += shared.entries[row][row + distance];
  gradient[int64_t(blockIdx.x) * 2 * kDistanceTile + threadIdx.x] = sum;
}

}  // namespace

void launch_distance_gradient_kernel(const BackwardParams& params, const Launch& launch) {
  const ForwardParams& forward = params.forward;
  const Arguments args = Arguments::of(params, forward_mask_table(forward, kDistanceTile, kDistanceTile, launch));
  const LaunchShape shape{args.query.batch * args.query.heads * count_tile_diagonals(args.band.queries, args.band.keys),
                          kWarps * arch::warp_size(device_facts(launch.device).family),
                          arch::kDynamicSharedBytes<Storage<Tiles>>};
  if (forward.element == ElementType::BFloat16) {
    launch_kernel<distance_gradient_kernel<BFloat16>>(shape, launch, args, params.grad_distances);
  } else {
    launch_kernel<distance_gradient_kernel<Float16>>(shape, launch, args, params.grad_distances);
  }
}

}  // namespace attnmux::portable
