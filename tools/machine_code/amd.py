"""The kernels in an AMD object file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tools import BuildError
from tools.amd_code import CodeObject, Line, code_objects
from tools.machine_code.kernel import Instruction, Kernel, dynamic_shared_symbol, round_up, total_shared_bytes


class Limits(NamedTuple):
    lds_per_group: int
    lds_per_unit: int  # a unit is four SIMDs: CDNA's compute unit, or RDNA's workgroup processor
    registers: int  # per lane of a SIMD, accumulation registers included
    register_granule: int
    waves: int  # per SIMD


LIMITS = {
    "gfx90a": Limits(64 << 10, 64 << 10, 512, 8, 8),
    "gfx942": Limits(64 << 10, 64 << 10, 512, 8, 8),
    "gfx950": Limits(160 << 10, 160 << 10, 512, 8, 8),
    "gfx1100": Limits(64 << 10, 128 << 10, 1536, 24, 16),
    "gfx1201": Limits(64 << 10, 128 << 10, 1536, 24, 16),
}
_SIMDS_PER_UNIT = 4


def read_kernels(path: Path) -> Iterator[Kernel]:
    for code in code_objects(path):
        if code.architecture not in LIMITS:
            raise BuildError(f"the audit does not know the limits of {code.architecture}: add them to {__file__}")
        for name in code.kernels:
            yield _kernel(code, name, LIMITS[code.architecture])


def _instruction(line: Line) -> Instruction:
    return Instruction(
        line.address,
        is_matrix=line.text.startswith(("v_mfma", "v_wmma")),
        is_trap=line.text.startswith("s_trap"),
        uses_shared=bool(re.match(r"ds_(read|load)", line.text)),
        branch_target=line.branch_target,
        falls_through=not line.text.startswith(("s_branch", "s_endpgm", "s_setpc")),
    )


def _kernel(code: CodeObject, name: str, limits: Limits) -> Kernel:
    metadata = code.kernels[name]
    instructions = [_instruction(line) for line in code.disassemble(name)]
    declared = code.symbols.get(dynamic_shared_symbol(name))
    dynamic = int.from_bytes(code.loaded[declared.address :][: declared.size], "little") if declared else None
    shared = total_shared_bytes(metadata[".group_segment_fixed_size"], dynamic, instructions)

    registers = metadata[".vgpr_count"]
    waves_per_simd = min(limits.waves, limits.registers // round_up(max(registers, 1), limits.register_granule))
    waves_per_group = -(-metadata[".max_flat_workgroup_size"] // metadata[".wavefront_size"])
    groups = min(waves_per_simd * _SIMDS_PER_UNIT // waves_per_group, limits.lds_per_unit // (shared or 1))
    occupancy = groups * waves_per_group / _SIMDS_PER_UNIT
    spills = metadata[".private_segment_fixed_size"]
    return Kernel(name, code.architecture, registers, spills, shared, limits.lds_per_group, occupancy, instructions)
