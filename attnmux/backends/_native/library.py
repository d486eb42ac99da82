"""Backends whose kernels are in a native library of ours, which is loaded on first use."""

import functools
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnmux.backends import _device, _selftest
from attnmux.backends._index_errors import mailbox
from attnmux.backends._interface import Backend, Call, Gradients, Kernels, Saved, WithOwnTest, new_stats
from attnmux.backends._layout import as_gradient, new_gradient
from attnmux.backends._native import distances, mask_gradient, operands, slim
from attnmux.backends._native.workspace import WorkspaceOp
from attnmux.problem import MASKS, NO_EXTRAS, PLAIN, Extras, Feature, Problem

LIBRARY_DIR = Path(__file__).resolve().parents[2] / "lib"

# What the instances of each feature set add to plain attention. See cuda/common/features.h.
_MASKED = MASKS | {Feature.TILE_MASK, Feature.ALIBI, Feature.SINKS, Feature.PACKED}
_FULL = _MASKED | {Feature.DROPOUT, Feature.SOFTCAP, Feature.DISTANCE_BIAS, Feature.MAX_LOGIT}
_FEATURE_SETS = {"plain": frozenset(), "masked": _MASKED, "full": _FULL}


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


class _WithFeature(WithOwnTest):
    def __init__(self, backend: Backend, feature: Feature) -> None:
        super().__init__(backend)
        self.own_test = feature.words

    def why_not(self, problem: Problem) -> list[str]:
        has_failed = _selftest.is_withdrawn(self.backend.name, self, problem.device)
        return super().why_not(problem) + [f"failed its self-test of {self.own_test} on {problem.device}"] * has_failed


class NativeBackend(slim.BuiltKernels, Backend):
    """Serves calls through the `forward` and `backward` ops that a library registers in `_attnmux_<name>`."""

    name: str
    hardware: str  # the devices that `runs_on` accepts, in words
    build_flag: str  # the setting that builds the library
    # What a build would serve, for the refusals of one that is absent.
    default_dtypes: tuple[str, ...] = ("bfloat16", "float16")
    default_max_head_dim = 256
    # Features with a self-test of their own. A call that has several takes the first.
    own_tests: tuple[Feature, ...] = Feature.DISTANCE_BIAS, Feature.TILE_MASK, Feature.MAX_LOGIT

    _forward: Callable[..., None]
    _forward_packed: Callable[..., None]
    _backward: Callable[..., None]
    _forward_with_features: Callable[..., None]
    _backward_with_features: Callable[..., None]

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

    def has_source_for(self, arch: str, *prefixes: str) -> bool:
        """Whether a GPU of these vendors is among those that the build knew. With no record of a build, any may be."""
        return arch.startswith(prefixes) and arch in self._build_info.get("gpus", [arch])

    @property
    def claims(self) -> frozenset[Feature]:
        # Every library has the fullest set unless a flag removes it, so an absent one lacks no feature.
        return PLAIN.union(*[_FEATURE_SETS[name] for name in self.built.get("feature_sets", ["full"])])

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
                self._forward_packed = WorkspaceOp(ops.forward_packed).run
                self._forward_with_features = WorkspaceOp(ops.forward_with_features).run
                self._backward_with_features = WorkspaceOp(ops.backward_with_features).run
        except (OSError, RuntimeError, AttributeError) as error:
            return f"its library {path} does not load: {error.__cause__ or error}"
        return None

    def unavailable(self, device: torch.device) -> list[str]:
        arch = _device.architecture(device)
        reasons = [] if self.runs_on(arch) else [f"needs {self.hardware}, got {arch}"]
        built = self._build_info["backends"].get(self.name)
        if built is None:
            if reasons and arch.startswith(("gfx", "sm_")) and arch not in self._build_info.get("gpus", [arch]):
                return reasons  # no build would help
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

    def limits(self, problem: Problem) -> list[str]:
        reasons = []
        built = self.built
        dtypes = built.get("dtypes", self.default_dtypes)
        # What a flag took away is refused in its name, below.
        dtype = str(problem.dtype).removeprefix("torch.")
        if dtype not in dtypes and not slim.is_removed_dtype(problem.dtype, built):
            reasons.append(f"needs {' or '.join(dtypes)}, got {dtype}")
        max_head_dim = slim.unslimmed_max_head_dim(built, self.default_max_head_dim)
        if (head_dim := max(problem.head_dim, problem.value_dim)) > max_head_dim:
            reasons.append(f"needs head dims up to {max_head_dim}, got {head_dim}")
        if problem.huge:
            reasons.append("needs lengths, and batch times heads, below 2^30, and their product below 2^34")
        return reasons + slim.limits(problem, built)

    @functools.cached_property
    def _in_parts(self) -> Kernels:
        return mask_gradient.InParts(self)

    @functools.cached_property
    def _with_feature(self) -> dict[Feature, Kernels]:
        return {feature: _WithFeature(self, feature) for feature in self.own_tests}

    def kernels(self, problem: Problem) -> Kernels:
        for feature, kernels in self._with_feature.items():
            if feature in problem.features:
                return kernels
        if Feature.MASK_GRADIENT not in problem.features:
            return self
        return self if _selftest.is_withdrawn(self.name, self._in_parts, problem.device) else self._in_parts

    def mask_gradient_parts(self, call: Call, saved: Saved, mask: Tensor) -> int:
        """How many partial sums over the batch to ask for; 0 for the whole sum."""
        return mask_gradient.parts_that_fill_a_gpu(saved.query, mask)

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = call.new_output(query)
        row_stats = new_stats(query) if stats else None
        is_plain = extras is NO_EXTRAS and call.softcap is None and not call.finds_max_logit
        if is_plain or not operands.has_features(call, extras):
            self._forward(query, key, value, out, row_stats, call.scale, call.band)
        else:
            features = operands.op_arguments(call, extras)
            self._forward_with_features(query, key, value, out, row_stats, call.scale, call.band, *features)
        return out, row_stats

    def forward_packed(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = call.new_output(query)
        row_stats = new_stats(query) if stats else None
        if call.softcap is extras.alibi_slopes is extras.sinks is extras.rng_state is None and not call.finds_max_logit:
            self._forward_packed(
                query, key, value, out, row_stats, call.scale, call.band,
                extras.cu_seqlens_q, extras.cu_seqlens_k, mailbox(query.device),
            )  # fmt: skip
        else:
            features = operands.op_arguments(call, extras)
            self._forward_with_features(query, key, value, out, row_stats, call.scale, call.band, *features)
        return out, row_stats

    def backward_into(
        self, into: Gradients, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None
    ) -> None:
        self.backward(call, saved, grad_out, grad_lse, False, False, into)

    def backward(
        self,
        call: Call,
        saved: Saved,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        mask_grad: bool,
        sinks_grad: bool,
        into: Gradients | None = None,
        mask_parts: int = 0,
    ) -> Gradients:
        query, key, value, out, stats, extras = saved
        grads = (new_gradient(query), new_gradient(key), new_gradient(value)) if into is None else into[:3]
        deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        plain = (
            grad_out,
            query,
            key,
            value,
            out,
            stats.contiguous(),
            grad_lse,
            *grads,
            call.scale,
            call.band,
            deterministic,
        )
        if not operands.has_features(call, extras):
            self._backward(*plain)
            return Gradients(*grads)

        mask, sinks = extras.attn_mask if mask_grad else None, extras.sinks if sinks_grad else None
        deltas = stats.new_empty(stats.shape[:3]) if mask_grad or sinks_grad else None
        grad_mask = None
        if mask is not None:
            grad_mask = (
                distances.new_sums(query, key) if call.by_distance else operands.new_mask_gradient(mask, mask_parts)
            )
        # The statistics already count the sinks.
        self._backward_with_features(
            *plain, *operands.op_arguments(call, extras._replace(sinks=None)), deltas, grad_mask
        )
        if mask is not None and grad_mask is not None:
            if call.by_distance:
                grad_mask = distances.gradient(grad_mask, mask, query.shape[2])
            grad_mask = as_gradient(grad_mask.sum(0, keepdim=True) if mask_parts else grad_mask, mask)
        if sinks is None or deltas is None:
            return Gradients(*grads, grad_mask)
        return Gradients(*grads, grad_mask, operands.sinks_gradient(sinks, stats, deltas))
