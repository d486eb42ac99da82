// The columns of the decode kernel's tile table. Each vendor fills them in arch/decode.cuh.
#pragma once

namespace attnmux::portable {

struct DecodeShape {
  int warps;
  int warp_keys;  // that a warp copies in one step
  int fp8_warp_keys;
  int stages;                       // steps of keys and values in shared memory
  int steps_ahead;                  // that are on their way while one is multiplied
  bool holds_queries;               // in registers rather than in shared memory
  int blocks;                       // that should fit one multiprocessor
  bool has_more_instances = false;  // for plain calls with more than a few rows, or short tasks; see tiles.h

  constexpr bool operator==(const DecodeShape&) const = default;
};

}  // namespace attnmux::portable
