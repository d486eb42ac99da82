"""Installs a serving engine in an environment of its own, under build/engines, and runs its tests there.

The environment also sees the packages of the Python that runs this, so it needs no second torch.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tools.native import ROOT

TESTS = ROOT / "tests" / "engines"
BUILD = ROOT / "build" / "engines"
# Servers stay on loopback and report to nobody. On the CPU, Triton's kernels run in its interpreter.
VARIABLES = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


def install(engine: str) -> Path:
    """Returns the environment's Python. `engine.txt` lists what would bring a GPU's libraries with its dependencies."""
    lists = [TESTS / f"{engine}_backend" / "requirements" / name for name in ("imports.txt", "engine.txt")]
    folder = BUILD / engine
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    wanted = "\n".join([sys.executable, *(each.read_text() for each in lists)])
    if not (stamp.exists() and stamp.read_text() == wanted):
        venv.create(folder, clear=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        pip = [str(python), "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([*pip, "--requirement", str(lists[0])], check=True)
        subprocess.run([*pip, "--no-deps", "--requirement", str(lists[1])], check=True)
        stamp.write_text(wanted)
    return python


def environment(engine: str, gpu: bool) -> dict[str, str]:
    paths = [ROOT, TESTS / "common", TESTS / f"{engine}_backend" / "stand_ins", os.environ.get("PYTHONPATH")]
    variables = os.environ | VARIABLES
    variables |= {"ATTNMUX_TESTED_ENGINE": engine, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    variables |= {"VLLM_CACHE_ROOT": str(BUILD / engine / "cache")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # each of an engine's processes would compile all its imports
    if not gpu:
        return variables | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    if engine == "vllm":
        del variables["TRITON_INTERPRET"]
    return variables | {"ATTNMUX_REQUIRE_GPU": "1"}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tests.engines.run",
        description=__doc__,
        epilog="Other arguments go to pytest, or to the script.",
        allow_abbrev=False,
    )
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("--gpu", action="store_true", help="run the GPU's tests, and not the CPU's")
    parser.add_argument("--script", type=Path, help="run this file in the engine's environment, and no tests")
    arguments, others = parser.parse_known_args()
    tests = ["-m", "pytest", TESTS / f"{arguments.engine}_backend", *(["-m", "gpu"] if arguments.gpu else [])]
    command = [install(arguments.engine), *([arguments.script.resolve()] if arguments.script else tests), *others]
    sys.exit(subprocess.run(command, cwd=ROOT, env=environment(arguments.engine, arguments.gpu)).returncode)


if __name__ == "__main__":
    main()
