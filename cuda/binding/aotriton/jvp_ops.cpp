// Plain forward, with the tangents of its output and its LSE.
#include "binding/dimensions.h"
#include "binding/registration.h"
#include "common/jvp.h"

namespace attnmux::binding {
namespace {

// A kernel reads zeros past a tensor's width, and touches no memory there.
TensorView view_of_tangent(const OptionalTensor& tangent, TensorView primal, const CallScope& scope) {
  if (tangent) return Operand::input(*tangent, scope).view();
  primal.width = 0;
  return primal;
}

int64_t jvp(Tensor query, Tensor key, Tensor value, OptionalTensor tangent_query, OptionalTensor tangent_key,
            OptionalTensor tangent_value, Tensor out, Tensor stats, Tensor tangent_out, Tensor tangent_lse,
            double scale, int64_t band, OptionalTensor workspace) {
  const Dimensions dims = Dimensions::of(query, value);
  dims.expect_forward(query, key, value, out);
  if (tangent_query) dims.expect_queries("tangent_query", *tangent_query, dims.head_dim);
  if (tangent_key) dims.expect_keys("tangent_key", *tangent_key, dims.head_dim);
  if (tangent_value) dims.expect_keys("tangent_value", *tangent_value, dims.value_dim);
  dims.expect_queries("tangent_out", tangent_out, dims.value_dim);
  JvpParams params{};
  ForwardParams& forward = params.forward;
  forward.stats = dims.row_stats(stats);
  params.tangent_lse = dims.per_query("tangent_lse", tangent_lse);

  const CallScope scope(query, workspace);
  const Operand q = Operand::input(query, scope), k = Operand::input(key, scope), v = Operand::input(value, scope);
  const Operand o = Operand::output(out, scope), t_o = Operand::output(tangent_out, scope);
  forward.element = dims.element();
  forward.query = q.view(), forward.key = k.view(), forward.value = v.view(), forward.out = o.view();
  forward.band = Band::of(dims.queries, dims.keys, read_window(band));
  forward.scale = scale;
  params.tangent_query = view_of_tangent(tangent_query, forward.query, scope);
  params.tangent_key = view_of_tangent(tangent_key, forward.key, scope);
  params.tangent_value = view_of_tangent(tangent_value, forward.value, scope);
  params.tangent_out = t_o.view();
  run_jvp(params, scope.launch());
  o.write_back();
  t_o.write_back();
  return scope.workspace_bytes();
}

}  // namespace

ATTNMUX_FRAGMENT(ATTNMUX_OPS, library) {
  library.def(
      "jvp(Tensor query, Tensor key, Tensor value, Tensor? tangent_query, Tensor? tangent_key, Tensor? tangent_value, "
      "Tensor(a!) out, Tensor(b!) stats, Tensor(c!) tangent_out, Tensor(d!) tangent_lse, float scale, int "
      "band" ATTNMUX_WORKSPACE);
}

ATTNMUX_FRAGMENT_IMPL(ATTNMUX_OPS, CUDA, library) { library.impl("jvp", TORCH_BOX(&jvp)); }

}  // namespace attnmux::binding
