// Builds a mask's table. One block reads the strip under each tile of queries, packs it to bits and lists its tiles.
// For backward a second kernel lists them by tile of keys instead.
//
// A low entry of a float mask usually means "hidden", and is taken so in a row that also holds a visible zero. Any
// other such row keeps its meaning, because its strip's tiles with low entries count as biased. Which entries are low
// follows from a bound on the scores: see `low_limit`.
//
// A mask that is broadcast along the queries or keys can have far more tiles than entries. Then it gets no lists.
//
// A TileMask already tells which tiles are empty or whole. One of tiles has the others' bits too. For one of intervals
// they are written, unless a bit for each score would outgrow the inputs.
#include "common/masks/mask_table.h"

#include <bit>

#include "common/host.h"
#include "common/masks/mask_values.cuh"
#include "common/masks/score_bound.cuh"
#include "common/masks/tile_mask.cuh"
#include "common/sums/long_sum.cuh"

namespace attnmux {
namespace {

constexpr int kMostThreads = 1024, kListThreads = 64;  // the second is at least one warp
constexpr int kMostTileMaskThreads = 256;
constexpr int kRowsTogether = 8;  // neighbouring threads take these, so that their words fill a 32-byte sector
constexpr int64_t kAffordableBytes = 16 << 20;  // of lists or bits, however small the inputs

struct ClassifyArguments {
  MaskView mask;
  MaskTable table;
  Band band;
  int tile_queries, tile_keys;
  int members;  // heads that share a plane of the table, and each have bits of their own
  bool is_backward;
  ScoreBound bound;
  bool may_hide_deep;  // skipping a tile changes no other's place in a sum
};

// Entries up to this are low. Where that rests on the bound, a low entry's weight is exactly 0 beside that of any entry
// above kNearDeep, so no bit depends on whether its tile is skipped.
constexpr float kNearDeep = -1024.f;

template <typename Type>
__device__ __forceinline__ float low_limit(const ClassifyArguments& args) {
  if constexpr (std::is_same_v<Type, bool>) {
    return 0.f;
  } else {
    const float gap = 2.f * args.bound.value() + 256.f;  // with a margin for the lag of row_max, and for rounding
    if (args.may_hide_deep && gap < kNearDeep - kDeepMaskValue) return kDeepMaskValue;
    return !std::is_same_v<Type, Float16> || gap < 64000.f ? kLowestMaskValue<Type> : -INFINITY;
  }
}

// Up to 32 entries of a row, as bits.
struct Word {
  uint32_t kept, biased, low;
  bool is_near_deep;  // some kept entry is

  // The other's first entry goes to `bit`, which may be negative.
  __device__ __forceinline__ void insert(const Word& other, int bit) {
    const auto moved = [bit](uint32_t bits) { return bit < 0 ? bits >> -bit : bits << bit; };
    kept |= moved(other.kept), biased |= moved(other.biased), low |= moved(other.low);
    is_near_deep |= other.is_near_deep;
  }
};

template <typename Type>
__device__ __forceinline__ void take_entry(Word& word, int bit, Stored<Type> stored, float limit) {
  if constexpr (std::is_same_v<Type, bool>) {
    word.kept |= uint32_t(stored != 0) << bit;
  } else {
    const float value = widen<Type>(stored);
    const bool is_kept = !(value <= limit);
    word.kept |= uint32_t(is_kept) << bit;
    word.biased |= uint32_t(is_kept && value != 0.f) << bit;
    word.low |= uint32_t(!is_kept && value != -INFINITY) << bit;
    word.is_near_deep |= is_kept && value <= kNearDeep;
  }
}

template <typename Type>
__device__ __forceinline__ Word take_vector(uint4 vector, float limit) {
  Word word{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t part = i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
    if constexpr (std::is_same_v<Type, bool>) {
      word.kept |= (part & 0x01010101) * 0x10204080 >> 28 << 4 * i;  // the product lines up the four bytes' low bits
    } else if constexpr (std::is_same_v<Type, float>) {
      take_entry<Type>(word, i, __uint_as_float(part), limit);
    } else {
      take_entry<Type>(word, 2 * i, uint16_t(part), limit);
      take_entry<Type>(word, 2 * i + 1, uint16_t(part >> 16), limit);
    }
  }
  return word;
}

// The entries from `first_key` on, read as the aligned vectors that hold them. Bits past the last key hold anything.
template <typename Type>
__device__ __forceinline__ Word read_word(const Stored<Type>* row, int first_key, int keys, bool is_broadcast,
                                          float limit) {
  constexpr int kEntries = sizeof(uint4) / sizeof(Stored<Type>), kAtOnce = sizeof(Stored<Type>) == 1 ? 3 : 4;
  Word word{};
  if (is_broadcast) {
    take_entry<Type>(word, 0, *row, limit);
    return {0u - word.kept, 0u - word.biased, 0u - word.low, word.is_near_deep};
  }
  const Stored<Type>* first = row + first_key;
  const int count = smaller(keys - first_key, 32), last_whole = smaller(keys - first_key - kEntries, 31);
  int bit = -int(reinterpret_cast<uintptr_t>(first) % sizeof(uint4) / sizeof(Stored<Type>));
#pragma unroll 1
  while (bit <= last_whole) {
    uint4 vectors[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      vectors[i] = bit + i * kEntries <= last_whole ? reinterpret_cast<const uint4*>(first + bit)[i] : uint4{};
#pragma unroll
    for (int i = 0; i < kAtOnce && bit <= last_whole; ++i, bit += kEntries)
      word.insert(take_vector<Type>(vectors[i], limit), bit);
  }
  // A vector that ends past the row may end past the mask.
  if (bit < count) {
    Word rest{};
#pragma unroll
    for (int i = 0; i < kEntries - 1; ++i) take_entry<Type>(rest, i, first[smaller(bit + i, count - 1)], limit);
    word.insert(rest, bit);
  }
  return word;
}

// A warp numbers the tiles of a list that are not empty, and returns how many there are.
template <typename CoverOf, typename Visit>
__device__ __forceinline__ int number_tiles(Range tiles, CoverOf cover_of, Visit visit) {
  int count = 0;
  for (int first = tiles.begin; first < tiles.end; first += arch::kWarpSize) {
    const int tile = first + arch::lane_index();
    const Cover cover = tile < tiles.end ? cover_of(tile) : Cover::Empty;
    const uint64_t listed = arch::lanes_where(cover != Cover::Empty);
    const int place = count + __popcll(listed & ((uint64_t(1) << arch::lane_index()) - 1));
    if (cover != Cover::Empty) visit(tile, cover, place);
    count += __popcll(listed);
  }
  return count;
}

// A block's first warp lists its strip. Backward's lists are made later, from the cells.
__device__ __forceinline__ void list_strip(const ClassifyArguments& args, MaskCell* cells, Range tiles, int batch,
                                           int table_head, int query_tile) {
  const MaskTable& table = args.table;
  MaskTile* list = table.list_at_queries(batch, table_head, query_tile);
  const int count = number_tiles(
      tiles, [&](int tile) { return cells[tile].cover(); },
      [&](int tile, Cover cover, int place) {
        if (args.is_backward) {
          cells[tile].place = place;
        } else {
          list[place] = {tile, cover, 0, 0};
        }
      });
  if (threadIdx.x == 0) *table.count_at_queries(batch, table_head, query_tile) = count;
}

// For a whole block. A learnt bias shows in the first entries of every tile, and then the rest need not be read.
template <typename Type>
__device__ __forceinline__ bool starts_biased(const ClassifyArguments& args, const Stored<Type>* row, Range tiles,
                                              float limit) {
  bool is_unsure = false;
  for (int tile = tiles.begin + threadIdx.x; tile < tiles.end; tile += blockDim.x) {
    Word word{};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      take_entry<Type>(word, i, row[smaller(tile * args.tile_keys + i, args.band.keys - 1) * args.mask.key_stride],
                       limit);
    is_unsure |= word.biased == 0;
  }
  return !__syncthreads_or(is_unsure);
}

template <typename Type>
__global__ void __launch_bounds__(kMostThreads) classify_tiles_kernel(const ClassifyArguments args) {
  __shared__ uint8_t row_has_low[kMostTileQueries], row_has_zero[kMostTileQueries];
  const MaskView& mask = args.mask;
  const MaskTable& table = args.table;
  const Band& band = args.band;
  arch::let_next_kernel_start();
  const int thread = threadIdx.x, threads = blockDim.x;
  const int query_tile = blockIdx.x % table.query_tiles, plane = blockIdx.x / table.query_tiles;
  const int batch = plane / table.heads, table_head = plane % table.heads;
  const int first_query = query_tile * args.tile_queries;
  const int queries = smaller(args.tile_queries, band.queries - first_query), rows = mask.query_stride ? queries : 1;
  const Range tiles = band.keys_seen_by(first_query, args.tile_queries).blocks(args.tile_keys);
  const Range keys{tiles.begin * args.tile_keys, smaller(tiles.end * args.tile_keys, band.keys)};
  const Range words = keys.blocks(32);
  MaskCell* cells = table.cells + int64_t(blockIdx.x) * table.key_tiles;
  const bool has_lists = table.lists != nullptr;
  for (int tile = tiles.begin + thread; has_lists && tile < tiles.end; tile += threads) cells[tile] = {};

  int columns = 1;  // of threads, side by side along the words
  while (columns < words.size() && columns * kRowsTogether < threads) columns *= 2;
  const int column = thread / kRowsTogether % columns, row_step = threads / columns;
  const int first_row = thread / kRowsTogether / columns * kRowsTogether + thread % kRowsTogether;
  const float limit = low_limit<Type>(args);
  const auto finish = [&](auto is_biased) {
    if (!has_lists || thread >= arch::kWarpSize) return;
    // Each lane changes the cells that it then lists.
    for (int tile = tiles.begin + thread; tile < tiles.end; tile += arch::kWarpSize) {
      if (is_biased(cells[tile])) cells[tile].biases = 1;
    }
    list_strip(args, cells, tiles, batch, table_head, query_tile);
  };
  if constexpr (!std::is_same_v<Type, bool>) {
    const auto* first = mask.of_head<const Stored<Type>>(batch, table_head * args.members);
    if (starts_biased<Type>(args, first + int64_t(first_query) * mask.query_stride, tiles, limit))
      return finish([](const MaskCell&) { return true; });
  }
  bool is_low_seen = false;
  for (int head = table_head * args.members; head < (table_head + 1) * args.members; ++head) {
    for (int row = thread; row < rows; row += threads) row_has_low[row] = row_has_zero[row] = 0;
    __syncthreads();
    const auto* values = mask.of_head<const Stored<Type>>(batch, head);
    for (int index = words.begin + column; index < words.end; index += columns) {
      const int first_key = index * 32;
      uint32_t* bits = table.bits.of_head(batch, head) + int64_t(index) * table.bits.word_stride;
      uint32_t kept = 0, hidden = 0, biased = 0, low = 0;
      for (int row = first_row; row < rows; row += row_step) {
        const int query = first_query + row;
        const Word word =
            read_word<Type>(values + int64_t(query) * mask.query_stride, first_key, band.keys, !mask.key_stride, limit);
        bits[query * table.bits.query_stride] = word.kept;
        kept |= word.kept, hidden |= ~word.kept, biased |= word.biased, low |= word.low;
        if constexpr (!std::is_same_v<Type, bool>) {
          // A row that stands for all the strip's queries needs a zero that all of them see.
          const int last_query = mask.query_stride ? query : first_query + queries - 1;
          const Range seen{last_query + band.lowest, smaller(query + band.highest + 1, band.keys)};
          if (word.kept & ~word.biased & bits_within(seen, first_key)) row_has_zero[row] = 1;
          if (word.low) row_has_low[row] = 1;
          is_low_seen |= word.is_near_deep && limit == kDeepMaskValue;
        }
      }
      for (int key = first_key; has_lists && key < first_key + 32; key += 16) {
        const uint32_t half = bits_within({larger(key, keys.begin), smaller(key + 16, keys.end)}, first_key);
        MaskCell& cell = cells[key / args.tile_keys];
        if (kept & half) cell.keeps = 1;
        if (hidden & half) cell.hides = 1;
        if (biased & half) cell.biases = 1;
        if (low & half) cell.has_low = 1;
      }
    }
    __syncthreads();
    for (int row = thread; row < rows; row += threads) is_low_seen |= row_has_low[row] && !row_has_zero[row];
  }
  is_low_seen = __syncthreads_or(is_low_seen);
  finish([&](const MaskCell& cell) { return is_low_seen && cell.has_low; });
}

// Lanes judge a tile each, and then the warp reads the bits of each that may be mixed. Such tiles come in runs, so
// neighbouring tiles go to different warps.
template <typename Head>
__global__ void __launch_bounds__(kMostTileMaskThreads)
    classify_tile_mask_kernel(const ClassifyArguments args, const TileBits tile_bits) {
  const MaskTable& table = args.table;
  arch::let_next_kernel_start();
  const int lane = arch::lane_index(), warps = blockDim.x / arch::kWarpSize;
  const int query_tile = blockIdx.x % table.query_tiles, plane = blockIdx.x / table.query_tiles;
  const int batch = plane / table.heads, table_head = plane % table.heads;
  const int first_query = query_tile * args.tile_queries;
  const Range queries{first_query, smaller(first_query + args.tile_queries, args.band.queries)};
  const Range heads{table_head * args.members, (table_head + 1) * args.members};
  const Range tiles = args.band.keys_seen_by(first_query, args.tile_queries).blocks(args.tile_keys);
  const auto keys_of = [&](int tile) {
    return Range{tile * args.tile_keys, smaller((tile + 1) * args.tile_keys, args.band.keys)};
  };
  const bool writes_bits = table.bits.words != nullptr && table.bits.pooled_tiles == 0;
  const auto read_words = [&](Range keys) {
    const Range words = keys.blocks(32);
    uint32_t kept = 0, hidden = 0;
    for (int head = heads.begin; head < heads.end; ++head) {
      const Head source(args.mask, tile_bits, batch, head);
      for (int query = queries.begin + lane; query < queries.end; query += arch::kWarpSize) {
        uint32_t* row = table.bits.of_head(batch, head) + query;
        for (int index = words.begin; index < words.end; ++index) {
          const uint32_t word = source.word(query, index), within = bits_within(keys, index * 32);
          if (writes_bits) row[int64_t(index) * table.bits.word_stride] = word;
          kept |= word & within, hidden |= ~word & within;
        }
      }
    }
    return Mixture{arch::any_lane(kept != 0), arch::any_lane(hidden != 0)};
  };

  MaskCell* cells = table.cells + int64_t(blockIdx.x) * table.key_tiles;
  for (int first = tiles.begin + arch::warp_index(); first < tiles.end; first += blockDim.x) {
    const int tile = first + lane * warps;
    Mixture own{};
    for (int head = heads.begin; tile < tiles.end && head < heads.end; ++head) {
      const Mixture more = Head(args.mask, tile_bits, batch, head).mixture(queries, keys_of(tile));
      own.keeps |= more.keeps, own.hides |= more.hides;
    }
    for (uint64_t mixed = arch::lanes_where(own.keeps && own.hides); mixed != 0; mixed &= mixed - 1) {
      const int owner = __popcll(~mixed & (mixed - 1));
      const Mixture exact = read_words(keys_of(first + owner * warps));
      if (lane == owner) own = exact;
    }
    if (tile < tiles.end) cells[tile] = {own.keeps, own.hides, own.keeps && own.hides && table.bits.words == nullptr};
  }
  __syncthreads();
  if (threadIdx.x < arch::kWarpSize) list_strip(args, cells, tiles, batch, table_head, query_tile);
}

// One warp for each tile of keys.
__global__ void __launch_bounds__(kListThreads) list_by_keys_kernel(const ClassifyArguments args) {
  const MaskTable& table = args.table;
  if (threadIdx.x >= arch::kWarpSize) return;
  const int key_tile = blockIdx.x % table.key_tiles, plane = blockIdx.x / table.key_tiles;
  const int batch = plane / table.heads, head = plane % table.heads;
  const auto cell = [&](int block) {
    return table.cells[(int64_t(plane) * table.query_tiles + block) * table.key_tiles + key_tile];
  };
  MaskTile* list = table.list_at_keys(batch, head, key_tile);
  const int count = number_tiles(
      args.band.queries_seeing(key_tile * args.tile_keys, args.tile_keys).blocks(args.tile_queries),
      [&](int block) { return cell(block).cover(); },
      [&](int block, Cover cover, int place) {
        list[place] = {block, cover, cell(block).place, *table.count_at_queries(batch, head, block)};
      });
  if (threadIdx.x == 0) *table.count_at_keys(batch, head, key_tile) = count;
}

ClassifyArguments allocate_table(const ForwardParams& params, int tile_queries, int tile_keys, bool is_backward,
                                 const Launch& launch) {
  const MaskView& mask = params.features.mask;
  const int heads = mask.head_stride ? params.query.heads : 1;
  const int members = is_backward && heads > 1 ? heads / params.key.heads : 1;
  ClassifyArguments args{mask, {}, params.band, tile_queries, tile_keys, members, is_backward};
  MaskTable& table = args.table;
  table.query_tiles = ceil_div(params.band.queries, tile_queries);
  table.key_tiles = ceil_div(params.band.keys, tile_keys);
  table.batches = mask.batch_stride ? params.query.batch : 1;
  table.heads = heads / members;

  const int rows = mask.query_stride ? table.query_tiles * tile_queries : 1;
  const int64_t head_words = int64_t(rows) * (mask.key_stride ? ceil_div(table.key_tiles * tile_keys, 32) + 1 : 1);
  table.bits = {nullptr, mask.batch_stride ? head_words * heads : 0, mask.head_stride ? head_words : 0,
                mask.key_stride ? rows : 0, mask.query_stride ? 1 : 0};
  const size_t planes = size_t(table.batches) * table.heads, cells = planes * table.query_tiles * table.key_tiles;
  const size_t words = head_words * table.batches * heads, counts = planes * (table.query_tiles + table.key_tiles);
  const TensorView& query = params.query;
  const int64_t query_bytes = int64_t(query.batch) * query.heads * query.length * query.width * sizeof(uint16_t);
  const int64_t list_bytes = cells * (sizeof(MaskTile) + sizeof(MaskCell));
  if ((mask.query_stride && mask.key_stride) || list_bytes <= std::max(query_bytes, kAffordableBytes)) {
    table.lists = static_cast<MaskTile*>(launch.allocate(cells * sizeof(MaskTile)));
    table.cells = static_cast<MaskCell*>(launch.allocate(cells * sizeof(MaskCell)));
    table.counts = static_cast<int*>(launch.allocate(counts * sizeof(int)));
  } else {
    table.unlisted = mask.is_float() ? Cover::Biased : Cover::Bits;
  }
  if (const TileBits& pool = params.features.tile_bits; mask.type == MaskType::Tiles) {
    table.bits = {const_cast<uint32_t*>(pool.words), 0, 0, TileBits::kSide, 1, pool.tiles};
  } else if (mask.type == MaskType::Intervals
                 ? int64_t(words * sizeof(uint32_t)) <= std::max(4 * query_bytes, kAffordableBytes)
                 : table.unlisted != Cover::Biased) {
    table.bits.words = static_cast<uint32_t*>(launch.allocate(words * sizeof(uint32_t)));
  }
  return args;
}

template <typename Element>
void classify_floats(const LaunchShape& shape, const Launch& launch, const ForwardParams& params,
                     const BackwardParams* backward, ClassifyArguments args) {
  // Long sums, and the parts of a deterministic one, are cut by counting the tiles that are not skipped.
  args.may_hide_deep = backward ? !backward->deterministic : params.band.keys <= kLongestSum<Element>;
  const auto classify = [&]<typename Type>() {
    args.bound = bound_scores<Element, Type>(params, backward ? &backward->grad_out : nullptr, launch);
    launch_kernel<classify_tiles_kernel<Type>>(shape, launch, args);
  };
  if constexpr (built::kBias && (built::kFp16 || !std::is_same_v<Element, Float16>))
    args.mask.type == MaskType::Float32 ? classify.template operator()<float>()
                                        : classify.template operator()<Element>();
}

template <typename Head>
void launch_classify(LaunchShape shape, const Launch& launch, const TileBits& bits, const ClassifyArguments& args) {
  shape.threads = std::min(shape.threads, kMostTileMaskThreads);
  if constexpr (built::kMask) launch_kernel<classify_tile_mask_kernel<Head>>(shape, launch, args, bits);
}

MaskTable build_table(const ForwardParams& params, int tile_queries, int tile_keys, const BackwardParams* backward,
                      const Launch& launch) {
  const MaskView& mask = params.features.mask;
  const bool is_backward = backward != nullptr;
  if (mask.data == nullptr) return {};
  const ClassifyArguments args = allocate_table(params, tile_queries, tile_keys, is_backward, launch);
  if (args.table.unlisted == Cover::Biased) return args.table;
  const int planes = args.table.batches * args.table.heads;
  const int64_t rows = mask.query_stride ? smaller(tile_queries, params.band.queries) : 1;
  const uint64_t strip_words = std::max<int64_t>(rows, kRowsTogether) * ceil_div(params.band.keys, 32);
  const int threads = std::clamp<uint64_t>(std::bit_floor(strip_words), 64, kMostThreads);
  const LaunchShape shape{planes * args.table.query_tiles, threads};
  if (mask.type == MaskType::Tiles) {
    launch_classify<TiledHead>(shape, launch, params.features.tile_bits, args);
  } else if (mask.type == MaskType::Intervals) {
    launch_classify<IntervalHead>(shape, launch, params.features.tile_bits, args);
  } else if (mask.type == MaskType::Bool) {
    if constexpr (built::kMask) launch_kernel<classify_tiles_kernel<bool>>(shape, launch, args);
  } else if (params.element == ElementType::BFloat16) {
    classify_floats<BFloat16>(shape, launch, params, backward, args);
  } else {
    classify_floats<Float16>(shape, launch, params, backward, args);
  }
  if (is_backward && args.table.lists != nullptr)
    launch_kernel<list_by_keys_kernel>({planes * args.table.key_tiles, kListThreads}, launch, args);
  return args.table;
}

}  // namespace

MaskTable forward_mask_table(const ForwardParams& params, int tile_queries, int tile_keys, const Launch& launch) {
  return build_table(params, tile_queries, tile_keys, nullptr, launch);
}

MaskTable backward_mask_table(const BackwardParams& params, int tile_queries, int tile_keys, const Launch& launch) {
  return build_table(params.forward, tile_queries, tile_keys, &params, launch);
}

}  // namespace attnmux
