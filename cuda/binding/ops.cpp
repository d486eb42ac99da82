// The two private ops of a native library, in the namespace ATTNMUX_OPS. They fill tensors that Python allocated.
// Python has validated the call; the checks here only keep a wrong direct call from leaving a buffer.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "binding/call_scope.h"
#include "binding/operand.h"

namespace attnmux::binding {
namespace {

using torch::headeronly::ScalarType;
using Shape = std::initializer_list<int64_t>;

constexpr int64_t kSizeLimit = int64_t(1) << 30;

void expect(const char* name, const Tensor& tensor, Shape shape, ScalarType dtype, int device) {
  const auto sizes = tensor.sizes();
  STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()) && tensor.scalar_type() == dtype &&
                      tensor.is_cuda() && tensor.get_device_index() == device,
                  "attnmux: the shape, dtype or device of ", name, " does not fit the other tensors");
}

// The sizes that every tensor of a call must agree on.
struct Dimensions {
  int64_t batch, heads, kv_heads, queries, keys, head_dim, value_dim;
  ScalarType dtype;
  int device;

  static Dimensions of(const Tensor& query, const Tensor& value) {
    STD_TORCH_CHECK(query.dim() == 4 && value.dim() == 4 && query.numel() > 0 && value.numel() > 0,
                    "attnmux: query and value must be 4-D and not empty");
    const auto q = query.sizes(), v = value.sizes();
    const Dimensions self{q[0], q[1], v[1], q[2], v[2], q[3], v[3], query.scalar_type(), query.get_device_index()};
    STD_TORCH_CHECK(
        self.dtype == ScalarType::BFloat16 || self.dtype == ScalarType::Half || self.dtype == ScalarType::Float,
        "attnmux: query must be bfloat16, float16 or float32");
    STD_TORCH_CHECK(self.heads % self.kv_heads == 0, "attnmux: the KV heads must divide the query heads");
    // Tiles are counted in 32 bits, and none is shorter than 16.
    const int64_t length = std::max(self.queries, self.keys);
    STD_TORCH_CHECK(length < kSizeLimit && self.batch * self.heads * ceil_div<int64_t>(length, 16) < 2 * kSizeLimit,
                    "attnmux: too many heads or tokens for one call");
    return self;
  }

  void expect_queries(const char* name, const Tensor& tensor, int64_t width) const {
    expect(name, tensor, {batch, heads, queries, width}, dtype, device);
  }

  void expect_keys(const char* name, const Tensor& tensor, int64_t width) const {
    expect(name, tensor, {batch, kv_heads, keys, width}, dtype, device);
  }

  void expect_forward(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& out) const {
    expect_queries("query", query, head_dim);
    expect_keys("key", key, head_dim);
    expect_keys("value", value, value_dim);
    expect_queries("out", out, value_dim);
  }

  RowStats* row_stats(const Tensor& stats) const {
    expect("stats", stats, {batch, heads, queries, 2}, ScalarType::Float, device);
    void* data = stats.data_ptr();
    STD_TORCH_CHECK(stats.is_contiguous() && reinterpret_cast<uintptr_t>(data) % alignof(RowStats) == 0,
                    "attnmux: stats must be contiguous and aligned");
    return static_cast<RowStats*>(data);
  }

  ElementType element() const {
    if (dtype == ScalarType::Float) return ElementType::Float32;
    return dtype == ScalarType::Half ? ElementType::Float16 : ElementType::BFloat16;
  }
};

// With one query that sees every key, the heads of a GQA group can stand in for queries and share one tile.
void pack_heads_as_queries(ForwardParams& params) {
  const int group = params.query.heads / params.key.heads;
  if (params.band.queries != 1 || group == 1 || !params.band.is_full()) return;
  for (TensorView* tensor : {&params.query, &params.out}) {
    tensor->row_stride = tensor->head_stride;
    tensor->length = group;
    tensor->head_stride *= group;
    tensor->heads /= group;
  }
  params.band = Band::around_diagonal(group, params.band.keys, -1, -1, false);
}

void forward(Tensor query, Tensor key, Tensor value, Tensor out, std::optional<Tensor> stats, double scale,
             int64_t left, int64_t right, bool bottom_right) {
  const Dimensions dims = Dimensions::of(query, value);
  dims.expect_forward(query, key, value, out);
  RowStats* row_stats = stats ? dims.row_stats(*stats) : nullptr;

  CallScope scope(query);
  const Operand q = Operand::input(query), k = Operand::input(key), v = Operand::input(value), o = Operand::output(out);
  const Band band = Band::around_diagonal(dims.queries, dims.keys, left, right, bottom_right);
  ForwardParams params{dims.element(), q.view(), k.view(), v.view(), o.view(), row_stats, band, float(scale)};
  pack_heads_as_queries(params);
  run_forward(params, scope.launch());
  o.write_back();
}

void backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor stats,
              std::optional<Tensor> grad_lse, Tensor grad_query, Tensor grad_key, Tensor grad_value, double scale,
              int64_t left, int64_t right, bool bottom_right, bool deterministic) {
  const Dimensions dims = Dimensions::of(query, value);
  dims.expect_forward(query, key, value, out);
  dims.expect_queries("grad_out", grad_out, dims.value_dim);
  dims.expect_queries("grad_query", grad_query, dims.head_dim);
  dims.expect_keys("grad_key", grad_key, dims.head_dim);
  dims.expect_keys("grad_value", grad_value, dims.value_dim);
  if (grad_lse) expect("grad_lse", *grad_lse, {dims.batch, dims.heads, dims.queries}, ScalarType::Float, dims.device);

  CallScope scope(query);
  if (!stats.is_contiguous()) stats = torch::stable::contiguous(stats);
  if (grad_lse && !grad_lse->is_contiguous()) grad_lse = torch::stable::contiguous(*grad_lse);
  const Operand q = Operand::input(query), k = Operand::input(key), v = Operand::input(value);
  const Operand o = Operand::input(out), d_o = Operand::input(grad_out);
  const Operand dq = Operand::output(grad_query), dk = Operand::output(grad_key), dv = Operand::output(grad_value);
  const Band band = Band::around_diagonal(dims.queries, dims.keys, left, right, bottom_right);
  const ForwardParams params{dims.element(),        q.view(), k.view(),    v.view(), o.view(),
                             dims.row_stats(stats), band,     float(scale)};
  const float* lse_gradient = grad_lse ? static_cast<const float*>(grad_lse->data_ptr()) : nullptr;
  run_backward({params, d_o.view(), dq.view(), dk.view(), dv.view(), lse_gradient, deterministic}, scope.launch());
  for (const Operand* gradient : {&dq, &dk, &dv}) gradient->write_back();
}

}  // namespace

// One more level of macro, so that ATTNMUX_OPS expands before torch turns it into a string.
#define ATTNMUX_LIBRARY(name, library) STABLE_TORCH_LIBRARY(name, library)
#define ATTNMUX_LIBRARY_IMPL(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)

ATTNMUX_LIBRARY(ATTNMUX_OPS, library) {
  library.def(
      "forward(Tensor query, Tensor key, Tensor value, Tensor(a!) out, Tensor(b!)? stats, float scale, int left, "
      "int right, bool bottom_right) -> ()");
  library.def(
      "backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor stats, Tensor? grad_lse, "
      "Tensor(a!) grad_query, Tensor(b!) grad_key, Tensor(c!) grad_value, float scale, int left, int right, "
      "bool bottom_right, bool deterministic) -> ()");
}

ATTNMUX_LIBRARY_IMPL(ATTNMUX_OPS, CUDA, library) {
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("backward", TORCH_BOX(&backward));
}

}  // namespace attnmux::binding
