"""Torch's flash kernel for NVIDIA GPUs, through its aten ops."""

import torch
from torch import Tensor

from attnmux._private import flash_backward, flash_forward
from attnmux.backends._interface import Call, Gradients, Saved
from attnmux.backends._layout import as_gradient
from attnmux.backends._torch.operands import addressable, as_output, stats_from_lse, trimmed
from attnmux.problem import OPEN

_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def serves(call: Call, query: Tensor, value: Tensor, backward: bool) -> bool:
    """For a call with no mask."""
    if query.element_size() != 2:
        return False
    queries, head_dim = query.shape[2:]
    keys, value_dim = value.shape[2:]
    capability = torch.cuda.get_device_capability(query.device)
    # Its band hangs from the bottom right, and it marks a row with no key as it marks a NaN.
    fits_band = call.left == call.right == OPEN or queries == keys or (call.bottom_right and queries < keys)
    return (
        torch.backends.cuda.is_flash_attention_available()
        and capability >= (8, 0)
        and head_dim == value_dim <= (192 if backward and capability not in ((8, 0), (9, 0)) else 256)
        and call.scale >= _SMALLEST_SCALE
        and fits_band
    )


def may_split_keys(query: Tensor, key: Tensor) -> bool:
    """Whether forward may cut the keys into parts, to fill the GPU. It weighs the parts by their rounded LSEs."""
    batch, heads, queries, head_dim = query.shape
    tiles = batch * (key.shape[1] if queries == 1 else heads) * -(-queries // 64)
    key_tile = 256 if head_dim <= 64 else 128 if head_dim <= 128 else 64
    return key.shape[2] > key_tile and tiles < 2 * torch.cuda.get_device_properties(query.device).multi_processor_count


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [addressable(tensor).transpose(1, 2) for tensor in tensors]


def forward(
    call: Call, query: Tensor, key: Tensor, value: Tensor, out: Tensor | None, stats: bool
) -> tuple[Tensor, Tensor | None]:
    result, lse, *_ = flash_forward(
        *_by_token(query, key, value), None, None, query.shape[2], key.shape[2], 0.0, False, False,
        scale=call.scale, window_size_left=call.left, window_size_right=call.right,
    )  # fmt: skip
    out = as_output(call, trimmed(result.transpose(1, 2), value), query, out)
    # Every row has a key, so an infinite LSE is the kernel's mark for a NaN.
    return out, stats_from_lse(lse.nan_to_num_(torch.nan, torch.nan, torch.nan)) if stats else None


def backward(call: Call, saved: Saved, grad_out: Tensor) -> Gradients:
    query, key, value, out, stats, _ = saved
    no_dropout = query.new_empty(2, dtype=torch.uint64)
    grads = flash_backward(
        *_by_token(grad_out, query, key, value, out), stats.sum(-1).contiguous(),
        None, None, query.shape[2], key.shape[2], 0.0, False, no_dropout, no_dropout,
        scale=call.scale, window_size_left=call.left, window_size_right=call.right,
    )  # fmt: skip
    inputs = zip(grads, (query, key, value), strict=True)
    return Gradients(*[as_gradient(trimmed(grad.transpose(1, 2), tensor), tensor) for grad, tensor in inputs])
