"""A `ck` with half of its features compiled out, run under emulation."""

import os
import subprocess
import sys

import pytest
import torch
from checks import check_forward
from slim_calls import assert_refused_and_served_by_another, call_needing
from targets import Target

import attnmux
from attnmux.backends import _registry, _selftest
from tests import emulator
from tests.rocm.libraries import load_under_emulation
from tools import native, rocm_toolchain
from tools.machine_code import abi

pytestmark = pytest.mark.slim
CK = Target("cpu", "ck", lambda *_: True, is_default=True)
REMOVED = ("backward", "fp16", "alibi", "bias", "dropout", "local", "uneven_k")
SETTINGS = {
    "USE_ROCM": "1",
    "PYTORCH_ROCM_ARCH": "gfx942",
    "ATTNMUX_DISABLE": ",".join([*REMOVED, "paged"]),
    "ATTNMUX_HEAD_DIMS": "64",
    "USE_AOTRITON": "0",
}


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    toolchain, folder = rocm_toolchain.default_prefix(), native.ROOT / "build/slim-rocm"
    command = [sys.executable, "-m", "tools.native", "--into", folder]
    subprocess.run(command, cwd=native.ROOT, env=os.environ | SETTINGS | {"ROCM_PATH": str(toolchain)}, check=True)
    load_under_emulation(folder / "lib", toolchain, tmp_path_factory.mktemp("shim"))
    return folder / "lib"


@pytest.fixture
def gpu(kernels, install, monkeypatch):
    install("gfx942", kernels)
    monkeypatch.setattr(_selftest, "_PROVEN", ("gfx942",))
    with emulator.Device("gfx942") as device:
        yield device


def test_the_library_holds_no_removed_kernel_and_fits_any_torch(kernels):
    (library,) = kernels.glob("*.so")
    code = library.read_bytes()
    assert b"forward_kernel" in code
    removed = b"backward_kernel", b"mask_gradient_", b"decode_", b"prefill_", b"7Float16"
    assert not [name for name in removed if name in code]
    assert abi.find_faults(library) == []


@pytest.mark.parametrize("feature", [None, "mask", "softcap", "sinks", "varlen"])
def test_what_is_left_is_right(gpu, feature):
    check_forward(CK, **call_needing(feature), is_causal=True)
    assert gpu.launches


def test_the_self_test_keeps_to_what_is_left(gpu):
    assert _selftest.find_faults(_registry.BACKENDS["ck"], torch.device("cpu")) == []
    # Plain, with features, packed, the two forms of a TileMask, and the largest scores.
    assert sum("forward_kernel" in launch.name for launch in gpu.launches) == 6


@pytest.mark.parametrize("feature", REMOVED)
def test_a_removed_feature_is_refused_by_its_flag_and_falls_back(gpu, feature):
    assert_refused_and_served_by_another("ck", feature, f"ATTNMUX_DISABLE={feature}")
    assert not gpu.launches


@pytest.mark.parametrize("feature", REMOVED)
def test_the_library_itself_refuses_a_removed_feature(gpu, monkeypatch, feature):
    monkeypatch.setattr(_registry.BACKENDS["ck"], "refusals", _registry.BACKENDS["math"].refusals)
    assert _registry.BACKENDS["ck"].unavailable(torch.device("cpu")) == []  # which loads it
    with pytest.raises((RuntimeError, ValueError), match=f"built with {feature} disabled"):
        attnmux.scaled_dot_product_attention(**call_needing(feature), backend="ck").sum().backward()


def test_serving_falls_back(gpu):
    query, key, value = (each.transpose(1, 2).contiguous() for each in call_needing(None).values())
    arguments = query[:, :1], key, value, None, torch.tensor([75])
    explanation = attnmux.explain_paged(*arguments)
    assert explanation.refusals["ck"] == ["was built without KV caches (ATTNMUX_DISABLE=paged)"]
    assert explanation.backend == "math"
    out, lse = attnmux.paged_attention(*arguments, return_lse=True)
    merged, _ = attnmux.merge_attn_states([out.transpose(1, 2)] * 2, [lse] * 2)
    torch.testing.assert_close(merged, out.transpose(1, 2))
    assert not gpu.launches


def test_a_dense_decoding_call_takes_the_forward_kernel(gpu):
    query, key, value = call_needing(None).values()
    check_forward(CK, query[:, :, :1], key.repeat(1, 1, 4, 1), value.repeat(1, 1, 4, 1))
    assert ["forward_kernel" in launch.name for launch in gpu.launches] == [True]
