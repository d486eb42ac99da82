"""The checks of a KV cache's arguments. Those of shapes can be traced by `torch.compile`; those of values cannot."""

import os
from typing import Any

import torch
from torch import Tensor

from attnmux.backends._cache import FP8_DTYPES, Cache
from attnmux.backends._index_errors import Kind, describe
from attnmux.problem import DTYPES, INDEX_DTYPES, _check_number, check_length, check_tensor

_AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def check_count(name: str, value: Any, lowest: int) -> int:
    count = check_length(name, value)
    if not lowest <= count < 2**62:
        raise ValueError(f"{name} must be at least {lowest} and below 2^62, got {count}")
    return count if isinstance(count, torch.SymInt) else int(count)


def _split_scale(name: str, scale: Any, cache: Any) -> tuple[Tensor | None, float]:
    """A scale as a tensor for the kernel to read, or else as a number."""
    if isinstance(scale, Tensor) and (not scale.is_cpu or scale.dim() > 0 or getattr(cache, "is_cpu", True)):
        return scale, 1.0
    factor = 1.0 if scale is None else _check_number(name, scale)
    if factor <= 0:
        raise ValueError(f"{name} must be positive, got {factor}")
    return None, factor


def make_cache(key: Any, value: Any, block_table: Any, seq_lens: Any, k_scale: Any, v_scale: Any) -> Cache:
    k_scale, k_factor = _split_scale("k_scale", k_scale, key)
    v_scale, v_factor = _split_scale("v_scale", v_scale, key)
    return Cache(key, value, block_table, seq_lens, k_scale, v_scale, k_factor, v_factor)


def autocast(tokens: Any, key_cache: Any, out: Any = None) -> Any:
    """Under autocast, a cache is too large to cast, so tokens take its dtype. With fp8, `out`'s or else autocast's."""
    if not isinstance(tokens, Tensor) or not isinstance(key_cache, Tensor) or tokens.is_meta:
        return tokens
    device_type = tokens.device.type
    if tokens.dtype not in _AUTOCAST_DTYPES or not torch.is_autocast_enabled(device_type):
        return tokens
    dtype = key_cache.dtype
    if dtype.itemsize == 1:
        dtype = out.dtype if isinstance(out, Tensor) else torch.get_autocast_dtype(device_type)
    return tokens.to(dtype) if dtype != tokens.dtype and dtype in _AUTOCAST_DTYPES else tokens


def check_shape(name: str, tensor: Tensor, meaning: str, *sizes: int | None) -> None:
    """None stands for any size."""
    shape = tuple(tensor.shape)
    if len(shape) != len(sizes) or any(size is not None and size != shape[axis] for axis, size in enumerate(sizes)):
        expected = ", ".join(["any" if size is None else str(size) for size in sizes])
        raise ValueError(f"{name} must have shape {meaning} = ({expected}), got {shape}")


def check_tokens(name: str, tokens: Any, offsets_name: str, offsets: Any) -> int:
    """Checks new tokens, batched or packed, and returns the number of their sequences."""
    check_tensor(name, tokens, None, DTYPES)
    if tokens.dim() != (4 if offsets is None else 3):
        raise ValueError(
            f"{name} must have shape (sequences, tokens, heads, head dim), or with {offsets_name} "
            f"(tokens, heads, head dim); got {tuple(tokens.shape)} {'without' if offsets is None else 'with'} it"
        )
    if offsets is None:
        return tokens.shape[0]  # type: ignore[no-any-return]
    check_tensor(offsets_name, offsets, tokens.device, INDEX_DTYPES)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{offsets_name} must have shape (sequences + 1,), got {tuple(offsets.shape)}")
    return offsets.shape[0] - 1  # type: ignore[no-any-return]


def check_scales(cache: Cache, device: torch.device) -> None:
    kv_heads = cache.value.shape[2]
    for name, scale in (("k_scale", cache.k_scale), ("v_scale", cache.v_scale)):
        if scale is not None:
            check_tensor(name, scale, device, DTYPES)
            if scale.dim() > 1 or (scale.numel() != 1 and scale.numel() != kv_heads):
                raise ValueError(f"{name} must have shape (), (1,) or ({kv_heads},), got {tuple(scale.shape)}")


def check_cache(cache: Cache, tokens: Tensor, sequences: int) -> None:
    """Checks a cache against the queries that read it or the keys that are written to it."""
    device = tokens.device
    check_tensor("key_cache", cache.key, device, (tokens.dtype, *FP8_DTYPES))
    check_tensor("value_cache", cache.value, device, (cache.key.dtype,))
    meaning = "(pages, page size, KV heads, head dim)"
    check_shape("key_cache", cache.key, meaning, None, None, None, tokens.shape[-1])
    check_shape("value_cache", cache.value, meaning, *cache.key.shape[:3], None)
    check_tensor("seq_lens", cache.seq_lens, device, INDEX_DTYPES)
    check_shape("seq_lens", cache.seq_lens, "(sequences,)", sequences)
    if cache.block_table is not None:
        check_tensor("block_table", cache.block_table, device, INDEX_DTYPES)
        check_shape("block_table", cache.block_table, "(sequences, pages of a sequence)", sequences, None)
    elif cache.key.shape[0] < sequences:
        raise ValueError(
            f"with no block_table, key_cache needs a row for each of {sequences} sequences, got {len(cache.key)}"
        )
    check_scales(cache, device)


def checks_values(tensor: Tensor) -> bool:
    """Whether to read a call's index tensors. A GPU has a mailbox, so we wait for one only on request."""
    if not tensor.is_cuda:
        return not tensor.is_meta
    is_asked = os.environ.get("ATTNMUX_CHECK", "").lower() in ("1", "true", "on", "yes")
    return is_asked and not torch.cuda.is_current_stream_capturing()


def check_offsets(name: str, offsets: Tensor, tokens: int) -> None:
    previous = 0
    for index, offset in enumerate(offsets.tolist()):
        if not previous <= offset <= tokens:
            raise ValueError(describe(Kind.QUERY_OFFSET, (index,), offset, tokens, name))
        previous = offset


def token_counts(name: str, offsets: Tensor | None, tokens: Tensor) -> Tensor:
    """How many tokens each sequence has, from checked offsets."""
    if offsets is None:
        return torch.full((len(tokens),), tokens.shape[1], device=tokens.device)
    check_offsets(name, offsets, len(tokens))
    return offsets.long().diff()
