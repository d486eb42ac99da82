// The tile table: one row for each head-dim bucket. docs/kernels.md says what limits each.
#pragma once

#include "common/variations.h"

namespace attnmux::hopper {

template <int kQK, int kV, Flavour kBuilt>
struct Instance {
  static constexpr int kHeadDim = kQK, kValueDim = kV;
  static constexpr Flavour kFlavour = kBuilt;
  static constexpr bool kIsVaried = kBuilt != Flavour::Plain;
};

// Over so few keys a tile is one step and mostly latency, which small heads hide with blocks of one warpgroup.
constexpr int kFewKeys = 80;

// Warpgroups have 64 queries each. Three leave too few registers for anything but plain scores.
template <int kQK, int kV, Flavour kBuilt, int kMathsWarpgroups = kQK <= 64 && kBuilt == Flavour::Plain ? 3 : 2>
struct ForwardTiles : Instance<kQK, kV, kBuilt> {
  static constexpr int kWarpgroups = kMathsWarpgroups;
  static constexpr int kBlocks = kWarpgroups == 1 ? 3 : 1;  // on an SM
  static constexpr int kLoaderRegisters = kWarpgroups == 3 ? 32 : kBuilt == Flavour::Plain || kV > 128 ? 24 : 40;
  static constexpr int kMathsRegisters = kWarpgroups == 1 ? 136 : (512 - kLoaderRegisters) / kWarpgroups / 8 * 8;
  static constexpr int kKeys = kWarpgroups == 1 ? kFewKeys : kV <= 128 ? 128 : kV <= 192 ? 112 : 80;
  static constexpr int kQueryStages = kQK <= 64 ? 3 : kQK <= 128 ? 2 : 1;
  static constexpr int kKeyStages = kQK <= 64 && kWarpgroups > 1 ? 4 : 2;  // of K, and of V
  // Whether the warpgroups may take the same queries of two heads that share their keys.
  static constexpr bool kMayPairHeads = kWarpgroups == 2 && kBuilt == Flavour::Plain;
  static constexpr int kSlack = 5;  // see OnlineSoftmax
};

template <int kQK, int kV, Flavour kBuilt>
struct BackwardTiles : Instance<kQK, kV, kBuilt> {
  static constexpr bool kIsWide = kQK > 128;
  static constexpr int kQueries = kQK <= 64 ? 128 : 64;
  static constexpr int kSumColumns = ceil_div(kQK, 64) * 64;  // dQ is summed in whole panels
  static constexpr int kKeys = !kIsWide ? 128 : kQK == 192 ? 112 : 80;
  static constexpr int kKeyStages = kQK <= 64 ? 2 : 1;  // of K, and of V
  static constexpr int kQueryStages = kSumColumns == 128 ? 3 : 2;
  static constexpr int kGradOutStages = kQK == 256 ? 1 : kQueryStages;
  // With more key tiles than this at one query block, waiting in line costs more than the two passes that it saves.
  static constexpr int longest_line(bool is_full) {
    return kIsWide ? (is_full ? 64 : 32) : kQK > 64 || is_full ? 48 : 16;
  }
  // How long a mask's or a packed call's lines are is not known, and the last pass cannot read half a panel.
  static constexpr bool kAlwaysHasLine = kBuilt != Flavour::Plain || kQK == 192;
  // Whether the narrow loop's warpgroups take turns at every step, or only start half a step apart.
  static constexpr bool kTakesTurns = kSumColumns == 128;
};

}  // namespace attnmux::hopper
