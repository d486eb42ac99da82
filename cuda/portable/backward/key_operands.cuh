// A key tile's K and V as the operands of one warp's MMAs. A tile of more keys adds to dQ less often, and what no
// longer fits shared memory then stays in registers, as in AITER's backward.
#pragma once

#include "portable/backward/steps.cuh"

namespace attnmux::portable {

// How the warps share out a step's dQ: in pieces of kQueries by one span, dealt in turn.
template <typename Tiles>
struct GradQueryPieces {
  static constexpr int kSpans = Tiles::kHeadDim / kSpanColumns;
  static constexpr int kQueries = Tiles::kQueries / 32 * kSpans >= Tiles::kWarps ? 32 : 16;
  static constexpr int kCount = Tiles::kQueries / kQueries * kSpans;

  static __device__ __forceinline__ int query(unsigned piece) { return piece / kSpans * kQueries; }
  static __device__ __forceinline__ int column(unsigned piece) { return piece % kSpans * kSpanColumns; }
};

template <typename Tiles>
class KeyOperands {
  using Storage = BackwardStorage<Tiles>;
  static_assert(!Tiles::kHoldsKeys || Tiles::kWarps % GradQueryPieces<Tiles>::kSpans == 0, "a warp keeps to one span");

 public:
  using KeyCopy = RowCopy<typename Storage::Key, Tiles::kThreads>;
  using ValueCopy = RowCopy<typename Storage::Value, Tiles::kThreads>;

  // The tile starts at `row`.
  __device__ __forceinline__ KeyOperands(const BackwardArguments<Tiles>& args, Storage& shared, int batch, int kv_head,
                                         int row)
      : shared_(shared) {
    if constexpr (Tiles::kHoldsValues) {
      values_.take(rows_of(args.value, batch, kv_head, row + team_row<Tiles>(arch::warp_index())));
    }
  }

  // Keys that will be held pass through the stages' memory, and have left it when this returns.
  __device__ __forceinline__ void start(KeyCopy& key_copy, ValueCopy& value_copy, int keys) {
    if constexpr (Tiles::kHoldsKeys) {
      key_copy.start(shared_.passing_key, keys);
      key_copy.finish(shared_.passing_key);
      arch::wait_for_copies();
      const int warp = arch::warp_index();
      key_rows_.take(rows_of(shared_.passing_key.from(team_row<Tiles>(warp))));
      key_span_.take(shared_.passing_key.from(0, GradQueryPieces<Tiles>::column(warp)));
      __syncthreads();
    } else {
      key_copy.start(shared_.key, keys);
    }
    if constexpr (!Tiles::kHoldsValues) value_copy.start(shared_.value, keys);
  }

  __device__ __forceinline__ void finish(KeyCopy& key_copy, ValueCopy& value_copy) {
    if constexpr (!Tiles::kHoldsKeys) key_copy.finish(shared_.key);
    if constexpr (!Tiles::kHoldsValues) value_copy.finish(shared_.value);
  }

  // The left sides of S^T = K Q^T and dP^T = V dO^T, and the right side of dQ = dS K.
  __device__ __forceinline__ decltype(auto) keys(int team_row) const {
    if constexpr (Tiles::kHoldsKeys) {
      return (key_rows_);
    } else {
      return rows_of(shared_.key.from(team_row));
    }
  }

  __device__ __forceinline__ decltype(auto) values(int team_row) const {
    if constexpr (Tiles::kHoldsValues) {
      return (values_);
    } else {
      return rows_of(shared_.value.from(team_row));
    }
  }

  __device__ __forceinline__ decltype(auto) key_span(int column) const {
    if constexpr (Tiles::kHoldsKeys) {
      return (key_span_);
    } else {
      return shared_.key.from(0, column);
    }
  }

 private:
  Storage& shared_;
  std::conditional_t<Tiles::kHoldsKeys, HeldLeft<Tiles::kTeamKeys, Tiles::kHeadDim>, Unused> key_rows_;
  std::conditional_t<Tiles::kHoldsKeys, HeldSpan<Tiles::kKeys>, Unused> key_span_;
  std::conditional_t<Tiles::kHoldsValues, HeldLeft<Tiles::kTeamKeys, Tiles::kValueDim>, Unused> values_;
};

}  // namespace attnmux::portable
