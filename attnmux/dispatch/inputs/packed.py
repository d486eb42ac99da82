"""Brings packed sequences, (tokens, heads, head dim), to the form that kernels take, and the results back."""

import math

import torch
from torch import Tensor

from attnmux.backends._interface import Call, Gradients, Kernels, Saved
from attnmux.backends._layout import as_gradient, by_head, new_dense, repeat_heads, with_rank
from attnmux.problem import Extras, Outline


def by_token(tensor: Tensor) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1)


def _is_ready(outline: Outline, query: Tensor, extras: Extras) -> bool:
    """Whether `_readied` would change nothing."""
    slopes, of_queries, of_keys = extras.alibi_slopes, extras.cu_seqlens_q, extras.cu_seqlens_k
    assert of_queries is not None and of_keys is not None
    return (
        query.shape[1] == outline.heads
        and outline.key_heads == outline.value_heads
        and (slopes is None or slopes.dim() == 2)
        and of_queries.dtype == of_keys.dtype
        and of_queries.is_contiguous()
        and of_keys.is_contiguous()
    )


def _readied(
    outline: Outline, query: Tensor, key: Tensor, value: Tensor, extras: Extras
) -> tuple[Tensor, Tensor, Tensor, Extras]:
    slopes, of_queries, of_keys = extras.alibi_slopes, extras.cu_seqlens_q, extras.cu_seqlens_k
    assert of_queries is not None and of_keys is not None
    if of_queries.dtype != of_keys.dtype:
        of_queries, of_keys = of_queries.to(torch.int64), of_keys.to(torch.int64)
    if outline.key_heads != outline.value_heads:
        kv_heads = math.lcm(outline.key_heads, outline.value_heads)
        key, value = repeat_heads(key, kv_heads), repeat_heads(value, kv_heads)
    slopes = None if slopes is None else with_rank(slopes, 2)
    extras = extras._replace(
        alibi_slopes=slopes, cu_seqlens_q=of_queries.contiguous(), cu_seqlens_k=of_keys.contiguous()
    )
    return repeat_heads(query, outline.heads), key, value, extras


def to_4d(
    outline: Outline, query: Tensor, key: Tensor, value: Tensor, extras: Extras
) -> tuple[Tensor, Tensor, Tensor, Extras]:
    """Without `by_head`, whose `as_strided` is bad for transforms and their derivatives."""
    *tensors, extras = _readied(outline, query, key, value, extras)
    query, key, value = (tensor.unsqueeze(0).transpose(1, 2) for tensor in tensors)
    return query, key, value, extras


def _fold_gradient(grad: Tensor, tensor: Tensor) -> Tensor:
    """Sums a 4-D gradient over the heads that `_readied` repeated."""
    grad, heads = by_token(grad), tensor.shape[1]
    return as_gradient(grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2), tensor)


class Packed(Kernels):
    """Kernels for packed sequences as the user gave them."""

    def __init__(self, kernels: Kernels, outline: Outline, query: Tensor, extras: Extras) -> None:
        self.kernels, self.outline, self.is_ready = kernels, outline, _is_ready(outline, query, extras)
        if self.is_ready:  # one call less, for its host time
            self.forward = kernels.forward_packed  # type: ignore[method-assign]

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = new_dense(query, self.outline.out_shape(query))
        return self.kernels.forward_packed(call, *_readied(self.outline, query, key, value, extras), out, stats)

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        query, key, value, out, stats, extras = saved
        if not self.is_ready:
            query, key, value, extras = _readied(self.outline, query, key, value, extras)
        saved_4d = Saved(by_head(query), by_head(key), by_head(value), by_head(out), stats.unsqueeze(0), extras)
        grad_lse = None if grad_lse is None else grad_lse.unsqueeze(0)
        grads = self.kernels.backward(call, saved_4d, by_head(grad_out), grad_lse, False, sinks_grad)
        grad_query, grad_key, grad_value = map(_fold_gradient, grads[:3], saved[:3])
        return Gradients(grad_query, grad_key, grad_value, None, grads.sinks)

    def backward_into(
        self, into: Gradients, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None
    ) -> None:
        if not self.is_ready:
            return super().backward_into(into, call, saved, grad_out, grad_lse)
        query, key, value, out, stats, extras = saved
        saved_4d = Saved(by_head(query), by_head(key), by_head(value), by_head(out), stats.unsqueeze(0), extras)
        grad_lse = None if grad_lse is None else grad_lse.unsqueeze(0)
        self.kernels.backward_into(Gradients(*map(by_head, into[:3])), call, saved_4d, by_head(grad_out), grad_lse)
