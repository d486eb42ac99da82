// The host's plan for a decode call: how the keys are shared out, and who merges the pieces.
#pragma once

#include <bit>
#include <cmath>
#include <stdexcept>

#include "common/host.h"
#include "portable/decode/schedule.cuh"

namespace attnmux::portable {

// Many small blocks fit a multiprocessor, so the merge is one wave however many tasks were cut.
constexpr int kMergeThreads = 128, kMergeBlocks = 8;
constexpr int kShortCapacity = 256;       // cutting so few keys gains less than the merge costs
constexpr int kShortDenseCapacity = 768;  // up to which tasks that are alike gain nothing from uneven shares
// Chunks of pieces for each thread of the last block. Beyond this, the merge kernel is faster.
constexpr int kMostMergedByThread = 24;

// What the plan needs to know of an instance.
struct DecodeGrid {
  int threads, rows, step_keys, step_bytes, steps_ahead, blocks;
};

// The tasks and KV heads that the merge kernel looks at.
inline int merge_lines(const DecodeArguments& args) {
  return (args.lists_by_sequence ? args.params.batch.sequences : args.teams / larger(args.splits, 1)) * args.kv_heads;
}

// Returns whether each task is merged by its last block.
inline bool plan_merge(DecodeArguments& args, int64_t most_tasks, const DecodeGrid& grid, int multiprocessors) {
  const int pieces = args.splits > 0 ? int(args.splits) : ceil_div(args.teams, args.params.batch.sequences);
  const int chunks = args.tile_rows * args.chunks;
  const int likely_most = args.splits > 0 ? pieces : smaller(2 * pieces + 1, args.teams);
  const bool is_by_last = args.is_plain && chunks * likely_most <= kMostMergedByThread * grid.threads;
  // More lanes shorten a merge until its threads are all in use. A team that began no task ends its blocks at once.
  const int lines = std::min<int64_t>(merge_lines(args), most_tasks * args.kv_heads);
  const int wave = multiprocessors * kMergeBlocks;
  const int most_blocks = is_by_last ? 1 : larger(larger(wave / merge_lines(args), smaller(wave / lines, 16)), 1);
  const int threads =
      is_by_last ? grid.threads : smaller(wave * kMergeThreads / 2 / lines, most_blocks * kMergeThreads);
  int lanes = 1;
  while (lanes < 32 && 2 * lanes <= pieces && 2 * lanes * chunks <= threads) lanes *= 2;
  args.merge_lanes = lanes;
  args.merge_blocks = smaller(ceil_div(chunks * lanes, kMergeThreads), most_blocks);
  return is_by_last;
}

// Chooses the teams, and the splits if every task is to have as many.
inline int64_t share_out(DecodeArguments& args, int64_t most_tasks, const DecodeGrid& grid, int multiprocessors) {
  const Cache& cache = args.params.cache;
  const int places = multiprocessors * grid.blocks, steps = ceil_div(cache.capacity, grid.step_keys);
  // One wave if that leaves few places empty, and else so many that the last one matters little.
  int64_t teams = places % cache.heads <= places / 4 ? places / cache.heads : ceil_div(4 * places, cache.heads);
  teams = std::min(teams, ceil_div<int64_t>(most_tasks * (steps + kTaskCost), kLeastShare));
  const auto nearly_divides = [&](int64_t count) { return count >= most_tasks && count % most_tasks <= count / 8; };

  // Tasks that are alike are better cut where no team gets the ends of two, or not at all if they fill their waves.
  if (cache.lengths.data == nullptr || most_tasks == 1) {
    // One block keeps a multiprocessor's share of the memory busy, if it can read far ahead and has little to compute.
    const bool is_light = args.is_plain && grid.steps_ahead > 1;
    const int64_t lone_teams = multiprocessors / cache.heads, last_wave = (most_tasks * cache.heads - 1) % places + 1;
    const bool are_lone = is_light && nearly_divides(lone_teams) && lone_teams * cache.heads >= multiprocessors * 7 / 8;
    if (are_lone || nearly_divides(teams)) {
      args.splits = std::min<int64_t>((are_lone ? lone_teams : teams) / most_tasks, ceil_div(steps, kLeastShare));
    } else if (most_tasks > teams && last_wave >= places * 3 / 4) {
      args.splits = 1;
    } else if (cache.capacity <= kShortDenseCapacity) {
      args.splits = std::clamp<int64_t>(lone_teams / most_tasks, 1, ceil_div(steps, kLeastShare));
    }
    if (args.splits > 0) return most_tasks * args.splits;
  }
  // Sequences of one length are then not cut for a few teams more.
  if (nearly_divides(teams)) return teams - teams % most_tasks;
  for (int64_t fewer = teams; fewer >= teams - teams / 16; --fewer) {
    if (most_tasks % fewer == 0) return fewer;
  }
  return teams;
}

inline DecodeArguments describe_decode(const PagedParams& params) {
  const Cache& cache = params.cache;
  DecodeArguments args{describe_paged(params)};
  const bool has_headroom = cache.value.entries.type == Scalar::BFloat16;
  args.headroom = has_headroom ? larger(kHeadroom<BFloat16>, std::bit_width(unsigned(cache.capacity))) : 0;
  args.unshift = std::exp2(args.headroom);
  return args;
}

// By one query.
inline int64_t most_keys_seen(const PagedParams& params) {
  const Window& window = params.window;
  const int right = window.bottom_right ? smaller(window.right, params.batch.tokens - 1) : window.right;
  return std::min<int64_t>(params.cache.capacity, int64_t(window.left) + right + 1);
}

// Completes what `describe_decode` gave, once the instance is chosen.
inline void plan_decode(DecodeArguments& args, const DecodeGrid& grid, const Launch& launch) {
  const PagedParams& params = args.params;
  const Batch& batch = params.batch;
  const Cache& cache = params.cache;
  args.splits = params.partitions.count;
  if (args.splits == 0 && most_keys_seen(params) <= kShortCapacity) args.splits = 1;

  const bool is_packed = batch.offsets.data != nullptr;
  const int64_t rows = int64_t(batch.tokens) * args.group;
  const int64_t most_tasks = is_packed ? std::min<int64_t>(rows / grid.rows + batch.sequences,
                                                           batch.tokens * ceil_div<int64_t>(args.group, grid.rows))
                                       : ceil_div<int64_t>(rows, grid.rows) * batch.sequences;
  const int multiprocessors = device_facts(launch.device).multiprocessors;
  const int64_t teams = args.splits > 0 ? most_tasks * args.splits : share_out(args, most_tasks, grid, multiprocessors);
  if (teams * cache.heads > INT_MAX / 2) {
    throw std::invalid_argument("attnmux: too many sequences, heads and splits for one call");
  }
  args.teams = teams;
  args.brief_steps = kBriefBytes / grid.step_bytes / (teams * cache.heads);
  // More in flight than the memory needs only lengthens its queues, in which each new piece then waits. But blocks
  // that take one partition each spend so long starting that they need the more.
  args.reads_far_ahead = teams * cache.heads <= multiprocessors || params.partitions.count > 0;
  const bool has_task_a_sequence = !is_packed && rows <= grid.rows;
  args.lists_by_sequence = args.splits == 0 && has_task_a_sequence && batch.sequences <= teams;
  args.is_regular = args.splits > 0 && has_task_a_sequence && params.partitions.count == 0;
  args.tile_rows = std::min<int64_t>(rows, grid.rows);
  args.chunks = ceil_div(cache.value.width, 8);
  if (args.splits == 1 || teams == 1) return;

  const int64_t all_rows = is_packed ? rows : rows * batch.sequences;
  const size_t places = cache.heads * (args.splits == 0 ? 2 * teams * args.tile_rows : all_rows * args.splits);
  args.piece_sums = static_cast<float*>(launch.allocate(places * args.chunks * 8 * sizeof(float)));
  args.piece_softmax = static_cast<Softmax*>(launch.allocate(places * sizeof(Softmax)));
  if (plan_merge(args, most_tasks, grid, multiprocessors)) {
    args.arrivals = zeroed_counters(teams * cache.heads, launch);
  } else if (!args.is_regular) {
    args.cut_tasks = static_cast<CutTask*>(launch.allocate(teams * sizeof(CutTask)));
  }
}

}  // namespace attnmux::portable
