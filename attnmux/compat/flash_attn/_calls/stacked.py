"""Tensors that stack q, k and v, or k and v, on their third axis from the end.

Autograd would have the kernels write separate gradients, and then copy those into one. Here the attention node makes
that one and hands the kernels its slices, and `_Unstack` recognises them.
"""

import functools
from typing import Any

import torch
from torch import Tensor, permute, unbind

from attnmux._private import view_base
from attnmux.backends._interface import Gradients
from attnmux.backends._layout import new_gradient
from attnmux.compat.flash_attn._calls.translate import check_rank
from attnmux.dispatch.inputs.interception import must_use_op

_PARTS_FIRST = 2, 0, 3, 1, 4  # from (B, S, parts, H, D) to (parts, B, H, S, D)


def _parts(stacked: Tensor) -> tuple[Tensor, ...]:
    """As the route takes them. One view before the cut spares one of each part after it."""
    return unbind(permute(stacked, _PARTS_FIRST)) if stacked.dim() == 5 else unbind(stacked, 1)


class _Unstack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stacked: Tensor) -> tuple[Tensor, ...]:
        return _parts(stacked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:  # type: ignore[override]
        whole, rank = view_base(grads[-1]), grads[-1].dim() + 1
        is_stack = (
            whole is not None and whole.dim() == rank and whole.shape[-3] == len(grads) and not must_use_op(*grads)
        )
        if is_stack and whole is not None and all(map(Tensor.is_set_to, grads, _parts(whole))):
            return whole
        return torch.stack([grad.transpose(1, 2) for grad in grads] if rank == 5 else grads, -3)


# `Function.apply` is a Python wrapper for torch.func transforms, which never reach this node.
_apply_unstack = super(torch.autograd.Function, _Unstack).apply  # type: ignore[misc]


def unstack(name: str, stacked: Tensor, rank: int, count: int) -> tuple[Tensor, ...]:
    """Into (B, H, S, D) or (T, H, D)."""
    if not isinstance(stacked, Tensor) or len(shape := stacked.shape) != rank or shape[-3] != count:
        axes = "batch", "tokens", str(count), "heads" if count == 3 else "KV heads", "head dim"
        check_rank(name, stacked, *axes[-rank:])
    if stacked.requires_grad and not must_use_op(stacked):
        return _apply_unstack(stacked)
    return _parts(stacked)


def _new_gradients(count: int, query: Tensor, key: Tensor, value: Tensor) -> Gradients:
    """The node's tensors are (B, H, S, D) or (T, H, D)."""
    if key.dim() == 4:
        batch, heads, length, width = key.shape
        parts = _parts(key.new_empty(batch, length, count, heads, width))
    else:
        tokens, heads, width = key.shape
        parts = _parts(key.new_empty(tokens, count, heads, width))
    return Gradients(*parts) if count == 3 else Gradients(new_gradient(query), *parts)


_NEW_GRADIENTS = {count: functools.partial(_new_gradients, count) for count in (2, 3)}


def stack_gradients(result: Any, count: int) -> None:
    """Tells the node of a call that its last `count` inputs came from `unstack`."""
    out = result[0] if type(result) is tuple else result
    if out.requires_grad and not torch.compiler.is_dynamo_compiling():
        node: Any = out.grad_fn
        if hasattr(node, "plan"):  # which only `Attention` has
            node.new_gradients = _NEW_GRADIENTS[count]
