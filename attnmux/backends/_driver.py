"""What attnmux asks of the GPU's driver directly: its version, and leave to work beside a graph capture."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

from attnmux.backends import _capture_mode, _native

_OLDEST_RELEASES = {12: 525, 13: 580}  # of the driver, for each major version of CUDA
_POOLED_STREAMS = 32


@functools.cache
def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver supports, if there is a driver. Starts no context."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return (version.value // 1000, version.value % 1000 // 10) if status == 0 and version.value else None


def too_old_for(toolkit: str | None, can_rebuild: bool = True) -> str | None:
    """A refusal, if the driver cannot run what this CUDA toolkit made. With no PTX, only the major version counts."""
    driver = cuda_version()
    if not toolkit or driver is None or (major := int(toolkit.partition(".")[0])) <= driver[0]:
        return None
    release = f"release {_OLDEST_RELEASES[major]} or later" if major in _OLDEST_RELEASES else f"one for CUDA {major}"
    rebuild = f", or reinstall attnmux with CUDA_HOME set to a CUDA {driver[0]} toolkit" if can_rebuild else ""
    return (
        f"was built with CUDA {toolkit}, and the NVIDIA driver supports only CUDA {driver[0]}.{driver[1]}; "
        f"update the driver to {release}{rebuild}"
    )


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Work in this block runs at once and may be waited for, and a graph that is being captured sees none of it."""
    with contextlib.ExitStack() as stack:
        if _native.is_capturing(device):
            stack.callback(_capture_mode.exchange, _capture_mode.exchange(_capture_mode.RELAXED))
            # Torch deals streams out of a pool, so the next may be part of the capture too.
            for _ in range(_POOLED_STREAMS):
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
                if not _native.is_capturing(device):
                    break
        yield
