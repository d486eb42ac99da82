"""The forward-mode derivative of `aotriton`: one kernel for the output and its tangent."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnmux.backends import _selftest
from attnmux.backends._interface import Call, Tangents, new_stats
from attnmux.backends._native import slim
from attnmux.backends._native.library import NativeBackend
from attnmux.backends._native.workspace import WorkspaceOp
from attnmux.problem import BAND, Feature, Problem

MAX_HEAD_DIM = 128  # of the image sets that aotriton/tiles.py gives this kernel


class Jvp(slim.BuiltKernels):
    claims = BAND | {Feature.JVP, Feature.MAX_LOGIT}
    own_test = Feature.JVP.words

    def __init__(self, backend: NativeBackend) -> None:
        self._backend = backend

    @property
    def built(self) -> dict[str, Any]:
        return self._backend.built

    @functools.cached_property
    def _run(self) -> Callable[..., None]:
        return WorkspaceOp(getattr(torch.ops, f"_attnmux_{self._backend.name}").jvp).run

    def lack(self, feature: Feature) -> str:
        is_served_alone = feature not in self.claims and feature in self._backend.supports
        return super().lack(feature) + (" in forward-mode AD" if is_served_alone else "")

    def limits(self, problem: Problem) -> list[str]:
        reasons = self._backend.limits(problem)
        if (head_dim := max(problem.head_dim, problem.value_dim)) > MAX_HEAD_DIM:
            reasons.append(f"needs head dims up to {MAX_HEAD_DIM} in forward-mode AD, got {head_dim}")
        elif (setting := self.built.get("head_dims_setting")) and not any(
            head_dim <= kept <= MAX_HEAD_DIM for kept, _ in self.built["head_dims"]
        ):
            reasons.append(f"was built without forward-mode AD for head dim {head_dim} ({setting})")
        if _selftest.is_withdrawn(self._backend.name, self, problem.device):
            reasons.append(f"failed its self-test of forward-mode AD on {problem.device}")
        return reasons

    def jvp(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, tangents: Tangents
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        out, stats = call.new_output(query), new_stats(query)
        results = out, stats, torch.empty_like(out), stats.new_empty(stats.shape[:3])
        self._run(query, key, value, *tangents, *results, call.scale, call.band)
        return results
