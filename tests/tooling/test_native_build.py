import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tools import native
from tools.config.settings import Settings
from tools.config.toolchain import Toolchain
from tools.instances import units
from tools.instances.libraries import LIBRARIES, Target
from tools.instances.sources import generated_files

HOPPER = next(library for library in LIBRARIES if library.name == "hopper")
TOOLCHAIN = Toolchain(Path("nvcc"), "13.0", Path("torch"), "2.13.0", "cmake", "ninja")


def settings_for(library):
    return Settings((Target(library, ("sm_90a",)),), notes=(), debug=False, jobs=1)


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_each_instance_has_a_file_and_a_place_in_the_header_smallest_first():
    dims = {"forward": ((192, 128), (64, 64)), "backward": ((64, 64),)}
    library = replace(HOPPER, dtypes=("float16",), dims=dims, feature_sets=("plain",))
    files = generated_files(library)
    assert sorted(files) == [
        "backward_float16_64_64.cu",
        "forward_float16_192_128.cu",
        "forward_float16_64_64.cu",
        "instances.h",
    ]
    assert "FORWARD_INSTANCES(X) X(Float16, 64, 64, Plain) X(Float16, 192, 128, Plain)\n" in files["instances.h"]
    assert "BACKWARD_INSTANCES(X) X(Float16, 64, 64, Plain)\n" in files["instances.h"]
    assert (
        "launch_forward<Float16, 192, 128, FeatureSet::Plain>(const ForwardParams&"
        in files["forward_float16_192_128.cu"]
    )
    assert Target(library, ("sm_90a",)).info() == {
        "library": "libattnmux_hopper.so",
        "architectures": ["sm_90a"],
        "dtypes": ["float16"],
        "feature_sets": ["plain"],
        "max_head_dim": 192,
        "head_dims": [[64, 64], [192, 128]],
        "paged_head_dims": [],
        "head_dims_setting": None,
        "disabled": {},
    }


def test_a_changed_table_rewrites_only_what_changed_and_removes_the_rest(tmp_path):
    native.generate(settings_for(HOPPER), TOOLCHAIN, tmp_path)
    for path in tmp_path.rglob("*"):
        os.utime(path, ns=(1, 1))
    before = stamps(tmp_path)
    native.generate(settings_for(replace(HOPPER, dtypes=("bfloat16",))), TOOLCHAIN, tmp_path)
    after = stamps(tmp_path)
    assert set(after) == {name for name in before if "_float16" not in name} != set(before)
    rewritten = {name for name in after if after[name] != before[name]}
    assert rewritten == {"instances.h", *(Path(name).name for name in units.unit_files(HOPPER))}


def test_installing_spares_a_loaded_library_and_leaves_no_stale_one(tmp_path):
    destination = tmp_path / "lib"
    destination.mkdir()
    (destination / "libkept.so").write_text("old")
    (destination / "libstale.so").write_text("old")
    (tmp_path / "libkept.so").write_text("new")
    with open(destination / "libkept.so") as loaded:
        native.install([tmp_path / "libkept.so"], tmp_path, destination)
        assert loaded.read() == "old"
    assert {path.name: path.read_text() for path in destination.iterdir()} == {"libkept.so": "new"}


@pytest.fixture
def backend(tmp_path):
    """Runs code that calls setuptools' hooks, as pip does, in a copy of the project."""
    pytest.importorskip("setuptools", minversion="77")
    for folder in ("aotriton", "attnmux", "tools"):
        shutil.copytree(native.ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("lib", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "LICENSE"):
        shutil.copy(native.ROOT / name, tmp_path)
    (tmp_path / "README.md").touch()

    def run(code, architectures, **variables):
        environment = os.environ | {
            "USE_ROCM": "0",
            "TORCH_CUDA_ARCH_LIST": architectures,
            "CUDA_VISIBLE_DEVICES": "",
            "PATH": "",
            **variables,
        }
        command = [sys.executable, "-c", f"from setuptools.build_meta import *; {code}"]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return run


REQUIREMENTS = "print(get_requires_for_build_wheel())"


def wheel_contents(folder):
    (wheel,) = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        return archive.namelist()


def test_a_wheel_without_kernels_needs_no_tools_and_holds_no_stale_library(backend, tmp_path):
    for folder in ("attnmux/lib", "build/lib/attnmux/lib"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "libstale.so").touch()
    result = backend(f"build_wheel('dist'); {REQUIREMENTS}", "")
    assert result.stdout.splitlines()[-1] == "[]"
    assert "building no native code" in result.stderr
    names = wheel_contents(tmp_path / "dist")
    assert {"attnmux/cli/_bench/cells.py", "attnmux/py.typed"} <= set(names)
    assert not [name for name in names if name.startswith(("attnmux/lib/", "aotriton/", "tools/"))]


def test_windows_gets_a_wheel_without_kernels_that_imports(backend, tmp_path):
    unix_only = "import sys; sys.modules.update(dict.fromkeys(['fcntl', 'resource', 'termios']))"
    windows = f"{unix_only}; import tools.config.settings as ours; ours.system = lambda: 'Windows'"
    assert "Windows, as the kernels need Linux" in backend(f"{windows}; build_wheel('dist')", "9.0").stderr
    assert "attnmux/lib/build_info.json" in wheel_contents(tmp_path / "dist")
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    program = f"import torch; {unix_only}; sys.path[0] = {str(wheel)!r}; import attnmux.cli, attnmux.distributed"
    assert str(wheel) in backend(f"{program}; print(attnmux.__file__)", "").stdout


@pytest.mark.parametrize(
    ("installed", "switch", "expected"),
    [
        ({"torch": "2.14.1+rocm7.2"}, "1", ["cmake", "ninja", "triton"]),
        ({"torch": "2.10.0"}, "0", ["cmake", "ninja"]),
        ({"torch": "2.9.1", "pip": "25.0"}, "1", ["torch", "cmake", "ninja"]),
        ({}, "1", ["torch", "cmake", "ninja", "triton"]),
    ],
)
def test_the_build_asks_for_a_torch_only_if_none_will_do(backend, installed, switch, expected):
    pretend = f"import tools.config.isolation as i; i.outer_version = {installed}.get"
    listed = backend(f"{pretend}; {REQUIREMENTS}", "9.0", USE_AOTRITON=switch).stdout.splitlines()[-1]
    assert re.findall(r"'([a-z]+)", listed) == expected


def test_an_isolated_build_finds_the_installed_torch_and_then_forgets_it(tmp_path):
    # As pip hides the installed packages.
    hide = "import sys; sys.path[:] = [each for each in sys.path if not each.endswith('-packages')]"
    (tmp_path / "sitecustomize.py").write_text(hide)
    program = """
from importlib.util import find_spec
from tools.config import isolation, toolchain
assert find_spec("torch") is None and isolation.outer_version("absent") is None
with isolation.outer_packages():
    print(isolation.outer_version("torch"), *toolchain._find_torch())
assert find_spec("torch") is None
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONNOUSERSITE": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=native.ROOT, env=environment, text=True)
    version = importlib.metadata.version("torch")
    assert output.split() == [version, str(Path(torch.__file__).parent), version]
