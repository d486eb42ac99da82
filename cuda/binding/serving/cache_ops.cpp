// The private ops on a KV cache, in the namespace ATTNMUX_OPS. They fill tensors that Python allocated.
#include "binding/registration.h"
#include "binding/serving/dense.h"

namespace attnmux::binding {
namespace {

portable::Rotary rotary_of(const Arrays& arrays, const Tensor& cos, const Tensor& sin, bool is_interleaved, int width) {
  STD_TORCH_CHECK(cos.dim() == 2 && 2 * cos.size(1) <= width, "attnmux: the rotary tables are too wide");
  const int positions = count_of(cos.size(0)), pairs = cos.size(1);
  return {arrays.of("rotary_cos", cos, Holds::Floats, {positions, pairs}),
          arrays.of("rotary_sin", sin, Holds::Floats, {positions, pairs}), positions, pairs, is_interleaved};
}

portable::BlockSparse sparse_of(const std::vector<int64_t>& numbers) {
  if (numbers.empty()) return {};
  STD_TORCH_CHECK(numbers.size() == 6, "attnmux: a block-sparse pattern is six numbers");
  const int stride = count_of(numbers[2]);
  const auto offset = [&](int i) { return int((numbers[i] % stride + stride) % stride); };
  return {count_of(numbers[0]),
          int(std::clamp<int64_t>(numbers[1], 0, kCountLimit)),
          stride,
          offset(3),
          offset(4),
          offset(5)};
}

portable::Partitions partitions_of(const Arrays& arrays, const PagedParams& params,
                                   const std::vector<Tensor>& tensors) {
  if (tensors.empty()) return {};
  STD_TORCH_CHECK(tensors.size() == 3 && tensors[0].dim() == 3, "attnmux: the partitions are three tensors");
  const int sequences = params.batch.sequences, count = count_of(tensors[0].size(2));
  count_of(int64_t(count) * portable::Partitions::kKeys);
  return {count, arrays.of("max_logits", tensors[0], Holds::Fp32, {sequences, params.heads, count}),
          arrays.of("exp_sums", tensors[1], Holds::Fp32, {sequences, params.heads, count}),
          arrays.of("tmp_out", tensors[2], Holds::Floats, {sequences, params.heads, count, params.cache.value.width})};
}

int64_t paged(Tensor query, Tensor key_cache, Tensor value_cache, MaybeTensor block_table, Tensor seq_lens,
              MaybeTensor k_scale, MaybeTensor v_scale, double k_factor, double v_factor, MaybeTensor cu_seqlens_q,
              MaybeTensor alibi_slopes, MaybeTensor sinks, MaybeTensor seq_starts, double scale, int64_t band,
              double softcap, std::vector<int64_t> sparse, Tensor out, MaybeTensor lse, std::vector<Tensor> partitions,
              Tensor mailbox, MaybeTensor workspace) {
  const Arrays arrays(query);
  PagedParams params =
      paged_params(arrays, query, cache_of(arrays, key_cache, value_cache, k_scale, v_scale, k_factor, v_factor),
                   block_table, seq_lens, cu_seqlens_q, seq_starts, out, lse, mailbox);
  set_scores(params, arrays, alibi_slopes, sinks, scale, band, softcap);
  params.sparse = sparse_of(sparse);
  params.partitions = partitions_of(arrays, params, partitions);
  const CallScope scope(query, workspace);
  portable::run_decode(params, scope.launch());
  return scope.workspace_bytes();
}

int64_t paged_plain(Tensor query, Tensor key_cache, Tensor value_cache, MaybeTensor block_table, Tensor seq_lens,
                    MaybeTensor cu_seqlens_q, double scale, int64_t band, Tensor out, MaybeTensor lse, Tensor mailbox,
                    MaybeTensor workspace) {
  return paged(std::move(query), std::move(key_cache), std::move(value_cache), std::move(block_table),
               std::move(seq_lens), {}, {}, 1, 1, std::move(cu_seqlens_q), {}, {}, {}, scale, band, 0, {},
               std::move(out), std::move(lse), {}, std::move(mailbox), std::move(workspace));
}

int64_t decode(Tensor query, Tensor key, Tensor value, Tensor out, MaybeTensor stats, MaybeTensor alibi_slopes,
               MaybeTensor sinks, double scale, int64_t band, double softcap, MaybeTensor attn_mask,
               MaybeTensor workspace) {
  const Arrays arrays(query);
  const CallScope scope(query, workspace);
  const DenseCall call(arrays, scope, query, key, value, out);
  PagedParams params = call.params(stats, attn_mask);
  set_scores(params, arrays, alibi_slopes, sinks, scale, band, softcap);
  portable::run_decode(params, scope.launch());
  call.write_back();
  return scope.workspace_bytes();
}

int64_t decode_packed(Tensor query, Tensor key, Tensor value, Tensor out, MaybeTensor stats, MaybeTensor alibi_slopes,
                      MaybeTensor sinks, double scale, int64_t band, double softcap, Tensor cu_seqlens_q,
                      Tensor cu_seqlens_k, Tensor mailbox, MaybeTensor workspace) {
  const Arrays arrays(query);
  const CallScope scope(query, workspace);
  const DenseCall call(arrays, scope, query, key, value, out);
  PagedParams params = call.packed_params(stats, cu_seqlens_q, cu_seqlens_k, mailbox);
  set_scores(params, arrays, alibi_slopes, sinks, scale, band, softcap);
  portable::run_decode(params, scope.launch());
  call.write_back();
  return scope.workspace_bytes();
}

void append(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, MaybeTensor block_table, Tensor seq_lens,
            MaybeTensor k_scale, MaybeTensor v_scale, double k_factor, double v_factor, MaybeTensor cu_seqlens,
            MaybeTensor rotary_cos, MaybeTensor rotary_sin, bool rotary_interleaved, bool by_slot, MaybeTensor ends,
            Tensor mailbox) {
  const Arrays arrays(key);
  portable::AppendParams params{};
  const Batch& batch = params.batch = batch_of(arrays, key, cu_seqlens);
  Cache& cache = params.cache = cache_of(arrays, key_cache, value_cache, k_scale, v_scale, k_factor, v_factor);
  if (by_slot) {
    STD_TORCH_CHECK(!cu_seqlens && batch.tokens == 1, "attnmux: a slot takes one token");
    params.slots = arrays.of("the slots", seq_lens, Holds::Indices, {batch.sequences});
  } else {
    add_sequences(arrays, cache, batch.sequences, block_table, seq_lens);
    params.ends = arrays.of("the ends", ends, Holds::Indices, {batch.sequences});
  }
  count_of(int64_t(cache.heads) * (cache.key.width + cache.value.width));
  params.key = tokens_of(arrays, "key", key, batch, cache.heads, cache.key.width);
  params.value = tokens_of(arrays, "value", value, batch, cache.heads, cache.value.width);
  if (rotary_cos)
    params.rotary = rotary_of(arrays, *rotary_cos, rotary_sin.value(), rotary_interleaved, cache.key.width);
  params.mailbox = read_mailbox(mailbox);
  portable::run_append(params, CallScope(key).launch());
}

// One or two tensors of (tokens, heads, width).
void rotate(std::vector<Tensor> tensors, Tensor positions, MaybeTensor offsets, Tensor cos, Tensor sin,
            bool interleaved, Tensor mailbox) {
  STD_TORCH_CHECK(tensors.size() - 1 < 2 && tensors[0].dim() == 3 && tensors.back().dim() == 3,
                  "attnmux: rotate takes one or two 3-D tensors");
  const Arrays arrays(positions);
  portable::RotateParams params{};
  const int tokens = params.tokens = count_of(tensors[0].size(0)), width = count_of(tensors[0].size(2));
  for (size_t i = 0; i < tensors.size(); ++i) {
    params.heads[i] = count_of(tensors[i].size(1) * width) / width;
    params.tensors[i] = arrays.of("a tensor to rotate", tensors[i], Holds::Floats, {tokens, params.heads[i], width});
  }
  params.positions = arrays.of("positions", positions, Holds::Indices, {tokens});
  params.offsets = arrays.of("the offsets", offsets, Holds::Indices, {tokens});
  params.rotary = rotary_of(arrays, cos, sin, interleaved, width);
  params.mailbox = read_mailbox(mailbox);
  portable::run_rotate(params, CallScope(positions).launch());
}

}  // namespace

ATTNMUX_FRAGMENT(ATTNMUX_OPS, library) {
  library.def(
      "paged(" ATTNMUX_PAGED_ARGUMENTS
      ", int[] sparse, Tensor(a!) out, Tensor(b!)? lse, Tensor(c!)[] partitions, Tensor mailbox" ATTNMUX_WORKSPACE);
  library.def("paged_plain(" ATTNMUX_PLAIN_PAGED_ARGUMENTS ATTNMUX_WORKSPACE);
  library.def("decode(" ATTNMUX_DENSE_ARGUMENTS ", Tensor? attn_mask" ATTNMUX_WORKSPACE);
  library.def("decode_packed(" ATTNMUX_DENSE_ARGUMENTS
              ", Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor mailbox" ATTNMUX_WORKSPACE);
  // With `by_slot`, seq_lens holds each sequence's one slot, counted through the whole cache.
  library.def(
      "append(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor? block_table, "
      "Tensor seq_lens, Tensor? k_scale, Tensor? v_scale, float k_factor, float v_factor, Tensor? cu_seqlens, "
      "Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved, bool by_slot, Tensor(c!)? ends, "
      "Tensor mailbox) -> ()");
  library.def(
      "rotate(Tensor(a!)[] tensors, Tensor positions, Tensor? offsets, Tensor cos, Tensor sin, bool interleaved, "
      "Tensor mailbox) -> ()");
}

ATTNMUX_FRAGMENT_IMPL(ATTNMUX_OPS, CUDA, library) {
  library.impl("paged", TORCH_BOX(&paged));
  library.impl("paged_plain", TORCH_BOX(&paged_plain));
  library.impl("decode", TORCH_BOX(&decode));
  library.impl("decode_packed", TORCH_BOX(&decode_packed));
  library.impl("append", TORCH_BOX(&append));
  library.impl("rotate", TORCH_BOX(&rotate));
}

}  // namespace attnmux::binding
