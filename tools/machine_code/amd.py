"""The kernels in an AMD object file or image."""

import re
from collections.abc import Iterator
from pathlib import Path

from tools import BuildError
from tools.machine_code.amd_code import CodeObject, Line, code_objects
from tools.machine_code.amd_cycles import cycles_of
from tools.machine_code.kernel import Instruction, Kernel, dynamic_shared_symbol, round_up, total_shared_bytes
from tools.targets import GPUS, Gpu

_SIMDS_PER_UNIT = 4


def read_kernels(path: Path) -> Iterator[Kernel]:
    for code in code_objects(path):
        if code.architecture not in GPUS:
            raise BuildError(f"the audit does not know the limits of {code.architecture}: add them to tools/targets.py")
        for name in code.kernels:
            declared = code.symbols.get(dynamic_shared_symbol(name))
            dynamic = int.from_bytes(code.loaded[declared.address :][: declared.size], "little") if declared else None
            yield read_kernel(code, name, dynamic)


def _instruction(line: Line, gpu: Gpu) -> Instruction:
    mnemonic = line.text.partition(" ")[0]
    return Instruction(
        line.address,
        is_matrix=line.text.startswith(("v_mfma", "v_wmma")),
        is_trap=line.text.startswith("s_trap"),
        uses_shared=bool(re.match(r"ds_(read|load)", line.text)),
        branch_target=line.branch_target,
        falls_through=not line.text.startswith(("s_branch", "s_endpgm", "s_setpc")),
        jumps_with_lanes={"s_cbranch_execz": False, "s_cbranch_execnz": True}.get(mnemonic),
        cycles=cycles_of(mnemonic, gpu),
    )


def unawaited_write_backs(lines: list[Line]) -> list[int]:
    """The write-backs of L2 that an atomic or a store may overtake, because LLVM has dropped the wait after them."""
    addresses, pending = [], None
    for line in lines:
        if line.text.startswith("buffer_wbl2"):
            pending = line.address
        elif line.text.startswith("s_waitcnt") and "vmcnt(0)" in line.text:
            pending = None
        elif pending is not None and re.match(r"(global|flat|buffer)_(atomic|store)", line.text):
            addresses.append(pending)
            pending = None
    return addresses


def read_kernel(code: CodeObject, name: str, dynamic_shared_bytes: int | None) -> Kernel:
    metadata, gpu, lines = code.kernels[name], GPUS[code.architecture], code.disassemble(name)
    instructions = [_instruction(line, gpu) for line in lines]
    shared = total_shared_bytes(metadata[".group_segment_fixed_size"], dynamic_shared_bytes, instructions)

    registers = metadata[".vgpr_count"]
    waves_per_simd = min(gpu.warps, gpu.registers // round_up(max(registers, 1), gpu.register_granule))
    waves_per_group = -(-metadata[".max_flat_workgroup_size"] // metadata[".wavefront_size"])
    groups = min(waves_per_simd * _SIMDS_PER_UNIT // waves_per_group, gpu.multiprocessor_shared_bytes // (shared or 1))
    occupancy = groups * waves_per_group / _SIMDS_PER_UNIT
    spills = metadata[".private_segment_fixed_size"]
    hazards = [f"does not wait for its write-back at {address:#x}" for address in unawaited_write_backs(lines)]
    resources = registers, spills, shared, gpu.block_shared_bytes, occupancy
    return Kernel(name, code.architecture, *resources, instructions, tuple(hazards))
