"""The backends, and the user's preferences among them."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from attnmux.backends._ck import Ck
from attnmux.backends._cuda import Cuda
from attnmux.backends._hopper import Hopper
from attnmux.backends._interface import Backend
from attnmux.backends._math import Math
from attnmux.backends._torch import Torch

_IN_ORDER_OF_PREFERENCE: tuple[Backend, ...] = (
    Hopper(),
    Cuda(),
    Ck(),
    Torch(),
    Math(),
)
BACKENDS = {backend.name: backend for backend in _IN_ORDER_OF_PREFERENCE}

_CACHE_LIMIT = 4096

_disabled: set[str] = set()
_caches: list[dict[Any, Any]] = []
# Held while a choice is made and cached, so that one made under old preferences cannot be stored after they change.
preferences_lock = threading.RLock()

open_scopes: list[tuple[int, str]] = []  # (thread, names) of each `sdpa_kernel` block, innermost last
traced_scopes: list[str] = []  # the blocks inside code that is being compiled, which leave no trace at run time


def new_cache() -> dict[Any, Any]:
    """A dict that is emptied whenever the preferences change. Fill it through `remember`."""
    _caches.append({})
    return _caches[-1]


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _CACHE_LIMIT:
        cache.clear()
    cache[key] = value


def check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a backend is named by a string, one of {', '.join(BACKENDS)}; got {type(name).__name__}")
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; the backends are {', '.join(BACKENDS)}")
    return name


def join_names(names: str | Sequence[str]) -> str:
    """Checks one name or several, and joins them by commas, which is how the ops take them."""
    if not isinstance(names, (list, tuple)):
        return check_name(names)
    if not names:
        raise ValueError(f"the list of backends is empty; name at least one of {', '.join(BACKENDS)}")
    return ",".join([check_name(name) for name in names])


def set_enabled(name: str, on: bool) -> None:
    with preferences_lock:
        (_disabled.discard if on else _disabled.add)(name)
        for cache in _caches:
            cache.clear()


def turned_off(name: str) -> list[str]:
    return [f"turned off by attnmux.backends.enable({name!r}, False)"] if name in _disabled else []


def scoped_names() -> str | None:
    """The names of the innermost `sdpa_kernel` block that governs this thread."""
    scopes = open_scopes.copy()
    thread = threading.get_ident()
    for owner, names in reversed(scopes):
        if owner == thread:
            return names
    # Autograd runs a GPU backward, with its recomputation, on a thread of its own, for the thread that waits on it.
    in_backward = torch._C._current_graph_task_id() != -1
    if scopes and in_backward and isinstance(threading.current_thread(), threading._DummyThread):
        return scopes[-1][1]
    return None
