// The private ops that attnmux/backends/_torch/second_pass.py puts round our kernels, in the namespace ATTNMUX_OPS.
#include "binding/call_scope.h"
#include "binding/registration.h"
#include "binding/serving/arrays.h"

namespace attnmux::binding {
namespace {

portable::MarkedRows marked_rows(const Arrays& arrays, const Tensor& values, const Tensor& marks) {
  STD_TORCH_CHECK(values.dim() == 4 && marks.scalar_type() == torch::headeronly::ScalarType::Int,
                  "attnmux: the values must be 4-D, and their marks int32");
  const auto sizes = values.sizes();
  const int batch = sizes[0], heads = sizes[1], length = sizes[2], width = count_of(sizes[3]);
  count_of(values.numel() / width);
  return {batch,
          heads,
          length,
          width,
          arrays.of("values", values, Holds::Floats, {batch, heads, length, width}),
          arrays.of("marks", marks, Holds::Indices, {batch, heads, length})};
}

void mark_unsound(Tensor values, Tensor stats, double huge_offset, Tensor marks, Tensor any) {
  const Arrays arrays(values);
  const portable::MarkedRows rows = marked_rows(arrays, values, marks);
  const portable::MarkParams params{
      rows, arrays.of("stats", stats, Holds::Fp32, {rows.batch, rows.heads, rows.length, 2}), float(huge_offset),
      reinterpret_cast<int*>(arrays.of("any", any, Holds::Indices, {1}).data)};
  portable::run_mark_unsound(params, CallScope(values).launch());
}

void copy_marked(Tensor values, Tensor marks, Tensor source) {
  const Arrays arrays(values);
  const portable::MarkedRows rows = marked_rows(arrays, values, marks);
  const auto from = arrays.of("source", source, Holds::Floats, {rows.batch, rows.heads, rows.length, rows.width});
  portable::run_copy_marked(rows, from, CallScope(values).launch());
}

}  // namespace

ATTNMUX_FRAGMENT(ATTNMUX_OPS, library) {
  library.def("mark_unsound(Tensor values, Tensor stats, float huge_offset, Tensor(a!) marks, Tensor(b!) any) -> ()");
  library.def("copy_marked(Tensor(a!) values, Tensor marks, Tensor source) -> ()");
}

ATTNMUX_FRAGMENT_IMPL(ATTNMUX_OPS, CUDA, library) {
  library.impl("mark_unsound", TORCH_BOX(&mark_unsound));
  library.impl("copy_marked", TORCH_BOX(&copy_marked));
}

}  // namespace attnmux::binding
