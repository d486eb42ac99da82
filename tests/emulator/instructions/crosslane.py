"""Moving data between lanes: DPP, permlane, bpermute, swizzle, and single-lane reads and writes."""

import numpy as np

from tests.emulator.faults import Fault, Unsupported
from tests.emulator.instructions.arithmetic import count_ones
from tests.emulator.instructions.decode import instruction
from tests.emulator.instructions.operands import reader, writer

_NO_LANE = -1


def _within(lane, step, size):
    """The lane `step` further on, if it is in the same group of `size`."""
    return np.where((lane + step) // size == lane // size, lane + step, _NO_LANE)


# Control -> the lane that each lane reads. A row is 16 lanes.
_DPP_CONTROLS = {
    "quad_perm": lambda lane, order: lane & ~3 | np.array(order)[lane & 3],
    "dpp8": lambda lane, order: lane & ~7 | np.array(order)[lane & 7],
    "row_shl": lambda lane, step: _within(lane, step, 16),
    "row_shr": lambda lane, step: _within(lane, -step, 16),
    "row_ror": lambda lane, step: lane & ~15 | lane - step & 15,
    "wave_shl": lambda lane, step: _within(lane, step, 64),
    "wave_shr": lambda lane, step: _within(lane, -step, 64),
    "wave_rol": lambda lane, step: lane + step & 63,
    "wave_ror": lambda lane, step: lane - step & 63,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_bcast": lambda lane, last: (lane & ~last) - 1,
    "row_newbcast": lambda lane, source: lane & ~15 | source,
    "row_share": lambda lane, source: lane & ~15 | source,
    "row_xmask": lambda lane, mask: lane ^ mask,
}


class Dpp:
    """Data-parallel primitives: a vector instruction takes its first source from another lane."""

    @classmethod
    def take_from(cls, decoded):
        control = next((name for name in decoded.modifiers if name in _DPP_CONTROLS), None)
        return control and cls(decoded, control)

    def __init__(self, decoded, control):
        lane = np.arange(decoded.target.lanes)
        self._source = _DPP_CONTROLS[control](lane, decoded.take(control))
        rows, banks = decoded.take("row_mask", 15), decoded.take("bank_mask", 15)
        self._enabled = rows >> lane // 16 & banks >> lane // 4 % 4 & 1 != 0
        # A lane whose source is missing or off reads zero, or else is not written.
        self._reads_zero = decoded.take("bound_ctrl") is not None or control == "dpp8"
        self._fetches_inactive = bool(decoded.take("fi"))

    def _has_source(self, w):
        return (self._source != _NO_LANE) & (self._fetches_inactive | w.on[:, self._source])

    def shuffle(self, read):
        return lambda w: np.where(self._has_source(w), read(w)[:, self._source], np.uint32(0))

    def guard(self, store):
        def guarded(w, value):
            w.on, w.all_on = w.on & self._enabled & (self._reads_zero | self._has_source(w)), False
            store(w, value)
            w.exec_changed()

        return guarded


def _gather(w, values, lanes, from_inactive=False):
    """Each lane takes `values` of lane `lanes`, or zero if that one is off."""
    values = values if from_inactive else np.where(w.on, values, np.uint32(0))
    return np.take_along_axis(values, np.broadcast_to(lanes, w.on.shape).astype(np.intp), 1)


@instruction(r"ds_bpermute_b32")
def backward_permute(decoded):
    destination, address, data = decoded.operands
    offset = decoded.take("offset", 0)
    return lambda w: w.set_vector(
        destination.index, _gather(w, w.v[data.index], (w.v[address.index] + offset) // 4 % w.lanes)
    )


@instruction(r"ds_permute_b32")
def forward_permute(decoded):
    destination, address, data = decoded.operands
    offset = decoded.take("offset", 0)

    def step(w):
        result = np.zeros_like(w.v[0])
        result[w.threads // w.lanes, w.per_thread((w.v[address.index] + offset) // 4 % w.lanes)] = w.v[data.index][w.on]
        w.set_vector(destination.index, result)

    return step


def _swizzle_lanes(pattern, lane):
    if not isinstance(pattern, str):
        raise Unsupported("a swizzle pattern with no name")
    mode, *arguments = pattern.removeprefix("swizzle(").removesuffix(")").split(",")
    if mode == "BITMASK_PERM":  # for each of the five bits of the lane: 0, 1, preserve or invert
        bits = arguments[0].strip('"')
        kept, flipped = (int("".join(str(int(bit in marks)) for bit in bits), 2) for marks in ("pi", "1i"))
        return lane & (kept | 32) ^ flipped
    numbers = [int(argument) for argument in arguments]
    if mode == "QUAD_PERM":
        return _DPP_CONTROLS["quad_perm"](lane, numbers)
    if mode == "SWAP":
        return lane ^ numbers[0]
    if mode == "REVERSE":
        return lane ^ numbers[0] - 1
    if mode == "BROADCAST":
        return lane & -numbers[0] | numbers[1]
    raise Unsupported(f"swizzle mode {mode}")


@instruction(r"ds_swizzle_b32")
def swizzle(decoded):
    destination, data = decoded.operands
    lanes = _swizzle_lanes(decoded.take("offset"), np.arange(decoded.target.lanes))
    return lambda w: w.set_vector(destination.index, _gather(w, w.v[data.index], lanes))


@instruction(r"v_permlane(x?)16_b32")
def permute_rows(decoded, other_row):
    destination, data, *selectors = decoded.operands
    low, high = (reader(selector, "u32") for selector in selectors)
    from_inactive, reads_zero = decoded.take("op_sel", [0, 0])[:2]
    lane = np.arange(decoded.target.lanes, dtype=np.uint32)
    row = lane // 16 * 16 ^ (16 if other_row else 0)

    def step(w):
        lanes = row | np.where(lane & 8, high(w), low(w)) >> 4 * (lane & 7) & 15
        result = _gather(w, w.v[data.index], lanes, from_inactive)
        if not (from_inactive or reads_zero):
            result = np.where(_gather(w, w.on, lanes, True), result, w.v[destination.index])
        w.set_vector(destination.index, result)

    return step


@instruction(r"v_permlane(16|32)_swap_b32")
def swap_rows(decoded, size):
    """The odd groups of `size` lanes of the first operand trade places with the even groups of the second."""
    first, second = (operand.index for operand in decoded.operands)
    lane = np.arange(decoded.target.lanes)
    partner, is_odd = lane ^ int(size), lane & int(size) != 0
    decoded.take("bound_ctrl"), decoded.take("fi")  # both concern partners that are off, which we refuse

    def step(w):
        if (w.on != w.on[:, partner]).any():
            raise Fault("a lane swaps with one that is off")
        a, b = w.v[first], w.v[second]
        a, b = np.where(is_odd, b[:, partner], a), np.where(is_odd, b, a[:, partner])
        w.set_vector(first, a)
        w.set_vector(second, b)

    return step


@instruction(r"v_read(first)?lane_b32")
def read_lane(decoded, first):
    destination, data, *chosen = decoded.operands
    write = writer(destination, "b32")
    lane = (lambda w: w.on.argmax(1)[:, None]) if first else reader(chosen[0], "u32")
    return lambda w: write(w, w.v[data.index][np.arange(w.count)[:, None], lane(w) % w.lanes])


@instruction(r"v_writelane_b32")
def write_lane(decoded):
    destination = decoded.operands[0].index
    value, chosen = (reader(operand, "u32") for operand in decoded.operands[1:])
    lane = np.arange(decoded.target.lanes)
    return lambda w: np.copyto(w.v[destination], value(w), where=w.active & (lane == chosen(w) % w.lanes))


@instruction(r"v_mbcnt_(lo|hi)_u32_b32")
def count_lower_lanes(decoded, half):
    destination = decoded.operands[0].index
    mask, addend = (reader(operand, "u32") for operand in decoded.operands[1:])
    lanes_below = np.clip(np.arange(decoded.target.lanes) - (32 if half == "hi" else 0), 0, 32)
    below = ((1 << lanes_below) - 1).astype(np.uint32)
    return lambda w: w.set_vector(destination, count_ones(mask(w) & below) + addend(w))
