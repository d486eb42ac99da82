// Forward's Loader for keys and values that are rows of tensors.
#pragma once

#include "portable/forward/head_rows.cuh"

namespace attnmux::portable {

template <typename Element, typename Tiles>
class ContiguousLoader {
  using Key = typename ForwardStorage<Tiles>::Key;
  using Value = typename ForwardStorage<Tiles>::Value;

 public:
  __device__ __forceinline__ ContiguousLoader(const ForwardArguments& args, const HeadRows<Element, Tiles>& rows,
                                              const ForwardWork& work, const KeyTile& first)
      : ContiguousLoader(args.params, Tiles::kHasFeatures ? rows.sequence().key_batch : work.batch, work.kv_head,
                         first_row<Tiles>(args.params.key, rows.sequence().band.keys) + first.first_key) {}

  __device__ __forceinline__ void start_keys(Key& target, const KeyTile& tile) { keys_.start(target, tile.rows); }
  __device__ __forceinline__ void finish_keys(Key& target) { keys_.finish(target); }
  __device__ __forceinline__ void start_values(Value& target, const KeyTile& tile) { values_.start(target, tile.rows); }
  __device__ __forceinline__ void finish_values(Value& target) { values_.finish(target); }

  // Between a tile's values and the next tile's keys. Only a list has gaps.
  __device__ __forceinline__ void move(const KeyTile& from, const KeyTile& to) {
    if constexpr (Tiles::kHasFeatures) {
      keys_.skip_rows(to.first_key - from.first_key - Tiles::kKeys);
      values_.skip_rows(to.first_key - from.first_key - Tiles::kKeys);
    }
  }

 private:
  __device__ __forceinline__ ContiguousLoader(const ForwardParams& params, int batch, int kv_head, int row)
      : keys_(params.key, batch, kv_head, row, thread()), values_(params.value, batch, kv_head, row, thread()) {}

  // A long sum makes a loader for each chunk, and with wide heads has no registers to keep what they share.
  static __device__ __forceinline__ unsigned thread() {
    return Tiles::kIsLong && Tiles::kHeadDim > 128 ? arch::not_hoisted(threadIdx.x) : threadIdx.x;
  }

  RowCopy<Key, Tiles::kThreads> keys_;
  RowCopy<Value, Tiles::kThreads> values_;
};

}  // namespace attnmux::portable
