"""What a load, store or atomic does to registers and bytes, whichever way it was addressed."""

import re
from typing import NamedTuple

import numpy as np

from tests.emulator.faults import Unsupported
from tests.emulator.instructions.operands import DTYPES, from_bf16, halves, pack_halves, to_bf16

_SIZES = {
    **{"byte": 1, "ubyte": 1, "sbyte": 1, "short": 2, "ushort": 2, "sshort": 2, "dword": 4},
    **{f"dwordx{count}": 4 * count for count in (2, 3, 4, 8, 16)},
    **{f"{letter}{bits}": bits // 8 for letter in "bui" for bits in (8, 16, 32, 64, 96, 128, 256, 512)},
}


class Format(NamedTuple):
    size: int
    signed: bool
    half: int | None  # a d16 access concerns only this half of the register

    @classmethod
    def parse(cls, suffix):
        words = suffix.split("_")
        sized = [word for word in words if word not in ("d16", "hi")]
        if len(sized) != 1 or sized[0] not in _SIZES:
            raise Unsupported("unknown instruction")
        signed = sized[0] in ("sbyte", "sshort", "i8", "i16")
        return cls(_SIZES[sized[0]], signed, int("hi" in words) if "d16" in words else None)

    def to_words(self, rows):
        if self.size >= 4:
            return rows.view(np.uint32)
        return rows.view(f"{'i' if self.signed else 'u'}{self.size}").astype(np.uint32)

    def to_registers(self, w, register, rows):
        words = self.to_words(rows)
        if self.half is not None:
            # CDNA runs with SRAM ECC, where the other half is cleared.
            kept = w.v_by_thread[register, w.selection][:, None] & 0xFFFF0000 >> 16 * self.half if w.lanes == 32 else 0
            words = (words & 0xFFFF) << 16 * self.half | kept
        w.v_by_thread[register : register + words.shape[1], w.selection] = words.T

    def from_registers(self, w, register):
        words = w.v_by_thread[register : register + (self.size + 3) // 4, w.selection]
        first = 2 * (self.half or 0)
        return words.T.copy().view(np.uint8)[:, first : first + self.size]


def _add_pairs(widen, narrow):
    return lambda a, b: pack_halves(*(narrow(widen(x) + widen(y)) for x, y in zip(halves(a), halves(b), strict=True)))


_ATOMICS = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "swap": lambda old, new: new,
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
    "pk_add_f16": _add_pairs(lambda bits: bits.view(np.float16), lambda value: value),
    "pk_add_bf16": _add_pairs(from_bf16, to_bf16),
}


class Atomic:
    def __init__(self, name):
        if name.startswith("pk_"):
            kind = "b32"
        elif match := re.fullmatch(r"(\w+)_([biuf](?:32|64))", name):
            name, kind = match.groups()
        else:  # CDNA's spelling: add, smax, umin_x2
            kind = ("i" if name.startswith("sm") else "u") + ("64" if name.endswith("_x2") else "32")
            name = re.sub(r"^[su](?=m)|_x2$", "", name)
        if name not in _ATOMICS:
            raise Unsupported("unknown instruction")
        self._function, self._dtype = _ATOMICS[name], DTYPES[kind]
        self.format = Format(self._dtype.itemsize, False, None)
        self.arguments = 2 if name == "cmpswap" else 1

    def apply(self, space, threads, addresses, arguments):
        """Update memory with one row of `arguments` per thread, and return what each thread found there."""
        found = np.empty((len(threads), self.format.size), np.uint8)
        pending = np.arange(len(threads))
        while pending.size:  # threads that share an address take turns
            firsts = np.unique(addresses[pending], return_index=True)[1]
            turn, pending = pending[firsts], np.delete(pending, firsts)
            found[turn] = old = space.load(threads[turn], addresses[turn], self.format.size)
            new = self._function(old.view(self._dtype), *arguments[turn].view(self._dtype).T[:, :, None])
            space.store(threads[turn], addresses[turn], np.ascontiguousarray(new, self._dtype).view(np.uint8))
        return found
