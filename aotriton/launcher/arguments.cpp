#include "arguments.h"

#include <map>
#include <sstream>
#include <stdexcept>
#include <type_traits>

namespace attnmux::aotriton {
namespace {

template <typename Value>
std::string type_name() {
  if (std::is_pointer_v<Value>) return "pointer";
  return (std::is_floating_point_v<Value> ? "fp" : "i") + std::to_string(8 * sizeof(Value));
}

#define ATTNMUX_FIELD(path) {#path ":" + type_name<decltype(Arguments{}.path)>(), offsetof(Arguments, path)}
#define ATTNMUX_TENSOR(name)                                                                   \
  ATTNMUX_FIELD(name.data), ATTNMUX_FIELD(name.batch_stride), ATTNMUX_FIELD(name.head_stride), \
      ATTNMUX_FIELD(name.row_stride), ATTNMUX_FIELD(name.width)
#define ATTNMUX_MASK(name)                                                                                 \
  ATTNMUX_FIELD(name.bools), ATTNMUX_FIELD(name.elements), ATTNMUX_FIELD(name.floats),                     \
      ATTNMUX_FIELD(name.batch_stride), ATTNMUX_FIELD(name.head_stride), ATTNMUX_FIELD(name.query_stride), \
      ATTNMUX_FIELD(name.key_stride)

// clang-format off
const std::map<std::string, size_t> kOffsets{
    ATTNMUX_TENSOR(query), ATTNMUX_TENSOR(key), ATTNMUX_TENSOR(value), ATTNMUX_TENSOR(out),
    ATTNMUX_TENSOR(grad_out), ATTNMUX_TENSOR(grad_query), ATTNMUX_TENSOR(grad_key), ATTNMUX_TENSOR(grad_value),
    ATTNMUX_FIELD(call.stats), ATTNMUX_FIELD(call.grad_lse), ATTNMUX_FIELD(call.heads), ATTNMUX_FIELD(call.group),
    ATTNMUX_FIELD(call.queries), ATTNMUX_FIELD(call.keys), ATTNMUX_FIELD(call.lowest), ATTNMUX_FIELD(call.highest),
    ATTNMUX_FIELD(call.scale),
    ATTNMUX_TENSOR(tangents.query), ATTNMUX_TENSOR(tangents.key), ATTNMUX_TENSOR(tangents.value),
    ATTNMUX_TENSOR(tangents.out), ATTNMUX_FIELD(tangents.lse),
    ATTNMUX_FIELD(handover.deltas), ATTNMUX_FIELD(handover.biases), ATTNMUX_FIELD(handover.is_huge),
    ATTNMUX_FIELD(handover.stride),
    ATTNMUX_FIELD(grid.first_program), ATTNMUX_FIELD(grid.tiles), ATTNMUX_FIELD(grid.parts),
    ATTNMUX_FIELD(grid.heads_together), ATTNMUX_FIELD(grid.first_head), ATTNMUX_FIELD(grid.first_tile),
    ATTNMUX_FIELD(stage.scores), ATTNMUX_FIELD(stage.grad_scores), ATTNMUX_FIELD(stage.grad_biases),
    ATTNMUX_FIELD(stage.is_written), ATTNMUX_FIELD(stage.first_head), ATTNMUX_FIELD(stage.heads),
    ATTNMUX_FIELD(stage.first_query_tile), ATTNMUX_FIELD(stage.query_tiles), ATTNMUX_FIELD(stage.first_key_tile),
    ATTNMUX_FIELD(stage.key_tiles), ATTNMUX_FIELD(stage.keep_scale),
    ATTNMUX_FIELD(chunk.carry), ATTNMUX_FIELD(chunk.index), ATTNMUX_FIELD(chunk.begin),
    ATTNMUX_FIELD(chunk.end), ATTNMUX_FIELD(chunk.first_head), ATTNMUX_FIELD(chunk.end_head),
    ATTNMUX_FIELD(splits.count), ATTNMUX_FIELD(splits.length), ATTNMUX_FIELD(splits.runs),
    ATTNMUX_FIELD(splits.heads), ATTNMUX_FIELD(splits.gathered), ATTNMUX_FIELD(splits.carry_stride),
    ATTNMUX_MASK(features.mask), ATTNMUX_MASK(grad_mask),
    ATTNMUX_FIELD(features.table.covers), ATTNMUX_FIELD(features.table.lists), ATTNMUX_FIELD(features.table.has_zero),
    ATTNMUX_FIELD(features.table.lowest), ATTNMUX_FIELD(features.table.heads),
    ATTNMUX_FIELD(features.table.query_cells),
    ATTNMUX_FIELD(features.table.key_cells), ATTNMUX_FIELD(features.table.findings), ATTNMUX_FIELD(features.table.cells),
    ATTNMUX_FIELD(features.packing.query_offsets), ATTNMUX_FIELD(features.packing.key_offsets),
    ATTNMUX_FIELD(features.packing.query_bounds), ATTNMUX_FIELD(features.packing.key_bounds),
    ATTNMUX_FIELD(features.packing.is_int64), ATTNMUX_FIELD(features.packing.sequences),
    ATTNMUX_FIELD(features.packing.left), ATTNMUX_FIELD(features.packing.right),
    ATTNMUX_FIELD(features.packing.bottom_right), ATTNMUX_FIELD(features.packing.mailbox),
    ATTNMUX_FIELD(features.slopes.data), ATTNMUX_FIELD(features.slopes.batch_stride),
    ATTNMUX_FIELD(features.slopes.head_stride),
    ATTNMUX_FIELD(features.dropout.state), ATTNMUX_FIELD(features.dropout.threshold),
    ATTNMUX_FIELD(features.dropout.keep_scale),
    ATTNMUX_FIELD(features.sinks), ATTNMUX_FIELD(features.softcap), ATTNMUX_FIELD(features.inverse_softcap),
    ATTNMUX_FIELD(features.batch), ATTNMUX_FIELD(features.diagonal),
    ATTNMUX_FIELD(global_scratch), ATTNMUX_FIELD(profile_scratch)};
// clang-format on

}  // namespace

std::vector<size_t> argument_offsets(const std::string& layout) {
  std::vector<size_t> offsets;
  std::istringstream words(layout);
  for (std::string word; words >> word;) {
    const auto found = kOffsets.find(word);
    if (found == kOffsets.end()) throw std::invalid_argument("the launcher has no argument " + word);
    offsets.push_back(found->second);
  }
  if (offsets.size() > kMostArguments) throw std::invalid_argument("it has too many arguments");
  return offsets;
}

}  // namespace attnmux::aotriton
