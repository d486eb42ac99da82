"""Preparing a mask once, for many calls."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnmux._checks import check_tensor
from attnmux.backends._layout import with_rank
from attnmux.backends._tile_mask import SIDE
from attnmux.dispatch.masks.blocks import Blocks
from attnmux.dispatch.masks.sketch import Sketch, without_repeats
from attnmux.dispatch.masks.tile_mask import TileMask

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def _by_tile(mask: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    for axis in (-2, -1):
        tiles, rest = divmod(mask.shape[axis], SIDE)
        whole, edge = mask.split((tiles * SIDE, rest), axis)
        parts = [reduce(whole.unflatten(axis, (tiles, SIDE)), axis), reduce(edge, axis, keepdim=True)]
        mask = torch.cat(parts, axis) if rest else parts[0]
    return mask


def _from_tensor(mask: Tensor) -> TileMask:
    mask = with_rank(mask, max(mask.dim(), 2))
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]  # undoes `expand`
    queries, keys = mask.shape[-2:]
    if min(queries, keys) <= 1 or mask.numel() == 0:
        return TileMask(mask.clone(memory_format=torch.contiguous_format), None, queries, keys)

    def read(planes: tuple[Tensor, ...], rows: Tensor, columns: Tensor) -> Tensor:
        return mask[(*(index[:, None, None] for index in planes), rows[:, :, None], columns[:, None])]

    return Sketch.of(_by_tile(mask, torch.any), ~_by_tile(mask, torch.all), queries, keys).fill(read)


def prepare_mask(mask: "Tensor | BlockMask") -> TileMask:
    """A snapshot of a mask, by tiles, to pass as `attn_mask` to any number of calls. The host waits for the GPU.

    Args:
        mask: a bool tensor (..., Sq, Sk), or a torch `BlockMask` of any block size. Its `mask_mod` is called only on
            tiles that touch a partial block, and with batch or head 0 where the `BlockMask` has one for all.

    Example:
        >>> from torch.nn.attention.flex_attention import create_block_mask
        >>> def near(batch, head, query, key):
        ...     return (query - key).abs() < 100
        >>> mask = attnmux.prepare_mask(create_block_mask(near, None, None, 1024, 1024, "cpu"))
        >>> attnmux.scaled_dot_product_attention(*torch.randn(3, 2, 4, 1024, 32), mask).shape
        torch.Size([2, 4, 1024, 32])
    """
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(mask, (Tensor, BlockMask)):
        raise TypeError(f"mask must be a bool tensor or a BlockMask, got {type(mask).__name__}")
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(mask, BlockMask):
            blocks = Blocks.of(mask)
            return without_repeats(blocks.fill(blocks.sketch(), mask.mask_mod))
        check_tensor("mask", mask, None, (torch.bool,))
        return without_repeats(_from_tensor(mask))
