"""Finds writes to the register operand of a wgmma that may still be running. ptxas 13 emits such code unasked."""

import re

from tools.machine_code.nvidia import Line, describe

_REGISTER_OPERAND = re.compile(r"R\d+, R(\d+)")  # after the accumulator; it is four registers
_DESTINATION = re.compile(r"(?:P\w, )?R(\d+)")
_WITHOUT_DESTINATION = ("BAR", "BRX", "NANOSLEEP", "WARPSYNC")  # whose first operand may be a register
_MOST_GROUPS = 8  # that one wait can leave running

# The registers that each committed group of MMAs reads, oldest first, and then the group that is still open.
_Running = tuple[frozenset[int], ...]


def overwritten_operands(lines: list[Line]) -> list[int]:
    """The addresses of such writes, on any path through the kernel."""
    instructions = [describe(line) for line in lines]
    index_at = {instruction.address: index for index, instruction in enumerate(instructions)}
    pending: list[tuple[int, _Running]] = [(0, (frozenset(),))]
    seen, faults = set(), set()
    while pending:
        index, running = state = pending.pop()
        if state in seen or index == len(lines):
            continue
        seen.add(state)
        line, instruction = lines[index], instructions[index]
        if any(running) and any(_destination(line) in group for group in running):
            faults.add(instruction.address)
        running = _after(line, running)
        if instruction.falls_through:
            pending.append((index + 1, running))
        if instruction.branch_target is not None:
            pending.append((index_at[instruction.branch_target], running))
    return sorted(faults)


def _destination(line: Line) -> int | None:
    match = _DESTINATION.match(line.operands)
    return int(match[1]) if match and line.name not in _WITHOUT_DESTINATION else None


def _after(line: Line, running: _Running) -> _Running:
    *committed, last = running
    if line.name in ("HGMMA", "QGMMA", "IGMMA"):
        if operand := _REGISTER_OPERAND.match(line.operands):
            last |= {int(operand[1]) + offset for offset in range(4)}
        if "gsb0" in line.operands:
            committed, last = [*committed, last][-_MOST_GROUPS:], frozenset()
    elif line.name == "WARPGROUP" and "DEPBAR" in line.suffixes:
        still_running = int(line.operands.split()[-1], 16)
        committed = committed[-still_running:] if still_running else []
    return (*committed, last)
