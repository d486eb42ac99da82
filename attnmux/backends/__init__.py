"""Which backends exist on this machine, and which of them may serve a call."""

import functools as _functools
import os as _os
import sys as _sys
import threading as _threading
from collections.abc import Callable as _Callable
from collections.abc import Sequence as _Sequence
from types import ModuleType as _ModuleType
from typing import Any as _Any
from typing import ParamSpec as _ParamSpec
from typing import TypeVar as _TypeVar

import torch as _pytorch

from attnmux import _checks
from attnmux.backends import _device, _order, _registry, _selftest
from attnmux.backends._math.attention import Math as _Math
from attnmux.backends._native import library as _library
from attnmux.backends._native.aotriton import Aotriton as _Aotriton
from attnmux.backends._native.ck import Ck as _Ck
from attnmux.backends._native.cuda import Cuda as _Cuda
from attnmux.backends._native.hopper import Hopper as _Hopper
from attnmux.backends._switches import (
    cudnn_sdp_enabled,
    enable_cudnn_sdp,
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
)
from attnmux.backends._torch.cpu import Torch as _Torch
from attnmux.backends._torch.cudnn import Cudnn as _Cudnn

__all__ = [
    "available",
    "benchmark",
    "build_info",
    "cudnn_sdp_enabled",
    "enable",
    "enable_cudnn_sdp",
    "enable_flash_sdp",
    "enable_math_sdp",
    "enable_mem_efficient_sdp",
    "flash_sdp_enabled",
    "is_ck_sdpa_available",
    "math_sdp_enabled",
    "mem_efficient_sdp_enabled",
    "preferred_rocm_fa_library",
    "sdpa_kernel",
]

_IN_ORDER_OF_PREFERENCE = _Hopper(), _Cuda(), _Aotriton(), _Ck(), _Cudnn(), _Torch(), _Math()
_registry.BACKENDS.update({backend.name: backend for backend in _IN_ORDER_OF_PREFERENCE})


def _benchmark_by_environment() -> bool | None:
    word = _os.environ.get("ATTNMUX_BENCHMARK", "")
    if word.lower() not in ("", "1", "true", "on", "yes", "0", "false", "off", "no"):
        raise ValueError(f"ATTNMUX_BENCHMARK must be 1 or 0, got {word!r}")
    return word.lower() in ("1", "true", "on", "yes") if word else None


benchmark: bool | None = _benchmark_by_environment()
"""Whether timing chooses among the backends that accept a call. None: on a GPU, unless `hopper` accepts it."""


class _Settings(_ModuleType):
    """This module's type, so that setting `benchmark` reaches the choices that are already cached."""

    def __setattr__(self, name: str, value: _Any) -> None:
        if name != "benchmark":
            return super().__setattr__(name, value)
        with _registry.preferences_lock:
            flag = None if value is None else _checks.check_flag("attnmux.backends.benchmark", value)
            super().__setattr__(name, flag)
            _registry.forget_choices()


_sys.modules[__name__].__class__ = _Settings

_Arguments = _ParamSpec("_Arguments")
_Result = _TypeVar("_Result")


def _unavailable(device: _pytorch.device | str) -> dict[str, list[str]]:
    """Every backend, in order of preference, with all the reasons why it cannot run on `device` (none: it can)."""
    device = _pytorch.device(device)
    return {
        name: _selftest.out_of_use(name, device) + _registry.BACKENDS[name].unavailable(device)
        for name in _order.on_device(device)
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
    reports = [_unavailable(each) for each in (_device.devices() if device is None else [device])]
    return [name for name in reports[-1] if any(not report[name] for report in reports)]


def enable(name: str, on: bool = True) -> None:
    """Turns a backend on or off for the whole process, from the next call on, in compiled models too."""
    _registry.set_enabled([_registry.check_name(name)], _checks.check_flag("on", on), f"enable({name!r}, False)")


def preferred_rocm_fa_library(backend: str | _order.Library | None = None) -> _order.Library:
    """Says which of `aotriton` and `ck` is tried first on an AMD GPU, from the next call on, in compiled models too.

    Args:
        backend: "aotriton", "ck", "default" or a member of torch's enum; None only reads. "default" means aotriton,
            unless TORCH_ROCM_FA_PREFER_CK=1 or torch's own preference says ck.

    Returns:
        The preference in force, as a member of torch's enum: `Default`, `AOTriton` or `Ck`.

    Raises:
        RuntimeError: the name is unknown, or this is ROCm and `ck` cannot run here.
        ValueError: `backend` is of another type.
    """
    if backend is not None:
        _order.set_rocm_preference(backend)
    return _order.rocm_preference()


def is_ck_sdpa_available() -> bool:
    """Whether `ck` was built and runs on a GPU here."""
    return not _order.why_no_ck()


def build_info() -> dict[str, _Any]:
    """What was compiled into this installation. Its "backends" entry is empty when there is no native code."""
    return _library.read_build_info(_library.LIBRARY_DIR)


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
