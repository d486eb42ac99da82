"""The result that "eager" gives a padding token which sees no key.

Its mask adds the dtype's minimum to every score. That rounds them all to one number, so the weights are equal, while
gradients still pass to the scores. Both matter: with left padding, the last such token predicts the first real one.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import attnmux
from attnmux._private import transforms_active

Gradients = tuple[Tensor, Tensor, Tensor]


def _gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Gradients:
    """Equal weights give all the queries the same sums over the keys, so this is linear in length."""
    batch, heads, keys, _ = key.shape
    rows, grouped = (each.reshape(batch, heads, -1, each.shape[-1]) for each in (grad, query))  # a group as one head
    spread = value - value.mean(2, keepdim=True)
    root = keys**-0.5  # split between the factors, to keep them and their sums inside fp16's range
    grad_query = rows @ ((spread * root).mT @ (key * (root * scale)))
    grad_key = (spread * root) @ (rows.mT @ (grouped * (root * scale)))
    grad_value = (rows.sum(2, keepdim=True) / keys).expand(value.shape)
    return grad_query.view(query.shape), grad_key, grad_value


def _mask(keyless: Tensor) -> Tensor:
    """Hides every key from the other rows."""
    return torch.where(keyless, torch.full((), torch.finfo(torch.float32).min, device=keyless.device), -torch.inf)


def _attend(query: Tensor, key: Tensor, value: Tensor, keyless: Tensor, **options: Any) -> Tensor:
    """Those rows by a call of their own, which is slower but has every derivative."""
    return attnmux.scaled_dot_product_attention(query, key, value, _mask(keyless), enable_gqa=True, **options)


@torch.compiler.allow_in_graph  # Dynamo lets no backward ask for a layout, as attnmux's checks do
def _capped_gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, keyless: Tensor, **options: Any) -> Any:
    """The cap's slope differs from score to score, so no sum is shared."""
    mask = _mask(keyless)
    out, _, state = attnmux.attention_forward(query, key, value, mask, enable_gqa=True, **options)
    return attnmux.attention_backward(grad, query, key, value, out, state, mask, enable_gqa=True, **options)


def _fill(out: Tensor, value: Tensor, keyless: Tensor) -> Tensor:
    mean = value.mean(2, keepdim=True).repeat_interleave(out.shape[1] // value.shape[1], 1)
    return torch.where(keyless, mean.to(out.dtype), out)


class _FillKeyless(torch.autograd.Function):
    @staticmethod
    def forward(
        out: Tensor, query: Tensor, key: Tensor, value: Tensor, keyless: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        return _fill(out, value, keyless)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:5])
        ctx.scale, ctx.softcap = inputs[5:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, keyless = ctx.saved_tensors
        query, key, value = (each.to(grad.dtype) for each in inputs)  # as autocast did
        rows = torch.where(keyless, grad, 0)
        options = {"scale": ctx.scale, "softcap": ctx.softcap}
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # a second derivative may follow
            gradients = torch.func.vjp(partial(_attend, keyless=keyless, **options), query, key, value)[1](rows)
        elif ctx.softcap is None:
            gradients = _gradients(rows, query, key, value, ctx.scale)
        else:
            gradients = _capped_gradients(rows, query, key, value, keyless, **options)
        return grad, *gradients, None, None, None  # the call's own backward ignores the rows that had no key


def fill_keyless(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, keyless: Tensor, scale: float | None, softcap: float | None
) -> Tensor:
    """`out` is (B, H, L, Dv), from a call that gave the `keyless` rows no key."""
    if transforms_active() or forward_ad.unpack_dual(out).tangent is not None:
        return out + _attend(query, key, value, keyless, scale=scale, softcap=softcap)
    if not out.requires_grad or torch.jit.is_tracing():  # TorchScript cannot hold a Python function
        return _fill(out, value, keyless)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return _FillKeyless.apply(out, query, key, value, keyless, scale, softcap)
