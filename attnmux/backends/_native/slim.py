"""What a slim build has left out. `built` is a library's entry in build_info.json."""

import functools
from typing import Any

import torch

from attnmux.backends._interface import Kernels
from attnmux.problem import Feature, Problem


class BuiltKernels(Kernels):
    """Kernels in a library of ours, which support what their source claims, less what a flag took away."""

    @property
    def built(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def claims(self) -> frozenset[Feature]:
        raise NotImplementedError

    @functools.cached_property
    def supports(self) -> frozenset[Feature]:  # type: ignore[override]
        return frozenset(each for each in self.claims if each.slim_flag not in self.built.get("disabled", ()))

    def lack(self, feature: Feature) -> str:
        setting = self.built.get("disabled", {}).get(feature.slim_flag)
        return super().lack(feature) if setting is None else f"was built without {feature.words} ({setting})"


def _in_words(head_dim: int, value_dim: int) -> str:
    return str(head_dim) if head_dim == value_dim else f"{head_dim}/{value_dim}"


def _refuse_head_dims(problem: Problem, built: dict[str, Any], buckets: list[list[int]]) -> list[str]:
    kept, asked = ", ".join(_in_words(*each) for each in buckets), _in_words(problem.head_dim, problem.value_dim)
    if not any(problem.head_dim <= head and problem.value_dim <= value for head, value in buckets):
        setting = built.get("head_dims_setting")
        return [f"was built for head dims up to {kept}, got {asked} ({setting})"] if setting else []
    setting = built.get("disabled", {}).get("uneven_k")
    if setting and [problem.head_dim, problem.value_dim] not in buckets:
        return [f"was built for head dims of exactly {kept}, got {asked} ({setting})"]
    return []


def limits(problem: Problem, built: dict[str, Any], dims: str = "head_dims") -> list[str]:
    """The reasons against a problem's dtype and head dims. `dims` names the entry that lists the kernels' buckets."""
    reasons = []
    if is_removed_dtype(problem.dtype, built):
        reasons.append(f"was built without float16 ({built['disabled']['fp16']})")
    return reasons + (_refuse_head_dims(problem, built, built[dims]) if built.get(dims) else [])


def is_removed_dtype(dtype: torch.dtype, built: dict[str, Any]) -> bool:
    return dtype == torch.float16 and "fp16" in built.get("disabled", ())


def unslimmed_max_head_dim(built: dict[str, Any], default: int) -> int:
    """The limit that no flag is to blame for."""
    return default if built.get("head_dims_setting") else built.get("max_head_dim", default)
