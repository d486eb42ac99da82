"""Calls whose keys fit one small tile, or a few. `hopper` has kernels for them, and `aotriton` in fp32."""

from dataclasses import replace

import pytest
import torch
from checks import run
from inputs import PEAKED, normal
from masks import Mask
from targets import HALF_DTYPES, on_fused_targets, on_wide_targets
from variants import FEATURES, Variant, check_draw, check_variants

UNPACKED = [name for name, variant in FEATURES.items() if variant.packing is None]


@on_fused_targets
@pytest.mark.parametrize(
    ("head_dim", "queries", "keys"), [(64, 200, 80), (32, 49, 49), (128, 131, 77), (64, 197, 197), (128, 240, 114)]
)
def test_each_feature(target, head_dim, queries, keys):
    sizes = {"head_dim": head_dim, "queries": queries, "keys": keys}
    check_variants(target, *[replace(FEATURES[name], **sizes) for name in UNPACKED])


in_small_fp32_tiles = pytest.mark.parametrize(
    ("head_dim", "queries", "keys"),
    [
        *[(32, 32, 21), (56, 17, 32), (24, 16, 70), (64, 9, 70), (136, 16, 70), (136, 60, 70), (136, 70, 70)],
        *(pytest.param(*sizes, marks=pytest.mark.memcheck) for sizes in [(24, 70, 33), (72, 15, 33)]),
    ],
)


@on_wide_targets
@in_small_fp32_tiles
def test_each_feature_in_fp32(target, head_dim, queries, keys):
    sizes = {"head_dim": head_dim, "queries": queries, "keys": keys, "dtype": torch.float32}
    check_variants(target, Variant(**sizes), *[replace(FEATURES[name], **sizes) for name in UNPACKED])


@on_wide_targets
@in_small_fp32_tiles
@pytest.mark.parametrize("arguments", [{}, {"attn_mask": torch.ones(1, 1, dtype=torch.bool)}], ids=["plain", "mask"])
def test_fp32_backward_finds_the_huge_scores_of_forward(target, head_dim, queries, keys, arguments):
    key, value, grad_out = normal(3, 1, 2, keys, head_dim, dtype=torch.float32, device=target.device, seed=7)
    grad_out[:, :, queries:] = 0
    key = 1e6 * torch.nn.functional.normalize(key, dim=-1)  # as a query, each is nearest itself
    arguments = {name: each.to(target.device) for name, each in arguments.items()}
    results = run(target, grad_out[:, :, :queries], query=key[:, :, :queries], key=key, value=value, **arguments)
    torch.testing.assert_close(results["grad_value"], grad_out, rtol=1e-6, atol=0)


@on_wide_targets
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("head_dim", "queries", "keys"), [(64, 16, 16), pytest.param(24, 7, 13, marks=pytest.mark.memcheck)]
)
def test_each_feature_on_tiny_heads(target, head_dim, queries, keys, dtype):
    sizes = {"head_dim": head_dim, "queries": queries, "keys": keys, "dtype": dtype}
    check_variants(target, Variant(**sizes), *[replace(FEATURES[name], **sizes) for name in UNPACKED])


@on_wide_targets
@pytest.mark.parametrize("mask", [None, torch.ones(1, 1, dtype=torch.bool)], ids=["plain", "mask"])
def test_huge_scores_on_tiny_heads(target, mask):
    query = key = normal(1, 2, 13, 64, device=target.device, std=1e5)
    value, grad_out = normal(2, 1, 2, 13, 64, device=target.device, seed=7)
    arguments = {} if mask is None else {"attn_mask": mask.to(target.device)}
    results = run(target, grad_out, query=query, key=key, value=value, **arguments)
    assert torch.equal(results["out"], value) and torch.equal(results["grad_value"], grad_out)


def check_one_query_of_a_group_with_a_mask(target, head_dim, dtype):
    """The group's heads become the queries of one tile, unless a feature needs to know which is which."""
    one = Variant(batch=2, heads=6, kv_heads=2, queries=1, keys=150, head_dim=head_dim, dtype=dtype, return_lse=True)
    masks = Mask("random"), Mask("random", "bias", "hk"), Mask("left padding", "min", "bk"), Mask("random", axes="h")
    check_variants(
        target,
        *(
            replace(one, mask=mask, softcap=softcap)
            for mask, softcap in zip(masks, (None, 9.0, None, None), strict=True)
        ),
        *(replace(one, mask=masks[0], **each) for each in ({"alibi": "bh"}, {"sinks": "frozen"}, {"dropout_p": 0.3})),
    )


@on_fused_targets
@pytest.mark.parametrize(
    ("head_dim", "dtype"), [(64, torch.bfloat16), (320, torch.float16), (128, torch.float32)], ids=str
)
def test_one_query_of_a_group_with_a_mask(target, head_dim, dtype):
    check_one_query_of_a_group_with_a_mask(target, head_dim, dtype)


@on_fused_targets
@pytest.mark.parametrize("seed", range(2))
def test_random_combinations(target, seed):
    check_draw(target, 2000 + seed, count=16, longest=80, widest=128)


@on_fused_targets
@pytest.mark.parametrize("head_dim", [64, 96])
@pytest.mark.parametrize("keys", [67, 100, 170])
def test_each_block_takes_many_heads_and_many_steps(target, head_dim, keys):
    many = Variant(batch=70, heads=16, kv_heads=8, queries=150, keys=keys, head_dim=head_dim)
    check_variants(
        target,
        replace(many, score_std=PEAKED, return_lse=True, dtype=torch.float16),
        replace(many, is_causal=True, causal_align="bottom_right", sinks="trained", deterministic=True),
        replace(many, mask=Mask("left padding", axes="bqk"), dropout_p=0.1),
        replace(many, mask=Mask("all", "bias", "hqk", grad=True)),
        replace(many, mask=Mask("tiles", "bias", "bqk", grad=True), softcap=15.0),
    )


@on_fused_targets
@pytest.mark.parametrize("score_std", [1e4, 1e12])
@pytest.mark.parametrize("arguments", [{}, {"scale": 1e-3}, {"sinks": torch.zeros(2)}], ids=["plain", "scale", "sinks"])
def test_huge_scores_pick_one_value_and_send_it_the_whole_gradient(target, score_std, arguments):
    query = key = normal(1, 2, 70, 64, device=target.device, std=score_std**0.5)  # a query is nearest itself
    value, grad_out = normal(2, 1, 2, 70, 64, device=target.device, seed=7)
    arguments = {name: each.to(target.device) if name == "sinks" else each for name, each in arguments.items()}
    results = run(target, grad_out, query=query, key=key, value=value, **arguments)
    assert torch.equal(results["out"], value)
    assert torch.equal(results["grad_value"], grad_out)


@pytest.mark.memcheck
@on_fused_targets
def test_tiny_calls(target):
    tiny = Variant(queries=67, keys=49, head_dim=40)
    check_variants(
        target,
        tiny,
        replace(tiny, mask=Mask("all", "bias", "qk", grad=True)),
        replace(tiny, mask=Mask("random"), dropout_p=0.2, head_dim=128),
        replace(tiny, mask=Mask("random"), keys=80),
        replace(tiny, mask=Mask("all", "bias", "qk"), keys=161),
        replace(tiny, head_dim=72, keys=127),
        replace(tiny, head_dim=96, queries=300, keys=81, window=(40, 5)),
    )
