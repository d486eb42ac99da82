"""The switches of `torch.backends.cuda`, each over the backends of ours that do that kernel's job."""

from attnmux._checks import check_flag
from attnmux.backends import _registry

_FAMILIES = {
    "flash": ("hopper", "cuda", "aotriton", "ck"),
    "mem_efficient": ("torch",),
    "cudnn": ("cudnn",),
    "math": ("math",),
}


def _switch(family: str, enabled: bool) -> None:
    _registry.set_enabled(_FAMILIES[family], check_flag("enabled", enabled), f"enable_{family}_sdp(False)")


def _is_on(family: str) -> bool:
    return not all(map(_registry.turned_off, _FAMILIES[family]))


def enable_flash_sdp(enabled: bool) -> None:
    """Turns attnmux's own kernels on or off: `hopper`, `cuda`, `aotriton` and `ck`."""
    _switch("flash", enabled)


def enable_mem_efficient_sdp(enabled: bool) -> None:
    """Turns the `torch` backend on or off."""
    _switch("mem_efficient", enabled)


def enable_cudnn_sdp(enabled: bool) -> None:
    """Turns the `cudnn` backend on or off."""
    _switch("cudnn", enabled)


def enable_math_sdp(enabled: bool) -> None:
    """Turns the `math` backend on or off."""
    _switch("math", enabled)


def flash_sdp_enabled() -> bool:
    """Whether any of attnmux's own kernels is turned on."""
    return _is_on("flash")


def mem_efficient_sdp_enabled() -> bool:
    """Whether the `torch` backend is turned on."""
    return _is_on("mem_efficient")


def cudnn_sdp_enabled() -> bool:
    """Whether the `cudnn` backend is turned on."""
    return _is_on("cudnn")


def math_sdp_enabled() -> bool:
    """Whether the `math` backend is turned on."""
    return _is_on("math")
