// A cluster of two thread blocks, which reach each other's shared memory. To each, the other is its peer.
#pragma once

#include "arch/barrier.cuh"

namespace attnmux::arch {

__device__ __forceinline__ int rank_in_pair() { return blockIdx.x % 2; }

// Where the peer has what this block has at `address`.
__device__ __forceinline__ uint32_t in_peer(uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank_in_pair() ^ 1));
  return address;
}

// Of all the threads of both blocks.
__device__ __forceinline__ void sync_pair() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ __forceinline__ void arrive_in_peer(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_peer(barrier.address())) : "memory");
}

// One arrival in each block for a whole converged warp.
__device__ __forceinline__ void arrive_in_both_as_warp(Barrier& barrier) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cluster.b64 _, [%1];"
      "  @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier.address()),
      "r"(in_peer(barrier.address()))
      : "memory");
}

// These two write to the peer's `target`, and count their bytes at the peer's `barrier`.
__device__ __forceinline__ void store_in_peer(uint2& target, uint2 value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];" ::"r"(
                   in_peer(shared_address(&target))),
               "r"(value.x), "r"(value.y), "r"(in_peer(barrier.address()))
               : "memory");
}

__device__ __forceinline__ void copy_to_peer(uint32_t target, uint32_t source, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   in_peer(target)),
               "r"(source), "r"(bytes), "r"(in_peer(barrier.address()))
               : "memory");
}

}  // namespace attnmux::arch
