// The tile table: one row for each head-dim bucket.
#pragma once

namespace attnmux::hopper {

template <int kQK, int kV>
struct ForwardTiles {
  static constexpr int kHeadDim = kQK, kValueDim = kV;
  static constexpr int kWarpgroups = kQK <= 64 ? 3 : 2;  // of 64 queries each
  static constexpr int kKeys = kQK <= 192 ? 128 : 80;
  static constexpr int kQueryStages = kQK <= 128 ? 2 : 1;
  static constexpr int kKeyStages = kQK <= 64 ? 4 : 2;
  static constexpr int kValueStages = kQK <= 64 ? 4 : 2;
  static constexpr bool kTakeTurns = true;
  static constexpr bool kStagesOutput = kQueryStages > 1;
  static constexpr bool kOverlapsTiles = kQueryStages > 1;
  static constexpr int kSlack = 8;
  static constexpr int kHoldOrder = 2;
};

template <int kQK, int kV>
struct BackwardTiles {
  static constexpr int kHeadDim = kQK, kValueDim = kV;
  static constexpr bool kIsWide = kQK > 128;
  static constexpr int kQueries = kQK <= 64 ? 128 : 64;
  static constexpr int kKeys = kIsWide ? 80 : 128;
  static constexpr int kKeyStages = 1;
  static constexpr int kQueryStages = kQK == 128 ? 3 : 2;
  static constexpr int kGradOutStages = kIsWide ? 1 : kQK <= 64 ? 2 : 3;
  static constexpr bool kStagesGradQuery = !kIsWide;
  static constexpr bool kGradQueryFirst = false;
  static constexpr int kAblate = 0;
};

}  // namespace attnmux::hopper
