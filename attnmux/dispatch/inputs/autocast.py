"""What autocast does to a call's tensors. They have not been checked yet, and so may be anything."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from attnmux.problem import Extras

AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def is_autocast(tensor: Any) -> bool:
    """Whether autocast is on for this tensor's device."""
    if not isinstance(tensor, Tensor) or tensor.is_meta:
        return False
    return torch.is_autocast_enabled("cuda" if tensor.is_cuda else tensor.device.type)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Unlike torch's private guard, this can be traced."""
    return torch.autocast(tensor.device.type, enabled=False) if is_autocast(tensor) else nullcontext()


def cast_dense(query: Any, key: Any, value: Any, attn_mask: Any) -> tuple[Any, Any, Any, Any]:
    """Casts as torch's own attention does, but leaves an fp32 mask alone: 16 bits would turn its minimum into -inf."""
    if not is_autocast(query):
        return query, key, value, attn_mask
    dtype = torch.get_autocast_dtype("cuda" if query.is_cuda else query.device.type)

    def cast(tensor: Any, to: torch.dtype) -> Any:
        eligible = isinstance(tensor, Tensor) and tensor.dtype != dtype and tensor.dtype in AUTOCAST_DTYPES
        return tensor.to(to) if eligible else tensor

    return cast(query, dtype), cast(key, dtype), cast(value, dtype), cast(attn_mask, torch.float32)


def cast_for_cache(tokens: Any, key_cache: Any, out: Any = None) -> Any:
    """Under autocast, a cache is too large to cast, so tokens take its dtype. With fp8, `out`'s or else autocast's."""
    if not isinstance(tokens, Tensor) or not isinstance(key_cache, Tensor) or tokens.is_meta:
        return tokens
    device_type = tokens.device.type
    if tokens.dtype not in AUTOCAST_DTYPES or not torch.is_autocast_enabled(device_type):
        return tokens
    dtype = key_cache.dtype
    if dtype.itemsize == 1:
        dtype = out.dtype if isinstance(out, Tensor) else torch.get_autocast_dtype(device_type)
    return tokens.to(dtype) if dtype != tokens.dtype and dtype in AUTOCAST_DTYPES else tokens


def cast_call(query: Any, key: Any, value: Any, extras: Extras, out: Any) -> tuple[Any, Any, Any, Extras]:
    if extras.seq_lens is not None:
        return cast_for_cache(query, key, out), key, value, extras
    query, key, value, mask = cast_dense(query, key, value, extras.attn_mask)
    return query, key, value, extras if mask is extras.attn_mask else extras._replace(attn_mask=mask)
