"""A layer's KV cache in vLLM, as the two tensors that attnmux takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.platforms import current_platform

from attnmux.integrations._engines import kernel_refusal


def entry_dtype(kv_cache_dtype: str, dtype: torch.dtype) -> torch.dtype:
    """What the cache holds, for a model of this dtype. vLLM keeps fp8 as bytes."""
    if kv_cache_dtype in ("auto", str(dtype).removeprefix("torch.")):
        return dtype
    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        return current_platform.fp8_dtype()
    if kv_cache_dtype == "fp8_e5m2":
        return torch.float8_e5m2
    raise ValueError(f"ATTNMUX needs a KV cache in fp8 or in the model's {dtype}, got {kv_cache_dtype}")


def require_kernel(entries: torch.dtype, head_dim: int, value_dim: int, **options: Any) -> None:
    """For a layer that is being built. vLLM builds it with the model's device and dtype as torch's defaults."""
    device, dtype = torch.get_default_device(), torch.get_default_dtype()
    if refusal := kernel_refusal(device, dtype, entries, head_dim, value_dim, **options):
        raise ValueError(refusal)


class Views(NamedTuple):
    """Making views takes as long as the rest of a layer's call, so a layer keeps them while its cache stays put."""

    address: int
    shape: torch.Size
    left: Tensor  # (pages, page size, KV heads, columns): the keys, or MLA's latent part
    right: Tensor  # the values, or MLA's rotary part
    whole: Tensor


class CacheUser:
    entries: torch.dtype
    left_columns: int
    _kv_view_cache: Views | None = None  # vLLM clears the attribute of this name when it frees the cache

    def views(self, cache: Tensor) -> Views:
        """`cache` is (pages, KV heads, page size, columns) in any stride order, or for MLA has no heads."""
        views = self._kv_view_cache
        if views is None or views.address != cache.data_ptr() or views.shape != cache.shape:
            whole = (cache.transpose(1, 2) if cache.dim() == 4 else cache.unsqueeze(2)).view(self.entries)
            left, right = whole.tensor_split([self.left_columns], dim=-1)
            views = self._kv_view_cache = Views(cache.data_ptr(), cache.shape, left, right, whole)
        return views


def without_padding(key: Tensor, value: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Between piecewise graphs, the tokens are padded and their slots need not be."""
    tokens = min(key.shape[0], slots.shape[0])
    return key[:tokens], value[:tokens], slots[:tokens]
