// Hopper's barriers, and the instructions that give warps their roles.
#pragma once

#include "arch/intrinsics.cuh"

namespace attnmux::arch {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

#ifdef ATTNMUX_DEBUG
constexpr bool kBoundedWaits = true;
#else
constexpr bool kBoundedWaits = false;
#endif

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Every wait on another thread goes through here. A debug build traps after four seconds, so that a bug cannot hang.
template <typename Condition>
__device__ __forceinline__ void spin_until(Condition is_met) {
  if constexpr (kBoundedWaits) {
    const auto now = [] {
      uint32_t nanoseconds;
      asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(nanoseconds));
      return nanoseconds;
    };
    for (const uint32_t start = now(); !is_met();) {
      if (now() - start > 4'000'000'000u) __trap();
    }
  } else {
    while (!is_met()) {
    }
  }
}

// True in one lane of a converged warp, always the same one.
__device__ __forceinline__ bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// An mbarrier in shared memory. A phase ends when all its arrivals and all the bytes it expects are in.
class Barrier {
 public:
  __device__ __forceinline__ uint32_t address() const { return shared_address(&state_); }

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive(int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  // One arrival for a whole converged warp.
  __device__ __forceinline__ void arrive_as_warp() {
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address())
        : "memory");
  }

  // One arrival, once all of this thread's cp.async copies so far have landed. As in CUTLASS's cp.async
  // pipelines, wgmma then reads them with no fence.
  __device__ __forceinline__ void arrive_when_copied() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Whether the phase of this parity has ended. On a fresh barrier, parity 1 counts as ended.
  __device__ __forceinline__ bool has_ended(uint32_t parity) {
    uint32_t result;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(result)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return result;
  }

  __device__ __forceinline__ void wait(uint32_t parity) {
    spin_until([&] { return has_ended(parity); });
  }

 private:
  uint64_t state_;
};

// Named barriers 1 to 15; 0 is __syncthreads'. They cannot time out: see Pipe::drain.
__device__ __forceinline__ void named_barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Syncs too, and tells whether any thread's condition holds.
__device__ __forceinline__ bool named_barrier_any(int name, int threads, bool condition) {
  uint32_t any = condition;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "+r"(any)
               : "r"(name), "r"(threads));
  return any_lane(any);  // or ptxas takes it to differ between lanes
}

// Orders this thread's shared-memory writes before later reads by TMA or wgmma.
__device__ __forceinline__ void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace attnmux::arch
