"""Reads packed documents from position ids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux._private import assert_on_device
from attnmux.integrations.transformers._packing.traced import known_to_rise
from attnmux.integrations.transformers._structure import host_may_read


class Positions(NamedTuple):
    """What reaches the mask function in place of `q_offset`."""

    q_offset: int | Tensor
    position_ids: Tensor | None
    documents: Tensor | None  # (B, L), if transformers itself found packing


def offsets_at(starts: Tensor) -> Tensor | None:
    """`starts`, bool (B, L), marks where a document begins inside a row. None if the host sees that none does."""
    readable = host_may_read(starts)
    if readable and not starts[:, 1:].any():
        return None
    starts = torch.nn.functional.pad(starts[:, 1:], (1, 0), value=True).flatten()
    if readable:
        return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero().flatten().int()
    # A graph needs a fixed size: room for a document at every token, and the spare ones empty.
    return torch.searchsorted(starts.cumsum(0), torch.arange(1, starts.shape[0] + 2, device=starts.device)).int()


def packed_by_positions(
    position_ids: Any, batch: int, length: int, padding: Tensor | None, cached: int | Tensor
) -> Tensor | None:
    """The offsets at which a row's position ids return to their least, as the flash implementations have it.

    Gaps and repeats are not packing. Nor are the ids of padding, of tokens that follow `cached` others, or on several
    axes, such as M-RoPE's.
    """
    if not isinstance(position_ids, Tensor) or position_ids.dim() != 2 or position_ids.is_floating_point():
        return None
    if length == 1 or position_ids.shape[1] != length or position_ids.shape[0] not in (1, batch):
        return None
    if isinstance(cached, Tensor) and host_may_read(cached):
        cached = int(cached)
    if (not isinstance(cached, Tensor) and cached > 0) or known_to_rise(position_ids):
        return None
    if padding is not None and (padding.dim() != 2 or padding.shape[1] < length):
        return None
    ids = position_ids.expand(batch, length)
    if padding is None:
        starts = ids == ids.amin(1, keepdim=True)
    else:
        real = padding[:, :length].to(ids.device, torch.bool)
        starts = (ids == torch.where(real, ids, ids.amax()).amin(1, keepdim=True)) & real & (real.cumsum(1) > 1)
    return offsets_at(starts & (cached == 0) if isinstance(cached, Tensor) else starts)


def refuse_if(condition: Tensor, error: type[Exception], message: str) -> None:
    """A graph finds offsets in all position ids, so only the device knows whether there is anything to refuse."""
    if not host_may_read(condition):
        assert_on_device(~condition, message)
    elif condition:
        raise error(message)


def cuts_a_row(offsets: Tensor, length: int) -> Tensor:
    return (offsets % length != 0).any()
