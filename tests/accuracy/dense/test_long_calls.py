"""Sums over so many keys or queries that the kernels cut them up, and scores that defeat a running maximum."""

from dataclasses import replace

import pytest
import torch
from checks import check, check_forward, run
from inputs import PEAKED, make_qkv, normal
from masks import Mask
from targets import in_half_dtypes, on_fused_targets, on_wide_targets
from variants import Packing, Variant, check_variants

in_each_head_dim = pytest.mark.parametrize("head_dim", [64, 128, 256])


@on_fused_targets
@in_each_head_dim
@pytest.mark.parametrize(("dtype", "keys"), [(torch.float16, 600_001), (torch.bfloat16, 2_000_003)], ids=str)
def test_values_of_one_sign_are_summed_without_bias(target, head_dim, dtype, keys):
    query, key, value = make_qkv(target, (1, 1, 70, head_dim), keys=keys, dtype=dtype)
    assert target.attend(query, key, torch.ones_like(value)).unique().tolist() == [1.0]


@on_fused_targets
@in_each_head_dim
@pytest.mark.parametrize("keys", [16384, 16385, 20481, 32769, 50001])
def test_the_largest_score_may_lie_in_any_stretch_of_a_long_row(target, head_dim, keys):
    check(target, *make_qkv(target, (1, 2, 200, head_dim), keys=keys, dtype=torch.float16, score_std=PEAKED))


@on_fused_targets
@in_each_head_dim
def test_gradients_of_one_sign_are_summed_without_bias(target, head_dim):
    # 2^22 queries each give 2^-7 of a gradient of 2^-12 to every key.
    options = {"dtype": torch.float16, "device": target.device}
    query = torch.zeros(1, 1, 1, head_dim, **options).expand(1, 4, 2**20, head_dim)
    key, value = normal(2, 1, 1, 128, head_dim, **options)
    row = (1 + torch.rand(head_dim, generator=torch.Generator().manual_seed(0))).to(**options) * 2**-12
    results = run(target, row.expand(query.shape), query=query, key=key, value=value, enable_gqa=True)
    assert torch.equal(results["grad_value"], (row * 2**15).expand(value.shape))


@on_fused_targets
@in_each_head_dim
@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients_over_many_queries(target, head_dim, deterministic):
    qkv = make_qkv(target, (1, 40, 8209, head_dim), keys=300, kv_heads=1, dtype=torch.float16)
    check(target, *qkv, enable_gqa=True, deterministic=deterministic)


@on_fused_targets
@in_each_head_dim
@pytest.mark.parametrize("arguments", [{}, {"is_causal": True, "causal_align": "bottom_right"}], ids=["full", "causal"])
def test_many_key_tiles_add_to_each_query(target, head_dim, arguments):
    check(target, *make_qkv(target, (1, 2, 7100, head_dim - 8), keys=6803, kv_heads=1), enable_gqa=True, **arguments)


@on_fused_targets
@in_half_dtypes
@pytest.mark.parametrize("jump", [3.0, 8.0, 12.0, 100.0, 3000.0])
@pytest.mark.parametrize("keys", [slice(0, 1), slice(0, 300), slice(500, 501)], ids=str)
def test_scores_that_jump_after_calm_blocks(target, dtype, jump, keys):
    query, key, value = make_qkv(target, (1, 2, 200, 64), keys=1100, dtype=dtype)
    query[..., 0], key[..., 0] = 0, 0
    query[:, :, ::3, 0], key[:, :, keys, 0] = 8, jump
    check(target, query, key, value, return_lse=True)


@on_fused_targets
@in_each_head_dim
@pytest.mark.parametrize("score_std", [1e4, 1e7, 1e12])
def test_huge_scores_pick_one_value_and_send_it_the_whole_gradient(target, head_dim, score_std):
    query = key = normal(1, 2, 300, head_dim, device=target.device, std=score_std**0.5)  # a query is nearest itself
    value, grad_out = normal(2, 1, 2, 300, head_dim, device=target.device, seed=7)
    results = run(target, grad_out, query=query, key=key, value=value)
    assert torch.equal(results["out"], value)
    assert torch.equal(results["grad_value"], grad_out)


def few_tiles(dtype, head_dim, keys):
    """Plain calls whose keys `aotriton` splits. The window leaves out the first, and some splits of some rows."""
    call = Variant(1, 1, None, 70, keys, head_dim, dtype=dtype, score_std=4, return_lse=True, mode="inference")
    return call, replace(call, queries=3, window=(keys - 200, 0), causal_align="bottom_right", scale=-0.2)


def few_tiles_with_features(dtype, head_dim, keys):
    call = replace(few_tiles(dtype, head_dim, keys)[0], queries=20, sinks="frozen")
    return (
        replace(call, mask=Mask("left padding", axes="qk"), dropout_p=0.2, softcap=9.0, alibi="h"),
        replace(call, packing=Packing((5, 9, 3), (keys, 20, 0), before=2, after=3)),
    )


@on_wide_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("head_dim", "keys"), [(64, 1300), pytest.param(72, 2500, marks=pytest.mark.memcheck), (512, 20_001)]
)
def test_few_tiles_on_many_keys(target, dtype, head_dim, keys):
    plain = few_tiles(dtype, head_dim, keys)
    training = replace(plain[0], heads=2, mode="training")
    check_variants(target, *plain, training, *few_tiles_with_features(dtype, head_dim, keys))


def few_tiles_of_keys(dtype, head_dim, queries):
    """Calls whose dK and dV `aotriton` sums in splits: by heads, by queries, and by both with some left empty."""
    call = Variant(1, 5, 1, queries // 3, 20, head_dim, dtype=dtype)
    return call, replace(call, heads=1, queries=queries), replace(call, heads=2, queries=queries, is_causal=True)


def few_tiles_of_keys_with_features(dtype, head_dim, queries):
    call = few_tiles_of_keys(dtype, head_dim, queries)[2]
    return replace(call, mask=Mask("random", axes="qk"), dropout_p=0.2, softcap=9.0)


@on_wide_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("head_dim", "queries"), [(32, 1300), pytest.param(72, 1300, marks=pytest.mark.memcheck), (256, 2500), (8, 300_000)]
)
def test_few_tiles_of_keys_under_many_queries(target, dtype, head_dim, queries):
    sizes = dtype, head_dim, queries
    check_variants(target, *few_tiles_of_keys(*sizes), few_tiles_of_keys_with_features(*sizes))


@on_fused_targets
@in_each_head_dim
def test_many_tiles_of_keys_under_few_queries(target, head_dim):
    call = Variant(9, 6, 3, 70, 1500, head_dim)
    check_variants(target, call, replace(call, queries=300, mask=Mask("left padding", axes="bqk")))


@on_wide_targets
def test_splits_with_more_keys_than_one_sum_may_hold(target):
    check_forward(target, *make_qkv(target, (1, 40, 5, 8), keys=70_001, dtype=torch.float32, score_std=4))


@on_wide_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_splits_of_the_largest_values_do_not_overflow(target, dtype, keys=5000):
    query, key, value = make_qkv(target, (1, 1, 20, 64), keys=keys, dtype=dtype)
    largest = torch.finfo(dtype).max
    out = target.attend(query, key, torch.full_like(value, largest))
    torch.testing.assert_close(out.double(), torch.full_like(out, largest, dtype=torch.float64), rtol=1e-6, atol=0)
