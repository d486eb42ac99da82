import os
import re
import shutil
import subprocess
import sys

import pytest

from tools import native
from tools.machine_code.kernel import round_up
from tools.targets import GPUS

INSTANCES = ("forward_bfloat16_64_64", "backward_bfloat16_64_64")


@pytest.fixture
def rocm_from_pip(toolchain, tmp_path_factory):
    """The pinned toolchain, laid out as `rocm[devel]` is. Returns the folder of its `rocm-sdk`."""
    root, scripts = tmp_path_factory.mktemp("devel"), tmp_path_factory.mktemp("scripts")
    parts = ["include", "share", *(f"lib/{path.name}" for path in toolchain.glob("lib/*") if path.name != "amdgcn")]
    links = {part: part for part in parts} | {"lib/llvm/bin": "llvm/bin", "lib/llvm/amdgcn": "amdgcn"}
    for link, target in links.items():
        (root / link).parent.mkdir(parents=True, exist_ok=True)
        (root / link).symlink_to(toolchain / target)
    (scripts / "rocm-sdk").write_text(f"#!/bin/sh\necho {root}\n")
    (scripts / "rocm-sdk").chmod(0o755)
    return scripts


def test_a_rebuild_with_rocm_from_pip_redoes_only_what_an_edit_reaches(rocm_from_pip, tmp_path):
    for folder in ("aotriton", "cuda", "hip", "tools"):
        shutil.copytree(native.ROOT / folder, tmp_path / folder)
    shutil.copy(native.ROOT / "CMakeLists.txt", tmp_path)
    variables = {"USE_ROCM": "1", "ROCM_PATH": "", "PYTORCH_ROCM_ARCH": "gfx942", "ATTNMUX_DEBUG": "0"}
    variables["PATH"] = f"{rocm_from_pip}{os.pathsep}{os.environ['PATH']}"
    stamps = {}

    def build():
        """The sources and objects that it wrote."""
        command = [sys.executable, "-m", "tools.native", "--only", *INSTANCES]
        subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True)
        before = stamps.copy()
        files = (path for path in tmp_path.rglob("*") if path.suffix in (".cu", ".cuh", ".h", ".o"))
        stamps.update({path: path.stat().st_mtime_ns for path in files if path.is_relative_to(tmp_path / "build")})
        return sorted(path.name for path in stamps if stamps[path] != before.get(path))

    assert {"loop.cuh", "forward_plain.cu.o", "backward_plain.cu.o"} <= set(build())
    assert build() == []
    with open(tmp_path / "cuda/portable/forward/loop.cuh", "a") as kernel:
        kernel.write("// An edit.\n")
    assert build() == ["forward_plain.cu.o", "loop.cuh"]


@pytest.mark.parametrize("gpu", [gpu for gpu in GPUS.values() if gpu.platform == "hip"], ids=lambda gpu: gpu.name)
def test_the_compiler_agrees_with_each_rows_register_file(toolchain, gpu):
    counts = range(8, 257, 8)
    source = "".join(
        f'define amdgpu_kernel void @k{count}() "amdgpu-flat-work-group-size"="1,64" '
        f'{{ call void asm sideeffect "", "~{{v{count - 1}}}"() ret void }}\n'
        for count in counts
    )
    command = [toolchain / "llvm/bin/llc", "-mtriple=amdgcn-amd-amdhsa", f"-mcpu={gpu.name}"]
    listing = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    expected = [min(gpu.warps, gpu.registers // round_up(count, gpu.register_granule)) for count in counts]
    assert list(map(int, re.findall(r"; Occupancy: (\d+)", listing))) == expected
