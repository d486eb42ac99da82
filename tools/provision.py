"""Installs the project, editable, into the Python that runs this. The Makefile calls it on a new .venv."""

import argparse
import importlib.util
import os
import subprocess
import sys

from tools import BuildError
from tools.config.devices import visible_amd_gpus, visible_gpus
from tools.config.settings import read_settings
from tools.config.toolchain import find_nvcc
from tools.native import ROOT

TESTED_TORCH = "torch==2.13.0"  # with a GPU, pip chooses


def _pip_install(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    print("pip install", *arguments, flush=True)
    if subprocess.run(command, cwd=ROOT, env={**os.environ, "_ATTNMUX_BUILT_BY_MAKE": "1"}).returncode:
        raise BuildError("pip failed; its output is above")


def provision(extra: str) -> None:
    settings = read_settings()  # a bad setting should fail before the downloads
    if importlib.util.find_spec("torch") is None and not visible_gpus():
        if settings.platform == "hip" and settings.targets and visible_amd_gpus():
            raise BuildError(f"PyPI's torch cannot use an AMD GPU: install a ROCm torch with {sys.executable} -m pip")
        _pip_install(TESTED_TORCH)
    _pip_install("setuptools>=77", "numpy")  # without NumPy, torch warns when the build imports it
    # Not isolated, or pip would fetch a second torch just for its headers.
    _pip_install("--no-build-isolation", "--editable", f".[{extra}]")


def _lacks_nvcc() -> bool:
    settings = read_settings()
    return settings.platform == "cuda" and bool(settings.targets) and find_nvcc() is None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.provision", description=__doc__)
    parser.add_argument("extra", help="an extra from pyproject.toml; `nvcc` is installed only where it is needed")
    extra = parser.parse_args().extra
    try:
        if extra != "nvcc" or _lacks_nvcc():
            provision(extra)
    except BuildError as error:
        sys.exit(f"attnmux: {error}")


if __name__ == "__main__":
    main()
