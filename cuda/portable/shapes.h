// The columns of a tile table. Each vendor fills them in arch/families.h.
#pragma once

namespace attnmux::portable {

struct ForwardShape {
  int warps;
  int warp_queries;
  int keys;             // in one step
  bool holds_queries;   // in registers rather than in shared memory
  int blocks;           // that should fit one multiprocessor; it bounds the registers
  int reads_ahead = 0;  // of each MMA, in operands; 0 leaves their order to the compiler

  constexpr bool operator==(const ForwardShape&) const = default;
};

// What the warps of backward keep in registers. The rest stays in shared memory.
enum class Held { Nothing, Values, KeysAndValues };

struct BackwardShape {
  int teams;  // a team of warps owns some keys
  int team_keys;
  int team_size;  // its warps split the queries of S and dP, and the columns of dK and dV
  int slice;      // the queries whose scores a warp holds at once
  int slices;     // for each warp in one step
  int stages;     // of Q and dO in shared memory, 1 or 2; the second spares a team one barrier
  int blocks;
  Held held = Held::Nothing;
  int reads_ahead = 0;

  constexpr bool operator==(const BackwardShape&) const = default;
};

}  // namespace attnmux::portable
