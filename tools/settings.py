"""What to build, from the environment and the machine's GPUs."""

import ctypes
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tools import BuildError
from tools.variants import LIBRARIES, Target

# The family names that torch accepts in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "maxwell": (50, 52),
    "pascal": (60, 61),
    "volta": (70,),
    "turing": (75,),
    "ampere": (80, 86),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 103, 120, 121),
}
_ARCHITECTURE = re.compile(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)[af]?")
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_ON, _OFF = ("1", "on", "true", "yes"), ("", "0", "off", "false", "no")


@dataclass(frozen=True)
class Settings:
    targets: tuple[Target, ...]
    notes: tuple[str, ...]
    debug: bool
    jobs: int


def read_settings(fallback: Sequence[int] = ()) -> Settings:
    """`fallback` holds the compute capabilities to use when there is neither a list nor a GPU."""
    capabilities = parse_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", "")) or visible_gpus() or fallback
    targets = []
    for library in LIBRARIES:
        if architectures := tuple(name for cc, name in library.architectures.items() if cc in capabilities):
            targets.append(Target(library, architectures))
    notes = [
        f"skipping sm_{cc}: there are no kernels for it"
        for cc in capabilities
        if not any(cc in library.architectures for library in LIBRARIES)
    ]
    if not targets:
        cause = "" if capabilities else "no GPU is visible and TORCH_CUDA_ARCH_LIST is not set: "
        notes.append(f"{cause}building no native code; the `torch` and `math` backends need none")
    return Settings(tuple(targets), tuple(notes), _switch("ATTNMUX_DEBUG"), _jobs())


def parse_architectures(text: str) -> list[int]:
    """Compute capabilities (90 for 9.0) from a list written for torch."""
    capabilities: set[int] = set()
    for word in filter(None, re.split(r"[;,\s]+", text)):
        name = word.lower().removesuffix("+ptx").removesuffix("+tegra")
        if name in ("all", "common"):
            capabilities.update(cc for library in LIBRARIES for cc in library.architectures)
        elif name in _FAMILIES:
            capabilities.update(_FAMILIES[name])
        elif match := _ARCHITECTURE.fullmatch(name):
            capabilities.add(int(match[1] + match[2]))
        else:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST holds {word!r}; expected entries such as 9.0, 9.0a, sm_90, 8.0+PTX or Hopper"
            )
    return sorted(capabilities)


def visible_gpus() -> list[int]:
    """Compute capabilities from the driver, since an isolated build's torch says nothing about this machine."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    capabilities = set()
    for ordinal in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        if not (
            driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        ):
            capabilities.add(10 * major.value + minor.value)
    return sorted(capabilities)


def _switch(name: str) -> bool:
    value = os.environ.get(name, "").strip()
    if value.lower() not in _ON + _OFF:
        raise BuildError(f"{name} is {value!r}; expected 1, on, true or yes, or 0, off, false or no")
    return value.lower() in _ON


def _jobs() -> int:
    value = os.environ.get("MAX_JOBS", "").strip()
    if not value:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not value.isdecimal() or int(value) < 1:
        raise BuildError(f"MAX_JOBS is {value!r}; expected a whole number, 1 or more")
    return int(value)
