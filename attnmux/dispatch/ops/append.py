"""`attnmux::append_kv` and `attnmux::write_kv`."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_tensor
from attnmux.backends._index_errors import raise_pending, reject
from attnmux.backends._kvcache import Cache, Rotary, append_faults, slot_fault
from attnmux.dispatch.inputs import values
from attnmux.dispatch.inputs.autocast import cast_for_cache
from attnmux.dispatch.inputs.kvcache import check_append, check_write
from attnmux.dispatch.inputs.overlap import check_apart
from attnmux.dispatch.ops.library import TAGS, library, register_autocast
from attnmux.dispatch.planning import select, writes
from attnmux.problem import DTYPES, FP8_DTYPES


def _claim_caches(cache: Cache, key: Tensor, value: Tensor) -> None:
    """Checks that the caches may be written, and tells autograd that they will be."""
    sources = [("key", key), ("value", value)]
    check_apart("key_cache", cache.key, sources)
    check_apart("value_cache", cache.value, sources)
    torch.autograd.graph.increment_version((cache.key, cache.value))


def run(
    key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, cos: Any, sin: Any, interleaved: bool,
    token: Hashable = None, ends: Tensor | None = None,
) -> None:  # fmt: skip
    choice = writes.choose_for_append(key, value, cache, cu_seqlens, cos, sin, token)
    raise_pending(choice.problem.device)
    rotary = None if cos is None else Rotary(cos, sin, interleaved)
    if values.checks_values(key):
        for fault in append_faults(cache, rotary, values.token_counts("cu_seqlens", cu_seqlens, key)):
            reject(fault)
    _claim_caches(cache, key, value)
    writes.writers_of(choice).append(key, value, cache, cu_seqlens, rotary, ends)


def _fake(
    key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, cos: Any, sin: Any, interleaved: bool
) -> None:
    check_append(key, value, cache, cu_seqlens, cos, sin)


def _as_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """The schema has the fields of `Cache` in place of `cache`."""
    fields = len(Cache._fields)
    return lambda key, value, *rest: function(key, value, Cache._make(rest[:fields]), *rest[fields:])


def call_cast(op: Callable[..., None], key: Tensor, value: Tensor, key_cache: Tensor, *rest: Any) -> None:
    op(cast_for_cache(key, key_cache), cast_for_cache(value, key_cache), key_cache, *rest)


library.define(
    "append_kv(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor? block_table, "
    "Tensor seq_lens, Tensor? k_scale, Tensor? v_scale, float k_factor, float v_factor, Tensor? cu_seqlens, "
    "Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved) -> ()",
    tags=TAGS,
)
library.impl("append_kv", _as_kernel(run), "CompositeExplicitAutograd")
torch.library.register_fake("attnmux::append_kv", _as_kernel(_fake), lib=library)
register_autocast("append_kv", call_cast)


def write_slots(choice: select.Choice, key: Tensor, value: Tensor, cache: Cache, name: str) -> None:
    """For checked tensors. The cache holds the slots, which the user knows by `name`, in place of lengths."""
    raise_pending(choice.problem.device)
    if values.checks_values(key):
        reject(slot_fault(cache, cache.seq_lens), name)
    _claim_caches(cache, key, value)
    writes.writers_of(choice).write_slots(key, value, cache, cache.seq_lens)


def _written(
    key: Tensor, value: Any, key_cache: Tensor, value_cache: Any, slots: Tensor, *scales: Any
) -> tuple[Tensor, Tensor, Cache]:
    """The kernels always write a value. A latent cache's is its first column, which so gets the same bits twice."""
    if value is not None and value_cache is not None:
        return key, value, Cache(key_cache, value_cache, None, slots, *scales)
    k_scale, v_scale, k_factor, v_factor = scales
    if value is not value_cache:
        raise ValueError("value and value_cache must be given together, or both be None for a latent cache")
    if v_scale is not None or v_factor != 1:
        raise ValueError("a latent cache has only k_scale, but v_scale was given")
    check_tensor("key", key, None, DTYPES)
    check_tensor("key_cache", key_cache, key.device, (key.dtype, *FP8_DTYPES))
    value, value_cache = (each[..., :1] if each.dim() else each for each in (key, key_cache))
    return key, value, Cache(key_cache, value_cache, None, slots, k_scale, k_scale, k_factor, k_factor)


def run_write(*arguments: Any) -> None:
    written = _written(*arguments)
    write_slots(writes.choose_for_write(*written), *written, "slots")


def check_write_arguments(*arguments: Any) -> None:
    check_write(*_written(*arguments))


library.define(
    "write_kv(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache, Tensor slots, "
    "Tensor? k_scale, Tensor? v_scale, float k_factor, float v_factor) -> ()",
    tags=TAGS,
)
library.impl("write_kv", run_write, "CompositeExplicitAutograd")
torch.library.register_fake("attnmux::write_kv", check_write_arguments, lib=library)
register_autocast("write_kv", call_cast)
