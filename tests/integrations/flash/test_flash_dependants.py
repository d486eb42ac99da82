"""The real ring-flash-attn, yunchang and diffusers, on gloo. The checks are in dependants_worker.py."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PACKAGES = ("yunchang", "ring_flash_attn", "diffusers")
FOUND = [name for name in PACKAGES if importlib.util.find_spec(name)]


@functools.cache
def torchrun():
    paths = [str(ROOT), str(ROOT / "tests/helpers"), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher, str(Path(__file__).with_name("dependants_worker.py")), *FOUND]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("package", PACKAGES)
def test_results_are_exact_attention(package):
    if package not in FOUND:
        pytest.skip(f"needs {package}")
    assert f"{package} passed" in torchrun().stdout.splitlines(), torchrun().stderr[-6000:]
