// Copies blocks of keys or values from their pages to a ring's slot.
//
// TMA takes a block that the tile sees whole, if its pages are long enough. cp.async takes the others, at any page
// size, and fills what the tile does not see with zeros, so that nothing in an unused slot reaches an MMA. An fp8 row
// lands in the last panels of its 16-bit form, and the warp that copied it later widens it in place.
#pragma once

#include "hopper/shared_tile.cuh"
#include "portable/prefill/pages.cuh"

namespace attnmux::hopper {

struct PrefillArguments : portable::PrefillArguments {
  arch::TensorMap key_map, value_map;
  int run_rows;  // so many keys, from a multiple of that, lie in one page: a power of two
  int box_rows;  // of the maps, or 0 if there are none
};

// One warp's share of a ring of K or V. Eight neighbouring lanes take 128 bytes from each of a run of rows.
template <typename Element, typename Tiles, int kColumns>
class PagedStream {
  using Tile = SharedTile<Tiles::kKeys, kColumns>;
  static constexpr int kRun = Tiles::kKeys / Tiles::kCopyWarps / 4, kLookups = ceil_div(kRun, 8);
  static constexpr int kChunkColumns = Tiles::kIsFp8 ? 16 : 8, kRounds = ceil_div(kColumns, 8 * kChunkColumns);
  static constexpr int kPanels = kColumns / kPanelColumns, kFirstPanel = kPanels - kRounds;  // where a row lands

 public:
  __device__ __forceinline__ PagedStream(const PrefillArguments& args, const portable::CacheSide& side,
                                         const portable::PrefillTile& tile, int block)
      : args_(args),
        side_(side),
        sequence_(arch::uniform(tile.sequence)),
        kv_head_(arch::uniform(tile.kv_head)),
        keys_{arch::uniform(tile.keys.begin), arch::uniform(tile.keys.end)} {
    look_up(block);
  }

  __device__ __forceinline__ bool has_boxes(int block) const {
    return args_.box_rows > 0 && block * Tiles::kKeys >= keys_.begin && (block + 1) * Tiles::kKeys <= keys_.end;
  }

  // Blocks go downwards, each through this or `start`. This one makes all the warp's arrivals.
  __device__ __forceinline__ void start_boxes(Tile& target, int block, const arch::TensorMap& map,
                                              arch::Barrier& full) {
    const int own_page = coming_[0].page(args_, sequence_), warp_row = arch::uniform(first_row());
    look_up(block - 1);
    // TMA is slow to fill a whole box with zeros, so the panels past the width keep those that they began with.
    const int panels = Tiles::kIsFp8 || kPanels <= 2 ? kRounds : ceil_div<unsigned>(side_.width, kPanelColumns);
    if (arch::is_elected()) {
      full.arrive(arch::kWarpSize - 1);
      full.arrive_expecting(panels * 4 * kRun * kPanelRowBytes);
    }
#pragma unroll 1
    for (int row = 0; row < 4 * kRun; row += args_.box_rows) {
      const int page = arch::shuffle(own_page, row / kRun * 8),
                slot = (block * Tiles::kKeys + warp_row + row) % args_.page_size;
      if (arch::is_elected())
        target.template load_rows<kFirstPanel>(warp_row + row, panels, map, page, kv_head_, slot, full);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void start(Tile& target, int block) {
    const int first_key = block * Tiles::kKeys + first_row();
    const char* found[kLookups];
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      const int key = first_key + looked_up_row(i);
      found[i] = side_.entries.at(coming_[i].page(args_, sequence_), key % args_.page_size, kv_head_);
    }
    __syncwarp();
    look_up(block - 1);  // ahead of the copies, or it would queue behind them
    const auto from_lane = [&](int row) {
      const int64_t own = reinterpret_cast<int64_t>(row < 8 ? found[0] : found[kLookups - 1]);
      return reinterpret_cast<const char*>(portable::from_lane(own, lane() / 8 * 8 + row % 8));
    };
    if (!args_.has_aligned_rows()) return gather_rows(target, first_key, from_lane);
    if (!is_run_in_one_page()) return copy_rows<2>(target, first_key, from_lane);
    copy_rows<8>(target, first_key, [&, next = found[0] - side_.entries.strides[1]](int) mutable {
      return next += side_.entries.strides[1];
    });
  }

  // Once the warp's copies have landed. A lane turns 8 bytes into a chunk. Half a warp takes two rows that lie four
  // apart, and so in different banks.
  static __device__ __forceinline__ void widen(Tile& tile, portable::Scalar type) {
    // A batch of loads comes first, since running MMAs make each one slow.
    constexpr int kRowsAtOnce = larger(8 / kPanels, 1) * 4, kAtOnce = kRowsAtOnce / 4 * kPanels;
    const unsigned own = lane() % 8,
                   lane_row = first_row() / (4 * kRun) * (4 * kRun) + lane() / 8 % 2 * 4 + lane() / 16;
    portable::visit_fp8(type, [&](auto known) {
#pragma unroll 1
      for (unsigned first = 0; first < 4 * kRun; first += kRowsAtOnce) {
        const auto row_of = [&](int i) {
          const unsigned four = (kRowsAtOnce < 8 ? first / 4 % 2 : 0) + i / kPanels;
          return first / 8 * 8 + four / 2 * 8 + (lane_row ^ four % 2 * 2);
        };
        uint2 raw[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const uint4& chunk = tile.chunk_at(row_of(i), kFirstPanel * 8 + i % kPanels * 4 + own / 2);
          raw[i] = reinterpret_cast<const uint2*>(&chunk)[own % 2];
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          tile.chunk_at(row_of(i), i % kPanels * 8 + own) =
              portable::widen_eight<Element, known.value>(raw[i].x, raw[i].y);
      }
    });
  }

 private:
  static __device__ __forceinline__ unsigned lane() { return arch::not_hoisted(threadIdx.x) % arch::kWarpSize; }
  static __device__ __forceinline__ unsigned first_row() {
    return arch::not_hoisted(threadIdx.x) % (Tiles::kCopyWarps * arch::kWarpSize) / 8 * kRun;
  }

  // Otherwise the eight lanes each look up some of the run's rows, and trade them.
  __device__ __forceinline__ bool is_run_in_one_page() const {
    return args_.run_rows >= kRun && args_.has_aligned_rows();
  }
  __device__ __forceinline__ int looked_up_row(int i) const { return is_run_in_one_page() ? 0 : i * 8 + lane() % 8; }

  __device__ __forceinline__ void look_up(int block) {
#pragma unroll
    for (int i = 0; i < kLookups; ++i)
      coming_[i] = {args_, sequence_, keys_, int(block * Tiles::kKeys + first_row()) + looked_up_row(i)};
  }

  template <int kUnroll, typename Source>
  __device__ __forceinline__ void copy_rows(Tile& target, int first_key, Source source_of) const {
    const int own_chunk = lane() % 8, first = first_row();
#pragma unroll kUnroll
    for (int row = 0; row < kRun; ++row) {
      const char* source = source_of(row) + own_chunk * 16;
      arch::hide_origin(source);  // or each round gets an address of its own
      const bool is_seen = portable::contains(keys_, first_key + row);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int column = (round * 8 + own_chunk) * kChunkColumns;
        if (kColumns % (8 * kChunkColumns) != 0 && column >= kColumns) continue;
        arch::ChunkCopies<1>().start(0, &target.chunk_at(first + row, (kFirstPanel + round) * 8 + own_chunk),
                                     source + round * 128, is_seen & (column < side_.width));
      }
    }
  }

  template <typename Source>
  __device__ __forceinline__ void gather_rows(Tile& target, int first_key, Source source_of) const {
#pragma unroll 1
    for (int row = 0; row < kRun; ++row) {
      const char* source = source_of(row);
      const bool is_seen = portable::contains(keys_, first_key + row);
#pragma unroll 1
      for (int chunk = lane() % 8; chunk < kColumns / 8; chunk += 8) {
        target.chunk_at(first_row() + row, chunk) =
            is_seen ? portable::gather_chunk<Element, Tiles::kIsFp8>(side_, source, chunk * 8) : uint4{};
      }
      __syncwarp();
    }
  }

  const PrefillArguments& args_;
  const portable::CacheSide& side_;
  const int sequence_, kv_head_;
  const Range keys_;
  portable::PageLookup coming_[kLookups];
};

}  // namespace attnmux::hopper
