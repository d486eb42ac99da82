"""The native libraries, each with the dtypes, head dims and feature sets that it holds of each kind of kernel."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import get_args

from aotriton import tiles
from tools.instances.kinds import FEATURE_SETS, KINDS, Instance, Kind
from tools.targets import GPUS, Platform, supported_architectures

EMULATED_CK_PATTERNS = ("*_bfloat16_64_*", "*_float16_128_*")  # the instances past plain that `make test-rocm` builds
MLA_DIMS = (576, 512)  # of the widest prefill kernels, which serve head dim 512 too


@dataclass(frozen=True)
class Library:
    """One native backend: the binding, the shared host code, the sources in `cuda/<folder>`, and its instances."""

    name: str
    folder: str
    platform: Platform
    architectures: dict[str, str]  # a GPU's architecture -> the compiler's name for machine code that runs on it
    dtypes: tuple[str, ...]
    dims: dict[str, tuple[tuple[int, int], ...]]  # a kind of kernel -> its (head dim, value dim) buckets
    feature_sets: tuple[str, ...] = ("plain",)
    # The last feature set of some buckets. They leave the fuller ones to the next wider bucket.
    last_sets: dict[tuple[int, int], str] = field(default_factory=dict)
    fullest_only: tuple[tuple[int, int], ...] = ()  # buckets so wide that the features' branches cost them nothing
    left_out: tuple[str, ...] = ()  # globs on instances whose calls are rare, and which a wider or fuller one serves
    feature_patterns: tuple[str, ...] = ("*",)  # of the file names of the instances past plain that are built
    has_images: bool = False  # its kernels are Triton images beside it, and it has no instances
    # What a slim build leaves out, with the settings that say so, for the refusals to name.
    disabled: dict[str, str] = field(default_factory=dict)
    head_dims_setting: str | None = None

    @property
    def filename(self) -> str:
        return f"libattnmux_{self.name}.so"

    def _feature_sets(self, kind: Kind, dims: tuple[int, int]) -> tuple[str, ...]:
        if last := self.last_sets.get(dims) if kind.has_feature_set else "plain":
            return tuple(each for each in FEATURE_SETS[: FEATURE_SETS.index(last) + 1] if each in self.feature_sets)
        return self.feature_sets[-1:] if dims in self.fullest_only else self.feature_sets

    def instances(self, kind_name: str) -> list[Instance]:
        """Smallest dims first, and then plainest first: the host code takes the first instance that fits."""
        kind = KINDS[kind_name]
        dtypes = (*self.dtypes, "float8") if kind.reads_fp8 and "fp8" not in self.disabled else self.dtypes
        every = [
            Instance(kind, dtype, *dims, feature_set)
            for dims in sorted(self.dims.get(kind_name, ()))
            for feature_set in self._feature_sets(kind, dims)
            for dtype in dtypes
        ]
        return [
            instance
            for instance in every
            if not any(fnmatchcase(instance.name, each) for each in self.left_out)
            if instance.feature_set == "plain"
            or any(fnmatchcase(instance.filename, each) for each in self.feature_patterns)
        ]

    def every_instance(self) -> list[Instance]:
        return [instance for kind in self.dims for instance in self.instances(kind)]


_PORTABLE_NAMES: dict[Platform, str] = {"cuda": "cuda", "hip": "ck"}
_SQUARE = ((64, 64), (128, 128), (256, 256))
_PAGED = (*_SQUARE, MLA_DIMS)
_HOPPER = ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512))

LIBRARIES = (
    Library(
        name="hopper",
        folder="hopper",
        platform="cuda",
        architectures={"sm_90": "sm_90a"},
        dtypes=("bfloat16", "float16"),
        dims={"forward": _HOPPER, "backward": _HOPPER, "prefill": _PAGED},
        feature_sets=FEATURE_SETS,
        last_sets={(96, 96): "plain", (192, 128): "masked", (192, 192): "plain"},
        fullest_only=((512, 512),),
        left_out=("*_float16_256_256_masked", "backward_float16_192_128*"),  # such models are trained in bf16
    ),
    *(
        Library(
            name=name,
            folder="portable",
            platform=platform,
            architectures={each: GPUS[each].runs_code_of or each for each in supported_architectures(platform)},
            dtypes=("bfloat16", "float16"),
            dims={"forward": _SQUARE, "backward": _SQUARE, "decode": _SQUARE, "prefill": _PAGED},
            feature_sets=("plain", "full"),
        )
        for platform, name in _PORTABLE_NAMES.items()
    ),
    *(
        Library(
            name="aotriton",
            folder="aotriton",
            platform=platform,
            architectures={name: name for name in supported_architectures(platform)},
            dtypes=tiles.DTYPES,
            dims=dict.fromkeys(("forward", "backward"), (*_SQUARE, (tiles.MAX_HEAD_DIM, tiles.MAX_HEAD_DIM))),
            feature_sets=("plain", "full"),
            has_images=True,
        )
        for platform in get_args(Platform)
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
            "feature_sets": list(self.library.feature_sets),
            "max_head_dim": max(head_dim for head_dim, _ in self.library.dims["forward"]),
            "head_dims": sorted(map(list, self.library.dims["forward"])),
            "paged_head_dims": sorted(map(list, self.library.dims.get("prefill", ()))),
            "head_dims_setting": self.library.head_dims_setting,
            "disabled": dict(self.library.disabled),
        }
