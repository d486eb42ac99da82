"""A bias by distance and its gradient, as the kernels lay them out. See cuda/common/features.h and params.h."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_MARGIN = 256
_TILE = 64


def with_margins(bias: Tensor) -> Tensor:
    return pad(bias.detach()[:, :, 0].float(), (_MARGIN, _MARGIN)).contiguous()


def new_sums(query: Tensor, key: Tensor) -> Tensor:
    """For each diagonal of tiles, in each head."""
    batch, heads, queries, _ = query.shape
    diagonals = -(-queries // _TILE) + -(-key.shape[2] // _TILE) - 1
    return query.new_empty(batch, heads, diagonals, 2 * _TILE, dtype=torch.float32)


def gradient(sums: Tensor, bias: Tensor, queries: int) -> Tensor:
    """Neighbouring diagonals of tiles share half of their distances."""
    lower, upper = (half.flatten(2) for half in sums.sum_to_size(*bias.shape[:2], *sums.shape[2:]).split(_TILE, 3))
    return (pad(lower, (0, _TILE)) + pad(upper, (_TILE, 0))).narrow(2, -queries % _TILE, bias.shape[3]).unsqueeze(2)
