"""Run AMD machine code on the CPU: gfx90a, gfx942, gfx950, gfx1100 and gfx1201. For tests only.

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

    (code,) = tools.amd_code.code_objects(Path("kernel.hsaco"))
    emulator.Kernel(code, "name").launch(grid, block, [tensor, ctypes.c_int(3)], dynamic_lds=0)

An `Unsupported` instruction is usually one line in scalar.py or arithmetic.py. `unsupported_instructions(code)` lists
all that a code object needs. See docs/emulator.md for what is and is not modelled.
"""

from .faults import Fault, OutOfBounds, Race, Uninitialised, Unsupported
from .kernel import Kernel, Launch
from .program import unsupported_instructions
from .runtime import Device, compile_hip, load_runtime
from .targets import TARGETS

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
