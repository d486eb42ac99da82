"""Masks that the pass before the kernels could misread. tests/rocm runs the same checks under emulation."""

import math
from dataclasses import replace

import pytest
import torch
from checks import check
from inputs import PEAKED, make_qkv, normal
from masks import Mask
from targets import on_fused_targets
from variants import Variant, check_variants

from attnmux._accuracy import Sample

in_every_mask_dtype = pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)


def check_rows_at_every_alignment(target, dtype, keys):
    """An odd pitch starts each row at another place in a vector. The gaps hold entries that would change the result."""
    queries = 33
    qkv = make_qkv(target, (1, 1, queries, 64), keys=keys)
    kept = normal(queries, keys, dtype=torch.float32, device=target.device, seed=keys) > 0
    kept[:, 0] = True
    gap = True if dtype == torch.bool else math.nan
    storage = torch.full((queries * (keys | 1) + 1,), gap, dtype=dtype, device=target.device)
    mask = storage.as_strided((queries, keys), (keys | 1, 1), len(storage) - (queries - 1) * (keys | 1) - keys)
    mask.copy_(kept if dtype == torch.bool else torch.zeros_like(mask).masked_fill(~kept, -math.inf))
    check(target, *qkv, attn_mask=mask, frozen=("attn_mask",))


def check_a_bias_that_is_not_one_throughout(target):
    """The first entries of each tile look learnt, but for those of one tile in the second head."""
    qkv = make_qkv(target, (1, 2, 150, 64), keys=290, kv_heads=1)
    bias = normal(1, 2, 150, 290, device=target.device)
    bias[:, :, 1:, 130:260] = -math.inf
    bias[:, :, 7] = torch.finfo(bias.dtype).min
    bias[:, 1, :, :2] = 0
    check(target, *qkv, attn_mask=bias, enable_gqa=True, frozen=("attn_mask",))


def check_a_strip_that_is_read_in_segments(target, dtype, keys):
    """One tile of queries on many keys. What a row's low entries mean hangs on entries that lie far from them."""
    qkv = make_qkv(target, (1, 1, 60, 64), keys=keys)
    kept = torch.arange(keys, device=target.device) >= keys - 200 - 7 * torch.arange(60, device=target.device)[:, None]
    kept[9, 300] = True
    masks = [kept]
    if dtype != torch.bool:
        hiding = torch.zeros_like(kept, dtype=dtype).masked_fill(~kept, torch.finfo(dtype).min)
        all_low, partly_learnt = hiding.clone(), hiding.clone()
        masks = [hiding, all_low, partly_learnt]
        all_low[5] = hiding.min()
        partly_learnt[:, 512:1024] = normal(60, 512, dtype=dtype, device=target.device)
    for mask in masks:
        check(target, *qkv, attn_mask=mask, frozen=("attn_mask",))
    check(target, *qkv, attn_mask=masks[0], window=(700, 0), causal_align="bottom_right", frozen=("attn_mask",))


@on_fused_targets
@in_every_mask_dtype
@pytest.mark.memcheck
def test_a_strip_that_is_read_in_segments(target, dtype):
    check_a_strip_that_is_read_in_segments(target, dtype, 3001)


@on_fused_targets
@in_every_mask_dtype
@pytest.mark.memcheck
@pytest.mark.parametrize("keys", [2, 15, 32, 47, 161])
def test_rows_at_every_alignment(target, dtype, keys):
    check_rows_at_every_alignment(target, dtype, keys)


@on_fused_targets
@pytest.mark.memcheck
@pytest.mark.parametrize("keys", [2, 77, 78, 130, 256, 257, 2200])
@pytest.mark.parametrize("rows", [1, 131])
def test_a_bias_of_aligned_pairs_that_is_read_where_it_lies(target, keys, rows):
    """The gaps between its rows hold NaN, and the last row ends with the memory."""
    pitch = keys // 2 * 2 + 2
    for head_dim, dtype in [(64, torch.bfloat16), (128, torch.bfloat16), (64, torch.float32)]:
        qkv = make_qkv(target, (1, 2, 131, head_dim), keys=keys)
        storage = torch.full(((2 * rows - 1) * pitch + keys,), math.nan, dtype=dtype, device=target.device)
        bias = storage.as_strided((2, rows, keys), (rows * pitch, pitch, 1))
        check(target, *qkv, attn_mask=bias.copy_(normal(2, rows, keys)), frozen=("attn_mask",))


@on_fused_targets
@pytest.mark.parametrize("head_dim", [64, 128])
def test_alibi_beside_a_small_mask(target, head_dim):
    call = Variant(head_dim=head_dim, keys=384, alibi="bh", score_std=PEAKED)
    check_variants(target, replace(call, mask=Mask("all", "bias")), replace(call, mask=Mask("random")))


@on_fused_targets
@in_every_mask_dtype
def test_more_strips_than_multiprocessors_are_read_in_segments(target, dtype):
    qkv = make_qkv(target, (17, 1, 1094, 64))
    mask = Mask("left padding", "bool" if dtype == torch.bool else "min", "bqk", fp32=dtype == torch.float32)
    attn_mask = mask.tensor((17, 1, 1094, 1094), torch.bfloat16, target.device, seed=1)
    check(target, *qkv, attn_mask=attn_mask, frozen=("attn_mask",), sample=Sample.spread(*qkv[:2], batches=3))


@on_fused_targets
def test_a_bias_that_is_not_one_throughout(target):
    check_a_bias_that_is_not_one_throughout(target)


@on_fused_targets
@pytest.mark.parametrize("hidden", [-1e4, torch.finfo(torch.bfloat16).min], ids=["-1e4", "min"])
@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(1700, 1700, 128), (40000, 77, 64)])
def test_a_float_mask_too_large_for_l2_that_all_heads_share(target, queries, keys, head_dim, hidden):
    """Padded on the left, so that some tiles are biased and others are not."""
    qkv = make_qkv(target, (3, 14 if queries == keys else 4, queries, head_dim), keys=keys, kv_heads=2)
    query, key = (torch.arange(length, device=target.device) for length in (queries, keys))
    starts = torch.tensor([0, keys // 3, keys // 2], device=target.device).view(3, 1, 1, 1)
    kept = (key >= starts) & (key * queries <= query[:, None] * keys)
    mask = torch.zeros_like(kept, dtype=torch.bfloat16).masked_fill(~kept, hidden)
    sample = Sample.spread(*qkv[:2], batches=3)
    check(target, *qkv, attn_mask=mask, enable_gqa=True, frozen=("attn_mask",), sample=sample)
