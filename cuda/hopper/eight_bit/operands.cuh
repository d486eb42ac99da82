// Makes the 8-bit forward's operands. V is always transposed, a tile of keys at a time, since an 8-bit MMA cannot do
// that. 16-bit tensors are also quantised, as in SageAttention2: attnmux/backends/_math/quantised.py has the
// arithmetic. That takes two more passes first, for each channel's mean key and largest value.
#pragma once

#include <climits>
#include <stdexcept>

#include "arch/barrier.cuh"
#include "arch/wgmma_bytes.cuh"
#include "common/host.h"
#include "common/schedule/packed_plan.cuh"
#include "hopper/eight_bit/params.h"

namespace attnmux::hopper {

constexpr int kByteTile = 128;  // queries, or keys
constexpr float kLargestE4m3 = 448.f, kLargestInt8 = 127.f;

// Each tile of keys has a slot: see `first_tile_slot`.
struct ByteOperands {
  TensorView query, key;  // two entries to an element
  TensorView value;       // its rows are the channels of one slot after another, with the keys in `column_at` order
  float2* query_terms;    // laid out as the row statistics: a query's scale, and its score against the mean key
  float* key_scales;      // for each slot of each KV head of each batch entry; they include the softmax scale
  float* channels;        // for each KV head of each sequence: `dim` mean keys, and then `dim` scales of V
  int dim, slots;

  __device__ __forceinline__ int64_t slot_of(int batch, int kv_head, int slot) const {
    return (int64_t(batch) * value.heads + kv_head) * slots + slot;
  }
  __device__ __forceinline__ float* means(int sequence, int kv_head) const {
    return channels + (int64_t(sequence) * value.heads + kv_head) * 2 * dim;
  }
  __device__ __forceinline__ float* value_scales(int sequence, int kv_head) const {
    return means(sequence, kv_head) + dim;
  }
};

struct OperandArguments : EightBitParams {
  ByteOperands bytes;
  PackedPlans plans;
  float* tile_channels;  // as `channels`, for each slot
  int query_slots;
};

constexpr int kOperandThreads = 256, kOperandWarps = kOperandThreads / arch::kWarpSize, kChannelThreads = 1024;

// A batch entry or a packed sequence, and one of its tiles.
struct TokenTile {
  int sequence = -1;  // negative if there is none
  int batch, first_query, first_key;
  Band band;
  int tile;

  // Keys that no query sees may hold anything.
  __device__ __forceinline__ Range seen() const { return band.keys_seen_by(0, band.queries); }

  // `place(sequence)` gives the tile, if it is that sequence's. Only calls on a few long sequences come here.
  template <typename Place>
  static __device__ __forceinline__ TokenTile find(const OperandArguments& args, int batch, int tile, Place place) {
    if (!args.forward.features.is_packed()) return {batch, batch, 0, 0, args.forward.band, tile};
    const Packing& packing = args.plans.packing;
    TokenTile found;
    for_each_sequence(args.plans, {0, packing.sequences + 2}, {}, [&](int ordinal, Ends start, Ends end, bool is_good) {
      const Band band = Band::of(end.query - start.query, end.key - start.key, packing.window);
      TokenTile own{ordinal - 2, 0, start.query, start.key, band};
      if (ordinal >= 2 && is_good && (own.tile = place(own)) >= 0) found = own;
    });
    return found;
  }

  static __device__ __forceinline__ TokenTile at_slot(const OperandArguments& args, int batch, int slot, bool of_keys) {
    return find(args, batch, slot, [&](const TokenTile& own) {
      const int tile = slot - first_tile_slot(of_keys ? own.first_key : own.first_query, own.sequence, kByteTile);
      return tile < ceil_div(of_keys ? own.band.keys : own.band.queries, kByteTile) ? tile : -1;
    });
  }
};

// A block's place in a grid over (batch, slots, heads). Heads vary fastest, as they do in most models' memory.
struct SlotPlace {
  int batch, slot, head;

  static __device__ __forceinline__ SlotPlace of(unsigned block, unsigned slots, unsigned heads) {
    return {int(block / heads / slots), int(block / heads % slots), int(block % heads)};
  }
};

// Magnitudes are ordered as their bits, with NaN last, which keeps one.
__device__ __forceinline__ float larger_magnitude(float a, float b) {
  return __uint_as_float(max(__float_as_uint(a), __float_as_uint(fabsf(b))));
}

// Eight columns of each of some of a tile's rows. `dim / 8` neighbouring lanes share a row.
template <typename Element>
class RowChunks {
 public:
  __device__ __forceinline__ RowChunks(int dim) : lanes(dim / 8), column(threadIdx.x % lanes * 8) {}

  // `visit(position, values, is_read)` gets zeros for what lies outside `read`. `rows` has the sequence's first.
  template <typename Visit>
  __device__ __forceinline__ void for_each(const TensorView& tensor, const uint16_t* rows, int tile, Range read,
                                           Visit visit) const {
    constexpr int kAtOnce = 4;
    const int stride = kOperandThreads / lanes;
#pragma unroll 1
    for (int row = threadIdx.x / lanes; row < kByteTile; row += kAtOnce * stride) {
      const auto position = [&](int i) { return tile * kByteTile + row + i * stride; };
      const auto is_read = [&](int i) { return position(i) >= read.begin && position(i) < read.end; };
      uint4 chunks[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (is_read(i) && column < tensor.width)
          chunks[i] = *reinterpret_cast<const uint4*>(rows + position(i) * tensor.row_stride + column);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float2 a = arch::unpack<Element>(chunks[i].x), b = arch::unpack<Element>(chunks[i].y),
                     c = arch::unpack<Element>(chunks[i].z), d = arch::unpack<Element>(chunks[i].w);
        float values[] = {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
        visit(position(i), values, is_read(i));
      }
    }
  }

  const int lanes, column;
};

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
__device__ __forceinline__ void store_int8(uint16_t* row, int column, const float (&values)[8], float factor) {
  const auto bits = [&](int i) { return __float_as_uint(fmaf(values[i], factor, 0x1.8p23f)); };
  const auto four = [&](int i) {
    return __byte_perm(__byte_perm(bits(i), bits(i + 1), 0x40), __byte_perm(bits(i + 2), bits(i + 3), 0x40), 0x5410);
  };
  *reinterpret_cast<uint2*>(row + column / 2) = {four(0), four(4)};
}

constexpr float kSmallestScale = 0x1p-120f;

template <typename Element>
__global__ void __launch_bounds__(kOperandThreads) tile_channels_kernel(const __grid_constant__ OperandArguments args) {
  __shared__ float parts[2][kOperandThreads * 8];
  const ForwardParams& params = args.forward;
  const int dim = args.bytes.dim;
  const auto [batch, slot, head] = SlotPlace::of(blockIdx.x, args.bytes.slots, params.key.heads);
  const TokenTile own = TokenTile::at_slot(args, batch, slot, true);
  if (own.sequence < 0) return;
  const RowChunks<Element> chunks(dim);
  const float share = 1.f / larger(own.seen().size(), 1);
  float means[8] = {}, largest[8] = {};
  const auto read = [&](const TensorView& tensor, auto take) {
    chunks.for_each(tensor, tensor.row(batch, head, own.first_key), own.tile, own.seen(), [&](int, auto& values, bool) {
#pragma unroll
      for (int i = 0; i < 8; ++i) take(i, values[i]);
    });
  };
  read(params.key, [&](int i, float key) { means[i] = fmaf(key, share, means[i]); });
  read(params.value, [&](int i, float value) { largest[i] = larger_magnitude(largest[i], value); });
#pragma unroll
  for (int i = 0; i < 8; ++i) parts[0][threadIdx.x * 8 + i] = means[i], parts[1][threadIdx.x * 8 + i] = largest[i];
  __syncthreads();
  if (threadIdx.x >= dim) return;
  float mean = 0.f, most = 0.f;
  for (int i = threadIdx.x; i < kOperandThreads * 8; i += dim)
    mean += parts[0][i], most = larger_magnitude(most, parts[1][i]);
  float* target = args.tile_channels + args.bytes.slot_of(batch, head, slot) * 2 * dim + threadIdx.x;
  target[0] = mean, target[dim] = most;
}

// A block for each KV head of each sequence. Its sums have a fixed order.
__global__ void __launch_bounds__(kChannelThreads) channels_kernel(const __grid_constant__ OperandArguments args) {
  __shared__ float parts[kChannelThreads];
  const int width = 2 * args.bytes.dim, head = blockIdx.x % args.forward.key.heads;
  const int sequence = blockIdx.x / args.forward.key.heads;
  const TokenTile own =
      TokenTile::find(args, sequence, 0, [&](const TokenTile& each) { return each.sequence == sequence ? 0 : -1; });
  if (own.sequence < 0) return;
  const int column = threadIdx.x % width;
  const bool is_mean = column < args.bytes.dim;
  const auto combine = [&](float a, float b) { return is_mean ? a + b : larger_magnitude(a, b); };
  const int slot = args.forward.features.is_packed() ? first_tile_slot(own.first_key, sequence, kByteTile) : 0;
  const float* tiles = args.tile_channels + args.bytes.slot_of(own.batch, head, slot) * width + column;
  float result = 0.f;
#pragma unroll 8
  for (int tile = threadIdx.x / width; tile < ceil_div(own.band.keys, kByteTile); tile += kChannelThreads / width)
    result = combine(result, tiles[int64_t(tile) * width]);
  parts[threadIdx.x] = result;
  __syncthreads();
  if (threadIdx.x >= width) return;
  for (int i = threadIdx.x + width; i < kChannelThreads; i += width) result = combine(result, parts[i]);
  args.bytes.means(sequence, head)[column] = is_mean ? result : larger_magnitude(kSmallestScale, result / kLargestE4m3);
}

template <typename Element>
__device__ __forceinline__ void quantise_queries(const OperandArguments& args, const TokenTile& own, int head) {
  const TensorView& query = args.forward.query;
  const RowChunks<Element> chunks(args.bytes.dim);
  const float* mean = args.bytes.means(own.sequence, head / (query.heads / args.forward.key.heads)) + chunks.column;
  float2* terms = args.bytes.query_terms + (int64_t(own.batch) * query.heads + head) * query.length + own.first_query;
  const uint16_t* rows = query.row(own.batch, head, own.first_query);
  chunks.for_each(query, rows, own.tile, {0, own.band.queries}, [&](int position, auto& values, bool is_read) {
    float largest = 0.f, shift = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = larger_magnitude(largest, values[i]), shift += values[i] * __ldg(mean + i);
    for (int distance = 1; distance < chunks.lanes; distance *= 2) {
      largest = larger_magnitude(largest, arch::shuffle_xor(largest, distance));
      shift += arch::shuffle_xor(shift, distance);
    }
    if (!is_read) return;
    const float scale = larger_magnitude(kSmallestScale, largest * (1.f / kLargestInt8));
    store_int8(args.bytes.query.row(own.batch, head, own.first_query + position), chunks.column, values,
               arch::reciprocal(scale));
    if (chunks.column == 0) terms[position] = {scale, shift * args.forward.scale};
  });
}

// Returns the tile's scale.
template <typename Element>
__device__ __forceinline__ float quantise_keys(const OperandArguments& args, const TokenTile& own, int head) {
  __shared__ float of_warps[kOperandWarps];
  const TensorView& key = args.forward.key;
  const RowChunks<Element> chunks(args.bytes.dim);
  const float* mean = args.bytes.means(own.sequence, head) + chunks.column;
  const auto for_each_centred = [&](auto visit) {
    const uint16_t* rows = key.row(own.batch, head, own.first_key);
    chunks.for_each(key, rows, own.tile, own.seen(), [&](int position, auto& values, bool is_read) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] -= __ldg(mean + i);
      if (is_read) visit(position, values);
    });
  };
  float largest = 0.f;
  for_each_centred([&](int, auto& values) {
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = larger_magnitude(largest, values[i]);
  });
  of_warps[arch::warp_index()] = __uint_as_float(__reduce_max_sync(arch::kAllLanes, __float_as_uint(largest)));
  __syncthreads();
  for (int warp = 0; warp < kOperandWarps; ++warp) largest = larger_magnitude(largest, of_warps[warp]);
  const float scale = larger_magnitude(kSmallestScale, largest * (1.f / kLargestInt8));
  for_each_centred([&](int position, auto& values) {
    store_int8(args.bytes.key.row(own.batch, head, own.first_key + position), chunks.column, values,
               arch::reciprocal(scale));
  });
  return scale;
}

// A lane takes 8 bytes of each of 16 keys, so that a warp reads whole sectors and writes whole rows.
// `four(entries, i, channel)(first)` gives the bytes of the lane's i'th channel at the four places from `first`.
template <int kChannels, typename Four>
__device__ __forceinline__ void transpose_values(const OperandArguments& args, const TokenTile& own, int head, int slot,
                                                 Four four) {
  const TensorView& value = args.forward.value;
  const int group = arch::lane_index() % 8, first_key = own.tile * kByteTile + group * 16;
  const uint16_t* rows = value.row(own.batch, head, own.first_key + first_key);
#pragma unroll 1
  for (int piece = threadIdx.x / 8; piece < args.bytes.dim / kChannels; piece += kOperandThreads / 8) {
    uint2 entries[16] = {};
#pragma unroll
    for (int place = 0; place < 16; ++place) {
      const int row = arch::column_at(place), key = first_key + row;
      if (key >= own.seen().begin && key < own.seen().end && piece * 4 < value.width)
        entries[place] = *reinterpret_cast<const uint2*>(rows + row * value.row_stride + piece * 4);
    }
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const int channel = piece * kChannels + i;
      const auto bytes = four(entries, i, channel);
      reinterpret_cast<uint4*>(args.bytes.value.row(own.batch, head, slot * args.bytes.dim + channel))[group] = {
          bytes(0), bytes(4), bytes(8), bytes(12)};
    }
  }
}

// The keys' blocks come first and in reverse, to start on what the passes before left in L2.
template <typename Element>
__global__ void __launch_bounds__(kOperandThreads, 3) quantise_kernel(const __grid_constant__ OperandArguments args) {
  arch::let_next_kernel_start();
  const ForwardParams& params = args.forward;
  const unsigned key_blocks = params.key.batch * params.key.heads * args.bytes.slots;
  const bool of_keys = blockIdx.x < key_blocks;
  const auto [batch, slot, head] = of_keys
                                       ? SlotPlace::of(key_blocks - 1 - blockIdx.x, args.bytes.slots, params.key.heads)
                                       : SlotPlace::of(blockIdx.x - key_blocks, args.query_slots, params.query.heads);
  const TokenTile own = TokenTile::at_slot(args, batch, slot, of_keys);
  if (own.sequence < 0) return;
  if (!of_keys) return quantise_queries<Element>(args, own, head);
  args.bytes.key_scales[args.bytes.slot_of(batch, head, slot)] = quantise_keys<Element>(args, own, head) * params.scale;
  const float* scales = args.bytes.value_scales(own.sequence, head);
  transpose_values<4>(args, own, head, slot, [&](const uint2(&entries)[16], int i, int channel) {
    return [&entries, i, factor = arch::reciprocal(scales[channel])](int first) {
      const auto at = [&](int place) {
        const float2 pair = arch::unpack<Element>(i < 2 ? entries[place].x : entries[place].y);
        return (i % 2 ? pair.y : pair.x) * factor;
      };
      return arch::pack_e4m3(at(first), at(first + 1), at(first + 2), at(first + 3));
    };
  });
}

__global__ void __launch_bounds__(kOperandThreads) transpose_kernel(const __grid_constant__ OperandArguments args) {
  arch::let_next_kernel_start();
  const auto [batch, slot, head] = SlotPlace::of(blockIdx.x, args.bytes.slots, args.forward.key.heads);
  const TokenTile own = TokenTile::at_slot(args, batch, slot, true);
  if (own.sequence < 0) return;
  const auto scale_of = [&, head = head](const HeadScales& scales) {
    const auto& [data, batch_stride, head_stride] = scales.of_head;
    return scales.factor * (data ? data[own.sequence * batch_stride + head * head_stride] : 1.f);
  };
  if (threadIdx.x == 0)
    args.bytes.key_scales[args.bytes.slot_of(batch, head, slot)] = scale_of(args.score_scales) * args.forward.scale;
  if (own.tile == 0 && threadIdx.x < args.bytes.dim)
    args.bytes.value_scales(own.sequence, head)[threadIdx.x] = scale_of(args.value_scales);
  transpose_values<8>(args, own, head, slot, [](const uint2(&entries)[16], int i, int) {
    return [&entries, i](int first) {
      const auto word = [&](int place) { return i < 4 ? entries[place].x : entries[place].y; };
      const auto two = [&](int place) { return __byte_perm(word(place), word(place + 1), 0x40 + i % 4 * 0x11); };
      return __byte_perm(two(first), two(first + 2), 0x5410);
    };
  });
}

// For a kernel whose heads have `dim` channels.
inline ByteOperands make_byte_operands(const EightBitParams& params, int dim, const Launch& launch) {
  const ForwardParams& forward = params.forward;
  const TensorView &query = forward.query, &key = forward.key;
  const bool is_packed = forward.features.is_packed();
  const int sequences = is_packed ? forward.features.packing.sequences : key.batch;
  const auto slots_of = [&](int tokens) { return ceil_div(tokens, kByteTile) + (is_packed ? sequences : 0); };
  const auto floats = [&](int64_t count) { return static_cast<float*>(launch.allocate(count * sizeof(float))); };
  const auto new_like = [&](const TensorView& like, int length, int width) {
    const int64_t head = int64_t(length) * width, entry = head * like.heads;
    const auto data = static_cast<uint16_t*>(launch.allocate(like.batch * entry * sizeof(uint16_t)));
    return TensorView{data, entry, head, width, like.batch, like.heads, length, width};
  };
  OperandArguments args{params, {query, key}};
  ByteOperands& bytes = args.bytes;
  bytes.dim = dim, bytes.slots = slots_of(key.length), args.query_slots = slots_of(query.length);
  if (int64_t(bytes.slots) * dim > INT_MAX) throw std::invalid_argument("attnmux: too many keys for an 8-bit call");
  const int key_blocks = key.batch * key.heads * bytes.slots;
  bytes.value = new_like(key, bytes.slots * dim, kByteTile / 2);
  bytes.key_scales = floats(key_blocks);
  bytes.channels = floats(int64_t(sequences) * key.heads * 2 * dim);
  args.plans.packing = forward.features.packing, args.plans.queries = query.length, args.plans.keys = key.length;
  if (params.is_fp8) {
    launch_kernel<transpose_kernel>({key_blocks, kOperandThreads}, launch, args);
    return bytes;
  }

  bytes.query = new_like(query, query.length, dim / 2), bytes.key = new_like(key, key.length, dim / 2);
  bytes.query_terms = reinterpret_cast<float2*>(floats(2 * int64_t(query.batch) * query.heads * query.length));
  args.tile_channels = floats(int64_t(key_blocks) * 2 * dim);
  const auto quantise = [&]<typename Element>() {
    launch_kernel<tile_channels_kernel<Element>>({key_blocks, kOperandThreads}, launch, args);
    launch_kernel<channels_kernel>({sequences * key.heads, kChannelThreads}, launch, args);
    const int query_blocks = query.batch * query.heads * args.query_slots;
    launch_kernel<quantise_kernel<Element>>({key_blocks + query_blocks, kOperandThreads}, launch, args);
  };
  forward.element == ElementType::Float16 ? quantise.operator()<Float16>() : quantise.operator()<BFloat16>();
  return bytes;
}

}  // namespace attnmux::hopper
