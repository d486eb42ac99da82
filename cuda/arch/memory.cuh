// How cuda/portable moves data on sm80 and later. hip/arch has a header of the same name for AMD.
#pragma once

#include "arch/intrinsics.cuh"

namespace attnmux::arch {

__device__ __forceinline__ void trap() { __trap(); }

// The bytes that a launch must ask for, so that its kernel can call `block_storage`.
template <typename Storage>
constexpr size_t kDynamicSharedBytes = sizeof(Storage);

// Machine code does not say how much dynamic shared memory it needs, so a kernel leaves the size for tools/audit.py.
#define ATTNMUX_STATE_SHARED_BYTES(Storage) \
  [[gnu::used]] static __device__ const int dynamic_shared_bytes = sizeof(Storage)

template <typename Storage>
__device__ __forceinline__ Storage& block_storage() {
  extern __shared__ __align__(1024) uint4 dynamic_storage[];
  return *reinterpret_cast<Storage*>(dynamic_storage);
}

// Keeps the compiler from deriving this pointer in any other way.
template <typename Value>
__device__ __forceinline__ void hide_origin(const Value*& pointer) {
  asm("" : "+l"(pointer));
}

// Starts to bring the 128 bytes round this address to L2.
__device__ __forceinline__ void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// A thread's kChunks copies of 16 bytes from global to shared memory. The target must be free from `start` on, and
// holds the data after `finish` and `wait_for_copies`. A chunk that is not real is not read, and arrives as zeros.
template <int kChunks>
struct ChunkCopies {
  __device__ __forceinline__ void start(int, void* target, const void* source, bool is_real) {
    asm volatile(
        "{ .reg .pred is_padding; setp.eq.u32 is_padding, %2, 0;"
        "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, is_padding; }" ::"r"(
            uint32_t(__cvta_generic_to_shared(target))),
        "l"(source), "r"(uint32_t(is_real)));
  }
  __device__ __forceinline__ void finish(int, void*) {}
};

// A barrier for the whole block, after which every finished copy is visible.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// `add_to_global` adds this many consecutive floats, each atomically.
#if __CUDA_ARCH__ >= 900
constexpr int kAddWidth = 4;

__device__ __forceinline__ void add_to_global(float* target, const float* values) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3]));
}
#else
constexpr int kAddWidth = 1;

__device__ __forceinline__ void add_to_global(float* target, const float* values) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(target), "f"(values[0]));
}
#endif

// Before a barrier after which another warp publishes this one's stores. A release here already covers them.
__device__ __forceinline__ void drain_stores() {}

// A warp waits until another has counted up to `count`. Its additions then follow those that the other made before.
// Where many wait for long, a nap between looks leaves L2 to those that work.
template <int kNapNanoseconds = 0>
__device__ __forceinline__ void wait_for_count(const unsigned* counter, unsigned count) {
  while (true) {
    unsigned seen;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (!any_lane(seen != count)) return;
    if constexpr (kNapNanoseconds > 0) __nanosleep(kNapNanoseconds);
  }
}

// For one thread: counts up, after its own stores and those that a barrier has shown it.
__device__ __forceinline__ void release_count(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void count_up(unsigned* counter) {
  __threadfence();
  __syncwarp();
  if (lane_index() == 0) atomicAdd(counter, 1);
  __syncwarp();
}

}  // namespace attnmux::arch
