"""Builds a wheel from scratch for each slim flag, and prints its time and size as a row of docs/build.md's table.

Each row adds its flag to the settings in the environment, so set TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH.
"""

import argparse
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tools import BuildError
from tools.config.settings import Settings, read_settings
from tools.config.slim import FEATURES
from tools.native import ROOT


class Measurement(NamedTuple):
    wheel: Path
    seconds: float
    cpu_seconds: float  # which, unlike `seconds`, hardly depends on the machine's load


def _build(kind: str, source: Path, folder: Path, variables: Mapping[str, str]) -> None:
    code = f"import sys, setuptools.build_meta as backend; backend.build_{kind}(sys.argv.pop())"
    command, environment = [sys.executable, "-c", code, str(folder)], {**os.environ, **variables}
    result = subprocess.run(command, cwd=source, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode:
        raise BuildError(f"building the {kind} failed:\n{result.stdout.decode(errors='replace')}")


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def build_wheel(variables: Mapping[str, str], folder: Path) -> Measurement:
    """Builds in the empty `folder` from the sdist, so that no earlier build helps."""
    _build("sdist", ROOT, folder, variables)
    (sdist,) = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    start, cpu_start = time.monotonic(), _cpu_seconds()
    _build("wheel", folder / sdist.name.removesuffix(".tar.gz"), folder, variables)
    (wheel,) = folder.glob("*.whl")
    return Measurement(wheel, time.monotonic() - start, _cpu_seconds() - cpu_start)


def _every_flag(settings: Settings) -> list[str]:
    backends = [f"ATTNMUX_BACKENDS={target.library.name}" for target in settings.targets]
    disabled = [f"ATTNMUX_DISABLE={name}" for name in (*FEATURES, "all")]
    slimmest = [f"ATTNMUX_DISABLE=all ATTNMUX_HEAD_DIMS=128 {backend}" for backend in backends]
    return ["", *disabled, "ATTNMUX_HEAD_DIMS=128", *backends, *slimmest]


def _variables(row: str) -> dict[str, str]:
    variables = {}
    for word in row.split():
        name, equals, value = word.partition("=")
        if not equals:
            raise BuildError(f"a row holds {word!r}; expected settings such as ATTNMUX_DISABLE=backward")
        # A row's features add to those that the environment disables.
        variables[name] = f"{os.environ.get(name, '')},{value}" if name == "ATTNMUX_DISABLE" else value
    return variables


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.measure_build", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help="such as 'ATTNMUX_DISABLE=fp16 ATTNMUX_HEAD_DIMS=64'; default: each flag"
    )
    rows = parser.parse_args().rows
    try:
        settings = read_settings()
        if not settings.targets:
            raise BuildError("nothing to measure: set TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH")
        builds = {row: _variables(row) for row in rows or _every_flag(settings)}
        print("| Settings | Time (s) | CPU time (s) | Wheel (MB) |\n|---|---|---|---|", flush=True)
        for row, variables in builds.items():
            with tempfile.TemporaryDirectory() as folder:
                wheel, seconds, cpu_seconds = build_wheel(variables, Path(folder))
                label, megabytes = f"`{row}`" if row else "none", wheel.stat().st_size / 1e6
            print(f"| {label} | {seconds:.0f} | {cpu_seconds:.0f} | {megabytes:.2f} |", flush=True)
    except BuildError as error:
        sys.exit(f"attnmux: {error}")


if __name__ == "__main__":
    main()
