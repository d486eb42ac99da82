"""The registers of a batch of waves.

One instruction is applied to all the waves that have reached it at once. A vector register is an array of shape
(waves, lanes) and a scalar register one of shape (waves, 1), so NumPy's broadcasting mixes them as the hardware does.
"""

import numpy as np

FLAT_SCRATCH, VCC, FIRST_TTMP, M0, EXEC, SHARED_BASE, PRIVATE_BASE = 102, 106, 108, 124, 126, 128, 130
SCALAR_REGISTERS = 132
FIRST_AGPR = 256
# The upper halves of the flat addresses that mean LDS and scratch. No host pointer has them.
SHARED_APERTURE, PRIVATE_APERTURE = 0x1_0000, 0x2_0000
# What a register holds before it is written: NaN as one fp32, and as two fp16 or bf16.
POISON = 0x7FC1_7FC1


class Waves:
    def __init__(self, target, count, memory, lds, scratch):
        self.count, self.lanes = count, target.lanes
        self.memory, self.lds, self.scratch = memory, lds, scratch
        self.v = np.full((512 if target.generation == 9 else 256, count, self.lanes), POISON, np.uint32)
        self.v_by_thread = self.v.reshape(len(self.v), -1)
        self.scalars = np.full((count, SCALAR_REGISTERS), POISON, np.uint32)
        # Views of `scalars`, by register and by even-aligned pair.
        self.s = list(self.scalars.T[:, :, None])
        self.s64 = list(self.scalars.view(np.uint64).T[:, :, None])
        self.s64[SHARED_BASE // 2][:] = SHARED_APERTURE << 32
        self.s64[PRIVATE_BASE // 2][:] = PRIVATE_APERTURE << 32
        self.scc = np.zeros((count, 1), bool)
        self._all_threads = np.arange(count * self.lanes)
        self.activate(np.ones(count, bool))

    def activate(self, active):
        """Choose the waves that the next instructions apply to."""
        self.active = active[:, None]
        self.all_active = bool(active.all())
        self.active_waves = slice(None) if self.all_active else np.flatnonzero(active)
        self.exec_changed()

    def exec_changed(self):
        self.on = self.mask(EXEC) & self.active
        self.all_on = bool(self.on.all())
        # The lanes that are on, as numbers and as the fastest index into `v_by_thread`.
        self.threads = self._all_threads if self.all_on else np.flatnonzero(self.on)
        self.selection = slice(None) if self.all_on else self.threads

    def mask(self, register):
        """A scalar register (a pair on 64 lanes) as one boolean per lane."""
        words = self.scalars[:, register : register + self.lanes // 32]
        return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)

    def set_mask(self, register, bits):
        """Write one bit per lane; lanes that are off give 0."""
        self.set_scalars(register, np.packbits(bits & self.on, axis=1, bitorder="little").view(np.uint32))

    def set_scalars(self, register, words):
        end = register + words.shape[1]
        self.assign(self.scalars[:, register:end], words)
        if end > EXEC:
            self.exec_changed()

    def assign(self, per_wave, value):
        """Write to the active waves' rows."""
        if self.all_active:
            per_wave[...] = value
        else:
            np.copyto(per_wave, value, where=self.active)

    def set_vector(self, register, value):
        """Write to the lanes that are on."""
        if self.all_on:
            self.v[register] = value
        else:
            np.copyto(self.v[register], value, where=self.on)

    def per_thread(self, value):
        """One entry for each lane that is on."""
        if value.shape != self.on.shape:
            value = np.broadcast_to(value, self.on.shape)
        return value.reshape(-1)[self.selection]
