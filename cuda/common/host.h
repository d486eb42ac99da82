// Host services for every launcher. arch/host.cu, of which each vendor has one, defines what hipify cannot translate.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "common/params.h"

namespace attnmux {

namespace arch {
enum class Family;
}

void check(cudaError_t status, const char* action);

// A new thread has no current context until the runtime binds one, and the tensor-map encoder needs it.
inline void bind_context(const Launch& launch) { check(cudaSetDevice(launch.device), "selecting the device"); }

constexpr int kMostDevices = 128;

struct DeviceFacts {
  int multiprocessors;
  int chiplets;  // each has an L2 of its own
  arch::Family family;
};
const DeviceFacts& device_facts(int device);

void* allocate_zeros(size_t bytes, const Launch& launch);

// Counters that are zero when the next kernel on the stream starts. That kernel must leave them at zero.
unsigned* zeroed_counters(size_t count, const Launch& launch);

struct LaunchShape {
  int blocks, threads;
  size_t shared_bytes = 0;
  bool is_chained = false;  // may start before the previous kernel ends: see arch::wait_for_previous_kernel
  int cluster_blocks = 1;
};

namespace arch {
DeviceFacts describe_device(int device);
// `zeroed_counters` that outlive the call, and so need no clearing. Null if there are none to be had.
unsigned* lasting_counters(size_t count, const Launch& launch);
void launch_untyped(const void* kernel, const LaunchShape& shape, const Launch& launch, void** arguments);
}  // namespace arch

// Raises a kernel's limit of dynamic shared memory, which `reserved` remembers, and never lowers it.
void reserve_shared_bytes(const void* kernel, size_t bytes, std::atomic<size_t>& reserved);

template <auto kKernel, typename... Arguments>
void launch_kernel(const LaunchShape& shape, const Launch& launch, const Arguments&... arguments) {
  if (launch.is_rehearsal()) return;
  const void* kernel = reinterpret_cast<const void*>(kKernel);
  static std::atomic<size_t> reserved[kMostDevices];
  if (shape.shared_bytes > reserved[launch.device])
    reserve_shared_bytes(kernel, shape.shared_bytes, reserved[launch.device]);
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  arch::launch_untyped(kernel, shape, launch, pointers);
}

}  // namespace attnmux
