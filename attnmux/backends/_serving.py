"""Which backends have kernels for a KV cache."""

from attnmux.backends._cache import CacheKernels
from attnmux.backends._interface import Backend
from attnmux.backends._math import Math
from attnmux.backends._math_cache import MathCache
from attnmux.problem import Problem


def cache_kernels(backend: Backend) -> CacheKernels | None:
    return MathCache() if isinstance(backend, Math) else None


def refusals(backend: Backend, problem: Problem) -> list[str]:
    """A backend's reasons to refuse any problem, with a cache or without."""
    if problem.cache_dtype is None:
        return backend.refusals(problem)
    kernels = cache_kernels(backend)
    if kernels is None:
        return [*backend.unavailable(problem.device), "does not support KV caches"]
    return kernels.refusals(problem)
