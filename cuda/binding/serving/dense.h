// Reads a call on dense or packed tensors as one on a cache, in which each sequence has one page.
#pragma once

#include "binding/operand.h"
#include "binding/serving/cache.h"
#include "portable/prefill/key_spans.h"

// The tensors are (batch, heads, length, width). Packed ones are a batch of one, or (length, heads, width).
#define ATTNMUX_DENSE_ARGUMENTS                                                                                      \
  "Tensor query, Tensor key, Tensor value, Tensor(a!) out, Tensor(b!)? stats, Tensor? alibi_slopes, Tensor? sinks, " \
  "float scale, int band, float softcap"

namespace attnmux::binding {

// The kernels get aligned rows of a multiple of eight columns, so only a tensor without those is copied.
class DenseCall {
 public:
  DenseCall(const Arrays& arrays, const CallScope& scope, const Tensor& query, const Tensor& key, const Tensor& value,
            const Tensor& out)
      : arrays_(arrays),
        scope_(scope),
        type_(checked_type(arrays, query, key, value, out)),
        query_(Operand::input(query, scope)),
        key_(Operand::input(key, scope)),
        value_(Operand::input(value, scope)),
        out_(Operand::output(out, scope)) {}

  // All but what `set_scores` adds.
  PagedParams params(const MaybeTensor& stats, const MaybeTensor& mask) const {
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
    if (mask) params.mask = mask_of(params, *mask);
    return params;
  }

  // The same for packed sequences. It launches a kernel.
  PagedParams packed_params(const MaybeTensor& stats, const Tensor& query_offsets, const Tensor& key_offsets,
                            const Tensor& mailbox) const {
    expect_built(built::kVarlen, true, "varlen");
    PagedParams packed = params(stats, {});
    STD_TORCH_CHECK(packed.batch.sequences == 1, "attnmux: packed sequences need a batch of one");
    const int sequences = packed.cache.pages = packed.batch.sequences = count_of(query_offsets.numel() - 1);
    packed.batch.offsets = arrays_.of("cu_seqlens_q", query_offsets, Holds::Indices, {sequences + 1});
    for (Array<4>* array : {&packed.query, &packed.out, &packed.cache.key.entries, &packed.cache.value.entries})
      array->strides[0] = 0;
    packed.mailbox = read_mailbox(mailbox);
    portable::span_packed_keys(packed, arrays_.of("cu_seqlens_k", key_offsets, Holds::Indices, {sequences + 1}),
                               scope_.launch());
    return packed;
  }

  // Call once the kernels are on the stream.
  void write_back() const { out_.write_back(); }

 private:
  static Scalar checked_type(const Arrays& arrays, const Tensor& query, const Tensor& key, const Tensor& value,
                             const Tensor& out) {
    const Scalar type = arrays.check("query", query, Holds::Floats);
    for (const Tensor* tensor : {&query, &key, &value, &out}) {
      STD_TORCH_CHECK(bytes_of(type) == 2 && arrays.check("a tensor", *tensor, Holds::Floats) == type,
                      "attnmux: query, key, value and out must have one 16-bit dtype");
      for (const int64_t size : tensor->sizes()) count_of(size);
    }
    const Axes q = as_four_axes(query.sizes()), k = as_four_axes(key.sizes()), v = as_four_axes(value.sizes());
    STD_TORCH_CHECK((k == Axes{q[0], v[1], v[2], q[3]} && v[0] == q[0] &&
                     as_four_axes(out.sizes()) == Axes{q[0], q[1], q[2], v[3]}),
                    "attnmux: the shape of key, value or out does not fit the other tensors");
    count_of(query.numel() / q[3]);
    return type;
  }

  portable::DenseMask mask_of(const PagedParams& params, const Tensor& tensor) const {
    const Batch& batch = params.batch;
    const Array<4> mask = arrays_.of("attn_mask", tensor, Holds::Mask,
                                     {batch.sequences, params.heads, batch.tokens, params.cache.capacity});
    STD_TORCH_CHECK(bytes_of(mask.type) != 2 || mask.type == type_,
                    "attnmux: the dtype of attn_mask does not fit the other tensors");
    expect_built(built::kMask, mask.type == Scalar::Bool, "mask");
    expect_built(built::kBias, mask.type != Scalar::Bool, "bias");
    if (mask.type == Scalar::Bool) return {mask, 0};
    return {mask, mask.type == Scalar::Float32 ? 0xff800000 : mask.type == Scalar::BFloat16 ? 0xff80 : 0xfc00};
  }

  // As (batch, length, heads, width).
  Array<4> by_token(const Operand& operand) const {
    const TensorView& view = operand.view();
    return {reinterpret_cast<char*>(view.data),
            {2 * view.batch_stride, 2 * view.row_stride, 2 * view.head_stride, 2},
            type_};
  }

  const Arrays& arrays_;
  const CallScope& scope_;
  const Scalar type_;
  const Operand query_, key_, value_, out_;
};

}  // namespace attnmux::binding
