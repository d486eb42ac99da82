// The host's part of a prefill call's plan: room for whatever the device may choose (planner.cuh).
#include <stdexcept>

#include "portable/prefill/planner.cuh"

namespace attnmux::portable {
namespace {

constexpr int kMostSplits = 128;  // of the caller's

// Room to cut a few waves of full tiles, or few rows finely, and at least into one wave of tiles as full as the mean.
int64_t most_own_sums(int64_t all_rows, int64_t lines, int row_bytes, int most_splits, const PrefillGrid& grid) {
  constexpr int64_t kModestBytes = 12 << 20;
  const int64_t wave = (grid.workers + 1) * std::min<int64_t>(all_rows / lines, grid.rows);
  const int64_t for_few = std::min(all_rows * most_splits, std::max(kModestBytes / row_bytes, wave));
  return most_splits < 2 ? 0 : std::min<int64_t>(6 * grid.workers * grid.rows, std::max(4 * all_rows, for_few));
}

int entry_bytes(const Cache& cache) { return row_bytes(cache.key) + (is_latent(cache) ? 0 : row_bytes(cache.value)); }

// Only where the forward loop starts as the plan ends, which is on the GPUs whose L2 is known to hold so much.
int early_keys(const PrefillArguments& args, const Launch& launch) {
  constexpr int64_t kEarlyBytes = 16 << 20;
  if (!args.has_aligned_rows() || !arch::chains_kernels(device_facts(launch.device).family)) return 0;
  const Cache& cache = args.params.cache;
  return smaller(kEarlyBytes / entry_bytes(cache) / cache.heads / args.params.batch.sequences, cache.capacity);
}

template <typename Value>
Value* allocate(size_t count, const Launch& launch) {
  return static_cast<Value*>(launch.allocate(count * sizeof(Value)));
}

}  // namespace

PrefillArguments describe_prefill(const PagedParams& params, const PrefillGrid& grid, const Launch& launch) {
  PrefillArguments prefill{describe_paged(params), {grid.rows, grid.keys, grid.workers}};
  Planning& planning = prefill.planning;
  const Batch& batch = params.batch;
  const int heads = params.cache.heads, steps = ceil_div(params.cache.capacity, grid.keys);
  const int splits = prefill.params.splits = smaller(smaller(params.splits, kMostSplits), steps);
  prefill.piece_width = ceil_div(params.cache.value.width, 8) * 8;

  const bool is_packed = batch.offsets.data != nullptr;
  const int64_t rows = int64_t(batch.tokens) * prefill.group, all_rows = is_packed ? rows : rows * batch.sequences;
  int64_t slots = is_packed ? rows / grid.rows + smaller(batch.sequences, batch.tokens)
                            : ceil_div<int64_t>(rows, grid.rows) * batch.sequences;
  int64_t sums = splits > 1 ? all_rows * splits : 0;
  if (splits > 0) {
    slots *= splits;
  } else {
    const int most_splits = smaller(ceil_div(params.cache.capacity, int(kPieceCost)), kMostOwnSplits);
    sums = most_own_sums(all_rows * heads, int64_t(batch.sequences) * heads, prefill.piece_width * sizeof(float),
                         most_splits, grid) /
           heads;
    slots = std::min<int64_t>(slots * most_splits, slots + 16 * grid.workers / heads) + 1;
  }
  if (slots * heads > INT_MAX / 2 || sums > INT_MAX) {
    throw std::invalid_argument("attnmux: too many sequences, heads and splits for one call");
  }
  planning.most_slots = slots, planning.most_sums = sums;
  planning.loads = allocate<Load>(batch.sequences, launch);
  planning.slots = allocate<PrefillSlot>(slots, launch);
  for (TileStore* store : {&prefill.tiles, &prefill.unfinished})
    *store = {allocate<uint4>(slots * heads * TileStore::kVectors, launch), int(slots * heads)};
  prefill.arrivals = allocate<Arrivals>(slots * heads, launch);
  prefill.queues = allocate<PrefillQueues>(1, launch);
  prefill.is_spoilt = allocate<int>(batch.sequences, launch);
  prefill.piece_sums = allocate<float>(sums * heads * prefill.piece_width, launch);
  prefill.piece_stats = allocate<RowStats>(sums * heads, launch);
  prefill.blocks = smaller(slots * heads, grid.workers);
  planning.brief_steps = kBriefBytes / entry_bytes(params.cache) / grid.keys / heads;
  planning.early_keys = early_keys(prefill, launch);
  return prefill;
}

}  // namespace attnmux::portable
