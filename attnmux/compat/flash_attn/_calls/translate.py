"""flash-attn's conventions, as attnmux's."""

from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_tensor
from attnmux.backends._math.packed import rising_offsets
from attnmux.dispatch.inputs import values
from attnmux.dispatch.inputs.interception import must_use_op
from attnmux.problem import INDEX_DTYPES

NO_WINDOW = -1, -1
_MOST_KEYS = 2**30 - 1  # in all the sequences of a paged call. No tensor bounds them, since pages may be shared


def check_rank(name: str, tensor: Any, *axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() != len(axes) or any(axis.isdigit() and tensor.shape[i] != int(axis) for i, axis in enumerate(axes)):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), got {tuple(tensor.shape)}")


def refuse(**arguments: Any) -> None:
    """For arguments whose feature attnmux lacks, and which are None when unused."""
    for name, argument in arguments.items():
        if argument is not None:
            raise NotImplementedError(f"attnmux's stand-in for flash-attn does not support {name}")


def number(value: Any) -> Any:
    """flash-attn reads a tensor of one element wherever it wants a number, and waits for the GPU to do so."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad else value


def _flag(value: Any) -> Any:
    value = number(value)
    return bool(value) if value is None or isinstance(value, int) else value


def window_sides(window_size: Any) -> Any:
    """A wrong one is left for the call to name."""
    if getattr(window_size, "ndim", None) == 1:
        return window_size.tolist()
    return [number(side) for side in window_size] if isinstance(window_size, (tuple, list)) else window_size


def scalars(
    dropout_p: Any, scale: Any, causal: Any, window: Any, softcap: Any, deterministic: Any, lse: Any
) -> tuple[Any, ...]:
    """In the order of `Scalars`. Any negative side of the window is open, and a cap that is not positive is none."""
    if (  # the usual call, spelt out for its host time
        type(dropout_p) is type(softcap) is float
        and type(causal) is type(deterministic) is type(lse) is bool
        and (scale is None or type(scale) is float)
    ):
        cap = None if softcap <= 0.0 else softcap
        if window is NO_WINDOW:
            return None, dropout_p, causal, scale, True, "bottom_right", cap, lse, deterministic, None
        if (
            type(window) is tuple
            and len(window) == 2
            and type(left := window[0]) is type(right := window[1]) is int
            and left >= -1 <= right
        ):
            return window, dropout_p, causal, scale, True, "bottom_right", cap, lse, deterministic, None
    window, softcap = window_sides(window), number(softcap)
    if isinstance(window, list):
        window = tuple([-1 if isinstance(side, int) and side < 0 else side for side in window])
    cap = None if isinstance(softcap, (int, float)) and softcap <= 0 else softcap
    return (
        window, number(dropout_p), _flag(causal), number(scale), True, "bottom_right", cap, _flag(lse),
        _flag(deterministic), None,
    )  # fmt: skip


def key_lengths(cu_seqlens_k: Tensor) -> Tensor:
    """Those of paged sequences. A sequence that starts at a bad offset gets -1, which the kernels will not follow."""
    check_rank("cu_seqlens_k", cu_seqlens_k, "sequences + 1")
    check_tensor("cu_seqlens_k", cu_seqlens_k, None, INDEX_DTYPES)
    if not must_use_op(cu_seqlens_k) and values.checks_values(cu_seqlens_k):
        values.check_offsets("cu_seqlens_k", cu_seqlens_k, _MOST_KEYS)
    starts = cu_seqlens_k[:-1]
    return cu_seqlens_k.diff().masked_fill(starts != rising_offsets(starts, _MOST_KEYS), -1)


def flash_lse(lse: Tensor) -> Tensor:
    """flash-attn 2 marks a row with no key by +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """q, k and v, from (B, S, H + 2 Hk, D)."""
    if num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(
            f"a 4-D qkv needs num_heads_q, and as many of its {qkv.shape[2]} heads for k as for v, got {num_heads_q}"
        )
    kv_heads = (qkv.shape[2] - num_heads_q) // 2
    return qkv.split([num_heads_q, kv_heads, kv_heads], 2)
