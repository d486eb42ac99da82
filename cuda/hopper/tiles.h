// The tile table: one row for each head-dim bucket. docs/internals/hopper.md says what limits each.
#pragma once

#include "common/params.h"

namespace attnmux::hopper {

template <int kQK, int kV, FeatureSet kBuilt>
struct Instance {
  static constexpr int kHeadDim = kQK, kValueDim = kV;
  static constexpr FeatureSet kFeatureSet = kBuilt;
  static constexpr bool kHasFeatures = kBuilt != FeatureSet::Plain;
};

// Over so few keys a tile is one step and mostly latency, which small heads hide with blocks of one warpgroup.
constexpr int kFewKeys = 80;

inline bool has_few_keys(const ForwardParams& params) {
  return params.key.length <= kFewKeys && !params.features.is_packed();
}

// Warpgroups have 64 queries each. Three leave too few registers for anything but plain scores.
template <int kQK, int kV, FeatureSet kBuilt,
          int kConsumerWarpgroups = kQK <= 64 && kBuilt == FeatureSet::Plain ? 3 : 2>
struct ForwardTiles : Instance<kQK, kV, kBuilt> {
  static constexpr int kWarpgroups = kConsumerWarpgroups;
  static constexpr int kBlocks = kWarpgroups > 1 ? 1 : kQK <= 64 && kBuilt == FeatureSet::Plain ? 3 : 2;  // on an SM
  static constexpr int kLoaderRegisters = kWarpgroups == 3 ? 32 : kBuilt == FeatureSet::Plain || kV > 128 ? 24 : 40;
  static constexpr int kConsumerRegisters = (512 / kBlocks / 16 * 16 - kLoaderRegisters) / kWarpgroups / 8 * 8;
  static constexpr int kKeys = kWarpgroups == 1 ? kFewKeys : kV <= 128 ? 128 : kV <= 192 ? 112 : 80;
  static constexpr int kQueryStages = kQK <= 64 ? 3 : kQK <= 128 ? 2 : 1;
  static constexpr int kKeyStages = kQK <= 64 && kWarpgroups > 1 ? 4 : 2;  // of K, and of V
  // Whether the warpgroups may take the same queries of two heads that share their keys.
  static constexpr bool kMayPairHeads = kWarpgroups == 2 && kBuilt == FeatureSet::Plain;
  // Whether the exponentials start before P*V ends. That takes a copy of the weights, which elsewhere costs more.
  static constexpr bool kExponentiatesEarly = kWarpgroups == 2 && kQK > 64 && kQK <= 128 && kBuilt != FeatureSet::Full;
  static constexpr bool kMayBias = kBuilt != FeatureSet::Plain, kAlwaysCaps = false, kRunsStraight = false;
  static constexpr bool kIsCompact = kQK <= 128 && (kBuilt == FeatureSet::Full || (kMayBias && kWarpgroups > 1));
  static constexpr int kSlack = 10;  // see OnlineSoftmax
  static constexpr int kHeldColumns = 0;
  static constexpr bool kIsPaged = false, kSplitsColumns = false, kValueIsKey = false;
  static constexpr bool kFindsMaxLogit = false, kMayFindMaxLogit = kBuilt == FeatureSet::Full;
  static constexpr int kChannels = 0;  // see EightBitTiles
};

// With no branch round it, the search for each row's largest score runs under the exponentials.
template <typename Tiles>
struct WithMaxLogit : Tiles {
  static constexpr bool kFindsMaxLogit = true, kMayFindMaxLogit = true;
};

// Code that is only jumped over costs a long forward up to 9% and a short one far more, so common calls have kernels
// with less of it. This is for those that only hide or drop scores.
template <typename Tiles>
struct Unbiased : Tiles {
  static constexpr bool kMayBias = false, kMayFindMaxLogit = false;
  static constexpr bool kIsCompact = Tiles::kFeatureSet == FeatureSet::Full;
};

template <typename Tiles>
constexpr bool kHasUnbiasedTwin = Tiles::kHasFeatures && (Tiles::kHeadDim == 64 || Tiles::kHeadDim == 128);

// Plain tiles, for a call whose only feature is softcap.
template <typename Tiles>
struct WithSoftcap : Tiles {
  static constexpr bool kAlwaysCaps = true;
};

// Steps that need no mask have loops of their own. That is more code, which only long tiles repay.
template <typename Tiles>
struct Straight : Tiles {
  static constexpr bool kRunsStraight = true;
};

// For one warpgroup, on keys that would take it two steps. Only head dim 96 gains much.
template <typename Tiles>
struct OneStep : Tiles {
  static constexpr int kKeys = 128, kKeyStages = 1;
};

// No accumulator holds 512 columns. A tile then has 64 rows, and each warpgroup sums half of O.
template <int kQK, int kV, FeatureSet kBuilt>
struct WideForwardTiles : ForwardTiles<kQK, kV, kBuilt> {
  static constexpr bool kSplitsColumns = true, kMayPairHeads = false, kMayFindMaxLogit = false;
  static constexpr int kLoaderRegisters = 40, kConsumerRegisters = 232;
  static constexpr int kKeys = 32, kHeldColumns = 128;  // as in PrefillTiles
};

// Of eight_bit. The rings count two entries as one element, and hold V transposed, as kChannels rows.
template <int kDim, bool kHasInt8Scores>
struct EightBitTiles : ForwardTiles<larger(kDim / 2, 64), 64, FeatureSet::Masked, (kDim <= 128 ? 3 : 2)> {
  static constexpr bool kIsInt8 = kHasInt8Scores;
  static constexpr int kChannels = kDim, kQueryStages = 2, kKeyStages = kDim <= 128 ? 4 : 2;
  static constexpr int kLoaderRegisters = kDim <= 128 ? 32 : 24, kConsumerRegisters = kDim <= 128 ? 160 : 240;
};

// Forward on a paged cache.
template <int kQK, int kV, bool kHasFp8Cache, bool kIsLatent>
struct PrefillTiles : Instance<kQK, kV, FeatureSet::Full> {
  static constexpr bool kIsPaged = true, kIsFp8 = kHasFp8Cache, kValueIsKey = kIsLatent;
  static constexpr int kChannels = 0;
  static constexpr bool kSplitsColumns = kV > 256;
  static constexpr int kWarpgroups = kQK <= 64 && !kIsFp8 ? 3 : 2, kBlocks = 1, kSlack = 10;
  static constexpr int kLoaderRegisters = kWarpgroups == 3 ? 32 : kIsFp8 && kSplitsColumns ? 72 : 56;
  static constexpr int kConsumerRegisters = (512 - kLoaderRegisters) / kWarpgroups / 8 * 8;
  // Of Q, that stay in registers. With few keys in a step, reading Q takes longer than its MMAs do.
  static constexpr int kHeldColumns = kIsFp8 || !kSplitsColumns ? 0 : kIsLatent ? 128 : 64;
  static constexpr int kKeys = kQK <= 128 ? 128 : kQK <= 256 && !kIsFp8 ? 64 : 32;
  static constexpr int kQueryStages = kQK <= 64 ? 3 : kQK <= 128 && !kIsFp8 ? 2 : 1;
  static constexpr int kKeyStages = kQK <= 64 || kIsLatent ? 4 : !kIsFp8 || kSplitsColumns ? 2 : kQK <= 128 ? 3 : 4;
  static constexpr int kCopyWarps = kIsLatent ? 4 : 2;   // for each ring
  static constexpr bool kMapsQueries = !kSplitsColumns;  // for TMA, which on wide heads gains nothing
  // Whether a stage is widened while the next one travels, which takes a stage to spare.
  static constexpr bool kWidensLate = kIsFp8 && kKeyStages > 2;
  // Whether a brief stream has one block of K in flight. Smaller stages need all of theirs.
  static constexpr bool kHoldsBackBrief = !kIsFp8 && kKeyStages == 2;
  static constexpr bool kExponentiatesEarly = false, kRunsStraight = false, kIsCompact = !kSplitsColumns;
};

// Of backward/few_keys.cuh.
template <int kQK, int kV, FeatureSet kBuilt>
struct FewKeysTiles : Instance<kQK, kV, kBuilt> {
  static constexpr int kKeys = kFewKeys;
  static constexpr int kBlocks = 2;  // on an SM
};

// Of backward/staged.
template <int kQK, int kV, FeatureSet kBuilt>
struct StagedTiles : Instance<kQK, kV, kBuilt> {};

// Backward's consumer loops. Each has a file of its name.
enum class Loop { Narrow, Wide, Paired };

struct PairedRegisters {
  int grad_value, grad_key, grad_query;  // for a thread of the warpgroup that sums each
};

template <int kQK, int kV, FeatureSet kBuilt>
struct BackwardTiles : Instance<kQK, kV, kBuilt> {
  static constexpr Loop kLoop = kQK <= 128 ? Loop::Narrow : kV <= 128 ? Loop::Wide : Loop::Paired;
  static constexpr bool kIsNarrow = kLoop == Loop::Narrow, kIsPaired = kLoop == Loop::Paired;
  static constexpr int kQueries = kQK <= 64 ? 128 : 64, kKeys = kLoop == Loop::Wide ? 112 : 128;
  static constexpr int kBlocks = kIsPaired ? 2 : 1, kBlockKeys = kKeys / kBlocks;  // thread blocks that share a tile
  static constexpr int kWarpgroups = kIsPaired ? 3 : 2;                            // of consumer warps
  static constexpr int kLoaderRegisters = kIsPaired ? 32 : 24;
  static constexpr PairedRegisters kPairedRegisters =
      kBuilt == FeatureSet::Plain ? PairedRegisters{208, 200, 72} : PairedRegisters{224, 192, 64};
  static constexpr int kSumColumns = ceil_div(kQK, 64) * 64;  // dQ is summed in whole panels
  static constexpr int kKeyStages = kQK <= 64 ? 2 : 1;        // of K, and of V
  static constexpr int kQueryStages = kSumColumns == 128 ? 3 : 2;
  static constexpr int kGradOutStages = kQK == 256 ? 1 : kQueryStages;
  // With more key tiles than this at one query block, waiting for turns costs more than the two passes that it saves.
  static constexpr int most_turns(bool is_full) {
    return kIsPaired ? (is_full ? 32 : 8) : kQK > 64 || is_full ? 48 : 16;
  }
  // A mask's or a packed call's turns cannot be counted ahead, and the wide loop's loader has no registers to spare.
  static constexpr bool kAlwaysUsesSemaphore = kBuilt != FeatureSet::Plain || kLoop == Loop::Wide;
  // Whether the narrow loop's warpgroups ping-pong at every step, or only start half a step apart.
  static constexpr bool kPingPongs = kSumColumns == 128;
};

}  // namespace attnmux::hopper
