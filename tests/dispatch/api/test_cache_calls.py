"""The calls on a KV cache: their errors, their choice of backend, and their ops under the compiler."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from caches import Paged, bits, normal
from torch._subclasses import FakeTensorMode

import attnmux
from attnmux.backends import _index_errors
from attnmux.compat import flash_attn, vllm


def tokens(*shape, dtype=torch.float32):
    return normal(*shape, dtype=dtype, device="cpu")


def paged_arguments():
    cache = Paged("cpu", [20, 5], head_dim=8, dtype=torch.float32, room=2, unused=0.0)
    return dict(zip(("key_cache", "value_cache", "block_table", "seq_lens"), cache.arguments, strict=True))


CACHE_ERRORS = [
    ({"seq_lens": [20, 5]}, TypeError, "seq_lens must be a tensor"),
    ({"seq_lens": None}, TypeError, "seq_lens must be a tensor"),
    ({"seq_lens": torch.ones(2)}, TypeError, "seq_lens must have dtype"),
    ({"seq_lens": torch.tensor([1, 2, 3])}, ValueError, r"seq_lens must have shape \(sequences,\) = \(2\)"),
    ({"seq_lens": torch.tensor([20, 49])}, ValueError, r"seq_lens\[1\] is 49, but must be between 0 and 48"),
    ({"seq_lens": torch.tensor([-1, 5])}, ValueError, r"seq_lens\[0\] is -1"),
    ({"seq_lens": torch.tensor([20, 17])}, ValueError, r"block_table\[1, 1\] is -1"),
    ({"block_table": torch.tensor([[0, 5], [1, 9]])}, ValueError, r"block_table\[0, 1\] is 5, but must be a page"),
    ({"block_table": torch.tensor([0, 1])}, ValueError, "block_table must have shape"),
    ({"key_cache": tokens(5, 16, 2, 9)}, ValueError, "key_cache must have shape"),
    ({"value_cache": tokens(5, 8, 2, 8)}, ValueError, "value_cache must have shape"),
    ({"key_cache": tokens(5, 16, 2, 8, dtype=torch.float16)}, TypeError, "key_cache must have dtype"),
    ({"k_scale": 0.0}, ValueError, "k_scale must be positive"),
    ({"v_scale": torch.ones(3)}, ValueError, "v_scale must have shape"),
]
ATTENTION_ERRORS = [
    ({"query": None}, TypeError, "query must be a tensor"),
    ({"query": tokens(2, 4, 8)}, ValueError, "or with cu_seqlens_q"),
    ({"query": tokens(2, 1, 3, 8)}, ValueError, "must divide the heads of query"),
    ({"enable_gqa": False}, ValueError, "without enable_gqa"),
    ({"num_splits": 0}, ValueError, "num_splits must be at least 1"),
    ({"num_splits": 2.0}, TypeError, "num_splits must be an int"),
    ({"sinks": tokens(2)}, ValueError, "sinks must have shape"),
    ({"out": tokens(2, 1, 4, 9)}, ValueError, "out must have shape"),
    ({"query": tokens(3, 4, 8), "cu_seqlens_q": torch.tensor([0, 2, 1])}, ValueError, r"cu_seqlens_q\[2\] is 1"),
    ({"query": tokens(3, 4, 8), "cu_seqlens_q": torch.tensor([0, 2, 3]), "max_seqlen_q": 1}, ValueError, "has 2"),
    ({"tree_mask": [[True]]}, TypeError, "tree_mask must be a tensor"),
    ({"tree_mask": torch.ones(2, 1, 1)}, TypeError, "tree_mask must have dtype torch.bool"),
    ({"tree_mask": torch.ones(2, 1, 1, dtype=torch.bool), "causal_align": "top_left"}, ValueError, "'bottom_right'"),
    ({"backend": "torch"}, attnmux.NoBackendError, "torch: does not support KV caches"),
]
APPEND_ERRORS = [
    ({"value": tokens(2, 2, 2, 8)}, ValueError, "value must have shape"),
    ({"seq_lens": torch.tensor([48, 5])}, ValueError, r"seq_lens\[0\] is 48, but must leave room"),
    ({"rotary_cos": tokens(30, 4)}, ValueError, "must be given together"),
    ({"rotary_cos": tokens(30, 5), "rotary_sin": tokens(30, 5)}, ValueError, "at most 4 pairs"),
    ({"rotary_cos": tokens(20, 4), "rotary_sin": tokens(20, 4)}, ValueError, "20 positions of rotary_cos"),
    ({"value_cache": tokens(1, 16, 2, 8).expand(5, -1, -1, -1)}, ValueError, "value_cache must not overlap itself"),
]


@pytest.mark.parametrize(("change", "error", "message"), CACHE_ERRORS + ATTENTION_ERRORS)
def test_attention_names_a_bad_argument(change, error, message):
    arguments = {"query": tokens(2, 1, 4, 8), **paged_arguments()}
    attnmux.paged_attention(**arguments)  # a cached plan must not let the bad call through
    with pytest.raises(error, match=message):
        attnmux.paged_attention(**arguments | change)


@pytest.mark.parametrize(("change", "error", "message"), CACHE_ERRORS + APPEND_ERRORS)
def test_append_names_a_bad_argument_and_writes_nothing(change, error, message):
    arguments = {"key": tokens(2, 1, 2, 8), "value": tokens(2, 1, 2, 8), **paged_arguments()} | change
    before = arguments["key_cache"].clone()
    with pytest.raises(error, match=message):
        attnmux.append_kv(**arguments)
    assert torch.equal(bits(arguments["key_cache"]), bits(before))


@pytest.mark.parametrize(
    ("query", "good", "bad", "message"),
    [
        ((2, 3), (2, 3, 3), (2, 3, 4), r"tree_mask must have shape \(sequences, queries, queries\) = \(2, 3, 3\)"),
        ((2, 3), (2, 3, 3), (2, 2, 3), "tree_mask must have shape"),
        ((2, 3), (2, 3, 3), (3, 3), "tree_mask must have shape"),
        ((4,), (4, 3), (5, 3), r"tree_mask must have shape \(tokens, max_seqlen_q\) = \(4, any\)"),
        ((4,), (4, 3), (4,), "tree_mask must have shape"),
        ((4,), (4, 3), (4, 0), "tree_mask must have a column"),
    ],
)
def test_no_cached_plan_lets_a_tree_mask_disagree_with_the_query(query, good, bad, message):
    offsets = torch.tensor([0, 3, 4]) if len(query) == 1 else None
    arguments = {"query": tokens(*query, 4, 8), **paged_arguments(), "cu_seqlens_q": offsets}
    attnmux.paged_attention(**arguments, tree_mask=torch.ones(good, dtype=torch.bool))
    for function in (attnmux.paged_attention, attnmux.explain_paged):
        with pytest.raises(ValueError, match=message):
            function(**arguments, tree_mask=torch.ones(bad, dtype=torch.bool))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": None}, TypeError, "key must be a tensor"),
        ({"key": tokens(1, 3, 2, 8)}, ValueError, r"key must have shape \(tokens, KV heads, head dim\)"),
        ({"key": tokens(3, 1, 8)}, ValueError, "key must have shape"),
        ({"value": tokens(2, 2, 8)}, ValueError, "value must have shape"),
        ({"value": None}, ValueError, "value and value_cache must be given together"),
        ({"value_cache": None}, ValueError, "value and value_cache must be given together"),
        ({"value": None, "value_cache": None, "v_scale": 2.0}, ValueError, "a latent cache has only k_scale"),
        ({"value": None, "value_cache": None, "key": tokens(3, 2, 9)}, ValueError, "key_cache must have shape"),
        ({"value": None, "value_cache": None, "key": 1.0}, TypeError, "key must be a tensor"),
        ({"slots": [0, 1, 2]}, TypeError, "slots must be a tensor"),
        ({"slots": tokens(3)}, TypeError, "slots must have dtype"),
        ({"slots": torch.tensor([0, 1])}, ValueError, r"slots must have shape \(tokens,\) = \(3\)"),
        ({"slots": torch.tensor([0, 80, 1])}, ValueError, r"slots\[1\] is 80, but must be below the cache's 80 slots"),
        ({"k_scale": torch.ones(3)}, ValueError, "k_scale must have shape"),
        ({"value_cache": tokens(1, 16, 2, 8).expand(5, -1, -1, -1)}, ValueError, "value_cache must not overlap itself"),
        ({"value_cache": tokens(5, 16, 2, 8).requires_grad_()}, ValueError, "write_kv is for inference only"),
    ],
)
def test_write_kv_names_a_bad_argument_and_writes_nothing(change, error, message):
    arguments = {"key": tokens(3, 2, 8), "value": tokens(3, 2, 8), "slots": torch.tensor([0, 79, -1])}
    attnmux.write_kv(**arguments, key_cache=tokens(5, 16, 2, 8), value_cache=tokens(5, 16, 2, 8))
    caches = {"key_cache": torch.zeros(5, 16, 2, 8), "value_cache": torch.zeros(5, 16, 2, 8)}
    with pytest.raises(error, match=message):
        attnmux.write_kv(**arguments | caches | change)
    assert not any(cache.any() for cache in caches.values())


def test_a_mailbox_is_made_once_and_outside_every_mode(monkeypatch):
    for name, empty in (("mailboxes", {}), ("_host_words", {}), ("_watched", [])):
        monkeypatch.setattr(_index_errors, name, empty)

    def first_use(device):
        with torch.inference_mode(), FakeTensorMode(), torch.device("meta"):
            return _index_errors.mailbox(device)

    # With no GPU, torch 2.10 keeps a pointer into the first thread that enters this mode, and crashes once that ends.
    with FakeTensorMode(), ThreadPoolExecutor(4) as threads:
        words, *others = threads.map(first_use, [torch.device("cpu"), torch.device("cpu", 0)] * 2)
    assert all(each is words for each in others)
    words[:3] = torch.tensor([1 | (2**29 - 1) << 4 | (2**29 - 2) << 34, -(2**63), 512])
    with pytest.raises(ValueError, match=rf"block_table\[{2**29 - 1}, {2**29 - 2}\] is {-(2**63)}, .* 0 to 511"):
        _index_errors.raise_pending(torch.device("cpu"))


def test_pages_behind_the_window_may_have_been_freed():
    query, arguments = tokens(2, 1, 4, 8), paged_arguments()
    expected = attnmux.paged_attention(query, **arguments, window=(3, 0))
    arguments["block_table"][0, 0] = -1
    assert torch.equal(attnmux.paged_attention(query, **arguments, window=(3, 0)), expected)


@pytest.mark.parametrize(("batch", "count", "pages"), [(0, 1, 2), (2, 0, 2), (2, 1, 0)])
def test_empty_calls(batch, count, pages):
    cache, table, lengths = tokens(pages, 4, 2, 8), torch.zeros(batch, 1).int(), torch.zeros(batch).int()
    out, lse = attnmux.paged_attention(tokens(batch, count, 2, 8), cache, cache, table, lengths, return_lse=True)
    assert out.shape == (batch, count, 2, 8) and (out == 0).all() and lse.isneginf().all()


def test_explain_lists_who_has_no_cache_kernels():
    explanation = attnmux.explain_paged(tokens(2, 1, 4, 8), **paged_arguments(), softcap=5.0)
    assert explanation.backend == "math" and "does not support KV caches" in explanation.refusals["cudnn"]


def test_backward_is_refused_with_its_cause():
    out = attnmux.paged_attention(tokens(2, 1, 4, 8).requires_grad_(), **paged_arguments())
    with pytest.raises(NotImplementedError, match="for inference"):
        out.sum().backward()


def test_a_decoding_step_compiles_whole():
    def step(query, key, arguments):
        attnmux.append_kv(key, key, **arguments, k_scale=2.0)
        advanced = arguments | {"seq_lens": arguments["seq_lens"] + 1}
        return attnmux.paged_attention(query, **advanced, k_scale=2.0, window=(9, 0), return_lse=True)

    inputs, eager, compiled = (tokens(2, 1, 4, 8), tokens(2, 1, 2, 8)), paged_arguments(), paged_arguments()
    with attnmux.record() as calls:
        results = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=True)(*inputs, compiled)
    assert calls == {"math": 1}
    torch.testing.assert_close((results, compiled), (step(*inputs, eager), eager), rtol=0, atol=0)


class Step(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def plain_step(query, key, key_cache, value_cache, table, lengths):
    attnmux.append_kv(key, key, key_cache, value_cache, table, lengths)
    return attnmux.paged_attention(query, key_cache, value_cache, table, lengths + 1)


def slot_step(query, key, key_cache, value_cache, table, lengths):
    attnmux.write_kv(key[:, 0], key[:, 0], key_cache, value_cache, table[:, 0] * 16 + 3)
    return attnmux.paged_attention(query, key_cache, value_cache, table, lengths)


def latent_tree_step(query, key, cache, table, lengths, tree):
    attnmux.write_kv(key, None, cache, None, table[:, 0] * 16 + 3, k_scale=2.0)
    return attnmux.paged_attention(query, cache, cache[..., :4], table, lengths, tree_mask=tree)


@pytest.mark.parametrize("way", ["compiled", "exported"])
def test_a_step_with_a_tree_on_a_latent_cache_is_traced_whole(way):
    def arguments():
        cache, tree = paged_arguments(), torch.eye(3, dtype=torch.bool).repeat(2, 1, 1)
        return tokens(2, 3, 4, 8), tokens(2, 2, 8), cache["key_cache"], cache["block_table"], cache["seq_lens"], tree

    if way == "compiled":
        step = torch.compile(latent_tree_step, fullgraph=True, backend="aot_eager", dynamic=True)
    else:
        step = torch.export.export(Step(latent_tree_step), arguments()).module()
    eager, traced = arguments(), arguments()
    torch.testing.assert_close((step(*traced), traced), (latent_tree_step(*eager), eager), rtol=0, atol=0)
    assert not torch.equal(traced[2], arguments()[2])


def flash_step(query, key, key_cache, value_cache, table, lengths):
    angles = torch.linspace(0, 9, 32 * 4).view(32, 4)
    return flash_attn.flash_attn_with_kvcache(
        query, key_cache, value_cache, key, key, angles.cos(), angles.sin(), lengths, block_table=table
    )


@pytest.mark.parametrize("step", [plain_step, slot_step, flash_step])
@pytest.mark.parametrize(
    ("given", "stored", "cast", "way"),
    [
        (torch.float32, torch.bfloat16, torch.bfloat16, "eager"),
        (torch.float32, torch.bfloat16, torch.bfloat16, "compiled"),
        (torch.float32, torch.bfloat16, torch.bfloat16, "exported"),
        (torch.float32, torch.float8_e4m3fn, torch.bfloat16, "eager"),
        (torch.float32, torch.float8_e4m3fn, torch.bfloat16, "exported"),
        (torch.bfloat16, torch.float32, torch.float32, "eager"),
        (torch.float32, torch.float32, torch.float32, "eager"),
    ],
    ids=str,
)
def test_autocast_casts_the_tokens_and_never_the_cache(step, given, stored, cast, way):
    inputs = tokens(2, 1, 4, 8, dtype=given), tokens(2, 1, 2, 8, dtype=given)
    by_hand, by_autocast = (Paged("cpu", [20, 5], head_dim=8, dtype=stored, room=2, unused=0.0) for _ in range(2))
    expected = step(*[each.to(cast) for each in inputs], *by_hand.arguments)
    if way == "compiled":
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
    elif way == "exported":
        examples = *[each.to(cast) for each in inputs], *by_autocast.arguments
        step = torch.export.export(Step(step), examples).module()
    with torch.autocast("cpu", torch.bfloat16):
        out = step(*inputs, *by_autocast.arguments)
    assert out.dtype == cast and torch.equal(out, expected)
    assert all(torch.equal(bits(a), bits(b)) for a, b in zip(by_autocast.arguments, by_hand.arguments, strict=True))


def test_explain_paged_follows_autocast():
    arguments = tokens(2, 1, 4, 8), *Paged("cpu", [20, 5], head_dim=8).arguments
    with torch.autocast("cpu", torch.bfloat16):
        assert attnmux.explain_paged(*arguments).backend == "math"
    with pytest.raises(TypeError, match="key_cache must have dtype"):
        attnmux.explain_paged(*arguments)


@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_vllm_under_autocast_fills_results_of_the_callers_dtype(way):
    def step(query, key, key_cache, value_cache):
        out, tmp_out, sums = torch.empty_like(query), query.new_zeros(2, 2, 1, 16), torch.zeros(2, 2, 1)
        tables = torch.tensor([[1], [0]]), torch.tensor([3, 1])
        vllm.reshape_and_cache(key, key, key_cache, value_cache, torch.tensor([10, 0]), "auto", 1.0, 1.0)
        vllm.paged_attention_v2(
            out, sums, sums.clone(), tmp_out, query, key_cache, value_cache, 1, 0.3, *tables, 8, 3, None, "auto", 1, 1
        )
        return out, tmp_out

    def caches():
        return tokens(2, 1, 2, 8, 8, dtype=torch.bfloat16), tokens(2, 1, 16, 8, dtype=torch.bfloat16)

    inputs = tokens(2, 2, 16), tokens(2, 1, 16)
    expected = step(*[each.bfloat16() for each in inputs], *caches())
    if way == "compiled":
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
    elif way == "exported":
        step = torch.export.export(Step(step), (*inputs, *caches())).module()
    with torch.autocast("cpu", torch.bfloat16):
        results = step(*inputs, *caches())
    torch.testing.assert_close(results, [each.float() for each in expected], rtol=0, atol=0)


def vllm_step(query, key, key_cache, value_cache):
    table, lengths, positions = torch.tensor([[1], [0]]), torch.tensor([3, 1]), torch.tensor([2, 0])
    out, query, key = torch.empty_like(query), query.clone(), key.clone()
    vllm.rotary_embedding(positions, query, key, 16, torch.linspace(-1, 1, 32).view(4, 8), True)
    vllm.reshape_and_cache(key, key, key_cache, value_cache, torch.tensor([10, 0]), "fp8", 0.5, 0.5)
    vllm.paged_attention_v1(out, query, key_cache, value_cache, 1, 0.3, table, lengths, 8, 3, None, "fp8", 0.5, 0.5)
    return out


def vllm_caches():
    return torch.zeros(2, 1, 1, 8, 16, dtype=torch.uint8), torch.zeros(2, 1, 16, 8, dtype=torch.uint8)


def test_a_vllm_step_compiles_whole():
    inputs, eager, compiled = (tokens(2, 2, 16), tokens(2, 1, 16)), vllm_caches(), vllm_caches()
    out = torch.compile(vllm_step, fullgraph=True, backend="aot_eager")(*inputs, *compiled)
    torch.testing.assert_close((out, compiled), (vllm_step(*inputs, *eager), eager), rtol=0, atol=0)
    assert out.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_size": 16}, "block_size and num_kv_heads must be the cache's"),
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype must be one of"),
        ({"key_cache": torch.zeros(2, 8, 1, 16, dtype=torch.uint8)}, "key_cache must have shape"),
        ({"block_tables": torch.tensor([[0], [2]])}, r"block_tables\[1, 0\] is 2"),
        ({"max_seq_len": 2}, r"seq_lens\[0\] is 3, but must not exceed max_seq_len"),
        ({"max_seq_len": 513}, "max_logits needs 2 partitions"),
    ],
)
def test_vllm_names_a_bad_argument_and_writes_nothing(change, message):
    key_cache, value_cache = vllm_caches()
    written = torch.ones(2, 2, 16), torch.ones(2, 2, 1), torch.ones(2, 2, 1), torch.ones(2, 2, 1, 16)
    arguments = {
        "query": tokens(2, 2, 16), "key_cache": key_cache, "value_cache": value_cache, "num_kv_heads": 1, "scale": 1.0,
        "block_tables": torch.tensor([[1], [0]]), "seq_lens": torch.tensor([3, 1]), "block_size": 8, "max_seq_len": 3,
        "alibi_slopes": None, "kv_cache_dtype": "fp8", "k_scale": 1.0, "v_scale": 1.0,
    }  # fmt: skip
    with pytest.raises(ValueError, match=message):
        vllm.paged_attention_v2(*written, **arguments | change)
    assert all((each == 1).all() for each in written)
