"""The order in which backends are tried, and the user's say in it: ATTNMUX_BACKEND and the ROCm preference."""

import functools
import os
import warnings
from collections.abc import Callable

import torch

from attnmux._private import RocmLibrary as Library
from attnmux.backends import _device, _registry
from attnmux.problem import Feature, Problem

_LIBRARIES = {"default": Library.Default, "aotriton": Library.AOTriton, "ck": Library.Ck}

# Read once, as torch does: a change could not reach the choices that are already cached.
_named_by_environment = [name for name in map(str.strip, os.environ.get("ATTNMUX_BACKEND", "").split(",")) if name]
_environment_prefers_ck = os.environ.get("TORCH_ROCM_FA_PREFER_CK") == "1"

_preference = Library.Default
_torch_preference: Callable[[], Library] = torch.backends.cuda.preferred_rocm_fa_library


def named_by_environment() -> str | None:
    """Unchecked, for reports."""
    return ",".join(_named_by_environment) or None


def allowed_names(named: str | None) -> str | None:
    """The backends that a call may use, joined by commas: its own choice, its block's, or the process's."""
    if _registry.watches:
        _registry.check_watches()
    if names := named or (_registry.scoped_names() if _registry.open_scopes else None):
        return names
    try:
        return _registry.join_names(_named_by_environment) if _named_by_environment else None
    except ValueError as error:
        raise ValueError(f"in ATTNMUX_BACKEND, {error}") from None


def on_device(device: torch.device, has_window: bool = False) -> list[str]:
    """Every backend's name, the most preferred first."""
    names = list(_registry.BACKENDS)
    # We have no kernels tuned for these. But ours skip far more of what a narrow window hides.
    if _device.compute_capability(device) >= 100 and not has_window:
        names.sort(key=lambda name: name != "cudnn")
    if has_rocm_preference(device) and rocm_preference() == Library.Ck:
        names.remove("ck")
        names.insert(names.index("aotriton"), "ck")
    return names


def has_rocm_preference(device: torch.device) -> bool:
    """Whether this is an AMD GPU, and the user has said which library comes first."""
    if not _device.architecture(device).startswith("gfx"):
        return False
    # Torch reads its own default back as AOTriton, so only Ck shows a wish.
    return torch_prefers_ck() or _preference != Library.Default or _environment_prefers_ck


def torch_prefers_ck() -> bool:
    """Choices that rest on this hold only until it changes."""
    seen = _torch_preference()
    _registry.watches.setdefault("torch's ROCm preference", lambda: _torch_preference() != seen)
    return seen.name == "Ck"


def _torch_beats_aotriton(problem: Problem) -> bool:
    """As measured on an H100, for plain forward calls. With gradients, `aotriton`'s backward more than makes up."""
    if problem.features or problem.splitting or _device.architecture(problem.device) != "sm_90":
        return False
    widest = max(problem.head_dim, problem.value_dim)
    return problem.decoding and widest <= 128 if problem.dtype == torch.float32 else widest > 256


def _suits_one_warp(problem: Problem) -> bool:
    """On Hopper `aotriton` gives each tiny head a warp, where the others would pad it to a tile of 64 queries."""
    is_served = max(problem.head_dim, problem.value_dim) <= 64 and Feature.MASK_GRADIENT not in problem.features
    return problem.tiny and is_served and _device.architecture(problem.device) == "sm_90"


def for_problem(problem: Problem) -> list[str]:
    """The backends that the user has named, or else all, with specialised kernels first."""
    if problem.allowed is not None:
        return [*map(_registry.check_name, problem.allowed.split(","))]
    names = on_device(problem.device, Feature.WINDOW in problem.features)
    if _torch_beats_aotriton(problem):
        names.remove("torch")
        names.insert(names.index("aotriton"), "torch")
    if Feature.MAX_LOGIT in problem.features and problem.splitting:  # no other kernel with it splits the keys
        names.sort(key=lambda name: name != "aotriton")
    if _preference != Library.AOTriton:  # which has no decode kernel, and yet was asked for
        names.sort(key=lambda name: not _registry.BACKENDS[name].kernels(problem).is_specialised)
    if _suits_one_warp(problem):
        names.sort(key=lambda name: name != "aotriton")
    return names


def _on_rocm() -> bool:
    return bool(torch.version.hip) or any(_device.architecture(each).startswith("gfx") for each in _device.devices())


def why_no_ck() -> list[str]:
    """Why `ck` runs on no device here; nothing if it runs on one."""
    reports = [_registry.BACKENDS["ck"].unavailable(device) for device in _device.devices()]
    return reports[-1] if all(reports) else []


@functools.cache
def _warn_once_of_missing_ck(source: str, reasons: str) -> None:
    warnings.warn(f"{source} asks for ck, but attnmux prefers aotriton, because ck {reasons}", stacklevel=2)


def rocm_preference() -> Library:
    """The preference in force."""
    if _preference != Library.Default:
        return _preference
    if not (_environment_prefers_ck or _torch_preference().name == "Ck"):
        return Library.AOTriton if _on_rocm() else Library.Default
    if _on_rocm() and (reasons := why_no_ck()):
        source = "TORCH_ROCM_FA_PREFER_CK=1" if _environment_prefers_ck else "torch's preferred_rocm_fa_library"
        _warn_once_of_missing_ck(source, "; ".join(reasons))
        return Library.AOTriton
    return Library.Ck


def set_rocm_preference(backend: object) -> None:
    global _preference
    library = _LIBRARIES.get(backend) if isinstance(backend, str) else backend
    if not isinstance(library, Library):
        kind = RuntimeError if isinstance(backend, str) else ValueError  # as torch's
        raise kind(f"Unknown input value. Choose from: {', '.join(_LIBRARIES)}. Got {backend!r}.")
    if library == Library.Ck and _on_rocm() and (reasons := why_no_ck()):
        raise RuntimeError(f"cannot prefer ck, which {'; '.join(reasons)}")
    with _registry.preferences_lock:
        _preference = library
        _registry.forget_choices()
