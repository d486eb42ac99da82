"""Reading and writing operands as typed arrays. A type is a mnemonic's suffix, such as "f32", or "mask"."""

import numpy as np

from tests.emulator.faults import Unsupported
from tests.emulator.state.waves import EXEC

DTYPES = {
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)},
    **{f"b{bits}": np.dtype(f"u{bits // 8}") for bits in (16, 32, 64)},
    "bf16": np.dtype("u2"),
    # Two halves in one register, which matters only to inline constants.
    "f16x2": np.dtype("u4"),
    "bf16x2": np.dtype("u4"),
}
# SDWA's selectors, as first bit and width.
FIELDS = {"DWORD": None, "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{n}": (8 * n, 8) for n in range(4)}}


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bf16(value):
    """Round to nearest even."""
    bits = value.view(np.uint32)
    return np.where(np.isnan(value), bits >> 16 | 0x40, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def pack_halves(low, high):
    return low.view(np.uint16).astype(np.uint32) | high.view(np.uint16).astype(np.uint32) << 16


def halves(word):
    return word.astype(np.uint16), (word >> 16).astype(np.uint16)


def _constant_bits(value, kind):
    wide = DTYPES[kind].itemsize == 8
    if isinstance(value, float):
        if kind.startswith("bf16"):
            return int(np.float32(value).view(np.uint32)) >> 16
        number = np.float16(value) if kind.startswith("f16") else np.float64(value) if wide else np.float32(value)
        return int(number.view(f"u{number.itemsize}"))
    if kind == "f64" and value > 64:
        return value << 32  # a literal is a double's upper half
    if kind == "i64" and value >= 1 << 31:
        value -= 1 << 32
    return value % (1 << (64 if wide else 32))


def _bits_reader(operand, kind):
    index, wide = operand.index, DTYPES[kind].itemsize == 8
    if operand.kind == "vector":
        if wide:
            return lambda w: w.v[index] | w.v[index + 1].astype(np.uint64) << 32
        return lambda w: w.v[index]
    if operand.kind == "scalar":
        if wide and (operand.count != 2 or index % 2):
            raise Unsupported("a 64-bit operand that is not an aligned pair")
        return (lambda w: w.s64[index // 2]) if wide else (lambda w: w.s[index])
    constant = np.full((1, 1), _constant_bits(operand.value, kind), np.uint64 if wide else np.uint32)
    return lambda w: constant


def _then(read, change):
    return lambda w: change(read(w))


def reader(operand, kind, field=None, shuffle=None):
    """`read(waves) -> array`. The result may be a view of the register, so do not write to it."""
    if kind == "mask":
        if operand.kind == "scalar":
            return lambda w: w.mask(operand.index)
        if operand.kind == "vector" or operand.value not in (0, -1):
            raise Unsupported("a lane mask that is not a scalar register, 0 or -1")
        return lambda w: np.full((1, 1), bool(operand.value))
    dtype = DTYPES[kind]
    read = _bits_reader(operand, kind)
    if shuffle:
        read = shuffle(read)
    if operand.half:
        field = FIELDS["WORD_1"]
    if field:
        above, width = 32 - sum(field), field[1]
        extended = np.int32 if operand.sign_extend else np.uint32
        read = _then(read, lambda bits: ((bits << above).view(extended) >> 32 - width).view(np.uint32))
    if dtype.itemsize == 2:
        read = _then(read, lambda bits: bits.astype(np.uint16))
    if operand.absolute or operand.negate:
        if kind[0] in "iu" or kind.endswith("x2"):
            raise Unsupported(f"a sign modifier on a {kind} operand")
        sign = 1 << 8 * dtype.itemsize - 1
        if operand.absolute:
            read = _then(read, lambda bits: bits & sign - 1)
        if operand.negate:
            read = _then(read, lambda bits: bits ^ sign)
    return read if dtype.kind == "u" else lambda w: read(w).view(dtype)


def writer(operand, kind, field=None, keep_rest=False):
    """`write(waves, array)`. With a `field`, the register's other bits are kept or cleared."""
    index = operand.index
    if operand.kind == "null":
        return lambda w, value: None
    if kind == "mask":
        return lambda w, value: w.set_mask(index, value)
    dtype = DTYPES[kind]
    unsigned = np.dtype(f"u{dtype.itemsize}")

    def bits(value):
        return value.astype(dtype, copy=False).view(unsigned)

    if operand.kind == "scalar":

        def write(w, value):
            w.assign(w.s64[index // 2] if dtype.itemsize == 8 else w.s[index], bits(value))
            if index >= EXEC:
                w.exec_changed()

    elif dtype.itemsize == 8:

        def write(w, value):
            value = bits(value)
            w.set_vector(index, value.astype(np.uint32))
            w.set_vector(index + 1, (value >> 32).astype(np.uint32))

    elif field:
        first, width = field
        inside = np.uint32((1 << width) - 1 << first)

        def write(w, value):
            placed = bits(value).astype(np.uint32) << first & inside
            w.set_vector(index, placed | w.v[index] & ~inside if keep_rest else placed)

    else:

        def write(w, value):
            w.set_vector(index, bits(value))

    return write
