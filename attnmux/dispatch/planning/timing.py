"""Timing the backends that accept a call, for `attnmux.backends.benchmark`."""

import math
import time
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux.backends import _index_errors, _registry
from attnmux.backends._interface import Call, Saved
from attnmux.dispatch.inputs import reshape
from attnmux.problem import Extras, Feature, Geometry, Problem

_ROUNDS = 5
_PATIENCE = 0.1  # seconds, after which a backend gets no more rounds
LIMITS = [2**power + 1 for power in range(63)]  # the lengths at which `Trial.kind` changes

# Times outlive a change of preferences, which alters who competes but not how fast each is.
_seconds: dict[tuple[str, Hashable], float] = {}


class Trial(NamedTuple):
    """A call with real tensors, on which backends can be timed."""

    problem: Problem
    call: Call
    geometry: Geometry
    tensors: tuple[Tensor, Tensor, Tensor]
    extras: Extras

    def kind(self) -> Hashable:
        """Calls of one kind share their times. Sizes count by the power of two that they round up to."""
        batch, heads, key_heads, _, queries, keys, *_ = self.geometry
        sizes = (math.prod(batch) * heads, heads // key_heads, queries, keys, self.call.left + 2, self.call.right + 2)
        return self.problem, self.call.deterministic, *[(size - 1).bit_length() for size in sizes]


def known_times(trial: Trial, names: list[str]) -> dict[str, float]:
    kind = trial.kind()
    return {name: _seconds[name, kind] for name in names if (name, kind) in _seconds}


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def measure(trial: Trial, names: list[str]) -> None:
    """Times each backend that has no time yet for this kind of call: forward, and backward if the call needs it."""
    device, kind = trial.problem.device, trial.kind()
    _wait(device)
    with torch.no_grad(), _index_errors.unreported(device):  # a bad index is for the call itself to report
        for name in names:
            if (name, kind) not in _seconds:
                try:
                    _seconds[name, kind] = _time(name, trial)
                except torch.OutOfMemoryError:
                    _seconds[name, kind] = math.inf
                    _wait(device)


def _time(name: str, trial: Trial) -> float:
    problem, call, geometry, tensors, extras = trial
    device = problem.device
    if Feature.DROPOUT in problem.features:  # a state of our own, which leaves the user's generator alone
        extras = extras._replace(rng_state=torch.zeros(2, dtype=torch.int64, device=device))
    extras = extras._replace(vllm=None)  # whose partitions are the user's results
    kernels = reshape.fit(_registry.BACKENDS[name].kernels(problem), geometry.outline(extras), *tensors, extras)
    wanted = [each is not None and each.requires_grad for each in (extras.attn_mask, extras.sinks)]

    def run() -> float:
        start = time.perf_counter()
        out, stats = kernels.forward(call, *tensors, extras, None, Feature.GRADIENTS in problem.features)
        if stats is not None:
            kernels.backward(call, Saved(*tensors, out, stats, extras), out, None, *wanted)
        _wait(device)
        return time.perf_counter() - start

    run()  # loads the kernels
    times: list[float] = []
    while len(times) < _ROUNDS and sum(times) < _PATIENCE:
        times.append(run())
    return min(times)
