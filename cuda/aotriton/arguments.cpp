#include "aotriton/arguments.h"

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
    ATTNMUX_FIELD(handover.deltas), ATTNMUX_FIELD(handover.biases), ATTNMUX_FIELD(handover.is_huge),
    ATTNMUX_FIELD(handover.stride),
    ATTNMUX_FIELD(grid.first_program), ATTNMUX_FIELD(grid.tiles), ATTNMUX_FIELD(grid.parts),
    ATTNMUX_FIELD(grid.heads_together),
    ATTNMUX_FIELD(stretch.carry), ATTNMUX_FIELD(stretch.index), ATTNMUX_FIELD(stretch.begin),
    ATTNMUX_FIELD(stretch.end), ATTNMUX_FIELD(stretch.first_head), ATTNMUX_FIELD(stretch.end_head),
    ATTNMUX_MASK(varied.mask), ATTNMUX_MASK(grad_mask),
    ATTNMUX_FIELD(varied.table.covers), ATTNMUX_FIELD(varied.table.lists), ATTNMUX_FIELD(varied.table.has_zero),
    ATTNMUX_FIELD(varied.table.lowest), ATTNMUX_FIELD(varied.table.heads), ATTNMUX_FIELD(varied.table.query_cells),
    ATTNMUX_FIELD(varied.table.key_cells), ATTNMUX_FIELD(varied.table.squares), ATTNMUX_FIELD(varied.table.cells),
    ATTNMUX_FIELD(varied.packing.query_offsets), ATTNMUX_FIELD(varied.packing.key_offsets),
    ATTNMUX_FIELD(varied.packing.query_bounds), ATTNMUX_FIELD(varied.packing.key_bounds),
    ATTNMUX_FIELD(varied.packing.is_int64), ATTNMUX_FIELD(varied.packing.sequences), ATTNMUX_FIELD(varied.packing.left),
    ATTNMUX_FIELD(varied.packing.right), ATTNMUX_FIELD(varied.packing.bottom_right),
    ATTNMUX_FIELD(varied.packing.mailbox),
    ATTNMUX_FIELD(varied.slopes.data), ATTNMUX_FIELD(varied.slopes.batch_stride),
    ATTNMUX_FIELD(varied.slopes.head_stride),
    ATTNMUX_FIELD(varied.dropout.state), ATTNMUX_FIELD(varied.dropout.threshold),
    ATTNMUX_FIELD(varied.dropout.keep_scale),
    ATTNMUX_FIELD(varied.sinks), ATTNMUX_FIELD(varied.softcap), ATTNMUX_FIELD(varied.inverse_softcap),
    ATTNMUX_FIELD(varied.batch), ATTNMUX_FIELD(varied.diagonal),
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
