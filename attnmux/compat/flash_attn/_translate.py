"""flash-attn's conventions, as attnmux's."""

from typing import Any

import torch
from torch import Tensor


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


def flash_lse(lse: Tensor) -> Tensor:
    """flash-attn marks a row with no key by +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)
