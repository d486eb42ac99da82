"""Sums over so many keys or queries that the kernels cut them up, and scores that defeat a running maximum."""

import pytest
import torch
from checks import check, run
from inputs import PEAKED, make_qkv, normal
from targets import in_half_dtypes, on_fused_targets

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
