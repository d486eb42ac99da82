// Plans a prefill call on the device, so that a captured graph follows the lengths. One block chooses how long a piece
// may be, sorts the sequences by their pieces' length, and writes the tiles.
#pragma once

#include "arch/memory.cuh"
#include "common/schedule/schedule.h"
#include "portable/prefill/finish.cuh"

namespace attnmux::portable {

constexpr int kCandidates = 32, kClasses = 64;

// One for each piece of one KV head's tiles. Those of a sequence are all alike.
struct alignas(16) PrefillSlot {
  int sequence, first_slot, pieces, first_sum;
};

// The plan's estimates need no more than this, and all blocks wait for them.
__device__ __forceinline__ float over(float dividend, float divisor) { return dividend * arch::reciprocal(divisor); }

__device__ __forceinline__ float piece_steps(const PrefillArguments& args) {
  return over(kPieceCost, args.planning.keys);
}

// The ceiling of a quotient of whole numbers, whichever way its reciprocal was rounded.
__device__ __forceinline__ float parts_of(float whole, float each) { return ceilf(over(whole * 0.99999f, each)); }

struct SequenceWork {
  Range tokens, slots;
  int rows, tiles;  // of one KV head
  int first_diagonal;

  __device__ __forceinline__ SequenceWork(const PrefillArguments& args, int sequence, Offsets offsets) {
    const PagedParams& params = args.params;
    tokens = tokens_of(params.batch, sequence, offsets == Offsets::Bad);
    slots = slots_of(params, sequence);
    rows = tokens.size() * args.group, tiles = (rows + args.planning.rows - 1) / args.planning.rows;
    first_diagonal = params.window.bottom_right ? slots.end - tokens.size() : slots.begin;
  }

  __device__ __forceinline__ Range queries_of(const PrefillArguments& args, int tile) const {
    const Divisor& group = args.group;
    return {tile * args.planning.rows / group, (smaller((tile + 1) * args.planning.rows, rows) - 1) / group + 1};
  }

  // From the first that query `from` sees to the last that query `to` does.
  __device__ __forceinline__ Range keys_between(const PrefillArguments& args, int from, int to) const {
    const Window& window = args.params.window;
    const int begin = larger(first_diagonal + from - window.left, slots.begin);
    return {begin, larger(smaller(first_diagonal + to + window.right + 1, slots.end), begin)};
  }

  __device__ __forceinline__ Range keys_of(const PrefillArguments& args, int tile) const {
    const Range queries = queries_of(args, tile);
    return keys_between(args, queries.begin, queries.end - 1);
  }

  static __device__ __forceinline__ Range blocks_of(const PrefillArguments& args, Range keys) {
    return keys.size() > 0 ? Range{keys.begin / args.planning.keys, (keys.end - 1) / args.planning.keys + 1}
                           : Range{0, 0};
  }

  __device__ __forceinline__ int steps_of(const PrefillArguments& args, int tile) const {
    return blocks_of(args, keys_of(args, tile)).size();
  }
};

// What the choice of splits and the sort need to know of a sequence. One with no keys has no steps.
struct alignas(16) Load {
  int tiles, rows, longest, typical;  // the last two count steps

  static __device__ __forceinline__ Load of(const PrefillArguments& args, int sequence, Offsets offsets) {
    if (sequence >= args.params.batch.sequences) return {};
    const SequenceWork work(args, sequence, offsets);
    if (work.tiles == 0 || work.slots.size() <= 0) return {work.tiles, work.rows, 0, smaller(work.slots.end, 0)};
    const int last = work.steps_of(args, work.tiles - 1), middle = work.steps_of(args, work.tiles / 2);
    return {work.tiles, work.rows, larger(larger(last, middle), 1), larger(middle, 1)};
  }

  // Its length or its left padding.
  __device__ __forceinline__ bool is_bad() const { return typical < 0; }

  __device__ __forceinline__ Queue queue(const PrefillArguments& args) const {
    return longest == 0 ? kKeyless : 2 * rows <= args.planning.rows ? kLight : kHeavy;
  }

  // With the caller's splits, this depends on nothing but the sequence.
  __device__ __forceinline__ int pieces(const PrefillArguments& args, float limit) const {
    const int splits = args.params.splits;
    return splits > 0 ? smaller(splits, longest) : int(parts_of(longest, limit));
  }

  // Four classes to a doubling, the longest pieces first.
  __device__ __forceinline__ int class_of(const PrefillArguments& args, int pieces) const {
    const int quarters = (__float_as_uint(1.f + over(longest, larger(pieces, 1))) >> 21) - (127 << 2);
    return queue(args) * kClasses + larger(kClasses - 1 - quarters, 0);
  }
};

// A call with no tile cut. Times count steps.
struct alignas(16) Uncut {
  float time, light_time, longest;

  static __device__ __forceinline__ Uncut of(const PrefillArguments& args, const Load& load) {
    const float time = load.longest > 0 ? load.tiles * (load.typical + piece_steps(args)) : 0.f;
    return {time, load.queue(args) == kLight ? time : 0.f, float(load.longest)};
  }

  __device__ __forceinline__ void add(const Uncut& other) {
    time += other.time, light_time += other.light_time, longest = fmaxf(longest, other.longest);
  }
};

// The pieces that a limit on their length would give.
struct alignas(16) Outcome {
  float slots, sums, cuts, longest;

  static __device__ __forceinline__ Outcome of(float tiles, float rows, float steps, float limit) {
    const float pieces = fmaxf(parts_of(steps, limit), 1.f);
    return {tiles * pieces, pieces > 1.f ? rows * pieces : 0.f, tiles * (pieces - 1.f), parts_of(steps, pieces)};
  }

  __device__ __forceinline__ void add(const Outcome& other) {
    slots += other.slots, sums += other.sums, cuts += other.cuts, longest = fmaxf(longest, other.longest);
  }

  // Equal pieces finish in whole waves. Unequal ones fill each other's gaps, but for a share of one.
  __device__ __forceinline__ float duration(const PrefillArguments& args, const Uncut& uncut) const {
    const Planning& planning = args.planning;
    const float heads = args.kv_heads, workers = planning.workers, waves = over(slots * heads, workers);
    const float mean = over(uncut.time + cuts * piece_steps(args), slots), most = longest + piece_steps(args);
    const float unevenness = fminf(3.f * (1.f - over(mean, most)), 1.f);
    const float idle = (parts_of(slots * heads, workers) - waves) * (1.f - unevenness) + 0.3f * unevenness;
    const float merging = sums == 0.f ? 0.f : kFinishCost + over(kMergeCost * sums * heads, planning.rows * workers);
    return fmaxf(most, (waves + idle) * mean) + over(merging, planning.keys);
  }
};

// For a whole block of kThreads.
template <int kThreads>
class Planner {
  static constexpr int kWarps = kThreads / arch::kWarpSize;

 public:
  struct Storage {
    Uncut uncut[kWarps];
    Outcome outcomes[kWarps][kCandidates];
    int class_slots[kQueues * kClasses], class_next[kQueues * kClasses];
    int next_sum, unfinished, longest_share, has_spoilt;
  };

  __device__ __forceinline__ Planner(const PrefillArguments& args, Storage& shared)
      : args_(args), shared_(shared), sequences_(args.params.batch.sequences) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kQueues * kClasses) shared_.class_slots[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared_.next_sum = shared_.unfinished = shared_.longest_share = shared_.has_spoilt = 0;
    offsets_ = judge_in_block();
    const Uncut uncut = weigh();
    sort(args_.params.splits > 0 || uncut.longest == 0.f ? kCountLimit : best_limit(uncut));
    const int tiles = shared_.class_next[kQueues * kClasses - 1] * args_.kv_heads;
#pragma unroll 1
    for (int index = threadIdx.x; index < tiles; index += kThreads) {
      const PrefillTile tile = tile_at(index, uncut.time <= args_.planning.brief_steps);
      args_.tiles.store(index, tile);
      args_.arrivals[index].count = 0;
      if (const int share = tile.pieces == 1 ? 0 : share_of(args_, tile).size(); share > 0) {
        args_.unfinished.store(atomicAdd(&shared_.unfinished, 1), tile);
        atomicMax(&shared_.longest_share, share);
      }
    }
    __syncthreads();
    // Too few rather than too many: short light tiles even out a launch's end, and heavy ones do not.
    if (threadIdx.x == 0) write_queues(over(0.75f * uncut.light_time, fmaxf(uncut.time, 1.f)));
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
      visit(sequence, first == 0 ? first_load_ : sequence < sequences_ ? args_.planning.loads[sequence] : Load{});
    }
  }

  __device__ __forceinline__ Offsets judge_in_block() const {
    const Batch& batch = args_.params.batch;
    if (batch.offsets.data == nullptr) return Offsets::Complete;
    bool is_bad = false;
#pragma unroll 1
    for (int entry = threadIdx.x; entry <= sequences_; entry += kThreads) is_bad |= is_out_of_line(batch, entry);
    const bool is_partial = offset_at(batch, 0) > 0 || offset_at(batch, sequences_) < batch.tokens;
    return __syncthreads_or(is_bad) ? Offsets::Bad : is_partial ? Offsets::Partial : Offsets::Complete;
  }

  // Finds each sequence's load. Here and in `outcome_of` the sums have a fixed order, so the choice that follows from
  // them is the same on every call.
  __device__ __forceinline__ Uncut weigh() {
    Uncut own{};
#pragma unroll 1
    for (int first = (sequences_ - 1) / kThreads * kThreads; first >= 0; first -= kThreads) {
      first_load_ = Load::of(args_, own_sequence(first), offsets_);
      if (own_sequence(first) < sequences_) args_.planning.loads[own_sequence(first)] = first_load_;
      own.add(Uncut::of(args_, first_load_));
    }
#pragma unroll 1
    for (int bit = 1; bit < arch::kWarpSize; bit *= 2) {
      own.add({arch::shuffle_xor(own.time, bit), arch::shuffle_xor(own.light_time, bit),
               arch::shuffle_xor(own.longest, bit)});
    }
    shared_.uncut[threadIdx.x / arch::kWarpSize] = own;
    __syncthreads();
    Uncut all{};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) all.add(shared_.uncut[warp]);
    return all;
  }

  // Each lane may ask about another limit, if every warp asks the same.
  __device__ __forceinline__ Outcome outcome_of(float limit) const {
    constexpr int kAtOnce = 4;
    const int candidate = arch::lane_index() % kCandidates;
    Outcome own{};
    for_each_own_sequence([&](int, const Load& load) {
      const uint64_t lanes = arch::lanes_where(load.tiles > 0);
#pragma unroll 1
      for (int first = 0; first < arch::kWarpSize && lanes >> first != 0; first += kAtOnce) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const auto from_lane = [&](float value) {
            return __uint_as_float(arch::shuffle(__float_as_uint(value), first + i));
          };
          own.add(Outcome::of(from_lane(load.tiles), from_lane(load.rows), from_lane(load.longest), limit));
        }
      }
    });
    shared_.outcomes[threadIdx.x / arch::kWarpSize][candidate] = own;
    __syncthreads();
    Outcome all{};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) all.add(shared_.outcomes[warp][candidate]);
    return all;
  }

  // Half the candidates cut the longest tile into 1 to 16 pieces. The others lie just above a worker's share of the
  // call, or half of it, where one or two waves come out even.
  __device__ __forceinline__ float candidate_limit(const Uncut& uncut) const {
    const int candidate = arch::lane_index() % kCandidates;
    const float share = over(uncut.time * args_.kv_heads, args_.planning.workers);
    const float wanted = candidate < 16 ? over(uncut.longest, candidate + 1)
                                        : over(share * (1.f + candidate % 8 / 16.f), candidate / 8 - 1);
    const float least = fmaxf(uncut.longest / kMostOwnSplits, piece_steps(args_));
    return candidate == 0 ? kCountLimit : parts_of(fminf(fmaxf(wanted, least), uncut.longest), 1.f);
  }

  __device__ __forceinline__ float best_limit(const Uncut& uncut) const {
    const int candidate = arch::lane_index() % kCandidates;
    const float limit = candidate_limit(uncut);
    const Outcome outcome = outcome_of(limit);
    // The margin is for the rounding of large sums.
    const bool fits =
        outcome.slots <= 0.999f * args_.planning.most_slots && outcome.sums <= 0.999f * args_.planning.most_sums;
    const float duration = fits || candidate == 0 ? outcome.duration(args_, uncut) : FLT_MAX;
    const int key = (__float_as_uint(duration) & ~(kCandidates - 1u)) | candidate;
    return __uint_as_float(arch::shuffle(__float_as_uint(limit), over_lanes<kCandidates>(key, smaller) % kCandidates));
  }

  // A counting sort. The order inside a class changes from call to call, and no result depends on it.
  __device__ __forceinline__ void sort(float limit) const {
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
      args_.is_spoilt[sequence] = load.is_bad();
      if (load.is_bad()) shared_.has_spoilt = true;
#pragma unroll 4
      for (int i = 0; i < slots; ++i) args_.planning.slots[slot.first_slot + i] = slot;
    });
    __syncthreads();
  }

  __device__ __forceinline__ void write_queues(float light_share) const {
    PrefillQueues queues{
        {},      int(light_share * args_.blocks), {}, shared_.unfinished, shared_.longest_share, 0, shared_.has_spoilt,
        offsets_};
    for (int queue = 0; queue < kQueues; ++queue)
      queues.ends[queue] = shared_.class_next[(queue + 1) * kClasses - 1] * args_.kv_heads;
    *args_.queues = queues;
  }

  // Tiles that share their keys are neighbours, and so meet in L2.
  __device__ __forceinline__ PrefillTile tile_at(int index, bool is_brief) const {
    const PagedParams& params = args_.params;
    const PrefillSlot slot = args_.planning.slots[index / args_.kv_heads];
    const SequenceWork work(args_, slot.sequence, offsets_);
    const Band band = Band::of(work.tokens.size(), larger(work.slots.size(), 0), params.window);
    const TileOrder::Tail tail{band.is_lopsided() ? 3 * args_.planning.workers : 0, work.tiles};
    const TileOrder order = TileOrder::plan(band, args_.kv_heads * larger(slot.pieces, 1), work.tiles, tail);
    const auto [stream, rank] = order.at(index - slot.first_slot * args_.kv_heads);

    const int number = work.tiles - 1 - rank, first_row = number * args_.planning.rows;
    PrefillTile tile{slot.sequence,       stream % args_.kv_heads,
                     work.tokens.begin,   work.tokens.size(),
                     first_row,           smaller(work.rows - first_row, args_.planning.rows),
                     work.first_diagonal, short(stream / args_.kv_heads),
                     short(slot.pieces),  is_brief && work.tiles == 1};
    tile.arrivals = slot.first_slot * args_.kv_heads + tile.kv_head * work.tiles + number;
    tile.first_sum =
        int64_t(slot.first_sum) * args_.kv_heads + (int64_t(tile.kv_head) * work.rows + first_row) * slot.pieces;
    tile.value_scale = scale_of(params.cache.value, tile.kv_head);
    const float scale = params.scale * scale_of(params.cache.key, tile.kv_head);
    const bool changes_scores = params.softcap != 0.f || params.slopes.data != nullptr || params.mask.data != nullptr;
    tile.scale = changes_scores ? ScoreScale::applied_early(scale) : ScoreScale::of(scale);

    tile.keys = work.keys_of(args_, number);
    const Range blocks = SequenceWork::blocks_of(args_, tile.keys);
    // A later tile's keys may fill the last block, and whole blocks are copied faster.
    tile.keys.end = work.keys_between(args_, 0, work.tokens.size() - 1).end;
    const auto cut = [&](unsigned piece) { return blocks.begin + int(blocks.size() * piece / larger(slot.pieces, 1)); };
    tile.blocks = {cut(tile.piece), cut(tile.piece + 1)};
    const Range queries = work.queries_of(args_, number);
    Range common = work.keys_between(args_, queries.end - 1, queries.begin);
    if (params.tree.data != nullptr) common.end = smaller(common.end, larger(work.first_diagonal, 0));
    tile.whole = {(common.begin + args_.planning.keys - 1) / args_.planning.keys, common.end / args_.planning.keys};
    tile.whole.end = larger(tile.whole.end, tile.whole.begin);
    // Rows with no key here get one hidden block, which gives them their zeros.
    if (tile.blocks.size() == 0) tile.keys = tile.whole = {0, 0}, tile.blocks = {0, 1};
    return tile;
  }

  const PrefillArguments& args_;
  Storage& shared_;
  const int sequences_;
  Offsets offsets_;
  Load first_load_;  // most calls have no more sequences than threads
};

// What the planner reads first, one after the other.
__device__ __forceinline__ void prefetch_lengths(const PrefillArguments& args) {
  const int sequence = threadIdx.x * 8;  // a sector's worth
  if (sequence >= args.params.batch.sequences) return;
  const Array<1>&offsets = args.params.batch.offsets, &lengths = args.params.cache.lengths;
  if (offsets.data != nullptr) arch::prefetch_line(offsets.at(sequence));
  if (lengths.data != nullptr) arch::prefetch_line(lengths.at(sequence));
}

// One key and its value, for a slot within the sequence's length, in a cache with aligned rows.
__device__ __forceinline__ void prefetch_entry(const PagedArguments& args, int sequence, int slot, int kv_head) {
  const Cache& cache = args.params.cache;
  const int page = cache.table.data ? index_at(cache.table, sequence, slot / args.page_size) : sequence;
  if (!is_page(cache, page)) return;
  const auto fetch = [&](const CacheSide& side) {
    const char* entries = side.entries.at(page, slot % args.page_size, kv_head);
#pragma unroll 1
    for (int byte = 0; byte < row_bytes(side); byte += 128) arch::prefetch_line(entries + byte);
  };
  fetch(cache.key);
  if (!is_latent(cache)) fetch(cache.value);
}

// Memory would be idle while one block plans. So the others bring each sequence's last keys to L2: a tile starts there.
__device__ __forceinline__ void fetch_early(const PrefillArguments& args, int block, int threads) {
  const Divisor& keys = args.planning.early_keys;
#pragma unroll 1
  for (int row = block * threads + threadIdx.x; row < early_rows(args); row += (gridDim.x - 1) * threads) {
    const int token = row / args.kv_heads, sequence = token / keys;
    const Range slots = slots_of(args.params, sequence);
    if (const int slot = slots.end - 1 - token % keys; slot >= slots.begin)
      prefetch_entry(args, sequence, slot, row % args.kv_heads);
  }
}

}  // namespace attnmux::portable
