"""Read AMD code objects: find them in a library, and give each kernel's metadata and machine code."""

from __future__ import annotations

import functools
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tools.rocm_toolchain import LLVM_ROOT

BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_LOADED_SEGMENT = 1


class Line(NamedTuple):
    """One disassembled instruction."""

    address: int
    size: int
    text: str

    @property
    def branch_target(self) -> int | None:
        if not self.text.startswith(("s_branch", "s_cbranch")):
            return None
        words = int(self.text.split()[1], 0) & 0xFFFF
        return self.address + self.size + 4 * (words - 2 * (words & 0x8000))


class Symbol(NamedTuple):
    address: int
    size: int


def llvm_tool(name: str) -> str:
    """The path of an LLVM program: ROCM_PATH's, the pinned toolchain's, or the one on PATH."""
    folders = [f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/llvm/bin", str(LLVM_ROOT / "bin"), *os.get_exec_path()]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise FileNotFoundError(f"{name} not found: set ROCM_PATH, or run `python -m tools.rocm_toolchain`")


def bundle_entries(bundle: memoryview) -> Iterator[tuple[str, bytes]]:
    """The (architecture, ELF image) pairs of the offload bundle that `bundle` starts with."""
    if bytes(bundle[: len(BUNDLE_MAGIC)]) != BUNDLE_MAGIC:
        raise ValueError("not an uncompressed offload bundle: build without --offload-compress")
    (count,) = struct.unpack_from("<Q", bundle, len(BUNDLE_MAGIC))
    cursor = len(BUNDLE_MAGIC) + 8
    for _ in range(count):
        offset, size, name_size = struct.unpack_from("<3Q", bundle, cursor)
        cursor += 24 + name_size
        if architecture := re.search(rb"gfx\w+", bytes(bundle[cursor - name_size : cursor])):
            yield architecture[0].decode(), bytes(bundle[offset : offset + size])


def code_objects(path: Path) -> list[CodeObject]:
    """Every code object of a host library or object file, or the one that a .hsaco file is."""
    data = path.read_bytes()
    if data[18:20] == b"\xe0\x00":  # e_machine is EM_AMDGPU
        return [CodeObject(data)]
    starts = [match.start() for match in re.finditer(BUNDLE_MAGIC + b"[\x01-\xff]\0{7}", data)]
    return [CodeObject(image) for start in starts for _, image in bundle_entries(memoryview(data)[start:])]


class CodeObject:
    """One ELF image for one architecture."""

    def __init__(self, image: bytes) -> None:
        self.image = image

    def _inspect(self, tool: str, *flags: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".hsaco") as file:
            file.write(self.image)
            file.flush()
            return subprocess.check_output([llvm_tool(tool), *flags, file.name], text=True)

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        notes = self._inspect("llvm-readelf", "--notes")
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        return yaml.load(notes[notes.index("---") : notes.rindex("...")], loader)

    @property
    def architecture(self) -> str:
        return re.findall(r"gfx\w+", self._metadata["amdhsa.target"])[0]

    @functools.cached_property
    def kernels(self) -> dict[str, dict[str, Any]]:
        """Each kernel's metadata (`.args`, `.vgpr_count` and so on) by its mangled name."""
        return {kernel[".name"]: kernel for kernel in self._metadata["amdhsa.kernels"]}

    @functools.cached_property
    def symbols(self) -> dict[str, Symbol]:
        rows = re.findall(r"^(\w+) (\w+) \w (\S+)$", self._inspect("llvm-nm", "--print-size"), re.MULTILINE)
        return {name: Symbol(int(address, 16), int(size, 16)) for address, size, name in rows}

    @functools.cached_property
    def loaded(self) -> bytearray:
        """The image as a loader lays it out: an index is a virtual address."""
        (table,) = struct.unpack_from("<Q", self.image, 32)
        entry_size, count = struct.unpack_from("<HH", self.image, 54)
        memory = bytearray()
        for index in range(count):
            kind, offset, address, stored, size = struct.unpack_from(
                "<I4xQQ8xQQ", self.image, table + index * entry_size
            )
            if kind == _LOADED_SEGMENT:
                memory.extend(bytes(max(0, address + size - len(memory))))
                memory[address : address + stored] = self.image[offset : offset + stored]
        return memory

    def disassemble(self, function: str) -> list[Line]:
        start, size = self.symbols[function]
        flags = ["-d", f"--start-address={start}", f"--stop-address={start + size}"]
        if self.architecture.startswith("gfx1"):
            flags.append("--mattr=+real-true16")  # or the high half of v0 is printed as v128
        listing = self._inspect("llvm-objdump", *flags)
        rows = re.findall(r"^\t(.*?)\s*// ([0-9A-F]+):((?: [0-9A-F]{8})+)", listing, re.MULTILINE)
        return [Line(int(address, 16), 4 * len(words.split()), text) for text, address, words in rows]
