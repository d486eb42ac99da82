"""The kernels in an AMD object file."""

import re
from collections.abc import Iterator
from pathlib import Path

from tools import BuildError
from tools.machine_code.amd_code import CodeObject, Line, code_objects
from tools.machine_code.kernel import Instruction, Kernel, dynamic_shared_symbol, round_up, total_shared_bytes
from tools.targets import GPUS, Gpu

_SIMDS_PER_UNIT = 4


def read_kernels(path: Path) -> Iterator[Kernel]:
    for code in code_objects(path):
        if code.architecture not in GPUS:
            raise BuildError(f"the audit does not know the limits of {code.architecture}: add them to tools/targets.py")
        for name in code.kernels:
            yield _kernel(code, name, GPUS[code.architecture])


def _instruction(line: Line) -> Instruction:
    return Instruction(
        line.address,
        is_matrix=line.text.startswith(("v_mfma", "v_wmma")),
        is_trap=line.text.startswith("s_trap"),
        uses_shared=bool(re.match(r"ds_(read|load)", line.text)),
        branch_target=line.branch_target,
        falls_through=not line.text.startswith(("s_branch", "s_endpgm", "s_setpc")),
    )


def _kernel(code: CodeObject, name: str, gpu: Gpu) -> Kernel:
    metadata = code.kernels[name]
    instructions = [_instruction(line) for line in code.disassemble(name)]
    declared = code.symbols.get(dynamic_shared_symbol(name))
    dynamic = int.from_bytes(code.loaded[declared.address :][: declared.size], "little") if declared else None
    shared = total_shared_bytes(metadata[".group_segment_fixed_size"], dynamic, instructions)

    registers = metadata[".vgpr_count"]
    waves_per_simd = min(gpu.warps, gpu.registers // round_up(max(registers, 1), gpu.register_granule))
    waves_per_group = -(-metadata[".max_flat_workgroup_size"] // metadata[".wavefront_size"])
    groups = min(waves_per_simd * _SIMDS_PER_UNIT // waves_per_group, gpu.multiprocessor_shared_bytes // (shared or 1))
    occupancy = groups * waves_per_group / _SIMDS_PER_UNIT
    spills = metadata[".private_segment_fixed_size"]
    return Kernel(name, code.architecture, registers, spills, shared, gpu.block_shared_bytes, occupancy, instructions)
