// Builds a mask's table. One block reads the strip under each tile of queries, packs it to bits and lists its tiles.
// Where strips are too few to fill the GPU, blocks take a segment each and a second kernel lists. For backward another
// lists them by tile of keys instead.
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

#include "arch/decode.cuh"
#include "common/host.h"
#include "common/masks/mask_words.cuh"
#include "common/masks/score_bound.cuh"
#include "common/masks/tile_mask.cuh"
#include "common/sums/long_sum.cuh"

namespace attnmux {
namespace {

constexpr int kMostThreads = 1024, kListThreads = 64;  // the second is at least one warp
constexpr int kMostTileMaskThreads = 256, kSegmentThreads = 256;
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
  int segments, segment_tiles;
  uint8_t* row_findings;  // kMostTileQueries for each segment, if a strip has several
};

// What a segment has found in a row. A strip's low entries keep their meaning if a row has one and no zero.
enum RowFinding : uint8_t { kHasLow = 1, kHasZero = 2, kKeepsLow = 4 };

__device__ __forceinline__ Range tiles_of_strip(const ClassifyArguments& args, int query_tile) {
  return args.band.keys_seen_by(query_tile * args.tile_queries, args.tile_queries).blocks(args.tile_keys);
}

// Entries up to this are low. Where that rests on the bound, a low entry's weight is exactly 0 beside that of any entry
// above kNearDeep, so no bit depends on whether its tile is skipped.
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

// The same for a mask that has been read, once it is known whether its low entries keep their meaning.
__device__ __forceinline__ void finish_strip(const ClassifyArguments& args, int strip, bool keeps_low) {
  const MaskTable& table = args.table;
  if (table.lists == nullptr || threadIdx.x >= arch::kWarpSize) return;
  const int query_tile = strip % table.query_tiles, plane = strip / table.query_tiles;
  const Range tiles = tiles_of_strip(args, query_tile);
  MaskCell* cells = table.cells + int64_t(strip) * table.key_tiles;
  // Each lane changes the cells that it then lists.
  for (int tile = tiles.begin + threadIdx.x; keeps_low && tile < tiles.end; tile += arch::kWarpSize)
    cells[tile].biases |= cells[tile].has_low;
  list_strip(args, cells, tiles, plane / table.heads, plane % table.heads, query_tile);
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
  const int strip = blockIdx.x / args.segments, first_tile = blockIdx.x % args.segments * args.segment_tiles;
  const int query_tile = strip % table.query_tiles, plane = strip / table.query_tiles;
  const int batch = plane / table.heads, table_head = plane % table.heads;
  const int first_query = query_tile * args.tile_queries;
  const int queries = smaller(args.tile_queries, band.queries - first_query), rows = mask.query_stride ? queries : 1;
  Range tiles = tiles_of_strip(args, query_tile);
  tiles = {larger(tiles.begin, first_tile), smaller(tiles.end, first_tile + args.segment_tiles)};
  const Range keys{tiles.begin * args.tile_keys, smaller(tiles.end * args.tile_keys, band.keys)};
  const Range words = keys.blocks(32);
  MaskCell* cells = table.cells + int64_t(strip) * table.key_tiles;
  const bool has_lists = table.lists != nullptr;
  for (int tile = tiles.begin + thread; has_lists && tile < tiles.end; tile += threads) cells[tile] = {};

  int columns = 1;  // of threads, side by side along the words
  while (columns < words.size() && columns * kRowsTogether < threads) columns *= 2;
  const int column = thread / kRowsTogether % columns, row_step = threads / columns;
  const int first_row = thread / kRowsTogether / columns * kRowsTogether + thread % kRowsTogether;
  const float limit = low_limit<Type>(args);
  const auto finish = [&](bool keeps_low, int rows_read) {
    keeps_low = __syncthreads_or(keeps_low);
    if (args.segments == 1) return finish_strip(args, strip, keeps_low);
    for (int row = thread; row < kMostTileQueries; row += threads) {
      args.row_findings[int64_t(blockIdx.x) * kMostTileQueries + row] =
          keeps_low * kKeepsLow | (row < rows_read ? row_has_low[row] * kHasLow | row_has_zero[row] * kHasZero : 0);
    }
  };
  if constexpr (!std::is_same_v<Type, bool>) {
    const auto* first = mask.of_head<const Stored<Type>>(batch, table_head * args.members);
    if (starts_biased<Type>(args, first + int64_t(first_query) * mask.query_stride, tiles, limit)) {
      for (int tile = tiles.begin + thread; has_lists && tile < tiles.end; tile += threads) cells[tile].biases = 1;
      return finish(tiles.begin < tiles.end, 0);
    }
  }
  bool keeps_low = false;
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
          keeps_low |= word.is_near_deep && limit == kDeepMaskValue;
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
    for (int row = thread; args.segments == 1 && row < rows; row += threads)
      keeps_low |= row_has_low[row] && !row_has_zero[row];
  }
  finish(keeps_low, rows);
}

// A block for each strip, and a thread for each row.
__global__ void __launch_bounds__(kMostTileQueries) join_segments_kernel(const ClassifyArguments args) {
  arch::let_next_kernel_start();
  const uint8_t* own = args.row_findings + int64_t(blockIdx.x) * args.segments * kMostTileQueries + threadIdx.x;
  arch::wait_for_previous_kernel();
  int found = 0;
#pragma unroll 8
  for (int segment = 0; segment < args.segments; ++segment) found |= own[segment * kMostTileQueries];
  finish_strip(args, blockIdx.x, __syncthreads_or(found & kKeepsLow || found == kHasLow));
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
  const Range tiles = tiles_of_strip(args, query_tile);
  const auto keys_of = [&](int tile) {
    return Range{tile * args.tile_keys, smaller((tile + 1) * args.tile_keys, args.band.keys)};
  };
  constexpr bool kHasOwnBits = std::is_same_v<Head, TiledHead>;
  const bool writes_bits = !kHasOwnBits && table.bits.words != nullptr;
  // A tile that is made of the mask's own needs no closer look.
  const bool is_exact = kHasOwnBits && (args.tile_queries | args.tile_keys) % TileBits::kSide == 0;
  const auto read_words = [&](Range keys) {
    const Range words = keys.blocks(32);
    uint32_t kept = 0, hidden = 0;
    for (int head = heads.begin; head < heads.end; ++head) {
      const Head source(args.mask, tile_bits, batch, head);
      for (int query = queries.begin + lane; query < queries.end; query += arch::kWarpSize) {
        uint32_t* row = table.bits.of_head(batch, head) + query;
#pragma unroll 4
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
    for (uint64_t mixed = arch::lanes_where(own.keeps && own.hides && !is_exact); mixed != 0; mixed &= mixed - 1) {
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
  arch::let_next_kernel_start();
  arch::wait_for_previous_kernel();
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

// Returns the launch that reads the mask. Segments start on whole words.
LaunchShape share_out_strips(ClassifyArguments& args, const Launch& launch) {
  constexpr int kFewestSegmentWords = 2 * kSegmentThreads;
  const MaskView& mask = args.mask;
  const MaskTable& table = args.table;
  const int strips = table.batches * table.heads * table.query_tiles;
  const int64_t rows = mask.query_stride ? smaller(args.tile_queries, args.band.queries) : 1;
  const int64_t strip_words = std::max<int64_t>(rows, kRowsTogether) * ceil_div(args.band.keys, 32);
  // Segments must pay for the second kernel, which is easier where whole strips would take a second wave.
  const int multiprocessors = device_facts(launch.device).multiprocessors;
  const int blocks = (strips > multiprocessors ? 8 : 4) * multiprocessors, fewest = strips > multiprocessors ? 2 : 5;
  const int wanted = std::min<int64_t>(blocks / strips, strip_words / kFewestSegmentWords);
  args.segments = 1, args.segment_tiles = table.key_tiles;
  if (wanted < fewest || mask.is_tile_mask() || !mask.query_stride || !mask.key_stride || args.members > 1)
    return {strips, int(std::clamp<uint64_t>(std::bit_floor(uint64_t(strip_words)), 64, kMostThreads))};
  args.segment_tiles = 2 * ceil_div(table.key_tiles, 2 * wanted);
  args.segments = ceil_div(table.key_tiles, args.segment_tiles);
  args.row_findings = static_cast<uint8_t*>(launch.allocate(size_t(strips) * args.segments * kMostTileQueries));
  return {strips * args.segments, kSegmentThreads};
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
  ClassifyArguments args = allocate_table(params, tile_queries, tile_keys, is_backward, launch);
  if (args.table.unlisted == Cover::Biased) return args.table;
  const int planes = args.table.batches * args.table.heads;
  const LaunchShape shape = share_out_strips(args, launch);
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
  const bool is_chained = arch::chains_kernels(device_facts(launch.device).family);
  if (args.segments > 1)
    launch_kernel<join_segments_kernel>({planes * args.table.query_tiles, kMostTileQueries, 0, is_chained}, launch,
                                        args);
  if (is_backward && args.table.lists != nullptr)
    launch_kernel<list_by_keys_kernel>({planes * args.table.key_tiles, kListThreads, 0, is_chained}, launch, args);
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
