"""The checks of a KV cache's arguments, apart from their values. They can be traced by `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_count, check_number, check_shape, check_tensor
from attnmux.backends._kvcache import Cache
from attnmux.problem import DTYPES, FP8_DTYPES, INDEX_DTYPES


def split_scale(name: str, scale: Any, cache: Any) -> tuple[Tensor | None, float]:
    """A scale as a tensor for the kernel to read, or else as a number."""
    if isinstance(scale, Tensor) and (not scale.is_cpu or scale.dim() > 0 or getattr(cache, "is_cpu", True)):
        return scale, 1.0
    factor = 1.0 if scale is None else check_number(name, scale)
    if factor <= 0:
        raise ValueError(f"{name} must be positive, got {factor}")
    return None, factor


def check_hint(max_seqlen_q: Any) -> int | None:
    if max_seqlen_q is None or (isinstance(max_seqlen_q, Tensor) and not max_seqlen_q.is_cpu):
        return None  # no kernel needs it, and reading it would make the host wait
    return check_count("max_seqlen_q", max_seqlen_q, 0)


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


def _check_entries(cache: Cache, tokens: Tensor) -> None:
    check_tensor("key_cache", cache.key, tokens.device, (tokens.dtype, *FP8_DTYPES))
    check_tensor("value_cache", cache.value, tokens.device, (cache.key.dtype,))
    meaning = "(pages, page size, KV heads, head dim)"
    check_shape("key_cache", cache.key, meaning, None, None, None, tokens.shape[-1])
    check_shape("value_cache", cache.value, meaning, *cache.key.shape[:3], None)
    check_scales(cache, tokens.device)


def check_cache(cache: Cache, tokens: Tensor, sequences: int) -> None:
    """Checks a cache against the queries that read it or the keys that are written to it."""
    device = tokens.device
    _check_entries(cache, tokens)
    check_tensor("seq_lens", cache.seq_lens, device, INDEX_DTYPES)
    check_shape("seq_lens", cache.seq_lens, "(sequences,)", sequences)
    if cache.block_table is not None:
        check_tensor("block_table", cache.block_table, device, INDEX_DTYPES)
        check_shape("block_table", cache.block_table, "(sequences, pages of a sequence)", sequences, None)
    elif cache.key.shape[0] < sequences:
        raise ValueError(
            f"with no block_table, key_cache needs a row for each of {sequences} sequences, got {len(cache.key)}"
        )


def _check_new_entries(key: Tensor, value: Tensor, cache: Cache) -> None:
    check_tensor("value", value, key.device, (key.dtype,))
    check_shape("key", key, "(..., KV heads, head dim)", *key.shape[:-2], *cache.key.shape[2:])
    check_shape("value", value, "(..., KV heads, value dim)", *key.shape[:-2], *cache.value.shape[2:])


def check_write(key: Tensor, value: Tensor, cache: Cache) -> None:
    """The cache holds the tokens' slots in place of lengths."""
    check_tensor("key", key, None, DTYPES)
    check_shape("key", key, "(tokens, KV heads, head dim)", None, None, None)
    _check_entries(cache, key)
    _check_new_entries(key, value, cache)
    check_tensor("slots", cache.seq_lens, key.device, INDEX_DTYPES)
    check_shape("slots", cache.seq_lens, "(tokens,)", key.shape[0])


def check_append(
    key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, cos: Tensor | None, sin: Tensor | None
) -> None:
    check_cache(cache, key, check_tokens("key", key, "cu_seqlens", cu_seqlens))
    _check_new_entries(key, value, cache)
    check_rotary(key, cos, sin)


def check_rotary(key: Tensor, cos: Tensor | None, sin: Tensor | None) -> None:
    if cos is None and sin is None:
        return
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together, got only one")
    check_tensor("rotary_cos", cos, key.device, DTYPES)
    check_tensor("rotary_sin", sin, key.device, (cos.dtype,))
    if cos.dim() != 2 or cos.shape[0] == 0 or 2 * cos.shape[1] > key.shape[-1]:
        raise ValueError(
            f"rotary_cos must have shape (positions, pairs), with a position or more and at most "
            f"{key.shape[-1] // 2} pairs, got {tuple(cos.shape)}"
        )
    check_shape("rotary_sin", sin, "(positions, pairs)", *cos.shape)
