"""Groups kernel instances into translation units: parsing the toolkit's headers costs more than most instances do."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from tools.variants import FLAVOURS, Library, generated_files

FOLDER = "units"  # beside a library's instances; CMakeLists.txt compiles what it holds
_DTYPES = {"8BFloat16": "bfloat16", "7Float16": "float16", "6Float8": "float8"}
_UNIT = re.compile(rf"(forward|backward|decode)_({'|'.join(FLAVOURS)})")
_TILE_DIMS = re.compile(r"TilesI.*?Li(\d+)E(?:Li(\d+)E)?")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def unit_files(library: Library, only: Sequence[str] = ()) -> dict[str, str]:
    """File name -> text. A unit that holds instances which match `only` holds no others."""
    units: dict[str, list[str]] = {}
    for name in instance_names(library):
        direction, *_, last = name.split("_")
        units.setdefault(f"{direction}_{last if last in FLAVOURS else FLAVOURS[0]}", []).append(name)
    return {
        f"{FOLDER}/{unit}.cu": "".join(f'#include "{n}.cu"\n' for n in [n for n in names if matches(n, only)] or names)
        for unit, names in units.items()
    }


def instance_names(library: Library) -> list[str]:
    return [name.removesuffix(".cu") for name in generated_files(library) if name.endswith(".cu")]


def source_name(object_file: Path) -> str:
    return Path(object_file.stem).stem


def is_unit(source: str) -> bool:
    return bool(_UNIT.fullmatch(source))


def members(object_file: Path) -> list[str]:
    """The instances that an object of a configured build is made of, or else the name of its one source."""
    if not is_unit(source_name(object_file)):
        return [source_name(object_file)]
    folder = object_file.parents[5]  # above CMakeFiles/TARGET.dir/generated/LIBRARY/units
    unit = folder.joinpath(*object_file.parts[-4:]).with_suffix("")
    return re.findall(r'"(\w+)\.cu"', unit.read_text())


def instance_of(symbol: str, source: str) -> str:
    """The instance that a kernel belongs to, by its mangled name. Kernels that instances share keep the source's."""
    unit, dims = _UNIT.fullmatch(source), _TILE_DIMS.search(symbol)
    dtype = next((name for mangled, name in _DTYPES.items() if mangled in symbol), None)
    if not (unit and dims and dtype):
        return source
    value_dim = dims[1] if unit[1] == "decode" else dims[2] or dims[1]  # decode's second number counts rows
    return f"{unit[1]}_{dtype}_{dims[1]}_{value_dim}_{unit[2]}".removesuffix(f"_{FLAVOURS[0]}")
