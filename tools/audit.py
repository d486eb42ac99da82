"""Prints each kernel's resources, and fails on what would quietly slow it, corrupt it or keep it from launching.

Hopper's kernels are judged mostly by the build's ptxas logs, and the others by their machine code.
"""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools import BuildError
from tools.config.settings import read_settings
from tools.config.toolchain import find_toolchain
from tools.instances import units
from tools.instances.units import source_name
from tools.machine_code import checks, nvidia, wgmma
from tools.native import build_folder, in_place_architectures, object_files

_PROPERTIES = re.compile(
    r"Function properties for (?P<symbol>\S+)\s+"
    r"(?P<stack>\d+) bytes stack frame, (?P<stores>\d+) bytes spill stores, (?P<loads>\d+) bytes spill loads"
    r"(?:\s+ptxas info\s*: Used (?P<registers>\d+) registers)?"
)
# ptxas files some of these under "info", so a compiler flag cannot make them errors.
_SLOWDOWN = re.compile(
    r"^.*(?:wgmma.*serialized|setmaxnreg.*ignored|Potential Performance Loss|warpgroup\.\w+ is injected).*$",
    re.MULTILINE,
)

# Kernels past plain spill a few registers, mostly in their loader threads. An accumulator that spills takes far more.
_FEATURE_SPILL_BYTES = 128


@dataclass(frozen=True)
class Function:
    symbol: str
    registers: int | None  # None for a device function that was not inlined
    stack_bytes: int
    spill_bytes: int


def parse_functions(log: str) -> list[Function]:
    return [
        Function(
            match["symbol"],
            int(match["registers"]) if match["registers"] else None,
            int(match["stack"]),
            max(int(match["stores"]), int(match["loads"])),
        )
        for match in _PROPERTIES.finditer(log)
    ]


def find_faults(log: str, spill_allowance: int) -> list[str]:
    spilling = [f for f in parse_functions(log) if f.spill_bytes > spill_allowance]
    spills = [f"{_readable(f.symbol)} spills {f.spill_bytes} bytes" for f in spilling]
    return spills + [line.strip() for line in _SLOWDOWN.findall(log)]


def audit(objects: list[Path]) -> list[str]:
    """Prints the table and returns the faults. An object with no log is a fault, and so is finding no kernel."""
    faults = []
    kernels = 0
    print(f"{'source':<32} {'registers':>9} {'stack':>6} {'spills':>6}  kernel")
    for path in objects:
        source, log_path = source_name(path), Path(f"{path}.log")
        if not (path.exists() and log_path.exists()):
            faults.append(f"{source}: not compiled")
            continue
        log = log_path.read_text()
        for f in parse_functions(log):
            kernels += 1
            name, resources = units.instance_of(f.symbol, source), f"{f.stack_bytes:>6} {f.spill_bytes:>6}"
            print(f"{name:<32} {f.registers or '-':>9} {resources}  {_readable(f.symbol)}")
        allowance = _FEATURE_SPILL_BYTES if units.has_features(source) or source == "mask_gradient" else 0
        faults += [f"{source}: {fault}" for fault in find_faults(log, allowance)]
    return faults if kernels or faults else ["the logs report no kernel"]


def audit_wgmma(objects: list[Path]) -> list[str]:
    return [
        f"{source_name(path)}: {_readable(symbol)} overwrites a running wgmma's operand at {addresses[0]:#x}"
        for path in objects
        if path.exists() and (units.is_unit(source_name(path)) or source_name(path) == "eight_bit")
        for symbol, lines in nvidia.read_listings(path).items()
        if (addresses := wgmma.overwritten_operands(lines))
    ]


def audit_machine_code(objects: list[Path], only: Sequence[str]) -> list[str]:
    """Prints the table for instances of the portable kernels, from either vendor, and returns the faults."""
    faults = []
    print(checks.HEADER)
    for path in objects:
        faults += checks.check(path, _readable, only) if path.exists() else [f"{source_name(path)}: not compiled"]
    return faults


def audit_build(objects: list[Path], only: Sequence[str] = ("*",)) -> list[str]:
    objects = [path for path in objects if any(units.matches(name, only) for name in units.members(path))]
    hopper = [path for path in objects if "attnmux_hopper.dir" in path.parts and path.name.endswith(".cu.o")]
    if hopper and not any("_gradient" in path.name for path in hopper):  # it then links `cuda`'s
        hopper += [path for path in objects if "_gradient" in path.name]
    portable = [path for path in objects if path not in hopper and checks.head_dim(units.members(path)[0])]
    if not hopper and not portable:
        return ["there is no kernel to audit"]
    faults = audit(hopper) + audit_wgmma(hopper) if hopper else []
    return faults + (audit_machine_code(portable, only) if portable else [])


def _readable(symbol: str) -> str:
    if shutil.which("c++filt") is None:
        return symbol
    name = subprocess.run(["c++filt", "--no-params", symbol], capture_output=True, text=True).stdout.strip()
    return re.sub(r"(?:\w+|\(anonymous namespace\))::", "", name) or symbol


def _audit_release_build(only: Sequence[str]) -> list[str]:
    settings = read_settings(fallback=in_place_architectures())
    folder = build_folder(False, settings.platform)
    if not (folder / "build.ninja").exists():
        raise BuildError("there is no build to audit: run `TORCH_CUDA_ARCH_LIST=9.0 make build`")
    faults = audit_build(object_files(find_toolchain(settings.platform).ninja, folder), only)
    for target in settings.targets:
        if target.library.has_images and settings.platform == "hip":
            for architecture in target.architectures:
                manifest = folder / "aotriton" / architecture / "manifest.json"
                faults += checks.check_images(manifest, only) if manifest.exists() else []  # ONLY compiles none
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.audit", description=__doc__)
    parser.add_argument("objects", nargs="*", type=Path, help="object files; by default those of the release build")
    parser.add_argument("--only", nargs="+", metavar="GLOB", default=["*"], help="just the sources that match")
    arguments = parser.parse_args()
    try:
        objects, only = arguments.objects, arguments.only
        faults = audit_build(objects, only) if objects else _audit_release_build(only)
    except BuildError as error:
        sys.exit(f"attnmux: {error}")
    if faults:
        sys.exit("\n".join(f"attnmux: {fault}" for fault in faults))


if __name__ == "__main__":
    main()
