"""Brings packed sequences, (tokens, heads, head dim), to the 4-D form that backends take, and the results back."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attnmux.backends._interface import Call, Gradients, Kernels, Saved
from attnmux.backends._layout import as_gradient, new_dense, repeat_heads, with_rank
from attnmux.dispatch.cache_arguments import check_offsets as check_offsets
from attnmux.dispatch.cache_arguments import checks_values
from attnmux.problem import Extras, Outline


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).transpose(1, 2)


def _real_by_head(tensor: Tensor) -> Tensor:
    """The same in one op, for half the host time. Transforms and their derivatives are better off without it."""
    (tokens, heads, width), (token_stride, head_stride, stride) = tensor.shape, tensor.stride()
    return tensor.as_strided((1, heads, tokens, width), (tokens * token_stride, head_stride, token_stride, stride))


def by_token(tensor: Tensor) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1)


def to_4d(
    outline: Outline,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    by_head: Callable[[Tensor], Tensor] = _by_head,
) -> tuple[Tensor, Tensor, Tensor, Extras]:
    _, slopes, sinks, rng_state, cu_seqlens_q, cu_seqlens_k = extras
    assert cu_seqlens_q is not None and cu_seqlens_k is not None
    if cu_seqlens_q.dtype != cu_seqlens_k.dtype:
        cu_seqlens_q, cu_seqlens_k = cu_seqlens_q.to(torch.int64), cu_seqlens_k.to(torch.int64)
    query, key, value = repeat_heads(by_head(query), outline.heads), by_head(key), by_head(value)
    if outline.key_heads != outline.value_heads:
        kv_heads = math.lcm(outline.key_heads, outline.value_heads)
        key, value = repeat_heads(key, kv_heads), repeat_heads(value, kv_heads)
    slopes = None if slopes is None else with_rank(slopes, 2)
    return (
        query,
        key,
        value,
        Extras(None, slopes, sinks, rng_state, cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous()),
    )


def _fold_gradient(grad: Tensor, tensor: Tensor) -> Tensor:
    """Sums a 4-D gradient over the heads that `to_4d` repeated."""
    grad, heads = by_token(grad), tensor.shape[1]
    return as_gradient(grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2), tensor)


def _check_both_offsets(query: Tensor, key: Tensor, extras: Extras) -> None:
    assert extras.cu_seqlens_q is not None and extras.cu_seqlens_k is not None
    if checks_values(extras.cu_seqlens_q):
        check_offsets("cu_seqlens_q", extras.cu_seqlens_q, len(query))
        check_offsets("cu_seqlens_k", extras.cu_seqlens_k, len(key))


@dataclass(slots=True)
class Packed:
    """Kernels for packed sequences as the user gave them, over kernels for 4-D tensors."""

    kernels: Kernels
    outline: Outline

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        _check_both_offsets(query, key, extras)
        if out is None:
            out = new_dense(query, self.outline.out_shape(query))
        tensors = to_4d(self.outline, query, key, value, extras, _real_by_head)
        _, row_stats = self.kernels.forward(call, *tensors, _real_by_head(out), stats)
        return out, None if row_stats is None else row_stats[0]

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        _check_both_offsets(saved.query, saved.key, saved.extras)
        query, key, value, extras = to_4d(
            self.outline, saved.query, saved.key, saved.value, saved.extras, _real_by_head
        )
        saved_4d = Saved(query, key, value, _real_by_head(saved.out), saved.stats.unsqueeze(0), extras)
        grad_lse = None if grad_lse is None else grad_lse.unsqueeze(0)
        grads = self.kernels.backward(call, saved_4d, _real_by_head(grad_out), grad_lse, False, sinks_grad)
        grad_query, grad_key, grad_value = map(_fold_gradient, grads[:3], saved[:3])
        return Gradients(grad_query, grad_key, grad_value, None, grads.sinks)
