"""What the native kernels need for a call that is more than plain attention. See cuda/common/variations.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux.backends._index_errors import mailbox
from attnmux.backends._interface import Call
from attnmux.backends._layout import new_gradient
from attnmux.problem import Extras, Problem

_LARGEST_ROW_STRIDE = 2**31 - 1


def unserved(problem: Problem, flavours: Sequence[str]) -> Problem:
    """`problem` without the features that kernels of these flavours serve."""
    if "full" in flavours:
        problem = problem._replace(dropout=False, softcap=False)
    if "full" in flavours or "masked" in flavours:
        problem = problem._replace(mask_dtype=None, alibi=False, sinks=False, varlen=False)
    return problem


def is_varied(call: Call, extras: Extras) -> bool:
    mask, slopes, sinks, rng_state, query_offsets, key_offsets = extras
    return not (call.softcap is mask is slopes is sinks is rng_state is query_offsets is key_offsets is None)


def _readable(mask: Tensor | None) -> Tensor | None:
    """Kernels read a mask's rows in vectors. Any other layout is copied, at the size that it has in memory."""
    if mask is None or ((mask.stride(3) <= 1 or mask.shape[3] == 1) and mask.stride(2) <= _LARGEST_ROW_STRIDE):
        return mask
    stored = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    return stored.clone(memory_format=torch.contiguous_format)


def new_mask_gradient(mask: Tensor) -> Tensor:
    """Laid out as the mask's gradient must be, unless that would part a row's entries."""
    gradient = new_gradient(mask)
    return gradient if gradient.stride(3) == 1 or mask.shape[3] == 1 else mask.new_empty(mask.shape)


def _fp32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def op_arguments(call: Call, extras: Extras) -> tuple[Any, ...]:
    """The arguments that the varied ops have beyond the plain ones."""
    mask, slopes, sinks, rng_state, query_offsets, key_offsets = extras
    state = None if rng_state is None else rng_state.contiguous()
    tensors = _readable(mask), _fp32(slopes), _fp32(sinks), state, query_offsets, key_offsets
    errors = None if query_offsets is None else mailbox(query_offsets.device)
    return *tensors, errors, call.skips_outside, call.dropout_p, call.softcap or 0.0


def sinks_gradient(sinks: Tensor, stats: Tensor, deltas: Tensor) -> Tensor:
    """A sink has no value, so its gradient is minus its probability times each row's rowsum(dO * O)."""
    offset, log_sum = stats.unbind(-1)
    shares = (sinks.detach().float()[:, None] - offset).sub_(log_sum).exp_().mul_(deltas)
    return shares.masked_fill_(log_sum == -torch.inf, 0.0).sum((0, 2)).neg_().to(sinks.dtype)
