"""The kernels for serving, which the `cuda` and `ck` libraries hold: attention, append, rotate and merge."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux._private import direct
from attnmux.backends import _registry, _selftest
from attnmux.backends._index_errors import mailbox
from attnmux.backends._kvcache import Cache, CacheWriters, Rotary
from attnmux.backends._native.serving import few_queries, paged
from attnmux.backends._native.serving.paged import readable
from attnmux.problem import HALF_DTYPES, Feature, Problem

_ELEMENTWISE_DTYPES = (*HALF_DTYPES, torch.float32)
_MOST_MERGED_PARTS = 16
_MOST_MERGED_ROWS = 2**28 - 16  # backward takes 16 threads for each, and a HIP launch must have fewer than 2^32

_by_device: dict[torch.device, "Serving | None"] = _registry.new_cache()


class Serving:
    """The sets of kernels in one library."""

    def __init__(self, name: str, built: dict[str, Any]) -> None:
        self.is_built = Feature.PAGED.slim_flag not in built.get("disabled", ())
        self.ops = getattr(torch.ops, f"_attnmux_{name}")  # empty until the library is loaded
        decodes = few_queries.DenseDecode, few_queries.MaskedDecode, few_queries.PackedDecode
        self.dense_decodes: list[paged.ServingKernels] = [each(name, built) for each in decodes]
        self.split_forwards = few_queries.split_forwards(name, built)
        self.writers = _Writers(name, built)
        self.decode, self.prefill = paged.decode_kernel(name, built), paged.prefill_kernel(name, built)


def serving_on(device: torch.device) -> Serving | None:
    """For work that no backend is chosen for. None if no library is there and turned on."""
    with _registry.preferences_lock:
        if device not in _by_device:
            usable = (
                serving
                for name, backend in _registry.BACKENDS.items()
                if (serving := getattr(backend, "serving", None)) is not None
                and serving.is_built
                and not _selftest.out_of_use(name, device) + backend.unavailable(device)
            )
            _registry.remember(_by_device, device, next(usable, None))
        return _by_device[device]


def merging_ops(outputs: Sequence[Tensor]) -> Any:
    """The ops of the library whose kernels can merge these parts, if there is one."""
    first = outputs[0]
    if first.dtype not in _ELEMENTWISE_DTYPES or len(outputs) > _MOST_MERGED_PARTS or not first.numel():
        return None
    fits = first.shape[-1] < 2**29 and first.shape[:-1].numel() <= _MOST_MERGED_ROWS
    serving = serving_on(first.device) if fits else None
    return None if serving is None else serving.ops


def _readable_cache(cache: Cache) -> Cache:
    if cache.k_scale is None and cache.v_scale is None:
        return cache
    return cache._replace(k_scale=readable(cache.k_scale), v_scale=readable(cache.v_scale))


class _Writers(paged.ServingKernels, CacheWriters):
    claims = paged.CACHES | {Feature.CACHE_WRITES}

    def limits(self, problem: Problem) -> list[str]:
        return paged.refuse_dtype_and_size(problem, _ELEMENTWISE_DTYPES)

    def append(
        self, key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, rotary: Rotary | None,
        ends: Tensor | None,
    ) -> None:  # fmt: skip
        cos, sin, interleaved = rotary if rotary is not None and rotary.cos.numel() else (None, None, False)
        direct(self._ops.append.default)(
            key, value, *_readable_cache(cache), cu_seqlens, readable(cos), readable(sin), interleaved, False, ends,
            mailbox(key.device),
        )  # fmt: skip

    def write_slots(self, key: Tensor, value: Tensor, cache: Cache, slots: Tensor) -> None:
        cache = _readable_cache(cache)._replace(seq_lens=slots)
        tokens = key.unsqueeze(1), value.unsqueeze(1)
        direct(self._ops.append.default)(*tokens, *cache, None, None, None, False, True, None, mailbox(key.device))

    def rotate(self, tensors: Sequence[Tensor], positions: Tensor, offsets: Tensor | None, rotary: Rotary) -> None:
        cos, sin, interleaved = rotary
        tables = readable(cos), readable(sin)
        direct(self._ops.rotate.default)(tensors, positions, offsets, *tables, interleaved, mailbox(positions.device))
