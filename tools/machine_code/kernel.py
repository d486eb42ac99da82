"""A compiled kernel, and the search for its main loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import networkx

# A kernel with dynamic shared memory states its size in a static variable of this name, as machine code does not.
DYNAMIC_SHARED = "dynamic_shared_bytes"


class Cycles(NamedTuple):
    """For which an instruction keeps a SIMD's matrix unit, its vector port and its share of LDS busy."""

    matrix: float = 0
    port: float = 0
    lds: float = 0


class Instruction(NamedTuple):
    address: int
    is_matrix: bool
    is_trap: bool
    uses_shared: bool
    branch_target: int | None
    falls_through: bool
    is_illegal: bool = False
    jumps_with_lanes: bool | None = None  # for a branch on whether any lane is on: whether it is then taken
    cycles: Cycles = Cycles()  # on AMD


class Loop(NamedTuple):
    instructions: int
    matrix_instructions: int
    turn: list[Instruction]  # its shortest way round that runs every MMA, and so needs no mask

    @property
    def loads(self) -> tuple[float, float] | None:
        """The cycles of the vector port and of LDS in a turn, over the matrix unit's. Above 1, that unit binds."""
        matrix, port, lds = map(sum, zip(*(each.cycles for each in self.turn), strict=True))
        return (port / matrix, lds / matrix) if matrix else None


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
    hazards: tuple[str, ...] = ()  # known ways in which its compiler has got it wrong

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

    def size(body: set[int]) -> tuple[int, int]:
        return sum(len(blocks[start]) for start in body), sum(matrix.get(start, 0) for start in body)

    body = max(_innermost_loops(flow, set(matrix)), key=lambda body: (size(body)[1], -size(body)[0]), default=None)
    return None if body is None else Loop(*size(body), _plain_turn(flow, body, blocks))


def _plain_turn(flow: networkx.DiGraph, body: set[int], blocks: dict[int, list[Instruction]]) -> list[Instruction]:
    """Of the ways round with the most MMAs, the shortest one on which some lanes are always on."""
    header, end = min(_entries(flow, body)), -1
    ways = networkx.DiGraph((a, end if b == header else b) for a, b in flow.subgraph(body).edges)
    order = list(networkx.dfs_postorder_nodes(ways, header))
    best: dict[int, tuple[tuple[int, int, int], list[Instruction]]] = {end: ((0, 0, 0), [])}
    for start in order:  # an inner loop's way back leads to a block that is not yet known, and is left out
        onward = []
        for following in filter(best.__contains__, ways[start]):
            (negative_mmas, idle_branches, length), rest = best[following]
            block, last = blocks[start], blocks[start][-1]
            jumps = last.branch_target == (header if following == end else following)
            negative_mmas -= sum(each.is_matrix for each in block)
            idle_branches += last.jumps_with_lanes not in (None, jumps)
            onward.append(((negative_mmas, idle_branches, length + len(block)), block + rest))
        if onward:
            best[start] = min(onward, key=lambda way: way[0])
    return best[header][1]


def _entries(flow: networkx.DiGraph, body: set[int]) -> list[int]:
    return [address for address in body if not body.issuperset(flow.predecessors(address))] or [min(body)]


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
            inside = flow.subgraph(body).copy()
            inside.remove_edges_from(list(inside.in_edges(_entries(flow, body))))
            yield from list(_innermost_loops(inside, wanted)) or [body]
