#include "features.h"

#include <algorithm>
#include <cfloat>
#include <stdexcept>

#include "common/masks/mask_table.h"
#include "driver.h"

namespace attnmux::aotriton {
namespace {

MaskArguments arguments_of(const MaskView& mask) {
  const auto data_if = [&](MaskType type) { return mask.type == type ? mask.data : nullptr; };
  return {data_if(MaskType::Bool), data_if(MaskType::Element), data_if(MaskType::Float32),
          mask.batch_stride,       mask.head_stride,           mask.query_stride,
          mask.key_stride};
}

float lowest_finite(MaskType type, ElementType element) {
  return type != MaskType::Element ? -FLT_MAX : element == ElementType::Float16 ? -65504.f : -0x1.fep127f;
}

// How many pieces of `size` an axis is stored in.
int pieces(int length, int64_t stride, int size = 1) { return stride == 0 ? 1 : ceil_div(length, size); }

int64_t planes_of(const MaskArguments& mask, const Arguments& arguments) {
  return int64_t(pieces(arguments.features.batch, mask.batch_stride)) * pieces(arguments.call.heads, mask.head_stride);
}

// A few cells for each multiprocessor are read where they lie sooner than a table could be made, above all of floats.
// That was measured on Hopper. Elsewhere the self-test's small calls must also try the table.
bool pays_for_table(const ImageSet& image_set, const ForwardParams& params, const Launch& launch) {
  const Image& classify = image_set.at("classify_tiles");
  if (params.band.keys <= classify.step) return false;
  const int64_t most_cells = (params.features.mask.is_float() ? 8 : 2) * driver::multiprocessors(launch.device);
  return !image_set.is_for_hopper || count_steps(params, classify.rows, classify.step) > most_cells;
}

// In fp16 even the lowest value needs a bound on the scores. With few rows for each key, a call takes only as long as
// measuring them would.
bool pays_for_bound(const ForwardParams& params) {
  constexpr int kFewestKeys = 192, kFewestRows = 256;
  if (params.features.mask.type == MaskType::Element && params.element == ElementType::Float16) return true;
  const int64_t fewest_scores = params.element == ElementType::Float32 ? 1 << 22 : 1 << 25;
  const int64_t rows = int64_t(params.band.queries) * (params.query.heads / params.key.heads);
  return params.band.keys >= kFewestKeys && rows >= kFewestRows && count_steps(params, 1, 1) >= fewest_scores;
}

void build_table(const ImageSet& image_set, const ForwardParams& params, Arguments& arguments, const Launch& launch) {
  const MaskView& mask = params.features.mask;
  const Image& classify = image_set.at("classify_tiles");
  auto& table = arguments.features.table;
  table.lowest = lowest_finite(mask.type, params.element);
  table.heads = pieces(params.query.heads, mask.head_stride);
  table.query_cells = pieces(params.band.queries, mask.query_stride, classify.rows);
  table.key_cells = pieces(params.band.keys, mask.key_stride, classify.step);
  const int64_t planes = planes_of(arguments.features.mask, arguments), lines = planes * table.query_cells;
  table.cells = lines * table.key_cells;
  table.covers = static_cast<int*>(launch.allocate(table.cells * sizeof(int)));
  const int64_t most_lines = planes * std::max(table.query_cells, table.key_cells);  // by queries, or later by keys
  table.lists = static_cast<int*>(launch.allocate((2 * table.cells + most_lines) * sizeof(int)));
  if (mask.is_float()) {
    constexpr int kFindings = 5;  // see aotriton/kernels/score_bound.py
    const size_t bytes = kFindings * sizeof(int) + lines * classify.rows;
    int* zeros = static_cast<int*>(launch.allocate(bytes));
    if (!launch.is_rehearsal()) driver::clear(zeros, bytes, launch.stream);
    table.has_zero = reinterpret_cast<uint8_t*>(zeros + kFindings);
    if (pays_for_bound(params)) table.findings = zeros;
  }
  classify.launch(arguments, table.cells, launch);
  if (table.findings != nullptr) {
    Arguments measuring = arguments;
    measuring.features.table.cells = 0;
    const int tiles = ceil_div(std::max(params.band.queries, params.band.keys), classify.rows);
    classify.launch(measuring, int64_t(params.query.batch) * params.query.heads * tiles, launch);
  }
  image_set.at("list_by_queries").launch(arguments, lines, launch);
}

void bound_sequences(const ImageSet& image_set, const Packing& packing, Arguments& arguments, const Launch& launch) {
  const size_t count = 2 * (size_t(packing.sequences) + 3);  // the bounds of one tensor, and their flags
  int* bounds = static_cast<int*>(launch.allocate(2 * count * sizeof(int)));
  const Window& window = packing.window;
  arguments.features.packing = {
      packing.query_offsets, packing.key_offsets, bounds,      bounds + count, packing.mailbox,
      packing.is_int64,      packing.sequences,   window.left, window.right,   window.bottom_right};
  image_set.at("bound_sequences").launch(arguments, 1, launch);
}

}  // namespace

void prepare_features(const ImageSet& image_set, const ForwardParams& params, Arguments& arguments,
                      const Launch& launch) {
  const Features& features = params.features;
  FeatureArguments& filled = arguments.features;
  filled.mask = arguments_of(features.mask);
  filled.slopes = features.slopes;
  filled.dropout = features.dropout;
  filled.sinks = features.sinks;
  filled.softcap = features.softcap;
  filled.inverse_softcap = features.softcap != 0.f ? 1.f / features.softcap : 0.f;
  filled.batch = params.query.batch;
  filled.diagonal = params.band.diagonal;
  if (features.mask.data != nullptr && pays_for_table(image_set, params, launch))
    build_table(image_set, params, arguments, launch);
  if (features.is_packed()) bound_sequences(image_set, features.packing, arguments, launch);
}

void list_mask_by_keys(const ImageSet& image_set, Arguments& arguments, const Launch& launch) {
  const auto& table = arguments.features.table;
  if (table.covers != nullptr) image_set.at("list_by_keys").launch(arguments, table.cells / table.query_cells, launch);
}

void fill_mask_gradient(const ImageSet& image_set, const MaskView& grad_mask, Arguments& arguments,
                        const Launch& launch) {
  const Image& image = image_set.at("mask_gradient");
  arguments.grad_mask = arguments_of(grad_mask);
  const int64_t blocks = int64_t(pieces(arguments.call.queries, grad_mask.query_stride, image.rows)) *
                         pieces(arguments.call.keys, grad_mask.key_stride, image.step);
  image.launch(arguments, planes_of(arguments.grad_mask, arguments) * blocks, launch);
}

void clear_mask_gradient(const MaskView& grad_mask, Arguments& arguments, const Launch& launch) {
  arguments.grad_mask = arguments_of(grad_mask);
  const auto& call = arguments.call;
  const int64_t entries = planes_of(arguments.grad_mask, arguments) * pieces(call.queries, grad_mask.query_stride) *
                          pieces(call.keys, grad_mask.key_stride);
  const int64_t last = (arguments.features.batch - 1) * grad_mask.batch_stride +
                       (call.heads - 1) * grad_mask.head_stride + int64_t(call.queries - 1) * grad_mask.query_stride +
                       (call.keys - 1) * grad_mask.key_stride;
  if (last + 1 != entries) throw std::invalid_argument("attnmux: grad_mask must have no gaps");
  if (!launch.is_rehearsal()) driver::clear(grad_mask.data, entries * sizeof(float), launch.stream);
}

bool take_mask_gradient_from_scores(const BackwardParams& params, Arguments& arguments, const Launch& launch) {
  const MaskView& mask = params.grad_mask;
  const ForwardParams& forward = params.forward;
  const bool is_fp32 = mask.type == MaskType::Float32 || forward.element == ElementType::Float32;
  const bool is_whole =
      planes_of(arguments_of(mask), arguments) == int64_t(forward.query.batch) * forward.query.heads &&
      mask.query_stride != 0 && mask.key_stride != 0;
  if (!is_fp32 || !is_whole || forward.features.softcap != 0.f) return false;
  if (!forward.band.is_full() || arguments.features.table.covers != nullptr)
    clear_mask_gradient(mask, arguments, launch);
  arguments.grad_mask = arguments_of(mask);
  arguments.grad_mask.floats = mask.data;
  return true;
}

void add_staged_mask_gradient(const ImageSet& image_set, Arguments& arguments, const Launch& launch) {
  const MaskArguments& mask = arguments.grad_mask;
  const auto& stage = arguments.stage;
  const int heads = arguments.call.heads;
  const int entries = Range{stage.first_head, stage.first_head + stage.heads}.blocks(heads).size();
  const int64_t planes = int64_t(pieces(entries, mask.batch_stride)) * pieces(heads, mask.head_stride);
  const int64_t blocks = pieces(stage.query_tiles, mask.query_stride) * pieces(stage.key_tiles, mask.key_stride);
  image_set.at("mask_gradient").launch(arguments, planes * blocks, launch);
}

}  // namespace attnmux::aotriton
