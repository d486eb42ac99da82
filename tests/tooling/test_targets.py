"""The lists that cannot import tools/targets.py, in C++, CI and the docs, held to it."""

import re
import subprocess
from dataclasses import replace

import pytest
import torch
import yaml

from attnmux.backends import _device, _registry
from tools import native
from tools.config.settings import read_settings
from tools.targets import GPUS, supported_architectures

AMD = supported_architectures("hip")


def read(path):
    return (native.ROOT / path).read_text(encoding="utf-8")


def device_macros(gpu):
    """What the vendor's compiler defines when it makes code for this GPU."""
    if gpu.platform == "cuda":
        return [f"__CUDA_ARCH__={gpu.name.removeprefix('sm_')}0"]
    return ["__HIP_DEVICE_COMPILE__", f"__{gpu.name}__", f"__GFX{gpu.name[3:-2]}__"]


def disagreements(gpu):
    """The fields of a row that families.h contradicts, by the word of a C++ compiler."""
    family = f"Family::{gpu.family}"
    claims = {
        "family": f"is_targeted({family})",
        "warp_size": f"warp_size({family}) == {gpu.warp_size}",
        "block_shared_bytes": f"shared_bytes({family}) == {gpu.block_shared_bytes}",
    }
    source = '#include "arch/families.h"\nusing namespace attnmux::arch;\n'
    source += "".join(f'static_assert({claim}, "<{field}>");\n' for field, claim in claims.items())
    flags = [f"-I{gpu.platform}", "-Icuda", *(f"-D{macro}" for macro in device_macros(gpu))]
    command = ["c++", "-std=c++20", "-fsyntax-only", *flags, "-xc++", "-"]
    result = subprocess.run(command, input=source, cwd=native.ROOT, capture_output=True, text=True)
    fields = set(re.findall(r"error: .*<(\w+)>", result.stderr))
    assert fields or result.returncode == 0, result.stderr
    return fields


@pytest.mark.parametrize("name", GPUS)
def test_the_kernels_agree_with_each_row(name):
    assert disagreements(GPUS[name]) == set()


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [("gfx1100", "family", "Rdna4"), ("gfx942", "warp_size", 32), ("sm_89", "block_shared_bytes", 100 << 10)],
)
def test_a_wrong_row_is_noticed(name, field, value):
    assert disagreements(replace(GPUS[name], **{field: value})) == {field}


def test_the_amd_host_code_gives_each_gpu_its_family():
    named = re.findall(r'name == "(\w+)"\) return facts\(Family::(\w+)', read("hip/arch/host.cu"))
    assert dict(named) == {name: GPUS[name].family for name in AMD}


def ci_architectures(job):
    return yaml.safe_load(read(".github/workflows/ci.yml"))["jobs"][job]["strategy"]["matrix"]["architecture"]


def test_ci_emulates_every_amd_gpu():
    assert sorted(ci_architectures("rocm")) == sorted(AMD)


def test_ci_compiles_every_nvidia_tile_table():
    def tables(names):
        return {(GPUS[name].family, GPUS[name].triton_tiles) for name in names}

    local = re.findall(r"\d+\.\d", " ".join(re.findall(r"TORCH_CUDA_ARCH_LIST=('.*?'|\S+)", read(".ci/run"))))
    for listed in (ci_architectures("cuda"), local):
        assert tables(f"sm_{each.replace('.', '')}" for each in listed) == tables(supported_architectures("cuda"))


def test_the_amd_page_has_a_row_for_each_gpu():
    assert sorted(re.findall(r"^\| (gfx\w+) \|", read("docs/rocm.md"), re.MULTILINE)) == sorted(AMD)


@pytest.mark.parametrize("backend", ["ck", "aotriton"])
def test_a_build_for_an_unsupported_gpu_tells_the_package_which_are_supported(backend, monkeypatch, tmp_path):
    for name in ("USE_ROCM", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx1030;gfx1250")
    native.build(read_settings(), tmp_path)
    installed = type(_registry.BACKENDS[backend])(tmp_path)
    assert [name for name in ("gfx1030", "gfx1250", *AMD) if installed.runs_on(name)] == AMD
    monkeypatch.setattr(_device, "architecture", lambda device: "gfx1250")
    (reason,) = installed.unavailable(torch.device("cpu"))  # and no advice to reinstall, which would not help
    assert reason.endswith("got gfx1250")


@pytest.mark.parametrize("backend", ["ck", "aotriton"])
def test_machine_code_serves_only_the_amd_gpu_that_it_was_built_for(backend):
    runs_on = _registry.BACKENDS[backend].code_runs_on
    served = [(code, name) for code in AMD for name in (*AMD, "gfx1030", "gfx1152", "gfx1250") if runs_on(code, name)]
    assert served == [(name, name) for name in AMD]


def test_a_relative_has_the_same_source_and_tiles():
    def shared(gpu):
        return gpu.family, gpu.triton_tiles, gpu.warp_size, gpu.block_shared_bytes, gpu.flushes_denormals

    for gpu in filter(lambda each: each.relative, GPUS.values()):
        assert shared(gpu) == shared(GPUS[gpu.relative]) and GPUS[gpu.relative].relative is None
