"""The entry points beside engines that we do not support. These need no engine; `make test-engines` has the rest."""

import importlib
import subprocess
import sys
import types

import pytest
import torch

import attnmux
from attnmux.integrations import _engines
from attnmux.integrations import sglang as sglang_plugin
from attnmux.integrations import vllm as vllm_plugin
from tools.native import ROOT


def test_the_entry_points_import_no_engine_and_no_backend():
    program = "import sys, attnmux.integrations.sglang, attnmux.integrations.vllm; print(*sorted(sys.modules))"
    modules = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout.split()
    ours = [name for name in modules if ("vllm" in name or "sglang" in name) and "compat" not in name]
    assert ours == ["attnmux.integrations.sglang", "attnmux.integrations.vllm"]


def test_an_sglang_that_takes_no_new_backends_goes_on_and_says_why(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sglang", types.SimpleNamespace(__version__="0.5.3"))
    sglang_plugin.register()
    assert "supports SGLang 1.0.x, but found 0.5.3" in caplog.text


def test_a_vllm_that_takes_no_new_backends_goes_on_and_says_why(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__="0.9.2"))
    with caplog.at_level("INFO"):
        vllm_plugin.register()
    assert f"ATTNMUX is unavailable: attnmux {attnmux.__version__} supports vLLM 0.36.x, but found 0.9.2" in caplog.text
    with pytest.raises(RuntimeError, match=r"found 0\.9\.2\. Install such a version, or choose another"):
        _ = vllm_plugin.Backend


@pytest.mark.parametrize(
    ("version", "supported"),
    [("0.36.0", True), ("0.36.2rc1.dev4+g1a2b.rocm71", True), ("0.3.6", False), ("0.360.0", False), ("dev", False)],
)
def test_versions(version, supported):
    assert _engines.VLLM.supports(version) is supported


def test_finding_engines(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert _engines.find_engines() == []
    for name, version in (("vllm", "0.36.1"), ("sglang", "0.5.3")):
        (folder := tmp_path / name / f"{name}-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        sys.path.append(str(folder.parent))
    importlib.invalidate_caches()
    assert _engines.find_engines() == [
        {"name": "vLLM", "version": "0.36.1", "supported": True, "status": "pass --attention-backend ATTNMUX"},
        {"name": "SGLang", "version": "0.5.3", "supported": False, "status": "unsupported: needs 1.0.x"},
    ]


def test_a_gpu_with_only_math_is_refused_with_each_backends_reason(pretend, monkeypatch):
    shape = torch.bfloat16, torch.bfloat16, 64, 64
    assert _engines.kernel_refusal(torch.device("cpu"), *shape) is None
    pretend("sm_90")
    monkeypatch.setattr(_engines, "_GPUS", ("cpu",))
    refusal = _engines.kernel_refusal(torch.device("cpu"), *shape, softcap=30.0)
    assert refusal.startswith("attnmux has no kernel for this model on cpu") and "hopper " in refusal
