// Reads a call on (batch, heads, length, width) tensors as one on a cache, in which each sequence has one page.
#pragma once

#include "binding/operand.h"
#include "binding/serving/cache.h"

namespace attnmux::binding {

// The kernels get aligned rows of a multiple of eight columns, so only a tensor without those is copied.
class DenseCall {
 public:
  DenseCall(const Arrays& arrays, const CallScope& scope, const Tensor& query, const Tensor& key, const Tensor& value,
            const Tensor& out)
      : arrays_(arrays),
        type_(checked_type(arrays, query, key, value, out)),
        query_(Operand::input(query, scope)),
        key_(Operand::input(key, scope)),
        value_(Operand::input(value, scope)),
        out_(Operand::output(out, scope)) {}

  // All but what `set_scores` adds.
  PagedParams params(const MaybeTensor& stats) const {
    const TensorView &query = query_.view(), &key = key_.view();
    PagedParams params{};
    params.batch = {query.batch, query.length, {}};
    Cache& cache = params.cache;
    cache.key = {by_token(key_), 0, kUngrouped, key.width, {}, 1.f};
    cache.value = {by_token(value_), 0, kUngrouped, value_.view().width, {}, 1.f};
    cache.pages = key.batch, cache.heads = key.heads, cache.page_size = cache.capacity = key.length;
    params.heads = query.heads, params.query = by_token(query_), params.out = by_token(out_);
    if (stats) {
      const auto [data, strides, fp32] =
          arrays_.of("stats", *stats, Holds::Fp32, {query.batch, query.heads, query.length, 2});
      STD_TORCH_CHECK(strides[3] == sizeof(float), "attnmux: stats must be contiguous");
      params.lse = {data, {strides[0], strides[2], strides[1]}, fp32};
      params.lse_is_stats = true;
    }
    return params;
  }

  // Call once the kernels are on the stream.
  void write_back() const { out_.write_back(); }

 private:
  static Scalar checked_type(const Arrays& arrays, const Tensor& query, const Tensor& key, const Tensor& value,
                             const Tensor& out) {
    const Scalar type = arrays.check("query", query, Holds::Floats);
    for (const Tensor* tensor : {&query, &key, &value, &out}) {
      STD_TORCH_CHECK(
          tensor->dim() == 4 && bytes_of(type) == 2 && arrays.check("a tensor", *tensor, Holds::Floats) == type,
          "attnmux: query, key, value and out must be 4-D, and have one 16-bit dtype");
      for (const int64_t size : tensor->sizes()) count_of(size);
    }
    const auto q = query.sizes(), k = key.sizes(), v = value.sizes(), o = out.sizes();
    STD_TORCH_CHECK(k[0] == q[0] && k[3] == q[3] && std::equal(k.begin(), k.end() - 1, v.begin()) &&
                        std::equal(q.begin(), q.end() - 1, o.begin()) && o[3] == v[3],
                    "attnmux: the shape of key, value or out does not fit the other tensors");
    count_of(query.numel() / q[3]);
    return type;
  }

  // As (batch, length, heads, width).
  Array<4> by_token(const Operand& operand) const {
    const TensorView& view = operand.view();
    return {reinterpret_cast<char*>(view.data),
            {2 * view.batch_stride, 2 * view.row_stride, 2 * view.head_stride, 2},
            type_};
  }

  const Arrays& arrays_;
  const Scalar type_;
  const Operand query_, key_, value_, out_;
};

}  // namespace attnmux::binding
