"""Finds nvcc, CMake, Ninja and torch's headers."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from tools import BuildError

MIN_CUDA = (12, 5)  # the first with cudaGetDriverEntryPointByVersion
MIN_TORCH = (2, 10)


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    cuda_version: str
    torch: Path
    torch_version: str
    cmake: str
    ninja: str


def find_toolchain() -> Toolchain:
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError(
            f"nvcc not found: install CUDA {_dotted(MIN_CUDA)} or later and put nvcc on PATH or set CUDA_HOME "
            "(or hide the GPUs with CUDA_VISIBLE_DEVICES= and unset TORCH_CUDA_ARCH_LIST, for no kernels)"
        )
    return Toolchain(nvcc, _cuda_version(nvcc), *_find_torch(), _find_program("cmake"), _find_program("ninja"))


def find_nvcc() -> Path | None:
    """In CUDA_HOME if that is set; else on PATH, in /usr/local/cuda, or in NVIDIA's Python package."""
    if home := os.environ.get("CUDA_HOME"):
        if found := shutil.which("nvcc", path=Path(home, "bin")):
            return Path(found).absolute()
        raise BuildError(f"CUDA_HOME is {home!r}, which holds no bin/nvcc: correct it or unset it")
    folders = [*os.get_exec_path(), "/usr/local/cuda/bin", *(f"{entry}/nvidia/cu13/bin" for entry in sys.path)]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    return Path(found).absolute() if found else None


def _cuda_version(nvcc: Path) -> str:
    output = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"release (\d+)\.(\d+)", output)
    if match is None:
        raise BuildError(f"`{nvcc} --version` names no release: set CUDA_HOME to a working CUDA toolkit")
    version = (int(match[1]), int(match[2]))
    if version < MIN_CUDA:
        raise BuildError(f"{nvcc} is CUDA {_dotted(version)}: set CUDA_HOME to CUDA {_dotted(MIN_CUDA)} or later")
    return _dotted(version)


def _find_torch() -> tuple[Path, str]:
    advice = f"the kernels need the headers of torch {_dotted(MIN_TORCH)} or later"
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError(f"{advice}: `pip install torch`")
    version = importlib.metadata.version("torch")
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < MIN_TORCH:
        raise BuildError(f"{advice}, and this is torch {version}: `pip install --upgrade torch`")
    return Path(spec.origin).parent, version


def _find_program(name: str) -> str:
    # A virtual environment that was not activated has its programs off PATH.
    found = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if found is None:
        raise BuildError(f"{name} not found: `pip install {name}`")
    return found


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
