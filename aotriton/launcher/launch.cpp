// Turns a call into launches of Triton images: the grid, the workspaces, and the cutting and splitting of sums.
#include <algorithm>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <utility>

#include "common/jvp.h"
#include "driver.h"
#include "features.h"
#include "images.h"
#include "stage.h"

namespace attnmux {
namespace aotriton {
namespace {

constexpr int64_t kCachedBytes = 16 << 20;  // of the inputs that the heads running together walk over

// NVIDIA's matrix units round toward zero as they accumulate (see common/sums/long_sum.cuh), and a plain fp32 sum
// drifts too. So a launch sums about this many terms, and the launches' sums are added with rounding to nearest.
// Forward's headroom (aotriton/kernels/forward.py) counts on these limits.
int longest_sum(ElementType element) {
  return element == ElementType::BFloat16 ? 1 << 17 : element == ElementType::Float16 ? 1 << 14 : 1 << 13;
}

// A launch of a staged forward takes fewer, so that a box has enough tiles of queries to fill the GPU.
constexpr int kLongestStagedSum = 2048;

constexpr int kResidentThreads = 256;  // that a multiprocessor holds, at these kernels' registers

// Splits begin on whole steps and whole cells of a mask. The fewest terms of one take longer than the merge's launch.
constexpr int kSplitAlignment = 128, kMostSplits = 128, kMostQuerySplits = 32;
int fewest_split_terms(ElementType element) { return element == ElementType::Float32 ? 128 : 512; }
constexpr int kMergedRows = 16384;  // in the time that those terms take

bool has_features(const ForwardParams& params) { return params.features.feature_set() != FeatureSet::Plain; }

// Sinks show in backward only as a wish for the deltas.
bool has_features(const BackwardParams& params) { return has_features(params.forward) || params.deltas != nullptr; }

Arguments arguments_of(const ForwardParams& params) {
  Arguments arguments{};
  arguments.query = params.query;
  arguments.key = params.key;
  arguments.value = params.value;
  arguments.out = params.out;
  const Band& band = params.band;
  const int heads = params.query.heads, group = heads / params.key.heads;
  arguments.call = {params.stats, nullptr,     heads,        group,       band.queries,
                    band.keys,    band.lowest, band.highest, params.scale};
  return arguments;
}

int heads_together(int64_t heads, int64_t bytes_per_head) {
  int count = 1;
  while (heads % (2 * count) == 0 && 2 * count * bytes_per_head <= kCachedBytes) count *= 2;
  return count;
}

// The launches of one attention kernel.
class Pass {
 public:
  Pass(const Image& image, const ForwardParams& params)
      : image_(image), longest_(image.kernel == "staged_forward" ? kLongestStagedSum : longest_sum(params.element)) {
    const bool is_forward =
        image.kernel.ends_with("forward") || image.kernel == "merge_splits" || image.kernel == "jvp";
    const bool owns_queries = is_forward || image.kernel == "query_gradient";
    const Band& band = params.band;
    const int head_dim = params.query.width, value_dim = params.value.width;
    const int width = is_forward ? value_dim : owns_queries ? head_dim : std::max(head_dim, value_dim);
    length_ = owns_queries ? band.keys : band.queries;
    members_ = owns_queries ? 1 : params.query.heads / params.key.heads;
    const int64_t heads = int64_t(params.query.batch) * (params.query.heads / members_);

    const Packing& packing = params.features.packing;
    const bool is_packed = params.features.is_packed();
    const int owned = owns_queries ? band.queries : band.keys;
    grid_.tiles = is_packed ? owned / image.rows + packing.sequences + 2 : ceil_div(owned, image.rows);
    grid_.parts = ceil_div(width, image.columns);
    const int element_bytes = params.element == ElementType::Float32 ? 4 : 2;
    bytes_per_head_ = int64_t(members_) * length_ * (head_dim + value_dim) * element_bytes;
    grid_.heads_together = heads_together(heads, bytes_per_head_);
    programs_ = heads * grid_.tiles * grid_.parts;
    merged_rows_ = heads * owned * grid_.parts;

    const int64_t reach =
        is_packed ? int64_t(packing.window.left) + packing.window.right : int64_t(band.highest) - band.lowest;
    terms_ = std::max<int64_t>(std::min<int64_t>(length_, reach + 1), 1);
    positions_at_once_ = terms_ > longest_ ? longest_ : length_;
    members_at_once_ = std::clamp(longest_ / terms_, 1, members_);
    const int sums = image.kernel == "key_value_gradients" || image.kernel == "jvp" ? 2 : 1;
    splits_ = {1, positions_at_once_, 1, members_at_once_, 0, heads * grid_.parts * owned * (sums * image.columns + 4)};
  }

  // Shares the keys of forward among enough programs to fill the GPU. Returns whether that takes more than one.
  bool split_keys(const ForwardParams& params, int device) {
    const Band& band = params.band;
    const Range seen = params.features.is_packed() ? Range{0, length_} : band.keys_seen_by(0, band.queries);
    const int first = seen.begin / kSplitAlignment * kSplitAlignment, end = seen.end;
    const int most = std::min((end - first) / fewest_split_terms(params.element), kMostSplits);
    if (most < 2) return false;
    const int wanted = std::min<int64_t>(resident_programs(device) / programs_, most);
    if (wanted < 2) return false;
    const int64_t spared = int64_t(end - first) * (wanted - 1) / wanted;
    if (merged_rows_ * fewest_split_terms(params.element) > spared * kMergedRows) return false;
    const int share = ceil_div(ceil_div(end - first, wanted), kSplitAlignment) * kSplitAlignment;
    splits_.length = std::min(share, longest_);
    splits_.count = std::min(ceil_div(end - first, splits_.length), wanted);
    first_ = first, length_ = end, positions_at_once_ = splits_.count * splits_.length;
    return true;
  }

  // The same for a tile of keys, by its heads and then by its queries. Two waves even out tiles of unequal length.
  void split_queries(const ForwardParams& params, int device) {
    const int64_t most = int64_t(members_) * terms_ / fewest_split_terms(params.element);
    if (most < 2 || params.features.is_packed()) return;
    const int wanted = std::min<int64_t>({2 * resident_programs(device) / programs_, most, kMostQuerySplits});
    if (wanted < 2) return;
    const int most_runs = std::max(wanted / members_, 1);
    const int run = ceil_div(ceil_div(length_, most_runs), kSplitAlignment) * kSplitAlignment;
    splits_.length = terms_ > longest_ ? std::min(run, longest_) : run;
    splits_.runs = std::min(ceil_div(length_, splits_.length), most_runs);
    splits_.heads = std::clamp(longest_ / std::min(terms_, splits_.length), 1, ceil_div(members_, wanted));
    const int head_shares = std::min(ceil_div(members_, splits_.heads), wanted);
    splits_.count = splits_.runs * head_shares;
    positions_at_once_ = splits_.runs * splits_.length, members_at_once_ = head_shares * splits_.heads;
  }

  // Follows `run`, with one launch if that was split by queries.
  void gather(Arguments arguments, const Launch& launch) const {
    if (splits_.count == 1) return;
    arguments.grid = grid_;
    arguments.splits = splits_;
    arguments.splits.gathered = std::exchange(arguments.splits.count, 1);
    arguments.chunk = {arguments.chunk.carry, -1, 0, 0, 0, 0};
    image_.launch(arguments, programs_, launch);
  }

  size_t carry_bytes() const { return is_carried() ? splits_.count * splits_.carry_stride * sizeof(float) : 0; }

  // One launch, on what the splits of `forward` have left.
  void merge(const Pass& forward, Arguments arguments, const Launch& launch) const {
    arguments.grid = grid_;
    arguments.splits = forward.splits_;
    arguments.chunk.begin = forward.first_;
    image_.launch(arguments, programs_, launch);
  }

  int most_positions() const { return std::min(positions_at_once_, length_ - first_); }  // in one launch

  void run(Arguments arguments, const Launch& launch, const ForwardStage* stage = nullptr) const {
    arguments.grid = grid_;
    arguments.splits = splits_;
    auto& chunk = arguments.chunk;
    chunk.index = is_carried() ? 0 : -1;
    for (chunk.first_head = 0; chunk.first_head < members_; chunk.first_head = chunk.end_head) {
      chunk.end_head = std::min(chunk.first_head + members_at_once_, members_);
      for (chunk.begin = first_; chunk.begin < length_; chunk.begin = chunk.end, ++chunk.index) {
        chunk.end = std::min(chunk.begin + positions_at_once_, length_);
        if (stage != nullptr) {
          stage->run(arguments, launch, [&] { launch_box(arguments, launch); });
        } else {
          image_.launch(arguments, programs_, launch, splits_.count);
        }
      }
    }
  }

 private:
  void launch_box(Arguments& arguments, const Launch& launch) const {
    const auto& box = arguments.stage;
    arguments.grid = {0,
                      box.query_tiles,
                      grid_.parts,
                      heads_together(box.heads, bytes_per_head_),
                      box.first_head,
                      box.first_query_tile};
    image_.launch(arguments, int64_t(box.heads) * box.query_tiles * grid_.parts, launch, splits_.count);
  }

  int resident_programs(int device) const {
    return driver::multiprocessors(device) * std::max(kResidentThreads / image_.threads, 1);
  }

  bool is_carried() const { return positions_at_once_ < length_ || members_at_once_ < members_ || splits_.count > 1; }

  const Image& image_;
  const int longest_;  // sum
  decltype(Arguments::grid) grid_{};
  int64_t programs_, merged_rows_, bytes_per_head_;
  int first_ = 0, length_, members_;  // a program sums from the first position up to the length, in that many heads
  int terms_;                         // of a row, in a head
  int positions_at_once_, members_at_once_;
  decltype(Arguments::splits) splits_;
};

// Passes run in turn, so they share it.
void allocate_carry(std::initializer_list<size_t> needs, Arguments& arguments, const Launch& launch) {
  if (const size_t bytes = std::max(needs)) arguments.chunk.carry = static_cast<float*>(launch.allocate(bytes));
}

void allocate_handover(const BackwardParams& params, Arguments& arguments, const Launch& launch) {
  auto& handover = arguments.handover;
  const TensorView& query = params.forward.query;
  const int64_t heads = int64_t(query.batch) * query.heads;
  if (has_features(params)) {
    handover.stride = query.length;
    handover.deltas = params.deltas;
    if (!params.deltas) handover.deltas = static_cast<float*>(launch.allocate(heads * query.length * sizeof(float)));
    return;
  }
  handover.stride = ceil_div(query.length, 4) * 4;
  const size_t per_query = heads * handover.stride;
  const size_t flag_bytes = int64_t(query.batch) * params.forward.key.heads * sizeof(int);
  handover.deltas = static_cast<float*>(launch.allocate(2 * per_query * sizeof(float) + flag_bytes));
  handover.biases = handover.deltas + per_query;
  handover.is_huge = reinterpret_cast<int*>(handover.biases + per_query);
  if (!launch.is_rehearsal()) driver::clear(handover.is_huge, flag_bytes, launch.stream);
}

}  // namespace
}  // namespace aotriton

void run_forward(const ForwardParams& params, const Launch& launch) {
  using namespace aotriton;
  driver::bind_thread(launch.device);
  const ImageSet image_set = find_image_set(params, has_features(params), launch.device);
  Arguments arguments = arguments_of(params);
  const Image* scores = forward_stage_scores(image_set, params, launch.device);
  const Image& image = image_set.at(scores != nullptr ? "staged_forward" : "forward");
  Pass forward(image, params);
  const bool is_split = forward.split_keys(params, launch.device);
  allocate_carry({forward.carry_bytes()}, arguments, launch);
  std::optional<ForwardStage> stage;
  if (scores != nullptr) stage.emplace(*scores, params, forward.most_positions(), arguments, launch);
  prepare_features(image_set, params, arguments, launch);
  forward.run(arguments, launch, stage ? &*stage : nullptr);
  if (is_split) Pass(image_set.at("merge_splits", image.columns), params).merge(forward, arguments, launch);
}

void run_jvp(const JvpParams& params, const Launch& launch) {
  using namespace aotriton;
  driver::bind_thread(launch.device);
  Arguments arguments = arguments_of(params.forward);
  arguments.tangents = {params.tangent_query, params.tangent_key, params.tangent_value, params.tangent_out,
                        params.tangent_lse};
  const Pass jvp(find_image_set(params.forward, false, launch.device).at("jvp"), params.forward);
  allocate_carry({jvp.carry_bytes()}, arguments, launch);
  jvp.run(arguments, launch);
}

// Always deterministic, since each gradient element is summed in a fixed order.
void run_backward(const BackwardParams& params, const Launch& launch) {
  using namespace aotriton;
  driver::bind_thread(launch.device);
  if (params.grad_mask_parts != 0 && params.grad_mask_parts != params.forward.query.batch)
    throw std::invalid_argument("attnmux: aotriton needs a part of grad_mask for each batch entry");
  const ImageSet image_set = find_image_set(params.forward, has_features(params), launch.device);
  Arguments arguments = arguments_of(params.forward);
  arguments.grad_out = params.grad_out;
  arguments.grad_query = params.grad_query;
  arguments.grad_key = params.grad_key;
  arguments.grad_value = params.grad_value;
  arguments.call.grad_lse = params.grad_lse;
  allocate_handover(params, arguments, launch);
  if (has_staged_backward(image_set, params.forward))
    return run_staged_backward(image_set, find_image_set(params.forward, false, launch.device), params, arguments,
                               launch);

  const Image* both = image_set.find("key_value_gradients");
  const Pass queries(image_set.at("query_gradient"), params.forward);
  Pass keys(both ? *both : image_set.at("key_gradient"), params.forward);
  Pass values(both ? *both : image_set.at("value_gradient"), params.forward);
  for (Pass* pass : {&keys, &values}) pass->split_queries(params.forward, launch.device);
  allocate_carry({queries.carry_bytes(), keys.carry_bytes(), values.carry_bytes()}, arguments, launch);
  prepare_features(image_set, params.forward, arguments, launch);
  const bool sums_mask_gradient =
      params.grad_mask.data != nullptr && !take_mask_gradient_from_scores(params, arguments, launch);
  queries.run(arguments, launch);
  if (sums_mask_gradient) fill_mask_gradient(image_set, params.grad_mask, arguments, launch);

  list_mask_by_keys(image_set, arguments, launch);
  keys.run(arguments, launch);
  keys.gather(arguments, launch);
  if (both) return;
  values.run(arguments, launch);
  values.gather(arguments, launch);
}

}  // namespace attnmux
