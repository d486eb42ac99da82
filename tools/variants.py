"""The variant table: which native libraries exist, and which kernel instances each holds."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from tools import decode_instances
from tools.aotriton import tiles

ELEMENTS = {"bfloat16": "BFloat16", "float16": "Float16"}
DIRECTIONS = ("forward", "backward")
FLAVOURS = ("plain", "masked", "full")  # each serves all that the ones before it do; see cuda/common/variations.h
EMULATED_CK_PATTERNS = ("*_bfloat16_64_*", "*_float16_128_*")  # the varied instances that `make test-rocm` builds

Platform = Literal["cuda", "hip"]


@dataclass(frozen=True)
class Instance:
    """One explicit instantiation of a launcher, compiled as a file of its own."""

    direction: str
    dtype: str
    head_dim: int
    value_dim: int
    flavour: str = "plain"

    @property
    def filename(self) -> str:
        suffix = "" if self.flavour == "plain" else f"_{self.flavour}"
        return f"{self.direction}_{self.dtype}_{self.head_dim}_{self.value_dim}{suffix}.cu"


@dataclass(frozen=True)
class Library:
    """One native backend: the binding, the shared host code, the sources in `cuda/<folder>`, and its instances."""

    name: str
    folder: str
    platform: Platform
    architectures: dict[str, str]  # a GPU's architecture -> the compiler's name for machine code that runs on it
    dtypes: tuple[str, ...]
    dims: dict[str, tuple[tuple[int, int], ...]]  # direction -> (head dim, value dim) buckets
    flavours: tuple[str, ...] = ("plain",)
    plain_only: tuple[tuple[int, int], ...] = ()  # buckets whose other flavours are left to the next wider one
    varied_patterns: tuple[str, ...] = ("*",)  # of the file names of the instances past plain that are built
    has_images: bool = False  # its kernels are Triton images beside it, and it has no instances
    # What a slim build leaves out, with the settings that say so, for the refusals to name.
    disabled: dict[str, str] = field(default_factory=dict)
    head_dims_setting: str | None = None

    @property
    def filename(self) -> str:
        return f"libattnmux_{self.name}.so"

    def instances(self, direction: str) -> list[Instance]:
        """Smallest dims first, and then plainest first: the host code takes the first instance that fits."""
        every = [
            Instance(direction, dtype, *dims, flavour)
            for dims in sorted(self.dims.get(direction, ()))
            for flavour in self.flavours
            if flavour == "plain" or dims not in self.plain_only
            for dtype in self.dtypes
        ]
        return [
            instance
            for instance in every
            if instance.flavour == "plain" or any(fnmatchcase(instance.filename, each) for each in self.varied_patterns)
        ]


_NVIDIA = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121")
_AMD = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
_VENDORS: dict[Platform, tuple[str, ...]] = {"cuda": _NVIDIA, "hip": _AMD}
_SQUARE = ((64, 64), (128, 128), (256, 256))

LIBRARIES = (
    Library(
        name="hopper",
        folder="hopper",
        platform="cuda",
        architectures={"sm_90": "sm_90a"},
        dtypes=("bfloat16", "float16"),
        dims={
            "forward": ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)),
            "backward": ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)),
        },
        flavours=FLAVOURS,
        plain_only=((96, 96), (192, 192)),
    ),
    Library(
        name="cuda",
        folder="portable",
        platform="cuda",
        architectures={
            **{name: name for name in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")},
            "sm_103": "sm_100",
            "sm_121": "sm_120",
        },
        dtypes=("bfloat16", "float16"),
        dims={"forward": _SQUARE, "backward": _SQUARE},
        flavours=("plain", "full"),
    ),
    Library(
        name="ck",
        folder="portable",
        platform="hip",
        architectures={name: name for name in _AMD},
        dtypes=("bfloat16", "float16"),
        dims={"forward": _SQUARE, "backward": _SQUARE},
        flavours=("plain", "full"),
    ),
    *(
        Library(
            name="aotriton",
            folder="aotriton",
            platform=platform,
            architectures={name: name for name in names},
            dtypes=tiles.DTYPES,
            dims=dict.fromkeys(DIRECTIONS, (*_SQUARE, (tiles.MAX_HEAD_DIM, tiles.MAX_HEAD_DIM))),
            flavours=("plain", "full"),
            has_images=True,
        )
        for platform, names in _VENDORS.items()
    ),
)


def supported_architectures(platform: Platform) -> list[str]:
    names = (name for library in LIBRARIES if library.platform == platform for name in library.architectures)
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Target:
    """A library, and the architectures that this build compiles it for."""

    library: Library
    architectures: tuple[str, ...]

    def info(self) -> dict[str, object]:
        """This library's entry in build_info.json."""
        return {
            "library": self.library.filename,
            "architectures": list(self.architectures),
            "dtypes": list(self.library.dtypes),
            "flavours": list(self.library.flavours),
            "max_head_dim": max(head_dim for head_dim, _ in self.library.dims["forward"]),
            "head_dims": sorted(map(list, self.library.dims["forward"])),
            "head_dims_setting": self.library.head_dims_setting,
            "disabled": dict(self.library.disabled),
        }


def generated_files(library: Library) -> dict[str, str]:
    """File name -> text, for each instance and for the header that lists them."""
    files = {}
    header = ["#pragma once", f"#define ATTNMUX_KERNELS {library.folder}"]
    for direction in DIRECTIONS:
        entries = []
        for instance in library.instances(direction):
            arguments = f"{ELEMENTS[instance.dtype]}, {instance.head_dim}, {instance.value_dim}"
            flavour = instance.flavour.title()
            entries.append(f"X({arguments}, {flavour})")
            files[instance.filename] = (
                f'#include "{library.folder}/{direction}.cuh"\n'
                f"template void attnmux::{library.folder}::launch_{direction}"
                f"<attnmux::{arguments}, attnmux::Flavour::{flavour}>"
                f"(const attnmux::{direction.title()}Params&, const attnmux::Launch&);\n"
            )
        header.append(f"#define ATTNMUX_{direction.upper()}_INSTANCES(X) {' '.join(entries)}")
    if library.folder == "portable" and "paged" not in library.disabled:
        caches = library.dtypes if "fp8" in library.disabled else (*library.dtypes, "float8")
        decoders = [(dtype, head_dim) for head_dim, _ in sorted(library.dims["forward"]) for dtype in caches]
        files |= decode_instances.files(decoders)
        header.append(decode_instances.listing(decoders))
    files["instances.h"] = "\n".join(header) + "\n"
    return {name: f"// Generated from tools/variants.py.\n{text}" for name, text in files.items()}
