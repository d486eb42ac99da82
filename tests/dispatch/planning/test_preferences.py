"""The ROCm preference, torch's switches and ATTNMUX_BACKEND."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from calls import qkv, served_by
from stand_ins import StandIn
from torch._C import _ROCmFABackend as Library

import attnmux
from attnmux import backends
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import _device, _order, preferred_rocm_fa_library
from attnmux.backends._native.ck import Ck
from attnmux.problem import Feature

CPU = torch.device("cpu")

pytestmark = pytest.mark.skipif(torch.version.hip is not None, reason="pretends to be ROCm on a torch that is not")


@pytest.fixture
def rocm(pretend):
    pretend("gfx942", StandIn("aotriton"), StandIn("ck", refuses=lambda problem: Feature.SOFTCAP in problem.features))
    yield
    torch.backends.cuda.preferred_rocm_fa_library("default")


@pytest.fixture
def rocm_without_ck(rocm, pretend, tmp_path):
    pretend("gfx942", Ck(tmp_path))
    _order._warn_once_of_missing_ck.cache_clear()


def run_python(code, **variables):
    command = [sys.executable, "-c", f"import attnmux, torch\nx = torch.ones(1, 1, 4, 8)\n{code}"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("value", ["ck", "aotriton", "default", Library.Ck, Library.AOTriton, Library.Default], ids=str)
def test_without_rocm_the_preference_is_stored_as_torch_stores_it(pretend, value):
    assert preferred_rocm_fa_library() == Library.Default
    try:
        expected = torch.backends.cuda.preferred_rocm_fa_library(value)
    finally:
        torch.backends.cuda.preferred_rocm_fa_library("default")
    assert preferred_rocm_fa_library(value) == preferred_rocm_fa_library() == expected
    assert torch.backends.cuda.preferred_rocm_fa_library() == Library.Default
    assert not backends.is_ck_sdpa_available()
    with served_by("torch"):
        sdpa(*qkv(CPU))


@pytest.mark.parametrize(
    ("value", "error"), [("CK", RuntimeError), ("", RuntimeError), (2, ValueError), ([], ValueError)]
)
def test_a_bad_preference_raises_as_in_torch_and_changes_nothing(pretend, value, error):
    preferred_rocm_fa_library("ck")
    for function in (preferred_rocm_fa_library, torch.backends.cuda.preferred_rocm_fa_library):
        with pytest.raises(error, match=r"Unknown input value\. Choose from: default, aotriton, ck\."):
            function(value)
    assert preferred_rocm_fa_library() == Library.Ck


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("owner", [backends, torch.backends.cuda], ids=["ours", "torch's"])
def test_a_change_reaches_the_next_call(rocm, owner, compiled):
    attend = torch.compile(sdpa, fullgraph=True, backend="aot_eager") if compiled else sdpa
    for value, expected in [
        (None, "aotriton"),
        ("ck", "ck"),
        ("aotriton", "aotriton"),
        ("ck", "ck"),
        ("default", "aotriton"),
    ]:
        owner.preferred_rocm_fa_library(value)
        with served_by(expected, 1):
            attend(*qkv(CPU))
        assert backends.available()[0] == preferred_rocm_fa_library().name.lower() == expected


def test_the_other_library_serves_what_the_preferred_one_lacks(rocm):
    assert backends.is_ck_sdpa_available()
    preferred_rocm_fa_library("ck")
    with served_by("aotriton"):
        sdpa(*qkv(CPU), softcap=5.0)


def test_only_default_follows_torch_and_the_environment(rocm, monkeypatch):
    monkeypatch.setattr(_order, "_environment_prefers_ck", True)
    torch.backends.cuda.preferred_rocm_fa_library("ck")
    assert preferred_rocm_fa_library("aotriton") == Library.AOTriton
    torch.backends.cuda.preferred_rocm_fa_library("default")
    assert preferred_rocm_fa_library("default") == Library.Ck


def test_asking_for_a_ck_that_was_not_built_names_the_flag(rocm_without_ck):
    assert not backends.is_ck_sdpa_available()
    with pytest.raises(RuntimeError, match=r"was not built.*USE_ROCM=1"):
        preferred_rocm_fa_library("ck")
    assert preferred_rocm_fa_library() == Library.AOTriton


def test_the_environment_only_warns_of_it_once(rocm_without_ck, monkeypatch):
    monkeypatch.setattr(_order, "_environment_prefers_ck", True)
    with warnings.catch_warnings(record=True) as caught, served_by("aotriton"):
        warnings.simplefilter("always")
        assert preferred_rocm_fa_library() == Library.AOTriton
        sdpa(*qkv(CPU))
    (warning,) = caught
    assert "TORCH_ROCM_FA_PREFER_CK" in str(warning.message)
    assert "USE_ROCM=1" in str(warning.message)


def test_features_in_an_architectures_name_are_understood(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    properties = SimpleNamespace(gcnArchName="gfx90a:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert _device.architecture(torch.device("cuda")) == "gfx90a"


@pytest.mark.parametrize(
    ("family", "left"),
    [
        ("flash", ["cudnn", "torch", "math"]),
        ("cudnn", ["hopper", "aotriton", "torch", "math"]),
        ("mem_efficient", ["hopper", "aotriton", "cudnn", "math"]),
        ("math", ["hopper", "aotriton", "cudnn", "torch"]),
    ],
)
def test_each_switch_governs_its_own_backends(pretend, family, left):
    everything = ["hopper", "aotriton", "cudnn", "torch", "math"]
    pretend("sm_90", *map(StandIn, everything))
    switch, is_on = getattr(backends, f"enable_{family}_sdp"), getattr(backends, f"{family}_sdp_enabled")
    switch(False)
    with pytest.raises(TypeError, match="enabled must be a bool"):
        switch("yes")
    assert not is_on()
    assert [name for name in backends.available() if name in everything] == left
    for name in set(everything) - set(left):
        with pytest.raises(attnmux.NoBackendError, match=rf"{name}: turned off by .*enable_{family}_sdp\(False\)"):
            sdpa(*qkv(CPU), backend=name)
    switch(True)
    assert is_on()
    assert set(everything) <= set(backends.available())


def test_variables_set_the_order_and_the_preference_without_code():
    code = """
explain = lambda **options: attnmux.explain(x, x, x, **options).backend
with attnmux.record() as calls:
    attnmux.scaled_dot_product_attention(x, x, x)
with attnmux.backends.sdpa_kernel("torch"):
    print(*calls, explain(), explain(backend="math"), attnmux.backends.preferred_rocm_fa_library().name)
"""
    result = run_python(code, ATTNMUX_BACKEND="hopper, math,torch", TORCH_ROCM_FA_PREFER_CK="1")
    assert result.stdout.split() == ["math", "torch", "math", "Ck"], result.stderr


def test_an_unknown_name_in_the_variable_is_named(pretend, monkeypatch):
    monkeypatch.setattr(_order, "_named_by_environment", ["torch", "flash"])
    with pytest.raises(ValueError, match="in ATTNMUX_BACKEND, unknown backend 'flash'"):
        sdpa(*qkv(CPU))
