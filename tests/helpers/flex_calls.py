"""Inputs for `flex_attention`, and its formula with every score in memory."""

import math

import torch
from torch.nn.attention.flex_attention import create_block_mask

SIZES = BATCH, HEADS, QUERIES, KEYS = 2, 4, 150, 270


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64).to(device)


def inputs(device="cpu"):
    shapes = (HEADS, QUERIES, 16), (2, KEYS, 16), (2, KEYS, 8)
    return [normal(BATCH, *shape, device=device) for shape in shapes]


def formula(query, key, value, score_mod, kept):
    """The mods here also work on whole grids of indices."""
    key, value = (each.repeat_interleave(2, 1) for each in (key, value))
    scores = query @ key.mT / 4
    if score_mod is not None:
        grids = torch.meshgrid(*(torch.arange(size, device=query.device) for size in SIZES), indexing="ij")
        scores = score_mod(scores, *grids)
    scores = scores if kept is None else scores.masked_fill(~kept, -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) @ value


def causal(b, h, q, k):
    return q >= k


def window(b, h, q, k):
    return (q - k).abs() < 60


def blocks_of(mask_mod, device="cpu", **keywords):
    return create_block_mask(mask_mod, None, None, QUERIES, KEYS, device, **keywords)
