// Who takes which keys in the decode kernel.
//
// A row is one query of one head. A task is a tile of the rows that share a KV head, in one sequence. Tasks are laid
// end to end, each as long as its cost, and cut into equal shares, one for each team. A team is one block for each KV
// head, so that neighbouring heads are read together. The part of a task in one share is a piece. The equal shares
// are FlashMLA's schedule.
//
// A task costs its steps of keys and kTaskCost more, read from the lengths on the device, or in a packed batch nothing
// if it has no key. With a fixed number of splits it costs that number and a share is 1, so how a task is cut depends
// on nothing but its own sequence.
#pragma once

#include "portable/decode/arguments.h"
#include "portable/serving/indices.cuh"

namespace attnmux::portable {

constexpr int kTaskCost = 2, kLeastShare = 2;  // in steps
constexpr int kStepCost = 8;  // shares are rounded to a fraction of a step, or the last would fall far short

struct Piece {
  CutTask task;
  int number;            // among the task's pieces
  bool is_brief;         // the call's whole stream, judged by this block's part
  bool has_other_tiles;  // its sequence
  Range slots;           // of its keys; the end is negative if the sequence's length is bad
  int first_diagonal;    // the slot on the diagonal of the sequence's first query
  int length;
};

template <typename Tiles>
class DecodeSchedule {
  static constexpr int kRows = Tiles::kTileRows, kStepKeys = Tiles::kStepKeys;

 public:
  // Every warp works out the same.
  __device__ __forceinline__ DecodeSchedule(const DecodeArguments& args, int team) : args_(args), team_(team) {
    if (args.is_regular) {
      sequence_ = team / args.splits;
      return;
    }
    if (Tiles::kIsPlain && Tiles::kMayBePacked && args.splits == 1 && take_own_token()) return;
    // The offsets are checked afterwards, when they are in the cache.
#pragma unroll 1
    for (bool is_sure = false; !is_sure;) {
      find_share();
      is_sure = offsets_ == Offsets::Bad || (offsets_ = judge_offsets(args.params.batch)) != Offsets::Bad;
    }
  }

  __device__ __forceinline__ Offsets offsets() const { return offsets_; }

  // Sequences with queries and no key are in no share.
  __device__ __forceinline__ bool has_left_keyless() const { return has_left_keyless_; }

  __device__ __forceinline__ bool next(Piece& piece) {
    if (args_.is_regular) return sequence_ >= 0 && take_regular(piece);
    while (position_ < end_ && sequence_ < args_.params.batch.sequences) {
      const Sequence sequence = read(sequence_);
      const int64_t offset = position_ - sequence_start_;
      if (offset < sequence.cost()) {
        const int rank = sequence.tiles == 1 ? 0 : uint64_t(offset) / unsigned(sequence.tile_cost);
        const int begin = offset - int64_t(rank) * sequence.tile_cost;
        const int end = begin + smaller(sequence.tile_cost - begin, narrowed(end_ - position_));
        position_ += end - begin;
        // Short and long tiles alternate, since each is charged for the middle one.
        if (cut(piece, sequence, rank % 2 ? sequence.tiles - 1 - rank / 2 : rank / 2, {begin, end})) return true;
      } else {
        sequence_start_ += sequence.cost();
        ++sequence_;
      }
    }
    return false;
  }

 private:
  struct Sequence {
    Range tokens, slots;
    int rows, first_diagonal, tiles, tile_cost;

    __device__ __forceinline__ int64_t cost() const { return int64_t(tiles) * tile_cost; }
  };

  static __device__ __forceinline__ int narrowed(int64_t count) { return count < kCountLimit ? count : kCountLimit; }

  template <typename Move>
  static __device__ __forceinline__ int64_t move_wide(int64_t value, Move move) {
    return int64_t(move(int(value >> 32))) << 32 | uint32_t(move(int(value)));
  }

  __device__ __forceinline__ int first_diagonal_of(const Sequence& sequence) const {
    return args_.params.window.bottom_right ? sequence.slots.end - sequence.tokens.size() : sequence.slots.begin;
  }

  __device__ __forceinline__ Sequence read(int index) const {
    const PagedParams& params = args_.params;
    Sequence sequence{tokens_of(params.batch, index, offsets_ == Offsets::Bad), slots_of(params, index)};
    sequence.rows = sequence.tokens.size() * args_.group;
    sequence.first_diagonal = first_diagonal_of(sequence);
    sequence.tiles = Tiles::kMayBePacked ? ceil_div<unsigned>(sequence.rows, kRows) : 1;
    sequence.tile_cost = args_.splits;
    if (args_.splits == 0)
      sequence.tile_cost =
          (slots_seen(sequence, (sequence.tiles - 1) / 2).blocks(kStepKeys).size() + kTaskCost) * kStepCost;
    if (Tiles::kMayBePacked && args_.splits == 0 && params.batch.sequences > 1 && sequence.slots.size() == 0)
      sequence.tile_cost = 0;
    return sequence;
  }

  __device__ __forceinline__ Range slots_seen(const Sequence& sequence, int tile) const {
    int first = 0, last = sequence.tokens.size() - 1;
    if (sequence.tiles > 1) {
      first = tile * kRows / args_.group;
      last = smaller((tile * kRows + kRows - 1) / args_.group, last);
    }
    return {larger(sequence.first_diagonal + first - args_.params.window.left, sequence.slots.begin),
            smaller(sequence.first_diagonal + last + args_.params.window.right + 1, sequence.slots.end)};
  }

  __device__ __forceinline__ void take_share(int64_t total) {
    const int64_t even = args_.splits ? 1 : ceil_div<uint64_t>(total, args_.teams);
    const int64_t share = args_.splits || even > kLeastShare * kStepCost ? even : kLeastShare * kStepCost;
    share_ = narrowed(share);
    position_ = team_ * share;
    end_ = position_ + share < total ? position_ + share : total;
  }

  __device__ __forceinline__ void find_share() {
    const PagedParams& params = args_.params;
    const bool are_alike =
        params.batch.offsets.data == nullptr && (args_.splits || params.cache.lengths.data == nullptr);
    if (!are_alike && params.batch.sequences > 1) return search();
    const int64_t cost = read(0).cost();
    take_share(cost * params.batch.sequences);
    sequence_ = params.batch.sequences == 1 ? 0 : uint64_t(position_) / uint64_t(cost);
    sequence_start_ = sequence_ * cost;
  }

  // Spares uncut tasks the search, if the batch is decodes followed by empty sequences, as an engine's usually is.
  __device__ __forceinline__ bool take_own_token() {
    const Batch& batch = args_.params.batch;
    if (batch.offsets.data == nullptr) return false;
    const int decodes = arch::uniform(offset_at(batch, batch.sequences));
    bool is_other = decodes < 0;
#pragma unroll 4
    for (int entry = arch::lane_index(); entry <= batch.sequences; entry += arch::kWarpSize)
      is_other |= offset_at(batch, entry) != smaller(entry, decodes);
    if (arch::any_lane(is_other)) return false;
    sequence_start_ = position_ = sequence_ = team_, end_ = smaller(team_ + 1, decodes);
    offsets_ = decodes < batch.tokens ? Offsets::Partial : Offsets::Complete;
    return true;
  }

  // Finds the sequence where the share begins. Each lane sums a run of sequences, and the search goes on in one run.
  __device__ __forceinline__ void search() {
    const int lane = arch::lane_index(), sequences = args_.params.batch.sequences;
    sequence_ = 0, sequence_start_ = 0;
    for (int count = sequences, level = 0; level == 0 || count > 1; ++level) {
      const int run = ceil_div(count, arch::kWarpSize), end = smaller(sequence_ + count, sequences);
      int64_t total = 0, before = 0;
      bool is_keyless = false;
#pragma unroll 1
      for (int i = sequence_ + lane * run; i < smaller(sequence_ + (lane + 1) * run, end); ++i) {
        const Sequence sequence = read(i);
        total += sequence.cost(), is_keyless |= sequence.tile_cost == 0 && sequence.rows > 0;
      }
      if constexpr (Tiles::kMayBePacked) has_left_keyless_ |= arch::any_lane(is_keyless);
#pragma unroll 1
      for (int bit = 1; bit < arch::kWarpSize; bit *= 2) {
        const int64_t other = move_wide(total, [bit](int word) { return arch::shuffle_xor(word, bit); });
        before += lane & bit ? other : 0;
        total += other;
      }
      if (level == 0) take_share(move_wide(total, arch::uniform));
      const int last = over_lanes<arch::kWarpSize>(sequence_start_ + before <= position_ ? lane : 0, larger);
      sequence_ += arch::uniform(last) * run;
      sequence_start_ += move_wide(from_lane(before, last), arch::uniform);
      count = run;
    }
  }

  // Short calls are mostly latency, so this way to a piece has no division and no search.
  __device__ __forceinline__ bool take_regular(Piece& piece) {
    Sequence sequence{{0, args_.params.batch.tokens}, slots_of(args_.params, sequence_), args_.tile_rows};
    sequence.first_diagonal = first_diagonal_of(sequence), sequence.tiles = 1;
    piece.task = args_.regular_task(sequence_);
    piece.number = team_ - piece.task.team;
    const Range seen = slots_seen(sequence, 0);
    describe(piece, sequence, seen, split_of(seen, piece.number));
    sequence_ = -1;
    return true;
  }

  // Describes the piece that has this part of a task's cost. False if nobody waits for it.
  __device__ __forceinline__ bool cut(Piece& piece, const Sequence& sequence, int tile, Range part) const {
    const Range seen = slots_seen(sequence, tile), steps = seen.blocks(kStepKeys);
    const auto slot_at = [&](int cost) {
      return (steps.begin + int(float(cost) / float(sequence.tile_cost) * float(steps.size()))) * kStepKeys;
    };
    Range slots{slot_at(part.begin), slot_at(part.end)};
    const int number = ceil_div<unsigned>(part.begin, share_);
    int pieces = number + 1 + ceil_div<unsigned>(sequence.tile_cost - part.end, share_);
    const int most_partitions = args_.params.partitions.count;
    if (most_partitions > 0) {
      pieces = clamped(ceil_div(seen.end, Partitions::kKeys), 1, most_partitions);
      slots = {part.begin * Partitions::kKeys, part.end == pieces ? seen.end : part.end * Partitions::kKeys};
      if (part.begin >= pieces) return false;
    } else if (args_.splits > 0) {
      slots = split_of(seen, part.begin);
    }
    const auto same = arch::uniform;
    const int rows = smaller(sequence.rows - tile * kRows, kRows);
    piece.number = same(number);
    piece.task = {same(pieces), team_ - piece.number, sequence_, same(sequence.tokens.begin), same(tile * kRows),
                  same(rows)};
    describe(piece, sequence, seen, slots);
    return true;
  }

  __device__ __forceinline__ Range split_of(Range seen, int number) const {
    const Range steps = seen.blocks(kStepKeys);
    const int each = (steps.size() + args_.splits - 1) / args_.splits, first = steps.begin + number * each;
    return {first * kStepKeys, (first + each) * kStepKeys};
  }

  // Completes a piece that has its task and its number.
  __device__ __forceinline__ void describe(Piece& piece, const Sequence& sequence, Range seen, Range slots) const {
    const auto same = arch::uniform;
    piece.slots = {same(larger(slots.begin, seen.begin)), same(smaller(slots.end, seen.end))};
    piece.is_brief = same(larger(share_ / kStepCost, piece.slots.size() / kStepKeys)) <= args_.brief_steps;
    piece.has_other_tiles = same(sequence.tiles) > 1;
    piece.first_diagonal = same(sequence.first_diagonal);
    piece.length = same(sequence.slots.end);
  }

  const DecodeArguments& args_;
  const int team_;
  int64_t position_ = 0, end_ = 0, sequence_start_ = 0;
  int sequence_, share_ = 1;
  Offsets offsets_ = Offsets::Complete;
  bool has_left_keyless_ = false;
};

}  // namespace attnmux::portable
