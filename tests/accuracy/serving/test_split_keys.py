"""Dense and packed calls that the kernels for a cache serve. tests/rocm runs the same functions under emulation."""

import itertools
import math

import pytest
import torch
from caches import GPU_READERS, Server, stop_checking_values
from checks import assert_same_bits, check_forward, check_out
from index_faults import OFFSETS, assert_lost, assert_raised_once
from inputs import PEAKED, in_layout, make_qkv
from masks import Mask
from targets import without_forward

_BOTTOM_RIGHT = {"is_causal": True, "causal_align": "bottom_right"}


@pytest.fixture(params=GPU_READERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@pytest.fixture
def target(server, monkeypatch):
    return without_forward(server, monkeypatch)


def needs_decode_kernel(target):
    if target.backend == "hopper":
        pytest.skip("hopper has no decode kernel")


def every_change(target, *slopes_shape):
    slopes = torch.linspace(0, 0.01, math.prod(slopes_shape), device=target.device).view(slopes_shape)
    return {"softcap": 9.0, "alibi_slopes": slopes, "sinks": torch.arange(slopes_shape[-1], device=target.device) * 3.0}


@pytest.mark.parametrize(("queries", "group"), [(17, 1), (64, 2), (40, 4), (130, 1)])
def test_more_queries_on_many_keys(target, queries, group):
    qkv = make_qkv(target, (1, group, queries, 64), keys=2100, kv_heads=1, score_std=PEAKED)
    check_forward(target, *qkv, enable_gqa=True, return_lse=True, **_BOTTOM_RIGHT)


@pytest.mark.parametrize("queries", [20, 70])
def test_more_queries_with_every_score_change(target, queries):
    qkv = make_qkv(target, (2, 2, queries, 40), keys=2300, kv_heads=1, value_dim=24, dtype=torch.float16, score_std=4)
    keywords = {"window": (2060, 3), "causal_align": "bottom_right"} | every_change(target, 2, 2)
    check_forward(target, *qkv, enable_gqa=True, return_lse=True, **keywords)


@pytest.mark.parametrize("pattern", ["left padding", "documents", "specks"])
def test_more_queries_with_a_mask(target, pattern):
    needs_decode_kernel(target)
    qkv = make_qkv(target, (1, 2, 90, 64), keys=2100, kv_heads=1, score_std=PEAKED)
    mask = Mask(pattern, axes="qk").tensor((1, 2, 90, 2100), torch.bfloat16, target.device, seed=1)
    check_forward(target, *qkv, attn_mask=mask, enable_gqa=True, return_lse=True)


@pytest.mark.memcheck
@pytest.mark.parametrize(("layout", "head_dim"), [("sequence_major", 64), ("same_batches", 64), ("offset_1", 20)])
def test_split_keys_in_any_layout(target, layout, head_dim):
    query, *others = make_qkv(target, (2, 4, 33, head_dim), keys=2050, kv_heads=1)
    key, value = (in_layout(each, layout) for each in others)
    check_out(target, query, key, value, "offset_2" if head_dim == 20 else "padded", enable_gqa=True)


@pytest.mark.parametrize(("head_dim", "value_dim", "queries"), [(512, 512, 1), (320, 320, 3), (576, 512, 1)])
def test_wide_heads_with_few_queries(target, head_dim, value_dim, queries):
    qkv = make_qkv(target, (1, 4, queries, head_dim), keys=270, kv_heads=1, value_dim=value_dim, score_std=PEAKED)
    check_forward(target, *qkv, enable_gqa=True, return_lse=True)


WIDE_MASKS = {
    "bool": Mask("random"),
    "padding": Mask("left padding", axes="bk"),
    "bias": Mask("random", "bias", "hqk", layout="odd_rows"),
    "fp32": Mask("tiles", "bias+min", fp32=True, layout="transposed"),
    "no key": Mask("none", "-inf", "q"),
    "all lowest": Mask("none", "min", "hk"),
}


@pytest.mark.memcheck
@pytest.mark.parametrize("mask", WIDE_MASKS)
@pytest.mark.parametrize(
    ("head_dim", "queries", "dtype"), [(512, 1, torch.bfloat16), (328, 19, torch.float16)], ids=str
)
def test_wide_heads_with_a_mask(target, head_dim, queries, dtype, mask):
    qkv = make_qkv(target, (2, 4, queries, head_dim), keys=2061, kv_heads=1, dtype=dtype, score_std=PEAKED)
    attn_mask = WIDE_MASKS[mask].tensor((2, 4, queries, 2061), dtype, target.device, seed=1)
    changes = _BOTTOM_RIGHT | every_change(target, 2, 4) if mask == "bias" else {}
    check_forward(target, *qkv, attn_mask=attn_mask, enable_gqa=True, return_lse=True, **changes)


def test_a_mask_on_values_that_are_part_of_the_keys(target):
    query, key, _ = make_qkv(target, (1, 4, 2, 576), keys=2061, kv_heads=1, score_std=PEAKED)
    mask = Mask("random").tensor((1, 4, 2, 2061), query.dtype, target.device, seed=1)
    check_forward(target, query, key, key[..., :512], attn_mask=mask, enable_gqa=True)


@pytest.mark.memcheck
@pytest.mark.parametrize(("head_dim", "value_dim"), [(264, 264), (384, 384), (512, 64), (100, 512), (576, 512)])
@pytest.mark.parametrize("keywords", [{}, {"is_causal": True}, {"window": (40, 3), "softcap": 9.0}], ids=str)
def test_wide_heads_with_many_queries(target, head_dim, value_dim, keywords):
    if target.backend != "hopper":
        pytest.skip("only hopper's prefill kernel is the fastest for those")
    qkv = make_qkv(target, (3, 6, 700, head_dim), keys=1030, kv_heads=2, value_dim=value_dim, score_std=PEAKED)
    check_forward(target, *qkv, enable_gqa=True, return_lse=True, **keywords)


# The queries and the keys of each sequence. Some tokens lie before the first and after the last.
_PACKED = {
    "decode": [(1, 700), (0, 31), (1, 0), (1, 333), (0, 0), (1, 517)],
    "verify": [(5, 700), (1, 2), (4, 333)],
    "split": [(37, 4100), (3, 0), (9, 2100)],
}


def packed_call(target, requests, margin):
    offsets = [torch.tensor([*itertools.accumulate([margin, *each])]) for each in zip(*requests, strict=True)]
    queries, keys = (int(each[-1]) + margin for each in offsets)
    qkv = make_qkv(target, (1, 2, queries, 64), keys=keys, kv_heads=1, score_std=PEAKED)
    return qkv, {"cu_seqlens_q": offsets[0].to(target.device), "cu_seqlens_k": offsets[1].int().to(target.device)}


@pytest.mark.parametrize("options", ["plain", "top left", "all"])
@pytest.mark.parametrize("kind", _PACKED)
def test_packed_sequences_with_few_queries(target, kind, options):
    if kind != "split":
        needs_decode_kernel(target)
    qkv, offsets = packed_call(target, _PACKED[kind], margin=1)
    keywords = {
        "plain": {},
        "top left": {"window": (3, None)},
        "all": _BOTTOM_RIGHT | every_change(target, len(_PACKED[kind]), 2),
    }[options]
    check_forward(target, *qkv, **offsets, enable_gqa=True, return_lse=True, **keywords)


@pytest.mark.parametrize("kind", ["decode", "split"])
def test_nothing_outside_a_packed_sequence_reaches_it(target, kind):
    if kind != "split":
        needs_decode_kernel(target)
    (query, key, value), offsets = packed_call(target, _PACKED[kind], margin=1)
    (queries, keys), *_ = _PACKED[kind]
    clean = target.attend(query, key, value, **offsets, enable_gqa=True)
    for tensor, count in ((query, queries), (key, keys), (value, keys)):
        tensor[:, :, :1] = tensor[:, :, 1 + count :] = math.nan
    littered = target.attend(query, key, value, **offsets, enable_gqa=True)
    assert_same_bits(*({"out": each[:, :, : 1 + queries]} for each in (clean, littered)))


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("case", OFFSETS)
@pytest.mark.parametrize("kind", ["decode", "split"])
def test_bad_offsets_with_few_queries(target, monkeypatch, kind, case, name):
    if kind != "split":
        needs_decode_kernel(target)
    stop_checking_values(monkeypatch)
    case, scales = OFFSETS[case], {"cu_seqlens_q": 1, "cu_seqlens_k": 100}
    if kind == "split":
        scales = {"cu_seqlens_q": 2, "cu_seqlens_k": 750}
    qkv = make_qkv(target, (1, 1, 11 * scales["cu_seqlens_q"], 16), keys=11 * scales["cu_seqlens_k"])

    def attend(bad):
        offsets = {each: case.tensors(target, scale)[each == bad] for each, scale in scales.items()}
        out, lse = target.attend(*qkv, **offsets, return_lse=True, out=torch.full_like(qkv[0], 7))
        return out[0, 0], lse[0, 0]

    for expected, actual in zip(attend(None), attend(name), strict=True):
        assert_lost(actual, expected, case.lost_rows(scales["cu_seqlens_q"], name == "cu_seqlens_q"), exact=False)
    assert_raised_once(target, case.message(name, scales[name]))
