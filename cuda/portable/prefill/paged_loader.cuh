// The portable forward loop's Loader for a paged cache. A thread for each key looks its page up two steps ahead, and
// leaves its place in shared memory for those that copy.
//
// Aligned rows are copied as a tensor's are. An fp8 row lands where its 16-bit form will be, and each thread then
// widens what it has copied. Other rows are read an entry at a time.
#pragma once

#include "portable/prefill/paged_rows.cuh"
#include "portable/prefill/pages.cuh"

namespace attnmux::portable {

template <typename Element, typename Tiles>
class PagedLoader {
  using Storage = ForwardStorage<Tiles>;
  using Key = typename Storage::Key;
  using Value = typename Storage::Value;
  template <typename Matrix>
  using Copies = arch::ChunkCopies<ChunkShare<Tiles, Matrix>::kChunks>;
  static_assert(Tiles::kKeys <= Tiles::kThreads);

 public:
  __device__ __forceinline__ PagedLoader(const PrefillArguments& args, const PagedRows<Element, Tiles>& rows,
                                         const ForwardWork&, const KeyTile& first)
      : args_(args), first_column_(Tiles::kHeadDim > 256 ? rows.first_column() : 0) {
    look_up(first.first_key);
    leave_offsets(first.first_key, true);
    __syncthreads();
  }

  __device__ __forceinline__ void start_keys(Key& target, const KeyTile& tile) {
    start(key_copies_, target, args_.params.cache.key, offsets(tile.first_key)[0], 0);
  }

  __device__ __forceinline__ void start_values(Value& target, const KeyTile& tile) {
    start(value_copies_, target, args_.params.cache.value, offsets(tile.first_key)[1], first_column_);
    leave_offsets(tile.first_key + Tiles::kKeys, tile.rows > Tiles::kKeys);
  }

  __device__ __forceinline__ void finish_keys(Key& target) { finish(key_copies_, target); }
  __device__ __forceinline__ void finish_values(Value& target) { finish(value_copies_, target); }
  __device__ __forceinline__ void move(const KeyTile&, const KeyTile&) {}

 private:
  static __device__ __forceinline__ auto& shared() { return arch::block_storage<Storage>().paged; }
  static __device__ __forceinline__ auto& offsets(unsigned first_key) {
    return shared().offsets[first_key / Tiles::kKeys % 2];
  }

  __device__ __forceinline__ bool is_widened() const {
    return built::kFp8 && is_fp8(args_.params.cache.key.entries.type);
  }

  __device__ __forceinline__ void look_up(int first_key) {
    if (threadIdx.x < Tiles::kKeys)
      coming_ = {args_, shared().tile.sequence, shared().tile.keys, int(first_key + threadIdx.x)};
  }

  // For the keys that were looked up last. It then looks up the next.
  __device__ __forceinline__ void leave_offsets(int first_key, bool is_wanted) {
    if (threadIdx.x < Tiles::kKeys) {
      const PrefillTile& tile = shared().tile;
      const Cache& cache = args_.params.cache;
      const int key = first_key + threadIdx.x, page = coming_.page(args_, tile.sequence), slot = key % args_.page_size;
      const bool is_seen = is_wanted && contains(tile.keys, key);
      const auto offset_in = [&](const Array<4>& entries) {
        return is_seen ? entries.at(page, slot, tile.kv_head) - entries.data : -1;
      };
      offsets(first_key)[0][threadIdx.x] = offset_in(cache.key.entries);
      offsets(first_key)[1][threadIdx.x] = offset_in(cache.value.entries);
    }
    look_up(first_key + Tiles::kKeys);
  }

  // Calls `visit(chunk, row, column)` for each 16 fp8 values that this thread takes.
  template <typename Matrix, typename Visit>
  static __device__ __forceinline__ void for_each_sixteen(Visit visit) {
    using Share = ChunkShare<Tiles, Matrix>;
    constexpr int kInRow = ceil_div(Share::kPanels, 2);
#pragma unroll
    for (int chunk = 0; chunk < Share::kRounds * kInRow; ++chunk) {
      const int round = chunk / kInRow, column = 2 * Share::column(chunk % kInRow);
      if (Share::has_row(round) && (Share::kPanels % 2 == 0 || column < Matrix::kColumns))
        visit(chunk, Share::row(round), column);
    }
  }

  template <typename Matrix>
  __device__ __forceinline__ void start(Copies<Matrix>& copies, Matrix& target, const CacheSide& side,
                                        const int64_t* offsets, int first_column) const {
    using Share = ChunkShare<Tiles, Matrix>;
    const int width = side.width - first_column;
    copies = {};  // or the last step's would stay reserved through the other branches
    if (!args_.has_aligned_rows()) {
      gather(target, side, offsets, first_column);
    } else if (is_widened()) {
      for_each_sixteen<Matrix>([&](int chunk, int row, int column) {
        copies.start(chunk, target.from(row, column).corner, side.entries.data + offsets[row] + first_column + column,
                     (offsets[row] >= 0) & (column < width));
      });
    } else {
      Share::start(copies, target, width, [&](int round, bool& is_real) {
        const int64_t offset = offsets[Share::row(round)];
        is_real = offset >= 0;
        return side.entries.data + 2 * first_column + offset;
      });
    }
  }

  template <typename Matrix>
  __device__ __forceinline__ void finish(Copies<Matrix>& copies, Matrix& target) const {
    if (!args_.has_aligned_rows()) return;
    if (!is_widened()) return ChunkShare<Tiles, Matrix>::finish(copies, target);
    for_each_sixteen<Matrix>(
        [&](int chunk, int row, int column) { copies.finish(chunk, target.from(row, column).corner); });
    arch::end_stream_step();
    arch::wait_for_stream<0>();
    visit_fp8(args_.params.cache.key.entries.type, [&](auto type) {
      for_each_sixteen<Matrix>([&](int, int row, int column) {
        uint2* place = reinterpret_cast<uint2*>(target.from(row, column).corner);
        const uint2 low = place[0], high = place[1];
        store(place, widen_eight<Element, decltype(type)::value>(low.x, low.y));
        store(place + 2, widen_eight<Element, decltype(type)::value>(high.x, high.y));
      });
    });
  }

  template <typename Matrix>
  __device__ __forceinline__ void gather(Matrix& target, const CacheSide& side, const int64_t* offsets,
                                         int first_column) const {
    constexpr int kInRow = Matrix::kColumns / 8;
#pragma unroll 1
    for (int chunk = arch::not_hoisted(threadIdx.x); chunk < Matrix::kRows * kInRow; chunk += Tiles::kThreads) {
      const int row = chunk / kInRow, column = chunk % kInRow * 8;
      const char* source = side.entries.data + offsets[row];
      store(reinterpret_cast<uint2*>(target.from(row, column).corner),
            offsets[row] < 0 ? uint4{}
            : is_widened()   ? gather_chunk<Element, true>(side, source, first_column + column)
                             : gather_chunk<Element, false>(side, source, first_column + column));
    }
  }

  // Padded rows may be aligned to 8 bytes only.
  static __device__ __forceinline__ void store(uint2* place, uint4 chunk) {
    place[0] = {chunk.x, chunk.y}, place[1] = {chunk.z, chunk.w};
  }

  const PrefillArguments& args_;
  const int first_column_;
  PageLookup coming_;
  Copies<Key> key_copies_;
  Copies<Value> value_copies_;
};

}  // namespace attnmux::portable
