// Copies blocks of keys or values from their pages to a ring's slot.
//
// TMA takes a block that the tile sees whole, if its pages are long enough. cp.async takes the others, at any page
// size, and fills what the tile does not see with zeros, so that nothing in an unused slot reaches an MMA. An fp8 row
// lands in the last panels of its 16-bit form, and the warp that copied it later widens it in place.
#pragma once

#include "hopper/shared_tile.cuh"
#include "portable/prefill/pages.cuh"

namespace attnmux::hopper {

// Zero between calls.
struct PrefillProgress {
  unsigned started_blocks, is_planned, left_blocks;
};

struct PrefillArguments : portable::PrefillArguments {
  arch::TensorMap key_map, value_map, query_map;
  bool has_query_map;     // whose box is a full tile
  int run_rows;           // so many keys, from a multiple of that, lie in one page: a power of two, or 0 if unaligned
  int box_rows;           // of the maps of K and V, or 0 if there are none
  int slot_step;          // from one of those boxes to the next, within a page
  uint32_t first_panels;  // a bit for each that the first of a box's warps loads
  PrefillProgress* progress;
};

// The least between the boxes that a warp starts together: it shares four pages at once, and the swizzle repeats after
// eight rows.
template <typename Tiles>
constexpr int kBoxSpacing = larger(Tiles::kKeys / Tiles::kCopyWarps / 4, 8);

// Boxes in between take a second turn, whose code would slow the warps that also widen.
template <typename Tiles>
constexpr int kLeastBoxRows = Tiles::kIsFp8 ? kBoxSpacing<Tiles> : 8;

// One warp's share of a ring of K or V. Eight neighbouring lanes take 128 bytes from each of a run of rows.
template <typename Element, typename Tiles, int kColumns>
class PagedStream {
  using Tile = SharedTile<Tiles::kKeys, kColumns>;
  static constexpr int kWarpRows = Tiles::kKeys / Tiles::kCopyWarps, kRun = kWarpRows / 4, kLookups = ceil_div(kRun, 8);
  static constexpr int kSpacing = kBoxSpacing<Tiles>, kBoxes = kWarpRows / kSpacing;
  static constexpr int kChunkColumns = Tiles::kIsFp8 ? 16 : 8, kRounds = ceil_div(kColumns, 8 * kChunkColumns);
  static constexpr int kPanels = kColumns / kPanelColumns, kFirstPanel = kPanels - kRounds;  // where a row lands

 public:
  __device__ __forceinline__ PagedStream(const PrefillArguments& args, const portable::CacheSide& side,
                                         const portable::PrefillTile& tile, int block, unsigned warp)
      : args_(args),
        side_(side),
        warp_(warp % Tiles::kCopyWarps),
        sequence_(arch::uniform(tile.sequence)),
        kv_head_(arch::uniform(tile.kv_head)),
        is_brief_(arch::uniform(tile.is_brief)),
        keys_{arch::uniform(tile.keys.begin), arch::uniform(tile.keys.end)} {
    look_up(block);
  }

  __device__ __forceinline__ bool is_brief() const { return is_brief_; }

  __device__ __forceinline__ bool has_boxes(int block) const {
    return args_.box_rows > 0 && block * Tiles::kKeys >= keys_.begin && (block + 1) * Tiles::kKeys <= keys_.end;
  }

  // Blocks go downwards, each through this or `start`. This one makes all the warp's arrivals.
  __device__ __forceinline__ void start_boxes(Tile& target, int block, const arch::TensorMap& map,
                                              arch::Barrier& full) {
    // Running MMAs make each shuffle slow, so they all go together.
    int pages[kBoxes];
    const auto share = [&](int own_page) {
#pragma unroll
      for (int i = 0; i < kBoxes; ++i) pages[i] = arch::shuffle(own_page, i * arch::kWarpSize / kBoxes);
    };
    share(coming_[0].page(args_, sequence_));
    const bool has_halves = kLeastBoxRows<Tiles> < kSpacing && !is_run_in_one_page();
    const int second_page = has_halves ? coming_[kLookups - 1].page(args_, sequence_) : 0;
    look_up(block - 1);
    // TMA is slow to fill a whole box with zeros, so the panels past the width keep those that they began with.
    const int panels = Tiles::kIsFp8 || kPanels <= 2 ? kRounds : ceil_div<unsigned>(side_.width, kPanelColumns);
    // Warps whose rows lie in one box share out its panels.
    const unsigned warp_row = warp_ * kWarpRows, first = warp_row & -args_.box_rows;
    const uint32_t own_panels = args_.first_panels << (warp_row - first) / kWarpRows & (1u << panels) - 1;
    const auto load = [&](int row, auto is_brief) {
      int slot = (block * Tiles::kKeys + row) % args_.page_size;
#pragma unroll
      for (int i = 0; i < kBoxes; ++i) {
        if (i * kSpacing & args_.box_rows - 1) continue;
        target.template load_rows<kFirstPanel, is_brief.value>(row + i * kSpacing, own_panels, map, pages[i], kv_head_,
                                                               slot, full);
        slot += args_.slot_step;
        if (slot >= args_.page_size) slot -= args_.page_size;
      }
    };
#pragma unroll 1
    for (int row = first;; row += kLeastBoxRows<Tiles>, share(second_page)) {
      if (arch::is_elected()) {
        if (row == first) {
          full.arrive(arch::kWarpSize - 1);
          full.arrive_expecting(panels * kWarpRows * kPanelRowBytes);
        }
        is_brief_ ? load(row, std::true_type()) : load(row, std::false_type());
      }
      __syncwarp();
      if (!has_halves || row != first) return;
    }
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
    if (!is_run_in_one_page()) return copy_rows(target, first_key, from_lane);
    copy_rows(target, first_key, [&, next = found[0] - side_.entries.strides[1]](int) mutable {
      return next += side_.entries.strides[1];
    });
  }

  // Once the warp's copies have landed. A lane turns 8 bytes into a chunk. Half a warp takes two rows that lie four
  // apart, and so in different banks.
  static __device__ __forceinline__ void widen(Tile& tile, portable::Scalar type) {
    // A turn is four rows. Loads run some turns ahead, since running MMAs make each one slow.
    constexpr int kAhead = smaller(larger(8 / kPanels, 1), kRun), kPanelBytes = Tiles::kKeys * kPanelRowBytes;
    const unsigned own = lane() % 8, row = first_row() / kWarpRows * kWarpRows + lane() / 8 % 2 * 4 + lane() / 16;
    const unsigned source = row * kPanelRowBytes + (own / 2 ^ row % 8) * 16 + own % 2 * 8;
    const unsigned target = row * kPanelRowBytes + (own ^ row % 8) * 16;
    // The swizzle is spelt out, so that all but a few addresses differ by constants.
    const auto at = [&](unsigned offset, unsigned first, int turn, int panel) {
      const unsigned is_odd = (kAhead % 2 * first + turn) % 2,
                     eights = kAhead % 2 ? (first + turn) / 2 : first / 2 + turn / 2;
      return reinterpret_cast<char*>(&tile) + (offset ^ is_odd * 2 * (kPanelRowBytes + 16)) +
             eights * 8 * kPanelRowBytes + panel * kPanelBytes;
    };
    uint2 raw[kAhead][kPanels];
    const auto load = [&](unsigned first, int turn) {
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        raw[turn][i] = *reinterpret_cast<uint2*>(at(source ^ i % 2 * 64, first, turn, kFirstPanel + i / 2));
    };
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) load(0, turn);
    portable::visit_fp8(type, [&](auto known) {
#pragma unroll 1
      for (unsigned first = 0; first < kRun; first += kAhead) {
#pragma unroll
        for (int turn = 0; turn < kAhead; ++turn) {
          __syncwarp();
#pragma unroll
          for (int i = 0; i < kPanels; ++i)
            *reinterpret_cast<uint4*>(at(target, first, turn, i)) =
                portable::widen_eight<Element, known.value>(raw[turn][i].x, raw[turn][i].y);
          if (first + kAhead < kRun) load(first + kAhead, turn);
        }
      }
    });
  }

 private:
  static __device__ __forceinline__ unsigned lane() { return arch::not_hoisted(threadIdx.x) % arch::kWarpSize; }
  static __device__ __forceinline__ unsigned first_row() {
    return arch::not_hoisted(threadIdx.x) % (Tiles::kCopyWarps * arch::kWarpSize) / 8 * kRun;
  }

  // Otherwise the eight lanes each look up some of the run's rows, and trade them.
  __device__ __forceinline__ bool is_run_in_one_page() const { return args_.run_rows >= kRun; }
  __device__ __forceinline__ int looked_up_row(int i) const { return is_run_in_one_page() ? 0 : i * 8 + lane() % 8; }

  __device__ __forceinline__ void look_up(int block) {
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      if (i > 0 && is_run_in_one_page()) break;
      coming_[i] = {args_, sequence_, keys_, int(block * Tiles::kKeys + first_row()) + looked_up_row(i)};
    }
  }

  template <typename Source>
  __device__ __forceinline__ void copy_rows(Tile& target, int first_key, Source source_of) const {
    const int own_chunk = lane() % 8, first = first_row();
#pragma unroll 8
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
  const int warp_, sequence_, kv_head_, is_brief_;
  const Range keys_;
  portable::PageLookup coming_[kLookups] = {};
};

}  // namespace attnmux::hopper
