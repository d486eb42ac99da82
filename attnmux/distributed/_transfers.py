"""Sending tokens to other ranks."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnmux.distributed._group import Group
from attnmux.distributed._placement import count
from attnmux.distributed._rows import rows_at
from attnmux.distributed._schedule import Route

_connected: "weakref.WeakKeyDictionary[Any, set[torch.device]]" = weakref.WeakKeyDictionary()


def connect(group: Group, device: torch.device) -> None:
    """NCCL needs all ranks in a group's first operation on a device, and a `Transfer` may leave some out."""
    devices = _connected.setdefault(group.handle, set())
    if group.size > 1 and device not in devices:
        dist.all_reduce(torch.zeros(1, device=device), group=group.handle)
        devices.add(device)


class Transfer:
    """Tensors on their way to one rank, and their like, with `length` tokens, from another. Empty ones stay put."""

    def __init__(self, group: Group, tensors: Sequence[Tensor], target: int, length: int, source: int) -> None:
        self._sent = [tensor.contiguous() for tensor in tensors]
        self._received = [tensor.new_empty(*tensor.shape[:2], length, tensor.shape[3]) for tensor in tensors]
        operations = [
            dist.P2POp(operation, tensor, dist.get_global_rank(group.handle, peer), group.handle)
            for operation, peer, buffers in ((dist.isend, target, self._sent), (dist.irecv, source, self._received))
            for tensor in buffers
            if tensor.numel()
        ]
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._received


class Move(torch.autograd.Function):
    """Takes (batch, heads, tokens, ...) along a route. Rows that no rank fills get `padding`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, route: Route, group: Group, padding: float) -> Tensor:
        ctx.reverse = route.reverse(), group, 0.0
        outgoing, incoming = (
            rows_at([span for spans in side for span in spans], tensor.device)[2] for side in route[:2]
        )
        sent_counts, received_counts = ([count(spans) for spans in side] for side in route[:2])
        sent = tensor.movedim(2, 0)[outgoing].contiguous()
        received = sent.new_empty(sum(received_counts), *sent.shape[1:])
        dist.all_to_all_single(received, sent, received_counts, sent_counts, group.handle)
        shape = route.new_length, *sent.shape[1:]
        moved = sent.new_empty(shape) if len(received) == route.new_length else sent.new_full(shape, padding)
        moved[incoming] = received
        return moved.movedim(0, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return Move.apply(grad, *ctx.reverse), None, None, None
