// Tells the host of a bad index value, with no wait on either side. attnmux/backends/_index_errors.py lays out the
// mailbox, which is host memory, and raises the error at the next call.
#pragma once

#include <cstdint>

#include "arch/intrinsics.cuh"

namespace attnmux {

enum class BadIndex {
  Page = 1,
  Length,
  Start,
  QueryOffset,
  KeyOffset,
  AppendOffset,
  NoRoom,
  NoRotaryRoom,
  Slot,
  Position,
};

// An entry and its value go in one store, so reports that race never mix.
__device__ __forceinline__ void report(int64_t* mailbox, BadIndex kind, int row, int column, int64_t value,
                                       int64_t limit) {
  struct alignas(16) Entry {
    int64_t place, value;
  };
  mailbox[1 + int(kind)] = limit;
  __threadfence_system();
  *reinterpret_cast<Entry*>(mailbox) = {int(kind) | int64_t(row) << 4 | int64_t(column) << 34, value};
}

}  // namespace attnmux
