// How cuda/portable moves data on AMD. cuda/arch/memory.cuh explains each name.
#pragma once

#include "arch/matrix.cuh"

namespace attnmux::arch {

__device__ __forceinline__ void trap() { __builtin_trap(); }

// LDS is static, so that the compiler checks its size and knows the occupancy.
template <typename Storage>
constexpr size_t kDynamicSharedBytes = 0;
#define ATTNMUX_STATE_SHARED_BYTES(Storage)

template <typename Storage>
__device__ __forceinline__ Storage& block_storage() {
  __shared__ Storage storage;
  return storage;
}

// Clang needs no such hint, and would lose track of the address space.
template <typename Value>
__device__ __forceinline__ void hide_origin(const Value*&) {}

// There is no such instruction.
__device__ __forceinline__ void prefetch_line(const void*) {}

using Chunk = Vector<uint32_t, 4>;

// A chunk that is not real comes from here. A load behind a branch would make the compiler wait for every load in
// flight, where it needs only the oldest.
static __device__ const Chunk kZeroChunk = {};

__device__ __forceinline__ Chunk load_chunk(const void* source, bool is_real) {
  using Global = const __attribute__((address_space(1))) Chunk*;
  return *(is_real ? (Global)source : (Global)&kZeroChunk);
}

// A row's padding may leave it aligned to 8 bytes only.
__device__ __forceinline__ void store_chunk(void* target, Chunk data) {
  using Placed[[gnu::aligned(kRowPadding % 8 == 0 ? 16 : 8)]] = Chunk;
  *static_cast<Placed*>(target) = data;
}

// Chunks wait in registers between `start` and `finish`, unless there are too many of them for that. The scheduler
// would draw the two together to spare those registers, so it may move nothing past either.
template <int kChunks>
class ChunkCopies {
  static constexpr bool kIsHeld = kChunks <= 8;

 public:
  __device__ __forceinline__ void start(int chunk, void* target, const void* source, bool is_real) {
    const Chunk data = load_chunk(source, is_real);
    if constexpr (kIsHeld) {
      held_[chunk] = data;
      if (chunk == kChunks - 1) __builtin_amdgcn_sched_barrier(0);
    } else {
      store_chunk(target, data);
    }
  }

  __device__ __forceinline__ void finish(int chunk, void* target) {
    if constexpr (kIsHeld) {
      if (chunk == 0) __builtin_amdgcn_sched_barrier(0);
      store_chunk(target, held_[chunk]);
    }
  }

 private:
  Chunk held_[kIsHeld ? kChunks : 1];
};

__device__ __forceinline__ void wait_for_copies() { __syncthreads(); }

constexpr int kAddWidth = 1;

// The hardware's own addition. It needs coarse-grained memory, which is what torch allocates.
__device__ __forceinline__ void add_to_global(float* target, const float* values) {
  __hip_atomic_fetch_add(target, values[0], __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// On CDNA a fence would also write back or invalidate a chiplet's whole L2, so this is the bare wait.
__device__ __forceinline__ void drain_stores() {
  if constexpr (is_rdna(kFamily)) return __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_s_waitcnt(0);
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
}

// Only atomics are ordered, and no chiplet caches those.
__device__ __forceinline__ void wait_for_count(const unsigned* counter, unsigned count) {
  while (any_lane(__hip_atomic_load(counter, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT) != count)) {
    __builtin_amdgcn_s_sleep(1);
  }
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__device__ __forceinline__ void count_up(unsigned* counter) {
  drain_stores();
  if (lane_index() == 0) atomicAdd(counter, 1u);
}

}  // namespace attnmux::arch
