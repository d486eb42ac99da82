import ctypes
import os
import sys
from pathlib import Path

import pytest

from tools import BuildError
from tools.config import devices, settings, toolchain

BUILD_VARIABLES = (
    "ATTNMUX_",
    "USE_",
    "FLASH",
    "TORCH_CUDA_ARCH_LIST",
    "PYTORCH_ROCM_ARCH",
    "MAX_JOBS",
    "CUDA_",
    "ROCM_",
    "HSA_",
)
FOR_H100 = {"hopper": ("sm_90a",), "cuda": ("sm_90",)}


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(BUILD_VARIABLES)]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(devices, "_AMD_TOPOLOGY", tmp_path / "nodes")
    monkeypatch.setattr(devices, "_WSL_GPU", tmp_path / "dxg")
    monkeypatch.setattr(toolchain, "_SYSTEM_ROCM", tmp_path / "opt/rocm")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver([]))


class Driver:
    """The part of libcuda that the build calls."""

    def __init__(self, capabilities):
        self.capabilities = capabilities

    def cuInit(self, flags):
        return 0 if self.capabilities else 100

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.capabilities)

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = self.capabilities[device.value][{75: 0, 76: 1}[attribute]]


def built(fallback=()):
    targets = settings.read_settings(fallback).targets
    return {target.library.name: target.architectures for target in targets if not target.library.has_images}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((spelling, [90]) for spelling in ("9.0", "9.0a", "90", "sm_90", "sm_90a", "9.0+PTX", "Hopper")),
        ("All", [80, 86, 89, 90, 100, 103, 120, 121]),
        ("8.0;8.6 9.0a, 12.0+PTX", [80, 86, 90, 120]),
        ("100 10.3f", [100, 103]),
        (" ", []),
    ],
)
def test_architectures_are_read_as_people_type_them(text, expected):
    assert settings.parse_architectures(text) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TORCH_CUDA_ARCH_LIST", "h100"),
        ("TORCH_CUDA_ARCH_LIST", "9"),
        ("PYTORCH_ROCM_ARCH", "mi300"),
        ("USE_ROCM", "maybe"),
        ("MAX_JOBS", "0"),
        ("MAX_JOBS", "many"),
        ("ATTNMUX_DEBUG", "2"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(BuildError, match=f"{name} .*'{value}'; expected"):
        settings.read_settings()


def test_with_no_gpu_and_no_list_nothing_is_built_and_it_says_so():
    result = settings.read_settings()
    assert result.targets == ()
    assert "no GPU is visible, and neither TORCH_CUDA_ARCH_LIST nor PYTORCH_ROCM_ARCH" in result.notes[0]


def test_visible_gpus_are_built_for_and_others_skipped_with_a_note(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver([(7, 5), (9, 0), (9, 0)]))
    assert built() == FOR_H100
    assert settings.read_settings().notes == ("skipping sm_75: there are no kernels for it",)


def test_the_list_comes_before_the_gpus_and_the_gpus_before_the_fallback(monkeypatch):
    assert built(fallback=["sm_90a"]) == FOR_H100
    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver([(7, 5)]))
    assert built(fallback=["sm_90a"]) == {}
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert built() == FOR_H100


def test_debug_and_jobs(monkeypatch):
    assert not settings.read_settings().debug
    monkeypatch.setenv("ATTNMUX_DEBUG", "ON")
    monkeypatch.setenv("MAX_JOBS", "7")
    assert (settings.read_settings().debug, settings.read_settings().jobs) == (True, 7)


def test_a_missing_nvcc_is_one_line(monkeypatch):
    monkeypatch.setattr(toolchain.shutil, "which", lambda *args, **kwargs: None)
    with pytest.raises(BuildError, match=r"^nvcc not found: install CUDA [^\n]*$"):
        toolchain.find_toolchain()


def test_a_wrong_or_old_cuda_home_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BuildError, match="holds no bin/nvcc"):
        toolchain.find_toolchain()
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    nvcc.chmod(0o755)
    with pytest.raises(BuildError, match=r"is CUDA 11\.8"):
        toolchain.find_toolchain()


def test_minor_versions_share_machine_code(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Blackwell;8.9")
    assert built() == {"cuda": ("sm_89", "sm_100", "sm_120")}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("TORCH_CUDA_ARCH_LIST", "8.9;10.3", ("sm_89", "sm_103")), ("PYTORCH_ROCM_ARCH", "gfx942", ("gfx942",))],
)
def test_triton_images_are_built_for_either_vendor_unless_turned_off(monkeypatch, name, value, expected):
    def with_images():
        return [target.architectures for target in settings.read_settings().targets if target.library.has_images]

    monkeypatch.setenv(name, value)
    assert with_images() == [expected]
    monkeypatch.setenv("USE_AOTRITON", "0")
    assert with_images() == []


def test_an_nvcc_too_old_for_an_architecture_is_named():
    old = toolchain.Toolchain(Path("nvcc"), "12.6", Path("torch"), "2.13.0", "cmake", "ninja")
    toolchain.check_architectures(old, ["sm_80", "sm_90a"])
    with pytest.raises(BuildError, match=r"CUDA 12\.6 cannot compile for sm_120"):
        toolchain.check_architectures(old, ["sm_120"])


def plug_in_amd(*versions):
    """Topology nodes as the kernel driver lists them; the processor's has version 0."""
    for index, version in enumerate((0, *versions)):
        node = devices._AMD_TOPOLOGY / str(index)
        node.mkdir(parents=True)
        (node / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\nvendor_id 4098\n")


def test_amd_gpus_are_found_without_rocm():
    plug_in_amd(90010, 90402, 90402, 120001, 100306)
    assert built() == {"ck": ("gfx90a", "gfx942", "gfx1201")}
    assert settings.read_settings().notes == ("skipping gfx1036: there are no kernels for it",)


def test_the_radeons_of_each_family_get_their_own_code():
    plug_in_amd(110001, 110002, 110003, 110500, 110501, 120000)
    assert built() == {"ck": ("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1200")}


@pytest.mark.parametrize(("version", "name"), [(100300, "gfx1030"), (110502, "gfx1152"), (120500, "gfx1250")])
def test_a_gpu_with_no_kernels_gets_no_others_and_is_named(monkeypatch, version, name):
    plug_in_amd(version)
    result = settings.read_settings()
    assert (result.targets, result.notes[0]) == ((), f"skipping {name}: there are no kernels for it")
    assert "building no native code" in result.notes[-1]
    monkeypatch.setenv("USE_ROCM", "1")
    with pytest.raises(BuildError, match=f"there are no kernels for {name}, only for gfx90a, .*: unset USE_ROCM"):
        settings.read_settings()
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", f"{name};gfx942")
    assert built() == {"ck": ("gfx942",)}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, ("gfx1100",)),
        ({"HSA_OVERRIDE_GFX_VERSION": "9.0.10"}, ("gfx90a",)),
        ({"HSA_OVERRIDE_GFX_VERSION_2": "11.5.1"}, ("gfx1103", "gfx1151")),
        ({"HSA_OVERRIDE_GFX_VERSION": "11.0.2", "HSA_OVERRIDE_GFX_VERSION_2": "11.5.1"}, ("gfx1102", "gfx1151")),
        ({"HSA_OVERRIDE_GFX_VERSION": "11.0.0", "PYTORCH_ROCM_ARCH": "gfx942"}, ("gfx942",)),
    ],
)
def test_gpus_are_built_for_under_the_name_that_the_runtime_will_give(monkeypatch, variables, expected):
    plug_in_amd(110003, 110502)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert built() == {"ck": expected}


def test_an_override_counts_only_for_a_gpu_and_must_be_a_version(monkeypatch):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "gfx1100")
    assert built() == {}
    plug_in_amd(110003)
    with pytest.raises(BuildError, match="HSA_OVERRIDE_GFX_VERSION is 'gfx1100'; expected three numbers"):
        built()


def program(path, script=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def scripts(monkeypatch, tmp_path):
    """The folder of a virtual environment's programs, and all of PATH."""
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"))
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda name: str(tmp_path / "venv/bin"))
    return tmp_path / "venv/bin"


def test_under_wsl_the_runtime_names_the_gpus(scripts):
    lines = "  Name:  AMD Ryzen 9", "  Name:  gfx1101  ", "      Name:  amdgcn-amd-amdhsa--gfx11-generic"
    program(scripts / "rocminfo", "\n".join(f"echo '{line}'" for line in lines))
    assert devices.visible_amd_gpus() == []
    devices._WSL_GPU.touch()
    assert devices.visible_amd_gpus() == ["gfx1101"]


def test_on_windows_nothing_is_built_whatever_is_asked(monkeypatch):
    monkeypatch.setattr(settings, "system", lambda: "Windows")
    monkeypatch.setenv("USE_ROCM", "1")
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx1151")
    assert built() == {}
    assert "leaving out ck: Windows, as the kernels need Linux" in settings.read_settings().notes


def test_a_python_too_new_for_our_triton_builds_the_rest(monkeypatch):
    monkeypatch.setattr(settings, "NEWEST_TRITON_PYTHON", (3, sys.version_info[1] - 1))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    result = settings.read_settings()
    assert [target.library.name for target in result.targets] == ["hopper", "cuda"]
    assert "has no wheel" in result.left_out["aotriton"]


def test_graphics_inside_the_processor_do_not_outrank_a_gpu(monkeypatch):
    plug_in_amd(100306)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver([(9, 0)]))
    assert built() == FOR_H100


@pytest.mark.parametrize(
    ("variables", "compilers", "expected"),
    [
        ({"PYTORCH_ROCM_ARCH": "gfx942:xnack-,gfx90a"}, ["cuda"], {"ck": ("gfx90a", "gfx942")}),
        ({"PYTORCH_ROCM_ARCH": "gfx950", "USE_ROCM": "0"}, ["hip"], {}),
        ({"PYTORCH_ROCM_ARCH": "gfx950", "TORCH_CUDA_ARCH_LIST": "9.0"}, ["cuda", "hip"], FOR_H100),
        ({"PYTORCH_ROCM_ARCH": "gfx950", "TORCH_CUDA_ARCH_LIST": "9.0"}, ["hip"], {"ck": ("gfx950",)}),
        (
            {"PYTORCH_ROCM_ARCH": "gfx950", "TORCH_CUDA_ARCH_LIST": "9.0", "USE_ROCM": "ON"},
            ["cuda"],
            {"ck": ("gfx950",)},
        ),
        ({}, ["hip"], {}),
    ],
)
def test_the_vendor_follows_the_switch_then_the_lists_then_the_compilers(monkeypatch, variables, compilers, expected):
    monkeypatch.setattr(settings, "_has_compiler", compilers.__contains__)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert built() == expected


def test_an_earlier_amd_build_is_kept_up_to_date():
    assert built(fallback=["gfx90a"]) == {"ck": ("gfx90a",)}


def test_asking_for_rocm_with_nothing_to_build_for_is_an_error(monkeypatch):
    monkeypatch.setenv("USE_ROCM", "1")
    with pytest.raises(BuildError, match="set PYTORCH_ROCM_ARCH"):
        settings.read_settings()


def test_globs_choose_among_the_instances_of_ck_with_features_and_keep_every_plain_one(monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942")
    monkeypatch.setenv("ATTNMUX_CK_VARIANTS", "*_float16_128_*")
    (ck,) = (target.library for target in settings.read_settings().targets if target.library.name == "ck")
    instances = ck.instances("forward")
    assert [each.filename for each in instances if each.feature_set != "plain"] == ["forward_float16_128_128_full.cu"]
    assert len(instances) == 7


def test_a_missing_rocm_is_one_line(monkeypatch):
    monkeypatch.setattr(toolchain.shutil, "which", lambda *args, **kwargs: None)
    with pytest.raises(BuildError, match=r"^ROCm not found: install ROCm [^\n]*`rocm\[devel\]`[^\n]*$"):
        toolchain.find_toolchain("hip")


def test_rocm_from_pip_comes_before_the_systems_if_it_can_compile(monkeypatch, scripts, tmp_path):
    program(scripts / "hipcc")  # a console script, with no ROCm around it
    program(scripts / "rocm-sdk", "exit 1")  # as without `rocm[devel]`
    assert toolchain.find_rocm() is None
    program(tmp_path / "opt/rocm/llvm/bin/clang++")
    assert toolchain.find_rocm() == tmp_path / "opt/rocm"

    program(tmp_path / "devel/lib/llvm/bin/clang++")
    monkeypatch.setenv("PYTHONPATH", "pip-build-env")  # under which the script would not find its package
    program(scripts / "rocm-sdk", f'[ "$*$PYTHONPATH" = "path --root" ] && echo {tmp_path}/devel')
    assert toolchain.find_rocm() == tmp_path / "devel"
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "opt/rocm"))
    assert toolchain.find_rocm() == tmp_path / "opt/rocm"


def test_a_wrong_incomplete_or_old_rocm_path_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(BuildError, match="holds no llvm/bin/clang"):
        toolchain.find_toolchain("hip")
    clang, header = tmp_path / "llvm/bin/clang++", tmp_path / "include/hip/hip_version.h"
    clang.parent.mkdir(parents=True)
    clang.touch(mode=0o755)
    with pytest.raises(BuildError, match="has no HIP headers"):
        toolchain.find_toolchain("hip")
    header.parent.mkdir(parents=True)
    header.write_text("#define HIP_VERSION_MAJOR 6\n#define HIP_VERSION_MINOR 2\n")
    with pytest.raises(BuildError, match=r"is HIP 6\.2"):
        toolchain.find_toolchain("hip")
