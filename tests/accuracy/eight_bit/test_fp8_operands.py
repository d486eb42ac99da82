"""fp8 queries, keys and values, held to the accuracy rule on the values that they and their scales stand for."""

import itertools
import math

import pytest
import torch
from caches import Paged, bits, check_sequence
from inputs import normal

import attnmux
from attnmux._accuracy import Formula, judge

FP8 = torch.float8_e4m3fn
BATCH, HEADS, KV_HEADS, DIM = 3, 4, 2, 64
attend = attnmux.scaled_dot_product_attention


def operand(*shape, device="cpu", seed=0):
    """Fills the dtype's range, as a quantiser would."""
    return normal(*shape, dtype=torch.float32, device=device, seed=seed, std=90).clamp(-448, 448).to(FP8)


def dense_operands(device="cpu"):
    shapes = (BATCH, HEADS, 70, DIM), (BATCH, KV_HEADS, 90, DIM), (BATCH, KV_HEADS, 90, DIM)
    return [operand(*shape, device=device, seed=seed) for seed, shape in enumerate(shapes)]


def make_scales(shape, device="cpu", size=4 / 90):
    """They give peaked scores, of std 16. With no shape they are numbers."""
    generator = torch.Generator().manual_seed(5)
    draws = [size * (0.7 + 0.6 * torch.rand(shape or (), generator=generator)) for _ in range(3)]
    names = "q_scale", "k_scale", "v_scale"
    return {name: draw.item() if shape is None else draw.to(device) for name, draw in zip(names, draws, strict=True)}


def for_each_head(scales, device):
    """(sequences, KV heads) of what multiplies the scores, and of what multiplies the values."""
    q, k, v = (torch.as_tensor(each, dtype=torch.float64, device=device) for each in scales.values())
    return (q * k).expand(BATCH, KV_HEADS), v.expand(BATCH, KV_HEADS)


def check_dense(results, query, key, value, scales, **arguments):
    __tracebackhide__ = True
    of_scores, of_values = (each[..., None, None] for each in for_each_head(scales, query.device))
    formula = Formula(query.to(results[0].dtype), key.double() * of_scores, value.double() * of_values, **arguments)
    verdicts = judge(formula, dict(zip(("out", "lse"), results, strict=False)))
    assert all(verdict.passed for verdict in verdicts), [str(verdict) for verdict in verdicts]


every_form_of_scale = pytest.mark.parametrize("shape", [None, (), (KV_HEADS,), (BATCH, 1), (BATCH, KV_HEADS)], ids=str)


@every_form_of_scale
@pytest.mark.parametrize("out_dtype", [None, torch.float16])
def test_dense(device, shape, out_dtype):
    qkv, scales = dense_operands(device), make_scales(shape, device)
    results = attend(*qkv, is_causal=True, enable_gqa=True, return_lse=True, out_dtype=out_dtype, **scales)
    assert results[0].dtype == (out_dtype or torch.bfloat16)
    check_dense(results, *qkv, scales, is_causal=True)


@pytest.mark.parametrize("shape", [None, (BATCH, KV_HEADS)], ids=str)
def test_score_changes_see_the_scaled_scores(device, shape):
    qkv, scales = dense_operands(device), make_scales(shape, device)
    arguments = {"attn_mask": normal(70, 90, device=device), "scale": -0.1, "softcap": 30.0, "window": (40, 5)}
    arguments |= {"sinks": normal(HEADS, device=device, std=20), "alibi_slopes": normal(HEADS, device=device).abs()}
    check_dense(attend(*qkv, **arguments, **scales, enable_gqa=True, return_lse=True), *qkv, scales, **arguments)


@pytest.mark.parametrize("ratio", [1e-12, 1e12])
def test_only_the_product_of_the_first_two_scales_counts(device, ratio):
    qkv, scales = dense_operands(device), make_scales((KV_HEADS,), device)
    scales = {"q_scale": scales["q_scale"] * ratio, "k_scale": scales["k_scale"] / ratio, "v_scale": ratio}
    check_dense([attend(*qkv, **scales, enable_gqa=True)], *qkv, scales)


def test_with_no_scale_it_is_the_bf16_call(device):
    qkv, arguments = dense_operands(device), {"scale": 1e-4, "enable_gqa": True}
    with attnmux.record() as calls:
        out = attend(*qkv, **arguments)
    assert calls == {attnmux.explain(*qkv, **arguments).backend: 1}
    assert torch.equal(out, attend(*[each.bfloat16() for each in qkv], **arguments))


@every_form_of_scale
def test_packed(device, shape):
    query, key, value = (operand(60, heads, DIM, device=device, seed=seed) for seed, heads in enumerate((4, 2, 2)))
    edges, scales = [2, 25, 25, 55], make_scales(shape, device)
    offsets = torch.tensor(edges, dtype=torch.int32, device=device)
    out, lse = attnmux.varlen_attention(
        query, key, value, offsets, offsets, 30, 30, is_causal=True, return_lse=True, **scales
    )
    assert not out[:2].any() and not out[55:].any()
    for ends, k_scale, v_scale in zip(itertools.pairwise(edges), *for_each_head(scales, device), strict=True):
        rows = slice(*ends)
        tensors = query[rows].bfloat16(), key[rows], value[rows]
        check_sequence(*tensors, out[rows], lse[:, rows], k_scale=k_scale, v_scale=v_scale)


@every_form_of_scale
@pytest.mark.parametrize("is_packed", [False, True])
def test_paged(device, shape, is_packed):
    cache, scales = Paged(device, [40, 7, 21], dtype=FP8), make_scales(shape, device, size=0.4)
    query = operand(BATCH, 5, HEADS, DIM, device=device)
    given = query.flatten(0, 1) if is_packed else query
    keywords = scales | {"cu_seqlens_q": torch.arange(0, 16, 5, device=device) if is_packed else None}
    with attnmux.record() as calls:
        out, lse = attnmux.paged_attention(given, *cache.arguments, return_lse=True, **keywords)
    assert calls == {attnmux.explain_paged(given, *cache.arguments, **keywords).backend: 1}
    lses = lse.split(5, 1) if is_packed else lse
    parts = query.bfloat16(), cache.keys, cache.values, out.view(query.shape), lses, *for_each_head(scales, device)
    for *tensors, k_scale, v_scale in zip(*parts, strict=True):
        check_sequence(*tensors, k_scale=k_scale, v_scale=v_scale)


def test_jagged_tensors_take_a_scale_for_each_sequence():
    tokens, offsets, scales = operand(30, KV_HEADS, DIM), torch.tensor([0, 9, 12, 30]), make_scales((BATCH, 1))
    nested = torch.nested.nested_tensor_from_jagged(tokens, offsets).transpose(1, 2)
    out = attend(nested, nested, nested, **scales).transpose(1, 2).values()
    assert torch.equal(out, attnmux.varlen_attention(tokens, tokens, tokens, offsets, offsets, 18, 18, **scales))


class Scaled(torch.nn.Module):
    def forward(self, query, key, value, scale):
        return attend(query, key, value, enable_gqa=True, q_scale=scale, k_scale=0.05, v_scale=scale)


def under_autocast(module, inputs):
    with torch.autocast("cpu"):
        return module(*inputs)


@pytest.mark.parametrize(
    "through",
    [
        lambda module, inputs: torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs),
        lambda module, inputs: torch.export.export(module, inputs).module()(*inputs),
        lambda module, inputs: torch.vmap(module)(*inputs),
        under_autocast,
        lambda module, inputs: under_autocast(torch.compile(module, backend="aot_eager", fullgraph=True), inputs),
    ],
    ids=["compile", "export", "vmap", "autocast", "compiled autocast"],
)
def test_torchs_transforms_change_no_bit(through):
    inputs = *dense_operands(), make_scales((BATCH, KV_HEADS))["q_scale"]
    assert torch.equal(through(Scaled(), inputs), Scaled()(*inputs))


def test_out_gives_its_dtype_and_the_output_follows_the_querys_memory_order():
    (query, key, value), scales = dense_operands(), make_scales((BATCH, KV_HEADS))
    query = query.transpose(1, 2).contiguous().transpose(1, 2)
    expected = attend(query, key, value, enable_gqa=True, out_dtype=torch.float16, **scales)
    out = torch.full(query.shape, math.nan, dtype=torch.float16)
    assert attend(query, key, value, enable_gqa=True, out=out, **scales) is out
    assert torch.equal(out, expected) and expected.stride() == query.stride()


def test_out_cannot_overwrite_the_cache():
    cache = Paged("cpu", [40], dtype=FP8)
    before, out = bits(cache.key_cache).clone(), cache.key_cache.view(torch.bfloat16).flatten()[:256].view(1, 1, 4, 64)
    with pytest.raises(ValueError, match="out must not share memory with key_cache"):
        attnmux.paged_attention(operand(1, 1, 4, 64), *cache.arguments, out=out)
    assert torch.equal(bits(cache.key_cache), before)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": operand(1, 2, 4, 8).requires_grad_()}, ValueError, "fp8 operands have no backward"),
        ({"v_scale": torch.ones(2, requires_grad=True)}, ValueError, "fp8 operands have no backward"),
        ({"key": normal(1, 2, 4, 8)}, TypeError, "key must have dtype torch.float8_e4m3fn, got torch.bfloat16"),
        ({"query": normal(1, 2, 4, 8), "k_scale": 2.0}, TypeError, "go with a query of dtype torch.float8_e4m3fn"),
        ({"query": normal(1, 2, 4, 8), "out_dtype": torch.float16}, TypeError, "out_dtype go with a query of dtype"),
        ({"q_scale": torch.ones(3)}, ValueError, r"q_scale must broadcast to \(sequences, KV heads\) = \(1, 2\)"),
        ({"k_scale": 0.0}, ValueError, "k_scale must be positive"),
        ({"v_scale": "2"}, TypeError, "v_scale must be a number"),
        ({"out_dtype": torch.float32}, TypeError, "out_dtype must be torch.bfloat16 or torch.float16"),
        ({"out": normal(1, 2, 4, 8), "out_dtype": torch.float16}, TypeError, "out must have dtype torch.float16"),
        ({"out": normal(2, 2, 4, 8)}, ValueError, "out must have shape"),
    ],
)
@pytest.mark.parametrize("function", [attend, attnmux.explain])
def test_bad_arguments(function, change, error, words):
    with pytest.raises(error, match=words):
        function(**dict.fromkeys(("query", "key", "value"), operand(1, 2, 4, 8)) | change)


def test_a_16_bit_query_on_a_cache_takes_no_scale():
    with pytest.raises(TypeError, match="q_scale and out_dtype go with a query of dtype"):
        attnmux.paged_attention(normal(1, 1, 4, 64), *Paged("cpu", [9], dtype=FP8).arguments, q_scale=2.0)


@pytest.mark.parametrize("shape", [(0, 2, 4, 8), (1, 0, 4, 8), (1, 2, 0, 8)])
def test_empty_calls(shape):
    tokens, scale = operand(*shape), torch.ones(shape[:2])
    assert attend(tokens, tokens, tokens, q_scale=scale, v_scale=scale).shape == shape
