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

template <int kQK, int kV, Flavour kBuilt>
struct ForwardTiles : Instance<kQK, kV, kBuilt> {
  // Of 64 queries each. Three leave too few registers for anything but plain scores.
  static constexpr int kWarpgroups = kQK <= 64 && kBuilt == Flavour::Plain ? 3 : 2;
  static constexpr int kLoaderRegisters = kWarpgroups == 3 ? 32 : kBuilt == Flavour::Plain || kV > 128 ? 24 : 40;
  static constexpr int kMathsRegisters = (512 - kLoaderRegisters) / kWarpgroups / 8 * 8;
  static constexpr int kKeys = kQK <= 192 ? 128 : 80;
  static constexpr int kQueryStages = kQK <= 64 ? 3 : kQK <= 128 ? 2 : 1;
  static constexpr int kKeyStages = kQK <= 64 ? 4 : 2;  // of K, and of V
  static constexpr int kSlack = 5;                      // see OnlineSoftmax
};

template <int kQK, int kV, Flavour kBuilt>
struct BackwardTiles : Instance<kQK, kV, kBuilt> {
  static constexpr bool kIsWide = kQK > 128;
  static constexpr int kQueries = kQK <= 64 ? 128 : 64;
  static constexpr int kKeys = !kIsWide ? 128 : kQK == 192 ? 112 : 80;
  static constexpr int kKeyStages = kQK <= 64 ? 2 : 1;  // of K, and of V
  static constexpr int kQueryStages = kQK == 128 ? 3 : 2;
  static constexpr int kGradOutStages = kQK == 256 ? 1 : kQueryStages;
  // With more key tiles than this at one query block, waiting in line costs more than the two passes that it saves.
  static constexpr int kLongestLine = kIsWide ? 32 : 48;
  // How long a mask's or a packed call's lines are is not known, and the last pass cannot read half a panel.
  static constexpr bool kAlwaysHasLine = kBuilt != Flavour::Plain || kQK == 192;
  // Whether the narrow loop's warpgroups take turns at every step, or only start half a step apart.
  static constexpr bool kTakesTurns = kQK == 128;
};

}  // namespace attnmux::hopper
