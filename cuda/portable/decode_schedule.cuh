// Who takes which keys in the decode kernel.
//
// A row is one query of one head. A task is a tile of the rows that share a KV head, in one sequence. Tasks are laid
// end to end, each as long as its cost, and cut into equal shares, one for each team. A team is one block for each KV
// head, so that neighbouring heads are read together. The part of a task in one share is a piece.
//
// A task costs its steps of keys and one more, read from the lengths on the device. With a fixed number of splits it
// costs that number and a share is 1, so where a task is cut depends on nothing but its own sequence.
#pragma once

#include "portable/arrays.cuh"

namespace attnmux::portable {

constexpr int kLeastShare = 2;
constexpr int kBriefSteps = 24;  // for every block: a few times the size of L2 in all

// A task that was cut, as the team with its first piece leaves it for the merge. The other pieces are the next teams'.
struct CutTask {
  int pieces;  // below 2 there is nothing to merge
  int team, sequence, first_token, first_row, rows;
};

// What a piece leaves of one row, beside its sums of values.
struct alignas(8) Softmax {
  float largest, total;
};

// How a cache's rows lie in memory.
enum class Layout {
  Rows,       // in aligned runs of 16 bytes along the width
  Columns,    // in such runs along the slots of a page; for values only
  Scattered,  // in any other way
};

struct DecodeArguments {
  DecodeParams params;
  Layout key_layout, value_layout;
  int64_t key_run_stride, value_run_stride;  // for Layout::Rows
  int group;                                 // query heads for each KV head
  int teams;
  int splits;              // 0 for equal shares
  int tile_rows;           // the most that a task has
  CutTask* cut_tasks;      // for each team; null if no task can be cut
  bool lists_by_sequence;  // `cut_tasks` is for each sequence instead, since those are fewer and each is one task
  Softmax* piece_softmax;
  float* piece_sums;
  int piece_width;

  // Where a piece of a cut task leaves a row. With equal shares, a team has a place for each end of its share.
  __device__ __forceinline__ int64_t place_of(const CutTask& task, int kv_head, int row, int piece) const {
    if (splits == 0)
      return (int64_t(2 * (task.team + piece) + (piece == 0)) * params.cache.heads + kv_head) * tile_rows + row;
    const int64_t sequence_tokens = params.batch.offsets.data == nullptr ? task.sequence * params.batch.tokens : 0;
    const int64_t first = ((sequence_tokens + task.first_token) * group + task.first_row + row) * params.cache.heads;
    return (first + kv_head) * splits + piece;
  }
};

struct Piece {
  CutTask task;
  int number;          // among the task's pieces; only the first knows their count
  bool is_whole;       // it is the only one
  bool is_brief;       // and so is all that the block reads
  Range slots;         // of its keys
  int first_diagonal;  // the slot on the diagonal of the sequence's first query
  int length;
};

template <int kRows, int kStepKeys>
class DecodeSchedule {
 public:
  // Every warp works out the same.
  __device__ __forceinline__ DecodeSchedule(const DecodeArguments& args, int team) : args_(args), team_(team) {
    const DecodeParams& params = args.params;
    const bool are_alike = params.batch.offsets.data == nullptr && params.gathered == nullptr &&
                           (args.splits || params.cache.lengths.data == nullptr);
    if (are_alike || params.batch.sequences == 1) {
      const int64_t cost = read(0).cost();
      take_share(cost * params.batch.sequences);
      sequence_ = params.batch.sequences == 1 ? 0 : uint64_t(position_) / uint64_t(cost);
      sequence_start_ = sequence_ * cost;
    } else {
      search();
    }
  }

  __device__ __forceinline__ bool next(Piece& piece) {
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

  __device__ __forceinline__ Sequence read(int index) const {
    const DecodeParams& params = args_.params;
    Sequence sequence{tokens_of(params.batch, index), slots_of(params, index)};
    const Range& slots = sequence.slots;
    if (params.gathered != nullptr && params.gathered[index + 1] > params.gathered[index]) sequence.tokens = {0, 0};
    sequence.rows = sequence.tokens.size() * args_.group;
    sequence.first_diagonal = params.bottom_right ? slots.end - sequence.tokens.size() : slots.begin;
    sequence.tiles = ceil_div<unsigned>(sequence.rows, kRows);
    sequence.tile_cost = args_.splits;
    if (args_.splits == 0)
      sequence.tile_cost = slots_seen(sequence, (sequence.tiles - 1) / 2).blocks(kStepKeys).size() + 1;
    return sequence;
  }

  __device__ __forceinline__ Range slots_seen(const Sequence& sequence, int tile) const {
    int first = 0, last = sequence.tokens.size() - 1;
    if (sequence.tiles > 1) {
      first = unsigned(tile * kRows) / args_.group;
      last = smaller(unsigned(tile * kRows + kRows - 1) / args_.group, last);
    }
    return {larger(sequence.first_diagonal + first - args_.params.left, sequence.slots.begin),
            smaller(sequence.first_diagonal + last + args_.params.right + 1, sequence.slots.end)};
  }

  __device__ __forceinline__ void take_share(int64_t total) {
    const int64_t even = args_.splits ? 1 : ceil_div<uint64_t>(total, args_.teams);
    const int64_t share = args_.splits || even > kLeastShare ? even : kLeastShare;
    share_ = narrowed(share);
    position_ = team_ * share;
    end_ = position_ + share < total ? position_ + share : total;
  }

  // Finds the sequence where the share begins. Each lane sums a run of sequences, and the search goes on in one run.
  __device__ __forceinline__ void search() {
    const int lane = arch::lane_index(), sequences = args_.params.batch.sequences;
    sequence_ = 0, sequence_start_ = 0;
    for (int count = sequences, level = 0; level == 0 || count > 1; ++level) {
      const int run = ceil_div(count, arch::kWarpSize), end = smaller(sequence_ + count, sequences);
      int64_t total = 0, before = 0;
#pragma unroll 1
      for (int i = sequence_ + lane * run; i < smaller(sequence_ + (lane + 1) * run, end); ++i) total += read(i).cost();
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

  // Describes the piece that has this part of a task's cost. False if nobody waits for it.
  __device__ __forceinline__ bool cut(Piece& piece, const Sequence& sequence, int tile, Range part) const {
    const Range seen = slots_seen(sequence, tile), steps = seen.blocks(kStepKeys);
    const auto slot_at = [&](int cost) {
      return (steps.begin + int(float(cost) / float(sequence.tile_cost) * float(steps.size()))) * kStepKeys;
    };
    Range slots{slot_at(part.begin), slot_at(part.end)};
    int pieces = 1 + ceil_div<unsigned>(sequence.tile_cost - part.end, share_);
    if (const int most = args_.params.partitions.count; most > 0) {
      pieces = clamped(ceil_div(seen.end, Partitions::kKeys), 1, most);
      slots = {part.begin * Partitions::kKeys, part.end == pieces ? seen.end : part.end * Partitions::kKeys};
      if (part.begin >= pieces) return false;
    }
    const auto same = arch::uniform;
    const int rows = smaller(sequence.rows - tile * kRows, kRows);
    piece.number = same(ceil_div<unsigned>(part.begin, share_));
    piece.task = {same(pieces), team_ - piece.number, sequence_, same(sequence.tokens.begin), same(tile * kRows),
                  same(rows)};
    piece.is_whole = piece.number == 0 && piece.task.pieces == 1;
    piece.slots = {same(larger(slots.begin, seen.begin)), same(smaller(slots.end, seen.end))};
    piece.is_brief = same(larger(share_, piece.slots.size() / kStepKeys)) <= kBriefSteps;
    piece.first_diagonal = same(sequence.first_diagonal);
    piece.length = same(sequence.slots.end);
    return true;
  }

  const DecodeArguments& args_;
  const int team_;
  int64_t position_, end_, sequence_start_;
  int sequence_, share_;
};

}  // namespace attnmux::portable
