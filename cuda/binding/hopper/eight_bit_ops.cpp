// The private op of the 8-bit forward, for dense and packed tensors. It fills those that Python allocated.
#include "binding/features.h"
#include "binding/registration.h"
#include "hopper/eight_bit/params.h"

namespace attnmux::binding {
namespace {

// With `is_fp8`, the query, key and value are views that have the dtype of `out`, and so half their width.
int64_t eight_bit(Tensor query, Tensor key, Tensor value, Tensor out, OptionalTensor stats, double scale, int64_t band,
                  OptionalTensor sinks, double softcap, OptionalTensor query_offsets, OptionalTensor key_offsets,
                  OptionalTensor mailbox, bool is_fp8, OptionalTensor score_scales, double score_factor,
                  OptionalTensor value_scales, double value_factor, OptionalTensor workspace) {
  const Window window = read_window(band);
  const Dimensions dims = Dimensions::of(query, value);
  STD_TORCH_CHECK(dims.dtype != ScalarType::Float, "attnmux: the 8-bit kernels need bfloat16 or float16");
  dims.expect_queries("query", query, dims.head_dim);
  dims.expect_keys("key", key, dims.head_dim);
  dims.expect_keys("value", value, dims.value_dim);
  dims.expect_queries("out", out, dims.value_dim << is_fp8);
  hopper::EightBitParams params{{}, is_fp8, {{}, float(score_factor)}, {{}, float(value_factor)}};
  ForwardParams& forward = params.forward;
  forward.stats = stats ? dims.row_stats(*stats) : nullptr;
  const OptionalTensor none;
  forward.features = read_features(
      dims, window,
      {none, none, none, none, sinks, none, query_offsets, key_offsets, mailbox, false, false, 0, softcap});
  const int64_t sequences = query_offsets ? forward.features.packing.sequences : dims.batch;
  const auto of_kv_heads = [&](const OptionalTensor& scales) {
    return scales ? read_head_values("a scale", dims, *scales, sequences, dims.kv_heads) : HeadValues{};
  };
  params.score_scales.of_head = of_kv_heads(score_scales), params.value_scales.of_head = of_kv_heads(value_scales);

  const CallScope scope(query, workspace);
  const Operand q = Operand::input(query, scope), k = Operand::input(key, scope), v = Operand::input(value, scope);
  const Operand o = Operand::output(out, scope);
  forward.element = dims.element();
  forward.query = q.view(), forward.key = k.view(), forward.value = v.view(), forward.out = o.view();
  forward.band = Band::of(dims.queries, dims.keys, window);
  forward.scale = scale;
  hopper::run_eight_bit(params, scope.launch());
  o.write_back();
  return scope.workspace_bytes();
}

}  // namespace

ATTNMUX_FRAGMENT(ATTNMUX_OPS, library) {
  library.def(
      "eight_bit(Tensor query, Tensor key, Tensor value, Tensor(a!) out, Tensor(b!)? stats, float scale, int band, "
      "Tensor? sinks, float softcap, Tensor? query_offsets, Tensor? key_offsets, "
      "Tensor? mailbox, bool is_fp8, Tensor? score_scales, float score_factor, Tensor? value_scales, "
      "float value_factor" ATTNMUX_WORKSPACE);
}

ATTNMUX_FRAGMENT_IMPL(ATTNMUX_OPS, CUDA, library) { library.impl("eight_bit", TORCH_BOX(&eight_bit)); }

}  // namespace attnmux::binding
