// Host services for the Hopper launchers.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <atomic>

#include "common/params.h"

namespace attnmux::hopper {

// The build instantiates these once for each row of the variant table.
template <typename Element, int kHeadDim, int kValueDim>
void launch_forward(const ForwardParams& params, const Launch& launch);
template <typename Element, int kHeadDim, int kValueDim>
void launch_backward(const BackwardParams& params, const Launch& launch);

void check(cudaError_t status, const char* action);

constexpr int kMostDevices = 128;

struct DeviceFacts {
  int multiprocessors, cache_bytes;
};
const DeviceFacts& device_facts(int device);

// A map whose box is `box_rows` rows of one 64-column panel.
CUtensorMap tensor_map(const TensorView& tensor, int box_rows);

// A device counter that is zero when the next kernel on the stream starts. That kernel must leave it at zero.
unsigned* ticket_counter(const Launch& launch);

struct LaunchShape {
  int blocks, threads;
  size_t shared_bytes = 0;
  bool is_chained = false;  // may start before the previous kernel ends: see arch::wait_for_previous_kernel
};

void launch_untyped(const void* kernel, const LaunchShape& shape, const Launch& launch, void** arguments);

template <auto kKernel, typename... Arguments>
void launch_kernel(const LaunchShape& shape, const Launch& launch, const Arguments&... arguments) {
  const void* kernel = reinterpret_cast<const void*>(kKernel);
  static std::atomic<bool> is_configured[kMostDevices];
  if (shape.shared_bytes > 0 && !is_configured[launch.device]) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes),
          "reserving shared memory");
    is_configured[launch.device] = true;
  }
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  launch_untyped(kernel, shape, launch, pointers);
}

}  // namespace attnmux::hopper
