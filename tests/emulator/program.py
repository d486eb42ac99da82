"""A code object as basic blocks of steps, each decoded when a wave first reaches it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.emulator.faults import Fault, Unsupported
from tests.emulator.instructions import crosslane, lds_access, matrix, memory_access, scalar, vector  # noqa: F401 (they register instructions)
from tests.emulator.instructions.decode import Instruction, build_step, has_effect
from tests.emulator.instructions.operands import reader, writer
from tests.emulator.state.waves import EXEC, VCC
from tests.emulator.targets import TARGETS

_CONDITIONS = {
    "s_branch": lambda w: True,
    "s_cbranch_scc0": lambda w: ~w.scc[:, 0],
    "s_cbranch_scc1": lambda w: w.scc[:, 0],
    "s_cbranch_vccz": lambda w: ~w.mask(VCC).any(1),
    "s_cbranch_vccnz": lambda w: w.mask(VCC).any(1),
    "s_cbranch_execz": lambda w: ~w.mask(EXEC).any(1),
    "s_cbranch_execnz": lambda w: w.mask(EXEC).any(1),
}
_EVENTS = {"s_endpgm": "end", "s_barrier": "barrier", "s_barrier_wait": "barrier", "s_sleep": "sleep"}
# On gfx11 the compiler follows s_trap with a sequence that signals the host and halts.
_REST_OF_TRAP = ("(MSG_RTN_GET_DOORBELL)", "(MSG_INTERRUPT)", "s_sethalt 5")


class Block(NamedTuple):
    steps: list  # of (line, step)
    length: int  # in instructions, those without effect included
    next_address: Callable  # of the waves, giving one address or one for each wave
    event: str | None  # "end", "barrier" or "sleep"


def _trap(w):
    raise Fault("the kernel trapped")


class Program:
    def __init__(self, code):
        if code.architecture not in TARGETS:
            raise Unsupported(f"{code.architecture} is not one of {', '.join(TARGETS)}")
        self.code, self.target = code, TARGETS[code.architecture]
        self.image = np.frombuffer(code.loaded, np.uint8)
        self._lines, self._branch_targets, self._blocks = {}, set(), {}

    def _line(self, address):
        if address not in self._lines:
            for name, symbol in self.code.symbols.items():
                if 0 <= address - symbol.address < symbol.size:
                    lines = self.code.disassemble(name)
                    self._lines.update((line.address, line) for line in lines)
                    self._branch_targets.update(line.branch_target for line in lines)
            if address not in self._lines:
                raise Fault(f"a jump to {address:#x}, where no instruction starts")
        return self._lines[address]

    def block(self, start):
        if start not in self._blocks:
            self._blocks[start] = self._decode_block(start)
        return self._blocks[start]

    def _decode_block(self, address):
        steps, length = [], 0
        while True:
            line = self._line(address)
            address, length = address + line.size, length + 1
            try:
                step, jump, event = self.decode(line)
            except Unsupported as error:
                raise Unsupported(f"{error}: `{line.text}` at {line.address:#x}") from None
            if step:
                steps.append((line, step))
            # Ending at a branch target lets the waves that skipped ahead be joined there.
            if jump or event or address in self._branch_targets:
                return Block(steps, length, jump or (lambda w, following=address: following), event)

    def decode(self, line):
        """An instruction's step, its jump and its event; each may be None."""
        name, following = line.text.split()[0], line.address + line.size
        if name in _EVENTS:
            return None, None, _EVENTS[name]
        if name in _CONDITIONS:
            condition, destination = _CONDITIONS[name], line.branch_target
            return None, lambda w: np.where(condition(w), destination, following), None
        if line.text.startswith("s_trap") or line.text.endswith(_REST_OF_TRAP):
            return _trap, None, "end"
        if name in ("s_getpc_b64", "s_setpc_b64", "s_swappc_b64"):
            return *self._decode_call(name, Instruction(line.text, self.target).operands, following), None
        return _step(line.text, self.target), None, None

    def _decode_call(self, name, operands, following):
        base = self.image.ctypes.data
        write, read = writer(operands[0], "b64"), reader(operands[-1], "i64")
        return_address = np.full((1, 1), base + following, np.uint64)
        if name == "s_getpc_b64":
            return lambda w: write(w, return_address), None

        def jump(w):
            destination = read(w)[:, 0] - base
            if name == "s_swappc_b64":
                write(w, return_address)
            return destination

        return None, jump


@functools.cache
def _step(text, target):
    if not has_effect(text):
        return None
    halves = [Instruction(half, target) for half in text.split("::")]
    return vector.dual_issue(*halves) if len(halves) == 2 else build_step(halves[0])


@functools.cache
def program_of(code):
    return Program(code)


def unsupported_instructions(code):
    """One example of each kind of instruction in a code object's kernels that the emulator would refuse."""
    program, examples = program_of(code), {}
    for name in code.kernels:
        for line in code.disassemble(name):
            try:
                program.decode(line)
            except Unsupported as error:
                examples.setdefault((line.text.split()[0], str(error)), f"{error}: {line.text}")
    return sorted(examples.values())
