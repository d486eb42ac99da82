"""Checks that a native library can load under any torch from 2.10 on, and any Python."""

import re
import subprocess
from pathlib import Path

_ALLOWED_LIBRARIES = re.compile(
    r"(libtorch_cpu|libamdhip64|libstdc\+\+|libgcc_s|libc|libm|libdl|librt|libpthread|ld-linux[\w-]*)\.so[.\d]*"
)
_ALLOWED_SYMBOLS = re.compile(
    r"(aoti_)?torch_\w+"  # torch's stable C interface
    r"|\S+@(GLIBC|GLIBCXX|CXXABI|GCC|hip)_[\w.]+"
    r"|_ITM_\w+|__gmon_start__|__cxa_finalize"  # the optional hooks of gcc's start-up files
)


def _read(path: Path, *options: str) -> str:
    return subprocess.run(["readelf", "--wide", *options, path], capture_output=True, text=True, check=True).stdout


def needed_libraries(path: Path) -> list[str]:
    return re.findall(r"\(NEEDED\).*\[(.*)\]", _read(path, "--dynamic"))


def needed_symbols(path: Path) -> list[str]:
    return re.findall(r" UND (\S+)", _read(path, "--dyn-syms"))


def find_faults(path: Path) -> list[str]:
    faults = [f"links to {name}" for name in needed_libraries(path) if not _ALLOWED_LIBRARIES.fullmatch(name)]
    faults += [f"needs the symbol {name}" for name in needed_symbols(path) if not _ALLOWED_SYMBOLS.fullmatch(name)]
    return [f"{path.name} {fault}" for fault in faults]
