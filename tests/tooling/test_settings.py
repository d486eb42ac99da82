import ctypes

import pytest

from tools import BuildError, settings, toolchain


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    for name in ("TORCH_CUDA_ARCH_LIST", "ATTNMUX_DEBUG", "MAX_JOBS", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)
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
    return {target.library.name: target.architectures for target in settings.read_settings(fallback).targets}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((spelling, [90]) for spelling in ("9.0", "9.0a", "90", "sm_90", "sm_90a", "9.0+PTX", "Hopper", "All")),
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
    assert "no GPU is visible and TORCH_CUDA_ARCH_LIST is not set" in result.notes[0]


def test_visible_gpus_are_built_for_and_others_skipped_with_a_note(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver([(7, 5), (9, 0), (9, 0)]))
    assert built() == {"hopper": ("sm_90a",)}
    assert settings.read_settings().notes == ("skipping sm_75: there are no kernels for it",)


def test_the_list_comes_before_the_gpus_and_the_gpus_before_the_fallback(monkeypatch):
    assert built(fallback=[90]) == {"hopper": ("sm_90a",)}
    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver([(7, 5)]))
    assert built(fallback=[90]) == {}
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert built() == {"hopper": ("sm_90a",)}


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
