// Hopper's bulk copies (TMA). One thread issues each.
#pragma once

#include <cuda.h>

#include "arch/barrier.cuh"

namespace attnmux::arch {

struct BoxStart {
  int batch, head, row, column;
};

// Its axes are (column, row, head, batch), and a fifth that only moves the origin: see hopper/host.cu.
struct TensorMap {
  CUtensorMap encoded;
  int first_batch, turns;  // the coordinates of the origin on the last two axes
};

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map.encoded) : "memory");
}

#define ATTNMUX_BOX "[%0, {%1, %2, %3, %4, %5}]"
#define ATTNMUX_BOX_OPERANDS \
  "l"(&map.encoded), "r"(at.column), "r"(at.row), "r"(at.head), "r"(map.first_batch + at.batch), "r"(map.turns)

// What lies outside the tensor arrives as zeros, and counts towards the barrier's bytes. See StreamPolicy for kIsBrief.
template <bool kIsBrief = false>
__device__ __forceinline__ void load_box(uint32_t target, const TensorMap& map, BoxStart at, Barrier& barrier) {
  if constexpr (kIsBrief) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        "  cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%6], " ATTNMUX_BOX ", [%7], policy; }" ::ATTNMUX_BOX_OPERANDS,
        "r"(target), "r"(barrier.address())
        : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%6], " ATTNMUX_BOX
                 ", [%7];" ::ATTNMUX_BOX_OPERANDS,
                 "r"(target), "r"(barrier.address())
                 : "memory");
  }
}

// The same, to the same place and barrier in both blocks of a pair.
__device__ __forceinline__ void load_box_in_pair(uint32_t target, const TensorMap& map, BoxStart at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%6], " ATTNMUX_BOX ", [%7], %8;" ::ATTNMUX_BOX_OPERANDS,
      "r"(target), "r"(barrier.address()), "h"(uint16_t(0b11))
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const TensorMap& map, BoxStart at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global " ATTNMUX_BOX ";" ::ATTNMUX_BOX_OPERANDS : "memory");
}

// What lies outside the tensor is not written.
__device__ __forceinline__ void store_box(const TensorMap& map, BoxStart at, uint32_t source) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group " ATTNMUX_BOX ", [%6];" ::ATTNMUX_BOX_OPERANDS,
               "r"(source)
               : "memory");
}

#undef ATTNMUX_BOX
#undef ATTNMUX_BOX_OPERANDS

__device__ __forceinline__ void load_bytes(uint32_t target, const void* source, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier.address())
               : "memory");
}

__device__ __forceinline__ void store_bytes(void* target, uint32_t source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target), "r"(source), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void add_floats(float* target, uint32_t source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target), "r"(source),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// After this, the shared memory behind this thread's committed stores may be reused.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace attnmux::arch
