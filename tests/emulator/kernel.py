"""Launching one kernel: its argument segment and the registers that a wave starts with (LLVM's AMDGPU ABI)."""

import math
import struct
from typing import NamedTuple

import numpy as np

from tests.emulator import scheduler
from tests.emulator.faults import Fault, Unsupported
from tests.emulator.instructions.memory_access import SCRATCH_DESCRIPTOR
from tests.emulator.program import program_of
from tests.emulator.state.lds import Lds
from tests.emulator.state.memory import GlobalMemory, Scratch, span
from tests.emulator.state.waves import EXEC, FIRST_TTMP, Waves

# Workgroups run in order, in batches of about this many threads: enough to hide NumPy's cost per call.
_THREADS_PER_BATCH = 4096
_INSTRUCTION_LIMIT = 5_000_000
_STACK_BYTES = 1024  # HIP's default, for kernels whose stack the compiler cannot bound


class Launch(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    lds_bytes: int
    instructions: int  # executed, counted per wave


def _range_of(array):
    return array.ctypes.data, array.ctypes.data + array.nbytes


def _halves(pointer):
    return pointer & 0xFFFFFFFF, pointer >> 32


class Kernel:
    def __init__(self, code, name):
        self.name, self.metadata = name, code.kernels[name]
        self._program = program_of(code)
        self._target = self._program.target
        if self.metadata[".wavefront_size"] != self._target.lanes:
            raise Unsupported(f"{self.metadata['.wavefront_size']}-lane waves on {self._target.name}")
        descriptor = code.symbols[self.metadata[".symbol"]].address
        entry, self._resources, self._properties = struct.unpack_from("<16xq28xIH", code.loaded, descriptor)
        self._entry = descriptor + entry
        arguments = self.metadata.get(".args", [])
        self.parameters = [argument for argument in arguments if not argument[".value_kind"].startswith("hidden")]
        self._hidden = arguments[len(self.parameters) :]

    def launch(self, grid, block, arguments, dynamic_lds=0, **options):
        """Run with tensors, which are all the memory it may touch, and ctypes values as arguments."""
        tensors = [argument for argument in arguments if hasattr(argument, "data_ptr")]
        values = [struct.pack("<Q", a.data_ptr()) if hasattr(a, "data_ptr") else bytes(a) for a in arguments]
        return self.run(grid, block, self.pack(values), [span(tensor) for tensor in tensors], dynamic_lds, **options)

    def pack(self, values):
        """Lay out the bytes of each explicit argument."""
        sizes = [parameter[".size"] for parameter in self.parameters]
        if [len(value) for value in values] != sizes:
            raise Fault(f"{self.name} takes arguments of {sizes} bytes, not {[len(value) for value in values]}")
        packed = b""
        for parameter, value in zip(self.parameters, values, strict=True):
            packed = packed.ljust(parameter[".offset"], b"\0") + value
        return packed

    def run(
        self, grid, block, packed, ranges, dynamic_lds, check_initialised=True, instruction_limit=_INSTRUCTION_LIMIT
    ):
        """Run with packed arguments, and the (start, end) address ranges it may touch."""
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        lds_bytes = self.metadata[".group_segment_fixed_size"] + dynamic_lds
        self._check_shape(grid, block, lds_bytes)
        segment = self._argument_segment(packed, grid, block, dynamic_lds)
        threads = [blocks * size for blocks, size in zip(grid, block, strict=True)]
        packet = np.frombuffer(struct.pack("<4x3H2x3I4xI32x", *block, *threads, lds_bytes), np.uint8)
        memory = GlobalMemory([*ranges, *map(_range_of, (segment, packet, self._program.image))])
        scratch_bytes = self.metadata[".private_segment_fixed_size"]
        scratch_bytes += _STACK_BYTES * self.metadata.get(".uses_dynamic_stack", False)

        lanes, executed = self._target.lanes, 0
        waves_per_group = -(-math.prod(block) // lanes)
        groups_per_batch = _THREADS_PER_BATCH // (waves_per_group * lanes)
        for first in range(0, math.prod(grid), groups_per_batch):
            groups = np.arange(first, min(first + groups_per_batch, math.prod(grid)))
            count = len(groups) * waves_per_group
            lds = Lds(len(groups), waves_per_group, lanes, lds_bytes, check_initialised)
            w = Waves(self._target, count, memory, lds, Scratch(count * lanes, scratch_bytes))
            self._set_pointers(w, segment, packet, scratch_bytes)
            self._set_ids(w, groups.repeat(waves_per_group), np.arange(count) % waves_per_group, grid, block)
            try:
                with np.errstate(all="ignore"):
                    executed += scheduler.run(self._program, w, self._entry, waves_per_group, instruction_limit)
            except Fault as fault:
                raise type(fault)(f"{fault}, in {self.name} on {self._target.name}") from None
        return Launch(self.name, grid, block, lds_bytes, executed)

    def _check_shape(self, grid, block, lds_bytes):
        most_threads = self.metadata[".max_flat_workgroup_size"]
        if not 0 < math.prod(block) <= most_threads:
            raise Fault(f"{self.name} takes 1 to {most_threads} threads a block, not {block}")
        if not all(0 < blocks * size < 1 << 32 for blocks, size in zip(grid, block, strict=True)):
            raise Fault(f"{self.name} cannot be launched with a grid of {grid} blocks of {block}")
        if lds_bytes > self._target.lds_bytes:
            raise Fault(
                f"{self.name} asks for {lds_bytes} bytes of LDS; {self._target.name} has {self._target.lds_bytes}"
            )

    def _argument_segment(self, packed, grid, block, dynamic_lds):
        needed = max((parameter[".offset"] + parameter[".size"] for parameter in self.parameters), default=0)
        if len(packed) < needed:
            raise Fault(f"{self.name} takes {needed} bytes of arguments, not {len(packed)}")
        hidden = {"hidden_dynamic_lds_size": dynamic_lds, "hidden_grid_dims": 3}
        for axis, blocks, size in zip("xyz", grid, block, strict=True):
            hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": size}
        # The compiler widens scalar loads past the last argument. The other hidden arguments are zero.
        segment = bytearray(packed[:needed].ljust(self.metadata[".kernarg_segment_size"] + 64, b"\0"))
        for argument in self._hidden:
            offset, size = argument[".offset"], argument[".size"]
            segment[offset : offset + size] = hidden.get(argument[".value_kind"], 0).to_bytes(size, "little")
        return np.frombuffer(segment, np.uint8)

    def _set_pointers(self, w, segment, packet, scratch_bytes):
        """The user registers. Preloaded arguments are left to the prologue that loads them on older firmware."""
        queue = dispatch_id = flat_scratch = (0, 0)
        offered = (
            SCRATCH_DESCRIPTOR,
            _halves(packet.ctypes.data),
            queue,
            _halves(segment.ctypes.data),
            dispatch_id,
            flat_scratch,
            (scratch_bytes,),
        )
        words = [word for bit, words in enumerate(offered) if self._properties >> bit & 1 for word in words]
        w.scalars[:, : len(words)] = words

    def _set_ids(self, w, group, wave_in_group, grid, block):
        z, y, x = np.unravel_index(group, grid[::-1])
        if self._target.generation == 12:
            w.scalars[:, FIRST_TTMP + 7 : FIRST_TTMP + 10] = np.stack([y | z << 16, wave_in_group << 25, x], 1)
        else:
            if self._resources >> 10 & 1:
                raise Unsupported("the workgroup info register")
            values = [axis for bit, axis in enumerate((x, y, z), 7) if self._resources >> bit & 1]
            if self._target.name == "gfx90a":
                values.append(0)  # the wave's offset into scratch
            for register, value in enumerate(values, self._resources >> 1 & 31):
                w.scalars[:, register] = value
        thread = wave_in_group[:, None] * w.lanes + np.arange(w.lanes)
        w.v[0] = thread % block[0] | thread // block[0] % block[1] << 10 | thread // (block[0] * block[1]) << 20
        w.s64[EXEC // 2][:] = 0
        w.set_scalars(EXEC, np.packbits(thread < math.prod(block), axis=1, bitorder="little").view(np.uint32))
