"""The machine's GPUs, from their drivers: an isolated build's torch says nothing about them."""

import ctypes
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from tools import BuildError
from tools.config.isolation import outer_variables

_AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_WSL_GPU = Path("/dev/dxg")
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def visible_amd_gpus() -> list[str]:
    """Architectures, as ROCm's runtime will name them. The kernel driver's topology needs no ROCm to read."""
    names = set()
    for path in _AMD_TOPOLOGY.glob("*/properties"):
        try:
            match = re.search(r"^gfx_target_version ([1-9]\d*)$", path.read_text(), re.MULTILINE)
        except OSError:
            continue  # a container may not read the GPUs that it was not given
        if match:
            version = int(match[1])
            major, minor, step = _override(path.parent.name) or (version // 10000, version // 100 % 100, version % 100)
            names.add(f"gfx{major}{minor:x}{step:x}")
    return sorted(names or _amd_gpus_under_wsl())


def _override(node: str) -> tuple[int, ...] | None:
    """The version that the runtime will report in place of a GPU's own. A node's own variable comes first."""
    for variable in (f"{_OVERRIDE}_{node}", _OVERRIDE):
        if value := os.environ.get(variable, "").strip():
            if not re.fullmatch(r"\d+\.\d+\.\d+", value):
                raise BuildError(f"{variable} is {value!r}; expected three numbers, such as 11.0.0")
            return tuple(map(int, value.split(".")))
    return None


def _amd_gpus_under_wsl() -> set[str]:
    """There the driver is Windows', and has no topology, so only the runtime knows."""
    rocm = os.environ.get("ROCM_PATH") or "/opt/rocm"
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path(), f"{rocm}/bin"]
    rocminfo = shutil.which("rocminfo", path=os.pathsep.join(folders)) if _WSL_GPU.exists() else None
    if rocminfo is None:
        return set()
    report = subprocess.run([rocminfo], env=outer_variables(), capture_output=True, text=True, errors="replace").stdout
    return set(re.findall(r"^\s*Name:\s+(gfx\w+)", report, re.MULTILINE))


def visible_gpus() -> list[int]:
    """The compute capabilities of NVIDIA's."""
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
