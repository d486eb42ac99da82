"""What the calls on a KV cache share: the way to their kernels, and the choice of those."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux.backends import _order, _registry, _serving
from attnmux.backends._cache import Cache, CacheKernels, Rotary
from attnmux.dispatch import record, select
from attnmux.dispatch.ops import library
from attnmux.dispatch.plan_cache import Limits, signature, split_length
from attnmux.problem import Problem

_HUGE = 2**29


class Served(NamedTuple):
    kernels: CacheKernels
    backend: str
    fallback: select.Refusals | None
    problem: Problem

    def announce(self, counted: bool = True) -> None:
        if self.fallback is not None:
            select.report_fallback(self.fallback)
        if counted and record.recorders:
            record.count(self.backend, self.problem)


def register_autocast(name: str, call_cast: Callable[..., Any]) -> None:
    """For exported programs under autocast. `call_cast(op, *args)` calls the op with the arguments cast."""
    op = getattr(torch.ops.attnmux, name).default

    def below(key: torch.DispatchKey, *args: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(key)):
            return op(*args)

    for key in (torch.DispatchKey.AutocastCPU, torch.DispatchKey.AutocastCUDA):
        library.impl(name, functools.partial(call_cast, functools.partial(below, key)), key.name)


def allowed_names(backend: str | None) -> str | None:
    if _registry.watches:
        _registry.check_watches()
    return backend or (_registry.scoped_names() if _registry.open_scopes else None) or _order.environment_names()


def split_columns(cache: Cache) -> tuple[Hashable, int]:
    """The kind of a cache's tensors, and the columns of its block table, which count as a call's second length."""
    table, columns = (None, 1) if cache.block_table is None else split_length(cache.block_table, -1)
    return (table, signature(cache.key, cache.value, cache.seq_lens, cache.k_scale, cache.v_scale)), columns


def length_limits(tokens: Tensor, cache: Cache) -> Limits:
    """The numbers of tokens and of columns at which `describe` may change its answer."""
    rows_per_token, page_size = math.prod(tokens.shape[:-3]) * tokens.shape[-2], cache.key.shape[1]
    return Limits(sorted([1, *(-(-_HUGE // max(each, 1)) for each in (rows_per_token, page_size))]))


def describe(tokens: Tensor, cache: Cache, writes_cache: bool = False) -> Problem:
    return Problem(
        tokens.device,
        tokens.dtype,
        int(tokens.shape[-1]),
        int(cache.value.shape[-1]),
        huge=bool(max(cache.capacity, len(cache.key), len(cache.seq_lens), tokens.shape[:-1].numel()) >= _HUGE),
        empty=0 in (*tokens.shape, *cache.value.shape, len(cache.seq_lens), cache.capacity),
        cache_dtype=cache.key.dtype,
        writes_cache=writes_cache,
    )


def serve(problem: Problem, allowed: str | None) -> Served:
    if problem.writes_cache and allowed is not None:
        allowed += ",math"  # the names are a choice among attention kernels, and must not forbid a write
    backend, fallback = select.choose(problem, allowed)
    kernels = _serving.cache_kernels(backend)
    assert kernels is not None
    return Served(kernels, backend.name, fallback, problem)


def rotate(tensors: Sequence[Tensor], positions: Tensor, offsets: Tensor | None, rotary: Rotary) -> None:
    """`CacheKernels.rotate`, by the kernels that would write these tokens to a cache."""
    first, huge = tensors[0], max(len(positions), len(rotary.cos)) >= _HUGE
    width = first.shape[-1]
    problem = Problem(first.device, first.dtype, width, width, huge=huge, cache_dtype=first.dtype, writes_cache=True)
    served = serve(problem, allowed_names(None))
    served.announce(counted=False)
    served.kernels.rotate(tensors, positions, offsets, rotary)
