"""Which backends exist on this machine, and which of them may serve a call."""

import functools as _functools
import threading as _threading
from collections.abc import Callable as _Callable
from collections.abc import Sequence as _Sequence
from typing import Any as _Any
from typing import ParamSpec as _ParamSpec
from typing import TypeVar as _TypeVar

import torch as _pytorch

from attnmux import problem as _problem
from attnmux.backends import _native, _registry

__all__ = ["available", "build_info", "enable", "sdpa_kernel"]

_Arguments = _ParamSpec("_Arguments")
_Result = _TypeVar("_Result")


def _unavailable(device: _pytorch.device | str) -> dict[str, list[str]]:
    """Every backend, in order of preference, with all the reasons why it cannot run on `device` (none: it can)."""
    device = _pytorch.device(device)
    return {
        name: _registry.turned_off(name) + backend.unavailable(device) for name, backend in _registry.BACKENDS.items()
    }


def _is_present(device: _Any) -> bool:
    if not isinstance(device, (str, _pytorch.device)):
        raise TypeError(f"device must be a torch.device or a string such as 'cuda:0', got {type(device).__name__}")
    try:
        device = _pytorch.device(device)
    except RuntimeError:
        raise ValueError(f"device must name a device, such as 'cpu' or 'cuda:0', got {device!r}") from None
    return device.type != "cuda" or (device.index or 0) < _pytorch.cuda.device_count()


def available(device: _pytorch.device | str | None = None) -> list[str]:
    """The enabled backends that can run on `device` (default: on any device here), in order of preference."""
    if device is not None and not _is_present(device):
        return []
    devices = ["cpu", *(f"cuda:{index}" for index in range(_pytorch.cuda.device_count()))]
    reports = [_unavailable(each) for each in (devices if device is None else [device])]
    return [name for name in _registry.BACKENDS if any(not report[name] for report in reports)]


def enable(name: str, on: bool = True) -> None:
    """Turns a backend on or off for the whole process, from the next call on, in compiled models too."""
    _registry.set_enabled(_registry.check_name(name), _problem.check_flag("on", on))


def build_info() -> dict[str, _Any]:
    """What was compiled into this installation. Its "backends" entry is empty when there is no native code."""
    return _native.read_build_info(_native.LIBRARY_DIR)


class sdpa_kernel:
    """Within the block, this thread's calls use only the named backends, tried in the order given.

    A call's own `backend=` takes precedence. Also works as a decorator.
    """

    def __init__(self, name_or_names: str | _Sequence[str]) -> None:
        self._names = _registry.join_names(name_or_names)
        self._threads: list[int] = []  # that have entered and not yet left

    def __call__(self, function: _Callable[_Arguments, _Result]) -> _Callable[_Arguments, _Result]:
        names = self._names.split(",")

        @_functools.wraps(function)
        def decorated(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with sdpa_kernel(names):  # a new one, because torch.compile enters only those made in the traced code
                return function(*args, **kwargs)

        return decorated

    def __enter__(self) -> None:
        if _pytorch.compiler.is_dynamo_compiling() or _pytorch.compiler.is_exporting():
            _registry.traced_scopes.append(self._names)
        else:
            with _registry.preferences_lock:
                self._threads.append(_threading.get_ident())
                _registry.open_scopes.append((_threading.get_ident(), self._names))

    def __exit__(self, *exception: object) -> None:
        if _pytorch.compiler.is_dynamo_compiling() or _pytorch.compiler.is_exporting():
            _registry.traced_scopes.pop()
        else:
            with _registry.preferences_lock:
                # A generator may be finished by another thread than the one that started it.
                thread = _threading.get_ident() if _threading.get_ident() in self._threads else self._threads[-1]
                self._threads.remove(thread)
                scopes, mine = _registry.open_scopes, (thread, self._names)
                del scopes[max(index for index, scope in enumerate(scopes) if scope == mine)]
