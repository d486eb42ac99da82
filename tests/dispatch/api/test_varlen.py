"""`varlen_attention`: its arguments, its two routes on `math`, and its place in autograd and the compilers."""

import functools
import itertools

import pytest
import torch
from calls import assert_same, opcheck, randn, with_gradients

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux import varlen_attention
from attnmux.backends._math import attention as math_attention
from attnmux.backends._math import tiles

CPU = torch.device("cpu")
CU_Q, CU_K = torch.tensor([1, 1, 20, 23, 40, 44]), torch.tensor([0, 7, 30, 30, 39, 60])


def packed(dtype=torch.float64, device=CPU, heads=(4, 2, 2), dim=8):
    shapes = [(tokens, count, dim) for tokens, count in zip((46, 62, 62), heads, strict=True)]
    return randn(device, *shapes, dtype=dtype, grad=True)


def varlen(query, key, value, sinks=None, **options):
    return varlen_attention(query, key, value, CU_Q, CU_K, 19, 23, sinks=sinks, **options)


def one_at_a_time(query, key, value, sinks=None, alibi_slopes=None, causal_align="bottom_right", **options):
    heads = max(query.shape[1], key.shape[1])
    out, lse = query.new_zeros(46, heads, 8), query.new_full((heads, 46), -torch.inf)
    spans = zip(itertools.pairwise(CU_Q.tolist()), itertools.pairwise(CU_K.tolist()), strict=True)
    for index, (queries, keys) in enumerate(spans):
        queries, keys = slice(*queries), slice(*keys)
        slopes = None if alibi_slopes is None else alibi_slopes.expand(5, heads)[index]
        tensors = (each.transpose(0, 1) for each in (query[queries], key[keys], value[keys]))
        changes = {"enable_gqa": True, "causal_align": causal_align, "return_lse": True} | options
        part, lse[:, queries] = sdpa(*tensors, sinks=sinks, alibi_slopes=slopes, **changes)
        out[queries] = part.transpose(0, 1)
    return out, lse


@pytest.fixture(params=["offsets read", "offsets unread"])
def route(request, monkeypatch):
    """Both of `math`'s routes, over several tiles. The second is the one that a GPU takes."""
    monkeypatch.setattr(tiles, "_CPU_BUDGET", tiles._Budget(16, 16 * 24, 2**11))
    if request.param == "offsets unread":
        monkeypatch.setattr(math_attention, "sequence_spans", lambda *arguments: None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"is_causal": True, "causal_align": "top_left", "alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 1])},
        {"window": (5, 2), "softcap": 2.0, "alibi_slopes": torch.linspace(0, 1, 20).view(5, 4)},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize("sinks", [False, True])
def test_is_the_dense_call_on_each_sequence(route, options, sinks):
    inputs = packed() + randn(CPU, (4,), dtype=torch.float64, grad=True) * sinks
    actual = with_gradients(functools.partial(varlen, return_lse=True, **options), inputs)
    assert_same(actual, with_gradients(functools.partial(one_at_a_time, **options), inputs))


@pytest.mark.parametrize("heads", [(6, 2, 3), (1, 3, 3)])
def test_head_counts_that_need_repeating(heads):
    inputs = packed(heads=heads)
    actual = with_gradients(functools.partial(varlen, return_lse=True, enable_gqa=heads[0] > 1), inputs)
    assert_same(actual, with_gradients(functools.partial(one_at_a_time, enable_gqa=heads[0] > 1), inputs))


def test_dropout_takes_a_sequence_for_a_batch_entry(route):
    inputs = randn(CPU, *[(3, 21, 2, 8)] * 3, dtype=torch.float64, grad=True)
    offsets = torch.arange(4) * 21

    def as_packed(*tensors):
        flat = (each.flatten(0, 1) for each in tensors)
        return varlen_attention(*flat, offsets, offsets, 21, 21, dropout_p=0.4).view(3, 21, 2, 8)

    def as_batch(*tensors):
        return sdpa(*(each.transpose(1, 2) for each in tensors), dropout_p=0.4).transpose(1, 2)

    torch.manual_seed(0)
    actual = with_gradients(as_packed, inputs)
    torch.manual_seed(0)
    assert_same(actual, with_gradients(as_batch, inputs))


@pytest.mark.parametrize("spoilt", range(4), ids=["query", "key", "value", "grad_out"])
def test_nan_stays_in_its_sequence_and_comes_out_there(route, spoilt):
    def results(query, key, value, grad_out):
        out = varlen(*[each.requires_grad_() for each in (query, key, value)], softcap=3.0)
        return out, *torch.autograd.grad(out, (query, key, value), grad_out)

    tensors = [each.detach() for each in packed()] + randn(CPU, (46, 4, 8), dtype=torch.float64)
    expected = results(*[each.clone() for each in tensors])
    tensors[spoilt][10, 0, 3] = tensors[spoilt][-1] = torch.nan
    actual = results(*tensors)
    for got, clean, rows in zip(actual, expected, [slice(1, 20)] * 2 + [slice(7, 30)] * 2, strict=True):
        assert torch.equal(got[: rows.start], clean[: rows.start]) and torch.equal(got[rows.stop :], clean[rows.stop :])
    assert actual[1][10, 0].isnan().all()
    assert actual[0].isnan().any(-1).sum() == (1, 38, 38, 0)[spoilt]


@pytest.mark.parametrize(("queries", "keys", "offsets"), [(0, 5, [0, 0]), (5, 0, [0, 0]), (5, 5, [2])])
def test_empty_calls(route, queries, keys, offsets):
    inputs = randn(CPU, (queries, 2, 8), (keys, 2, 8), (keys, 2, 8), grad=True)
    offsets = torch.tensor(offsets)
    slopes = torch.ones(len(offsets) - 1, 2)
    call = functools.partial(varlen_attention, return_lse=True, alibi_slopes=slopes)
    out, lse, *grads = with_gradients(lambda *tensors: call(*tensors, offsets, offsets, 0, 0), inputs)
    assert lse.shape == (2, queries) and (lse == -torch.inf).all()
    assert not any(each.any() for each in (out, *grads))


def test_math_reads_no_value_off_the_cpu():
    inputs = packed(device=torch.device("meta"))
    offsets = CU_Q.to("meta"), CU_K.to("meta", torch.int32)
    out = varlen_attention(*inputs, *offsets, 19, 23, is_causal=True, dropout_p=0.1)
    assert [each.shape for each in torch.autograd.grad(out.sum(), inputs)] == [each.shape for each in inputs]


def test_out_and_memory_order():
    query, key, value = (each.detach().transpose(0, 1).contiguous().transpose(0, 1) for each in packed())
    result = varlen(query, key, value)
    assert result.stride() == query.stride()
    out = torch.full((46, 4, 16), torch.nan, dtype=torch.float64)[..., ::2]
    assert varlen(query, key, value, out=out) is out and torch.equal(out, result)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_k": CU_K.tolist()}, TypeError, "cu_seqlens_k must be a tensor"),
        ({"cu_seqlens_k": CU_K.float()}, TypeError, "cu_seqlens_k must have dtype torch.int32 or torch.int64"),
        ({"cu_seqlens_k": CU_K.to("meta")}, ValueError, "cu_seqlens_k must be on query's device"),
        ({"cu_seqlens_q": CU_Q[None]}, ValueError, r"cu_seqlens_q must have shape \(sequences \+ 1,\)"),
        ({"cu_seqlens_k": CU_K[1:]}, ValueError, "must have cu_seqlens_q's 6 entries, got 5"),
        ({"cu_seqlens_q": CU_Q.flip(0)}, ValueError, r"cu_seqlens_q\[1\] is 40, but must .* not below"),
        ({"cu_seqlens_q": CU_Q - 2}, ValueError, r"cu_seqlens_q\[0\] is -1"),
        ({"cu_seqlens_k": CU_K + 3}, ValueError, r"cu_seqlens_k\[5\] is 63, but must .* 62 tokens"),
        ({"max_seqlen_k": 22}, ValueError, "max_seqlen_k is 22, but sequence 1 has 23 tokens"),
        ({"max_seqlen_q": 19.0}, TypeError, "max_seqlen_q must be an int"),
        ({"query": torch.zeros(1, 46, 4, 8)}, ValueError, r"must be \(tokens, heads, head dim\)"),
        ({"value": torch.zeros(63, 2, 8)}, ValueError, "value must have key's number of tokens"),
        ({"alibi_slopes": torch.zeros(4, 4)}, ValueError, r"\(sequences, heads\) = \(5, 4\)"),
        ({"backend": "torch"}, attnmux.NoBackendError, "torch: does not support packed sequences"),
    ],
)
def test_bad_arguments_write_nothing(changes, error, message):
    out = torch.ones(46, 4, 8)
    good = dict(zip(("query", "key", "value"), packed(torch.float32), strict=True))
    good |= {"cu_seqlens_q": CU_Q, "cu_seqlens_k": CU_K, "max_seqlen_q": 19, "max_seqlen_k": 23, "out": out}
    with pytest.raises(error, match=message), torch.no_grad():
        varlen_attention(**good | changes)
    assert (out == 1).all()


def test_opcheck():
    inputs = packed(torch.float32) + randn(CPU, (4,), grad=True)
    opcheck(functools.partial(varlen, is_causal=True, dropout_p=0.2, return_lse=True), inputs)


def test_one_graph_serves_every_packing():
    def function(query, key, value, offsets, longest):
        return varlen_attention(query, key, value, offsets, offsets, longest, longest, is_causal=True, return_lse=True)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, offsets in enumerate(([0, 5, 17], [0, 3, 3, 20, 29], [0, 11, 12, 23])):
        inputs = randn(CPU, *[(offsets[-1], 2, 8)] * 3, grad=True)
        rest = {"offsets": torch.tensor(offsets), "longest": 20 + index}
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = with_gradients(functools.partial(compiled, **rest), inputs)
        assert_same(actual, with_gradients(functools.partial(function, **rest), inputs))
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[3\] is 24"):
        compiled(*inputs, torch.tensor([0, 11, 12, 24]), 20)


def test_second_and_forward_derivatives():
    offsets = torch.tensor([0, 2, 2, 5])
    inputs = randn(CPU, (6, 2, 2), (6, 1, 2), (6, 1, 2), (2,), dtype=torch.float64, grad=True)

    def function(query, key, value, sinks):
        return varlen_attention(query, key, value, offsets, offsets, 3, 3, is_causal=True, sinks=sinks)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_vmap_over_tensors_and_offsets():
    def function(tokens, offsets):
        return varlen_attention(tokens, tokens, tokens, offsets, offsets, 9, 9, window=(2, 1), return_lse=True)

    (tokens,), offsets = randn(CPU, (2, 9, 2, 4)), torch.tensor([[0, 4, 9], [0, 1, 7]])
    expected = [torch.stack(each) for each in zip(*map(function, tokens, offsets), strict=True)]
    assert_same(torch.vmap(function)(tokens, offsets), expected)


def test_explicit_pair_and_explain():
    inputs = packed()
    options = {"cu_seqlens_q": CU_Q, "cu_seqlens_k": CU_K, "enable_gqa": True, "is_causal": True}
    out, lse, state = attnmux.attention_forward(*inputs, **options)
    grad_out, grad_lse = (randn(CPU, each.shape, dtype=each.dtype, seed=9)[0] for each in (out, lse))
    grads = attnmux.attention_backward(grad_out, *inputs, out, state, grad_lse=grad_lse, **options)
    same = functools.partial(varlen, is_causal=True, causal_align="top_left", return_lse=True)
    assert_same([out, lse, *grads], with_gradients(same, inputs))
    assert attnmux.explain(*inputs, **options).refusals["torch"] == ["does not support packed sequences"]


def test_nan_stays_in_its_sequence_under_create_graph():
    query, key, value = (each.detach() for each in packed())
    query[10, 0, 3] = query[-1] = key[-1] = torch.nan
    out = varlen(*[each.requires_grad_() for each in (query, key, value)])
    grad_out = 2 * out.detach() + 1
    grad_out[-1] = torch.nan
    grads = torch.autograd.grad(out, (query, key, value), grad_out, create_graph=True)
    assert grads[0].isnan().any(-1).nonzero().tolist() == [[10, 0]]
    assert not any(grad[30:].isnan().any() for grad in grads[1:])
