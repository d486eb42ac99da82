"""The backends, and the user's preferences among them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from attnmux._private import backward_task
from attnmux.backends._interface import Backend

BACKENDS: dict[str, Backend] = {}  # in order of preference; filled by `attnmux.backends`

_CACHE_LIMIT = 4096

_disabled: dict[str, str] = {}
_caches: list[dict[Any, Any]] = []
# Held while a choice is made and cached, so that one made under old preferences cannot be stored after they change.
preferences_lock = threading.RLock()
# Cached choices may rest on facts that change without a word to us. Each function here says whether one has.
watches: dict[str, Callable[[], bool]] = {}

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


def forget_choices() -> None:
    with preferences_lock:
        watches.clear()
        for cache in _caches:
            cache.clear()


def check_watches() -> None:
    for has_changed in tuple(watches.values()):
        if has_changed():
            return forget_choices()


def set_enabled(names: Sequence[str], on: bool, switch: str) -> None:
    """`switch` is the call that does it, for the refusal to name."""
    with preferences_lock:
        for name in names:
            if on:
                _disabled.pop(name, None)
            else:
                _disabled[name] = switch
        forget_choices()


def turned_off(name: str) -> list[str]:
    return [f"turned off by attnmux.backends.{_disabled[name]}"] if name in _disabled else []


def scoped_names() -> str | None:
    """The names of the innermost `sdpa_kernel` block that governs this thread."""
    scopes = open_scopes.copy()
    thread = threading.get_ident()
    for owner, names in reversed(scopes):
        if owner == thread:
            return names
    # Autograd runs a GPU backward, with its recomputation, on a thread of its own, for the thread that waits on it.
    in_backward = backward_task() != -1
    if scopes and in_backward and isinstance(threading.current_thread(), threading._DummyThread):
        return scopes[-1][1]
    return None
