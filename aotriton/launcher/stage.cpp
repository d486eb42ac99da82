#include "stage.h"

#include <algorithm>

#include "common/masks/mask_table.h"
#include "driver.h"
#include "features.h"

namespace attnmux::aotriton {
namespace {

constexpr int64_t kStageBytes = 128 << 20;

// A program of products sums a line of tiles. Short lines in many heads keep more of them busy than long ones in few.
constexpr int kShortLine = 16, kLongestLine = 64;

// The size of the fewest equal pieces that do not pass `most`.
int piece_size(int length, int64_t most) {
  return ceil_div(length, ceil_div<int>(length, std::clamp<int64_t>(most, 1, length)));
}

int64_t tile_bytes(const Image& scores) { return int64_t(scores.rows) * scores.step * sizeof(float); }

Range seen_keys(const Band& band, const Arguments& arguments, int side) {
  return band.keys_seen_by(arguments.stage.first_query_tile * side, arguments.stage.query_tiles * side);
}

void fill_stage(const Image& scores, Arguments& arguments, const Launch& launch) {
  const auto& stage = arguments.stage;
  scores.launch(arguments, int64_t(stage.heads) * stage.query_tiles * stage.key_tiles, launch);
}

// The largest box of a backward pass.
struct Box {
  int heads, query_tiles, key_tiles;  // the heads are whole groups, or part of one

  static Box of(int planes, int group, int query_tiles, int key_tiles, int64_t most_tiles) {
    const int members = piece_size(group, kLongestLine);
    for (int line = std::max(kShortLine, members);; line = std::min(2 * line, kLongestLine)) {
      Box box{members, piece_size(query_tiles, line / members), piece_size(key_tiles, line)};
      const int64_t most_planes = most_tiles / box.tiles();
      if (members == group) box.heads *= piece_size(planes, most_planes);
      if (line == kLongestLine || box.tiles() > most_tiles / 2) return box;
    }
  }

  int64_t tiles() const { return int64_t(heads) * query_tiles * key_tiles; }
};

void launch_products(const Image& products, Arguments& arguments, const Launch& launch) {
  const auto& stage = arguments.stage;
  const int key_width = arguments.key.width, planes = ceil_div(stage.heads, arguments.call.group);
  const int64_t of_queries = int64_t(stage.heads) * stage.query_tiles * ceil_div(key_width, products.columns);
  const int64_t of_keys =
      int64_t(planes) * stage.key_tiles * ceil_div(std::max(key_width, arguments.value.width), products.columns);
  products.launch(arguments, std::max(of_queries, of_keys), launch, 3);
}

}  // namespace

bool has_staged_backward(const ImageSet& image_set, const ForwardParams& params) {
  const Image* fused = image_set.find("query_gradient");
  const bool has_own_tiles = fused != nullptr && fused->most_width > 0;
  return !params.features.is_packed() && !has_own_tiles && image_set.find("stage_scores") != nullptr;
}

const Image* forward_stage_scores(const ImageSet& image_set, const ForwardParams& params, int device) {
  if (params.features.is_packed() || image_set.find("staged_forward") == nullptr) return nullptr;
  const Image &fused = image_set.at("forward"), &scores = image_set.at("stage_scores");
  // A small call takes as long as one program does, whose scores a stage computes side by side.
  const bool is_small = fused.rows == scores.rows && params.band.keys > scores.step &&
                        count_steps(params, scores.rows, scores.step) <= 4 * driver::multiprocessors(device);
  return params.value.width > fused.columns || is_small ? &scores : nullptr;
}

ForwardStage::ForwardStage(const Image& scores, const ForwardParams& params, int most_keys, Arguments& arguments,
                           const Launch& launch)
    : scores_(scores), band_(params.band), heads_(params.query.batch * params.query.heads) {
  const int side = scores.rows, query_tiles = ceil_div(band_.queries, side);
  const int64_t most_tiles = kStageBytes / tile_bytes(scores), reach = int64_t(band_.highest) - band_.lowest;
  const auto key_tiles = [&](int64_t rows) {
    return std::min(ceil_div(most_keys, side) + 0L, rows + reach / side + 2);
  };
  int rows = std::max<int64_t>(kShortLine, most_tiles / heads_ / key_tiles(query_tiles));
  box_query_tiles_ = piece_size(query_tiles, std::min<int64_t>(rows, most_tiles / key_tiles(rows)));
  const int64_t per_head = box_query_tiles_ * key_tiles(box_query_tiles_);
  box_heads_ = piece_size(heads_, most_tiles / per_head);
  arguments.stage.scores = static_cast<float*>(launch.allocate(box_heads_ * per_head * tile_bytes(scores)));
  arguments.stage.is_written = static_cast<uint8_t*>(launch.allocate(box_heads_ * per_head));
}

void ForwardStage::run(Arguments& arguments, const Launch& launch, const std::function<void()>& attend) const {
  auto& stage = arguments.stage;
  const auto& chunk = arguments.chunk;
  const int side = scores_.rows, query_tiles = ceil_div(band_.queries, side);
  for (stage.first_head = 0; stage.first_head < heads_; stage.first_head += box_heads_) {
    stage.heads = std::min(box_heads_, heads_ - stage.first_head);
    for (stage.first_query_tile = 0; stage.first_query_tile < query_tiles; stage.first_query_tile += box_query_tiles_) {
      stage.query_tiles = std::min(box_query_tiles_, query_tiles - stage.first_query_tile);
      const Range seen = seen_keys(band_, arguments, side);
      const Range keys = Range{std::max(seen.begin, chunk.begin), std::min(seen.end, chunk.end)}.blocks(side);
      if (keys.size() == 0 && chunk.index > 0) continue;  // the last chunk that they saw has finished these rows
      stage.first_key_tile = keys.begin, stage.key_tiles = keys.size();
      fill_stage(scores_, arguments, launch);
      attend();
    }
  }
}

void run_staged_backward(const ImageSet& image_set, const ImageSet& plain, const BackwardParams& params,
                         Arguments& arguments, const Launch& launch) {
  const ForwardParams& forward = params.forward;
  const Image &scores = image_set.at("stage_scores"), &deltas = image_set.at("row_deltas");
  const int side = scores.rows, group = arguments.call.group, heads = forward.query.batch * forward.query.heads;
  const int query_tiles = ceil_div(forward.band.queries, side), key_tiles = ceil_div(forward.band.keys, side);
  const bool has_grad_mask = params.grad_mask.data != nullptr;
  const int planes =
      has_grad_mask && forward.features.softcap != 0.f ? 3 : 2;  // a softcap sets dS apart from the mask's
  const Box box = Box::of(heads / group, group, query_tiles, key_tiles, kStageBytes / tile_bytes(scores) / planes);

  auto& stage = arguments.stage;
  const auto new_plane = [&] { return static_cast<float*>(launch.allocate(box.tiles() * tile_bytes(scores))); };
  stage.scores = new_plane(), stage.grad_scores = new_plane();
  stage.grad_biases = planes == 3 ? new_plane() : stage.grad_scores;
  stage.is_written = static_cast<uint8_t*>(launch.allocate(box.tiles()));
  stage.keep_scale = forward.features.dropout.state != nullptr ? forward.features.dropout.keep_scale : 1.f;
  prepare_features(image_set, forward, arguments, launch);
  if (has_grad_mask) clear_mask_gradient(params.grad_mask, arguments, launch);
  arguments.grid = {0, ceil_div(forward.band.queries, deltas.rows), 1, 1, 0, 0};
  deltas.launch(arguments, int64_t(heads) * arguments.grid.tiles, launch);

  for (stage.first_head = 0; stage.first_head < heads; stage.first_head += stage.heads) {
    stage.heads = std::min(box.heads, box.heads < group ? group - stage.first_head % group : heads - stage.first_head);
    for (stage.first_query_tile = 0; stage.first_query_tile < query_tiles; stage.first_query_tile += box.query_tiles) {
      stage.query_tiles = std::min(box.query_tiles, query_tiles - stage.first_query_tile);
      const Range seen = seen_keys(forward.band, arguments, side).blocks(side);
      for (stage.first_key_tile = 0; stage.first_key_tile < key_tiles; stage.first_key_tile += box.key_tiles) {
        stage.key_tiles = std::min(box.key_tiles, key_tiles - stage.first_key_tile);
        // The first box along each axis writes the gradients that the others add to, even if they are zeros.
        const bool is_seen = stage.first_key_tile < seen.end && seen.begin < stage.first_key_tile + stage.key_tiles;
        if (!is_seen && stage.first_query_tile > 0 && stage.first_key_tile > 0) continue;
        fill_stage(scores, arguments, launch);
        launch_products(plain.at("stage_products"), arguments, launch);
        if (has_grad_mask) add_staged_mask_gradient(image_set, arguments, launch);
      }
    }
  }
}

}  // namespace attnmux::aotriton
