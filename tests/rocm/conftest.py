"""The tests in this folder need the pinned HIP toolchain. They skip without it, unless ATTNMUX_REQUIRE_ROCM=1."""

import ctypes
import os
from pathlib import Path

import pytest

from tests import emulator
from tools import rocm_toolchain


@pytest.fixture(scope="session", autouse=True)
def toolchain():
    prefix = rocm_toolchain.default_prefix()
    if not rocm_toolchain.is_installed(prefix):
        stop = pytest.fail if os.environ.get("ATTNMUX_REQUIRE_ROCM") == "1" else pytest.skip
        stop("needs the HIP toolchain: run `make test-rocm`")
    return prefix


@pytest.fixture(params=emulator.TARGETS)
def architecture(request):
    return request.param


@pytest.fixture(scope="session")
def build_library(tmp_path_factory):
    """Compile kernels/NAME.hip for every target, and load it over the stand-in runtime."""

    def build(name, *flags):
        library = tmp_path_factory.mktemp(name) / f"lib{name}.so"
        emulator.compile_hip(Path(__file__).parent / f"kernels/{name}.hip", library, emulator.TARGETS, *flags)
        emulator.load_runtime()
        return ctypes.CDLL(str(library))

    return build
