"""The rules that portable instances and AMD's Triton images are held to, and their rows in the audit's table."""

import json
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from tools.instances import units
from tools.instances.kinds import KINDS
from tools.machine_code import amd, amd_limits, nvidia
from tools.machine_code.amd_code import BUNDLE_MAGIC, CodeObject
from tools.machine_code.kernel import DYNAMIC_SHARED, Kernel, main_loop

LARGEST_SPILL_FREE_HEAD_DIM = 128
_INSTANCE = re.compile(rf"(?:{'|'.join(KINDS)})_[a-z0-9]+_(\d+)_\d+")
# Passes around the main kernels that multiply no matrices. Every other kernel of an instance must.
_ELEMENTWISE = re.compile(r"_(prepare|plan|finish)_kernel")
_NOT_PLAIN = "LongSums"  # forward over very many keys, which may spill a few registers
_ROW = "{:<42} {:<8} {:>9} {:>6} {:>7} {:>9} {:>6} {:>6} {:>10} {:>5} {:>5}  {}"
_RESOURCES, _COUNTS = ("registers", "spills", "shared", "occupancy"), ("loop", "matrix", "per matrix", "port", "LDS")
HEADER = _ROW.format("source", "target", *_RESOURCES, *_COUNTS, "kernel")


def head_dim(source: str) -> int | None:
    """Of a kernel instance, by its file's name; None for any other source."""
    match = _INSTANCE.match(source)
    return int(match[1]) if match else None


def may_spill(source: str) -> bool:
    return units.has_features(source) or (head_dim(source) or 0) > LARGEST_SPILL_FREE_HEAD_DIM


def check(path: Path, readable: Callable[[str], str], only: Sequence[str]) -> list[str]:
    """Prints a row for each kernel of the instances in an object file that match `only`, and returns the faults."""
    source = units.source_name(path)
    kernels: dict[str, list[Kernel]] = {name: [] for name in units.members(path)}
    for kernel in (amd if BUNDLE_MAGIC in path.read_bytes() else nvidia).read_kernels(path):
        kernels.setdefault(units.instance_of(kernel.symbol, source), []).append(kernel)
    return [
        f"{name}: {fault}"
        for name, own in kernels.items()
        if name == source or units.matches(name, only)
        for fault in _check_instance(name, own, readable)
    ]


def _check_instance(source: str, kernels: list[Kernel], readable: Callable[[str], str]) -> list[str]:
    faults = [] if kernels else ["holds no kernel"]
    served = set()
    for kernel in kernels:
        if kernel.is_placeholder:
            continue
        multiplies = not _ELEMENTWISE.search(kernel.symbol)
        if multiplies:
            served.add(kernel.architecture)
        spills = may_spill(source) or _NOT_PLAIN in kernel.symbol
        faults += _check_kernel(source, readable(kernel.symbol), kernel, multiplies, spills)
    unserved = set() if units.is_unit(source) else {kernel.architecture for kernel in kernels} - served
    return faults + [f"has no attention kernel for {architecture}" for architecture in sorted(unserved)]


def check_images(manifest: Path, only: Sequence[str]) -> list[str]:
    """The same as `check`, for one AMD target's Triton images that sum 16-bit products."""
    faults = []
    for image_set in json.loads(manifest.read_text())["image_sets"]:
        spills = image_set["has_features"] or image_set["head_dim"] > LARGEST_SPILL_FREE_HEAD_DIM
        for image in image_set["images"]:
            source = Path(image["file"]).stem
            multiplies = image["columns"] and image["kernel"] != "merge_splits"
            if image_set["dtype"] != "float32" and multiplies and units.matches(source, only):
                code = CodeObject(zlib.decompress(manifest.with_name(image["file"]).read_bytes()))
                kernel = amd.read_kernel(code, image["symbol"], image["shared_bytes"])
                faults += [f"{source}: {fault}" for fault in _check_kernel(source, "aotriton", kernel, True, spills)]
    return faults


def _check_kernel(source: str, name: str, kernel: Kernel, multiplies: bool, spills: bool) -> list[str]:
    """Prints its row too."""
    loop, problems = main_loop(kernel.instructions), _resource_faults(kernel, spills)
    counts: list[object] = ["-"] * len(_COUNTS)
    if loop is not None:
        problems += amd_limits.find_faults(source, kernel, loop)
        counts[:3] = loop.instructions, loop.matrix_instructions, f"{loop.instructions / loop.matrix_instructions:.1f}"
        counts[3:] = [f"{load:.2f}" for load in loop.loads] if loop.loads else counts[3:]
    elif multiplies:
        problems.append("has no matrix instruction in a loop")
    shared = "?" if kernel.shared_bytes is None else kernel.shared_bytes
    resources = kernel.registers, kernel.spill_bytes, shared, f"{kernel.occupancy:g}"
    print(_ROW.format(source, kernel.architecture, *resources, *counts, name), flush=True)
    return [f"{name} on {kernel.architecture} {problem}" for problem in problems]


def _resource_faults(kernel: Kernel, spills: bool) -> list[str]:
    faults = list(kernel.hazards)
    if kernel.spill_bytes and not spills:
        faults.append(f"spills {kernel.spill_bytes} bytes")
    if illegal := [each.address for each in kernel.instructions if each.is_illegal]:
        faults.append(f"has an illegal instruction at {illegal[0]:#x}")
    if kernel.shared_bytes is None:
        faults.append(f"uses dynamic shared memory and does not state its size in `{DYNAMIC_SHARED}`")
    elif kernel.shared_bytes > kernel.shared_limit:
        faults.append(f"needs {kernel.shared_bytes} bytes of shared memory; the limit is {kernel.shared_limit}")
    return faults
