"""Which tokens each rank holds.

A sequence is 2 * ranks pieces, alternately the longer and the shorter half of a rank's share. In the contiguous layout
rank r holds pieces 2r and 2r + 1. In the zigzag layout it holds piece r and the r-th from the end, an early and a late
one, which gives every rank the same causal work.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnmux.distributed._group import Group, agree, find_group, uncompiled

LAYOUTS = ("contiguous", "zigzag")


def check_layout(layout: Any) -> None:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"layout must be 'contiguous' or 'zigzag', got {layout!r}")


def pieces_of(rank: int, ranks: int, layout: str) -> tuple[int, int]:
    return (2 * rank, 2 * rank + 1) if layout == "contiguous" else (rank, 2 * ranks - 1 - rank)


def piece_length(piece: int, share: int) -> int:
    return (share + 1 - piece % 2) // 2


def _stacked_order(ranks: int, layout: str) -> list[int]:
    """The pieces, as they come when the ranks' shares are put end to end."""
    return [piece for rank in range(ranks) for piece in pieces_of(rank, ranks, layout)]


def _reordered(tensor: Tensor, dim: int, held: list[int], wanted: list[int], share: int) -> Tensor:
    if held == wanted:
        return tensor
    pieces = dict(zip(held, tensor.split([piece_length(piece, share) for piece in held], dim), strict=True))
    return torch.cat([pieces[piece] for piece in wanted], dim)


def to_natural_order(stacked: Tensor, dim: int, ranks: int, layout: str) -> Tensor:
    return _reordered(stacked, dim, _stacked_order(ranks, layout), [*range(2 * ranks)], stacked.shape[dim] // ranks)


def to_stacked_order(whole: Tensor, dim: int, ranks: int, layout: str) -> Tensor:
    return _reordered(whole, dim, [*range(2 * ranks)], _stacked_order(ranks, layout), whole.shape[dim] // ranks)


def _own_share(whole: Tensor, dim: int, group: Group, layout: str) -> Tensor:
    share = whole.shape[dim] // group.size
    pieces = whole.split([piece_length(piece, share) for piece in range(2 * group.size)], dim)
    return torch.cat([pieces[piece] for piece in pieces_of(group.rank, group.size, layout)], dim)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dim: int, group: Group, layout: str) -> Tensor:
        ctx.sharding = dim, group, layout
        tensor = tensor.contiguous()
        shares = [torch.empty_like(tensor) for _ in range(group.size)]
        dist.all_gather(shares, tensor, group.handle)
        return to_natural_order(torch.cat(shares, dim), dim, group.size, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _own_share(grad, *ctx.sharding), None, None, None


def _check_axis(tensor: Any, dim: Any, layout: Any) -> int:
    check_layout(layout)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a tensor, got {type(tensor).__name__}")
    if type(dim) is not int or not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(f"dim must name one of the {tensor.dim()} dimensions of tensor, got {dim!r}")
    return dim % tensor.dim()


@uncompiled
def shard_sequence(tensor: Tensor, dim: int = -2, *, group: Any = None, layout: str = "contiguous") -> Tensor:
    """This rank's share of a whole sequence, which every rank has. It needs no communication, and is differentiable."""
    ranks = find_group(group)
    dim = _check_axis(tensor, dim, layout)
    if tensor.shape[dim] % ranks.size:
        raise ValueError(f"the length, {tensor.shape[dim]}, must be a multiple of the number of ranks, {ranks.size}")
    return _own_share(tensor, dim, ranks, layout)


@uncompiled
def gather_sequence(
    tensor: Tensor, dim: int = -2, *, group: Any = None, layout: str = "contiguous", check_ranks: bool = True
) -> Tensor:
    """The whole sequence, on every rank, from each rank's share.

    Backward keeps this rank's share of its own gradient, which is right when all ranks go on to compute one loss.
    """
    ranks = find_group(group)

    def parse() -> tuple[int, dict[str, Any]]:
        axis = _check_axis(tensor, dim, layout)
        return axis, {"the function": "gather_sequence", "tensor": tensor.detach(), "dim": axis, "layout": layout}

    whole: Tensor = _Gather.apply(tensor, agree(ranks, check_ranks, parse), ranks, layout)
    return whole
