"""Brings calls of any rank, with any broadcasting, to the 4-D form that backends take, and the results back."""

import math
from dataclasses import dataclass

from torch import Tensor

from attnmux.backends._interface import Call, Gradients, Kernels, Saved
from attnmux.backends._layout import as_gradient, new_dense, repeat_heads, with_rank
from attnmux.dispatch.inputs import packed
from attnmux.problem import Extras, Outline, any_mask


def _is_4d(outline: Outline, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether a backend can take these three as they are."""
    return (
        query.dim() == key.dim() == value.dim() == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
        and query.shape[1] == outline.heads
        and outline.key_heads == outline.value_heads
    )


def _merge_batch(tensor: Tensor, batch: tuple[int, ...], inner_rank: int, may_broadcast: bool = False) -> Tensor:
    """Makes the batch dimensions one. This copies only if there are several and their strides do not merge."""
    tensor = with_rank(tensor, len(batch) + inner_rank)
    outer, inner = tensor.shape[: len(batch)], tensor.shape[len(batch) :]
    if may_broadcast and math.prod(outer) == 1:
        return tensor.reshape(1, *inner)
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def input_to_4d(outline: Outline, tensor: Tensor, heads: int) -> Tensor:
    return repeat_heads(_merge_batch(tensor, outline.batch, 3), heads)


def to_4d(
    outline: Outline, query: Tensor, key: Tensor, value: Tensor, extras: Extras
) -> tuple[Tensor, Tensor, Tensor, Extras]:
    batch = outline.batch
    kv_heads = math.lcm(outline.key_heads, outline.value_heads)
    mask, tiles, slopes = extras.attn_mask, extras.tile_mask, extras.alibi_slopes
    return (
        input_to_4d(outline, query, outline.heads),
        input_to_4d(outline, key, kv_heads),
        input_to_4d(outline, value, kv_heads),
        extras._replace(
            attn_mask=None if mask is None else _merge_batch(mask, batch, 3, may_broadcast=True),
            tile_mask=None if tiles is None else _merge_batch(tiles, batch, 3, may_broadcast=True),
            alibi_slopes=None if slopes is None else _merge_batch(slopes, batch, 1, may_broadcast=True),
        ),
    )


def _fold_gradient(grad: Tensor, tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Sums a 4-D gradient over everything that `to_4d` repeated."""
    shape = with_rank(tensor, len(batch) + 3).shape
    outer = batch if grad.shape[0] == math.prod(batch) else shape[:-3]
    grad = grad.reshape(*outer, shape[-3], grad.shape[1] // max(shape[-3], 1), *shape[-2:])
    return as_gradient(grad.sum_to_size(*shape[:-2], 1, *shape[-2:]).reshape(tensor.shape), tensor)


@dataclass(slots=True)
class Reshaped(Kernels):
    """Kernels for tensors as the user gave them, over kernels for 4-D ones."""

    kernels: Kernels
    outline: Outline

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = new_dense(query, self.outline.out_shape(query))
        out_4d = _merge_batch(out, self.outline.batch, 3)
        _, row_stats = self.kernels.forward(call, *to_4d(self.outline, query, key, value, extras), out_4d, stats)
        if out_4d.data_ptr() != out.data_ptr():
            out.copy_(out_4d.reshape(out.shape))
        return out, None if row_stats is None else row_stats.view(*out.shape[:-1], 2)

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        batch, mask = self.outline.batch, saved.extras.attn_mask
        query, key, value, extras = to_4d(self.outline, saved.query, saved.key, saved.value, saved.extras)
        out, stats, grad_out = (_merge_batch(tensor, batch, 3) for tensor in (saved.out, saved.stats, grad_out))
        grad_lse = None if grad_lse is None else _merge_batch(grad_lse, batch, 2)
        saved_4d = Saved(query, key, value, out, stats, extras)
        grads = self.kernels.backward(call, saved_4d, grad_out, grad_lse, mask_grad, sinks_grad)
        return Gradients(
            _fold_gradient(grads.query, saved.query, batch),
            _fold_gradient(grads.key, saved.key, batch),
            _fold_gradient(grads.value, saved.value, batch),
            None if mask is None or grads.attn_mask is None else _fold_gradient(grads.attn_mask, mask, batch),
            grads.sinks,
        )


def _with_full_ranks(extras: Extras) -> Extras:
    mask, tiles, slopes = extras.attn_mask, extras.tile_mask, extras.alibi_slopes
    return extras._replace(
        attn_mask=None if mask is None else with_rank(mask, 4),
        tile_mask=None if tiles is None else with_rank(tiles, 4),
        alibi_slopes=None if slopes is None else with_rank(slopes, 2),
    )


@dataclass(slots=True)
class _ExtrasReshaped(Kernels):
    """`Reshaped` for the common call in which only the mask or the slopes lack dimensions, at far less host time."""

    kernels: Kernels

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        return self.kernels.forward(call, query, key, value, _with_full_ranks(extras), out, stats)

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        saved_4d, mask = Saved(*saved[:5], _with_full_ranks(saved.extras)), saved.extras.attn_mask
        grads = self.kernels.backward(call, saved_4d, grad_out, grad_lse, mask_grad, sinks_grad)
        if mask is None or grads.attn_mask is None:
            return grads
        return grads._replace(attn_mask=as_gradient(grads.attn_mask.view(mask.shape), mask))


def fit(kernels: Kernels, outline: Outline, query: Tensor, key: Tensor, value: Tensor, extras: Extras) -> Kernels:
    """A backend's kernels, made to take these tensors."""
    if extras.seq_lens is not None:
        return kernels
    if extras.cu_seqlens_q is not None:
        return packed.Packed(kernels, outline, query, extras)
    if not _is_4d(outline, query, key, value):
        return Reshaped(kernels, outline)
    mask, slopes = any_mask(extras), extras.alibi_slopes
    has_full_ranks = (mask is None or mask.dim() == 4) and (slopes is None or slopes.dim() == 2)
    return kernels if has_full_ranks else _ExtrasReshaped(kernels)
