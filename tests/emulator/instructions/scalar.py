"""Scalar ALU instructions. Those that keep SCC and have a vector twin, such as gfx12's floats, share its entry."""

from dataclasses import replace

import numpy as np

from tests.emulator.instructions import arithmetic
from tests.emulator.instructions.arithmetic import (
    COMPARISONS,
    OPERATIONS,
    bit_field,
    identity,
    shift_left,
    shift_right,
    wide,
)
from tests.emulator.instructions.decode import Operand, instruction
from tests.emulator.instructions.operands import DTYPES, reader, writer
from tests.emulator.instructions.vector import step_of
from tests.emulator.state.waves import EXEC

# Name -> function, source types, result type, and `scc(result, *sources)` or None if SCC is kept.
_OPERATIONS = {}


def define(name, function, types, scc=None, *, sources="*", result=None):
    """Define `s_name_type` for each of `types`. A source named "scc" is that bit, and has no operand."""
    for kind in types.split():
        _OPERATIONS[f"{name}_{kind}"] = function, sources.replace("*", kind).split(), result or kind, scc


def nonzero(result, *_):
    return result != 0


def overflowed(exact, *_):
    """For a function that computes in 64 bits: whether the 32-bit result differs."""
    return exact != exact.astype(np.int32 if exact.dtype.kind == "i" else np.uint32)


def single_bit(like, position):
    return shift_left(np.ones_like(like), position)


BITS = "b32 b64"
LOGIC = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
for name, function in LOGIC.items():
    define(name, function, BITS, nonzero, sources="* *")
define("not", np.invert, BITS, nonzero)
define("mov", identity, BITS)
define("cselect", lambda a, b, scc: np.where(scc, a, b), BITS, sources="* * scc")
define("add", lambda a, b: wide(a) + b, "i32 u32", overflowed, sources="* *")
define("sub", lambda a, b: wide(a) - b, "i32 u32", overflowed, sources="* *")
define("addc", lambda a, b, carry: wide(a) + b + carry, "u32", overflowed, sources="* * scc")
define("subb", lambda a, b, borrow: wide(a) - b - borrow, "u32", overflowed, sources="* * scc")
for count in (1, 2, 3, 4):
    define(f"lshl{count}_add", lambda a, b, count=count: (wide(a) << count) + b, "u32", overflowed, sources="* *")
define("mul", np.multiply, "i32", sources="* *")
define("min", np.minimum, "i32 u32", lambda _, a, b: a < b, sources="* *")
define("max", np.maximum, "i32 u32", lambda _, a, b: a > b, sources="* *")
define("abs", np.abs, "i32", nonzero)
define("absdiff", lambda a, b: np.abs(a - b), "i32", nonzero, sources="* *")
define("lshl", shift_left, BITS, nonzero, sources="* u32")
define("lshr", shift_right, BITS, nonzero, sources="* u32")
define("ashr", shift_right, "i32 i64", nonzero, sources="* u32")
define("bfe", lambda a, field: bit_field(a, field, field >> 16 & 0x7F), "i32 u32 i64 u64", nonzero, sources="* u32")
define("brev", arithmetic.reverse_bits, BITS)
define("bcnt1_i32", arithmetic.count_ones, BITS, nonzero, result="i32")
define("ff1_i32", arithmetic.trailing_zeros, BITS, result="i32")
define("ctz_i32", arithmetic.trailing_zeros, BITS, result="i32")
define("flbit_i32", arithmetic.leading_zeros, BITS, result="i32")
define("clz_i32", arithmetic.leading_zeros, "u32 u64", result="i32")
define("flbit", arithmetic.leading_sign_bits, "i32")
define("sext_i32", lambda a: a.astype(np.int8), "i8", sources="i32", result="i32")
define("sext_i32", identity, "i16", result="i32")
define("pack_ll_b32", lambda a, b: a & 0xFFFF | b << 16, "b16", sources="b32 b32", result="b32")
define("pack_lh_b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000, "b16", sources="b32 b32", result="b32")
define("pack_hl_b32", lambda a, b: a >> 16 | b << 16, "b16", sources="b32 b32", result="b32")
define("pack_hh_b32", lambda a, b: a >> 16 | b & 0xFFFF0000, "b16", sources="b32 b32", result="b32")
define("bitset0", lambda a, position: a & ~single_bit(a, position), BITS, sources="* u32")
define("bitset1", lambda a, position: a | single_bit(a, position), BITS, sources="* u32")


@instruction(r"s_(bitset[01]_\w+)")
def set_bit(decoded, name):
    decoded.operands.insert(0, decoded.operands[0])
    return operation(decoded, name)


@instruction(r"s_(mov|add|mul|cmp)k(_\w+)")
def with_short_constant(decoded, stem, suffix):
    register, constant = decoded.operands
    value = constant.value & 0xFFFF
    constant = replace(constant, value=value - 2 * (value & 0x8000) if suffix.endswith("i32") else value)
    decoded.operands = [register, constant] if stem in ("mov", "cmp") else [register, register, constant]
    if stem == "cmp":
        return compare(decoded, *suffix[1:].split("_"))
    return operation(decoded, "mov_b32" if stem == "mov" else stem + suffix)


@instruction(r"s_(\w+)")
def operation(decoded, name):
    if name not in _OPERATIONS:
        return step_of(decoded, OPERATIONS[name]) if name in OPERATIONS and not name.startswith("cmp") else None
    function, kinds, result_kind, scc = _OPERATIONS[name]
    destination, *sources = decoded.operands
    reads = [(lambda w: w.scc) if kind == "scc" else reader(sources[n], kind) for n, kind in enumerate(kinds)]
    write = writer(destination, result_kind)

    def step(w):
        values = [read(w) for read in reads]
        result = function(*values)
        if scc:
            w.assign(w.scc, scc(result, *values))
        write(w, result)

    return step


@instruction(r"s_cmp_([a-z]+)_(\w+)")
def compare(decoded, name, kind):
    if name not in COMPARISONS or kind not in DTYPES:
        return None
    function = COMPARISONS[name]
    first, second = (reader(operand, kind) for operand in decoded.operands)
    return lambda w: w.assign(w.scc, function(first(w), second(w)))


@instruction(r"s_bitcmp([01])_(b32|b64)")
def compare_bit(decoded, wanted, kind):
    value, position = reader(decoded.operands[0], kind), reader(decoded.operands[1], "u32")
    return lambda w: w.assign(w.scc, shift_right(value(w), position(w)) & 1 == int(wanted))


@instruction(rf"s_({'|'.join(LOGIC)})_saveexec_(b32|b64)")
def save_exec(decoded, name, kind):
    exec_mask = Operand("scalar", EXEC, DTYPES[kind].itemsize // 4)
    read_exec, write_exec = reader(exec_mask, kind), writer(exec_mask, kind)
    save, read = writer(decoded.operands[0], kind), reader(decoded.operands[1], kind)

    def step(w):
        result = LOGIC[name](read(w), read_exec(w))
        save(w, read_exec(w))
        write_exec(w, result)
        w.assign(w.scc, result != 0)

    return step
