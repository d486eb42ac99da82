"""What to build, from the environment and the machine's GPUs."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from platform import system

from tools import BuildError
from tools.config.devices import visible_amd_gpus, visible_gpus
from tools.config.environment import job_count, switch, words
from tools.config.slim import read_flags, slimmed
from tools.config.toolchain import find_nvcc, find_rocm
from tools.instances.libraries import LIBRARIES, Library, Target
from tools.rocm_toolchain import NEWEST_TRITON_PYTHON, TRITON
from tools.targets import Platform, supported_architectures

# The family names that torch accepts in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "maxwell": (50, 52),
    "pascal": (60, 61),
    "volta": (70,),
    "turing": (75,),
    "ampere": (80, 86),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 103, 120, 121),
}
_ARCHITECTURE = re.compile(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)[af]?")
_AMD_ARCHITECTURE = re.compile(r"(gfx[0-9a-f]{3,4}|gfx[\d-]+generic)(?::\w+[+-])*")


@dataclass(frozen=True)
class Settings:
    targets: tuple[Target, ...]
    notes: tuple[str, ...]
    debug: bool
    jobs: int
    platform: Platform = "cuda"
    image_patterns: tuple[str, ...] = ("*",)
    disabled: dict[str, str] = field(default_factory=dict)  # a feature -> the setting that turned it off
    left_out: dict[str, str] = field(default_factory=dict)  # a backend -> the setting that turned it off
    unsupported: tuple[str, ...] = ()  # the GPUs asked for that have no kernels


def read_settings(fallback: Sequence[str] = ()) -> Settings:
    """`fallback` holds the architectures to use when there is neither a list nor a GPU."""
    flags = read_flags()
    patterns = tuple(os.environ.get("ATTNMUX_AOTRITON_VARIANTS", "").split()) or ("*",)
    debug, jobs = switch("ATTNMUX_DEBUG"), job_count()
    causes = {library.name: flags.cause_against(library) or _obstacle(library) for library in LIBRARIES}
    left_out = {name: cause for name, cause in causes.items() if cause}
    libraries = [slimmed(library, flags) for library in LIBRARIES if library.name not in left_out]
    if ck_patterns := tuple(os.environ.get("ATTNMUX_CK_VARIANTS", "").split()):
        libraries = [replace(each, feature_patterns=ck_patterns) if each.name == "ck" else each for each in libraries]
    platform, wanted = _choose_architectures(fallback, libraries) if libraries else ("cuda", [])

    notes = list(flags.notes)
    unsupported = tuple(name for name in wanted if name not in supported_architectures(platform))
    if platform == "hip" and len(unsupported) == len(wanted) and switch("USE_ROCM"):
        # pip hides the notes of a build that succeeds.
        raise BuildError(
            f"USE_ROCM is on, but there are no kernels for {', '.join(wanted)}, only for "
            f"{', '.join(supported_architectures('hip'))}: unset USE_ROCM to install without our kernels"
        )
    notes += [f"skipping {name}: there are no kernels for it" for name in unsupported]
    if flags.without_sm80:
        notes += [f"skipping {name}: {flags.without_sm80}" for name in wanted if name.startswith("sm_8")]
        wanted = [name for name in wanted if not name.startswith("sm_8")]
    targets = [
        Target(library, codes)
        for library in libraries
        if (codes := tuple(dict.fromkeys(code for name, code in library.architectures.items() if name in wanted)))
    ]
    relevant = {library.name for library in LIBRARIES if library.platform == platform or not libraries}
    notes += [f"leaving out {name}: {cause}" for name, cause in left_out.items() if name in relevant]
    if not targets:
        cause = "no GPU is visible, and neither TORCH_CUDA_ARCH_LIST nor PYTORCH_ROCM_ARCH applies: "
        cause = cause if libraries and not wanted else ""
        notes.append(f"{cause}building no native code; the `torch` and `math` backends need none")
    return Settings(
        tuple(targets), tuple(notes), debug, jobs, platform, patterns, flags.disabled, left_out, unsupported
    )


def _obstacle(library: Library) -> str | None:
    """What keeps this machine from building a library, whatever the settings."""
    if system() != "Linux":
        return f"{system()}, as the kernels need Linux"
    if library.has_images and sys.version_info[:2] > NEWEST_TRITON_PYTHON:
        return f"Python {sys.version_info[0]}.{sys.version_info[1]}, which {TRITON} has no wheel for"
    return None


def _choose_architectures(fallback: Sequence[str], libraries: Sequence[Library]) -> tuple[Platform, list[str]]:
    """One build serves one vendor. Lists come before GPUs, and GPUs before the fallback."""
    listed: dict[Platform, list[str]] = {}
    forced = bool(os.environ.get("USE_ROCM", "").strip())
    if not (forced and switch("USE_ROCM")):
        listed["cuda"] = [f"sm_{cc}" for cc in parse_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))]
    if not forced or switch("USE_ROCM"):
        listed["hip"] = parse_amd_architectures(os.environ.get("PYTORCH_ROCM_ARCH", ""))
    candidates = [platform for platform in listed if listed[platform]] or list(listed)
    found = {platform: _visible(platform) for platform in candidates}
    built = {*fallback, *(name.removesuffix("a") for name in fallback)}
    earlier = {each: [name for name in supported_architectures(each) if name in built] for each in candidates}

    def rank(platform: Platform) -> tuple[bool, ...]:
        # An unsupported GPU, such as one inside the processor, must not outrank a supported one.
        has_usable_gpu = any(name in supported_architectures(platform) for name in found[platform])
        has_compiler = len(candidates) > 1 and any((listed[platform], found[platform])) and _has_compiler(platform)
        is_wanted = any(library.platform == platform for library in libraries)
        return is_wanted, has_usable_gpu, has_compiler, bool(found[platform]), bool(earlier[platform])

    platform = max(candidates, key=rank)
    wanted = listed[platform] or found[platform] or earlier[platform]
    if not wanted and platform == "hip":
        raise BuildError("USE_ROCM is on, but no AMD GPU is visible: set PYTORCH_ROCM_ARCH, to gfx942 for example")
    return platform, wanted


def _visible(platform: Platform) -> list[str]:
    return visible_amd_gpus() if platform == "hip" else [f"sm_{cc}" for cc in visible_gpus()]


def _has_compiler(platform: Platform) -> bool:
    try:
        return (find_rocm() if platform == "hip" else find_nvcc()) is not None
    except BuildError:
        return False


def parse_amd_architectures(text: str) -> list[str]:
    """Names from a list written for torch. Features such as `:xnack-` are dropped: our code runs with any."""
    names = []
    for word in words(text):
        match = _AMD_ARCHITECTURE.fullmatch(word.lower())
        if match is None:
            raise BuildError(f"PYTORCH_ROCM_ARCH holds {word!r}; expected entries such as gfx942 or gfx90a:xnack-")
        names.append(match[1])
    return list(dict.fromkeys(names))


def parse_architectures(text: str) -> list[int]:
    """Compute capabilities (90 for 9.0) from a list written for torch."""
    capabilities: set[int] = set()
    for word in words(text):
        name = word.lower().removesuffix("+ptx").removesuffix("+tegra")
        if name in ("all", "common"):
            capabilities.update(int(each.removeprefix("sm_")) for each in supported_architectures("cuda"))
        elif name in _FAMILIES:
            capabilities.update(_FAMILIES[name])
        elif match := _ARCHITECTURE.fullmatch(name):
            capabilities.add(int(match[1] + match[2]))
        else:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST holds {word!r}; expected entries such as 9.0, 9.0a, sm_90, 8.0+PTX or Hopper"
            )
    return sorted(capabilities)
