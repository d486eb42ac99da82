"""The variant table: which native libraries exist, and which kernel instances each holds."""

from dataclasses import dataclass

ELEMENTS = {"bfloat16": "BFloat16", "float16": "Float16"}
DIRECTIONS = ("forward", "backward")


@dataclass(frozen=True)
class Instance:
    """One explicit instantiation of a launcher, compiled as a file of its own."""

    direction: str
    dtype: str
    head_dim: int
    value_dim: int

    @property
    def filename(self) -> str:
        return f"{self.direction}_{self.dtype}_{self.head_dim}_{self.value_dim}.cu"


@dataclass(frozen=True)
class Library:
    """One native backend: `cuda/binding`, the sources in `cuda/<folder>`, and its instances."""

    name: str
    folder: str
    architectures: dict[int, str]  # compute capability (90 for 9.0) -> nvcc's name for the machine code
    dtypes: tuple[str, ...]
    dims: dict[str, tuple[tuple[int, int], ...]]  # direction -> (head dim, value dim) buckets

    @property
    def filename(self) -> str:
        return f"libattnmux_{self.name}.so"

    def instances(self, direction: str) -> list[Instance]:
        """Smallest dims first: the host code takes the first instance that fits."""
        return [Instance(direction, dtype, *dims) for dims in sorted(self.dims[direction]) for dtype in self.dtypes]


LIBRARIES = (
    Library(
        name="hopper",
        folder="hopper",
        architectures={90: "sm_90a"},
        dtypes=("bfloat16", "float16"),
        dims={
            "forward": ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256)),
            "backward": ((64, 64), (128, 128), (256, 256)),
        },
    ),
)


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
            "max_head_dim": max(head_dim for head_dim, _ in self.library.dims["forward"]),
        }


def generated_files(library: Library) -> dict[str, str]:
    """File name -> text, for each instance and for the header that lists them."""
    files = {}
    header = ["#pragma once"]
    for direction in DIRECTIONS:
        entries = []
        for instance in library.instances(direction):
            arguments = f"{ELEMENTS[instance.dtype]}, {instance.head_dim}, {instance.value_dim}"
            entries.append(f"X({arguments})")
            files[instance.filename] = (
                f'#include "{library.folder}/{direction}.cuh"\n'
                f"template void attnmux::{library.folder}::launch_{direction}<attnmux::{arguments}>"
                f"(const attnmux::{direction.title()}Params&, const attnmux::Launch&);\n"
            )
        header.append(f"#define ATTNMUX_{direction.upper()}_INSTANCES(X) {' '.join(entries)}")
    files[f"{library.folder}_instances.h"] = "\n".join(header) + "\n"
    return {name: f"// Generated from tools/variants.py.\n{text}" for name, text in files.items()}
