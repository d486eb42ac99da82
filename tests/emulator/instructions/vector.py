"""Vector ALU instructions: the operations of arithmetic.py with their operands and modifiers, and packed forms."""

import functools
from dataclasses import replace

import numpy as np

from tests.emulator.faults import Unsupported
from tests.emulator.instructions.arithmetic import OPERATIONS, Operation, fma, saturate
from tests.emulator.instructions.crosslane import Dpp
from tests.emulator.instructions.decode import Operand, instruction
from tests.emulator.instructions.operands import DTYPES, FIELDS, pack_halves, reader, writer
from tests.emulator.state.waves import EXEC, VCC

_HALVES = (FIELDS["WORD_0"], FIELDS["WORD_1"])


def _is_half(kind):
    return kind != "mask" and DTYPES[kind].itemsize == 2


def _with_output_modifiers(decoded, function, kind):
    factor = decoded.take("mul", 1) / decoded.take("div", 1)
    clamp = decoded.take("clamp", False)
    if factor == 1 and not clamp:
        return function
    if kind[0] == "f":
        if clamp:
            return lambda *values: np.fmin(np.fmax(function(*values) * factor, 0), 1)
        return lambda *values: function(*values) * factor
    if factor != 1 or not decoded.name.startswith(("v_add", "v_sub")) or "_co_" in decoded.name:
        raise Unsupported("an output modifier on this integer operation")
    return lambda *values: saturate(function(*(value.astype(np.int64) for value in values)), DTYPES[kind])


def _result_writer(decoded, destination, kind, high, sources):
    if field := FIELDS[decoded.take("dst_sel", "DWORD")]:
        unused = decoded.take("dst_unused")
        if unused == "UNUSED_SEXT":
            raise Unsupported("dst_unused:UNUSED_SEXT")
        return writer(destination, kind, field, keep_rest=unused == "UNUSED_PRESERVE")
    is_sdwa = decoded.take("dst_unused") is not None
    if not _is_half(kind) or is_sdwa:
        return writer(destination, kind)
    # CDNA's older 16-bit instructions clear the other half. Those with three sources keep it, as all of RDNA's do.
    is_older = sources < 3 or decoded.name.startswith("v_mad_legacy")
    keep_rest = decoded.target.generation > 9 or not is_older
    return writer(destination, kind, _HALVES[high or destination.half or 0], keep_rest)


def compute_and_store(decoded, operation):
    """An instruction in two parts: `compute(waves) -> value` and `store(waves, value)`."""
    destination, *sources = decoded.operands
    carry_out = sources.pop(0) if operation.carries else None
    if operation.accumulates:
        sources.append(destination)
    if operation.sources[-1] == "mask" and len(sources) < len(operation.sources):
        sources.append(Operand("scalar", VCC))  # VOPD leaves it unsaid
    kinds = [operation.sources[min(n, len(operation.sources) - 1)] for n in range(len(sources))]

    op_sel = decoded.take("op_sel", [])
    high_result = op_sel.pop() if op_sel and operation.result != "mask" else 0
    high_sources = op_sel + [0] * len(sources)
    if any(
        high and not _is_half(kind)
        for high, kind in zip([high_result, *op_sel], [operation.result, *kinds], strict=False)
    ):
        raise Unsupported("op_sel on an operand that is not 16 bits wide")

    dpp = Dpp.take_from(decoded)
    reads = [
        reader(
            source,
            kind,
            _HALVES[1] if high_sources[n] else FIELDS[decoded.take(f"src{n}_sel", "DWORD")],
            dpp.shuffle if dpp and n == 0 else None,
        )
        for n, (source, kind) in enumerate(zip(sources, kinds, strict=True))
    ]
    function = _with_output_modifiers(decoded, operation.function, operation.result)
    store = _result_writer(decoded, destination, operation.result, high_result, len(sources))
    if carry_out:
        store = functools.partial(_store_with_carry, store, writer(carry_out, "mask"))
    return lambda w: function(*[read(w) for read in reads]), dpp.guard(store) if dpp else store


def _store_with_carry(store, store_carry, w, value):
    store(w, value[0])
    store_carry(w, value[1])


def step_of(decoded, operation):
    compute, store = compute_and_store(decoded, operation)
    return lambda w: store(w, compute(w))


@instruction(r"v_(\w+)")
def per_lane(decoded, name):
    return step_of(decoded, OPERATIONS[name]) if name in OPERATIONS else None


def dual_issue(first, second):
    """VOPD: both halves read before either writes."""
    parts = []
    for decoded in (first, second):
        if decoded.name[2:] not in OPERATIONS:
            raise Unsupported("unknown instruction")
        parts += compute_and_store(decoded, OPERATIONS[decoded.name[2:]])
        decoded.finish()
    compute_first, store_first, compute_second, store_second = parts

    def step(w):
        held = compute_second(w).copy()
        store_first(w, compute_first(w))
        store_second(w, held)

    return step


@instruction(r"v_cmpx_(\w+)")
def compare_into_exec(decoded, name):
    if f"cmp_{name}" not in OPERATIONS:
        return None
    if decoded.target.generation > 9:  # RDNA writes EXEC alone
        decoded.operands.insert(0, Operand("null"))
    compute, store = compute_and_store(decoded, OPERATIONS[f"cmp_{name}"])
    return lambda w: _store_with_carry(store, writer(Operand("scalar", EXEC), "mask"), w, [compute(w)] * 2)


@instruction(r"v_bitop3_(b16|b32)")
def truth_table(decoded, kind):
    table = decoded.take("bitop3", 0)

    def function(a, b, c):
        result = a & 0
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return step_of(decoded, Operation(function, [kind], kind, accumulates=False, carries=False))


@instruction(r"v_swap_b(16|32)")
def swap(decoded, bits):
    kind = f"b{bits}"
    reads = [reader(operand, kind) for operand in decoded.operands]
    writes = [_result_writer(decoded, operand, kind, 0, 1) for operand in decoded.operands]

    def step(w):
        for write, value in zip(writes, [read(w).copy() for read in reversed(reads)], strict=True):
            write(w, value)

    return step


def _half_reader(source, kind, high, negate):
    """One half of a packed operand: of a register for 16-bit types, of a pair for 32-bit ones."""
    source = replace(source, negate=bool(negate))
    if _is_half(kind):
        return reader(source, kind, _HALVES[1] if high else None)
    if source.kind == "constant" and high:
        return reader(replace(source, value=-1 if isinstance(source.value, int) and source.value < 0 else 0), kind)
    return reader(source.register(high), kind)


def _packed_step(destination, kind, compute_low, compute_high):
    dtype = DTYPES[kind]

    def step(w):
        low, high = compute_low(w).astype(dtype), compute_high(w).astype(dtype)
        if dtype.itemsize == 2:
            w.set_vector(destination.index, pack_halves(low, high))
        else:
            w.set_vector(destination.index, low.view(np.uint32))
            w.set_vector(destination.index + 1, high.view(np.uint32))

    return step


@instruction(r"v_pk_mov_b32")
def packed_move(decoded):
    destination, *sources = decoded.operands
    decoded.take("op_sel_hi")  # the hardware ignores it here
    choices = zip(sources, decoded.take("op_sel", [0, 0]), strict=True)
    return _packed_step(destination, "b32", *(_half_reader(source, "b32", high, False) for source, high in choices))


@instruction(r"v_pk_(\w+)")
def packed(decoded, name):
    operation = OPERATIONS.get(name)
    if operation is None or operation.accumulates:
        return None
    destination, *sources = decoded.operands

    def half(select, default, negate):
        choices = decoded.take(select, [default] * len(sources)), decoded.take(negate, [0] * len(sources))
        reads = [
            _half_reader(source, operation.result, *choice) for source, *choice in zip(sources, *choices, strict=True)
        ]
        return lambda w: operation.function(*[read(w) for read in reads])

    return _packed_step(destination, operation.result, half("op_sel", 0, "neg_lo"), half("op_sel_hi", 1, "neg_hi"))


@instruction(r"v_fma_mix(_f32|lo_f16|hi_f16)")
def mixed_precision_fma(decoded, form):
    destination, *sources = decoded.operands
    choices = zip(sources, decoded.take("op_sel_hi", [0] * 3), decoded.take("op_sel", [0] * 3), strict=True)
    reads = [
        reader(source, "f16", _HALVES[high]) if is_half else reader(source, "f32") for source, is_half, high in choices
    ]
    function = _with_output_modifiers(decoded, fma, "f32")
    store = writer(destination, "f32") if form == "_f32" else writer(destination, "f16", _HALVES[form[0] == "h"], True)
    return lambda w: store(w, function(*[read(w) for read in reads]).astype(np.float32))
