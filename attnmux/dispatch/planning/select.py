"""Choosing the backend for a problem, and saying so when the choice is a poor one."""

import os
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from attnmux._warnings import warn_caller
from attnmux.backends import _device, _order, _registry, _selftest
from attnmux.backends._interface import Kernels
from attnmux.dispatch.planning import record, timing
from attnmux.problem import Problem

Refusals = dict[str, list[str]]

_choices: dict[Hashable, "Choice"] = _registry.new_cache()
_warned: set[tuple[str, str]] = set()


class NoBackendError(NotImplementedError):
    """No allowed backend can serve the call. The message lists every backend's reasons."""

    __module__ = "attnmux"


@dataclass(slots=True)
class Choice:
    problem: Problem
    backend: str
    kernels: Kernels = field(compare=False)
    fallback: Refusals | None  # why the others refused, when a GPU call goes to `math` unasked

    def announce(self, counted: bool = True) -> None:
        """Reports a call that is about to run."""
        if self.fallback is not None:
            report_fallback(self.fallback)
        if counted and record.recorders:
            record.count(self.backend, self.problem)


def eligible_backends(problem: Problem) -> tuple[list[str], Refusals]:
    """The backends that accept `problem`, the most preferred first, and the reasons of all that refuse it."""
    order, refusals = _order.for_problem(problem), {}
    for name, backend in _registry.BACKENDS.items():
        reasons = [] if name in order else [f"not among the backends asked for ({', '.join(order)})"]
        reasons += _selftest.out_of_use(name, problem.device) + backend.refusals(problem)
        if reasons:
            refusals[name] = reasons
    accepting = [name for name in dict.fromkeys(order) if name not in refusals]
    # An empty call has no work for a kernel, so whichever backend accepts it, `math` fills in the result.
    return ["math"] if accepting and problem.empty else accepting, refusals


def _listing(refusals: Refusals) -> str:
    return "".join(f"\n  {name}: {'; '.join(reasons)}" for name, reasons in refusals.items())


def _must_wait_for_capture(device: torch.device) -> bool:
    """Whether a graph is being captured, which allows no timing. If so, choices hold only until it ends."""
    capturing = _device.is_capturing(device)
    if capturing:
        _registry.watches[f"capture on {device}"] = lambda: not _device.is_capturing(device)
    return capturing


def _passes_self_test(name: str, problem: Problem) -> bool:
    return _selftest.passes(_registry.BACKENDS[name], problem)


def is_fallback(name: str, problem: Problem) -> bool:
    is_on_gpu = problem.device.type not in ("cpu", "meta")
    return name == "math" and is_on_gpu and problem.allowed is None and not problem.empty


def race(trial: timing.Trial) -> dict[str, float]:
    """The seconds that each eligible backend takes for this kind of call, the fastest first."""
    problem = trial.problem
    with _registry.preferences_lock:
        names = [name for name in eligible_backends(problem)[0] if not is_fallback(name, problem)]
        names = [name for name in names if _passes_self_test(name, problem)]
        if len(timing.known_times(trial, names)) < len(names):
            if _must_wait_for_capture(problem.device):
                return {}
            timing.measure(trial, names)
        return dict(sorted(timing.known_times(trial, names).items(), key=lambda entry: entry[1]))


def _decide(problem: Problem, trial: timing.Trial | None) -> Choice:
    fastest = [] if trial is None else [*race(trial)]
    while True:
        accepting, refusals = eligible_backends(problem)
        if not accepting:
            raise NoBackendError(f"no backend can serve this attention call:{_listing(refusals)}")
        name = next(name for name in fastest + accepting if name in accepting)
        if _passes_self_test(name, problem):
            kernels, fallback = _registry.BACKENDS[name].kernels(problem), is_fallback(name, problem)
            return Choice(problem, name, kernels, refusals if fallback else None)


def choose(problem: Problem, trial: timing.Trial | None = None) -> Choice:
    """The first backend that accepts the problem, or with a trial the fastest."""
    key = problem if trial is None else trial.kind()
    with _registry.preferences_lock:
        choice = _choices.get(key)
        if choice is None:
            choice = _decide(problem, trial)
            _registry.remember(_choices, key, choice)
        return choice


def is_strict() -> bool:
    return os.environ.get("ATTNMUX_STRICT", "").lower() in ("1", "true", "on", "yes")


def report_fallback(refusals: Refusals) -> None:
    """Warns once for each reason, or raises in strict mode."""
    if is_strict():
        raise NoBackendError(f"ATTNMUX_STRICT forbids falling back to the math backend:{_listing(refusals)}")
    reasons = {(name, reason) for name in refusals for reason in refusals[name]}
    if not reasons <= _warned:
        _warned.update(reasons)
        warn_caller(
            f"a GPU call fell back to attnmux's slow math backend (backend='math' silences this):{_listing(refusals)}"
        )
