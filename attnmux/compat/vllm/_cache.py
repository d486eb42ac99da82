"""vLLM's cache layout as views of ours, and `reshape_and_cache`."""

from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_shape, check_tensor
from attnmux.backends import _device
from attnmux.backends._kvcache import Cache
from attnmux.compat.vllm._ops import registered
from attnmux.dispatch.inputs.kvcache import check_scales, split_scale
from attnmux.dispatch.ops.append import call_cast, write_slots
from attnmux.dispatch.planning import writes
from attnmux.problem import DTYPES, FP8_DTYPES, INDEX_DTYPES

# For each name: the format, and its form on gfx942.
_E4M3, _E5M2 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz), (torch.float8_e5m2, torch.float8_e5m2fnuz)
_FORMATS = {"fp8": _E4M3, "fp8_e4m3": _E4M3, "fp8_e5m2": _E5M2}

SCALES = "str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale, float k_factor, float v_factor"


def scale_arguments(key_cache: Any, kv_cache_dtype: Any, k_scale: Any, v_scale: Any) -> tuple[Any, ...]:
    """Those of SCALES. As in vLLM, only an fp8 cache is scaled."""
    if not isinstance(kv_cache_dtype, str) or (kv_cache_dtype != "auto" and kv_cache_dtype not in _FORMATS):
        raise ValueError(f"kv_cache_dtype must be one of auto, {', '.join(_FORMATS)}; got {kv_cache_dtype!r}")
    if kv_cache_dtype == "auto":
        k_scale = v_scale = None
    k_tensor, k_factor = split_scale("k_scale", k_scale, key_cache)
    v_tensor, v_factor = split_scale("v_scale", v_scale, key_cache)
    return kv_cache_dtype, k_tensor, v_tensor, k_factor, v_factor


def _typed(name: str, cache: Tensor, tokens: Tensor, kv_cache_dtype: str) -> Tensor:
    formats = _FORMATS.get(kv_cache_dtype)
    check_tensor(name, cache, tokens.device, (tokens.dtype,) if formats is None else (torch.uint8, *formats))
    if formats is None or cache.dtype in FP8_DTYPES:
        return cache
    return cache.view(formats[_device.architecture(cache.device).startswith("gfx94")])


def view_cache(tokens: Tensor, key: Tensor, value: Tensor, table: Tensor | None, lengths: Tensor, scales: Any) -> Cache:
    """Checks vLLM's caches against (tokens, heads, D), and views them as (pages, page size, heads, ...)."""
    kv_cache_dtype, *scales = scales
    key, value = _typed("key_cache", key, tokens, kv_cache_dtype), _typed("value_cache", value, tokens, kv_cache_dtype)
    check_tensor("value_cache", value, None, (key.dtype,))
    head_dim, x = tokens.shape[-1], 16 // key.element_size()
    if head_dim % x != 0:
        raise ValueError(f"the head dim must be a multiple of x = {x} for a cache of {key.dtype}, got {head_dim}")
    check_shape("value_cache", value, "(blocks, KV heads, head dim, block_size)", None, None, head_dim, None)
    blocks, heads, _, block_size = value.shape
    meaning = "(blocks, KV heads, head dim / x, block_size, x)"
    check_shape("key_cache", key, meaning, blocks, heads, head_dim // x, block_size, x)
    cache = Cache(key.permute(0, 3, 1, 2, 4), value.permute(0, 3, 1, 2), table, lengths, *scales)
    check_scales(cache, tokens.device)
    return cache


def check_tokens(name: str, tokens: Any) -> None:
    check_tensor(name, tokens, None, DTYPES)
    check_shape(name, tokens, "(tokens, heads, head dim)", None, None, None)


def _write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *scales: Any) -> None:
    check_tokens("key", key)
    check_tensor("value", value, key.device, (key.dtype,))
    check_tensor("slot_mapping", slots, key.device, INDEX_DTYPES)
    check_shape("slot_mapping", slots, "(tokens,)", None)
    if len(slots) > len(key):
        raise ValueError(f"slot_mapping must have at most key's {len(key)} tokens, got {len(slots)}")
    cache = view_cache(key, key_cache, value_cache, None, slots, scales)
    for name, tokens in (("key", key), ("value", value)):
        check_shape(name, tokens, "(tokens, KV heads, head dim)", len(key), *cache.value.shape[2:])
    key, value = key[: len(slots)], value[: len(slots)]  # the rest is padding
    write_slots(writes.choose_for_slots(key, cache), key, value, cache, "slot_mapping")


_write_op = registered(
    "vllm_reshape_and_cache",
    f"Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, {SCALES}",
    _write,
    call_cast,
)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """Writes each token of (tokens, Hk, D) at its slot, block * block_size + offset. A negative slot is padding."""
    scales = scale_arguments(key_cache, kv_cache_dtype, k_scale, v_scale)
    _write_op(key, value, key_cache, value_cache, slot_mapping, *scales)
