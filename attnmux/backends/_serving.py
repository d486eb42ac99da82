"""Which backends have kernels for serving, and which calls go to those."""

import math

import torch

from attnmux.backends import _order, _registry, _selftest
from attnmux.backends._cache import CacheKernels
from attnmux.backends._interface import Backend, Kernels
from attnmux.backends._math import Math
from attnmux.backends._math_cache import MathCache
from attnmux.backends._native_cache import PORTABLE, NativeCache, native_kernels
from attnmux.problem import Extras, Geometry, Problem

_MOST_DECODING_QUERIES = 16
_DECODING_ROWS = 2**24
_DECODING_KEYS = range(256, 2**29)  # with fewer, a prefill kernel's one or two steps take no longer

_by_device = _registry.new_cache()


def cache_kernels(backend: Backend) -> CacheKernels | None:
    return MathCache() if isinstance(backend, Math) else native_kernels(backend)


def kernels_on(device: torch.device) -> NativeCache | None:
    """For work that no backend is chosen for. None if no library is there and turned on."""
    with _registry.preferences_lock:
        if device not in _by_device:
            names = [name for name in PORTABLE if not _registry.turned_off(name) + _selftest.failed(name, device)]
            usable = [_registry.BACKENDS[name] for name in names if not _registry.BACKENDS[name].unavailable(device)]
            found = native_kernels(usable[0]) if usable else None
            _registry.remember(_by_device, device, found if found and found.is_built else None)
        kernels: NativeCache | None = _by_device[device]
    return kernels


def is_decoding(geometry: Geometry, extras: Extras, dropout_p: float, needs_grad: bool) -> bool:
    """Whether a dense call is of the kind that the decode kernel is for."""
    if needs_grad or dropout_p > 0 or extras.attn_mask is not None or extras.cu_seqlens_q is not None:
        return False
    rows = geometry.queries * geometry.heads * math.prod(geometry.batch)
    return bool(
        geometry.queries <= _MOST_DECODING_QUERIES
        and _DECODING_KEYS.start <= geometry.keys < _DECODING_KEYS.stop
        and rows < _DECODING_ROWS
    )


def decoding_limits(geometry: Geometry) -> list[int]:
    """The lengths at which `is_decoding` may change its answer."""
    too_many_queries = -(-_DECODING_ROWS // max(geometry.heads * math.prod(geometry.batch), 1))
    return [min(_MOST_DECODING_QUERIES + 1, too_many_queries), _DECODING_KEYS.start, _DECODING_KEYS.stop]


def _decoder(backend: Backend, problem: Problem) -> NativeCache | None:
    kernels = native_kernels(backend) if problem.decoding and not problem.transformed else None
    return None if kernels is None or not kernels.is_built or kernels.refusals(problem) else kernels


def dense_kernels(backend: Backend, problem: Problem) -> Kernels:
    return _decoder(backend, problem) or backend


def order_for(problem: Problem) -> list[str]:
    """For decoding, the backends that have the decode kernel lead, unless the user has asked for `aotriton`."""
    names = _order.on_device(problem.device)
    if problem.decoding and not _order.asks_for_aotriton():
        names.sort(key=lambda name: _decoder(_registry.BACKENDS[name], problem) is None)
    return names


def refusals(backend: Backend, problem: Problem) -> list[str]:
    """A backend's reasons to refuse any problem, with a cache or without."""
    if problem.cache_dtype is None:
        return [] if _decoder(backend, problem) else backend.refusals(problem)
    kernels = cache_kernels(backend)
    if kernels is None:
        return [*backend.unavailable(problem.device), "does not support KV caches"]
    return kernels.refusals(problem)
