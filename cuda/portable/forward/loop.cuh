// Attention forward for both vendors: the kernel and its main loop. A block takes a tile of rows and streams K and V
// past it, as in FlashAttention-2. The loop takes two parts:
//   Loader   copies tiles of K and V to shared memory (contiguous_loader.cuh, or prefill/paged_loader.cuh)
//   Rows     knows which query and head a row is: its list of key tiles, what changes its scores, and where its result
//            goes (head_rows.cuh, or prefill/paged_rows.cuh)
//
// Roles: each warp owns some of the rows, with their softmax and their O, in registers. All threads copy.
//
// Shared memory: one block of K, one of V, and Q unless the warps hold it in registers.
//
// Barriers: two in a step. The first says that K has arrived and V's buffer is free, so V travels while Q*K runs. The
// second says that V has arrived and K's buffer is free, so the next K travels during the softmax and P*V.
#pragma once

#include "common/masks/tile_list.cuh"
#include "common/scores/max_logit.cuh"
#include "common/sums/long_sum.cuh"
#include "portable/mma.cuh"
#include "portable/tiles.h"

namespace attnmux::portable {

// How a warp holds S and O.
template <typename Element, typename Tiles>
struct ForwardFragments {
  static constexpr int kSlack = 8;
  using Scores = Sums<Tiles::kWarpQueries, Tiles::kKeys>;
  using Output = Sums<Tiles::kWarpQueries, Tiles::kValueDim>;
  using ScoreMap = OwnQueries<Scores>;
  using OutMap = OwnQueries<Output>;
  using Softmax = OnlineSoftmax<Element, ScoreMap, kSlack, false, Tiles::kIsPaged || Tiles::kHasFeatures>;
};

struct ForwardWork {
  int batch, head, kv_head;
  Range positions;  // see KeyTiles
};

// For one block: its output, and four row maxima for each thread. The host cannot ask FlushedOutput, which depends on
// the warp size.
template <typename Tiles>
constexpr size_t kFlushedBytes = (Tiles::kQueries * Tiles::kValueDim + 4 * Tiles::kThreads) * sizeof(float);

template <typename Tiles>
struct ForwardStorage {
  using Query = SharedMatrix<Tiles::kQueries, Tiles::kHeadDim>;
  using Key = SharedMatrix<Tiles::kKeys, Tiles::kHeadDim>;
  using Value = SharedMatrix<Tiles::kKeys, Tiles::kValueDim>;

  std::conditional_t<Tiles::kHoldsQueries, Unused, Query> query;
  Key key;
  Value value;
  ForwardWork work;  // kept here because the loop has no registers to spare
  typename Tiles::Paged paged;
  std::conditional_t<Tiles::kHasFeatures && !Tiles::kIsPaged, MaxLogits<Tiles::kQueries>, char> max_logits;
};

template <typename Element, typename Map>
__device__ __forceinline__ void normalise(float (&out)[Map::kValues], const float (&normaliser)[Map::kQueries]) {
  float magnitude[Map::kQueries] = {};  // a sum is cheaper than a maximum, and errs only toward the slow path
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) magnitude[Map::query_slot(i)] += fabsf(out[i]);
  bool may_overshoot = false;
#pragma unroll
  for (int q = 0; q < Map::kQueries; ++q) may_overshoot |= magnitude[q] * normaliser[q] > kLargestFinite<Element>;
  if (arch::any_lane(may_overshoot)) remove_overshoot<Element, Map>(out, normaliser);
#pragma unroll
  for (int i = 0; i < Map::kValues; ++i) out[i] *= normaliser[Map::query_slot(i)];
}

template <typename Element, typename Tiles, typename Loader, typename Rows>
__device__ __forceinline__ void forward_tile(const typename Rows::Arguments& args, const Rows& rows) {
  using Storage = ForwardStorage<Tiles>;
  using Fragments = ForwardFragments<Element, Tiles>;
  using OutMap = typename Fragments::OutMap;
  constexpr int kLongestKeys = kLongestSum<Element> / Tiles::kKeys * Tiles::kKeys;
  constexpr bool kLooksAhead = Tiles::kHeadDim <= 128;  // in its list, during Q K^T; wider heads lack the registers
  constexpr int kWarps = Tiles::kThreads / arch::kWarpSize;
  static_assert(FlushedOutput<OutMap>::kBytes * kWarps == kFlushedBytes<Tiles>);
  static_assert(sizeof(Storage) <= Tiles::kSharedLimit && Tiles::kQueries <= kMostTileQueries);
  auto& shared = arch::block_storage<Storage>();

  const auto list = rows.key_tiles();
  ForwardWork work = rows.work(list.positions());
  if (threadIdx.x == 0) shared.work = work;
  const auto queries = rows.load_queries(work, shared);

  typename Fragments::Output out;
  typename Fragments::Softmax softmax;
  softmax.reset();
  // One chunk, unless there are more keys than an accumulator may sum (common/sums/long_sum.cuh).
  const bool may_flush = Tiles::kIsLong && (!Tiles::kHasFeatures || args.long_sums != nullptr);
  for (int position = work.positions.begin;;) {
    const int end = may_flush ? smaller(work.positions.end, Rows::chunk_start(position, kLongestKeys) + kLongestKeys)
                              : work.positions.end;
    KeyTile step = list.at(position, end);
    Loader loader(args, rows, work, step);
    loader.start_keys(shared.key, step);
    loader.finish_keys(shared.key);
    arch::wait_for_copies();
#pragma unroll 1
    for (; position < end; position += Tiles::kKeys) {
      if constexpr (!Tiles::kHasFeatures) step = list.at(position, end);  // spares the registers that would carry it
      KeyTile next;
      if constexpr (kLooksAhead) next = list.at(position + Tiles::kKeys, end);

      // S = Q K^T, while V travels
      typename Fragments::Scores scores;
      loader.start_values(shared.value, step);
      if (!rows.is_idle())
        mma_transposed<Element, Tiles::kHeadDim, Tiles::kReadsAhead>(scores, queries, shared.key.from(0));
      loader.finish_values(shared.value);
      arch::wait_for_copies();

      // P = exp(S - row_max), while the next K travels. After the last that reads nothing, which beats a branch.
      if constexpr (!kLooksAhead) next = list.at(position + Tiles::kKeys, end);
      loader.move(step, next);
      loader.start_keys(shared.key, next);
      if (!rows.is_idle()) {
        rows.change_scores(scores.values, step);
        softmax.exponentiate(scores.values, rows.scale(), [&] { softmax.template rescale<OutMap>(out.values); });
        rows.drop_weights(scores.values, step);

        // O += P V
        mma<Element, Tiles::kKeys, Tiles::kReadsAhead>(out, rounded<Element>(scores), shared.value.from(0));
      }
      loader.finish_keys(shared.key);
      arch::wait_for_copies();
      step = next;
    }

    work = shared.work;
    const int origin = Rows::chunk_start(work.positions.begin, kLongestKeys);
    if (!may_flush || work.positions.end - origin <= kLongestKeys) break;
    float* block_sums = args.long_sums + blockIdx.x * (kFlushedBytes<Tiles> / sizeof(float));
    const FlushedOutput<OutMap> flushed(block_sums, threadIdx.x / arch::kWarpSize);
    if (position - origin > kLongestKeys) flushed.add_to(out.values, softmax, rows.scale());
    if (position >= work.positions.end) break;
    flushed.flush(out.values, softmax);
  }

  // O /= row_sum
  rows.write(work, out, softmax);
}

template <typename Element, typename Tiles, template <typename, typename> class Loader,
          template <typename, typename> class Rows>
__global__ void __launch_bounds__(Tiles::kThreads, arch::occupancy_bound(Tiles::kThreads, Tiles::kBlocks))
    forward_kernel(const typename Rows<Element, Tiles>::Arguments args) {
  ATTNMUX_STATE_SHARED_BYTES(ForwardStorage<Tiles>);
  if constexpr (Tiles::kIsTargeted) {
    Rows<Element, Tiles>::for_each_tile(args, arch::block_storage<ForwardStorage<Tiles>>(), [&](const auto& rows) {
      forward_tile<Element, Tiles, Loader<Element, Tiles>>(args, rows);
    });
  } else {
    arch::trap();
  }
}

}  // namespace attnmux::portable
