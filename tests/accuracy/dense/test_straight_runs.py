"""Calls whose middle query sees at least 1536 keys. On `hopper` their unmasked steps have loops of their own."""

from dataclasses import replace

import pytest
import torch
from checks import assert_same_bits, check_forward
from inputs import PEAKED, make_qkv
from targets import in_half_dtypes, on_hopper
from variants import Packing, Variant, check_variants

import attnmux
from tests.accuracy.dense.test_max_logit import assert_largest, largest_scores

pytestmark = on_hopper

in_each_bucket = pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 64), (96, 96), (128, 128), (192, 128)])
calm_and_peaked = pytest.mark.parametrize("score_std", [1, PEAKED])


@in_half_dtypes
@in_each_bucket
@calm_and_peaked
def test_each_edge_of_the_band(target, dtype, head_dim, value_dim, score_std):
    call = Variant(1, 6, 3, 1859, 4501, head_dim, value_dim, dtype, score_std, return_lse=True, mode="inference")
    lower_right = replace(call, causal_align="bottom_right")
    packing = Packing((2100, 30, 0, 900), (4300, 0, 500, 4421), before=3, after=5)
    check_variants(
        target,
        call,
        replace(lower_right, is_causal=True, sinks="frozen"),
        replace(lower_right, window=(1500, 201)),
        replace(call, queries=4000, keys=1700, window=(2000, 100)),  # the last rows see no key
        replace(lower_right, packing=packing, window=(1700, 0)),
    )


@pytest.mark.memcheck
@in_half_dtypes
@pytest.mark.parametrize("jump", [8.0, 100.0, 3000.0])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_few_rows_whose_scores_jump_between_calm_stretches(target, dtype, head_dim, jump):
    """Their warp makes the others track row_max with it, and all go back to betting."""
    query, key, value = make_qkv(target, (1, 36, 384, head_dim), keys=17_000, kv_heads=1, dtype=dtype)
    query[..., 0], key[..., 0] = 0, 0
    query[:, :, 20::64, 0] = head_dim**0.5
    key[:, :, [14_000, 11_000, 40], 0] = jump * torch.tensor([1, 2, 3], dtype=dtype, device=target.device)
    check_forward(target, query, key, value, enable_gqa=True, return_lse=True)


@in_half_dtypes
@in_each_bucket
@pytest.mark.parametrize("score_std", [1, PEAKED, 3000])
def test_the_first_rows_of_a_long_call_are_those_of_a_short_one(target, dtype, head_dim, value_dim, score_std):
    qkv = make_qkv(target, (2, 8, 3300, head_dim), value_dim=value_dim, dtype=dtype, score_std=score_std)

    def first_rows(tokens):
        out, lse = target.attend(*(each[:, :, :tokens] for each in qkv), is_causal=True, return_lse=True)
        return {"out": out[:, :, :2000], "lse": lse[:, :, :2000]}

    assert_same_bits(first_rows(3300), first_rows(2000))


@calm_and_peaked
@pytest.mark.parametrize("head_dim", [64, 128])
def test_largest_scores(target, head_dim, score_std):
    query, key, value = make_qkv(target, (1, 4, 400, head_dim), keys=4700, score_std=score_std)
    _, largest = attnmux.scaled_dot_product_attention(query, key, value, return_max_logit=True, backend="hopper")
    assert_largest(largest, largest_scores(query, key))
