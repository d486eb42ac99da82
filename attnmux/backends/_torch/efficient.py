"""Torch's memory-efficient kernel, through its aten ops: masks, fp32 and any head dim. See `rocm` for AMD's limits.

The kernel keeps one fp32 LSE for a row, which loses the row's sum under a huge bias. So a row whose largest bias is far
from zero has that peak taken off. Where the peak is so large that it absorbs the scores, as `finfo.min` does, forward
zeroes the row's query too; backward lets the kernel absorb them, which gives each key a weight of 1, and divides dO by
the row's sum instead.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux._private import efficient_backward, efficient_forward
from attnmux.backends._interface import Call, Gradients, Saved
from attnmux.backends._layout import as_gradient
from attnmux.backends._torch.bias import additive, stored, with_band
from attnmux.backends._torch.operands import addressable, as_output, round_up, stats_from_lse, trimmed
from attnmux.problem import OPEN

_NOT_CAUSAL, _TOP_LEFT, _BOTTOM_RIGHT = range(3)
_LSE_ALIGNMENT = 32
_FAR = 2.0**8  # from here on, subtracting the peak is exact for every bias that is near enough to matter
_ABSORBING = 2.0**40


def _kernel_dtype(call: Call, query: Tensor, mask: Tensor | None) -> torch.dtype:
    # The kernel reads the bias in the query's dtype, and rounds dS after scaling it, which can underflow in fp16.
    wider_mask = mask is not None and mask.dtype == torch.float32
    tiny_scale = query.dtype == torch.float16 and abs(call.scale) < 2**-6 and not torch.version.hip
    return torch.float32 if wider_mask or tiny_scale else query.dtype


def _causal_kind(call: Call, queries: int, keys: int) -> int:
    if call.right != 0 or (call.bottom_right and queries > keys):
        return _NOT_CAUSAL
    return _BOTTOM_RIGHT if call.bottom_right else _TOP_LEFT


def _additive_mask(call: Call, query: Tensor, keys: int, mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The mask and the band as one 4-D bias, unless the kernel's own causal flag says it all."""
    queries = query.shape[2]
    banded = call.left != OPEN or call.right != OPEN
    if mask is None and (not banded or (call.left == OPEN and _causal_kind(call, queries, keys))):
        return None
    mask = None if mask is None else stored(mask)
    if banded:
        mask = with_band(mask, call, query, keys, keys - queries if call.bottom_right else 0)
    assert mask is not None
    return additive(mask, dtype)


def _kernel_bias(bias: Tensor, shift: Tensor | None, query: Tensor, keys: int) -> Tensor:
    """`bias - shift` with aligned rows, expanded to every score."""
    if shift is not None or bias.shape[3] != keys or keys % 8 or not bias.is_contiguous():
        source = bias.expand(-1, -1, -1, keys)
        aligned = bias.new_empty(*bias.shape[:3], round_up(keys))[..., :keys]
        bias = aligned.copy_(source) if shift is None else torch.sub(source, shift, out=aligned)
    return bias.expand(*query.shape[:3], keys)


def _peak_where(peak: Tensor, low: float, high: float) -> Tensor:
    size = peak.abs().float()
    return torch.where((size >= low) & (size < high), peak, 0)


def bias_shift(call: Call, query: Tensor, keys: int, mask: Tensor | None) -> Tensor | None:
    """What forward takes off each row's bias, and adds to the row's offset."""
    if mask is None or not mask.is_floating_point():
        return None
    bias = _additive_mask(call, query, keys, mask, mask.dtype)
    assert bias is not None
    return _peak_where(bias.amax(-1, keepdim=True), _FAR, torch.inf)


def _operands(dtype: torch.dtype, heads: int, *tensors: Tensor) -> list[Tensor]:
    """As the kernel takes them: (batch, length, heads, head dim), with a key and value head for each query head."""
    whole = [each if each.shape[1] == heads else each.repeat_interleave(heads // each.shape[1], 1) for each in tensors]
    return [addressable(each.to(dtype)).transpose(1, 2) for each in whole]


def _forward_by_group(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor | None, stats: bool
) -> tuple[Tensor, Tensor | None]:
    """Takes a group's heads for more queries of one head, which spares repeating a long cache for each."""
    rows = query.reshape(*key.shape[:2], -1, query.shape[3])
    result, row_stats = forward(replace(call, out_like_query=False), rows, key, value, mask, None, stats)
    out = as_output(call, result.reshape(*query.shape[:3], -1), query, out)
    return out, None if row_stats is None else row_stats.view(*query.shape[:3], 2)


def forward(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor | None, stats: bool
) -> tuple[Tensor, Tensor | None]:
    heads, queries, keys = query.shape[1], query.shape[2], key.shape[2]
    rows_see_alike = call.left == call.right == OPEN and (mask is None or mask.shape[1:3] == (1, 1))
    if key.shape[1] < heads and queries < keys and rows_see_alike:
        return _forward_by_group(call, query, key, value, mask, out, stats)
    dtype = _kernel_dtype(call, query, mask)
    bias = _additive_mask(call, query, keys, mask, dtype)
    peak = shift = None
    live_query = query
    if bias is not None:
        if mask is not None and mask.is_floating_point():
            peak = bias.amax(-1, keepdim=True)
            shift = _peak_where(peak, _FAR, torch.inf)
            if mask.dtype != torch.float16:
                live_query = query * (shift.abs() < _ABSORBING)
        elif stats:
            peak = bias.amax(-1, keepdim=True)
        bias = _kernel_bias(bias.to(dtype), shift, query, keys)
    # AOTriton has no kernel for a bias beside the causal flag. The bias holds the band anyway.
    causal_kind = _NOT_CAUSAL if torch.version.hip and bias is not None else _causal_kind(call, queries, keys)
    result, lse, *_ = efficient_forward(
        *_operands(dtype, heads, live_query, key, value), bias, None, None, None, None,
        0.0, causal_kind, stats, scale=call.scale,
    )  # fmt: skip
    out = as_output(call, trimmed(result.transpose(1, 2), value), query, out)
    if not stats:
        return out, None
    lse = lse[..., :queries]
    if peak is None:
        return out, stats_from_lse(lse)
    lse = lse.unsqueeze(-1)
    if torch.version.hip:  # where a row with no key gets a huge negative LSE
        lse = lse.masked_fill(peak == -torch.inf, 0)
    offset = lse if shift is None else lse + shift
    log_total = torch.zeros_like(lse) if shift is None else lse - (offset - shift)
    # For a row with no key NVIDIA's kernel gives an LSE of 0, which is the right offset.
    return out, torch.cat((offset, log_total.masked_fill_(peak == -torch.inf, -torch.inf)), -1).contiguous()


def _with_lse_gradient(grad_out: Tensor, out: Tensor, value: Tensor, grad_lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Two more columns, which subtract the LSE's gradient from rowsum(dO * O) and do nothing else."""
    high = grad_lse.to(grad_out.dtype)
    low = (grad_lse - high).to(grad_out.dtype)
    return torch.cat((grad_out, high, low), -1), pad(out, (0, 2), value=-1.0), pad(value, (0, 2))


def _input_gradient(grad: Tensor, tensor: Tensor) -> Tensor:
    grad = trimmed(grad.transpose(1, 2), tensor)
    if grad.shape[1] != tensor.shape[1]:
        grad = grad.unflatten(1, (tensor.shape[1], -1)).sum(2)
    return as_gradient(grad, tensor)


def backward(
    call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, deterministic: bool
) -> Gradients:
    query, key, value, out, stats, extras = saved
    heads, queries, keys, mask = query.shape[1], query.shape[2], key.shape[2], extras.attn_mask
    dtype = _kernel_dtype(call, query, mask)
    grad_out = grad_out.to(dtype)
    offset, log_total = stats.split(1, -1)
    bias, shift = _additive_mask(call, query, keys, mask, dtype), None
    grad_lse = None if grad_lse is None else grad_lse.unsqueeze(-1)
    if bias is not None:  # without which every row has a key
        no_key = log_total == -torch.inf
        log_total = log_total.masked_fill(no_key, 0)
        grad_lse = None if grad_lse is None else grad_lse.masked_fill(no_key, 0)
    if grad_lse is not None:
        grad_out, out, value = _with_lse_gradient(grad_out, out, value, grad_lse)
    if bias is not None and mask is not None and mask.is_floating_point():
        peak = bias.amax(-1, keepdim=True)
        shift = _peak_where(peak, _FAR, _ABSORBING)
        offset = offset - shift
        if mask.dtype != torch.float16:
            grad_out = (grad_out * torch.where(offset.abs() >= _ABSORBING, -log_total, 0).exp()).to(dtype)
    padding = 0 if torch.version.hip else -queries % _LSE_ALIGNMENT
    lse = pad((offset + log_total).squeeze(-1), (0, padding), value=torch.inf).contiguous()

    # The kernel assumes that the rows of O are packed.
    grad_out, out = (tensor.contiguous() for tensor in _operands(dtype, heads, grad_out, out))
    no_dropout = torch.empty((), dtype=torch.int64, device="cpu")
    # Under its causal flag the kernel leaves the bias's gradient unwritten in the tiles that it skips.
    causal_kind = _NOT_CAUSAL if mask_grad else _causal_kind(call, queries, keys)
    *grads, grad_bias = efficient_backward(
        grad_out, *_operands(dtype, heads, query, key, value),
        None if bias is None else _kernel_bias(bias.to(dtype), shift, query, keys), out, None, None, queries, keys, lse,
        0.0, no_dropout, no_dropout, causal_kind, mask_grad,
        scale=call.scale, num_splits_key=1 if deterministic else None,
    )  # fmt: skip
    grad_query, grad_key, grad_value = map(_input_gradient, grads, saved[:3])
    grad_mask = as_gradient(grad_bias.sum_to_size(mask.shape), mask) if mask_grad and mask is not None else None
    return Gradients(grad_query, grad_key, grad_value, grad_mask)
