"""Which backends exist on this machine, and which of them may serve a call."""

import threading as _threading
from collections.abc import Sequence as _Sequence
from contextlib import ContextDecorator as _ContextDecorator
from typing import Any as _Any

import torch as _pytorch

from attnmux import problem as _problem
from attnmux.backends import _native, _registry

__all__ = ["available", "build_info", "enable", "sdpa_kernel"]


def _unavailable(device: _pytorch.device | str) -> dict[str, list[str]]:
    """Every backend, in order of preference, with all the reasons why it cannot run on `device` (none: it can)."""
    device = _pytorch.device(device)
    return {
        name: _registry.turned_off(name) + backend.unavailable(device) for name, backend in _registry.BACKENDS.items()
    }


def available(device: _pytorch.device | str | None = None) -> list[str]:
    """The enabled backends that can run on `device` (default: on any device here), in order of preference."""
    devices = ["cpu", *(f"cuda:{index}" for index in range(_pytorch.cuda.device_count()))]
    reports = [_unavailable(each) for each in (devices if device is None else [device])]
    return [name for name in _registry.BACKENDS if any(not report[name] for report in reports)]


def enable(name: str, on: bool = True) -> None:
    """Turns a backend on or off for the whole process, from the next call on, in compiled models too."""
    _registry.set_enabled(_registry.check_name(name), _problem.check_flag("on", on))


def build_info() -> dict[str, _Any]:
    """What was compiled into this installation. Its "backends" entry is empty when there is no native code."""
    return _native.read_build_info(_native.LIBRARY_DIR)


class sdpa_kernel(_ContextDecorator):
    """Within the block, this thread's calls use only the named backends, tried in the order given.

    A call's own `backend=` takes precedence. Also works as a decorator.
    """

    def __init__(self, name_or_names: str | _Sequence[str]) -> None:
        self._names = _registry.join_names(name_or_names)

    def __enter__(self) -> None:
        if _pytorch.compiler.is_dynamo_compiling() or _pytorch.compiler.is_exporting():
            _registry.traced_scopes.append(self._names)
        else:
            with _registry.preferences_lock:
                _registry.open_scopes.append((_threading.get_ident(), self._names))

    def __exit__(self, *exception: object) -> None:
        if _pytorch.compiler.is_dynamo_compiling() or _pytorch.compiler.is_exporting():
            _registry.traced_scopes.pop()
        else:
            with _registry.preferences_lock:
                scopes, mine = _registry.open_scopes, (_threading.get_ident(), self._names)
                del scopes[max(index for index, scope in enumerate(scopes) if scope == mine)]
