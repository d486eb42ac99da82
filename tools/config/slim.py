"""The flags of a slim build, and what they leave of a library in the instance table."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from aotriton.tiles import MAX_HEAD_DIM
from tools import BuildError
from tools.config.environment import as_typed, switch, words
from tools.instances.kinds import FEATURE_SETS, KINDS
from tools.instances.libraries import LIBRARIES, MLA_DIMS, Library

Dims = tuple[int, int]  # of the head and of the values

# cuda/common/built.h and the package's backends know each of these.
KERNEL_FEATURES = (
    *("backward", "alibi", "uneven_k", "dropout", "local", "softcap", "bias", "paged", "fp8", "fp16"),
    *("mask", "sinks", "varlen"),
)
FEATURES = (*KERNEL_FEATURES, "mla", "jvp", "8bit")  # those three only leave whole kernels out
_FEATURES_OF_FEATURE_SET = {"masked": {"alibi", "bias", "mask", "sinks", "varlen"}, "full": {"dropout", "softcap"}}
_NATIVE_BACKENDS = tuple(dict.fromkeys(library.name for library in LIBRARIES))
_BACKENDS = (*_NATIVE_BACKENDS, "cudnn", "torch", "math")  # the last three need no building
_SWITCHES = {
    "USE_FLASH_ATTENTION": _NATIVE_BACKENDS,
    "USE_CK_FLASH_ATTENTION": ("ck",),
    "USE_ROCM_CK_SDPA": ("ck",),
    "USE_AOTRITON": ("aotriton",),
}

_FLASH_PREFIXES = ("FLASH_ATTENTION_DISABLE_", "FLASHATTENTION_DISABLE_")
_FLASH_FEATURES = {**{name.upper(): name for name in FEATURES}, "PAGEDKV": "paged"}
_FLASH_DIMS: dict[str, set[Dims]] = {
    "HDIM64": {(64, 64)},
    "HDIM96": {(96, 96)},
    "HDIM128": {(128, 128)},
    "HDIM192": {(192, 128), (192, 192)},
    "HDIMDIFF192": {(192, 128)},
    "HDIM256": {(256, 256), (MAX_HEAD_DIM, MAX_HEAD_DIM)},
}
_FLASH_NO_EFFECT = ("APPENDKV", "CLUSTER", "HDIM32", "HDIMDIFF64", "PACKGQA", "SPLIT")
_FLASH_NAMES = (*_FLASH_FEATURES, *_FLASH_DIMS, "SM80", *_FLASH_NO_EFFECT)


@dataclass(frozen=True)
class Flags:
    """Each choice comes with the setting that made it, as it was typed."""

    disabled: dict[str, str] = field(default_factory=dict)  # by feature
    unwanted: dict[str, str] = field(default_factory=dict)  # by backend
    head_dims: frozenset[Dims] | None = None  # that the build must serve; None for all
    head_dims_setting: str | None = None
    without_sm80: str | None = None
    notes: tuple[str, ...] = ()

    def cause_against(self, library: Library) -> str | None:
        """The setting that leaves a whole library out, if one does."""
        if library.name in self.unwanted:
            return self.unwanted[library.name]
        has_no_dims = self.head_dims is not None and not _serving(library.dims["forward"], self.head_dims)
        return self.head_dims_setting if has_no_dims else None


def read_flags() -> Flags:
    flash = _flash_switches()
    named = _names("ATTNMUX_DISABLE", (*FEATURES, "all"))
    disabled = {_FLASH_FEATURES[name]: setting for name, setting in flash.items() if name in _FLASH_FEATURES}
    disabled |= dict.fromkeys(FEATURES, "ATTNMUX_DISABLE=all") if "all" in named else {}
    disabled |= {name: f"ATTNMUX_DISABLE={name}" for name in named if name != "all"}

    kept = _names("ATTNMUX_BACKENDS", _BACKENDS)
    unwanted = {name: as_typed("ATTNMUX_BACKENDS") for name in _NATIVE_BACKENDS if kept and name not in kept}
    for variable, names in _SWITCHES.items():
        if not switch(variable, default=True):
            unwanted |= dict.fromkeys(names, as_typed(variable))

    notes = [
        f"{flash[name]} has no effect: no kernel here is only for that" for name in _FLASH_NO_EFFECT if name in flash
    ]
    ordered = {name: disabled[name] for name in FEATURES if name in disabled}
    return Flags(ordered, unwanted, *_head_dims(flash), flash.get("SM80"), tuple(notes))


def _names(variable: str, valid: tuple[str, ...]) -> list[str]:
    names = words(os.environ.get(variable, ""))
    for name in names:
        if name.lower() not in valid:
            raise BuildError(f"{variable} holds {name!r}; expected names among {', '.join(valid)}")
    return [name.lower() for name in names]


def _flash_switches() -> dict[str, str]:
    """The switches of flash-attn's builds that are on, by the last part of their names."""
    found = {}
    for variable in sorted(os.environ):
        for prefix in _FLASH_PREFIXES:
            if variable.startswith(prefix) and switch(variable):
                if (name := variable.removeprefix(prefix)) not in _FLASH_NAMES:
                    raise BuildError(f"{variable} is unknown; expected {prefix} and one of {', '.join(_FLASH_NAMES)}")
                found[name] = as_typed(variable)
    return found


def _head_dims(flash: dict[str, str]) -> tuple[frozenset[Dims] | None, str | None]:
    wanted: set[Dims] = set()
    for word in words(os.environ.get("ATTNMUX_HEAD_DIMS", "")):
        if word == str(MLA_DIMS[0]):
            wanted.add(MLA_DIMS)
            continue
        if not (word.isdecimal() and 1 <= int(word) <= MAX_HEAD_DIM):
            raise BuildError(
                f"ATTNMUX_HEAD_DIMS holds {word!r}; expected head dims up to {MAX_HEAD_DIM}, "
                f"such as 64, 96, 128, 192, 256 or {MAX_HEAD_DIM}, or {MLA_DIMS[0]} for MLA"
            )
        wanted |= {(192, 192), (192, 128)} if int(word) == 192 else {(int(word), int(word))}
    settings = [as_typed("ATTNMUX_HEAD_DIMS")] if wanted else []
    wanted = wanted or set().union(*_FLASH_DIMS.values())
    for name, dims in _FLASH_DIMS.items():
        if name in flash:
            wanted -= dims
            settings.append(flash[name])
    if not wanted:
        raise BuildError(f"{' and '.join(settings)} leave no head dim; USE_FLASH_ATTENTION=0 builds no kernels")
    return (frozenset(wanted), " and ".join(settings)) if settings else (None, None)


def _serving(buckets: Iterable[Dims], wanted: Iterable[Dims]) -> set[Dims]:
    """The smallest bucket that holds each of `wanted`."""
    ordered = sorted(buckets)
    fitting = ([bucket for bucket in ordered if bucket[0] >= head and bucket[1] >= value] for head, value in wanted)
    return {each[0] for each in fitting if each}


def slimmed(library: Library, flags: Flags) -> Library:
    # A feature that is kept needs the plainest of the library's feature sets that serves it.
    needed = ["plain", *(name for name, features in _FEATURES_OF_FEATURE_SET.items() if features - set(flags.disabled))]
    used = {
        next(each for each in library.feature_sets if each in FEATURE_SETS[FEATURE_SETS.index(name) :])
        for name in needed
    }
    feature_sets = tuple(each for each in library.feature_sets if each in used)

    dims = {name: each for name, each in library.dims.items() if KINDS[name].slim_flag not in flags.disabled}
    if "mla" in flags.disabled:
        dims = {name: tuple(each for each in buckets if each != MLA_DIMS) for name, buckets in dims.items()}
    if flags.head_dims is not None:
        for kind, buckets in dims.items():
            with_features = [each for each in buckets if each not in library.last_sets] if len(feature_sets) > 1 else []
            dims[kind] = tuple(sorted(_serving(buckets, flags.head_dims) | _serving(with_features, flags.head_dims)))
    return replace(
        library,
        dtypes=tuple(each for each in library.dtypes if each != "float16" or "fp16" not in flags.disabled),
        dims=dims,
        feature_sets=feature_sets,
        left_out=library.left_out if flags.head_dims is None and "full" in feature_sets else (),
        disabled=flags.disabled,
        head_dims_setting=flags.head_dims_setting,
    )
