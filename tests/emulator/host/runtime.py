"""The Python side of the stand-in HIP runtime: it builds and loads it, and runs the launches it receives."""

import ctypes
import functools
import hashlib
import os
import struct
import subprocess
from pathlib import Path

import torch

from tests.emulator.faults import Fault, OutOfBounds
from tests.emulator.kernel import Kernel
from tests.emulator.state.memory import span
from tests.emulator.targets import TARGETS
from tools import rocm_toolchain
from tools.machine_code import amd_code

_HERE = Path(__file__).parent
_BUILD = _HERE.parents[2] / "build" / "emulator"
_UNBOUNDED = 1 << 40
_ordinals = {}


class _Request(ctypes.Structure):
    _fields_ = (
        ("image", ctypes.c_void_p),
        ("image_size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("dynamic_lds", ctypes.c_size_t),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("packed", ctypes.c_void_p),
        ("packed_size", ctypes.c_size_t),
    )


_LaunchCallback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(_Request))
_AccessCallback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t, ctypes.c_size_t)


class _Device(ctypes.Structure):
    _fields_ = (
        ("architecture", ctypes.c_char_p),
        ("ordinal", ctypes.c_int),
        ("lanes", ctypes.c_int),
        ("lds_bytes", ctypes.c_int),
        ("compute_units", ctypes.c_int),
        ("launch", _LaunchCallback),
        ("may_access", _AccessCallback),
    )


def _compile(sources, library, flags):
    prefix = rocm_toolchain.default_prefix()
    if not rocm_toolchain.is_installed(prefix):
        raise FileNotFoundError("the HIP toolchain is missing: run `python -m tools.rocm_toolchain`")
    library.parent.mkdir(parents=True, exist_ok=True)
    unfinished = library.with_suffix(f".{os.getpid()}.tmp")
    command = [prefix / "llvm/bin/clang++", "-std=c++20", "-O2", "-fPIC", "-shared", *flags, *sources, "-o", unfinished]
    subprocess.run(command, check=True)
    unfinished.replace(library)


def compile_hip(source, library, architectures, *flags):
    """Build one HIP source file into a shared library with the pinned toolchain."""
    prefix = rocm_toolchain.default_prefix()
    hip = ["-x", "hip", f"--rocm-path={prefix}", f"--offload-arch={','.join(architectures)}"]
    # Not -L: that folder also holds conda's libgcc, which is newer than the one we run with.
    _compile([source], Path(library), [*hip, f"-Wl,{prefix}/lib/libamdhip64.so", *flags])


@functools.cache
def load_runtime():
    """Load the stand-in under the real runtime's name, so that HIP libraries loaded later bind to it."""
    prefix, torch_root = rocm_toolchain.default_prefix(), Path(torch.__file__).parent
    if "libamdhip64" in Path("/proc/self/maps").read_text():
        raise RuntimeError("the real HIP runtime is already loaded: call load_runtime() first, and not on ROCm's torch")
    sources = [_HERE / "hip_runtime.cpp", _HERE / "allocator.cpp"]
    flags = [
        *("-D__HIP_PLATFORM_AMD__", f"-I{prefix}/include", "-Wl,-soname,libamdhip64.so.6"),
        *(f"-I{torch_root}/include", f"-L{torch_root}/lib", "-lc10"),
    ]
    inputs = repr([torch.__version__, flags, [source.read_text() for source in sources]])
    library = _BUILD / f"runtime-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _compile(sources, library, flags)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@functools.cache
def _code_object(image, image_size, architecture):
    if image_size:
        code = amd_code.CodeObject(ctypes.string_at(image, image_size))
        if code.architecture != architecture:
            raise Fault(f"a module for {code.architecture} was launched on {architecture}")
        return code
    # A bundle's header says how long it is.
    images = dict(amd_code.bundle_entries(memoryview((ctypes.c_uint8 * _UNBOUNDED).from_address(image)).cast("B")))
    if architecture not in images:
        raise Fault(f"the library has no code for {architecture}, only for {', '.join(images)}")
    return amd_code.CodeObject(images[architecture])


def _possible_pointers(arguments):
    """Pointers hide inside structures, so every aligned word may be one.

    A view of packed sequences starts a whole length before its tensor (`ending_at_offsets` in sequences.h).
    """
    view = struct.Struct("<Qqqqiiii")
    words = list(struct.unpack_from(f"<{len(arguments) // 8}Q", arguments))
    for offset in range(0, len(arguments) - view.size + 1, 8):
        data, batch_stride, _, row_stride, batch, _, length, _ = view.unpack_from(arguments, offset)
        if batch_stride == row_stride and batch == length + 1:
            words.append((data + 2 * length * row_stride) % 2**64)
    return words


class Device:
    """The GPU that HIP libraries see inside a `with` block. `options` go to `Kernel.run`.

    `architecture` may carry features, as in "gfx90a:sramecc+:xnack-". Each kind of device has an `ordinal` of its own,
    which hipGetDevice returns, so that host code may cache facts by device as it would on a machine with several.
    """

    def __init__(self, architecture, compute_units=8, **options):
        self.target = TARGETS[architecture.partition(":")[0]]
        self.ordinal = _ordinals.setdefault((architecture, compute_units), len(_ordinals))
        self.launches = []
        self._options, self._declared, self._failure = options, [], None
        callbacks = _LaunchCallback(self._guarded(self._launch)), _AccessCallback(self._guarded(self._check_access))
        facts = self.ordinal, self.target.lanes, self.target.lds_bytes, compute_units
        self._native = _Device(architecture.encode(), *facts, *callbacks)

    def __enter__(self):
        load_runtime().emulator_set_device(ctypes.byref(self._native))
        load_runtime().emulator_track_allocations(True)
        return self

    def __exit__(self, *_):
        load_runtime().emulator_track_allocations(False)
        load_runtime().emulator_set_device(None)
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def declare(self, *tensors):
        """Make tensors device memory, from their first element to their last, and keep them alive."""
        self._declared += tensors

    def _guarded(self, callback):
        """An exception cannot cross the host code, so it waits for the end of the block."""

        def guarded(*arguments):
            try:
                callback(*arguments)
            except BaseException as failure:
                self._failure = self._failure or failure
                return False
            return True

        return guarded

    def _ranges_holding(self, address):
        if declared := [(start, end) for start, end in map(span, self._declared) if start <= address < end]:
            return declared
        bounds = (ctypes.c_size_t * 2)()
        found = load_runtime().emulator_find_allocation(ctypes.c_size_t(address), bounds) & 0xFF
        return [tuple(bounds)] if found else []

    def _check_access(self, address, size):
        if size and not any(address + size <= end for _, end in self._ranges_holding(address)):
            raise OutOfBounds(f"a memset of {size} bytes at {address:#x} leaves its buffer")

    def _launch(self, pointer):
        request = pointer.contents
        kernel = Kernel(_code_object(request.image, request.image_size, self.target.name), request.name.decode())
        if request.packed:
            packed = ctypes.string_at(request.packed, request.packed_size)
        else:
            sizes = [parameter[".size"] for parameter in kernel.parameters]
            packed = kernel.pack([ctypes.string_at(request.arguments[n], size) for n, size in enumerate(sizes)])
        ranges = [bounds for address in _possible_pointers(packed) for bounds in self._ranges_holding(address)]
        grid, block = tuple(request.grid), tuple(request.block)
        self.launches.append(kernel.run(grid, block, packed, ranges, request.dynamic_lds, **self._options))
