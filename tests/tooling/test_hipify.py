import os
import sys
from pathlib import Path

import pytest

from tools import BuildError, hipify

KERNEL = """#include <cuda_runtime.h>
#include "common/stream.h"
#include "extra.h"
int64_t least(int64_t a, int64_t b) { return std::min(a, b); }
void clear(void* data) { cudaMemsetAsync(data, 0, 4, current()); }
"""


@pytest.fixture
def folders(tmp_path):
    files = {
        "cuda/kernels/a.cu": KERNEL,
        "cuda/common/stream.h": "cudaStream_t current();\n",
        "cuda/arch/ptx.cuh": "",
        "cuda/notes.txt": "",
        "include/extra.h": '#include "beside.h"\ncudaError_t status;\n',
        "include/beside.h": "cudaEvent_t event;\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return [tmp_path / "cuda", tmp_path / "include"]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def written_by(action, output):
    for path in output.rglob("*"):
        os.utime(path, ns=(1, 1))
    action()
    return sorted(path.name for path in output.rglob("*") if path.is_file() and path.stat().st_mtime_ns != 1)


def test_calls_are_translated_and_names_includes_and_originals_are_kept(folders, tmp_path):
    before = contents(folders[0])
    tree, extra = hipify.hipify(folders, tmp_path / "out", leave_out=[folders[0] / "arch"])
    assert contents(folders[0]) == before
    assert sorted(contents(tree)) == ["common/stream.h", "kernels/a.cu"]
    kernel = (tree / "kernels/a.cu").read_text()
    for kept in ("<hip/hip_runtime.h>", '"common/stream.h"', '"extra.h"', "std::min(a, b)", "hipMemsetAsync("):
        assert kept in kernel
    assert '#include "beside.h"\nhipError_t status;' in (extra / "extra.h").read_text()


def test_only_what_changed_is_written_again(folders, tmp_path):
    output = tmp_path / "out"

    def run():
        return hipify.hipify(folders, output)

    tree, extra = run()
    assert written_by(run, output) == []
    (folders[0] / "common/stream.h").write_text("cudaStream_t other();\n")
    (folders[1] / "beside.h").unlink()
    (tree / "arch/ptx.cuh").unlink()
    assert written_by(run, output) == ["ptx.cuh", "sources.json", "stream.h"]
    assert "hipStream_t other();" in (tree / "common/stream.h").read_text()
    assert sorted(contents(extra)) == ["extra.h"]


def test_relative_and_absolute_folders_are_the_same(folders, tmp_path, monkeypatch, capsys):
    mirrors = hipify.hipify(folders, tmp_path / "out")
    monkeypatch.chdir(folders[0])
    monkeypatch.setattr(sys, "argv", ["hipify", "--output", "../out", ".", "../include"])
    assert written_by(hipify.main, tmp_path / "out") == []
    assert [*map(Path, capsys.readouterr().out.split())] == mirrors


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("absent", "out", "not a folder"),
        ("cuda", "cuda/out", "one holds the other"),
        ("cuda", "include", "other files"),
    ],
)
def test_a_wrong_folder_is_named_and_nothing_is_lost(folders, tmp_path, source, output, cause):
    before = contents(tmp_path)
    with pytest.raises(BuildError, match=cause):
        hipify.hipify([tmp_path / source], tmp_path / output)
    assert contents(tmp_path) == before
