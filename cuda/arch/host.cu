// The part of common/host.h that is NVIDIA's own.
#include "common/host.h"

#include <bit>
#include <map>
#include <mutex>

#include "arch/families.h"

namespace attnmux::arch {
namespace {

constexpr size_t kPooledCounters = 1 << 19, kFewestCounters = 32;
__device__ unsigned counter_pool[kPooledCounters];

// Names a line of kernels that never overlap: those of a stream, or those captured from it into one graph. A graph
// may replay on any stream, beside other work, but never beside itself.
using Timeline = std::pair<unsigned long long, cudaStream_t>;

Timeline timeline_of(cudaStream_t stream) {
  cudaStreamCaptureStatus capture;
  unsigned long long id;
  check(cudaStreamGetCaptureInfo(stream, &capture, &id), "asking whether the stream is being captured");
  if (capture != cudaStreamCaptureStatusNone) return {id, stream};
  check(cudaStreamGetId(stream, &id), "identifying the stream");
  return {id, nullptr};
}

}  // namespace

unsigned* lasting_counters(size_t count, const Launch& launch) {
  struct Lease {
    unsigned* first;
    size_t count;
  };
  struct Pool {
    std::map<Timeline, Lease> leases;
    size_t leased;
  };
  static std::mutex mutex;
  static Pool pools[kMostDevices];
  const Timeline timeline = timeline_of(static_cast<cudaStream_t>(launch.stream));
  const std::lock_guard lock(mutex);
  Pool& pool = pools[launch.device];
  if (const auto found = pool.leases.find(timeline); found != pool.leases.end() && found->second.count >= count)
    return found->second.first;
  count = std::bit_ceil(std::max(count, kFewestCounters));
  if (count > kPooledCounters - pool.leased) return nullptr;
  void* first;
  check(cudaGetSymbolAddress(&first, counter_pool), "finding the counters");
  const Lease lease = pool.leases[timeline] = {static_cast<unsigned*>(first) + pool.leased, count};
  pool.leased += count;
  return lease.first;
}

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
