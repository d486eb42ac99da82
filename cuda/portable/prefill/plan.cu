// Plans a prefill call on the device, so that a captured graph follows the lengths. One block chooses how long a piece
// may be, sorts the sequences by their pieces' length, and writes the tiles.
#include "portable/prefill/plan.h"

#include <stdexcept>

#include "arch/memory.cuh"
#include "common/schedule/schedule.h"

namespace attnmux::portable {
namespace {

constexpr int kThreads = 512;
constexpr int kCandidates = 32, kClasses = 64;
constexpr int kMostSplits = 128, kMostOwnSplits = 64;  // the caller's, and ours
// In keys that a full tile could have met instead: starting and ending a piece, merging one, and having any merge.
constexpr float kPieceCost = 256, kMergeCost = 384, kFinishCost = 256;

// One for each piece of one KV head's tiles. Those of a sequence are all alike.
struct alignas(16) PrefillSlot {
  int sequence, first_slot, pieces, first_sum;
};

struct Load;

struct PlanArguments {
  PrefillArguments prefill;
  PrefillGrid grid;
  Divisor rows, keys;  // the grid's
  Load* loads;         // for each sequence
  PrefillSlot* slots;
  int most_slots, most_sums;  // the second counts rows of one KV head
  Divisor early_keys;         // of each sequence, that are fetched while the plan is made
};

struct SequenceWork {
  Range tokens, slots;
  int rows, tiles;  // of one KV head
  int first_diagonal;

  __device__ __forceinline__ SequenceWork(const PlanArguments& args, int sequence, Offsets offsets) {
    const PagedParams& params = args.prefill.params;
    tokens = tokens_of(params.batch, sequence, offsets == Offsets::Bad);
    slots = slots_of(params, sequence);
    rows = tokens.size() * args.prefill.group, tiles = (rows + args.rows - 1) / args.rows;
    first_diagonal = params.window.bottom_right ? slots.end - tokens.size() : slots.begin;
  }

  __device__ __forceinline__ Range queries_of(const PlanArguments& args, int tile) const {
    const Divisor& group = args.prefill.group;
    return {tile * args.rows / group, (smaller((tile + 1) * args.rows, rows) - 1) / group + 1};
  }

  // From the first that query `from` sees to the last that query `to` does.
  __device__ __forceinline__ Range keys_between(const PlanArguments& args, int from, int to) const {
    const Window& window = args.prefill.params.window;
    const int begin = larger(first_diagonal + from - window.left, slots.begin);
    return {begin, larger(smaller(first_diagonal + to + window.right + 1, slots.end), begin)};
  }

  __device__ __forceinline__ Range keys_of(const PlanArguments& args, int tile) const {
    const Range queries = queries_of(args, tile);
    return keys_between(args, queries.begin, queries.end - 1);
  }

  static __device__ __forceinline__ Range blocks_of(const PlanArguments& args, Range keys) {
    return keys.size() > 0 ? Range{keys.begin / args.keys, (keys.end - 1) / args.keys + 1} : Range{0, 0};
  }

  __device__ __forceinline__ int steps_of(const PlanArguments& args, int tile) const {
    return blocks_of(args, keys_of(args, tile)).size();
  }
};

// What the choice of splits and the sort need to know of a sequence. One with no keys has no steps.
struct alignas(16) Load {
  int tiles, rows, longest, typical;  // the last two count steps

  static __device__ __forceinline__ Load of(const PlanArguments& args, int sequence, Offsets offsets) {
    if (sequence >= args.prefill.params.batch.sequences) return {};
    const SequenceWork work(args, sequence, offsets);
    if (work.tiles == 0 || work.slots.size() <= 0) return {work.tiles, work.rows};
    const int last = work.steps_of(args, work.tiles - 1), middle = work.steps_of(args, work.tiles / 2);
    return {work.tiles, work.rows, larger(larger(last, middle), 1), larger(middle, 1)};
  }

  __device__ __forceinline__ Queue queue(const PlanArguments& args) const {
    return longest == 0 ? kKeyless : 2 * rows <= args.rows ? kLight : kHeavy;
  }

  // With the caller's splits, this depends on nothing but the sequence.
  __device__ __forceinline__ int pieces(const PlanArguments& args, int limit) const {
    const int splits = args.prefill.params.splits;
    return splits > 0 ? smaller(splits, longest) : ceil_div<unsigned>(longest, limit);
  }

  // Four classes to a doubling, the longest pieces first.
  __device__ __forceinline__ int class_of(const PlanArguments& args, int pieces) const {
    const int quarters = (__float_as_uint(1.f + float(longest) / larger(pieces, 1)) >> 21) - (127 << 2);
    return queue(args) * kClasses + larger(kClasses - 1 - quarters, 0);
  }
};

// The pieces that a limit on their length would give. Times count steps.
struct Outcome {
  float slots, sums, time, light_time, longest;

  __device__ __forceinline__ void add(const PlanArguments& args, const Load& load, int pieces) {
    if (pieces == 0) return void(slots += load.tiles);
    const float own = load.tiles * (load.typical + pieces * kPieceCost / args.grid.keys);
    slots += load.tiles * float(pieces), sums += pieces > 1 ? load.rows * float(pieces) : 0.f;
    time += own, light_time += load.queue(args) == kLight ? own : 0.f;
    longest = fmaxf(longest, ceil_div<unsigned>(load.longest, pieces));
  }

  __device__ __forceinline__ void add(const Outcome& other) {
    slots += other.slots, sums += other.sums, time += other.time, light_time += other.light_time;
    longest = fmaxf(longest, other.longest);
  }

  // Equal pieces finish in whole waves. Unequal ones fill each other's gaps, but for a share of one.
  __device__ __forceinline__ float duration(const PlanArguments& args) const {
    const float heads = args.prefill.kv_heads, workers = args.grid.workers, waves = slots * heads / workers;
    const float mean = time / slots, most = longest + kPieceCost / args.grid.keys;
    const float unevenness = fminf(3.f * (1.f - mean / most), 1.f);
    const float idle = (ceilf(waves) - waves) * (1.f - unevenness) + 0.3f * unevenness;
    const float merging = sums == 0.f ? 0.f : kFinishCost + kMergeCost * sums * heads / args.grid.rows / workers;
    return fmaxf(most, (waves + idle) * mean) + merging / args.grid.keys;
  }
};

class Planner {
  static constexpr int kWarps = kThreads / arch::kWarpSize;

 public:
  struct Storage {
    Outcome outcomes[2][kWarps][kCandidates];
    int class_slots[kQueues * kClasses], class_next[kQueues * kClasses], next_sum;
  };

  __device__ __forceinline__ Planner(const PlanArguments& args, Storage& shared)
      : args_(args), shared_(shared), sequences_(args.prefill.params.batch.sequences) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kQueues * kClasses) shared_.class_slots[threadIdx.x] = shared_.next_sum = 0;
    offsets_ = judge_in_block();
#pragma unroll 1
    for (int first = (sequences_ - 1) / kThreads * kThreads; first >= 0; first -= kThreads) {
      first_load_ = Load::of(args_, own_sequence(first), offsets_);
      if (own_sequence(first) < sequences_) args_.loads[own_sequence(first)] = first_load_;
    }
    // A loop, as this code runs once, and so at the speed at which it is fetched.
    Outcome uncut{};
    int limit = kCountLimit;
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      const Outcome outcome = outcome_of(limit, turn);
      if (turn == 0) uncut = outcome;
      if (args_.prefill.params.splits > 0 || uncut.longest == 0.f) break;
      limit = turn == 0 ? candidate_limit(uncut) : best_limit(limit, outcome);
    }
    sort(limit);
    // Too few rather than too many: short light tiles even out a launch's end, and heavy ones do not.
    if (threadIdx.x == 0) write_queues(0.75f * uncut.light_time / fmaxf(uncut.time, 1.f));
    const int tiles = shared_.class_next[kQueues * kClasses - 1] * args_.prefill.kv_heads;
#pragma unroll 1
    for (int index = threadIdx.x; index < tiles; index += kThreads) args_.prefill.tiles.store(index, tile_at(index));
  }

 private:
  // Neighbours go to different warps, so that a few sequences keep them all equally busy.
  static __device__ __forceinline__ int own_sequence(int first) {
    return first + arch::lane_index() * kWarps + threadIdx.x / arch::kWarpSize;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_own_sequence(Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < sequences_; first += kThreads) {
      const int sequence = own_sequence(first);
      visit(sequence, first == 0 ? first_load_ : sequence < sequences_ ? args_.loads[sequence] : Load{});
    }
  }

  __device__ __forceinline__ Offsets judge_in_block() const {
    const Batch& batch = args_.prefill.params.batch;
    if (batch.offsets.data == nullptr) return Offsets::Complete;
    bool is_bad = false;
#pragma unroll 1
    for (int entry = threadIdx.x; entry <= sequences_; entry += kThreads) is_bad |= is_out_of_line(batch, entry);
    const bool is_partial = offset_at(batch, 0) > 0 || offset_at(batch, sequences_) < batch.tokens;
    return __syncthreads_or(is_bad) ? Offsets::Bad : is_partial ? Offsets::Partial : Offsets::Complete;
  }

  // Each lane may ask about another limit, if every warp asks the same. The sums have a fixed order, so the choice
  // that follows from them is the same on every call.
  __device__ __forceinline__ Outcome outcome_of(int limit, int turn) const {
    const int candidate = arch::lane_index() % kCandidates;
    Outcome own{};
    for_each_own_sequence([&](int, const Load& load) {
#pragma unroll 1
      for (uint64_t lanes = arch::lanes_where(load.tiles > 0); lanes != 0; lanes &= lanes - 1) {
        const auto from_lane = [lane = __popcll((lanes - 1) & ~lanes)](int value) {
          return int(arch::shuffle(value, lane));
        };
        const Load other{from_lane(load.tiles), from_lane(load.rows), from_lane(load.longest), from_lane(load.typical)};
        own.add(args_, other, other.pieces(args_, limit));
      }
    });
    shared_.outcomes[turn][threadIdx.x / arch::kWarpSize][candidate] = own;
    __syncthreads();
    Outcome all{};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) all.add(shared_.outcomes[turn][warp][candidate]);
    return all;
  }

  // Half the candidates cut the longest tile into 1 to 16 pieces. The others lie just above a worker's share of the
  // call, or half of it, where one or two waves come out even.
  __device__ __forceinline__ int candidate_limit(const Outcome& uncut) const {
    const int candidate = arch::lane_index() % kCandidates;
    const float share = uncut.time * args_.prefill.kv_heads / args_.grid.workers;
    const float wanted =
        candidate < 16 ? uncut.longest / (candidate + 1) : share * (1.f + candidate % 8 / 16.f) / (candidate / 8 - 1);
    const float least = fmaxf(uncut.longest / kMostOwnSplits, kPieceCost / args_.grid.keys);
    return candidate == 0 ? kCountLimit : int(ceilf(fminf(fmaxf(wanted, least), uncut.longest)));
  }

  __device__ __forceinline__ int best_limit(int limit, const Outcome& outcome) const {
    const int candidate = arch::lane_index() % kCandidates;
    // The margin is for the rounding of large sums.
    const bool fits = outcome.slots <= 0.999f * args_.most_slots && outcome.sums <= 0.999f * args_.most_sums;
    const float duration = fits || candidate == 0 ? outcome.duration(args_) : FLT_MAX;
    const int key = (__float_as_uint(duration) & ~(kCandidates - 1u)) | candidate;
    return arch::shuffle(limit, over_lanes<kCandidates>(key, smaller) % kCandidates);
  }

  // A counting sort. The order inside a class changes from call to call, and no result depends on it.
  __device__ __forceinline__ void sort(int limit) const {
    for_each_own_sequence([&](int, const Load& load) {
      const int pieces = load.pieces(args_, limit);
      if (load.tiles > 0) atomicAdd(&shared_.class_slots[load.class_of(args_, pieces)], load.tiles * larger(pieces, 1));
    });
    __syncthreads();
    if (threadIdx.x < arch::kWarpSize) {
      constexpr int kRun = kQueues * kClasses / arch::kWarpSize;
      int run = 0, before = 0;
      for (int i = 0; i < kRun; ++i) run += shared_.class_slots[threadIdx.x * kRun + i];
      for (int bit = 1; bit < arch::kWarpSize; bit *= 2) {
        const int other = arch::shuffle_xor(run, bit);
        before += threadIdx.x & bit ? other : 0, run += other;
      }
      for (int i = 0; i < kRun; ++i) {
        shared_.class_next[threadIdx.x * kRun + i] = before;
        before += shared_.class_slots[threadIdx.x * kRun + i];
      }
    }
    __syncthreads();
    for_each_own_sequence([&](int sequence, const Load& load) {
      if (load.tiles == 0) return;
      const int pieces = load.pieces(args_, limit), slots = load.tiles * larger(pieces, 1);
      const PrefillSlot slot{sequence, atomicAdd(&shared_.class_next[load.class_of(args_, pieces)], slots), pieces,
                             pieces > 1 ? atomicAdd(&shared_.next_sum, load.rows * pieces) : 0};
      args_.prefill.is_spoilt[sequence] = slots_of(args_.prefill.params, sequence).end < 0;
#pragma unroll 4
      for (int i = 0; i < slots; ++i) args_.slots[slot.first_slot + i] = slot;
    });
    __syncthreads();
  }

  __device__ __forceinline__ void write_queues(float light_share) const {
    PrefillQueues queues{{}, int(light_share * args_.prefill.blocks), {}, shared_.next_sum > 0, offsets_};
    for (int queue = 0; queue < kQueues; ++queue)
      queues.ends[queue] = shared_.class_next[(queue + 1) * kClasses - 1] * args_.prefill.kv_heads;
    *args_.prefill.queues = queues;
  }

  // Tiles that share their keys are neighbours, and so meet in L2.
  __device__ __forceinline__ PrefillTile tile_at(int index) const {
    const PrefillArguments& prefill = args_.prefill;
    const PagedParams& params = prefill.params;
    const PrefillSlot slot = args_.slots[index / prefill.kv_heads];
    const SequenceWork work(args_, slot.sequence, offsets_);
    const Band band = Band::of(work.tokens.size(), larger(work.slots.size(), 0), params.window);
    const TileOrder::Tail tail{band.is_lopsided() ? 3 * args_.grid.workers : 0, work.tiles};
    const TileOrder order = TileOrder::plan(band, prefill.kv_heads * larger(slot.pieces, 1), work.tiles, tail);
    const auto [stream, rank] = order.at(index - slot.first_slot * prefill.kv_heads);

    const int number = work.tiles - 1 - rank, first_row = number * args_.rows;
    PrefillTile tile{slot.sequence,       stream % prefill.kv_heads,
                     work.tokens.begin,   work.tokens.size(),
                     first_row,           smaller(work.rows - first_row, args_.rows),
                     work.first_diagonal, stream / prefill.kv_heads,
                     slot.pieces};
    tile.first_sum =
        int64_t(slot.first_sum) * prefill.kv_heads + (int64_t(tile.kv_head) * work.rows + first_row) * slot.pieces;
    tile.value_scale = scale_of(params.cache.value, tile.kv_head);
    const float scale = params.scale * scale_of(params.cache.key, tile.kv_head);
    const bool changes_scores = params.softcap != 0.f || params.slopes.data != nullptr;
    tile.scale = changes_scores ? ScoreScale::applied_early(scale) : ScoreScale::of(scale);

    tile.keys = work.keys_of(args_, number);
    const Range blocks = SequenceWork::blocks_of(args_, tile.keys);
    const auto cut = [&](unsigned piece) { return blocks.begin + int(blocks.size() * piece / larger(slot.pieces, 1)); };
    tile.blocks = {cut(tile.piece), cut(tile.piece + 1)};
    const Range queries = work.queries_of(args_, number);
    Range common = work.keys_between(args_, queries.end - 1, queries.begin);
    if (params.tree.data != nullptr) common.end = smaller(common.end, larger(work.first_diagonal, 0));
    tile.whole = {(common.begin + args_.keys - 1) / args_.keys, common.end / args_.keys};
    tile.whole.end = larger(tile.whole.end, tile.whole.begin);
    // Rows with no key here get one hidden block, which gives them their zeros.
    if (tile.blocks.size() == 0) tile.keys = tile.whole = {0, 0}, tile.blocks = {0, 1};
    return tile;
  }

  const PlanArguments& args_;
  Storage& shared_;
  const int sequences_;
  Offsets offsets_;
  Load first_load_;  // most calls have no more sequences than threads
};

ATTNMUX_INLINE int row_bytes(const CacheSide& side) { return side.width * bytes_of(side.entries.type); }

// Memory would be idle while one block plans. So the others bring each sequence's last keys to L2: a tile starts there.
__device__ __forceinline__ void fetch_early(const PlanArguments& args) {
  const PagedParams& params = args.prefill.params;
  const Cache& cache = params.cache;
  const int row = (blockIdx.x - 1) * kThreads + threadIdx.x, token = row / args.prefill.kv_heads;
  const int sequence = token / args.early_keys;
  if (sequence >= params.batch.sequences) return;
  const Range slots = slots_of(params, sequence);
  const int slot = slots.end - 1 - token % args.early_keys;
  if (slot < slots.begin) return;
  const int page = cache.table.data ? index_at(cache.table, sequence, slot / args.prefill.page_size) : sequence;
  if (!is_page(cache, page)) return;
  const auto fetch = [&](const CacheSide& side) {
    const char* entries = side.entries.at(page, slot % args.prefill.page_size, row % args.prefill.kv_heads);
#pragma unroll 1
    for (int byte = 0; byte < row_bytes(side); byte += 128) arch::prefetch_line(entries + byte);
  };
  fetch(cache.key);
  if (!is_latent(cache)) fetch(cache.value);
}

__global__ void __launch_bounds__(kThreads) prefill_plan_kernel(const PlanArguments args) {
  __shared__ Planner::Storage shared;
  arch::let_next_kernel_start();
  if (blockIdx.x > 0) return fetch_early(args);
  Planner(args, shared).run();
}

// Room to cut a few waves of full tiles, or few rows finely.
int64_t most_own_sums(int64_t all_rows, int row_bytes, int most_splits, const PrefillGrid& grid) {
  constexpr int64_t kModestBytes = 12 << 20;
  const int64_t for_few = std::min(all_rows * most_splits, kModestBytes / row_bytes);
  return most_splits < 2 ? 0 : std::min<int64_t>(6 * grid.workers * grid.rows, std::max(4 * all_rows, for_few));
}

// Only where the forward kernel starts as the plan ends, which is on the GPUs whose L2 is known to hold so much.
int early_keys(const PrefillArguments& args, const Launch& launch) {
  constexpr int64_t kEarlyBytes = 8 << 20;
  if (!args.has_aligned_rows() || !arch::chains_kernels(device_facts(launch.device).family)) return 0;
  const Cache& cache = args.params.cache;
  const int bytes = row_bytes(cache.key) + (is_latent(cache) ? 0 : row_bytes(cache.value));
  return smaller(kEarlyBytes / bytes / cache.heads / args.params.batch.sequences, cache.capacity);
}

template <typename Value>
Value* allocate(size_t count, const Launch& launch) {
  return static_cast<Value*>(launch.allocate(count * sizeof(Value)));
}

}  // namespace

PrefillArguments plan_prefill(const PagedParams& params, const PrefillGrid& grid, const Launch& launch) {
  PlanArguments args{{describe_paged(params)}, grid, grid.rows, grid.keys};
  PrefillArguments& prefill = args.prefill;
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
    sums = most_own_sums(all_rows * heads, prefill.piece_width * sizeof(float), most_splits, grid) / heads;
    slots = std::min<int64_t>(slots * most_splits, slots + 16 * grid.workers / heads) + 1;
  }
  if (slots * heads > INT_MAX / 2 || sums > INT_MAX) {
    throw std::invalid_argument("attnmux: too many sequences, heads and splits for one call");
  }
  args.most_slots = slots, args.most_sums = sums;
  args.loads = allocate<Load>(batch.sequences, launch);
  args.slots = allocate<PrefillSlot>(slots, launch);
  prefill.tiles = {allocate<uint4>(slots * heads * TileStore::kVectors, launch), int(slots * heads)};
  prefill.queues = allocate<PrefillQueues>(1, launch);
  prefill.is_spoilt = allocate<int>(batch.sequences, launch);
  prefill.piece_sums = allocate<float>(sums * heads * prefill.piece_width, launch);
  prefill.piece_stats = allocate<RowStats>(sums * heads, launch);
  prefill.blocks = smaller(slots * heads, grid.workers);
  args.early_keys = early_keys(prefill, launch);
  const int fetchers = ceil_div(args.early_keys * heads * batch.sequences, kThreads);
  launch_kernel<prefill_plan_kernel>({1 + fetchers, kThreads}, launch, args);
  return prefill;
}

}  // namespace attnmux::portable
