// Builds a mask's table. One block reads the strip under each tile of queries, packs it to bits and lists its tiles.
// For backward a second kernel lists them by tile of keys instead.
//
// A float mask's lowest finite value usually means "hidden", and is taken so in a row that also holds a visible zero.
// Any other such row keeps its meaning, the mean of the values, because its whole strip counts as biased. So does every
// such row in fp16, unless the scores are known to be too small to make up for -65504.
//
// A mask that is broadcast along the queries or keys can have far more tiles than entries. Then it gets no lists.
//
// A TileMask already tells which tiles are empty or whole, so bits are written only for the others.
#include "common/masks/mask_table.h"

#include <bit>

#include "common/host.h"
#include "common/masks/mask_values.cuh"
#include "common/masks/score_bound.cuh"
#include "common/masks/tile_mask.cuh"

namespace attnmux {
namespace {

constexpr int kMostThreads = 1024, kListThreads = 64;  // the second is at least one warp
constexpr int kMostTileMaskThreads = 256;
constexpr int kRowsTogether = 8;  // neighbouring threads take these, so that their words fill a 32-byte sector
constexpr int64_t kAffordableBytes = 16 << 20;  // of lists, however small the inputs

// Threads only ever store 1 in the flags, so they need no atomics.
struct alignas(8) Cell {
  uint8_t keeps, hides, biases;
  int place;

  __device__ __forceinline__ Cover cover() const {
    return biases ? Cover::Biased : !keeps ? Cover::Empty : hides ? Cover::Bits : Cover::Whole;
  }
};

struct ClassifyArguments {
  MaskView mask;
  MaskTable table;
  Cell* cells;  // (planes, query tiles, key tiles); null with no lists
  Band band;
  int tile_queries, tile_keys;
  int members;  // heads that share a plane of the table, and each have bits of their own
  bool is_backward;
  ScoreBound bound;  // for an fp16 mask
};

// Up to 32 entries of a row, as bits.
struct Word {
  uint32_t kept, biased, lowest;

  // The other's first entry goes to `bit`, which may be negative.
  __device__ __forceinline__ void insert(const Word& other, int bit) {
    const auto moved = [bit](uint32_t bits) { return bit < 0 ? bits >> -bit : bits << bit; };
    kept |= moved(other.kept), biased |= moved(other.biased), lowest |= moved(other.lowest);
  }
};

template <typename Type>
__device__ __forceinline__ void take_entry(Word& word, int bit, Stored<Type> stored) {
  if constexpr (std::is_same_v<Type, bool>) {
    word.kept |= uint32_t(stored != 0) << bit;
  } else {
    const float value = widen<Type>(stored);
    const bool is_kept = !(value <= kLowestMaskValue<Type>);
    word.kept |= uint32_t(is_kept) << bit;
    word.biased |= uint32_t(is_kept && value != 0.f) << bit;
    word.lowest |= uint32_t(!is_kept && value != -INFINITY) << bit;
  }
}

template <typename Type>
__device__ __forceinline__ Word take_vector(uint4 vector) {
  Word word{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t part = i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
    if constexpr (std::is_same_v<Type, bool>) {
      word.kept |= (part & 0x01010101) * 0x10204080 >> 28 << 4 * i;  // the product lines up the four bytes' low bits
    } else if constexpr (std::is_same_v<Type, float>) {
      take_entry<Type>(word, i, __uint_as_float(part));
    } else {
      take_entry<Type>(word, 2 * i, uint16_t(part));
      take_entry<Type>(word, 2 * i + 1, uint16_t(part >> 16));
    }
  }
  return word;
}

// The entries from `first_key` on, read as the aligned vectors that hold them. Bits past the last key hold anything.
template <typename Type>
__device__ __forceinline__ Word read_word(const Stored<Type>* row, int first_key, int keys, bool is_broadcast) {
  constexpr int kEntries = sizeof(uint4) / sizeof(Stored<Type>), kAtOnce = sizeof(Stored<Type>) == 1 ? 3 : 4;
  Word word{};
  if (is_broadcast) {
    take_entry<Type>(word, 0, *row);
    return {0u - word.kept, 0u - word.biased, word.lowest};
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
      word.insert(take_vector<Type>(vectors[i]), bit);
  }
  // A vector that ends past the row may end past the mask.
  if (bit < count) {
    Word rest{};
#pragma unroll
    for (int i = 0; i < kEntries - 1; ++i) take_entry<Type>(rest, i, first[smaller(bit + i, count - 1)]);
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
__device__ __forceinline__ void list_strip(const ClassifyArguments& args, Cell* cells, Range tiles, int batch,
                                           int table_head, int query_tile, bool is_biased) {
  const MaskTable& table = args.table;
  MaskTile* list = table.list_at_queries(batch, table_head, query_tile);
  const int count = number_tiles(
      tiles, [&](int tile) { return is_biased ? Cover::Biased : cells[tile].cover(); },
      [&](int tile, Cover cover, int place) {
        if (args.is_backward) {
          cells[tile].biases = cover == Cover::Biased;
          cells[tile].place = place;
        } else {
          list[place] = {tile, cover, 0, 0};
        }
      });
  if (threadIdx.x == 0) *table.count_at_queries(batch, table_head, query_tile) = count;
}

// For a whole block. A learnt bias shows in the first entries of every tile, and then the rest need not be read.
template <typename Type>
__device__ __forceinline__ bool starts_biased(const ClassifyArguments& args, const Stored<Type>* row, Range tiles) {
  bool is_unsure = false;
  for (int tile = tiles.begin + threadIdx.x; tile < tiles.end; tile += blockDim.x) {
    Word word{};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      take_entry<Type>(word, i, row[smaller(tile * args.tile_keys + i, args.band.keys - 1) * args.mask.key_stride]);
    is_unsure |= word.biased == 0;
  }
  return !__syncthreads_or(is_unsure);
}

template <typename Type>
__global__ void __launch_bounds__(kMostThreads) classify_tiles_kernel(const ClassifyArguments args) {
  __shared__ uint8_t row_has_lowest[kMostTileQueries], row_has_zero[kMostTileQueries];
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
  Cell* cells = args.cells + int64_t(blockIdx.x) * table.key_tiles;
  const bool has_lists = table.lists != nullptr;
  for (int tile = tiles.begin + thread; has_lists && tile < tiles.end; tile += threads) cells[tile] = {};

  int columns = 1;  // of threads, side by side along the words
  while (columns < words.size() && columns * kRowsTogether < threads) columns *= 2;
  const int column = thread / kRowsTogether % columns, row_step = threads / columns;
  const int first_row = thread / kRowsTogether / columns * kRowsTogether + thread % kRowsTogether;
  if constexpr (!std::is_same_v<Type, bool>) {
    const auto* first = mask.of_head<const Stored<Type>>(batch, table_head * args.members);
    if (starts_biased<Type>(args, first + int64_t(first_query) * mask.query_stride, tiles)) {
      if (thread < arch::kWarpSize) list_strip(args, cells, tiles, batch, table_head, query_tile, true);
      return;
    }
  }
  bool is_biased = false, is_lowest_hidden = true;
  // A margin of 2^-1000 below the zero's weight, and for the rounding of the bound.
  if constexpr (std::is_same_v<Type, Float16>) is_lowest_hidden = 2.f * args.bound.value() < 64000.f;
  for (int head = table_head * args.members; head < (table_head + 1) * args.members; ++head) {
    for (int row = thread; row < rows; row += threads) row_has_lowest[row] = row_has_zero[row] = 0;
    __syncthreads();
    const auto* values = mask.of_head<const Stored<Type>>(batch, head);
    for (int index = words.begin + column; index < words.end; index += columns) {
      const int first_key = index * 32;
      uint32_t* bits = table.bits.of_head(batch, head) + int64_t(index) * table.bits.word_stride;
      uint32_t kept = 0, hidden = 0, biased = 0;
      for (int row = first_row; row < rows; row += row_step) {
        const int query = first_query + row;
        const Word word =
            read_word<Type>(values + int64_t(query) * mask.query_stride, first_key, band.keys, !mask.key_stride);
        bits[query * table.bits.query_stride] = word.kept;
        kept |= word.kept, hidden |= ~word.kept, biased |= word.biased;
        if constexpr (!std::is_same_v<Type, bool>) {
          // A row that stands for all the strip's queries needs a zero that all of them see.
          const int last_query = mask.query_stride ? query : first_query + queries - 1;
          const Range seen{last_query + band.lowest, smaller(query + band.highest + 1, band.keys)};
          if (word.kept & ~word.biased & bits_within(seen, first_key)) row_has_zero[row] = 1;
          if (word.lowest) row_has_lowest[row] = 1;
        }
      }
      for (int key = first_key; has_lists && key < first_key + 32; key += 16) {
        const uint32_t half = bits_within({larger(key, keys.begin), smaller(key + 16, keys.end)}, first_key);
        Cell& cell = cells[key / args.tile_keys];
        if (kept & half) cell.keeps = 1;
        if (hidden & half) cell.hides = 1;
        if (biased & half) cell.biases = 1;
      }
    }
    __syncthreads();
    for (int row = thread; row < rows; row += threads)
      is_biased |= row_has_lowest[row] && !(row_has_zero[row] && is_lowest_hidden);
  }
  is_biased = __syncthreads_or(is_biased);
  if (!has_lists || thread >= arch::kWarpSize) return;
  list_strip(args, cells, tiles, batch, table_head, query_tile, is_biased);
}

// Lanes judge a tile each, and then the warp writes the bits of each that may be mixed. Such tiles come in runs, so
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
  const auto write_bits = [&](Range keys) {
    const Range words = keys.blocks(32);
    uint32_t kept = 0, hidden = 0;
    for (int head = heads.begin; head < heads.end; ++head) {
      const Head source(args.mask, tile_bits, batch, head);
      for (int query = queries.begin + lane; query < queries.end; query += arch::kWarpSize) {
        uint32_t* row = table.bits.of_head(batch, head) + query;
        for (int index = words.begin; index < words.end; ++index) {
          const uint32_t word = source.word(query, index), within = bits_within(keys, index * 32);
          row[int64_t(index) * table.bits.word_stride] = word;
          kept |= word & within, hidden |= ~word & within;
        }
      }
    }
    return Mixture{arch::any_lane(kept != 0), arch::any_lane(hidden != 0)};
  };

  Cell* cells = args.cells + int64_t(blockIdx.x) * table.key_tiles;
  for (int first = tiles.begin + arch::warp_index(); first < tiles.end; first += blockDim.x) {
    const int tile = first + lane * warps;
    Mixture own{};
    for (int head = heads.begin; tile < tiles.end && head < heads.end; ++head) {
      const Mixture more = Head(args.mask, tile_bits, batch, head).mixture(queries, keys_of(tile));
      own.keeps |= more.keeps, own.hides |= more.hides;
    }
    for (uint64_t mixed = arch::lanes_where(own.keeps && own.hides); mixed != 0; mixed &= mixed - 1) {
      const int owner = __popcll(~mixed & (mixed - 1));
      const Mixture exact = write_bits(keys_of(first + owner * warps));
      if (lane == owner) own = exact;
    }
    if (tile < tiles.end) cells[tile] = {own.keeps, own.hides};
  }
  __syncthreads();
  if (threadIdx.x < arch::kWarpSize) list_strip(args, cells, tiles, batch, table_head, query_tile, false);
}

// One warp for each tile of keys.
__global__ void __launch_bounds__(kListThreads) list_by_keys_kernel(const ClassifyArguments args) {
  const MaskTable& table = args.table;
  if (threadIdx.x >= arch::kWarpSize) return;
  const int key_tile = blockIdx.x % table.key_tiles, plane = blockIdx.x / table.key_tiles;
  const int batch = plane / table.heads, head = plane % table.heads;
  const auto cell = [&](int block) {
    return args.cells[(int64_t(plane) * table.query_tiles + block) * table.key_tiles + key_tile];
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
  ClassifyArguments args{mask, {}, nullptr, params.band, tile_queries, tile_keys, members, is_backward};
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
  const int64_t list_bytes = cells * (sizeof(MaskTile) + sizeof(Cell));
  if ((mask.query_stride && mask.key_stride) || list_bytes <= std::max(query_bytes, kAffordableBytes)) {
    table.lists = static_cast<MaskTile*>(launch.allocate(cells * sizeof(MaskTile)));
    args.cells = static_cast<Cell*>(launch.allocate(cells * sizeof(Cell)));
    table.counts = static_cast<int*>(launch.allocate(counts * sizeof(int)));
  } else {
    table.unlisted = mask.is_float() ? Cover::Biased : Cover::Bits;
  }
  if (table.unlisted != Cover::Biased)
    table.bits.words = static_cast<uint32_t*>(launch.allocate(words * sizeof(uint32_t)));
  return args;
}

template <typename Type, bool kIsBuilt>
void launch_classify(const LaunchShape& shape, const Launch& launch, const ForwardParams& params,
                     ClassifyArguments args) {
  if constexpr (kIsBuilt && std::is_same_v<Type, Float16>) args.bound = bound_scores<Type>(params, launch);
  if constexpr (kIsBuilt) launch_kernel<classify_tiles_kernel<Type>>(shape, launch, args);
}

template <typename Head>
void launch_classify(LaunchShape shape, const Launch& launch, const TileBits& bits, const ClassifyArguments& args) {
  shape.threads = std::min(shape.threads, kMostTileMaskThreads);
  if constexpr (built::kMask) launch_kernel<classify_tile_mask_kernel<Head>>(shape, launch, args, bits);
}

MaskTable build_table(const ForwardParams& params, int tile_queries, int tile_keys, bool is_backward,
                      const Launch& launch) {
  const MaskView& mask = params.features.mask;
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
    launch_classify<bool, built::kMask>(shape, launch, params, args);
  } else if (mask.type == MaskType::Float32) {
    launch_classify<float, built::kBias>(shape, launch, params, args);
  } else if (params.element == ElementType::BFloat16) {
    launch_classify<BFloat16, built::kBias>(shape, launch, params, args);
  } else {
    launch_classify<Float16, built::kBias && built::kFp16>(shape, launch, params, args);
  }
  if (is_backward && args.table.lists != nullptr)
    launch_kernel<list_by_keys_kernel>({planes * args.table.key_tiles, kListThreads}, launch, args);
  return args.table;
}

}  // namespace

MaskTable forward_mask_table(const ForwardParams& params, int tile_queries, int tile_keys, const Launch& launch) {
  return build_table(params, tile_queries, tile_keys, false, launch);
}

MaskTable backward_mask_table(const ForwardParams& params, int tile_queries, int tile_keys, const Launch& launch) {
  return build_table(params, tile_queries, tile_keys, true, launch);
}

}  // namespace attnmux
