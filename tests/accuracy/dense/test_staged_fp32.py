"""fp32 calls on `aotriton`, whose scores pass through memory a box at a time."""

import math
from dataclasses import replace

import pytest
import torch
from checks import assert_meets_rule, assert_same_bits, check, run
from inputs import PEAKED, make_grad_out, make_qkv
from masks import Mask
from targets import on_wide_targets
from variants import FEATURES, Variant, check_variants

from attnmux._accuracy import Sample
from tests.accuracy.dense import test_few_keys as few_keys
from tests.accuracy.dense.test_row_independence import check_rows_stay, in_two_spreads

pytestmark = on_wide_targets

SMALL = Variant(batch=1, heads=1, head_dim=136, value_dim=72, dtype=torch.float32, return_lse=True)
_BIAS = Mask("tiles", "bias", grad=True)
_EVERYTHING = {"dropout_p": 0.2, "softcap": 20.0, "alibi": "bh", "sinks": "frozen"}
# A box is at most 64 tiles long, so these thin calls take several.
THIN_CALLS = {
    "keys": replace(SMALL, queries=9, keys=4200, value_dim=136, mask=replace(_BIAS, axes="hq")),
    "queries": replace(SMALL, queries=4200, keys=9, mask=replace(_BIAS, axes="k"), **_EVERYTHING),
    "group": replace(SMALL, batch=2, heads=66, kv_heads=1, queries=5, keys=20, mask=replace(_BIAS, axes="hqk")),
    "keys with no query": replace(SMALL, queries=9, keys=4200, value_dim=136, is_causal=True),
    "queries with no key": replace(SMALL, queries=4200, keys=9, is_causal=True, causal_align="bottom_right"),
}


@pytest.mark.memcheck
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(target, feature):
    check_variants(target, *(replace(FEATURES[feature], head_dim=dim, dtype=torch.float32) for dim in (56, 200)))


@pytest.mark.memcheck
@pytest.mark.parametrize("name", THIN_CALLS)
def test_thin_calls_that_take_several_boxes(target, name):
    check_variants(target, THIN_CALLS[name])


@pytest.mark.parametrize(
    ("shape", "kv_heads", "keys", "band"),
    [
        ((3, 7, 1500, 160), 7, 1500, {}),
        ((1, 1, 9000, 136), 1, 9001, {}),
        ((2, 6, 5000, 96), 2, 5000, {"is_causal": True}),
        ((1, 4, 9000, 512), 1, 13000, {"window": (300, 0), "causal_align": "bottom_right"}),
        ((1, 40, 9000, 136), 40, 9000, {"window": (2500, 10)}),
        ((1, 4, 13000, 264), 1, 4200, {"is_causal": True, "causal_align": "bottom_right"}),
        ((1, 2, 4200, 264), 1, 20000, {"is_causal": True}),
        ((1, 1, 70, 264), 1, 300000, {}),
    ],
    ids=["heads", "both lengths", "causal", "window", "wide window", "no key", "no query", "split keys"],
)
def test_scores_that_fill_the_stage_several_times(target, shape, kv_heads, keys, band):
    qkv = make_qkv(target, shape, keys=keys, kv_heads=kv_heads, dtype=torch.float32)
    check(target, *qkv, enable_gqa=True, **band, sample=Sample.spread(*qkv[:2], batches=2, rows=128))


@pytest.mark.parametrize("axes", ["bhqk", "hqk", "bqk", "qk", "bk", "hq"])
def test_a_bias_gradient_over_boxes_that_straddle_batch_entries(target, axes):
    call = replace(SMALL, batch=5, heads=6, kv_heads=3, queries=1100, keys=1300, value_dim=136, score_std=PEAKED)
    biased = replace(call, mask=replace(_BIAS, axes=axes))
    check_variants(target, biased, replace(biased, **_EVERYTHING, window=(200, 50)))


@pytest.mark.parametrize("head_dim", [24, 56, 104, 176, 200])
@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (130, 200), (900, 900)])
def test_backward_finds_the_huge_scores_of_forward_by_any_route(target, head_dim, queries, keys):
    for arguments in ({}, {"attn_mask": torch.ones(1, 1, dtype=torch.bool)}):
        few_keys.test_fp32_backward_finds_the_huge_scores_of_forward(target, head_dim, queries, keys, arguments)


@pytest.mark.memcheck
@pytest.mark.parametrize("band", [{}, {"is_causal": True}], ids=["full", "causal"])
def test_a_bias_with_an_entry_for_every_score_gets_its_gradient_from_the_fused_kernel(target, band):
    call = Variant(head_dim=24, queries=150, keys=700, dtype=torch.float32, mask=_BIAS, dropout_p=0.2, **band)
    check_variants(target, call, replace(call, batch=9, heads=5), replace(call, keys=50), replace(call, softcap=9.0))


def test_a_key_that_only_padding_queries_would_see_changes_no_value_gradient(target):
    query, key, value = make_qkv(target, (1, 1, 20, 136), keys=50, dtype=torch.float32)
    arguments = {"query": query, "value": value, "is_causal": True, "grad_out": make_grad_out(query, value)}
    spoilt = key.index_fill(2, torch.arange(20, 50, device=key.device), math.nan)
    results = run(target, **arguments, key=spoilt)
    assert_meets_rule({name: results[name] for name in ("out", "grad_key", "grad_value")}, **arguments, key=key)


@in_two_spreads
def test_later_tokens_change_no_earlier_row(target, std):
    qkv = make_qkv(target, (1, 2, 512, 264), dtype=torch.float32, score_std=4)
    check_rows_stay(target, qkv, slice(203, None), slice(203, None), std, is_causal=True)


def test_backward_gives_the_same_bits_every_time(target):
    tensors = make_qkv(target, (1, 8, 3000, 192), kv_heads=2, dtype=torch.float32)
    qkv = dict(zip(("query", "key", "value"), tensors, strict=True))
    grad_out = make_grad_out(qkv["query"], qkv["value"])
    assert_same_bits(*(run(target, grad_out, **qkv, enable_gqa=True) for _ in range(2)))


def test_scratch_does_not_grow_with_the_scores(target):
    qkv = make_qkv(target, (1, 1, 32768, 256), dtype=torch.float32)
    leaves = [tensor.requires_grad_() for tensor in qkv]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = target.attend(*leaves)
    torch.autograd.grad(out, leaves, out)
    assert torch.cuda.max_memory_allocated() - before <= 2**27 + 5 * qkv[0].nbytes
