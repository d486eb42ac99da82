// The sizes of a call. Python has validated it; these checks only keep a wrong direct call from leaving a buffer.
#pragma once

#include "binding/operand.h"
#include "binding/window.h"

namespace attnmux::binding {

using torch::headeronly::ScalarType;
using Shape = std::initializer_list<int64_t>;

constexpr int64_t kSizeLimit = int64_t(1) << 30;

template <typename Sizes>
void expect(const char* name, const Tensor& tensor, const Sizes& sizes, Shape shape, ScalarType dtype, int device) {
  STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()) && tensor.scalar_type() == dtype &&
                      tensor.is_cuda() && tensor.get_device_index() == device,
                  "attnmux: the shape, dtype or device of ", name, " does not fit the other tensors");
}

inline void expect(const char* name, const Tensor& tensor, Shape shape, ScalarType dtype, int device) {
  expect(name, tensor, tensor.sizes(), shape, dtype, device);
}

// The sizes that every tensor of a call must agree on.
struct Dimensions {
  int64_t batch, heads, kv_heads, queries, keys, head_dim, value_dim;
  ScalarType dtype;
  int device;

  static Dimensions of(const Tensor& query, const Tensor& value) {
    STD_TORCH_CHECK(query.numel() > 0 && value.numel() > 0, "attnmux: query and value must not be empty");
    const Axes q = as_four_axes(query.sizes()), v = as_four_axes(value.sizes());
    const Dimensions self{q[0], q[1], v[1], q[2], v[2], q[3], v[3], query.scalar_type(), query.get_device_index()};
    STD_TORCH_CHECK(
        self.dtype == ScalarType::BFloat16 || self.dtype == ScalarType::Half || self.dtype == ScalarType::Float,
        "attnmux: query must be bfloat16, float16 or float32");
    expect_built(built::kFp16, self.dtype == ScalarType::Half, "fp16");
    STD_TORCH_CHECK(self.heads % self.kv_heads == 0, "attnmux: the KV heads must divide the query heads");
    // Tiles are counted in 32 bits, and none is shorter than 16.
    const int64_t length = std::max(self.queries, self.keys);
    STD_TORCH_CHECK(length < kSizeLimit && self.batch * self.heads * ceil_div<int64_t>(length, 16) < 2 * kSizeLimit,
                    "attnmux: too many heads or tokens for one call");
    return self;
  }

  void expect_queries(const char* name, const Tensor& tensor, int64_t width) const {
    expect(name, tensor, as_four_axes(tensor.sizes()), {batch, heads, queries, width}, dtype, device);
  }

  void expect_keys(const char* name, const Tensor& tensor, int64_t width) const {
    expect(name, tensor, as_four_axes(tensor.sizes()), {batch, kv_heads, keys, width}, dtype, device);
  }

  void expect_forward(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& out) const {
    expect_queries("query", query, head_dim);
    expect_keys("key", key, head_dim);
    expect_keys("value", value, value_dim);
    expect_queries("out", out, value_dim);
  }

  RowStats* row_stats(const Tensor& stats) const {
    if (batch == 1 && stats.dim() == 3) {
      expect("stats", stats, {heads, queries, 2}, ScalarType::Float, device);
    } else {
      expect("stats", stats, {batch, heads, queries, 2}, ScalarType::Float, device);
    }
    void* data = stats.data_ptr();
    STD_TORCH_CHECK(stats.is_contiguous() && reinterpret_cast<uintptr_t>(data) % alignof(RowStats) == 0,
                    "attnmux: stats must be contiguous and aligned");
    return static_cast<RowStats*>(data);
  }

  float* per_query(const char* name, const Tensor& tensor) const {
    expect(name, tensor, {batch, heads, queries}, ScalarType::Float, device);
    STD_TORCH_CHECK(tensor.is_contiguous(), "attnmux: ", name, " must be contiguous");
    return static_cast<float*>(tensor.data_ptr());
  }

  ElementType element() const {
    if (dtype == ScalarType::Float) return ElementType::Float32;
    return dtype == ScalarType::Half ? ElementType::Float16 : ElementType::BFloat16;
  }
};

}  // namespace attnmux::binding
