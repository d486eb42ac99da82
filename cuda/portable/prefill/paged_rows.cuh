// The portable forward loop's Rows for a paged cache. Blocks stay, and draw the plan's tiles one by one.
#pragma once

#include "portable/forward/loop.cuh"
#include "portable/prefill/tile_rows.cuh"

namespace attnmux::portable {

// What these parts keep in shared memory.
template <int kKeys>
struct PagedStorage {
  PrefillTile tile;
  int64_t offsets[2][2][kKeys];  // of two steps' keys and values, in bytes; negative for one that the tile does not see
};

// How a block's threads share a matrix: eight neighbours take 128 bytes of a row.
template <typename Tiles, typename Matrix>
struct ChunkShare {
  static constexpr int kRowsAtOnce = Tiles::kThreads / 8, kPanels = Matrix::kColumns / 64;
  static constexpr int kRounds = ceil_div(Matrix::kRows, kRowsAtOnce), kChunks = kRounds * kPanels;

  static __device__ __forceinline__ int row(int round) { return round * kRowsAtOnce + threadIdx.x / 8; }
  static __device__ __forceinline__ int column(int panel) { return panel * 64 + threadIdx.x % 8 * 8; }
  static __device__ __forceinline__ bool has_row(int round) {
    return (round + 1) * kRowsAtOnce <= Matrix::kRows || row(round) < Matrix::kRows;
  }

  // `source_of(round, is_real)` gives a row, and says whether to read it or to leave zeros.
  template <typename Source>
  static __device__ __forceinline__ void start(arch::ChunkCopies<kChunks>& copies, Matrix& target, int width,
                                               Source source_of) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!has_row(round)) continue;
      bool is_real;
      const char* source = source_of(round, is_real);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copies.start(round * kPanels + panel, target.from(row(round), column(panel)).corner, source + 2 * column(panel),
                     is_real & (column(panel) < width));
      }
    }
  }

  static __device__ __forceinline__ void finish(arch::ChunkCopies<kChunks>& copies, Matrix& target) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (has_row(chunk / kPanels))
        copies.finish(chunk, target.from(row(chunk / kPanels), column(chunk % kPanels)).corner);
    }
  }
};

template <typename Element, typename Tiles>
class PagedRows {
  using Fragments = ForwardFragments<Element, Tiles>;
  using ScoreMap = typename Fragments::ScoreMap;
  using Storage = ForwardStorage<Tiles>;

 public:
  using Arguments = PrefillArguments;

  // Values wider than the accumulators take several passes, each over some of their columns.
  template <typename Visit>
  static __device__ __forceinline__ void for_each_tile(const Arguments& args, Storage& shared, Visit visit) {
    arch::wait_for_previous_kernel();
    while (true) {
      if (threadIdx.x == 0) {
        TileDraw draw(*args.queues);
        draw.start(*args.queues);
        const int index = draw.finish(*args.queues);
        shared.paged.tile = index < 0 ? PrefillTile{} : args.tiles.load(index);
      }
      __syncthreads();
      if (arch::uniform(shared.paged.tile.blocks.size()) == 0) return;
#pragma unroll 1
      for (int column = 0; column < args.params.cache.value.width; column += Tiles::kValueDim) {
        visit(PagedRows(args, shared.paged.tile, column));
        __syncthreads();
      }
    }
  }

  // Chunks of a long sum are cut at fixed slots, so that a row's bits do not depend on its tile.
  static __device__ __forceinline__ int chunk_start(int position, int chunk) { return position - position % chunk; }

  __device__ __forceinline__ const PrefillTile& tile() const { return tile_; }
  __device__ __forceinline__ int first_column() const { return first_column_; }
  __device__ __forceinline__ const ScoreScale& scale() const { return scale_; }
  __device__ __forceinline__ bool is_idle() const { return is_idle_; }

  __device__ __forceinline__ KeyTiles<Tiles::kKeys, false> key_tiles() const {
    return KeyTiles<Tiles::kKeys, false>({tile_.blocks.begin * Tiles::kKeys, tile_.blocks.end * Tiles::kKeys});
  }

  __device__ __forceinline__ ForwardWork work(Range positions) const { return {.positions = positions}; }

  // Gives the left side of S = Q K^T. Queries that will be held in registers pass through K's buffer.
  __device__ __forceinline__ auto load_queries(const ForwardWork&, Storage& shared) const {
    if constexpr (Tiles::kHoldsQueries) {
      static_assert(Tiles::kKeys % Tiles::kWarpQueries == 0);
      HeldLeft<Tiles::kWarpQueries, Tiles::kHeadDim> held{};
#pragma unroll 1
      for (int first = 0; first < tile_.rows; first += Tiles::kKeys) {
        copy_queries(shared.key, first);
        arch::wait_for_copies();
        if (unsigned(warp_row_ - first) < Tiles::kKeys) held.take(rows_of(shared.key.from(warp_row_ - first)));
        __syncthreads();
      }
      return held;
    } else {
      copy_queries(shared.query, 0);
      return rows_of(shared.query.from(warp_row_));
    }
  }

  __device__ __forceinline__ void change_scores(float (&scores)[ScoreMap::kValues], const KeyTile& keys) const {
    if (scale_.is_early) {
      rows().scale_and_bias(scores, keys.first_key);
      if constexpr (prefill_takes_mask(Tiles::kHeadDim)) rows().template add_mask<Element>(scores, keys.first_key);
    }
    if (keys.first_key < whole_.begin || keys.first_key >= whole_.end)
      rows().template mask<Tiles::kKeys>(scores, keys.first_key);
  }

  __device__ __forceinline__ void drop_weights(float (&)[ScoreMap::kValues], const KeyTile&) const {}

  __device__ __forceinline__ void write(const ForwardWork&, typename Fragments::Output& out,
                                        const typename Fragments::Softmax& softmax) const {
    using Output = typename Fragments::Output;
    if (is_idle_) return;
    float normaliser[ScoreMap::kQueries];
    char* places[ScoreMap::kQueries];
    rows().finish(softmax, scale_, first_column_ == 0, normaliser, places);
    normalise<Element, typename Fragments::OutMap>(out.values, normaliser);
    const int columns = args_.piece_width - first_column_;
    const auto store = [&](auto entry, auto round) {
#pragma unroll
      for (int i = 0; i < Output::kValues; ++i) {
        const int offset = Output::inner_offset(Output::inner_slot(i));
        const int column =
            offset / kSpanColumns * kSpanColumns + arch::span_column(offset / 16 % 2, Tile::lane_inner() + offset % 16);
        auto* place = reinterpret_cast<decltype(entry)*>(places[Output::own_slot(i)]);
        if (place != nullptr && column < columns) (place + first_column_)[column] = round(out.values[i]);
      }
    };
    if (tile_.pieces > 1) return store(float(), [](float value) { return value; });
    store(uint16_t(), [](float value) { return arch::pack<Element>(value, 0.f); });
  }

 private:
  __device__ __forceinline__ PagedRows(const Arguments& args, const PrefillTile& tile, int first_column)
      : args_(args),
        tile_(tile),
        first_column_(first_column),
        warp_row_(arch::warp_index() * Tiles::kWarpQueries),
        is_idle_(warp_row_ >= arch::uniform(tile.rows)),
        whole_{arch::uniform(tile.whole.begin) * Tiles::kKeys, arch::uniform(tile.whole.end) * Tiles::kKeys},
        scale_(tile.scale) {}

  __device__ __forceinline__ TileRows<ScoreMap> rows() const { return {args_, tile_, warp_row_}; }

  template <typename Matrix>
  __device__ __forceinline__ void copy_queries(Matrix& target, int first) const {
    using Share = ChunkShare<Tiles, Matrix>;
    arch::ChunkCopies<Share::kChunks> copies;
    Share::start(copies, target, args_.params.cache.key.width, [&](int round, bool& is_real) {
      is_real = first + Share::row(round) < tile_.rows;
      return row_of(args_.params.query, args_, tile_, smaller(first + Share::row(round), tile_.rows - 1));
    });
    Share::finish(copies, target);
  }

  const Arguments& args_;
  const PrefillTile& tile_;
  const int first_column_, warp_row_;
  const bool is_idle_;
  const Range whole_;  // in slots
  const ScoreScale scale_;
};

}  // namespace attnmux::portable
