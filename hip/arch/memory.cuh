// How cuda/portable moves data on AMD. cuda/arch/memory.cuh explains each name.
#pragma once

#include "arch/intrinsics.cuh"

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

// Chunks wait in registers between `start` and `finish`, unless there are too many of them for that.
template <int kChunks>
class ChunkCopies {
  static constexpr bool kIsHeld = kChunks <= 8;
  using Chunk = Vector<uint32_t, 4>;

 public:
  __device__ __forceinline__ void start(int chunk, void* target, const void* source, bool is_real) {
    const Chunk data = is_real ? *static_cast<const Chunk*>(source) : Chunk{};
    if constexpr (kIsHeld) {
      held_[chunk] = data;
    } else {
      write(target, data);
    }
  }

  __device__ __forceinline__ void finish(int chunk, void* target) {
    if constexpr (kIsHeld) write(target, held_[chunk]);
  }

 private:
  // Padded rows are aligned to 8 bytes only.
  static __device__ __forceinline__ void write(void* target, Chunk data) {
    static_cast<Vector<uint32_t, 2>*>(target)[0] = data.lo;
    static_cast<Vector<uint32_t, 2>*>(target)[1] = data.hi;
  }

  Chunk held_[kIsHeld ? kChunks : 1];
};

__device__ __forceinline__ void wait_for_copies() { __syncthreads(); }

constexpr int kAddWidth = 1;

// The hardware's own addition. It needs coarse-grained memory, which is what torch allocates.
__device__ __forceinline__ void add_to_global(float* target, const float* values) {
  __hip_atomic_fetch_add(target, values[0], __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

__device__ __forceinline__ void wait_for_count(const unsigned* counter, unsigned count) {
  while (any_lane(__hip_atomic_load(counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT) != count)) {
    __builtin_amdgcn_s_sleep(1);
  }
}

__device__ __forceinline__ void count_up(unsigned* counter) {
  __threadfence();
  if (lane_index() == 0) atomicAdd(counter, 1u);
}

}  // namespace attnmux::arch
