"""The main kernels through ROCm's own code generators, which allocate registers differently from the pinned clang's."""

import functools
import json
import shlex
import subprocess
import sys

import pytest
import yaml

from tools import native, rocm_toolchain

BUILD = native.build_folder(False, "hip")
# With the marks of lifetimes, whose signature has changed, older LLVMs could not read the IR.
TO_IR = "--offload-device-only --no-gpu-bundle-output -emit-llvm -S -Xclang -disable-llvm-passes"
TO_IR += " -Xclang -disable-lifetime-markers"


@functools.cache
def unoptimised_ir(source, architecture):
    """From the pinned clang, with the build's own flags."""
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    (command,) = (each["command"] for each in commands if each["file"].endswith("units/forward_plain.cu"))
    words = shlex.split(command)
    flags = [word for word in words[: words.index("-o")] if not word.startswith("--offload-arch")]
    output = [f"--offload-arch={architecture}", *TO_IR.split(), "-o", "-"]
    return subprocess.check_output([*flags, *output, "-x", "hip", source])


@pytest.fixture(scope="module", params=rocm_toolchain.ROCM_LLVMS, ids="rocm{}".format)
def spills(request, toolchain, emulated_build):
    """Gives the bytes of private memory of each kernel in a source that is more than a trap."""
    library = rocm_toolchain.install_rocm_llvm(toolchain, request.param)

    def compile_source(source, architecture):
        command = [sys.executable, "-m", "tools.machine_code.rocm_llvm", library, architecture]
        ir = unoptimised_ir(source, architecture)
        result = subprocess.run(command, input=ir, cwd=native.ROOT, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        metadata = result.stdout.decode().partition(".amdgpu_metadata")[2].partition("\n...")[0]
        kernels = yaml.load(metadata, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["amdhsa.kernels"]
        return {each[".name"]: each[".private_segment_fixed_size"] for each in kernels if each[".vgpr_count"] > 1}

    return compile_source


@pytest.mark.parametrize("kind", ["forward", "backward", "decode"])
@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
def test_no_main_kernel_spills(spills, architecture, kind):
    kernels = spills(BUILD / f"generated/ck/{kind}_bfloat16_128_128.cu", architecture)
    kernels = {name: size for name, size in kernels.items() if "LongSums" not in name}  # which the audit lets spill
    assert any(f"{kind}_kernel" in name for name in kernels)
    assert {name: size for name, size in kernels.items() if size} == {}


@pytest.mark.parametrize("architecture", ["gfx942"])
def test_a_spill_is_noticed(spills, architecture):
    kernels = spills(native.ROOT / "tests/tooling/audited_kernels.cu", architecture)
    assert [name for name, size in kernels.items() if size] == [name for name in kernels if "spilling" in name] != []
