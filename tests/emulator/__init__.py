"""Run AMD machine code on the CPU, for each AMD GPU in tools/targets.py. For tests only.

Through a library's own host code, with CPU tensors standing for device memory:

    from tests import emulator

    emulator.load_runtime()                  # once, before any HIP library is loaded
    library = ctypes.CDLL("libkernels.so")   # or torch.ops.load_library
    with emulator.Device("gfx942") as device:
        x = torch.randn(64)                  # allocated inside the block, by Python or C++: device memory
        device.declare(older_tensor)         # allocated before it: must be declared
        library.launch(ctypes.c_void_p(x.data_ptr()))
    device.launches                          # name, grid, block, LDS bytes and instruction count of each

A kernel may touch only the allocations that its arguments point into. Inside the block `torch.empty` is full of NaN.
A failed launch returns an error to the host code, and the block then raises the `Fault` that names the instruction.
`compile_hip(source, library, architectures)` builds such a library from one file.

One kernel of a code object, with no host code:

    (code,) = tools.machine_code.amd_code.code_objects(Path("kernel.hsaco"))
    emulator.Kernel(code, "name").launch(grid, block, [tensor, ctypes.c_int(3)], dynamic_lds=0)

An `Unsupported` instruction is usually one line in instructions/scalar.py or arithmetic.py.
`unsupported_instructions(code)` lists all that a code object needs. docs/internals/emulator.md says what is modelled.
"""

from tests.emulator.faults import Fault, OutOfBounds, Race, Uninitialised, Unsupported
from tests.emulator.host.runtime import Device, compile_hip, load_runtime
from tests.emulator.kernel import Kernel, Launch
from tests.emulator.program import unsupported_instructions
from tests.emulator.targets import TARGETS

__all__ = [
    "TARGETS",
    "Device",
    "Fault",
    "Kernel",
    "Launch",
    "OutOfBounds",
    "Race",
    "Uninitialised",
    "Unsupported",
    "compile_hip",
    "load_runtime",
    "unsupported_instructions",
]
