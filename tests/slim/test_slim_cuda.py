"""The slimmest wheel for an H100, built from the sdist. Its kernels cannot run here, but its library loads."""

import os
import subprocess
import sys
import zipfile

import pytest
from slim_calls import assert_refused_and_served_by_another, call_needing

import attnmux
from tools import measure_build
from tools.config import slim
from tools.machine_code import abi

pytestmark = pytest.mark.slim
SETTINGS = {
    "USE_ROCM": "0",
    "TORCH_CUDA_ARCH_LIST": "9.0",
    "ATTNMUX_DISABLE": "all",
    "ATTNMUX_HEAD_DIMS": "64",
    "ATTNMUX_BACKENDS": "hopper",
}


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    measurement = measure_build.build_wheel(SETTINGS, tmp_path_factory.mktemp("slim-cuda"))
    print(measurement)
    return measurement.wheel


@pytest.fixture(scope="session")
def site(wheel):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(wheel.parent / "site")
    return wheel.parent / "site"


def test_the_wheel_is_small_and_fits_any_python_and_torch(wheel, site):
    assert "-py3-none-linux_" in wheel.name
    assert wheel.stat().st_size <= 2_000_000
    assert sorted(path.name for path in (site / "attnmux/lib").iterdir()) == ["build_info.json", "libattnmux_hopper.so"]
    assert abi.find_faults(site / "attnmux/lib/libattnmux_hopper.so") == []


def test_the_wheel_works_outside_the_checkout(site):
    command, environment = [sys.executable, "-m", "attnmux", "doctor"], os.environ | {"PYTHONPATH": str(site)}
    report = subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True, check=True).stdout
    assert "hopper: sm_90a; bfloat16; head dims up to 64; without backward, alibi" in report
    assert "was left out of the build by ATTNMUX_BACKENDS=hopper" in report


def test_a_plain_call_is_accepted(site, install):
    install("sm_90", site / "attnmux/lib")
    assert attnmux.explain(**call_needing(None), is_causal=True).backend == "hopper"


@pytest.mark.parametrize(
    "feature", [name for name in slim.FEATURES if name not in ("paged", "fp8", "mla", "jvp", "8bit")]
)
def test_a_removed_feature_is_refused_by_its_flag_and_falls_back(site, install, feature):
    install("sm_90", site / "attnmux/lib")
    assert_refused_and_served_by_another("hopper", feature, "ATTNMUX_DISABLE=all")
