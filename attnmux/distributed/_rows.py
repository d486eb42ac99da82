"""Picking tokens out of (batch, heads, tokens, ...) tensors, and handing such tensors to the packed op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnmux.distributed._placement import Span, count

Rows = tuple[slice, slice, slice | Tensor]

_FEW_SPANS = 4  # as many as one document makes, which so needs no copy from the host


def upload(numbers: Sequence[int], device: torch.device) -> Tensor:
    """Does not wait for the device."""
    on_host = torch.tensor(numbers, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


def rows_at(spans: Sequence[Span], device: torch.device) -> Rows:
    """An index for these tokens, in this order. It gives a view if they are consecutive."""
    joined: list[Span] = []
    for start, stop in spans:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
    index: slice | Tensor
    if len(joined) <= 1:
        index = slice(*joined[0]) if joined else slice(0)
    elif len(joined) <= _FEW_SPANS:
        index = torch.cat([torch.arange(*span, device=device) for span in joined])
    else:
        starts, stops = upload([edge for span in joined for edge in span], device).view(-1, 2).unbind(1)
        lengths, total = stops - starts, count(joined)
        shifts = (stops - lengths.cumsum(0)).repeat_interleave(lengths, output_size=total)
        index = shifts + torch.arange(total, device=device)
    return slice(None), slice(None), index


def pack(tensor: Tensor) -> Tensor:
    """(tokens, heads, head dim). The batch joins the heads, which keeps each query head with its KV head."""
    return tensor.flatten(0, 1).transpose(0, 1)


def unpack(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.transpose(0, 1).unflatten(0, like.shape[:2])
