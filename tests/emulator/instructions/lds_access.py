"""The ds_* instructions that touch LDS."""

import numpy as np

from tests.emulator.faults import Fault
from tests.emulator.instructions.decode import instruction
from tests.emulator.instructions.transfers import Atomic, Format


def _addresses(w, operand, offset):
    return (w.v_by_thread[operand.index, w.selection] + np.uint32(offset)).astype(np.int64)


def _take_offsets(decoded, two, strided, size):
    if not two:
        return [decoded.take("offset", 0)]
    return [decoded.take(name, 0) * size * (64 if strided else 1) for name in ("offset0", "offset1")]


@instruction(r"ds_read_b64_tr_b16")
def transposing_read(decoded):
    """Each 16 lanes read a 4 x 16 tile row by row, four elements each, and each receives one column."""
    destination, address = decoded.operands
    offset, form = decoded.take("offset", 0), Format.parse("b64")

    def step(w):
        if not w.on[w.active_waves].all():
            raise Fault("a transposing read with lanes that are off")
        addresses = _addresses(w, address, offset)
        if (addresses % 8).any():
            raise Fault("a transposing read that is not aligned to 8 bytes")
        tiles = w.lds.load(w.threads, addresses, 8).view(np.uint16).reshape(-1, 4, 16)
        form.to_registers(w, destination.index, tiles.transpose(0, 2, 1).copy().reshape(-1, 4).view(np.uint8))

    return step


@instruction(r"ds_(?:read|load)(2|_2addr)?(st64|_stride64)?_(\w+)")
def read(decoded, two, strided, suffix):
    destination, address = decoded.operands
    form = Format.parse(suffix)
    offsets = _take_offsets(decoded, two, strided, form.size)

    def step(w):
        if w.threads.size:
            parts = [w.lds.load(w.threads, _addresses(w, address, offset), form.size) for offset in offsets]
            for n, rows in enumerate(parts):
                form.to_registers(w, destination.index + n * form.size // 4, rows)

    return step


@instruction(r"ds_(?:write|store)(2|_2addr)?(st64|_stride64)?_(\w+)")
def write(decoded, two, strided, suffix):
    address, *data = decoded.operands
    form = Format.parse(suffix)
    parts = list(zip(data, _take_offsets(decoded, two, strided, form.size), strict=True))

    def step(w):
        if w.threads.size:
            for source, offset in parts:
                w.lds.store(w.threads, _addresses(w, address, offset), form.from_registers(w, source.index))

    return step


@instruction(r"ds_(add|sub|min|max|and|or|xor|inc|dec|pk_add|wrxchg|storexchg|cmpst|cmpstore)(_rtn)?_(\w+)")
def atomic(decoded, name, returns, kind):
    destination = decoded.operands.pop(0) if returns else None
    address, *data = decoded.operands
    if name == "cmpst":  # CDNA names the expected value first
        data.reverse()
    operation = Atomic(f"{'swap' if 'xchg' in name else 'cmpswap' if 'cmp' in name else name}_{kind}")
    offset = decoded.take("offset", 0)

    def step(w):
        arguments = np.hstack([operation.format.from_registers(w, source.index) for source in data])
        w.lds.atomic = True
        found = operation.apply(w.lds, w.threads, _addresses(w, address, offset), arguments)
        w.lds.atomic = False
        if destination:
            operation.format.to_registers(w, destination.index, found)

    return step
