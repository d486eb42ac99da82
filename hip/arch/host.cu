// The part of common/host.h that is AMD's own.
#include "common/host.h"

#include <cstdint>
#include <stdexcept>
#include <string>

#include "arch/families.h"

namespace attnmux::arch {

DeviceFacts describe_device(int device) {
  hipDeviceProp_t properties;
  check(hipGetDeviceProperties(&properties, device), "reading the device's properties");
  const std::string full_name = properties.gcnArchName, name = full_name.substr(0, full_name.find(':'));
  const int units = properties.multiProcessorCount;
  const auto facts = [&](Family family, int chiplets) { return DeviceFacts{units, larger(chiplets, 1), family}; };
  // Chiplets are counted from the compute units, so that a partition of a GPU gets its own number.
  if (name == "gfx90a") return facts(Family::Cdna2, 1);
  if (name == "gfx942") return facts(Family::Cdna2, units / 38);
  if (name == "gfx950") return facts(Family::Cdna4, units / 32);
  if (name == "gfx1100") return facts(Family::Rdna3, 1);
  if (name == "gfx1101") return facts(Family::Rdna3, 1);
  if (name == "gfx1102") return facts(Family::Rdna3, 1);
  if (name == "gfx1103") return facts(Family::Rdna3, 1);
  if (name == "gfx1150") return facts(Family::Rdna3, 1);
  if (name == "gfx1151") return facts(Family::Rdna3, 1);
  if (name == "gfx1200") return facts(Family::Rdna4, 1);
  if (name == "gfx1201") return facts(Family::Rdna4, 1);
  throw std::runtime_error("attnmux: there are no ck kernels for " + name);
}

// A stream's handle may be reused while its kernels still run, and HIP has an id for it only from ROCm 7.1 on.
unsigned* lasting_counters(size_t, const Launch&) { return nullptr; }

void launch_untyped(const void* kernel, const LaunchShape& shape, const Launch& launch, void** arguments) {
  // The planner refuses such calls first (attnmux/dispatch/planning/grids.py). HIP would say "invalid configuration".
  if (uint64_t(shape.blocks) * shape.threads > UINT32_MAX)
    throw std::invalid_argument(
        "attnmux: this call needs 2^32 threads or more in one launch, which HIP does not allow");
  check(hipLaunchKernel(kernel, dim3(shape.blocks), dim3(shape.threads), arguments, shape.shared_bytes,
                        static_cast<hipStream_t>(launch.stream)),
        "launching a kernel");
}

}  // namespace attnmux::arch
