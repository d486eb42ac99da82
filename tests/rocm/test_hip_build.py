import os
import shutil
import subprocess
import sys

from tools import native

INSTANCES = ("forward_bfloat16_64_64", "backward_bfloat16_64_64")


def test_a_rebuild_redoes_only_what_an_edit_reaches(toolchain, tmp_path):
    for folder in ("aotriton", "cuda", "hip", "tools"):
        shutil.copytree(native.ROOT / folder, tmp_path / folder)
    shutil.copy(native.ROOT / "CMakeLists.txt", tmp_path)
    variables = {"USE_ROCM": "1", "ROCM_PATH": str(toolchain), "PYTORCH_ROCM_ARCH": "gfx942", "ATTNMUX_DEBUG": "0"}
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
