"""Calls with several times more tiles than a GPU has multiprocessors, so that each persistent block takes many."""

import pytest
import torch
from checks import assert_same_bits, check, run
from inputs import PEAKED, make_grad_out, make_qkv
from targets import on_every_target, on_fused_targets, on_gpu_targets

from attnmux._accuracy import Sample

BOTTOM_RIGHT = {"is_causal": True, "causal_align": "bottom_right"}
BANDS = {"full": {}, "causal": {"is_causal": True}, "window": {"window": (300, 70)}}

in_each_head_dim = pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]
)
in_each_band = pytest.mark.parametrize("band", BANDS)


@on_fused_targets
@in_each_head_dim
@in_each_band
def test_many_tiles(target, head_dim, value_dim, band):
    check(target, *make_qkv(target, (4, 16, 1664, head_dim), value_dim=value_dim), **BANDS[band])


@on_fused_targets
@in_each_head_dim
@in_each_band
def test_many_ragged_tiles_with_grouped_heads_and_peaked_scores(target, head_dim, value_dim, band):
    sizes = {"keys": 1391, "kv_heads": 7, "value_dim": value_dim}
    qkv = make_qkv(target, (6, 14, 1103, head_dim), **sizes, dtype=torch.float16, score_std=PEAKED)
    check(target, *qkv, **BANDS[band], causal_align="bottom_right", enable_gqa=True, return_lse=True)


LOPSIDED = {
    # name: (batch, heads, queries), kv_heads, keys, arguments
    "long-mqa-few-key-tiles": ((1, 32, 4099), 1, 300, {}),
    "long-mqa-causal": ((1, 16, 2500), 1, 2500, {"is_causal": True}),
    "few-keys-many-queries": ((2, 8, 8200), 8, 77, {}),
    "few-queries-many-keys": ((2, 8, 5), 2, 20001, BOTTOM_RIGHT),
    "most-queries-see-no-key": ((3, 8, 4000), 8, 333, BOTTOM_RIGHT),
    "most-keys-are-never-seen": ((3, 8, 333), 8, 4000, {"is_causal": True}),
    "one-tile-a-head": ((50, 12, 50), 12, 50, {}),
    "paired-heads-few-queries": ((40, 8, 33), 2, 900, BOTTOM_RIGHT),
    "paired-heads-odd-tiles": ((16, 8, 300), 4, 300, {"window": (100, 20), "return_lse": True}),
    "parts-with-no-line": ((1, 3, 6500), 1, 6500, {"is_causal": True}),
    "narrow-window": ((2, 8, 4000), 4, 4000, {"window": (3, 0)}),
}


@on_fused_targets
@pytest.mark.parametrize(("head_dim", "deterministic"), [(64, False), (128, False), (128, True), (256, False)])
@pytest.mark.parametrize("name", LOPSIDED)
def test_lopsided_shapes(target, name, head_dim, deterministic):
    shape, kv_heads, keys, arguments = LOPSIDED[name]
    qkv = make_qkv(target, (*shape, head_dim), keys=keys, kv_heads=kv_heads)
    check(target, *qkv, enable_gqa=True, deterministic=deterministic, **arguments)


@on_gpu_targets
@pytest.mark.parametrize("is_causal", [False, True])
def test_16k_tokens(target, is_causal):
    query, key, value = make_qkv(target, (1, 4, 16384, 128), kv_heads=2)
    check(target, query, key, value, is_causal=is_causal, enable_gqa=True, sample=Sample.spread(query, key))


@on_every_target
@in_each_head_dim
@in_each_band
def test_deterministic_calls_repeat_bitwise(target, head_dim, value_dim, band):
    batch, queries = (1, 150) if target.device == "cpu" else (3, 1500)
    query, key, value = make_qkv(target, (batch, 10, queries, head_dim), kv_heads=2, value_dim=value_dim)
    arguments = {"query": query, "key": key, "value": value, "enable_gqa": True, "deterministic": True, **BANDS[band]}
    grad_out = make_grad_out(query, value)
    first = check(target, grad_out=grad_out, **arguments)
    for _ in range(3):
        assert_same_bits(first, run(target, grad_out, **arguments))


@on_fused_targets
def test_torchs_global_switch_makes_calls_repeat_bitwise(target):
    query, key, value = make_qkv(target, (2, 8, 3000, 128), kv_heads=2)
    arguments = {"query": query, "key": key, "value": value, "enable_gqa": True}
    grad_out = make_grad_out(query, value)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (run(target, grad_out, **arguments) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(first, second)
