// The part of common/host.h that is NVIDIA's own.
#include "common/host.h"

#include "arch/families.h"

namespace attnmux::arch {

DeviceFacts describe_device(int device) {
  const auto attribute = [device](cudaDeviceAttr name) {
    int value;
    check(cudaDeviceGetAttribute(&value, name, device), "reading the device's properties");
    return value;
  };
  const int shared_limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  int family = kFamilies - 1;
  while (family > 0 && shared_bytes(Family(family)) > shared_limit) --family;
  return {attribute(cudaDevAttrMultiProcessorCount), 1, Family(family)};
}

void launch_untyped(const void* kernel, const LaunchShape& shape, const Launch& launch, void** arguments) {
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (shape.is_chained) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(shape.blocks), dim3(shape.threads),
                                  shape.shared_bytes, static_cast<cudaStream_t>(launch.stream),
                                  attributes,         count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace attnmux::arch
