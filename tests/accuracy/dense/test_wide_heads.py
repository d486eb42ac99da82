"""Head dims above 256 on `hopper`, whose backward stages its scores in memory, a chunk at a time."""

from dataclasses import replace

import pytest
import torch
from checks import assert_same_bits, check, run
from inputs import PEAKED, make_grad_out, make_qkv
from masks import Mask
from targets import in_half_dtypes, on_hopper
from variants import FEATURES, Variant, check_variants

import attnmux
from attnmux._accuracy import Sample
from tests.accuracy.dense.test_extreme_values import check_largest_values
from tests.accuracy.dense.test_row_independence import check_rows_stay, in_two_spreads
from tests.accuracy.masks.test_tile_masks import check_drawn_mask, in_every_form

pytestmark = on_hopper


@pytest.mark.memcheck
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(target, feature):
    variant = FEATURES[feature]
    check_variants(target, replace(variant, head_dim=512, mode="inference" if variant.packing else "training"))


@pytest.mark.memcheck
@in_half_dtypes
@pytest.mark.parametrize(("head_dim", "value_dim"), [(257, 257), (320, 320), (448, 64), (40, 512), (512, 264)])
def test_head_dims(target, dtype, head_dim, value_dim):
    plain = Variant(kv_heads=2, head_dim=head_dim, value_dim=value_dim, dtype=dtype, return_lse=True)
    changes = {"dropout_p": 0.2, "softcap": 20.0, "alibi": "bh", "sinks": "frozen", "window": (200, 50)}
    check_variants(
        target,
        plain,
        replace(plain, scale=-0.05, is_causal=True, deterministic=True),
        replace(plain, queries=1, batch=40),
        replace(plain, **changes, score_std=PEAKED, mask=Mask("tiles", "bias", "bqk", grad=True)),
    )


@in_half_dtypes
@pytest.mark.parametrize(
    ("shape", "kv_heads", "keys", "band"),
    [
        ((3, 3, 2500, 320), 3, 2500, {}),
        ((1, 1, 9000, 320), 1, 9001, {}),
        ((2, 6, 5000, 264), 2, 5000, {"is_causal": True}),
        ((1, 4, 9000, 512), 1, 13000, {"window": (300, 0), "causal_align": "bottom_right"}),
        ((1, 4, 13000, 264), 1, 4200, {"is_causal": True, "causal_align": "bottom_right"}),
        ((1, 2, 4200, 264), 1, 20000, {"is_causal": True}),
        ((1, 130, 300, 264), 1, 300, {}),
    ],
    ids=["heads", "both lengths", "causal", "window", "queries with no key", "keys with no query", "group"],
)
def test_scores_that_take_several_chunks(target, dtype, shape, kv_heads, keys, band):
    qkv = make_qkv(target, shape, keys=keys, kv_heads=kv_heads, dtype=dtype)
    check(target, *qkv, enable_gqa=True, **band, sample=Sample.spread(*qkv[:2], batches=2, rows=128))


@pytest.mark.memcheck
def test_a_mask_over_several_chunks(target):
    qkv = make_qkv(target, (1, 4, 4300, 264), kv_heads=1)
    mask = Mask("tiles", axes="qk").tensor((1, 4, 4300, 4300), torch.bfloat16, target.device, 0)
    check(target, *qkv, enable_gqa=True, attn_mask=mask, sample=Sample.spread(*qkv[:2]))


@in_every_form
def test_a_tile_mask(target, form):
    check_drawn_mask(target, form, 0, 900, head_dims=(512,))


def test_scratch_does_not_grow_with_the_scores(target):
    qkv = make_qkv(target, (1, 1, 32768, 512))
    leaves = [tensor.requires_grad_() for tensor in qkv]
    out = target.attend(*leaves)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(out, leaves, out)
    assert torch.cuda.max_memory_allocated() - before <= 2**27 + 8 * qkv[0].nbytes


def test_backward_gives_the_same_bits_every_time(target):
    qkv = dict(zip(("query", "key", "value"), make_qkv(target, (1, 8, 3000, 512), kv_heads=2), strict=True))
    grad_out = make_grad_out(qkv["query"], qkv["value"])
    assert_same_bits(*(run(target, grad_out, **qkv, enable_gqa=True) for _ in range(2)))


@in_half_dtypes
@in_two_spreads
def test_later_tokens_change_no_earlier_row(target, dtype, std):
    qkv = make_qkv(target, (1, 2, 512, 512), dtype=dtype, score_std=4)
    check_rows_stay(target, qkv, slice(203, None), slice(203, None), std, is_causal=True)


@in_half_dtypes
def test_the_average_of_the_largest_values_is_that_value(target, dtype):
    check_largest_values(target, (1, 2, 130, 512), 700, dtype, attn_mask=torch.ones(700, dtype=bool, device="cuda"))


@pytest.mark.parametrize("key_value", [-120, 120, -4000])
def test_logits_far_from_zero(target, key_value):
    query, key, value = make_qkv(target, (1, 2, 130, 512), keys=200)
    check(target, torch.ones_like(query), key * 0 + key_value, value, frozen=("query",))


def test_gradients_of_packed_sequences_are_left_to_another_backend(target):
    tokens = torch.randn(40, 2, 512, dtype=torch.bfloat16, device=target.device, requires_grad=True)
    offsets = torch.tensor([0, 10, 40], dtype=torch.int32, device=target.device)
    explanation = attnmux.explain(tokens, tokens, tokens, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert explanation.backend == "aotriton"
    assert "has gradients for packed sequences only in its kernels up to head dim 256" in str(explanation)
