"""What the native kernels need for a call that is more than plain attention. See cuda/common/features.h."""

from typing import Any

import torch
from torch import Tensor

from attnmux.backends._index_errors import mailbox
from attnmux.backends._interface import Call
from attnmux.backends._layout import new_gradient
from attnmux.backends._native import distances
from attnmux.problem import Extras

_LARGEST_ROW_STRIDE = 2**31 - 1


def has_features(call: Call, extras: Extras) -> bool:
    mask, tiles, slopes, sinks = extras.attn_mask, extras.tile_mask, extras.alibi_slopes, extras.sinks
    is_plain = call.softcap is mask is tiles is slopes is sinks is extras.rng_state is extras.cu_seqlens_q is None
    return call.finds_max_logit or not is_plain


def _readable(mask: Tensor | None) -> Tensor | None:
    """Kernels read a mask's rows in vectors. Any other layout is copied, at the size that it has in memory."""
    if mask is None or ((mask.stride(3) <= 1 or mask.shape[3] == 1) and mask.stride(2) <= _LARGEST_ROW_STRIDE):
        return mask
    stored = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    return stored.clone(memory_format=torch.contiguous_format)


def new_mask_gradient(mask: Tensor, parts: int) -> Tensor:
    """Laid out as the mask's gradient must be, unless it comes in parts, or that would scatter a row's entries."""
    if parts:
        return mask.new_empty(parts, *mask.shape[1:], dtype=torch.float32)
    gradient = new_gradient(mask)
    return gradient if gradient.stride(3) == 1 or mask.shape[3] == 1 else mask.new_empty(mask.shape)


def op_arguments(call: Call, extras: Extras) -> tuple[Any, ...]:
    """The arguments that the ops with features have beyond the plain ones."""
    slopes, sinks, state, query_offsets = extras.alibi_slopes, extras.sinks, extras.rng_state, extras.cu_seqlens_q
    tiles, bits = extras.tile_mask, extras.tile_bits
    mask, by_distance = (None, extras.attn_mask) if call.by_distance else (extras.attn_mask, None)
    return (
        _readable(mask) if tiles is None else tiles.contiguous(),
        None if bits is None else bits.contiguous(),
        None if by_distance is None else distances.with_margins(by_distance),
        None if slopes is None else slopes.float().contiguous(),
        None if sinks is None else sinks.float().contiguous(),
        None if state is None else state.contiguous(),
        query_offsets,
        extras.cu_seqlens_k,
        None if query_offsets is None else mailbox(query_offsets.device),
        call.skips_outside,
        call.finds_max_logit,
        call.dropout_p,
        call.softcap or 0.0,
    )


def sinks_gradient(sinks: Tensor, stats: Tensor, deltas: Tensor) -> Tensor:
    """A sink has no value, so its gradient is minus its probability times each row's rowsum(dO * O)."""
    offset, log_sum = stats.unbind(-1)
    shares = (sinks.detach().float()[:, None] - offset).sub_(log_sum).exp_().mul_(deltas)
    return shares.masked_fill_(log_sum == -torch.inf, 0.0).sum((0, 2)).neg_().to(sinks.dtype)
