"""Runs a batch of workgroups to its end.

The waves at the lowest address go first, so that those which branched apart meet again and share instructions. Barriers
open only when nothing else can run, which lines the workgroups up too.
"""

import numpy as np

from tests.emulator.faults import Fault

# Waves that loop for this many blocks while others wait may be polling for them, and give way.
_PATIENCE = 2000


def run(program, w, entry, waves_per_group, instruction_limit):
    """Return the number of instructions executed, counted per wave."""
    addresses = np.full(w.count, entry, np.int64)
    ended, at_barrier, asleep = (np.zeros(w.count, bool) for _ in range(3))
    stopped_by = {"end": ended, "barrier": at_barrier, "sleep": asleep}
    executed = issued = blocks = 0
    while True:
        ready = ~(ended | at_barrier | asleep)
        if not ready.any():
            # As on hardware, a barrier does not wait for waves that have ended.
            passing = ~asleep.reshape(-1, waves_per_group).any(1)
            w.lds.synchronise(passing)
            if ended.all():
                return executed
            at_barrier &= ~passing.repeat(waves_per_group)
            asleep[:] = False
            continue
        address = int(addresses[ready].min())
        active = ready & (addresses == address)
        if not np.array_equal(active, w.active[:, 0]):
            w.activate(active)
        block = program.block(address)
        _run_block(block, w)
        np.copyto(addresses, block.next_address(w), where=active)
        blocks += 1
        if block.event:
            stopped_by[block.event] |= active
        elif blocks >= _PATIENCE and (addresses[active] <= address).any():
            asleep |= active
            blocks = 0
        executed += block.length * int(active.sum())
        issued += block.length
        if issued > instruction_limit:
            raise Fault(f"still running at {address:#x} after {instruction_limit} instructions: a deadlock?")


def _run_block(block, w):
    lds = w.lds
    try:
        for lds.line, step in block.steps:
            step(w)
    except Fault as fault:
        raise type(fault)(f"{fault}: `{lds.line.text}` at {lds.line.address:#x}") from None
