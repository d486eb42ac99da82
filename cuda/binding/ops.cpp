// The private attention ops of a native library, in the namespace ATTNMUX_OPS. They fill tensors that Python allocated.
// Plain calls, packed or not, have ops of their own, because every argument costs host time.
#include <torch/csrc/stable/ops.h>

#include <climits>

#include "binding/call_scope.h"
#include "binding/features.h"
#include "binding/registration.h"

namespace attnmux::binding {
namespace {

// With one query that sees every key, the heads of a GQA group can stand in for queries and share one tile.
void pack_heads_as_queries(ForwardParams& params) {
  const int group = params.query.heads / params.key.heads;
  if (params.band.queries != 1 || group == 1 || !params.band.is_full()) return;
  Features& features = params.features;
  MaskView& mask = features.mask;
  const bool needs_places = features.slopes.data || features.distances.data || features.sinks || features.dropout.state;
  if (needs_places || features.is_packed() || mask.is_tile_mask() || mask.head_stride > INT_MAX) return;
  mask.query_stride = mask.head_stride;
  mask.head_stride *= group;
  for (TensorView* tensor : {&params.query, &params.out}) {
    tensor->row_stride = tensor->head_stride;
    tensor->length = group;
    tensor->head_stride *= group;
    tensor->heads /= group;
  }
  params.band = Band::of(group, params.band.keys, Window::of(-1, -1, false));
}

struct ForwardCall {
  const Tensor &query, &key, &value, &out;
  const OptionalTensor& stats;
  double scale;
  Window window;
  const OptionalTensor& workspace;
};

int64_t launch(const ForwardCall& call, const FeatureArguments* features) {
  const Dimensions dims = Dimensions::of(call.query, call.value);
  dims.expect_forward(call.query, call.key, call.value, call.out);
  ForwardParams params{};
  params.stats = call.stats ? dims.row_stats(*call.stats) : nullptr;
  if (features != nullptr) params.features = read_features(dims, call.window, *features);

  const CallScope scope(call.query, call.workspace);
  const Operand q = Operand::input(call.query, scope), k = Operand::input(call.key, scope),
                v = Operand::input(call.value, scope);
  const Operand o = Operand::output(call.out, scope);
  params.element = dims.element();
  params.query = q.view(), params.key = k.view(), params.value = v.view(), params.out = o.view();
  params.band = Band::of(dims.queries, dims.keys, call.window);
  params.scale = call.scale;
  pack_heads_as_queries(params);
  run_forward(params, scope.launch());
  o.write_back();
  return scope.workspace_bytes();
}

int64_t forward(Tensor query, Tensor key, Tensor value, Tensor out, OptionalTensor stats, double scale, int64_t band,
                OptionalTensor workspace) {
  return launch({query, key, value, out, stats, scale, read_window(band), workspace}, nullptr);
}

int64_t forward_with_features(Tensor query, Tensor key, Tensor value, Tensor out, OptionalTensor stats, double scale,
                              int64_t band, OptionalTensor mask, OptionalTensor tile_bits, OptionalTensor distances,
                              OptionalTensor slopes, OptionalTensor sinks, OptionalTensor rng_state,
                              OptionalTensor query_offsets, OptionalTensor key_offsets, OptionalTensor mailbox,
                              bool skips_outside, bool finds_max_logit, double dropout_p, double softcap,
                              OptionalTensor workspace) {
  const FeatureArguments features{mask,          tile_bits,   distances, slopes,        sinks,           rng_state,
                                  query_offsets, key_offsets, mailbox,   skips_outside, finds_max_logit, dropout_p,
                                  softcap};
  return launch({query, key, value, out, stats, scale, read_window(band), workspace}, &features);
}

int64_t forward_packed(Tensor query, Tensor key, Tensor value, Tensor out, OptionalTensor stats, double scale,
                       int64_t band, Tensor query_offsets, Tensor key_offsets, Tensor mailbox,
                       OptionalTensor workspace) {
  return forward_with_features(std::move(query), std::move(key), std::move(value), std::move(out), std::move(stats),
                               scale, band, {}, {}, {}, {}, {}, {}, std::move(query_offsets), std::move(key_offsets),
                               std::move(mailbox), false, false, 0, 0, std::move(workspace));
}

struct BackwardCall {
  const Tensor &grad_out, &query, &key, &value, &out, &stats;
  const OptionalTensor& grad_lse;
  const Tensor &grad_query, &grad_key, &grad_value;
  double scale;
  Window window;
  bool deterministic;
  const OptionalTensor& workspace;
};

// A gradient that has the mask's dtype and broadcasts to the batch is the whole sum. Any other holds partial sums.
void read_mask_gradient(Dimensions dims, const Tensor& gradient, BackwardParams& params) {
  const MaskView& mask = params.forward.features.mask;
  const int64_t batch = dims.batch, entries = gradient.dim() == 4 ? gradient.size(0) : 1;
  dims.batch = entries;
  params.grad_mask = read_mask(dims, gradient);
  if (params.grad_mask.type == mask.type && (entries == 1 || entries == batch)) return;
  STD_TORCH_CHECK(
      params.grad_mask.type == MaskType::Float32 && mask.batch_stride == 0 && entries > 1 && entries <= batch,
      "attnmux: grad_mask must have its mask's dtype, or be float32 parts of a mask that the batch shares");
  params.grad_mask_parts = entries;
}

int64_t launch(const BackwardCall& call, const FeatureArguments* features, const OptionalTensor& deltas,
               const OptionalTensor& grad_mask) {
  expect_built(built::kBackward, true, "backward");
  const Dimensions dims = Dimensions::of(call.query, call.value);
  dims.expect_forward(call.query, call.key, call.value, call.out);
  dims.expect_queries("grad_out", call.grad_out, dims.value_dim);
  dims.expect_queries("grad_query", call.grad_query, dims.head_dim);
  dims.expect_keys("grad_key", call.grad_key, dims.head_dim);
  dims.expect_keys("grad_value", call.grad_value, dims.value_dim);
  BackwardParams params{};
  ForwardParams& forward = params.forward;
  forward.stats = dims.row_stats(call.stats);
  if (call.grad_lse) params.grad_lse = dims.per_query("grad_lse", *call.grad_lse);
  if (deltas) params.deltas = dims.per_query("deltas", *deltas);
  if (features != nullptr) forward.features = read_features(dims, call.window, *features);
  if (grad_mask && forward.features.distances.data != nullptr) {
    STD_TORCH_CHECK(deltas && grad_mask->is_contiguous(), "attnmux: grad_mask needs deltas, and must be contiguous");
    const int64_t diagonals = count_tile_diagonals(dims.queries, dims.keys);
    expect("grad_mask", *grad_mask, {dims.batch, dims.heads, diagonals, 2 * kDistanceTile}, ScalarType::Float,
           dims.device);
    params.grad_distances = static_cast<float*>(grad_mask->data_ptr());
  } else if (grad_mask) {
    STD_TORCH_CHECK(deltas && forward.features.mask.is_float(), "attnmux: grad_mask needs deltas and a float mask");
    read_mask_gradient(dims, *grad_mask, params);
  }

  const CallScope scope(call.query, call.workspace);
  const Operand q = Operand::input(call.query, scope), k = Operand::input(call.key, scope),
                v = Operand::input(call.value, scope);
  const Operand o = Operand::input(call.out, scope), d_o = Operand::input(call.grad_out, scope);
  const Operand dq = Operand::output(call.grad_query, scope), dk = Operand::output(call.grad_key, scope);
  const Operand dv = Operand::output(call.grad_value, scope);
  forward.element = dims.element();
  forward.query = q.view(), forward.key = k.view(), forward.value = v.view(), forward.out = o.view();
  forward.band = Band::of(dims.queries, dims.keys, call.window);
  forward.scale = call.scale;
  params.grad_out = d_o.view();
  params.grad_query = dq.view(), params.grad_key = dk.view(), params.grad_value = dv.view();
  params.deterministic = call.deterministic;
  run_backward(params, scope.launch());
  for (const Operand* gradient : {&dq, &dk, &dv}) gradient->write_back();
  return scope.workspace_bytes();
}

int64_t backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor stats,
                 OptionalTensor grad_lse, Tensor grad_query, Tensor grad_key, Tensor grad_value, double scale,
                 int64_t band, bool deterministic, OptionalTensor workspace) {
  return launch({grad_out, query, key, value, out, stats, grad_lse, grad_query, grad_key, grad_value, scale,
                 read_window(band), deterministic, workspace},
                nullptr, std::nullopt, std::nullopt);
}

int64_t backward_with_features(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor stats,
                               OptionalTensor grad_lse, Tensor grad_query, Tensor grad_key, Tensor grad_value,
                               double scale, int64_t band, bool deterministic, OptionalTensor mask,
                               OptionalTensor tile_bits, OptionalTensor distances, OptionalTensor slopes,
                               OptionalTensor sinks, OptionalTensor rng_state, OptionalTensor query_offsets,
                               OptionalTensor key_offsets, OptionalTensor mailbox, bool skips_outside,
                               bool finds_max_logit, double dropout_p, double softcap, OptionalTensor deltas,
                               OptionalTensor grad_mask, OptionalTensor workspace) {
  const FeatureArguments features{mask,          tile_bits,   distances, slopes,        sinks,           rng_state,
                                  query_offsets, key_offsets, mailbox,   skips_outside, finds_max_logit, dropout_p,
                                  softcap};
  return launch({grad_out, query, key, value, out, stats, grad_lse, grad_query, grad_key, grad_value, scale,
                 read_window(band), deterministic, workspace},
                &features, deltas, grad_mask);
}

}  // namespace

#define ATTNMUX_FORWARD_ARGUMENTS \
  "Tensor query, Tensor key, Tensor value, Tensor(a!) out, Tensor(b!)? stats, float scale, int band"
#define ATTNMUX_BACKWARD_ARGUMENTS                                                                        \
  "Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor stats, Tensor? grad_lse, " \
  "Tensor(a!) grad_query, Tensor(b!) grad_key, Tensor(c!) grad_value, float scale, int band, bool deterministic"
#define ATTNMUX_FEATURE_ARGUMENTS                                                                            \
  ", Tensor? mask, Tensor? tile_bits, Tensor? distances, Tensor? slopes, Tensor? sinks, Tensor? rng_state, " \
  "Tensor? query_offsets, Tensor? key_offsets, Tensor? mailbox, bool skips_outside, bool finds_max_logit, "  \
  "float dropout_p, float softcap"

ATTNMUX_FRAGMENT(ATTNMUX_OPS, library) {
  library.def("forward(" ATTNMUX_FORWARD_ARGUMENTS ATTNMUX_WORKSPACE);
  library.def("forward_with_features(" ATTNMUX_FORWARD_ARGUMENTS ATTNMUX_FEATURE_ARGUMENTS ATTNMUX_WORKSPACE);
  library.def("forward_packed(" ATTNMUX_FORWARD_ARGUMENTS
              ", Tensor query_offsets, Tensor key_offsets, Tensor mailbox" ATTNMUX_WORKSPACE);
  library.def("backward(" ATTNMUX_BACKWARD_ARGUMENTS ATTNMUX_WORKSPACE);
  library.def("backward_with_features(" ATTNMUX_BACKWARD_ARGUMENTS ATTNMUX_FEATURE_ARGUMENTS
              ", Tensor(d!)? deltas, Tensor(e!)? grad_mask" ATTNMUX_WORKSPACE);
}

ATTNMUX_FRAGMENT_IMPL(ATTNMUX_OPS, CUDA, library) {
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("forward_with_features", TORCH_BOX(&forward_with_features));
  library.impl("forward_packed", TORCH_BOX(&forward_packed));
  library.impl("backward", TORCH_BOX(&backward));
  library.impl("backward_with_features", TORCH_BOX(&backward_with_features));
}

}  // namespace attnmux::binding
