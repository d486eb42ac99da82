"""Assemble the pinned HIP toolchain that the AMD tests build with, and print its prefix.

    export ROCM_PATH=$(python -m tools.rocm_toolchain)

The prefix has ROCm's layout (llvm/bin/clang++, include/hip, lib/libamdhip64.so, amdgcn/bitcode), so a build treats it
like an installed ROCm. It needs no AMD GPU, and a second run does nothing. Users build with their own ROCm instead.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from tools.config.isolation import outer_variables
from tools.files import locked

LLVM_VERSION = 22
LLVM_ROOT = Path(f"/usr/lib/llvm-{LLVM_VERSION}")
# Each Debian package, with a file under LLVM_ROOT that shows it is installed.
DEBIAN_PACKAGES = {
    f"clang-{LLVM_VERSION}": "bin/clang++",
    f"lld-{LLVM_VERSION}": "bin/ld.lld",
    f"llvm-{LLVM_VERSION}": "bin/llvm-objdump",
    f"clang-tools-{LLVM_VERSION}": "bin/clang-offload-bundler",
    f"libclang-rt-{LLVM_VERSION}-dev": f"lib/clang/{LLVM_VERSION}/lib/linux",
}
CONDA_PACKAGES = ("hip-runtime-amd=6.3.3", "rocm-device-libs=6.4.3")
# conda-forge's runtime has no headers. This wheel carries those of HIP 7.1, and its compiler builds `aotriton`.
TRITON = "triton==3.6.0"
NEWEST_TRITON_PYTHON = (3, 14)
# ROCm's own LLVM, for tools/machine_code/rocm_llvm.py: that of the oldest ROCm that we allow, and the newest on PyPI.
ROCM_LLVMS = {"6.4": "rocm-llvm-python==6.4.4.555.43", "7.2": "rocm-llvm-python==7.2.2.562.46"}
HIP_VERSION = "HIP_VERSION_MAJOR=7\nHIP_VERSION_MINOR=1\nHIP_VERSION_PATCH=0\n"


class ToolchainError(RuntimeError):
    """A part of the toolchain could not be installed."""


def default_prefix() -> Path:
    """Where the toolchain lives: outside the checkout, so that clones share it."""
    if chosen := os.environ.get("ATTNMUX_ROCM_TOOLCHAIN"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnmux" / "rocm"


def triton_path(prefix: Path) -> Path:
    """The folder to put on `sys.path` to import the pinned Triton. Its wheel suits one Python version only."""
    return prefix / "python" / str(sys.implementation.cache_tag)


def is_installed(prefix: Path) -> bool:
    """Whether every pinned part is in place for this Python."""
    return not _missing_debian_packages() and _has_runtime(prefix) and _has_triton(prefix)


def install(prefix: Path) -> None:
    """Install whatever is missing. Safe to interrupt, and to run from several processes at once."""
    with _locked(prefix):
        if missing := _missing_debian_packages():
            _install_compiler(missing)
        if not _has_runtime(prefix):
            _install_runtime(prefix)
        if not _has_triton(prefix):
            _install_triton(prefix)


def install_triton(prefix: Path) -> Path:
    """Install the pinned Triton alone, which builds for NVIDIA need too. Returns the folder to import it from."""
    with _locked(prefix):
        if not _has_triton(prefix):
            _claim(prefix)
            _install_triton(prefix)
    return triton_path(prefix)


def install_rocm_llvm(prefix: Path, release: str) -> Path:
    """Install a ROCm release's LLVM into an installed toolchain. Returns the library."""
    target = prefix / f"rocm-llvm-{release}"
    with _locked(prefix):
        if _stamp(target) != ROCM_LLVMS[release]:
            _pip_install(ROCM_LLVMS[release], target)
            _stamp_file(target).write_text(ROCM_LLVMS[release])
    return target / "rocm/llvm/librocmllvm.so"


def _locked(prefix: Path) -> AbstractContextManager[None]:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    return locked(prefix.with_name(prefix.name + ".lock"))


def _claim(prefix: Path) -> None:
    # The marker beside the prefix outlives an interrupted run, and keeps us from deleting a folder that is not ours.
    ours = prefix.with_name(prefix.name + ".attnmux")
    if prefix.exists() and any(prefix.iterdir()) and not ours.exists():
        raise ToolchainError(f"{prefix} holds files that this script did not put there; choose another prefix")
    ours.touch()


def _missing_debian_packages() -> list[str]:
    return [package for package, witness in DEBIAN_PACKAGES.items() if not (LLVM_ROOT / witness).exists()]


def _has_runtime(prefix: Path) -> bool:
    return _stamp(prefix) == " ".join((*CONDA_PACKAGES, str(LLVM_ROOT)))


def _has_triton(prefix: Path) -> bool:
    return _stamp(triton_path(prefix)) == TRITON


def _stamp_file(folder: Path) -> Path:
    return folder / ".attnmux-pins"


def _stamp(folder: Path) -> str | None:
    return _stamp_file(folder).read_text() if _stamp_file(folder).exists() else None


def _run(*command: str | Path) -> None:
    words = [str(word) for word in command]
    print("+", *words, file=sys.stderr, flush=True)
    # Standard output is kept for the prefix alone.
    status = subprocess.run(words, stdout=sys.stderr, env=outer_variables() | {"DEBIAN_FRONTEND": "noninteractive"})
    if status.returncode:
        raise ToolchainError(f"`{' '.join(words)}` failed with status {status.returncode}")


def _install_compiler(packages: list[str]) -> None:
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    if not all(map(shutil.which, [*sudo, "apt-get"])):
        raise ToolchainError(f"install the Debian packages {' '.join(packages)}, which needs apt-get and root")
    apt = [*sudo, "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    _run(*apt, "update")
    _run(*apt, "install", "-y", "--no-install-recommends", *packages)


def _install_runtime(prefix: Path) -> None:
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        raise ToolchainError("install micromamba, mamba or conda: the HIP runtime comes from conda-forge")
    _claim(prefix)
    if prefix.exists():
        shutil.rmtree(prefix)
    _run(conda, "create", "-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge", *CONDA_PACKAGES)
    (prefix / "amdgcn").symlink_to("lib/amdgcn")
    (prefix / "llvm").symlink_to(LLVM_ROOT)
    (prefix / "share/hip").mkdir(parents=True, exist_ok=True)
    (prefix / "share/hip/version").write_text(HIP_VERSION)
    _stamp_file(prefix).write_text(" ".join((*CONDA_PACKAGES, str(LLVM_ROOT))))


def _pip_install(wheel: str, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    _run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--only-binary=:all:", "--target", target, wheel)


def _install_triton(prefix: Path) -> None:
    target = triton_path(prefix)
    _pip_install(TRITON, target)
    shutil.copytree(target / "triton/backends/amd/include/hip", prefix / "include/hip", dirs_exist_ok=True)
    _stamp_file(target).write_text(TRITON)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prefix", type=Path, default=default_prefix(), help="default: %(default)s")
    prefix = parser.parse_args().prefix.absolute()
    try:
        install(prefix)
    except ToolchainError as error:
        sys.exit(f"HIP toolchain: {error}")
    print(prefix)


if __name__ == "__main__":
    main()
