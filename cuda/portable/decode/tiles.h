// The decode kernel's instances: a row of its vendor's table, and what the instance knows about its calls.
#pragma once

#include "arch/decode.cuh"
#include "portable/decode/arguments.h"
#include "portable/tiles.h"

namespace attnmux::portable {

struct Float8 {};  // any of the four formats

// The most rows for each KV head in each instance for plain calls (see DecodeArguments::may_be_plain). The first are
// half a matrix tile. The last keep a block so busy that it has twice the warps, and its multiprocessor to itself.
constexpr int kFewRows = 8, kSomeRows = 32, kManyRows = 128;

// kPlainRows is 0 in the general instance. A plain one that takes offsets cuts a longer sequence into tiles of so many.
// A short task is mostly latency, which its instance hides with more and smaller blocks.
template <Family kFamily, typename Stored, int kDim, int kPlainRows, bool kTakesOffsets = kPlainRows == 0,
          bool kHasShortTasks = false>
struct DecodeTiles {
  static constexpr DecodeShape kShape = arch::decode_shape(kFamily, kDim);
  static constexpr bool kIsTargeted = is_row_targeted(arch::decode_shape, kDim, kFamily);
  static constexpr bool kIsPlain = kPlainRows > 0, kHasFewRows = kPlainRows == kFewRows;
  // Where chunks wait in registers, only a plain instance keeps them in flight while it multiplies. So there the one
  // for few rows serves dense and packed calls alike.
  static constexpr bool kSharesPlainInstance = arch::kStreamsThroughRegisters;
  static constexpr bool kMayBePacked = kTakesOffsets,
                        kMayBeDense = !kIsPlain || !kTakesOffsets || kSharesPlainInstance || kHasShortTasks;
  static constexpr bool kHasManyRows = kPlainRows == kManyRows, kIsMasked = false;
  static constexpr bool kIsFp8 = std::is_same_v<Stored, Float8>;
  static constexpr bool kHoldsQueries = kShape.holds_queries && (kIsPlain || !kIsFp8 || arch::kHasRoomForGeneralFp8);
  // Whether a task starts with copies to every stage, which leaves Q none to pass through.
  static constexpr bool kFillsRing = kHasShortTasks, kPassesQueries = kHoldsQueries && !kFillsRing;
  using Element = std::conditional_t<kIsFp8, Float16, Stored>;
  using Arguments = DecodeArguments;
  using Entry = std::conditional_t<kIsFp8, uint8_t, uint16_t>;
  static constexpr int kHeadDim = kDim, kSharedLimit = arch::shared_bytes(kFamily);
  static constexpr int kWarps = kHasManyRows     ? kManyRows / 16
                                : kHasShortTasks ? kShape.warps / 2
                                                 : kShape.warps,
                       kBlocks = kHasManyRows            ? 1
                                 : !kHasShortTasks       ? kShape.blocks
                                 : kDim <= 64 && !kIsFp8 ? 6
                                                         : 4;
  static constexpr int kThreads = kWarps * arch::warp_size(kFamily);
  static constexpr int kRows = 16 * kWarps, kMostRows = kIsPlain ? kPlainRows : kRows;
  static constexpr int kTileRows = kMayBePacked ? kMostRows : kRows;
  static constexpr int kWarpKeys = kIsFp8 ? kShape.fp8_warp_keys : kShape.warp_keys, kStepKeys = kWarps * kWarpKeys;
  // That a warp multiplies in one go, where it has several. More would gain nothing.
  static constexpr int kBuffersAtOnce = kPlainRows > 16 ? larger(32 / kWarpKeys, 1) : 1;
  // Widening fp8, or many rows, keep a block too busy to use a deeper ring.
  static constexpr int kStages = smaller(kShape.stages, kIsFp8 || kHasManyRows || kHasShortTasks ? 2 : INT_MAX),
                       kStepsAhead =
                           smaller(kShape.steps_ahead, kIsFp8 || kHasManyRows || kHasShortTasks ? 1 : INT_MAX);
  static_assert(arch::kStreamsThroughRegisters ? kStepsAhead <= 1 : kStepsAhead == kStages - 1 && kStages > 1);

  // The warps that hold a task's rows between them, and so share their keys: a power of two.
  static ATTNMUX_INLINE int row_warps(int rows) {
    int warps = 1;
    for (int held = 16; held < kMostRows; held *= 2) warps <<= rows > held;
    return warps;
  }
};

// For a dense call with an attn_mask; see mask.cuh.
template <typename Tiles>
struct Masked : Tiles {
  static constexpr bool kIsMasked = true;
  using Arguments = MaskedArguments;
};

}  // namespace attnmux::portable
