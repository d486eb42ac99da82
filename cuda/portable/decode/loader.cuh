// A warp's copies of keys and values from their pages to shared memory. Slots outside the piece or hidden from all its
// rows, and columns past the width, arrive as zeros. An fp8 row stays as it is, and is taken for a 16-bit row of half
// the width.
#pragma once

#include "portable/decode/mask.cuh"
#include "portable/shared_matrix.cuh"

namespace attnmux::portable {

template <typename Tiles>
struct KeysAndValues {
  using Matrix = arch::StreamedMatrix<Tiles::kWarpKeys, Tiles::kHeadDim * sizeof(typename Tiles::Entry) / 2>;

  // 16-bit values that lie in columns stay so, since an MMA can take them as they are. Their row r holds column
  // `column_in(r)`, which makes each tile of rows what `right_span` would have given.
  static constexpr bool kKeepsColumns = !Tiles::kIsFp8 && !Tiles::kIsPlain;
  using Columns = arch::StreamedMatrix<Tiles::kHeadDim, Tiles::kWarpKeys>;
  static __device__ constexpr int column_in(unsigned row) {
    return row / 32 * 32 + arch::span_column(row / 16 % 2, row % 16);
  }

  Matrix key;
  union {
    Matrix value;
    std::conditional_t<kKeepsColumns, Columns, Matrix> value_columns;
  };
};

template <typename Tiles>
class CacheLoader {
  using Arguments = typename Tiles::Arguments;
  using Entry = typename Tiles::Entry;
  using Buffer = KeysAndValues<Tiles>;
  using Matrix = typename Buffer::Matrix;
  static constexpr int kKeys = Tiles::kWarpKeys, kLanes = arch::kWarpSize;
  static constexpr int kRun = 16 / sizeof(Entry);  // entries in a chunk
  // Up to eight neighbouring lanes take 128 bytes of a row.
  static constexpr int kRowLanes = smaller(Tiles::kHeadDim / kRun, 8), kRowsAtOnce = kLanes / kRowLanes;
  static constexpr int kPanels = Tiles::kHeadDim / kRun / kRowLanes, kChunks = kKeys / kRowsAtOnce * kPanels;
  static constexpr int kColumnLanes = kKeys / kRun, kColumnsAtOnce = kLanes / kColumnLanes;
  static_assert(kKeys <= kLanes && kKeys % kRowsAtOnce == 0 && kChunks * kColumnsAtOnce == Tiles::kHeadDim);
  static_assert(kColumnsAtOnce % kRun == 0);
  using Chunks = arch::StreamedChunks<kChunks>;

 public:
  // `first` is always the first slot of this warp's part of a step.
  __device__ __forceinline__ CacheLoader(const Arguments& args, const Piece& piece, int kv_head, int first)
      : args_(args), slots_(piece.slots), sequence_(piece.task.sequence), kv_head_(kv_head), policy_(piece.is_brief) {
    if constexpr (Tiles::kIsMasked) seen_.begin(piece);
    if (slots_.size() > 0) next_ = look_up(first);
  }

  // For each step in turn.
  __device__ __forceinline__ void start(Buffer& buffer, int first) {
    const Cache& cache = args_.params.cache;
    int page = page_of(next_);
    const int slot = next_.slot;
    has_met_bad_page_ |= !is_page(cache, next_.page.value(cache.table.type));
    // If the old entry outlived the next look-up, that would land in other registers, and be waited for to move it.
    if constexpr (arch::kStreamsThroughRegisters)
      page = arch::not_hoisted(page), has_met_bad_page_ = arch::not_hoisted(has_met_bad_page_);
    next_ = look_up(first + Tiles::kStepKeys);  // ahead of the copies, or it would queue behind them
    keys_ = values_ = {};                       // or the compiler keeps the last step's for the layouts that start none
    if constexpr (Tiles::kIsMasked) seen_.advance(args_, kv_head_, first);
    if (args_.key_layout == Layout::Rows) {
      start_rows(keys_, buffer.key, cache.key, page, slot, first);
    } else if (args_.key_layout == Layout::Runs) {
      start_runs(buffer.key, cache.key, page, slot, first);
    }
    if (args_.value_layout == Layout::Rows) {
      start_rows(values_, buffer.value, cache.value, page, slot, first);
    } else if (args_.value_layout == Layout::Columns) {
      start_columns(buffer, cache.value, page, slot, first);
    }
  }

  // For this lane. It has read the last page instead, so the piece must be spoilt.
  __device__ __forceinline__ bool has_met_bad_page() const { return has_met_bad_page_; }

  // Once the step's chunks have arrived.
  __device__ __forceinline__ void finish(Buffer& buffer, int first) {
    const Cache& cache = args_.params.cache;
    if (args_.key_layout == Layout::Rows) {
      land(keys_, buffer.key);
    } else if (args_.key_layout == Layout::Runs) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        keys_.land(chunk, buffer.key.at_run(arch::not_hoisted(arch::lane_index()), chunk));
    } else {
      gather(buffer.key, cache.key, first);
    }
    if (args_.value_layout == Layout::Rows) {
      land(values_, buffer.value);
    } else if (args_.value_layout == Layout::Columns) {
      finish_columns(buffer, first);
    } else {
      gather(buffer.value, cache.value, first);
    }
  }

 private:
  struct Whereabouts {
    Index page;
    int slot;
  };

  // Of one of the warp's keys, or of the nearest in the piece, so that no other entry of the table is read.
  __device__ __forceinline__ Whereabouts look_up(int first) const {
    const Cache& cache = args_.params.cache;
    const int slot = clamped(first + arch::lane_index() % kKeys, slots_.begin, slots_.end - 1);
    if (cache.table.data == nullptr) return {{sequence_, 0}, slot};
    const int column = slot / args_.page_size;
    return {Index::fetch(cache.table.at(sequence_, column), cache.table.type), slot - column * cache.page_size};
  }

  __device__ __forceinline__ int page_of(const Whereabouts& found) const {
    const Cache& cache = args_.params.cache;
    return min(unsigned(found.page.value(cache.table.type)), unsigned(cache.pages - 1));
  }

  __device__ __forceinline__ bool is_in_piece(int slot) const {
    return unsigned(slot - slots_.begin) < unsigned(slots_.size());
  }

  __device__ __forceinline__ bool is_read(int first, int key) const {
    if constexpr (Tiles::kIsMasked) {
      return seen_.has(key);
    } else {
      return is_in_piece(first + key);
    }
  }

  // The row that another lane has looked up.
  __device__ __forceinline__ const char* row_of_lane(const Array<4>& entries, int page, int slot, int lane) const {
    const int64_t own = page * entries.strides[0] + slot * entries.strides[1] + kv_head_ * entries.strides[2];
    return entries.data + from_lane(own, lane);
  }

  static __device__ __forceinline__ uint16_t* place_of(Matrix& matrix, int chunk) {
    const unsigned lane = Tiles::kIsPlain ? arch::lane_index() : arch::not_hoisted(arch::lane_index());
    return matrix.at(lane / kRowLanes, lane % kRowLanes * 8, chunk / kPanels * kRowsAtOnce,
                     chunk % kPanels * kRowLanes * 8);
  }

  // The second key and column are constants.
  static __device__ __forceinline__ Entry* entry_at(Matrix& matrix, unsigned lane_key, unsigned lane_column,
                                                    int key = 0, int column = 0) {
    return reinterpret_cast<Entry*>(matrix.at(lane_key, lane_column / kRun * 8, key, column / kRun * 8)) +
           lane_column % kRun;
  }

  __device__ __forceinline__ void start_rows(Chunks& chunks, Matrix& matrix, const CacheSide& side, int page, int slot,
                                             int first) const {
    const int lane = arch::not_hoisted(arch::lane_index()), own_run = unsigned(lane) % kRowLanes;
#pragma unroll
    for (int round = 0; round < kChunks / kPanels; ++round) {
      const int key = round * kRowsAtOnce + unsigned(lane) / kRowLanes;
      const char* source = row_of_lane(side.entries, page, slot, key) + own_run * 16;
      arch::hide_origin(source);  // or each panel gets an address of its own
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int chunk = round * kPanels + panel;
        const bool is_real = is_read(first, key) & ((own_run + panel * kRowLanes) * kRun < side.width);
        chunks.start(chunk, place_of(matrix, chunk), source + panel * kRowLanes * 16, is_real, policy_);
      }
    }
  }

  static __device__ __forceinline__ void land(const Chunks& chunks, Matrix& matrix) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) chunks.land(chunk, place_of(matrix, chunk));
  }

  // A lane takes runs of the key that it has looked up, since the same run of neighbouring keys lies together.
  __device__ __forceinline__ void start_runs(Matrix& matrix, const CacheSide& side, int page, int slot, int first) {
    constexpr int kRunsAtOnce = kLanes / kKeys;
    const unsigned lane = arch::not_hoisted(arch::lane_index());
    const int own_run = lane / kKeys, width = is_in_piece(first + lane % kKeys) ? side.width : 0;
    const char* source = side.entries.at(page, slot, kv_head_) + own_run * side.group_stride;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk, source += kRunsAtOnce * side.group_stride) {
      keys_.start(chunk, matrix.at_run(lane, chunk), source, (own_run + chunk * kRunsAtOnce) * kRun < width, policy_);
    }
  }

  static __device__ __forceinline__ uint16_t* place_of_column(Buffer& buffer, int chunk) {
    if constexpr (!Buffer::kKeepsColumns) return place_of(buffer.value, chunk);
    const unsigned lane = arch::not_hoisted(arch::lane_index());
    return buffer.value_columns.at(lane / kColumnLanes, lane % kColumnLanes * 8, chunk * kColumnsAtOnce, 0);
  }

  // A lane takes the same run of keys from every few columns. The page size is a multiple of a run.
  __device__ __forceinline__ void start_columns(Buffer& buffer, const CacheSide& side, int page, int slot, int first) {
    const auto column_in = [](int row) { return Buffer::kKeepsColumns ? Buffer::column_in(row) : row; };
    const unsigned lane = arch::not_hoisted(arch::lane_index());
    const int key = lane % kColumnLanes * kRun, own_column = column_in(lane / kColumnLanes);
    const bool is_used = first + key < slots_.end && first + key + kRun > slots_.begin;
    const char* source = row_of_lane(side.entries, page, slot & -kRun, key) + own_column * side.entries.strides[3];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int column = column_in(chunk * kColumnsAtOnce);
      values_.start(chunk, place_of_column(buffer, chunk), source + column * side.entries.strides[3],
                    is_used & (own_column + column < side.width), policy_);
    }
  }

  // Clears the slots outside the piece, and turns fp8 columns into rows.
  __device__ __forceinline__ void finish_columns(Buffer& buffer, int first) const {
    constexpr int kBits = 8 * sizeof(Entry), kInWord = kRun / 4;
    if constexpr (Buffer::kKeepsColumns) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) values_.land(chunk, place_of_column(buffer, chunk));
      if (first >= slots_.begin && first + kKeys <= slots_.end) return;
    }
    const unsigned lane = arch::not_hoisted(arch::lane_index());
    const int key = lane % kColumnLanes * kRun, own_column = lane / kColumnLanes;
    uint32_t kept[4] = {};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (is_in_piece(first + key + i)) kept[i / kInWord] |= ((1u << kBits) - 1) << i % kInWord * kBits;
    }
    uint4 taken[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) taken[chunk] = values_.take(chunk, place_of_column(buffer, chunk));
    arch::sync_lanes();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 run = taken[chunk];
      const uint32_t words[4] = {run.x & kept[0], run.y & kept[1], run.z & kept[2], run.w & kept[3]};
      if constexpr (Buffer::kKeepsColumns) {
#pragma unroll
        for (int i = 0; i < 4; ++i) reinterpret_cast<uint32_t*>(place_of_column(buffer, chunk))[i] = words[i];
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          *entry_at(buffer.value, key, own_column, i, chunk * kColumnsAtOnce) =
              words[i / kInWord] >> i % kInWord * kBits;
        }
      }
    }
  }

  // An entry at a time, and with no step ahead.
  __device__ __forceinline__ void gather(Matrix& matrix, const CacheSide& side, int first) const {
    const Whereabouts found = look_up(first);
    const unsigned lane = arch::not_hoisted(arch::lane_index());
    const int key = lane % kKeys, width = is_in_piece(first + key) ? side.width : 0;
    const Row row = Row::of(side, page_of(found), found.slot, kv_head_);
#pragma unroll 1
    for (int batch = lane / kKeys * 4; batch < Tiles::kHeadDim; batch += kLanes / kKeys * 4) {
      Entry entries[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        entries[i] = batch + i < width ? *reinterpret_cast<const Entry*>(row.at(batch + i)) : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) entry_at(matrix, key, batch)[i] = entries[i];
    }
  }

  const Arguments& args_;
  const Range slots_;
  const int sequence_, kv_head_;
  const arch::StreamPolicy policy_;
  Whereabouts next_ = {};
  bool has_met_bad_page_ = false;
  Chunks keys_, values_;
  [[no_unique_address]] std::conditional_t<Tiles::kIsMasked, SeenKeys<Tiles>, Unused> seen_;
};

}  // namespace attnmux::portable
