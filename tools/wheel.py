"""Builds one vendor's manylinux wheel, with every target in it, from the sdist into dist/VENDOR."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tools import BuildError
from tools.machine_code import abi
from tools.measure_build import build_wheel
from tools.native import ROOT
from tools.targets import supported_architectures

_SETTINGS = {
    "cuda": {"USE_ROCM": "0", "TORCH_CUDA_ARCH_LIST": "All"},
    "rocm": {"USE_ROCM": "1", "PYTORCH_ROCM_ARCH": ";".join(supported_architectures("hip"))},
}
_FROM_TORCH = ("libtorch_cpu.so", "libamdhip64.so*")  # which it has loaded already, and the wheel must not copy


def make_manylinux(wheel: Path, output: Path) -> Path:
    """Checks a wheel's libraries, and writes it into `output` under the oldest manylinux tag that they allow."""
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(wheel) as archive:
        scratch = Path(name)
        libraries = [Path(archive.extract(each, scratch)) for each in archive.namelist() if each.endswith(".so")]
        if faults := [fault for library in libraries for fault in abi.find_faults(library)]:
            raise BuildError("; ".join(faults))
        excluded = [f"--exclude={each}" for each in _FROM_TORCH]
        command = [sys.executable, "-m", "auditwheel", "repair", *excluded, f"--wheel-dir={scratch}", str(wheel)]
        if subprocess.run(command).returncode:
            raise BuildError("auditwheel failed; its output is above")
        (repaired,) = scratch.glob("*.whl")
        output.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(repaired, output))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.wheel", description=__doc__)
    parser.add_argument("vendor", choices=_SETTINGS)
    vendor = parser.parse_args().vendor
    print("attnmux: building every target, which prints nothing until it ends", file=sys.stderr, flush=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            print(make_manylinux(build_wheel(_SETTINGS[vendor], Path(folder)).wheel, ROOT / "dist" / vendor))
    except BuildError as error:
        sys.exit(f"attnmux: {error}")


if __name__ == "__main__":
    main()
