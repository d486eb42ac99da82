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

}  // namespace attnmux
