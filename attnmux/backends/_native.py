"""Backends whose kernels are in a native library of ours, which is loaded on first use."""

import functools
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnmux.backends import _slim, _variations
from attnmux.backends._interface import Call, Gradients, Saved, new_stats, refuse_extras
from attnmux.backends._layout import as_gradient, new_gradient
from attnmux.backends._workspace import WorkspaceOp
from attnmux.problem import NO_EXTRAS, Extras, Problem

LIBRARY_DIR = Path(__file__).resolve().parent.parent / "lib"


def read_build_info(directory: Path) -> dict[str, Any]:
    """The build's record of itself. One that cannot be read lists no backend, and has the cause under "error"."""
    path = directory / "build_info.json"
    nothing_built: dict[str, Any] = {
        "backends": {},
        "left_out": {},
        "cuda": None,
        "hip": None,
        "torch": None,
        "debug": False,
    }
    try:
        info = json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return nothing_built
    except (OSError, ValueError) as error:
        return {**nothing_built, "error": f"cannot read {path}: {error}"}
    if not isinstance(info, dict) or not isinstance(info.get("backends"), dict):
        return {**nothing_built, "error": f"cannot read {path}: it has no table of backends"}
    return info


def devices() -> list[torch.device]:
    """The CPU, then each GPU."""
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def architecture(device: torch.device) -> str:
    """Such as "sm_90" or "gfx942"; for a device that is no GPU, its type."""
    if device.type != "cuda":
        return device.type
    if not torch.cuda.is_available():
        return "a GPU that torch cannot see"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def compute_capability(device: torch.device) -> int:
    """Such as 90 or 120; 0 for a device that is no NVIDIA GPU."""
    arch = architecture(device)
    return int(arch.removeprefix("sm_")) if arch.startswith("sm_") else 0


class NativeBackend:
    """Serves calls through the `forward` and `backward` ops that a library registers in `_attnmux_<name>`."""

    name: str
    hardware: str  # the devices that `runs_on` accepts, in words
    build_flag: str  # the setting that builds the library
    # What a build would serve, for the refusals of one that is absent.
    default_dtypes: tuple[str, ...] = ("bfloat16", "float16")
    default_max_head_dim = 256

    _forward: Callable[..., None]
    _backward: Callable[..., None]
    _varied_forward: Callable[..., None]
    _varied_backward: Callable[..., None]

    def __init__(self, directory: Path = LIBRARY_DIR) -> None:
        self._directory = directory
        self._load_lock = threading.Lock()

    def runs_on(self, arch: str) -> bool:
        """Whether the kernels' source is written for this architecture."""
        raise NotImplementedError

    def code_runs_on(self, code: str, arch: str) -> bool:
        """Whether machine code built under the first name runs on this architecture."""
        return code.partition(":")[0] in (arch, f"{arch}a")

    def runtime_conflict(self) -> str | None:
        """Why the library must not be loaded into this process, if so."""
        return None

    @functools.cached_property
    def _build_info(self) -> dict[str, Any]:
        return read_build_info(self._directory)

    @property
    def built(self) -> dict[str, Any]:
        """This library's entry in build_info.json; empty if it was not built."""
        return self._build_info["backends"].get(self.name, {})

    @property
    def flavours(self) -> list[str]:
        """Those built. Every library has the fullest unless a flag removes it, so an absent one lacks no feature."""
        return self.built.get("flavours", ["full"])

    @functools.cached_property
    def _load_failure(self) -> str | None:
        path = self._directory / self._build_info["backends"][self.name]["library"]
        if not path.is_file():
            return f"its library {path} is missing; reinstall attnmux with {self.build_flag}"
        try:
            with self._load_lock:
                torch.ops.load_library(str(path))
                ops = getattr(torch.ops, f"_attnmux_{self.name}")
                self._forward, self._backward = WorkspaceOp(ops.forward).run, WorkspaceOp(ops.backward).run
                self._varied_forward = WorkspaceOp(ops.varied_forward).run
                self._varied_backward = WorkspaceOp(ops.varied_backward).run
        except (OSError, RuntimeError, AttributeError) as error:
            return f"its library {path} does not load: {error.__cause__ or error}"
        return None

    def unavailable(self, device: torch.device) -> list[str]:
        arch = architecture(device)
        reasons = [] if self.runs_on(arch) else [f"needs {self.hardware}, got {arch}"]
        built = self._build_info["backends"].get(self.name)
        if built is None:
            if cause := self._build_info.get("left_out", {}).get(self.name):
                return [*reasons, f"was left out of the build by {cause}"]
            return [*reasons, self._build_info.get("error", f"was not built; reinstall attnmux with {self.build_flag}")]
        if reasons:
            return reasons
        if not any(self.code_runs_on(code, arch) for code in built["architectures"]):
            targets = ", ".join(built["architectures"])
            return [f"was built for {targets}, not {arch}; reinstall attnmux with {self.build_flag}"]
        failure = self.runtime_conflict() or self._load_failure
        return [failure] if failure else []

    def refusals(self, problem: Problem) -> list[str]:
        reasons = self.unavailable(problem.device)
        built = self.built
        dtypes = built.get("dtypes", self.default_dtypes)
        # What a flag took away is refused in its name, below.
        dtype = str(problem.dtype).removeprefix("torch.")
        if dtype not in dtypes and not _slim.is_removed_dtype(problem.dtype, built):
            reasons.append(f"needs {' or '.join(dtypes)}, got {dtype}")
        max_head_dim = _slim.unslimmed_max_head_dim(built, self.default_max_head_dim)
        if (head_dim := max(problem.head_dim, problem.value_dim)) > max_head_dim:
            reasons.append(f"needs head dims up to {max_head_dim}, got {head_dim}")
        if problem.huge:
            reasons.append("needs lengths, and batch times heads, below 2^30, and their product below 2^34")
        rest = _variations.unserved(_slim.without_disabled(problem, built), self.flavours)
        return reasons + _slim.refusals(problem, built) + refuse_extras(rest)

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = call.new_output(query)
        row_stats = new_stats(query) if stats else None
        if (extras is NO_EXTRAS and call.softcap is None) or not _variations.is_varied(call, extras):
            self._forward(query, key, value, out, row_stats, call.scale, call.left, call.right, call.bottom_right)
        else:
            band = call.left, call.right, call.bottom_right
            varied = _variations.op_arguments(call, extras)
            self._varied_forward(query, key, value, out, row_stats, call.scale, *band, *varied)
        return out, row_stats

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        query, key, value, out, stats, extras = saved
        grads = new_gradient(query), new_gradient(key), new_gradient(value)
        deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
        band = call.left, call.right, call.bottom_right
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        plain = grad_out, query, key, value, out, stats.contiguous(), grad_lse, *grads, call.scale, *band, deterministic
        if not _variations.is_varied(call, extras):
            self._backward(*plain)
            return Gradients(*grads)

        mask, sinks = extras.attn_mask if mask_grad else None, extras.sinks if sinks_grad else None
        deltas = stats.new_empty(stats.shape[:3]) if mask_grad or sinks_grad else None
        grad_mask = None if mask is None else _variations.new_mask_gradient(mask)
        # The statistics already count the sinks.
        self._varied_backward(*plain, *_variations.op_arguments(call, extras._replace(sinks=None)), deltas, grad_mask)
        if mask is not None and grad_mask is not None:
            grad_mask = as_gradient(grad_mask, mask)
        if sinks is None or deltas is None:
            return Gradients(*grads, grad_mask)
        return Gradients(*grads, grad_mask, _variations.sinks_gradient(sinks, stats, deltas))
