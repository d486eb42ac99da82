"""Finds nvcc or ROCm's compiler, CMake, Ninja and torch's headers."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tools import BuildError
from tools.config.isolation import outer_variables
from tools.targets import GPUS, Platform

MIN_CUDA = (12, 5)  # the first with cudaGetDriverEntryPointByVersion
MIN_HIP = (6, 4)  # the first with gfx950 and gfx1201 in its compiler
MIN_TORCH = (2, 10)
_SYSTEM_ROCM = Path("/opt/rocm")


@dataclass(frozen=True)
class Toolchain:
    compiler: Path
    version: str  # of CUDA or HIP
    torch: Path
    torch_version: str
    cmake: str
    ninja: str
    rocm: Path | None = None


def find_toolchain(platform: Platform = "cuda") -> Toolchain:
    if platform == "hip":
        rocm = find_rocm()
        if rocm is None:
            raise BuildError(
                f"ROCm not found: install ROCm {_dotted(MIN_HIP)} or later (the rocm-hip-runtime-dev package) "
                "and set ROCM_PATH; or, if pip installed ROCm with torch, install `rocm[devel]` from the same index; "
                "or set USE_ROCM=0 for no AMD kernels"
            )
        clang, version = _clangs_in(rocm)[0], _hip_version(rocm)
        return Toolchain(clang, version, *_find_torch(), _find_program("cmake"), _find_program("ninja"), rocm)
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


def find_rocm() -> Path | None:
    """ROCM_PATH if that is set; else the first that has a compiler: pip's, that of a hipcc on PATH, or /opt/rocm."""
    if chosen := os.environ.get("ROCM_PATH"):
        if _clangs_in(Path(chosen)):
            return Path(chosen).absolute()
        raise BuildError(f"ROCM_PATH is {chosen!r}, which holds no llvm/bin/clang++: correct it or unset it")
    return next(filter(_clangs_in, _usual_rocm_folders()), None)


def _usual_rocm_folders() -> Iterator[Path]:
    # A torch that took ROCm from pip runs on that one. The command fails if `rocm[devel]` is not installed.
    if sdk := _which("rocm-sdk"):
        answer = subprocess.run([sdk, "path", "--root"], env=outer_variables(), capture_output=True, text=True)
        if answer.returncode == 0:
            yield from map(Path, answer.stdout.splitlines()[-1:])
    if hipcc := shutil.which("hipcc"):
        yield Path(hipcc).resolve().parent.parent
    yield _SYSTEM_ROCM


def _clangs_in(rocm: Path) -> list[Path]:
    return [path for folder in ("llvm", "lib/llvm") if (path := rocm / folder / "bin/clang++").is_file()]


def _hip_version(rocm: Path) -> str:
    header = rocm / "include/hip/hip_version.h"
    parts = re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) (\d+)", header.read_text() if header.is_file() else "")
    if len(parts) != 2:
        raise BuildError(f"{rocm} has no HIP headers: install the rocm-hip-runtime-dev package, or set ROCM_PATH")
    version = (int(parts[0]), int(parts[1]))
    if version < MIN_HIP:
        raise BuildError(f"{rocm} is HIP {_dotted(version)}: set ROCM_PATH to ROCm {_dotted(MIN_HIP)} or later")
    return _dotted(version)


def check_architectures(toolchain: Toolchain, codes: Iterable[str]) -> None:
    for code in codes:
        needed = GPUS[code.removesuffix("a")].first_cuda if code.startswith("sm_") else None
        if needed and tuple(map(int, toolchain.version.split("."))) < needed:
            raise BuildError(
                f"CUDA {toolchain.version} cannot compile for {code}: set CUDA_HOME to CUDA {_dotted(needed)} or later"
            )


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
    if not is_new_enough(version):
        raise BuildError(f"{advice}, and this is torch {version}: `pip install --upgrade torch`")
    return Path(spec.origin).parent, version


def is_new_enough(torch_version: str) -> bool:
    return tuple(int(part) for part in re.findall(r"\d+", torch_version)[:2]) >= MIN_TORCH


def _which(name: str) -> str | None:
    # A virtual environment that was not activated has its programs off PATH.
    return shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def _find_program(name: str) -> str:
    found = _which(name)
    if found is None:
        raise BuildError(f"{name} not found: `pip install {name}`")
    return found


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
