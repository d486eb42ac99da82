"""The main kernels, built for an AMD target that `make test-rocm` leaves out, audited and run under emulation."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
from checks import check
from inputs import PEAKED, make_qkv
from targets import Target, any_call

from attnmux.backends import _device, _registry, _selftest
from attnmux.backends._native.aotriton import Aotriton
from attnmux.backends._native.ck import Ck
from tests import emulator
from tests.rocm.libraries import load_under_emulation
from tools import audit, native, rocm_toolchain
from tools.config.toolchain import find_toolchain

pytestmark = pytest.mark.slim
# This one has all that sets a relative apart: scalar floats, the smaller register file, and no padding of user SGPRs.
SAMPLED = ["gfx1150"]
FOLDER = native.ROOT / "build/slim-relatives"
SETTINGS = {
    "USE_ROCM": "1",
    "ROCM_PATH": str(rocm_toolchain.default_prefix()),
    "PYTORCH_ROCM_ARCH": " ".join(SAMPLED),
    "ATTNMUX_DISABLE": "fp16,paged,dropout,softcap,alibi,bias,mask,sinks,varlen",
    "ATTNMUX_HEAD_DIMS": "128",
    "ATTNMUX_AOTRITON_VARIANTS": "*/bfloat16_128",
}


@pytest.fixture(scope="module")
def kernels():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SETTINGS.items():
            patch.setenv(name, value)
        subprocess.run([sys.executable, "-m", "tools.native", "--into", FOLDER], cwd=native.ROOT, check=True)
        yield FOLDER / "lib"


def load(kernels, scratch):
    load_under_emulation(kernels, rocm_toolchain.default_prefix(), scratch)
    _registry.BACKENDS.update(ck=Ck(kernels), aotriton=Aotriton(kernels))
    _selftest._PROVEN = SAMPLED


@pytest.fixture(scope="module")
def process(kernels, tmp_path_factory):
    """A process holds one `ck` library, and this one has that of test_slim_rocm.py."""
    arguments = kernels, tmp_path_factory.mktemp("shim")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), load, arguments) as pool:
        yield pool


def train(architecture, backend):
    _device.architecture = lambda device: architecture
    _registry.forget_choices()
    target = Target("cpu", backend, any_call)
    with emulator.Device(architecture) as device:
        qkv = make_qkv(target, (1, 2, 135, 128), keys=203, kv_heads=1, score_std=PEAKED)
        check(target, *qkv, is_causal=True, causal_align="bottom_right", enable_gqa=True, return_lse=True)
    return " ".join(launch.name for launch in device.launches)


@pytest.mark.parametrize("architecture", SAMPLED)
@pytest.mark.parametrize(("backend", "kernel"), [("ck", "backward_kernel"), ("aotriton", "query_gradient")])
def test_forward_and_backward_are_right(process, architecture, backend, kernel):
    assert kernel in process.submit(train, architecture, backend).result()


def test_the_audit_passes(kernels):
    assert audit.audit_build(native.object_files(find_toolchain("hip").ninja, FOLDER)) == []
