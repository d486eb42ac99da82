"""The kernels in an NVIDIA object file."""

import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tools import BuildError
from tools.machine_code.kernel import Instruction, Kernel, dynamic_shared_symbol, round_up, total_shared_bytes
from tools.targets import GPUS


class Line(NamedTuple):
    address: str
    guard: str
    name: str
    suffixes: str
    operands: str


_RESERVED_SHARED = 1024  # that each block takes from its multiprocessor, on top of its own
_SCHEDULERS = 4
_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z0-9_]+)(\S*)\s*([^;]*);", re.MULTILINE)


def _cuobjdump(*arguments: str | Path, folder: str | None = None) -> str:
    """It runs nvdisasm from PATH. NVIDIA's Python packages keep both off it."""
    path = os.pathsep.join([*(f"{entry}/nvidia/cu13/bin" for entry in sys.path), *os.get_exec_path()])
    if not all(shutil.which(program, path=path) for program in ("cuobjdump", "nvdisasm")):
        raise BuildError("cuobjdump or nvdisasm not found: `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`")
    return subprocess.check_output(["cuobjdump", *arguments], text=True, cwd=folder, env={**os.environ, "PATH": path})


def read_listings(path: Path) -> dict[str, list[Line]]:
    """The machine code of each kernel, by its symbol."""
    return parse_listings(_cuobjdump("-sass", path))


def parse_listings(text: str) -> dict[str, list[Line]]:
    parts = re.split(r"Function : (\S+)", text)[1:]
    return {
        symbol: [Line(*row) for row in _INSTRUCTION.findall(listing)]
        for symbol, listing in zip(parts[::2], parts[1::2], strict=True)
    }


def read_kernels(path: Path) -> Iterator[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        _cuobjdump("-xelf", "all", path.absolute(), folder=folder)
        for cubin in sorted(Path(folder).iterdir()):
            yield from _read_cubin(cubin)


def describe(line: Line) -> Instruction:
    address, guard, name, suffixes, operands = line
    is_conditional = bool(guard) or "," in operands or ".DIV" in suffixes
    return Instruction(
        int(address, 16),
        is_matrix=name.endswith("MMA"),
        is_trap=name == "BPT",
        uses_shared=name in ("LDS", "LDSM"),
        branch_target=int(operands.split()[-1], 16) if name == "BRA" else None,
        falls_through=is_conditional or name not in ("BRA", "EXIT", "RET"),
        # A descriptor is a pair of registers. ptxas 13 gives some copies with a cache hint an odd one, which traps.
        is_illegal=re.search(r"desc\[UR\d*[13579]\]", operands) is not None,
    )


def _declared_value(cubin: Path, symbol: str) -> int | None:
    def readelf(flag: str) -> str:
        return subprocess.run(["readelf", "-W", flag, cubin], capture_output=True, text=True, check=True).stdout

    entry = re.search(rf"^ *\d+: (\w+) +(\d+) OBJECT .* (\d+) {re.escape(symbol)}$", readelf("-s"), re.MULTILINE)
    if entry is None:
        return None
    (section_offset,) = re.findall(rf"\[ *{entry[3]}\] \S+ +\S+ +\w+ (\w+)", readelf("-S"))
    return int.from_bytes(cubin.read_bytes()[int(section_offset, 16) + int(entry[1], 16) :][: int(entry[2])], "little")


def _read_cubin(cubin: Path) -> Iterator[Kernel]:
    text = _cuobjdump("-sass", cubin)
    if not (listings := parse_listings(text)):
        return
    architecture, capability = re.findall(r"code for (sm_(\d+)\w*)", text)[0]
    if (gpu := GPUS.get(f"sm_{capability}")) is None:
        raise BuildError(f"the audit does not know the limits of {architecture}: add them to tools/targets.py")
    attributes = _cuobjdump("-elf", cubin)
    for symbol, *numbers in _USAGE.findall(_cuobjdump("-res-usage", cubin)):
        registers, stack, static = map(int, numbers)
        instructions = [describe(line) for line in listings[symbol]]
        if int(capability) >= 90:  # these count the reserved bytes as static
            static = max(0, static - _RESERVED_SHARED)
        shared = total_shared_bytes(static, _declared_value(cubin, dynamic_shared_symbol(symbol)), instructions)

        warps_per_block = -(-_most_threads(attributes, symbol) // gpu.warp_size)
        warps = min(gpu.warps, gpu.registers // round_up(registers, gpu.register_granule)) * _SCHEDULERS
        blocks = min(warps // warps_per_block, gpu.multiprocessor_shared_bytes // ((shared or 0) + _RESERVED_SHARED))
        occupancy = blocks * warps_per_block / _SCHEDULERS
        yield Kernel(symbol, architecture, registers, stack, shared, gpu.block_shared_bytes, occupancy, instructions)


def _most_threads(attributes: str, symbol: str) -> int:
    """The kernel's `__launch_bounds__`; one warp if it has none."""
    section = attributes.partition(f"\n.nv.info.{symbol}\n")[2].partition("\n.nv.")[0]
    bounds = re.search(r"EIATTR_MAX_THREADS\s+Format:\s+\S+\s+Value:\s+(\w+) (\w+) (\w+)", section)
    return math.prod(int(size, 16) for size in bounds.groups()) if bounds else 32
