// Reads a KV cache and a call on it from an op's arguments.
#pragma once

#include "binding/call_scope.h"
#include "binding/serving/arrays.h"
#include "binding/window.h"

#define ATTNMUX_PAGED_ARGUMENTS                                                                                  \
  "Tensor query, Tensor key_cache, Tensor value_cache, Tensor? block_table, Tensor seq_lens, Tensor? k_scale, "  \
  "Tensor? v_scale, float k_factor, float v_factor, Tensor? cu_seqlens_q, Tensor? alibi_slopes, Tensor? sinks, " \
  "Tensor? seq_starts, float scale, int band, float softcap"
// Every argument costs host time, so plain calls have ops of their own.
#define ATTNMUX_PLAIN_PAGED_ARGUMENTS                                                                                \
  "Tensor query, Tensor key_cache, Tensor value_cache, Tensor? block_table, Tensor seq_lens, Tensor? cu_seqlens_q, " \
  "float scale, int band, Tensor(a!) out, Tensor(b!)? lse, Tensor mailbox"

namespace attnmux::binding {

using portable::Batch;
using portable::Cache;
using portable::CacheSide;
using portable::kCountLimit;
using portable::PagedParams;

constexpr int kUngrouped = 30;

// The tokens are (sequences, tokens, heads, width), or with offsets (tokens, heads, width).
inline Batch batch_of(const Arrays& arrays, const Tensor& tokens, const MaybeTensor& offsets) {
  STD_TORCH_CHECK(tokens.dim() == (offsets ? 3 : 4), "attnmux: tokens must be 4-D, or 3-D with offsets");
  count_of(tokens.numel() / count_of(tokens.sizes().back()));
  if (!offsets) return {int(tokens.size(0)), int(tokens.size(1)), {}};
  const int sequences = count_of(offsets->numel() - 1);
  return {sequences, int(tokens.size(0)), arrays.of("the offsets", offsets, Holds::Indices, {sequences + 1})};
}

inline Array<4> tokens_of(const Arrays& arrays, const char* name, const Tensor& tensor, const Batch& batch, int heads,
                          int width) {
  return arrays.of(name, tensor, Holds::Floats, {batch.offsets.data ? 1 : batch.sequences, batch.tokens, heads, width});
}

// The entries are (pages, slots, heads, width), or have their width cut in two: (..., groups, a power of two).
inline CacheSide side_of(const Arrays& arrays, const Cache& cache, const Tensor& entries, const MaybeTensor& scales,
                         double factor) {
  const int width = count_of(entries.size(3)), group = entries.dim() == 5 ? count_of(entries.size(4)) : 0;
  CacheSide side{{}, 0, kUngrouped, width, arrays.of("a scale", scales, Holds::Floats, {cache.heads}), float(factor)};
  if (group == 0) {
    side.entries = arrays.of("a cache", entries, Holds::Entries, {cache.pages, cache.page_size, cache.heads, width});
    return side;
  }
  STD_TORCH_CHECK((group & (group - 1)) == 0, "attnmux: a cache's groups of columns must be a power of two long");
  const auto [data, strides, type] =
      arrays.of("a cache", entries, Holds::Entries, {cache.pages, cache.page_size, cache.heads, width, group});
  side.entries = {data, {strides[0], strides[1], strides[2], strides[4]}, type};
  side.group_stride = strides[3], side.group_shift = __builtin_ctz(group),
  side.width = count_of(int64_t(width) * group);
  return side;
}

inline Cache cache_of(const Arrays& arrays, const Tensor& key, const Tensor& value, const MaybeTensor& k_scale,
                      const MaybeTensor& v_scale, double k_factor, double v_factor) {
  STD_TORCH_CHECK(key.dim() >= 4 && value.dim() == 4 && key.scalar_type() == value.scalar_type(),
                  "attnmux: the caches must be 4-D and have one dtype");
  Cache cache{};
  cache.pages = count_of(value.size(0)), cache.page_size = count_of(value.size(1)),
  cache.heads = count_of(value.size(2));
  cache.key = side_of(arrays, cache, key, k_scale, k_factor);
  cache.value = side_of(arrays, cache, value, v_scale, v_factor);
  expect_built(built::kFp8, is_fp8(cache.key.entries.type), "fp8");
  return cache;
}

inline void add_sequences(const Arrays& arrays, Cache& cache, int sequences, const MaybeTensor& table,
                          const Tensor& lengths) {
  STD_TORCH_CHECK(table ? table->dim() == 2 : sequences <= cache.pages, "attnmux: a sequence has no row of pages");
  const int64_t columns = table ? count_of(table->size(1)) : 1;
  cache.table = arrays.of("block_table", table, Holds::Indices, {sequences, columns});
  cache.lengths = arrays.of("seq_lens", lengths, Holds::Indices, {sequences});
  cache.capacity = count_of(columns * cache.page_size);
}

inline void set_scores(PagedParams& params, const Arrays& arrays, const MaybeTensor& slopes, const MaybeTensor& sinks,
                       double scale, int64_t band, double softcap) {
  STD_TORCH_CHECK(params.heads % params.cache.heads == 0, "attnmux: the KV heads must divide the query heads");
  expect_built(built::kAlibi, slopes.has_value(), "alibi");
  expect_built(built::kSinks, sinks.has_value(), "sinks");
  expect_built(built::kSoftcap, softcap != 0, "softcap");
  params.slopes = arrays.of("alibi_slopes", slopes, Holds::Floats, {params.batch.sequences, params.heads});
  params.sinks = arrays.of("sinks", sinks, Holds::Floats, {params.heads});
  params.scale = scale, params.softcap = softcap;
  params.window = read_window(band);
}

// All but what `set_scores` adds.
inline PagedParams paged_params(const Arrays& arrays, const Tensor& query, const Cache& cache,
                                const MaybeTensor& block_table, const Tensor& seq_lens, const MaybeTensor& cu_seqlens_q,
                                const MaybeTensor& seq_starts, const Tensor& out, const MaybeTensor& lse,
                                const Tensor& mailbox) {
  PagedParams params{};
  const Batch& batch = params.batch = batch_of(arrays, query, cu_seqlens_q);
  params.cache = cache;
  add_sequences(arrays, params.cache, batch.sequences, block_table, seq_lens);
  params.heads = query.size(query.dim() - 2);
  params.query = tokens_of(arrays, "query", query, batch, params.heads, cache.key.width);
  params.out = tokens_of(arrays, "out", out, batch, params.heads, cache.value.width);
  params.lse = arrays.of("lse", lse, Holds::Fp32, {cu_seqlens_q ? 1 : batch.sequences, params.heads, batch.tokens});
  std::swap(params.lse.strides[1], params.lse.strides[2]);
  params.starts = arrays.of("seq_starts", seq_starts, Holds::Indices, {batch.sequences});
  params.mailbox = read_mailbox(mailbox);
  return params;
}

}  // namespace attnmux::binding
