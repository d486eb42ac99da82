"""Scalar loads, and the global_*, flat_*, scratch_* and buffer_* instructions.

A router turns an instruction's address operands into parts: (address space, which of the lanes that are on, their
addresses). A lane that is in no part reads zero and writes nothing.
"""

import numpy as np

from tests.emulator.faults import Fault, Unsupported
from tests.emulator.instructions.decode import instruction
from tests.emulator.instructions.operands import reader
from tests.emulator.instructions.transfers import Atomic, Format
from tests.emulator.state.waves import M0, PRIVATE_APERTURE, SHARED_APERTURE

_EVERY_LANE = slice(None)
_SWIZZLED_BY_THREAD = 1 << 23
# The buffer descriptor through which gfx90a reaches scratch.
SCRATCH_DESCRIPTOR = (0, 0, 0xFFFFFFFF, _SWIZZLED_BY_THREAD)


def _take_cache_policy(decoded):
    """Drop the cache hints, and tell whether they ask an atomic for the old value."""
    hints = {name: decoded.take(name) for name in ("glc", "slc", "dlc", "sc0", "sc1", "nt", "nv", "scope", "th")}
    return bool(hints["glc"] or hints["sc0"] or "RETURN" in (hints["th"] or ""))


def _address_reader(operands, offset):
    """The sum of 32- and 64-bit registers and a constant."""
    offset += sum(operand.value for operand in operands if operand.kind == "constant")
    registers = [operand for operand in operands if operand.kind in ("scalar", "vector")]
    reads = [reader(operand, "i64" if operand.count == 2 else "u32") for operand in registers]
    start = np.full((1, 1), offset, np.int64)
    return lambda w: sum((read(w) for read in reads), start)


@instruction(r"s_load_(\w+)")
def scalar_load(decoded, suffix):
    destination, *parts = decoded.operands
    form, read_address = Format.parse(suffix), _address_reader(parts, decoded.take("offset", 0))
    _take_cache_policy(decoded)

    def step(w):
        addresses = read_address(w)[w.active_waves, 0] & -min(form.size, 4)
        words = np.zeros((w.count, destination.count), np.uint32)
        words[w.active_waves] = form.to_words(w.memory.load(None, addresses, form.size))
        w.set_scalars(destination.index, words)

    return step


def _pointer_router(family, operands, offset):
    read_address = _address_reader(operands, offset)

    def route(w, size):
        addresses = w.per_thread(read_address(w))
        if family == "global":
            return [(w.memory, _EVERY_LANE, addresses)]
        if family == "scratch":
            return [(w.scratch, _EVERY_LANE, addresses & 0xFFFFFFFF)]
        shared, private = addresses >> 32 == SHARED_APERTURE, addresses >> 32 == PRIVATE_APERTURE
        spaces = (w.lds, shared, 0xFFFFFFFF), (w.scratch, private, 0xFFFFFFFF), (w.memory, ~(shared | private), -1)
        return [(space, chosen, addresses[chosen] & mask) for space, chosen, mask in spaces if chosen.any()]

    return route


def _check_raw_descriptor(words, target):
    if (words[:, 1] >> 16).any():
        raise Unsupported("a buffer descriptor with a stride or a swizzle")
    flags = words[:, 3]
    # A descriptor with no data format is unbound, and RDNA's range check has a mode. Their bits differ by family.
    is_raw = flags >> 15 & 15 != 0 if target.generation == 9 else (flags >> 12 & 63 != 0) & (flags >> 28 == 3)
    if not is_raw.all():
        raise Fault(
            f"buffer descriptor flags {flags[is_raw.argmin()]:#x} do not describe a raw buffer on {target.name}"
        )


def _buffer_router(decoded, operands, offset):
    vector_offset, descriptor, scalar_offset = operands
    decoded.take("offen")
    read_offset, read_scalar_offset = _address_reader([vector_offset], offset), reader(scalar_offset, "u32")

    def route(w, size):
        words = w.scalars[:, descriptor.index : descriptor.index + 4].astype(np.int64)
        base = words[:, :1] + (words[:, 1:2] << 32) + read_scalar_offset(w)
        offsets = w.per_thread(read_offset(w) & 0xFFFFFFFF)
        if (words[w.active_waves, 3] == _SWIZZLED_BY_THREAD).all():  # the base counts the bytes of a whole wave
            return [(w.scratch, _EVERY_LANE, w.per_thread(base // w.lanes) + offsets)]
        _check_raw_descriptor(words[w.on.any(1)], decoded.target)
        # The range check leaves out the scalar offset, as LLVM's intrinsics promise no more.
        room = w.per_thread(words[:, 2:3]) - offsets
        if ((room > 0) & (room < size)).any():
            raise Fault("a buffer access straddles the end of its descriptor's range")
        inside = room > 0
        return [(w.memory, inside, (w.per_thread(base) + offsets)[inside])] if inside.any() else []

    return route


def _router(decoded, family, operands):
    offset = decoded.take("offset", 0)
    return (
        _buffer_router(decoded, operands, offset) if family == "buffer" else _pointer_router(family, operands, offset)
    )


def _load(w, route, size):
    rows = np.zeros((len(w.threads), size), np.uint8)
    for space, chosen, addresses in route(w, size):
        rows[chosen] = space.load(w.threads[chosen], addresses, size)
    return rows


def _if_any_lane(step):
    return lambda w: w.threads.size and step(w)


def _load_into_lds(decoded, family, form):
    """Lane n's data lands n slots after the address in M0."""
    offset = decoded.modifiers.get("offset", 0)
    route = _router(decoded, family, decoded.operands)
    slots = np.arange(decoded.target.lanes) * (4 if form.size <= 4 else 16) + offset

    def step(w):
        rows = form.to_words(_load(w, route, form.size)).view(np.uint8)
        w.lds.store(w.threads, w.per_thread(w.s[M0] + slots), rows)

    return _if_any_lane(step)


@instruction(r"(global|flat|scratch|buffer)_load_(lds_)?(\w+)")
def load(decoded, family, into_lds, suffix):
    form = Format.parse(suffix)
    _take_cache_policy(decoded)
    if into_lds or decoded.take("lds"):
        return _load_into_lds(decoded, family, form)
    destination, *address = decoded.operands
    route = _router(decoded, family, address)
    return _if_any_lane(lambda w: form.to_registers(w, destination.index, _load(w, route, form.size)))


@instruction(r"(global|flat|scratch|buffer)_store_(\w+)")
def store(decoded, family, suffix):
    form = Format.parse(suffix)
    _take_cache_policy(decoded)
    data = decoded.operands.pop(0 if family == "buffer" else 1)
    route = _router(decoded, family, decoded.operands)

    def step(w):
        rows = form.from_registers(w, data.index)
        for space, chosen, addresses in route(w, form.size):
            space.store(w.threads[chosen], addresses, rows[chosen])

    return _if_any_lane(step)


@instruction(r"(global|flat|buffer)_atomic_(\w+)")
def atomic(decoded, family, name):
    operation, returns = Atomic(name), _take_cache_policy(decoded)
    if family == "buffer":
        destination = data = decoded.operands.pop(0)
    else:
        destination = decoded.operands.pop(0) if returns else None
        data = decoded.operands.pop(1)
    route, size = _router(decoded, family, decoded.operands), operation.format.size
    argument_format = operation.format._replace(size=size * operation.arguments)

    def step(w):
        arguments = argument_format.from_registers(w, data.index)
        found = np.zeros((len(w.threads), size), np.uint8)
        w.lds.atomic = True
        for space, chosen, addresses in route(w, size):
            found[chosen] = operation.apply(space, w.threads[chosen], addresses, arguments[chosen])
        w.lds.atomic = False
        if returns:
            operation.format.to_registers(w, destination.index, found)

    return _if_any_lane(step)
