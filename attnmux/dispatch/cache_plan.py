"""What the calls on a KV cache share: the way to their kernels, and the choice of those."""

from typing import NamedTuple

from torch import Tensor

from attnmux.backends import _order, _registry, _serving
from attnmux.backends._cache import Cache, CacheKernels
from attnmux.dispatch import record, select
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


def allowed_names(backend: str | None) -> str | None:
    if _registry.watches:
        _registry.check_watches()
    return backend or (_registry.scoped_names() if _registry.open_scopes else None) or _order.environment_names()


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
