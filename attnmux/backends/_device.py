"""What attnmux asks of a device and its driver: architecture, version, and whether a graph is being captured."""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from attnmux._private import EXTENSION_FILE, require

RELAXED = 2  # a capture mode
_OLDEST_RELEASES = {12: 525, 13: 580}  # of the driver, for each major version of CUDA
_POOLED_STREAMS = 32
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_DRIVER_RELEASES = Path("/sys/module/nvidia/version"), Path("/sys/module/amdgpu/version")
_MOST_KEPT_BYTES = 2**28
# Only torch's allocator raises OutOfMemoryError. The driver, cuDNN, cuBLAS and the host's allocator say it in words.
_OUT_OF_MEMORY = re.compile(
    r"out[ _]?of[ _]?memory|alloc(ation)?_failed|can't allocate memory|bad_alloc", re.IGNORECASE
)


def devices() -> list[torch.device]:
    """The CPU, then each GPU."""
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def architecture(device: torch.device) -> str:
    """Such as "sm_90" or "gfx942"; for a device that is no GPU, its type."""
    if device.type != "cuda":
        return device.type
    if not torch.cuda.is_available():
        return "a GPU that torch cannot see"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def is_gpu(device: torch.device) -> bool:
    return architecture(device).startswith(("sm_", "gfx"))


def multiprocessors(device: torch.device) -> int:
    """0 for a device that is no GPU."""
    is_visible = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_properties(device).multi_processor_count if is_visible else 0


def identity(device: torch.device) -> list[object]:
    """What a GPU's speed rests on: its model, its share of the chip, and the driver."""
    if device.type != "cuda":
        return []
    properties = torch.cuda.get_device_properties(device)
    releases = [path.read_text() for path in _DRIVER_RELEASES if path.exists()]
    return [properties.name, properties.multi_processor_count, cuda_version(), *releases]


def wait(device: torch.device) -> None:
    """For the current stream alone: another may hold a transfer that ends only after this rank's next step."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextlib.contextmanager
def returning_memory(device: torch.device) -> Iterator[None]:
    """If the block made torch's allocator grow by much, gives that back, since NCCL and cuBLAS allocate past it."""
    before = torch.cuda.memory_reserved(device) if device.type == "cuda" else None
    yield
    if before is not None and torch.cuda.memory_reserved(device) > before + _MOST_KEPT_BYTES:
        torch.cuda.empty_cache()


def compute_capability(device: torch.device) -> int:
    """Such as 90 or 120; 0 for a device that is no NVIDIA GPU."""
    arch = architecture(device)
    return int(arch.removeprefix("sm_")) if arch.startswith("sm_") else 0


@functools.cache
def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver supports, if there is a driver. Starts no context."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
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


def exchange_capture_mode(mode: int) -> int:
    """Sets this thread's leave to allocate and wait during a capture, and returns the one that it had."""
    if torch.version.hip:  # through torch's library, to find the runtime that it loaded; Windows needs its name
        require("EXTENSION_FILE")
        runtime = f"amdhip64_{torch.version.hip.partition('.')[0]}.dll" if sys.platform == "win32" else EXTENSION_FILE
        function = ctypes.CDLL(runtime).hipThreadExchangeStreamCaptureMode
    else:
        function = ctypes.CDLL(_DRIVER).cuThreadExchangeStreamCaptureMode
    held = ctypes.c_int(mode)
    if status := function(ctypes.byref(held)):
        raise RuntimeError(f"the GPU's driver refused to change the capture mode, with error {status}")
    return held.value


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Work in this block runs at once and may be waited for, and a graph that is being captured sees none of it."""
    with contextlib.ExitStack() as stack:
        if is_capturing(device):
            stack.callback(exchange_capture_mode, exchange_capture_mode(RELAXED))
            # Torch deals streams out of a pool, so the next may be part of the capture too.
            for _ in range(_POOLED_STREAMS):
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
                if not is_capturing(device):
                    break
        yield
