// The private ops that attend over a KV cache with the forward kernel. They fill tensors that Python allocated.
#include "binding/registration.h"
#include "binding/serving/dense.h"

namespace attnmux::binding {
namespace {

// The rows of the tokens that `given` describes, or of their stand-in.
Array<4> rows_of(const Array<4>& given, const Tensor& tensor, const TensorView& view) {
  const bool is_packed = tensor.dim() == 3;  // a view takes a 4-D tensor's axes in their order
  const int64_t token_stride = is_packed ? view.row_stride : view.head_stride;
  const int64_t head_stride = is_packed ? view.head_stride : view.row_stride;
  return {reinterpret_cast<char*>(view.data),
          {is_packed ? 0 : 2 * view.batch_stride, 2 * token_stride, 2 * head_stride, 2},
          given.type};
}

void set_tree(PagedParams& params, const Arrays& arrays, const Tensor& mask) {
  const Batch& batch = params.batch;
  STD_TORCH_CHECK(mask.dim() >= 2 && params.window.bottom_right,
                  "attnmux: a tree mask needs rows, and new tokens last");
  params.tree_columns = count_of(mask.sizes().back());
  params.tree = arrays.of("tree_mask", mask, Holds::Flags,
                          {batch.offsets.data ? 1 : batch.sequences, batch.tokens, params.tree_columns});
  params.window.right = Window::kOpen;
}

int64_t prefill(Tensor query, Tensor key_cache, Tensor value_cache, MaybeTensor block_table, Tensor seq_lens,
                MaybeTensor k_scale, MaybeTensor v_scale, double k_factor, double v_factor, MaybeTensor cu_seqlens_q,
                MaybeTensor alibi_slopes, MaybeTensor sinks, MaybeTensor seq_starts, double scale, int64_t band,
                double softcap, int64_t num_splits, MaybeTensor tree_mask, Tensor out, MaybeTensor lse, Tensor mailbox,
                MaybeTensor workspace) {
  const Arrays arrays(query);
  PagedParams params =
      paged_params(arrays, query, cache_of(arrays, key_cache, value_cache, k_scale, v_scale, k_factor, v_factor),
                   block_table, seq_lens, cu_seqlens_q, seq_starts, out, lse, mailbox);
  set_scores(params, arrays, alibi_slopes, sinks, scale, band, softcap);
  params.splits = std::clamp<int64_t>(num_splits, 0, kCountLimit);
  if (tree_mask) set_tree(params, arrays, *tree_mask);
  const Scalar type = params.query.type, stored = params.cache.key.entries.type;
  STD_TORCH_CHECK(
      key_cache.dim() == 4 && bytes_of(type) == 2 && params.out.type == type && (is_fp8(stored) || stored == type),
      "attnmux: prefill needs a 4-D cache, and one 16-bit dtype for query, out and a cache that is not fp8");
  const auto q = query.sizes(), o = out.sizes();
  STD_TORCH_CHECK(std::equal(q.begin(), q.end() - 1, o.begin(), o.end() - 1) && q.back() == params.cache.key.width &&
                      o.back() == params.cache.value.width,
                  "attnmux: the shape of query or out does not fit the other tensors");

  const CallScope scope(query, workspace);
  const Operand queries = Operand::input(query, scope), results = Operand::output(out, scope);
  params.query = rows_of(params.query, query, queries.view());
  params.out = rows_of(params.out, out, results.view());
  portable::run_prefill(params, scope.launch());
  results.write_back();
  return scope.workspace_bytes();
}

int64_t prefill_plain(Tensor query, Tensor key_cache, Tensor value_cache, MaybeTensor block_table, Tensor seq_lens,
                      MaybeTensor cu_seqlens_q, double scale, int64_t band, Tensor out, MaybeTensor lse, Tensor mailbox,
                      MaybeTensor workspace) {
  return prefill(std::move(query), std::move(key_cache), std::move(value_cache), std::move(block_table),
                 std::move(seq_lens), {}, {}, 1, 1, std::move(cu_seqlens_q), {}, {}, {}, scale, band, 0, 0, {},
                 std::move(out), std::move(lse), std::move(mailbox), std::move(workspace));
}

int64_t prefill_tensors(Tensor query, Tensor key, Tensor value, Tensor out, MaybeTensor stats, MaybeTensor alibi_slopes,
                        MaybeTensor sinks, double scale, int64_t band, double softcap, MaybeTensor cu_seqlens_q,
                        MaybeTensor cu_seqlens_k, MaybeTensor mailbox, MaybeTensor attn_mask, MaybeTensor workspace) {
  STD_TORCH_CHECK(!(cu_seqlens_q && attn_mask), "attnmux: packed sequences take no attn_mask");
  const Arrays arrays(query);
  const CallScope scope(query, workspace);
  const DenseCall call(arrays, scope, query, key, value, out);
  PagedParams params = cu_seqlens_q ? call.packed_params(stats, *cu_seqlens_q, cu_seqlens_k.value(), mailbox.value())
                                    : call.params(stats, attn_mask);
  set_scores(params, arrays, alibi_slopes, sinks, scale, band, softcap);
  portable::run_prefill(params, scope.launch());
  call.write_back();
  return scope.workspace_bytes();
}

}  // namespace

ATTNMUX_FRAGMENT(ATTNMUX_OPS, library) {
  library.def("prefill(" ATTNMUX_PAGED_ARGUMENTS
              ", int num_splits, Tensor? tree_mask, Tensor(a!) out, Tensor(b!)? lse, Tensor mailbox" ATTNMUX_WORKSPACE);
  library.def("prefill_plain(" ATTNMUX_PLAIN_PAGED_ARGUMENTS ATTNMUX_WORKSPACE);
  library.def("prefill_tensors(" ATTNMUX_DENSE_ARGUMENTS
              ", Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? mailbox, Tensor? attn_mask" ATTNMUX_WORKSPACE);
}

ATTNMUX_FRAGMENT_IMPL(ATTNMUX_OPS, CUDA, library) {
  library.impl("prefill", TORCH_BOX(&prefill));
  library.impl("prefill_plain", TORCH_BOX(&prefill_plain));
  library.impl("prefill_tensors", TORCH_BOX(&prefill_tensors));
}

}  // namespace attnmux::binding
