"""Groups kernel instances into translation units: parsing the toolkit's headers costs more than most instances do."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from tools.instances.kinds import ELEMENTS, FEATURE_SETS, KINDS, Instance
from tools.instances.libraries import Library

FOLDER = "units"  # beside a library's instances; CMakeLists.txt compiles what it holds
_DTYPES = {f"{len(tag)}{tag}": dtype for dtype, tag in ELEMENTS.items()}  # by their mangled names
_UNIT = re.compile(rf"({'|'.join(KINDS)})_({'|'.join(FEATURE_SETS)})")
_TILE_DIMS = re.compile(r"TilesI.*?Li(\d+)E(?:Li(\d+)E)?")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def unit_files(library: Library, only: Sequence[str] = ()) -> dict[str, str]:
    """File name -> text. A unit that holds instances which match `only` holds no others."""
    units: dict[str, list[str]] = {}
    for instance in library.every_instance():
        units.setdefault(f"{instance.kind.name}_{instance.feature_set}", []).append(instance.name)
    return {
        f"{FOLDER}/{unit}.cu": "".join(f'#include "{n}.cu"\n' for n in [n for n in names if matches(n, only)] or names)
        for unit, names in units.items()
    }


def instance_names(library: Library) -> list[str]:
    return [instance.name for instance in library.every_instance()]


def source_name(object_file: Path) -> str:
    return Path(object_file.stem).stem


def is_unit(source: str) -> bool:
    return bool(_UNIT.fullmatch(source))


def has_features(source: str) -> bool:
    """Whether the kernels of a unit, or of an instance, do more than plain attention."""
    kind = KINDS.get(source.partition("_")[0])
    return source.rpartition("_")[2] in FEATURE_SETS[1:] or (kind is not None and kind.has_every_feature)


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
    kind = KINDS[unit[1]]
    value_dim = (kind.has_value_dim and dims[2]) or dims[1]  # without one, a second number means something else
    return Instance(kind, dtype, int(dims[1]), int(value_dim), unit[2]).name
