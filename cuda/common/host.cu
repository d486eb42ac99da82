#include "common/host.h"

#include <mutex>
#include <stdexcept>
#include <string>

namespace attnmux {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();
  throw std::runtime_error(std::string("attnmux: GPU error while ") + action + ": " + cudaGetErrorString(status));
}

const DeviceFacts& device_facts(int device) {
  static std::once_flag is_known[kMostDevices];
  static DeviceFacts facts[kMostDevices];
  std::call_once(is_known[device], [device] { facts[device] = arch::describe_device(device); });
  return facts[device];
}

void reserve_shared_bytes(const void* kernel, size_t bytes, std::atomic<size_t>& reserved) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (bytes <= reserved) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserving shared memory");
  reserved = bytes;
}

void* allocate_zeros(size_t bytes, const Launch& launch) {
  void* memory = launch.allocate(bytes);
  if (!launch.is_rehearsal())
    check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(launch.stream)), "clearing scratch memory");
  return memory;
}

unsigned* zeroed_counters(size_t count, const Launch& launch) {
  unsigned* counters = arch::lasting_counters(count, launch);
  return counters != nullptr ? counters : static_cast<unsigned*>(allocate_zeros(count * sizeof(unsigned), launch));
}

}  // namespace attnmux
