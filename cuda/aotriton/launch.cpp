// Turns a call into launches of Triton images: the grid, the workspaces, and the cutting of very long sums.
#include <algorithm>

#include "aotriton/driver.h"
#include "aotriton/images.h"
#include "aotriton/variations.h"

namespace attnmux {
namespace aotriton {
namespace {

constexpr int64_t kCachedBytes = 16 << 20;  // of the inputs that the heads running together walk over

// NVIDIA's matrix units round toward zero as they accumulate (see common/long_sum.cuh), and a plain fp32 sum drifts
// too. So a launch sums about this many terms, and the launches' sums are added with rounding to nearest.
int longest_sum(ElementType element) {
  return element == ElementType::BFloat16 ? 1 << 17 : element == ElementType::Float16 ? 1 << 14 : 1 << 13;
}

bool is_varied(const ForwardParams& params) { return params.variations.flavour() != Flavour::Plain; }

// Sinks show in backward only as a wish for the deltas.
bool is_varied(const BackwardParams& params) { return is_varied(params.forward) || params.deltas != nullptr; }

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

void run(const Image& image, Arguments arguments, ElementType element, const Launch& launch) {
  const auto& call = arguments.call;
  const bool is_forward = image.kernel == "forward", owns_queries = is_forward || image.kernel == "query_gradient";
  const int head_dim = arguments.query.width, value_dim = arguments.value.width;
  const int width = is_forward ? value_dim : owns_queries ? head_dim : std::max(head_dim, value_dim);
  // Each program sums over `length` positions of each of `members` heads.
  const int length = owns_queries ? call.keys : call.queries, members = owns_queries ? 1 : call.group;
  const int64_t heads = int64_t(arguments.query.batch) * (call.heads / members);

  auto& grid = arguments.grid;
  const auto& packing = arguments.varied.packing;
  const bool is_packed = packing.query_bounds != nullptr;
  const int owned = owns_queries ? call.queries : call.keys;
  grid.tiles = is_packed ? owned / image.rows + packing.sequences + 2 : ceil_div(owned, image.rows);
  grid.parts = ceil_div(width, image.columns);
  const int element_bytes = element == ElementType::Float32 ? 4 : 2;
  grid.heads_together = heads_together(heads, int64_t(members) * length * (head_dim + value_dim) * element_bytes);
  const int64_t programs = heads * grid.tiles * grid.parts;

  const int longest = longest_sum(element);
  const int64_t reach = is_packed ? int64_t(packing.left) + packing.right : int64_t(call.highest) - call.lowest;
  const int64_t terms = std::min<int64_t>(length, reach + 1);  // of a row, in a head
  const int positions_at_once = terms > longest ? longest : length;
  const int members_at_once = std::clamp<int64_t>(longest / std::max<int64_t>(terms, 1), 1, members);
  auto& stretch = arguments.stretch;
  stretch.index = -1;
  if (positions_at_once < length || members_at_once < members) {
    const int sums = image.kernel == "key_value_gradients" ? 2 : 1;
    const size_t floats = programs * image.rows * (sums * image.columns + 2);
    stretch.carry = static_cast<float*>(launch.allocate(floats * sizeof(float)));
    stretch.index = 0;
  }
  for (stretch.first_head = 0; stretch.first_head < members; stretch.first_head = stretch.end_head) {
    stretch.end_head = std::min(stretch.first_head + members_at_once, members);
    for (stretch.begin = 0; stretch.begin < length; stretch.begin = stretch.end, ++stretch.index) {
      stretch.end = std::min(stretch.begin + positions_at_once, length);
      image.launch(arguments, programs, launch);
    }
  }
}

void allocate_handover(const BackwardParams& params, Arguments& arguments, const Launch& launch) {
  auto& handover = arguments.handover;
  const TensorView& query = params.forward.query;
  const int64_t heads = int64_t(query.batch) * query.heads;
  if (is_varied(params)) {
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
  const Variant& variant = find_variant(params, is_varied(params), launch.device);
  Arguments arguments = arguments_of(params);
  prepare_variations(variant, params, arguments, launch);
  run(variant.at("forward"), arguments, params.element, launch);
}

// Always deterministic, since each gradient element has one program that sums it.
void run_backward(const BackwardParams& params, const Launch& launch) {
  using namespace aotriton;
  driver::bind_thread(launch.device);
  const Variant& variant = find_variant(params.forward, is_varied(params), launch.device);
  Arguments arguments = arguments_of(params.forward);
  arguments.grad_out = params.grad_out;
  arguments.grad_query = params.grad_query;
  arguments.grad_key = params.grad_key;
  arguments.grad_value = params.grad_value;
  arguments.call.grad_lse = params.grad_lse;

  allocate_handover(params, arguments, launch);
  prepare_variations(variant, params.forward, arguments, launch);
  run(variant.at("query_gradient"), arguments, params.forward.element, launch);
  if (params.grad_mask.data != nullptr) fill_mask_gradient(variant, params.grad_mask, arguments, launch);

  list_mask_by_keys(variant, arguments, launch);
  if (const Image* both = variant.find("key_value_gradients")) {
    run(*both, arguments, params.forward.element, launch);
  } else {
    for (auto kernel : {"key_gradient", "value_gradient"})
      run(variant.at(kernel), arguments, params.forward.element, launch);
  }
}

}  // namespace attnmux
