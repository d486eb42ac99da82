"""Jagged nested tensors through the dense call."""

import functools

import pytest
import torch
from calls import assert_same, fused_backend, randn, served_by, with_gradients
from torch.nested import nested_tensor_from_jagged

import attnmux
from attnmux import scaled_dot_product_attention as sdpa

CPU = torch.device("cpu")
PACKED_BACKENDS = {
    "torch": "math",
    "math": "math",
    "hopper": "hopper",
    "cudnn": "cuda",
    "cuda": "cuda",
    "aotriton": "aotriton",
}
QUERIES, KEYS = [0, 5, 5, 22], [0, 9, 13, 30]
OPTIONS = {"is_causal": True, "causal_align": "bottom_right", "enable_gqa": True, "return_lse": True}


def values(device, queries=22, keys=30):
    return randn(device, (queries, 4, 16), (keys, 2, 16), (keys, 2, 16), grad=True)


def nest(tensor, offsets, lengths=None):
    return nested_tensor_from_jagged(tensor, offsets, lengths).transpose(1, 2)


def as_nested(query, key, value, offsets_q, offsets_k, attend=sdpa):
    query = nest(query, offsets_q)
    out, lse = attend(query, nest(key, offsets_k), nest(value, offsets_k), **OPTIONS)
    return (out + query).transpose(1, 2).flatten(2).values(), lse.values()


def as_packed(query, key, value, offsets_q, offsets_k):
    out, lse = attnmux.varlen_attention(query, key, value, offsets_q, offsets_k, 30, 30, **OPTIONS)
    return (out + query).flatten(1), lse


@pytest.mark.parametrize("compiled", ["eager", "the call", "the nesting too"])
def test_is_the_packed_call(device, compiled):
    whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    function = {
        "eager": as_nested,
        "the call": functools.partial(as_nested, attend=whole(sdpa)),
        "the nesting too": whole(as_nested),
    }[compiled]
    torch.compiler.reset()
    for queries in (QUERIES, [0, 1, 12, 19]):
        inputs = [*values(device, queries[-1]), torch.tensor(queries, device=device), torch.tensor(KEYS, device=device)]
        with served_by(PACKED_BACKENDS[fused_backend(device)]):
            actual = with_gradients(function, inputs)
        assert_same(actual, with_gradients(as_packed, inputs))


def test_gaps_between_sequences_are_unused():
    offsets, lengths = torch.tensor([0, 8, 16, 24]), torch.tensor([5, 0, 7])
    used = torch.tensor([*range(5), *range(16, 23)])
    inputs = [torch.full_like(each, torch.nan).index_copy(0, used, each[used]) for each in values(CPU, 24, 24)]

    def with_gaps(*tensors):
        out, lse = sdpa(*(nest(each, offsets, lengths) for each in tensors), **OPTIONS)
        return out.values()[:, used].transpose(0, 1), lse.values()[:, used]

    def gapless(*tensors):
        ends = torch.tensor([0, 5, 5, 12])
        return attnmux.varlen_attention(*(each[used] for each in tensors), ends, ends, 7, 7, **OPTIONS)

    assert_same(with_gradients(with_gaps, inputs), with_gradients(gapless, inputs))


@pytest.mark.parametrize("shape", [(8,), (2, 6, 8)], ids=["no heads", "jagged batch"])
def test_other_shapes_that_torch_takes(shape):
    parts = randn(CPU, (3, *shape), (5, *shape))
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged)
    assert_same(sdpa(nested, nested, nested).unbind(), [sdpa(part, part, part) for part in parts])


def test_autocast_and_explain():
    nested = nest(values(CPU)[0], torch.tensor(QUERIES))
    with torch.autocast("cpu"):
        assert sdpa(nested, nested, nested).dtype == torch.bfloat16
    assert attnmux.explain(nested, nested, nested).refusals["torch"] == ["does not support packed sequences"]


def test_bad_arguments():
    query = values(CPU)[0]
    nested = nest(query, torch.tensor(QUERIES))
    for changes, error, message in [
        ({"attn_mask": torch.ones(1)}, ValueError, "take no attn_mask"),
        ({"out": nested}, ValueError, "take no out"),
        ({"key": query}, TypeError, "key must be a jagged nested tensor"),
        ({"query": query}, TypeError, "key must be a dense tensor"),
        ({"key": nested.transpose(1, 2)}, ValueError, "key must have query's batch size, rank and jagged dimension"),
        ({"value": nest(query, torch.tensor([0, 4, 5, 22]))}, ValueError, r"got \[5, 0, 17\] and \[4, 1, 17\]"),
    ]:
        with pytest.raises(error, match=message):
            sdpa(**{"query": nested, "key": nested, "value": nested} | changes)


def test_lengths_that_differ_are_found_where_the_host_cannot_compare_them(device):
    (tokens,) = randn(device, (12, 2, 16))
    key, value = (
        torch.nested.nested_tensor_from_jagged(tokens, torch.tensor([0, cut, 12], device=device)).transpose(1, 2)
        for cut in (5, 6)
    )
    compiled = torch.compile(attnmux.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match=r"cu_seqlens_k\[1\] is -1"):
        assert compiled(key, key, value).values().isnan().all()  # on a GPU, where the next call raises
        attnmux.scaled_dot_product_attention(key, key, key)
