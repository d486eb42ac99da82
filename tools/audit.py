"""Prints each kernel's registers from the build's ptxas logs, and fails on what would quietly slow it."""

import argparse
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tools import BuildError
from tools.native import build_folder, object_files, source_name
from tools.toolchain import find_toolchain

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


def find_faults(log: str) -> list[str]:
    spills = [f"{_readable(f.symbol)} spills {f.spill_bytes} bytes" for f in parse_functions(log) if f.spill_bytes]
    return spills + [line.strip() for line in _SLOWDOWN.findall(log)]


def audit(objects: list[Path]) -> list[str]:
    """Prints the table and returns the faults. An object with no log is a fault, and so is finding no kernel."""
    faults = []
    kernels = 0
    print(f"{'source':<28} {'registers':>9} {'stack':>6} {'spills':>6}  kernel")
    for path in objects:
        source, log_path = source_name(path), Path(f"{path}.log")
        if not (path.exists() and log_path.exists()):
            faults.append(f"{source}: not compiled")
            continue
        log = log_path.read_text()
        for f in parse_functions(log):
            kernels += 1
            print(f"{source:<28} {f.registers or '-':>9} {f.stack_bytes:>6} {f.spill_bytes:>6}  {_readable(f.symbol)}")
        faults += [f"{source}: {fault}" for fault in find_faults(log)]
    return faults if kernels or faults else ["the logs report no kernel"]


def _readable(symbol: str) -> str:
    if shutil.which("c++filt") is None:
        return symbol
    name = subprocess.run(["c++filt", "--no-params", symbol], capture_output=True, text=True).stdout.strip()
    return re.sub(r"(?:\w+|\(anonymous namespace\))::", "", name) or symbol


def main() -> None:
    argparse.ArgumentParser(prog="python -m tools.audit", description=__doc__).parse_args()
    folder = build_folder(debug=False)
    try:
        if not (folder / "build.ninja").exists():
            raise BuildError("there is no build to audit: run `TORCH_CUDA_ARCH_LIST=9.0 make build`")
        objects = object_files(find_toolchain().ninja, folder)
    except BuildError as error:
        sys.exit(f"attnmux: {error}")
    if faults := audit([path for path in objects if path.name.endswith(".cu.o")]):
        sys.exit("\n".join(f"attnmux: {fault}" for fault in faults))


if __name__ == "__main__":
    main()
