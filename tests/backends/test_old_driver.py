"""A driver that is too old for our libraries is a refusal, before any of them is loaded."""

import ctypes
import json
from types import SimpleNamespace

import pytest
import torch

import attnmux
from attnmux.backends import _device
from attnmux.backends._native.aotriton import Aotriton
from attnmux.backends._native.cuda import Cuda
from attnmux.backends._native.hopper import Hopper
from attnmux.cli import main
from tools.rocm_toolchain import TRITON

CPU = torch.device("cpu")


@pytest.fixture
def machine(pretend, monkeypatch, tmp_path):
    """Stands for an sm_90 machine with a build from one CUDA version and a driver for another, or with none."""
    real_library = ctypes.CDLL

    def install(toolkit, driver):
        def get_version(pointer):
            pointer._obj.value = driver
            return 0

        def library(name, *arguments, **options):
            if name != "libcuda.so.1":
                return real_library(name, *arguments, **options)
            if driver is None:
                raise OSError(f"{name}: cannot open shared object file")
            return SimpleNamespace(cuDriverGetVersion=get_version)

        entry = {"library": "absent.so", "architectures": ["sm_90"], "dtypes": ["bfloat16"], "max_head_dim": 256}
        info = {"backends": dict.fromkeys(("hopper", "cuda", "aotriton"), entry), "cuda": toolkit}
        (tmp_path / "build_info.json").write_text(json.dumps(info))
        monkeypatch.setattr(ctypes, "CDLL", library)
        _device.cuda_version.cache_clear()
        backends = [kind(tmp_path) for kind in (Hopper, Cuda, Aotriton)]
        pretend("sm_90", *backends)
        return {backend.name: " ".join(backend.unavailable(CPU)) for backend in backends}

    yield install
    _device.cuda_version.cache_clear()


@pytest.mark.parametrize(
    ("toolkit", "driver", "refused"),
    [
        ("13.0", 12080, {"hopper", "cuda"}),
        ("12.8", 11080, {"hopper", "cuda", "aotriton"}),
        ("12.9", 12020, set()),
        ("12.8", 13000, set()),
        ("13.0", None, set()),
    ],
)
def test_only_an_older_major_version_is_refused(machine, toolkit, driver, refused):
    reasons = machine(toolkit, driver)
    assert {name for name, reason in reasons.items() if "driver" in reason} == refused
    assert {name for name, reason in reasons.items() if "absent.so is missing" in reason} == reasons.keys() - refused


def test_the_refusal_names_both_versions_and_the_remedy_and_the_next_backend_serves(machine, capsys):
    reason = machine("13.0", 12080)["hopper"]
    assert reason == (
        "was built with CUDA 13.0, and the NVIDIA driver supports only CUDA 12.8; "
        "update the driver to release 580 or later, or reinstall attnmux with CUDA_HOME set to a CUDA 12 toolkit"
    )
    tokens = torch.ones(1, 1, 8, 64, dtype=torch.bfloat16)
    with attnmux.record() as calls:
        attnmux.scaled_dot_product_attention(tokens, tokens, tokens, backend=["hopper", "cuda", "torch"])
    assert calls == {"torch": 1}
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert reason in text
    assert "driver for CUDA 12.8" in text.splitlines()[0]


def test_the_toolkit_of_the_cubins_is_that_of_the_pinned_triton():
    assert TRITON.startswith("triton==3.6."), "check which CUDA its ptxas is from, and set _CUBIN_TOOLKIT to that"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.version.cuda, reason="needs NVIDIA's driver")
def test_the_real_driver_is_new_enough_for_torch():
    assert _device.cuda_version()[0] >= int(torch.version.cuda.partition(".")[0])
