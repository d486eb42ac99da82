"""Refusals for what a slim build has left out. `built` is a library's entry in build_info.json."""

from typing import Any

import torch

from attnmux.backends._cache import FP8_DTYPES
from attnmux.problem import Problem


def _features_used(problem: Problem) -> dict[str, str]:
    """By the name of its flag, each feature that the call needs, in the caller's words."""
    is_bool_mask = problem.mask_dtype == torch.bool
    features = {
        "backward": ("gradients", problem.needs_grad),
        "fp16": ("float16", problem.dtype == torch.float16 and not problem.writes_cache),
        "local": ("windows", problem.window),
        "mask": ("bool masks", is_bool_mask),
        "bias": ("float masks", problem.mask_dtype is not None and not is_bool_mask),
        "dropout": ("dropout", problem.dropout),
        "softcap": ("softcap", problem.softcap),
        "alibi": ("alibi_slopes", problem.alibi),
        "sinks": ("sinks", problem.sinks),
        "varlen": ("packed sequences", problem.varlen),
        "paged": ("KV caches", problem.cache_dtype is not None),
        "fp8": ("fp8 caches", problem.cache_dtype in FP8_DTYPES),
    }
    return {flag: words for flag, (words, is_used) in features.items() if is_used}


def _in_words(head_dim: int, value_dim: int) -> str:
    return str(head_dim) if head_dim == value_dim else f"{head_dim}/{value_dim}"


def _refuse_head_dims(problem: Problem, built: dict[str, Any]) -> list[str]:
    buckets = built.get("head_dims", ())
    kept, asked = ", ".join(_in_words(*each) for each in buckets), _in_words(problem.head_dim, problem.value_dim)
    if not any(problem.head_dim <= head and problem.value_dim <= value for head, value in buckets):
        setting = built.get("head_dims_setting")
        return [f"was built for head dims up to {kept}, got {asked} ({setting})"] if setting else []
    setting = built.get("disabled", {}).get("uneven_k")
    if setting and [problem.head_dim, problem.value_dim] not in buckets:
        return [f"was built for head dims of exactly {kept}, got {asked} ({setting})"]
    return []


def refusals(problem: Problem, built: dict[str, Any]) -> list[str]:
    disabled = built.get("disabled", {})
    used = _features_used(problem)
    reasons = [f"was built without {used[flag]} ({disabled[flag]})" for flag in used if flag in disabled]
    return reasons if problem.writes_cache else reasons + _refuse_head_dims(problem, built)


def without_disabled(problem: Problem, built: dict[str, Any]) -> Problem:
    """`problem` without the optional tensors and score changes that the build has left out."""
    missing = _features_used(problem).keys() & built.get("disabled", {}).keys()
    fields: dict[str, Any] = dict.fromkeys(missing & {"dropout", "softcap", "alibi", "sinks", "varlen"}, False)
    return problem._replace(**fields, mask_dtype=None if missing & {"mask", "bias"} else problem.mask_dtype)


def is_removed_dtype(dtype: torch.dtype, built: dict[str, Any]) -> bool:
    return dtype == torch.float16 and "fp16" in built.get("disabled", ())


def unslimmed_max_head_dim(built: dict[str, Any], default: int) -> int:
    """The limit that no flag is to blame for."""
    return default if built.get("head_dims_setting") else built.get("max_head_dim", default)
