"""A compiled kernel, and the search for its main loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import networkx

# A kernel with dynamic shared memory states its size in a static variable of this name, as machine code does not.
DYNAMIC_SHARED = "dynamic_shared_bytes"


class Instruction(NamedTuple):
    address: int
    is_matrix: bool
    is_trap: bool
    uses_shared: bool
    branch_target: int | None
    falls_through: bool
    is_illegal: bool = False


class Loop(NamedTuple):
    instructions: int
    matrix_instructions: int


@dataclass(frozen=True)
class Kernel:
    symbol: str
    architecture: str
    registers: int
    spill_bytes: int  # private memory per thread, be it spilled registers or an array that did not stay in them
    shared_bytes: int | None  # None if it uses shared memory and does not say how much
    shared_limit: int
    occupancy: float  # waves or warps on each SIMD or scheduler
    instructions: list[Instruction]

    @property
    def is_placeholder(self) -> bool:
        """Every architecture compiles every tile table's kernels, and those meant for another one only trap."""
        return len(self.instructions) < 32 and any(instruction.is_trap for instruction in self.instructions)


def dynamic_shared_symbol(kernel_symbol: str) -> str:
    """The mangled name of a kernel's `DYNAMIC_SHARED`."""
    scope = kernel_symbol[2:] if kernel_symbol.startswith("_Z") else f"{len(kernel_symbol)}{kernel_symbol}"
    return f"_ZZ{scope}E{len(DYNAMIC_SHARED)}{DYNAMIC_SHARED}"


def total_shared_bytes(static: int, dynamic: int | None, instructions: list[Instruction]) -> int | None:
    if dynamic is None and not static and any(instruction.uses_shared for instruction in instructions):
        return None
    return static + (dynamic or 0)


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def main_loop(instructions: list[Instruction]) -> Loop | None:
    """Of the innermost loops with matrix instructions, the one with the most; the shortest if several tie."""
    blocks = _basic_blocks(instructions)
    flow = networkx.DiGraph()
    for (start, block), following in zip(blocks.items(), [*blocks, None][1:], strict=True):
        if following is not None and block[-1].falls_through:
            flow.add_edge(start, following)
        if block[-1].branch_target is not None:
            flow.add_edge(start, block[-1].branch_target)
    matrix = {start: count for start, block in blocks.items() if (count := sum(each.is_matrix for each in block))}
    loops = [
        Loop(sum(len(blocks[start]) for start in body), sum(matrix.get(start, 0) for start in body))
        for body in _innermost_loops(flow, set(matrix))
    ]
    return max(loops, key=lambda loop: (loop.matrix_instructions, -loop.instructions), default=None)


def _basic_blocks(instructions: list[Instruction]) -> dict[int, list[Instruction]]:
    """By its first address, each run of instructions that is entered only at its start and left only at its end."""
    targets = {instruction.branch_target for instruction in instructions}
    blocks: dict[int, list[Instruction]] = {}
    block: list[Instruction] = []
    for instruction in instructions:
        if (
            not block
            or instruction.address in targets
            or block[-1].branch_target is not None
            or not block[-1].falls_through
        ):
            block = blocks[instruction.address] = []
        block.append(instruction)
    return blocks


def _innermost_loops(flow: networkx.DiGraph, wanted: set[int]) -> Iterator[set[int]]:
    # Cycles, not backward branches: compilers put rare blocks after the end, and those jump back without looping.
    for body in networkx.strongly_connected_components(flow):
        if body & wanted and (len(body) > 1 or flow.has_edge(*body, *body)):
            entries = [address for address in body if not body.issuperset(flow.predecessors(address))] or [min(body)]
            inside = flow.subgraph(body).copy()
            inside.remove_edges_from(list(inside.in_edges(entries)))
            yield from list(_innermost_loops(inside, wanted)) or [body]
