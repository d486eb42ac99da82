"""flash-attn's conventions, as attnmux's."""

from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_tensor
from attnmux.backends._math.packed import rising_offsets
from attnmux.dispatch.inputs import values
from attnmux.dispatch.inputs.interception import must_use_op
from attnmux.problem import INDEX_DTYPES

_MOST_KEYS = 2**30 - 1  # in all the sequences of a paged call. No tensor bounds them, since pages may be shared


def check_rank(name: str, tensor: Any, *axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() != len(axes) or any(axis.isdigit() and tensor.shape[i] != int(axis) for i, axis in enumerate(axes)):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), got {tuple(tensor.shape)}")


def keywords(softmax_scale: Any, causal: Any, window_size: Any, softcap: Any) -> dict[str, Any]:
    """Any negative side of the window is open, and a cap that is not positive is none."""
    if isinstance(window_size, (tuple, list)):
        window_size = tuple([-1 if isinstance(side, int) and side < 0 else side for side in window_size])
    return {
        "scale": softmax_scale,
        "is_causal": causal,
        "causal_align": "bottom_right",
        "window": window_size,
        "softcap": None if isinstance(softcap, (int, float)) and softcap <= 0 else softcap,
        "enable_gqa": True,
    }


def key_lengths(cu_seqlens_k: Tensor) -> Tensor:
    """Those of paged sequences. A sequence that starts at a bad offset gets -1, which the kernels will not follow."""
    check_rank("cu_seqlens_k", cu_seqlens_k, "sequences + 1")
    check_tensor("cu_seqlens_k", cu_seqlens_k, None, INDEX_DTYPES)
    if not must_use_op(cu_seqlens_k) and values.checks_values(cu_seqlens_k):
        values.check_offsets("cu_seqlens_k", cu_seqlens_k, _MOST_KEYS)
    starts = cu_seqlens_k[:-1]
    return cu_seqlens_k.diff().masked_fill(starts != rising_offsets(starts, _MOST_KEYS), -1)


def flash_lse(lse: Tensor) -> Tensor:
    """flash-attn marks a row with no key by +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)
