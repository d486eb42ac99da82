"""Masks and bands as the one additive bias that torch's GPU kernels take."""

import torch
from torch import Tensor

from attnmux.backends._interface import Call
from attnmux.problem import OPEN


def stored(mask: Tensor) -> Tensor:
    """Without the repeats that `expand` made."""
    strides = mask.stride()
    return mask[tuple(slice(None) if stride else slice(1) for stride in strides)] if 0 in strides else mask


def hidden_unless(is_kept: Tensor, mask: Tensor) -> Tensor:
    return is_kept & mask if mask.dtype == torch.bool else torch.where(is_kept, mask, -torch.inf)


def with_band(mask: Tensor | None, call: Call, query: Tensor, keys: int, diagonal: int) -> Tensor:
    """With the call's band written in, where the first query faces the key `diagonal`."""
    band = query.new_ones((1, 1, query.shape[2], keys), dtype=torch.bool)
    if call.right != OPEN:
        band.tril_(diagonal + call.right)
    if call.left != OPEN:
        band.triu_(diagonal - call.left)
    return band if mask is None else hidden_unless(band, mask)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A float mask keeps its own dtype."""
    return torch.where(mask, mask.new_zeros((), dtype=dtype), -torch.inf) if mask.dtype == torch.bool else mask
