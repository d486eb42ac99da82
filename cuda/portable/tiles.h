// Turns rows of the vendor's tile table into types, and picks the row for a device.
//
// A library holds code for several families of GPUs, and the host side names the kernels of them all. Families with the
// same row share a kernel. Where the code being compiled cannot meet any of them, that kernel is a stub that traps.
#pragma once

#include <type_traits>

#include "arch/families.h"

namespace attnmux::portable {

using arch::Family;

constexpr int wider(int head_dim, int value_dim) { return head_dim > value_dim ? head_dim : value_dim; }

template <typename Table>
constexpr bool have_same_row(Table table, int head_dim, Family a, Family b) {
  return table(a, head_dim) == table(b, head_dim) && arch::warp_size(a) == arch::warp_size(b);
}

// The first family whose row is the same as this one's.
template <typename Table>
constexpr Family first_alike(Table table, int head_dim, Family family) {
  int first = 0;
  while (!have_same_row(table, head_dim, Family(first), family)) ++first;
  return Family(first);
}

template <typename Table>
constexpr bool is_row_targeted(Table table, int head_dim, Family family) {
  for (int other = 0; other < arch::kFamilies; ++other) {
    if (arch::is_targeted(Family(other)) && have_same_row(table, head_dim, Family(other), family)) return true;
  }
  return false;
}

// Families are listed by rising shared memory, so the first of those alike has the tightest limit.
template <Family kFamily, int kQK, int kV>
struct ForwardTiles {
  static constexpr ForwardShape kShape = arch::forward_shape(kFamily, wider(kQK, kV));
  static constexpr bool kIsTargeted = is_row_targeted(arch::forward_shape, wider(kQK, kV), kFamily);
  static constexpr int kHeadDim = kQK, kValueDim = kV, kSharedLimit = arch::shared_bytes(kFamily);
  static constexpr int kThreads = kShape.warps * arch::warp_size(kFamily), kBlocks = kShape.blocks;
  static constexpr int kWarpQueries = kShape.warp_queries, kQueries = kShape.warps * kWarpQueries, kKeys = kShape.keys;
  static constexpr bool kHoldsQueries = kShape.holds_queries, kIsLong = false, kHasFeatures = false, kIsPaged = false;
  static constexpr int kReadsAhead = kShape.reads_ahead;
  using Paged = char;  // the shared memory that only paged parts have
};

// Forward for more keys than an accumulator may sum. It is a kernel apart, so that the plain one keeps its registers.
template <typename Tiles>
struct LongSums : Tiles {
  static constexpr bool kIsLong = true;
};

template <Family kFamily, int kQK, int kV, bool kTakesFeatures>
struct BackwardTiles {
  static constexpr BackwardShape kShape = arch::backward_shape<kTakesFeatures>(kFamily, wider(kQK, kV));
  static constexpr bool kIsTargeted = is_row_targeted(arch::backward_shape<kTakesFeatures>, wider(kQK, kV), kFamily);
  static constexpr int kHeadDim = kQK, kValueDim = kV, kSharedLimit = arch::shared_bytes(kFamily);
  static constexpr int kTeamSize = kShape.team_size, kWarps = kShape.teams * kTeamSize;
  static constexpr int kThreads = kWarps * arch::warp_size(kFamily), kBlocks = kShape.blocks;
  static constexpr int kTeamKeys = kShape.team_keys, kKeys = kShape.teams * kTeamKeys;
  static constexpr int kSlice = kShape.slice, kWarpQueries = kSlice * kShape.slices;
  static constexpr int kQueries = kTeamSize * kWarpQueries, kStages = kShape.stages, kReadsAhead = kShape.reads_ahead;
  static constexpr bool kHoldsValues = kShape.held != Held::Nothing, kHoldsKeys = kShape.held == Held::KeysAndValues;
  static constexpr bool kHasFeatures = false;
};

// Either direction with all of common/features.h, which needs more registers than three blocks would leave it.
template <typename Tiles>
struct WithFeatures : Tiles {
  static constexpr bool kHasFeatures = true;
  static constexpr int kBlocks = Tiles::kBlocks < 2 ? Tiles::kBlocks : 2;
};

// Calls `visit` with the family as a type.
template <int kIndex = 0, typename Visit>
void visit_family(Family family, Visit visit) {
  if (int(family) == kIndex) return visit(std::integral_constant<Family, Family(kIndex)>{});
  if constexpr (kIndex + 1 < arch::kFamilies) visit_family<kIndex + 1>(family, visit);
}

}  // namespace attnmux::portable
