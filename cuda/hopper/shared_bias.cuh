// A bias that many heads share is worth a copy in the consumer threads' register order. They then read it in
// whole cache lines instead of 16 bytes a row, and can add their dS to its gradient as it stands, which spares that
// gradient a kernel of its own. Only forward on narrow heads has the registers for an fp32 copy, whose tiles it reads
// in two halves.
#pragma once

#include "arch/barrier.cuh"
#include "arch/fragment_map.cuh"
#include "arch/memory.cuh"
#include "common/host.h"
#include "common/scores/score_changes.cuh"
#include "portable/backward/mask_gradient.cuh"

namespace attnmux::hopper {

// A kernel argument.
struct SharedBias {
  uint4* values;       // null if there is no copy
  float4* gradient;    // null unless backward sums it here
  int batches, heads;  // 1 where the bias is broadcast
  int query_tiles, key_tiles;
  int is_float32;
  int is_in_place;  // `values` is the mask itself

  ATTNMUX_INLINE int tiles() const { return batches * heads * query_tiles * key_tiles; }
  ATTNMUX_INLINE int tile(int batch, int head, int query_tile, int key_tile) const {
    return (((batches > 1 ? batch : 0) * heads + (heads > 1 ? head : 0)) * query_tiles + query_tile) * key_tiles +
           key_tile;
  }
};

// How one or two warpgroups hold a tile of scores: each has 64 of its queries, or of its keys.
template <typename ScoreMap, int kTileQueries, int kTileKeys, bool kSplitsKeys>
struct BiasLayout {
  using Map = ScoreMap;
  static constexpr int kQueries = kTileQueries, kKeys = kTileKeys;
  static constexpr bool kIsByKeys = kSplitsKeys;  // as the kernel's table of the mask then is
  static constexpr int kThreads = (kSplitsKeys ? kKeys : kQueries) / 64 * arch::kWarpgroupSize;

  // A thread's first vector of a tile that has kVectors for each thread. The others follow kThreads apart.
  template <int kVectors, typename Vector>
  static __device__ __forceinline__ Vector* own(Vector* tiles, int tile, int thread) {
    return tiles + (tile * kVectors * kThreads + thread);
  }

  struct Place {
    int batch, head;
    ScoreBlock block;
  };

  // For a pass with a thread block for each tile.
  static __device__ __forceinline__ Place place_in_pass(const SharedBias& bias) {
    const int first = threadIdx.x / arch::kWarpgroupSize * 64, row = blockIdx.x / bias.key_tiles;
    const int query = row % bias.query_tiles * kQueries, key = blockIdx.x % bias.key_tiles * kKeys;
    const int plane = row / bias.query_tiles;
    ScoreBlock block{query + first, 64, key, kKeys};
    if constexpr (kSplitsKeys) block = {query, kQueries, key + first, 64};
    return {plane / bias.heads, plane % bias.heads, block};
  }
};

// A consumer thread's share of one tile. Loading it is a step of its own, so that it can come early.
template <typename Element, typename Layout>
class BiasFragment {
  static constexpr int kValues = Layout::Map::kValues, kVectors = kValues / 8;

 public:
  __device__ __forceinline__ void load(const SharedBias& bias, int tile_or_half) {
    const uint4* first = Layout::template own<kVectors>(bias.values, tile_or_half, thread());
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 vector = __ldcg(first + i * Layout::kThreads);
      pairs_[4 * i] = vector.x, pairs_[4 * i + 1] = vector.y, pairs_[4 * i + 2] = vector.z,
                 pairs_[4 * i + 3] = vector.w;
    }
  }

  // Pair j is for values 2j and 2j + 1.
  __device__ __forceinline__ auto& pairs() { return pairs_; }

  __device__ __forceinline__ void add_to(float (&scores)[kValues], float factor = 1.f) const {
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      const float2 pair = arch::unpack<Element>(pairs_[i]);
      scores[2 * i] = fmaf(scores[2 * i], factor, pair.x), scores[2 * i + 1] = fmaf(scores[2 * i + 1], factor, pair.y);
    }
  }

  __device__ __forceinline__ void add_half_to(float (&scores)[kValues], int half, float factor) const {
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      float& score = scores[half * kValues / 2 + i];
      score = fmaf(score, factor, __uint_as_float(pairs_[i]));
    }
  }

  static __device__ __forceinline__ void add_gradient(const SharedBias& bias, int tile,
                                                      const uint32_t (&grad_scores)[kValues / 2]) {
    float4* first = Layout::template own<kValues / 4>(bias.gradient, tile, thread());
#pragma unroll
    for (int i = 0; i < kValues / 4; ++i) {
      const float2 a = arch::unpack<Element>(grad_scores[2 * i]), b = arch::unpack<Element>(grad_scores[2 * i + 1]);
      const float values[] = {a.x, a.y, b.x, b.y};
      arch::add_to_global(&first[i * Layout::kThreads].x, values);
    }
  }

 private:
  // The loaders' warpgroup, if there is one, comes first.
  static __device__ __forceinline__ int thread() {
    const unsigned own = arch::not_hoisted(threadIdx.x);
    return Layout::kThreads == arch::kWarpgroupSize ? own % arch::kWarpgroupSize : own - arch::kWarpgroupSize;
  }

  uint32_t pairs_[kValues / 2];  // or half of an fp32 tile
};

// For a whole block of a pass: whether the table of a mask that all heads share has its tile as biased.
template <bool kIsByKeys>
__device__ __forceinline__ bool is_tile_biased(const MaskTable& table, int batch) {
  const int key_tile = blockIdx.x % table.key_tiles, query_tile = blockIdx.x / table.key_tiles % table.query_tiles;
  const MaskTile* list =
      kIsByKeys ? table.list_at_keys(batch, 0, key_tile) : table.list_at_queries(batch, 0, query_tile);
  const int count =
      *(kIsByKeys ? table.count_at_keys(batch, 0, key_tile) : table.count_at_queries(batch, 0, query_tile));
  bool is_biased = false;
  for (int place = threadIdx.x; place < count; place += blockDim.x)
    is_biased |= list[place].index == (kIsByKeys ? query_tile : key_tile) && list[place].cover == Cover::Biased;
  return __syncthreads_or(is_biased);
}

// With a table it copies only the tiles that will be read. With none it runs beside the table's pass, and only ends
// after it.
template <typename Element, typename Layout>
__global__ void __launch_bounds__(Layout::kThreads)
    copy_bias_kernel(const SharedBias bias, const MaskView mask, const Band band, const MaskTable table) {
  using Map = typename Layout::Map;
  arch::let_next_kernel_start();
  const auto [batch, head, block] = Layout::place_in_pass(bias);
  if (table.lists != nullptr) {
    arch::wait_for_previous_kernel();
    if (!is_tile_biased<Layout::kIsByKeys>(table, batch)) return;
  }
  float values[Map::kValues] = {};
  if (!bias.is_float32) {
    add_bias<Element, Map>(values, mask.of_head<const uint16_t>(batch, head), mask, band, block);
    uint32_t pairs[Map::kValues / 2];
    arch::to_operand<Element>(values, pairs);
    uint4* first = Layout::template own<Map::kValues / 8>(bias.values, blockIdx.x, threadIdx.x);
#pragma unroll
    for (int i = 0; i < Map::kValues / 8; ++i)
      first[i * Layout::kThreads] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
  } else if (bias.values != nullptr) {
    add_bias<float, Map>(values, mask.of_head<const float>(batch, head), mask, band, block);
    auto* first =
        Layout::template own<Map::kValues / 4>(reinterpret_cast<float4*>(bias.values), blockIdx.x, threadIdx.x);
#pragma unroll
    for (int i = 0; i < Map::kValues / 4; ++i)
      first[i * Layout::kThreads] = {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
  }
  if (bias.gradient != nullptr) {
    float4* sums = Layout::template own<Map::kValues / 4>(bias.gradient, blockIdx.x, threadIdx.x);
#pragma unroll
    for (int i = 0; i < Map::kValues / 4; ++i) sums[i * Layout::kThreads] = {};
  }
  arch::wait_for_previous_kernel();
}

template <typename Element, typename Layout>
__global__ void __launch_bounds__(Layout::kThreads)
    bias_gradient_finish_kernel(const SharedBias bias, const MaskView target, const Band band) {
  using Map = typename Layout::Map;
  const auto [batch, head, block] = Layout::place_in_pass(bias);
  const float4* sums = Layout::template own<Map::kValues / 4>(bias.gradient, blockIdx.x, threadIdx.x);
  arch::wait_for_previous_kernel();
  float4 vectors[Map::kValues / 4];
#pragma unroll
  for (int i = 0; i < Map::kValues / 4; ++i) vectors[i] = __ldcs(sums + i * Layout::kThreads);
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) {
    const float4& vector = vectors[i / 4];
    const float sum = i % 4 == 0 ? vector.x : i % 4 == 1 ? vector.y : i % 4 == 2 ? vector.z : vector.w;
    const int query = block.first_query + Map::lane_query() + Map::query_offset(Map::query_slot(i));
    const int key = block.first_key + Map::lane_key() + Map::key_offset(i);
    if (query >= band.queries || key >= band.keys) continue;
    const int64_t at = int64_t(query) * target.query_stride + key;
    if (bias.is_float32) {
      target.of_head<float>(batch, head)[at] = sum;
    } else {
      target.of_head<uint16_t>(batch, head)[at] = uint16_t(arch::pack<Element>(sum, 0.f));
    }
  }
}

// Whether backward's own dS, added in any order, gives the gradient that is asked for.
inline bool can_sum_bias_gradient(const BackwardParams& params) {
  const MaskView &mask = params.forward.features.mask, &gradient = params.grad_mask;
  return gradient.data != nullptr && !params.deterministic && params.forward.features.softcap == 0.f &&
         !gradient.batch_stride == !mask.batch_stride && !gradient.head_stride == !mask.head_stride;
}

// Call straight after the mask's table is built. Leaves the result empty if a copy would not pay. `backward` is null in
// forward.
template <typename Element, typename Layout, bool kReadsFloat32 = false>
SharedBias copy_shared_bias(const ForwardParams& params, const MaskTable& table, const BackwardParams* backward,
                            const Launch& launch) {
  constexpr int kFewestSharers = 4;
  constexpr int64_t kSmallEntries = 8 << 20;  // so that the copy and the gradient's sums stay in L2
  const MaskView& mask = params.features.mask;
  const TensorView& query = params.query;
  // ALiBi must come before the bias, in both directions alike.
  if (!mask.is_float() || !mask.query_stride || !mask.key_stride || params.features.slopes.data) return {};
  SharedBias bias{nullptr,
                  nullptr,
                  mask.batch_stride ? query.batch : 1,
                  mask.head_stride ? query.heads : 1,
                  ceil_div(params.band.queries, Layout::kQueries),
                  ceil_div(params.band.keys, Layout::kKeys),
                  mask.type == MaskType::Float32};
  const int planes = bias.batches * bias.heads;
  const int64_t tiles = int64_t(planes) * bias.query_tiles * bias.key_tiles;
  constexpr int kTileEntries = Layout::kQueries * Layout::kKeys;
  const int64_t entries = tiles * kTileEntries,
                query_entries = int64_t(query.batch) * query.heads * query.length * query.width;
  // A batch entry's heads run together, so they meet its part of a large copy in L2 too.
  const bool is_small = entries <= kSmallEntries,
             is_affordable = !mask.head_stride && entries <= std::min<int64_t>(query_entries, INT_MAX);
  if (query.batch * query.heads / planes < kFewestSharers || !(is_small || is_affordable)) return {};
  const bool sums_gradient = backward != nullptr && is_small && can_sum_bias_gradient(*backward);
  // An fp32 mask that is the same for every head mostly hides, and little of it would be read.
  const bool is_copied = !bias.is_float32 || (kReadsFloat32 && mask.head_stride);
  if (!is_copied && !sums_gradient) return {};
  if (is_copied) bias.values = static_cast<uint4*>(launch.allocate(entries * sizeof(uint16_t) << bias.is_float32));
  if (sums_gradient) bias.gradient = static_cast<float4*>(launch.allocate(entries * sizeof(float)));
  launch_kernel<copy_bias_kernel<Element, Layout>>({bias.tiles(), Layout::kThreads, 0, table.had_pass()}, launch, bias,
                                                   mask, params.band, is_small ? MaskTable{} : table);
  return bias;
}

// Whether a float mask's rows start on aligned pairs of entries.
inline bool has_aligned_pairs(const MaskView& mask) {
  const size_t entry_bytes = mask.type == MaskType::Float32 ? 4 : 2;
  const int64_t first = reinterpret_cast<uintptr_t>(mask.data) / entry_bytes;
  return mask.key_stride != 0 && (first | mask.batch_stride | mask.head_stride | mask.query_stride) % 2 == 0;
}

// With no copy, forward can still read a 16-bit mask's pairs into the same registers.
inline SharedBias bias_in_place(const MaskView& mask) {
  if (mask.type != MaskType::Element || !has_aligned_pairs(mask)) return {};
  return {.values = static_cast<uint4*>(mask.data), .is_in_place = true};
}

// After backward's main kernel: fills `params.grad_mask`, if there is one, from that kernel's sums or afresh.
template <typename Element, typename Layout>
void finish_mask_gradient(const SharedBias& bias, const BackwardParams& params, const Launch& launch) {
  if (bias.gradient == nullptr) return portable::launch_mask_gradient(params, launch);
  launch_kernel<bias_gradient_finish_kernel<Element, Layout>>({bias.tiles(), Layout::kThreads, 0, true}, launch, bias,
                                                              params.grad_mask, params.forward.band);
}

}  // namespace attnmux::hopper
