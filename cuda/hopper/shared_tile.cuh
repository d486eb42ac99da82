// A tile of 16-bit elements in shared memory, in the one layout that TMA and wgmma both understand: panels of 64
// columns, each row of a panel 128 bytes long, with its 16-byte chunks permuted by the row's low three bits.
#pragma once

#include "arch/cluster.cuh"
#include "arch/matrix.cuh"
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"

namespace attnmux::hopper {

using arch::kPanelColumns;
using arch::kPanelRowBytes;
using arch::SumOver;

template <int kRows, int kColumns, bool kIsInPair = false>
class alignas(1024) SharedTile {
  static_assert(kRows % 8 == 0, "the swizzle repeats every 8 rows");
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

 public:
  static constexpr int kBytes = kPanels * kPanelBytes;

  // `row` is a multiple of 8. An operand that starts at a `column` inside the panel must end inside it.
  template <SumOver kAxis>
  __device__ __forceinline__ auto operand(int row = 0, int panel = 0, int column = 0) const {
    const uint32_t start = address(row, panel) + column * 2;
    // In a cluster, an address also holds its block's rank, which an MMA's descriptor has no room for.
    return arch::SharedOperand<kRows, kAxis>(kIsInPair ? start & 0x3ffff : start);
  }

  // The map's box is one panel. The barrier must already expect kBytes.
  __device__ __forceinline__ void load(const arch::TensorMap& map, int batch, int head, int row, arch::Barrier& full,
                                       int first_panel = 0) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      arch::load_box(address(0, panel), map, {batch, head, row, (first_panel + panel) * kPanelColumns}, full);
    }
  }

  // The same for the rows from `tile_row` on that the map's box has, which is a multiple of 8. The map's panels that
  // have a bit in `panels` go to those from kFirstPanel on.
  template <int kFirstPanel, bool kIsBrief>
  __device__ __forceinline__ void load_rows(int tile_row, uint32_t panels, const arch::TensorMap& map, int batch,
                                            int head, int row, arch::Barrier& full) {
#pragma unroll
    for (int panel = 0; panel < kPanels - kFirstPanel; ++panel) {
      const arch::BoxStart at{batch, head, row, panel * kPanelColumns};
      if (panels >> panel & 1) arch::load_box<kIsBrief>(address(tile_row, kFirstPanel + panel), map, at, full);
    }
  }

  // Both blocks of a pair call this for a tile that they both want. Each loads every other panel for the two.
  __device__ __forceinline__ void load_in_pair(const arch::TensorMap& map, int batch, int head, int row,
                                               arch::Barrier& full) {
    static_assert(kIsInPair);
#pragma unroll 1
    for (int panel = arch::rank_in_pair(); panel < kPanels; panel += 2) {
      arch::load_box_in_pair(address(0, panel), map, {batch, head, row, panel * kPanelColumns}, full);
    }
  }

  static __device__ __forceinline__ void prefetch(const arch::TensorMap& map, int batch, int head, int row) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) arch::prefetch_box(map, {batch, head, row, panel * kPanelColumns});
  }

  // Eight columns of the first panel.
  __device__ __forceinline__ uint4 chunk(int row, int index) const {
    return *reinterpret_cast<const uint4*>(bytes_ + row * kPanelRowBytes + (index ^ row % 8) * 16);
  }

  // Eight columns of any panel.
  __device__ __forceinline__ uint4& chunk_at(unsigned row, unsigned index) {
    return *reinterpret_cast<uint4*>(bytes_ + index / 8 * kPanelBytes + row * kPanelRowBytes +
                                     (index % 8 ^ row % 8) * 16);
  }

  // A warp's 16 rows, from the first column on, as an MMA's left operand.
  template <int kPairs>
  __device__ __forceinline__ void read_rows(int row, uint32_t (&pairs)[kPairs]) const {
    const int lane = arch::not_hoisted(threadIdx.x) % arch::kWarpSize;
    const uint32_t lane_address = address(row, 0) + lane % 16 * kPanelRowBytes + ((lane / 16) ^ (lane % 8)) * 16;
#pragma unroll
    for (int i = 0; i < kPairs / 4; ++i) {
      const auto [a, b, c, d] = arch::load_matrices<false>((lane_address ^ (i % 4 * 32)) + i / 4 * kPanelBytes).pairs;
      pairs[4 * i] = a, pairs[4 * i + 1] = b, pairs[4 * i + 2] = c, pairs[4 * i + 3] = d;
    }
  }

  // Sends a warp's 16 accumulator rows to a tensor by way of the tile's rows from `tile_row`, which stay in use until
  // the elected lane's `wait_for_store_reads`. The map's box is 16 rows of a panel.
  template <int kPairs>
  __device__ __forceinline__ void store_through(int tile_row, const uint32_t (&pairs)[kPairs],
                                                const arch::TensorMap& map, int batch, int head, int row) {
    write_rows(tile_row, pairs);
    send_rows<kPairs * 4>(tile_row, map, batch, head, row);
  }

  // The second half of that, after `write_rows`.
  template <int kWidth>
  __device__ __forceinline__ void send_rows(int tile_row, const arch::TensorMap& map, int batch, int head, int row) {
    if (arch::is_elected()) {
#pragma unroll
      for (int panel = 0; panel < ceil_div(kWidth, kPanelColumns); ++panel) {
        arch::store_box(map, {batch, head, row, panel * kPanelColumns}, address(tile_row, panel));
      }
      arch::commit_stores();
    }
  }

  // Writes a warp's 16 accumulator rows here, and to the peer's `copy`. It arrives at `full` once, and has that
  // barrier also wait for the rows that the peer's warp sends in turn.
  template <int kPairs>
  __device__ __forceinline__ void write_and_share(int row, const uint32_t (&pairs)[kPairs], SharedTile& copy,
                                                  arch::Barrier& full) {
    static_assert(kIsInPair && kPanels == 1);
    constexpr int kWarpBytes = 16 * kPanelRowBytes;
    write_rows(row, pairs);
    if (arch::is_elected()) {
      arch::copy_to_peer(copy.address(row, 0), address(row, 0), kWarpBytes, full);
      full.arrive_expecting(kWarpBytes);
    }
    __syncwarp();
  }

  // Writes a warpgroup's accumulator transposed: its 64 rows become a panel's columns, and its columns the rows from
  // `row` on.
  template <int kPairs>
  __device__ __forceinline__ void write_transposed(const uint32_t (&pairs)[kPairs], int row, int panel) {
    const int lane = arch::lane_index(),
              chunk = threadIdx.x / arch::kWarpSize % arch::kWarpgroupWarps * 2 + lane / 8 % 2;
    const uint32_t lane_address = address(row + lane / 16 * 8 + lane % 8, panel) + (chunk ^ (lane % 8)) * 16;
#pragma unroll
    for (int i = 0; i < kPairs / 4; ++i) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       lane_address + i * 16 * kPanelRowBytes),
                   "r"(pairs[4 * i]), "r"(pairs[4 * i + 1]), "r"(pairs[4 * i + 2]), "r"(pairs[4 * i + 3])
                   : "memory");
    }
    if constexpr (kPairs % 4 != 0) {
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(
                       lane_address + kPairs / 4 * 16 * kPanelRowBytes),
                   "r"(pairs[kPairs - 2]), "r"(pairs[kPairs - 1])
                   : "memory");
    }
  }

  // Afterwards any lane may start a copy of them.
  template <int kPairs>
  __device__ __forceinline__ void write_rows(int row, const uint32_t (&pairs)[kPairs]) {
    const int lane = arch::lane_index();
    const uint32_t lane_address = address(row, 0) + lane % 16 * kPanelRowBytes + ((lane / 16) ^ (lane % 8)) * 16;
#pragma unroll
    for (int i = 0; i < kPairs / 4; ++i) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       (lane_address ^ (i % 4 * 32)) + i / 4 * kPanelBytes),
                   "r"(pairs[4 * i]), "r"(pairs[4 * i + 1]), "r"(pairs[4 * i + 2]), "r"(pairs[4 * i + 3])
                   : "memory");
    }
    arch::fence_for_async_reads();
    __syncwarp();
  }

 private:
  __device__ __forceinline__ uint32_t address(int row, int panel) const {
    return arch::shared_address(bytes_) + panel * kPanelBytes + row * kPanelRowBytes;
  }

  unsigned char bytes_[kBytes];
};

constexpr int kMostSharedBytes = 227 * 1024;

// The kernel's dynamic shared memory, as one struct.
template <typename Storage>
__device__ __forceinline__ Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kMostSharedBytes, "more shared memory than a Hopper SM gives one block");
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

}  // namespace attnmux::hopper
