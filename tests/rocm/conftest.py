"""The tests in this folder need the pinned HIP toolchain. They skip without it, unless ATTNMUX_REQUIRE_ROCM=1."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnmux
from attnmux.backends import _device, _registry, _selftest
from attnmux.backends._index_errors import mailbox
from attnmux.backends._native.aotriton import Aotriton
from attnmux.backends._native.ck import Ck
from tests import emulator
from tests.rocm.libraries import load_under_emulation
from tools import native, rocm_toolchain


@pytest.hookimpl(tryfirst=True)  # before `-m` is applied
def pytest_collection_modifyitems(items):
    """A module that collects another's tests again may name in `EVERY_RUN` those that are not exhaustive."""
    for item in items:
        patterns = getattr(getattr(item, "module", None), "EVERY_RUN", None)
        if patterns and not re.search("|".join(patterns), item.name):
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="session", autouse=True)
def toolchain():
    prefix = rocm_toolchain.default_prefix()
    if not rocm_toolchain.is_installed(prefix):
        stop = pytest.fail if os.environ.get("ATTNMUX_REQUIRE_ROCM") == "1" else pytest.skip
        stop("needs the HIP toolchain: run `make test-rocm`")
    return prefix


@pytest.fixture(autouse=True)
def no_self_test(monkeypatch):
    """It would add launches to those that tests count. test_preference.py overrides this, and runs it."""
    monkeypatch.setattr(_selftest, "_PROVEN", (*_selftest._PROVEN, *emulator.TARGETS))


@pytest.fixture(autouse=True)
def mapped_mailbox(monkeypatch):
    """Every emulated GPU may write to the CPU's mailbox, which is older than its block."""
    words, enter = mailbox(torch.device("cpu")), emulator.Device.__enter__

    def enter_with_mailbox(device):
        device.declare(words)
        return enter(device)

    monkeypatch.setattr(emulator.Device, "__enter__", enter_with_mailbox)


@pytest.fixture(params=emulator.TARGETS)
def architecture(request):
    return request.param


@pytest.fixture(scope="session")
def build_library(tmp_path_factory):
    """Compile emulation/kernels/NAME.hip for every target, and load it over the stand-in runtime."""

    def build(name, *flags):
        library = tmp_path_factory.mktemp(name) / f"lib{name}.so"
        emulator.compile_hip(Path(__file__).parent / f"emulation/kernels/{name}.hip", library, emulator.TARGETS, *flags)
        emulator.load_runtime()
        return ctypes.CDLL(str(library))

    return build


@pytest.fixture(scope="session")
def emulated_build(request, toolchain, tmp_path_factory):
    """Brings the libraries up to date, as a user's build would, and loads them over the stand-in runtime."""
    architectures = os.environ.get("PYTORCH_ROCM_ARCH") or ";".join(emulator.TARGETS)
    variables = {"USE_ROCM": "1", "ROCM_PATH": str(toolchain), "PYTORCH_ROCM_ARCH": architectures}
    if any(item.get_closest_marker("exhaustive") for item in request.session.items):
        variables["ATTNMUX_AOTRITON_VARIANTS"] = variables["ATTNMUX_CK_VARIANTS"] = "*"
    command = [sys.executable, "-m", "tools.native", "--emulated"]
    subprocess.run(command, cwd=native.ROOT, env=os.environ | variables, check=True)
    load_under_emulation(native.EMULATED, toolchain, tmp_path_factory.mktemp("shim"))
    return native.EMULATED


@pytest.fixture(scope="session")
def ck_backend(emulated_build):
    return Ck(emulated_build)


@pytest.fixture(scope="session")
def aotriton_backend(emulated_build):
    return Aotriton(emulated_build)


@pytest.fixture
def open_gpu(ck_backend, architecture, monkeypatch):
    """Opens an emulated GPU with `ck`, which the dispatcher takes the CPU for."""
    monkeypatch.setattr(_device, "architecture", lambda device: architecture)
    monkeypatch.setitem(_registry.BACKENDS, "ck", ck_backend)
    attnmux.backends.enable("ck")  # forgets the choices made for the real CPU, and below those made here
    yield lambda **options: emulator.Device(architecture, **options)
    attnmux.backends.enable("ck")


@pytest.fixture
def gpu(open_gpu):
    # With one compute unit, backward cuts no key tile into parts.
    with open_gpu(compute_units=1) as device:
        yield device
