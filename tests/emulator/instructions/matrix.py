"""MFMA and WMMA: D = A B + C on square tiles of side 16 or 32.

A wave's lanes form groups of `side`. Lane i of a group holds a piece of row i of A, of column i of B and of column i
of C and D. The groups split A's and B's inner axis between them, except on gfx11 where both hold all of it. They take
turns at the rows of D, `ROWS_PER_TURN` at a time.
"""

import numpy as np

from tests.emulator.faults import Fault, Unsupported
from tests.emulator.instructions.decode import instruction
from tests.emulator.instructions.operands import reader

ROWS_PER_TURN = {9: 4, 11: 1, 12: 8}
_ALL_16_BITS = np.arange(1 << 16, dtype=np.uint32)
_VALUES = {
    "f16": _ALL_16_BITS.astype(np.uint16).view(np.float16).astype(np.float32),
    "bf16": (_ALL_16_BITS << 16).view(np.float32),
}
_EXPONENT_BITS = {"f16": 0x7C00, "bf16": 0x7F80}
# gfx90a's matrix unit reads 16-bit denormals as zero.
_FLUSHED = {
    kind: np.where(_ALL_16_BITS & _EXPONENT_BITS[kind], values, np.float32(0)) for kind, values in _VALUES.items()
}


def _input_reader(operand, target, kind, side, depth):
    """`read(waves)` -> (waves, side, depth): A, or B transposed."""
    copies = 2 if target.generation == 11 else 1
    if operand.kind != "vector" or operand.count * (1 if kind == "f32" else 2) * target.lanes != side * depth * copies:
        raise Unsupported("this shape of matrix operand")
    values = (_FLUSHED if target.name == "gfx90a" else _VALUES).get(kind)
    registers = slice(operand.index, operand.index + operand.count)

    def read(w):
        words = w.v[registers, w.active_waves].reshape(operand.count, -1, target.lanes // side, side)
        if copies == 2:
            if not np.array_equal(words[:, :, 0], words[:, :, 1]):
                raise Fault("gfx11's WMMA needs the same A and B in both halves of the wave")
            words = words[:, :, :1]
        rows = np.ascontiguousarray(words.transpose(1, 3, 2, 0))
        return (rows.view(np.float32) if kind == "f32" else values.take(rows.view(np.uint16))).reshape(-1, side, depth)

    return read


@instruction(r"v_(mfma|wmma)_f32_(16|32)x\2x(\d+)_?(f16|bf16|f32)(?:_1k)?")
def multiply_accumulate(decoded, unit, side, depth, kind):
    side, target = int(side), decoded.target
    d, a, b, c = decoded.operands
    read_a, read_b = (_input_reader(operand, target, kind, side, int(depth)) for operand in (a, b))
    read_constant = reader(c, "f32")
    groups = target.lanes // side

    def step(w):
        if unit == "wmma" and not (w.all_on or w.on[w.active_waves].all()):
            raise Fault("WMMA with lanes that are off")  # MFMA ignores EXEC
        product = read_a(w) @ read_b(w).transpose(0, 2, 1)
        rows = ROWS_PER_TURN[target.generation]
        by_register = product.reshape(len(product), -1, groups, rows, side).transpose(1, 3, 0, 2, 4)
        result = np.ascontiguousarray(by_register).reshape(d.count, -1, target.lanes)
        if c.kind == "vector":
            result += w.v[c.index : c.index + c.count, w.active_waves].view(np.float32)
        else:
            result += np.broadcast_to(read_constant(w), (w.count, 1))[w.active_waves]
        w.v[d.index : d.index + d.count, w.active_waves] = result.view(np.uint32)

    return step
