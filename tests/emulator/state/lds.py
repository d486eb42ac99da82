"""The LDS of a batch of workgroups, and its race detector.

Accesses are logged, and checked when their workgroup passes a barrier or ends. So a race is found whichever order the
emulator happened to run the waves in.
"""

from typing import NamedTuple

import numpy as np

from tests.emulator.faults import Race, Uninitialised
from tests.emulator.state.memory import Bytes, check_range

_NOBODY, _ATOMIC = 0, 255  # otherwise a byte's owner is its wave's number in the workgroup, plus one


class _Access(NamedTuple):
    line: object
    offsets: np.ndarray  # into the whole batch's LDS
    owners: np.ndarray
    size: int
    written: np.ndarray | None

    def subset(self, chosen):
        written = None if self.written is None else self.written[chosen]
        return _Access(self.line, self.offsets[chosen], self.owners[chosen], self.size, written)

    def covers(self, offset, owner):
        return ((self.offsets <= offset) & (offset < self.offsets + self.size) & (self.owners[:, 0] == owner)).any()

    def describe(self, owner):
        return (
            f"{'a wave' if owner == _ATOMIC else f'wave {owner - 1}'} runs `{self.line.text}` at {self.line.address:#x}"
        )


class Lds:
    def __init__(self, groups, waves_per_group, lanes, size, check_initialised):
        self._size, self._check_initialised = size, check_initialised
        self._bytes = Bytes(np.full(groups * size, 0xFF, np.uint8))
        self._initialised = Bytes(np.zeros(groups * size, np.uint8))
        wave = np.arange(groups * waves_per_group * lanes) // lanes
        self._base_of_thread = wave // waves_per_group * size
        self._owner_of_thread = (wave % waves_per_group + 1).astype(np.uint8)[:, None]
        self._log = []
        self.line = None  # the instruction being run
        self.atomic = False  # atomics do not race with each other

    def _record(self, threads, addresses, size, written):
        check_range("LDS", addresses, size, self._size)
        offsets = self._base_of_thread[threads] + addresses
        owners = self._owner_of_thread[threads]
        self._log.append(_Access(self.line, offsets, owners | _ATOMIC if self.atomic else owners, size, written))
        return offsets

    def load(self, threads, addresses, size):
        offsets = self._record(threads, addresses, size, None)
        if self._check_initialised and not (known := self._initialised.gather(offsets, size)).all():
            raise Uninitialised(
                f"a read of LDS at offset {addresses[known.all(1).argmin()]}, which nothing has written"
            )
        return self._bytes.gather(offsets, size)

    def store(self, threads, addresses, rows):
        offsets = self._record(threads, addresses, rows.shape[1], rows.copy())
        self._bytes.scatter(offsets, rows)
        self._initialised.scatter(offsets, np.ones_like(rows))

    def synchronise(self, groups):
        """The workgroups marked in `groups` pass a barrier."""
        accesses, self._log = self._log, []
        if not groups.all():
            passing = [(access, groups[access.offsets // self._size]) for access in accesses]
            accesses = [access.subset(chosen) for access, chosen in passing if chosen.any()]
            self._log = [access.subset(~chosen) for access, chosen in passing if not chosen.all()]
        writes = [access for access in accesses if access.written is not None]
        # Waves may all write the same value. Crediting the first writer as well shows that nothing else came between.
        if writes and self._check(accesses, writes):
            self._check(accesses, writes[::-1])

    def _check(self, accesses, writes):
        """Raise if a wave touched a byte whose last writer is another. Return whether equal writes were excused."""
        last_writer, excused = Bytes(np.zeros_like(self._bytes.array)), False
        for write in writes:
            last_writer.scatter(write.offsets, np.broadcast_to(write.owners, write.written.shape))
        for access in accesses:
            writer = last_writer.gather(access.offsets, access.size)
            clash = (writer != _NOBODY) & (writer != access.owners)
            if access.written is not None and clash.any():
                clash &= access.written != self._bytes.gather(access.offsets, access.size)
                excused = True
            if clash.any():
                thread, byte = np.argwhere(clash)[0]
                offset, owner = access.offsets[thread] + byte, writer[thread, byte]
                other = next(write for write in writes if write.covers(offset, owner))
                raise Race(
                    f"LDS race at offset {offset % self._size}: {other.describe(owner)} and "
                    f"{access.describe(access.owners[thread, 0])}, with no barrier between"
                )
        return excused
