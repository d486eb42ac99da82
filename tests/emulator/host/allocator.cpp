// A CPU allocator for torch that remembers its blocks, so that the emulator knows the bounds of tensors it never sees,
// such as a binding's workspace. New blocks hold NaN, and a gap after each keeps an overrun out of the next one.

#include <c10/core/CPUAllocator.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

constexpr size_t kAlignment = 256;

struct Blocks {
  std::mutex mutex;
  std::map<uintptr_t, size_t> sizes;
};
// Never destroyed: tensors outlive static destructors.
Blocks& blocks = *new Blocks;

void release(void* data) {
  std::lock_guard lock(blocks.mutex);
  blocks.sizes.erase(reinterpret_cast<uintptr_t>(data));
  std::free(data);
}

struct TrackingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = nullptr;
    if (size) {
      data = std::aligned_alloc(kAlignment, (size / kAlignment + 2) * kAlignment);
      if (!data) throw std::bad_alloc();
      std::memset(data, 0xff, size);
      std::lock_guard lock(blocks.mutex);
      blocks.sizes[reinterpret_cast<uintptr_t>(data)] = size;
    }
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* destination, const void* source, size_t size) const override {
    default_copy_data(destination, source, size);
  }
};

}  // namespace

extern "C" void emulator_track_allocations(bool on) {
  static auto* const tracking = new TrackingAllocator;
  static auto* const usual = c10::GetCPUAllocator();
  c10::SetCPUAllocator(on ? tracking : usual);
}

// Writes the start and end of the live block that holds `address`, if there is one.
extern "C" bool emulator_find_allocation(uintptr_t address, uintptr_t* bounds) {
  std::lock_guard lock(blocks.mutex);
  auto block = blocks.sizes.upper_bound(address);
  if (block == blocks.sizes.begin()) return false;
  --block;
  bounds[0] = block->first;
  bounds[1] = block->first + block->second;
  return address < bounds[1];
}
