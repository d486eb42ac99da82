// The gradient of a float attn_mask. A block owns one tile of it, and visits every tile of scores that the mask is
// broadcast to. score_gradients.cuh has the loop.
//
// A small mask under a large batch would leave a few blocks a long walk each. Its gradient is asked for in parts, and a
// block then owns one tile of one part, and visits only that part's share of the batch.
#include "portable/backward/mask_gradient.cuh"

#include "arch/families.h"
#include "common/host.h"
#include "portable/backward/score_gradients.cuh"

namespace attnmux::portable {
namespace {

using namespace score_gradients;

using WholeTiles = GradientTiles<arch::kMaskGradientWarpQueries>;
using PartTiles = GradientTiles<16>;  // such masks have few rows

static_assert(sizeof(Storage<WholeTiles>) <= arch::shared_bytes(arch::Family(0)));  // the family that has the least

struct MaskArguments : Arguments {
  MaskView gradient;
};

// The tiles of scores that a block visits, from `here` on.
template <int kQueries>
class Walk {
 public:
  Place here;

  __device__ __forceinline__ explicit Walk(const MaskArguments& args) {
    const MaskView& gradient = args.gradient;
    unsigned rest = blockIdx.x;
    const auto share = [&](int64_t stride, unsigned count, int& first, int& end) {
      first = 0, end = count;
      if (stride != 0) first = rest % count, end = first + 1, rest /= count;
    };
    share(gradient.key_stride, ceil_div(args.band.keys, kKeys), first_.key_tile, end_.key_tile);
    share(gradient.query_stride, ceil_div(args.band.queries, kQueries), first_.query_tile, end_.query_tile);
    share(gradient.head_stride, args.query.heads, first_.head, end_.head);
    share(gradient.batch_stride, args.query.batch, first_.batch, end_.batch);
    here = first_;
  }

  // Takes the batch entry that the block was dealt for the number of a part.
  __device__ __forceinline__ void widen_to_part(int batch, int parts) {
    const int part = first_.batch, size = batch / parts, longer = batch % parts;
    first_.batch = part * size + smaller(part, longer);
    end_.batch = first_.batch + size + (part < longer);
    here = first_;
  }

  // Leaves out the rows and columns of tiles that miss the band.
  __device__ __forceinline__ void keep_to(const Band& band) {
    const auto narrow = [](int& first, int& end, Range tiles) {
      first = larger(first, tiles.begin), end = smaller(end, tiles.end);
      return first < end;
    };
    const Range keys =
        band.keys_seen_by(first_.query_tile * kQueries, (end_.query_tile - first_.query_tile) * kQueries);
    const Range queries = band.queries_seeing(first_.key_tile * kKeys, (end_.key_tile - first_.key_tile) * kKeys);
    const bool meets_band = narrow(first_.key_tile, end_.key_tile, keys.blocks(kKeys)) &&
                            narrow(first_.query_tile, end_.query_tile, queries.blocks(kQueries));
    here = first_;
    if (!meets_band) here.batch = end_.batch;
  }

  __device__ __forceinline__ bool is_over() const { return here.batch == end_.batch; }

  __device__ __forceinline__ void advance() {
    if (++here.key_tile < end_.key_tile) return;
    here.key_tile = first_.key_tile;
    if (++here.query_tile < end_.query_tile) return;
    here.query_tile = first_.query_tile;
    if (++here.head < end_.head) return;
    here.head = first_.head;
    ++here.batch;
  }

 private:
  Place first_, end_;
};

// The mask is broadcast wherever its gradient is, so one tile of it serves the whole walk.
template <typename Type, typename Tiles>
__device__ __forceinline__ void read_bias(Storage<Tiles>& shared, const MaskArguments& args, const Place& tile) {
  constexpr int kQueries = Tiles::kQueries;
  const MaskView& mask = args.changes.mask;
  const int column = threadIdx.x % kKeys, key = tile.key_tile * kKeys + column;
  const auto* values = mask.of_head<const Stored<Type>>(tile.batch, tile.head) + key * mask.key_stride;
#pragma unroll 16
  for (int row = threadIdx.x / kKeys; row < kQueries; row += kThreads / kKeys) {
    const int query = tile.query_tile * kQueries + row;
    const bool is_real = query < args.band.queries && key < args.band.keys;
    shared.entries[row][column] = widen<Type>(is_real ? values[int64_t(query) * mask.query_stride] : Stored<Type>{});
  }
}

template <typename Type, typename Tiles>
__device__ __forceinline__ void write_gradient(Storage<Tiles>& shared, const MaskArguments& args, const Place& tile) {
  constexpr int kQueries = Tiles::kQueries;
  const MaskView& gradient = args.gradient;
  const int first_query = tile.query_tile * kQueries, column = threadIdx.x % kKeys,
            key = tile.key_tile * kKeys + column;
  if (gradient.key_stride == 0) {
    for (int row = threadIdx.x; row < kQueries; row += kThreads) {
      for (int other = 1; other < kKeys; ++other) shared.entries[row][0] += shared.entries[row][other];
    }
    __syncthreads();
  }
  if (gradient.query_stride == 0 && threadIdx.x < kKeys) {
    for (int other = 1; other < kQueries; ++other) shared.entries[0][column] += shared.entries[other][column];
  }
  if (key >= (gradient.key_stride ? args.band.keys : 1)) return;
  const int rows = gradient.query_stride ? smaller(kQueries, args.band.queries - first_query) : 1;
  auto* values = gradient.of_head<Stored<Type>>(tile.batch, tile.head) + key;
  for (int row = threadIdx.x / kKeys; row < rows; row += kThreads / kKeys) {
    Stored<Type>& value = values[int64_t(first_query + row) * gradient.query_stride];
    if constexpr (std::is_same_v<Type, float>) {
      value = shared.entries[row][column];
    } else {
      value = arch::pack<Type>(shared.entries[row][column], 0.f);
    }
  }
}

// Leaves the walk's sums in the entries.
template <typename Element, typename Tiles>
__device__ __forceinline__ void sum_tile(Storage<Tiles>& shared, const MaskArguments& args, Walk<Tiles::kQueries> walk,
                                         const Place& tile, bool has_fp32_bias) {
  walk.keep_to(args.band);
  typename Tiles::Scores total;
  if (!walk.is_over()) {
    has_fp32_bias ? read_bias<float>(shared, args, tile) : read_bias<Element>(shared, args, tile);
    using Map = typename Tiles::Map;
    sum_score_gradients<Element>(
        total, shared, args, walk, [&](auto& scores, const Place& place, const ScoreBlock& block) {
          if (const HeadValues& slopes = args.changes.slopes; slopes.data != nullptr) {
            const float slope = slopes.data[place.batch * slopes.batch_stride + place.head * slopes.head_stride];
            add_alibi<Map>(scores, slope, args.band, block);
          }
          for_own_entries(shared, [&](float bias, int i) { scores[i] += bias; });
          mask_scores<Map>(scores, args.band, block);
        });
  }
  for_own_entries(shared, [&](float& entry, int i) { entry = total.values[i]; });
  arch::wait_for_copies();
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) mask_gradient_kernel(const MaskArguments args) {
  ATTNMUX_STATE_SHARED_BYTES(Storage<WholeTiles>);
  auto& shared = arch::block_storage<Storage<WholeTiles>>();
  const bool is_fp32 = args.gradient.type == MaskType::Float32;
  const Walk<WholeTiles::kQueries> walk(args);
  const Place tile = walk.here;
  sum_tile<Element>(shared, args, walk, tile, is_fp32);
  is_fp32 ? write_gradient<float>(shared, args, tile) : write_gradient<Element>(shared, args, tile);
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) mask_gradient_parts_kernel(const MaskArguments args, const int parts) {
  ATTNMUX_STATE_SHARED_BYTES(Storage<PartTiles>);
  auto& shared = arch::block_storage<Storage<PartTiles>>();
  Walk<PartTiles::kQueries> walk(args);
  const Place tile = walk.here;
  walk.widen_to_part(args.query.batch, parts);
  sum_tile<Element>(shared, args, walk, tile, args.changes.mask.type == MaskType::Float32);
  write_gradient<float>(shared, args, tile);
}

// Has a block for each tile of so many batch entries, or parts.
template <typename Tiles>
LaunchShape shape_for(const MaskArguments& args, int batch, const Launch& launch) {
  const MaskView& gradient = args.gradient;
  const int tiles = batch * (gradient.head_stride ? args.query.heads : 1) *
                    (gradient.query_stride ? ceil_div(args.band.queries, Tiles::kQueries) : 1) *
                    (gradient.key_stride ? ceil_div(args.band.keys, kKeys) : 1);
  return {tiles, kWarps * arch::warp_size(device_facts(launch.device).family),
          arch::kDynamicSharedBytes<Storage<Tiles>>};
}

template <typename Element>
void launch_instance(const MaskArguments& args, int parts, const Launch& launch) {
  if (parts > 0) {
    launch_kernel<mask_gradient_parts_kernel<Element>>(shape_for<PartTiles>(args, parts, launch), launch, args, parts);
  } else {
    const int batch = args.gradient.batch_stride ? args.query.batch : 1;
    launch_kernel<mask_gradient_kernel<Element>>(shape_for<WholeTiles>(args, batch, launch), launch, args);
  }
}

}  // namespace

void launch_mask_gradient_kernel(const BackwardParams& params, const Launch& launch) {
  const MaskArguments args{Arguments::of(params, {}), params.grad_mask};
  if (params.forward.element == ElementType::BFloat16) {
    launch_instance<BFloat16>(args, params.grad_mask_parts, launch);
  } else {
    launch_instance<Float16>(args, params.grad_mask_parts, launch);
  }
}

}  // namespace attnmux::portable
