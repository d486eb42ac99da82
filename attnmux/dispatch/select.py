"""Choosing the backend for a problem, and saying so when the choice is a poor one."""

import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from attnmux.backends import _native, _registry, _selftest, _serving
from attnmux.backends._interface import Backend
from attnmux.dispatch import timing
from attnmux.problem import Problem

Refusals = dict[str, list[str]]

_PACKAGE = str(Path(__file__).parent.parent) + os.sep

_choices = _registry.new_cache()
_warned: set[tuple[str, str]] = set()


class NoBackendError(NotImplementedError):
    """No allowed backend can serve the call. The message lists every backend's reasons."""

    __module__ = "attnmux"


class Choice(NamedTuple):
    backend: Backend
    fallback: Refusals | None  # why the others refused, when a GPU call goes to `math` unasked


def survey(problem: Problem, allowed: str | None) -> tuple[list[str], Refusals]:
    """The backends that accept `problem`, the most preferred first, and the reasons of all that refuse it."""
    order = _serving.order_for(problem) if allowed is None else [*map(_registry.check_name, allowed.split(","))]
    refusals = {}
    for name, backend in _registry.BACKENDS.items():
        reasons = [] if name in order else [f"not among the backends asked for ({', '.join(order)})"]
        reasons += _registry.turned_off(name) + _selftest.failed(name, problem.device)
        reasons += _serving.refusals(backend, problem)
        if reasons:
            refusals[name] = reasons
    accepting = [name for name in dict.fromkeys(order) if name not in refusals]
    # An empty call has no work for a kernel, so whichever backend accepts it, `math` fills in the result.
    return ["math"] if accepting and problem.empty else accepting, refusals


def _listing(refusals: Refusals) -> str:
    return "".join(f"\n  {name}: {'; '.join(reasons)}" for name, reasons in refusals.items())


def _must_wait_for_capture(device: torch.device) -> bool:
    """Whether a graph is being captured, which allows no timing. If so, choices hold only until it ends."""
    capturing = _native.is_capturing(device)
    if capturing:
        _registry.watches[f"capture on {device}"] = lambda: not _native.is_capturing(device)
    return capturing


def _passes_self_test(name: str, problem: Problem) -> bool:
    device = problem.device
    if _selftest.is_due(name, device, _selftest.kind_of(problem)):
        _selftest.run_once(_registry.BACKENDS[name], problem)
        for reason in _selftest.failed(name, device):
            _registry.forget_choices()
            warnings.warn(f"attnmux's {name} backend is {reason}", stacklevel=_caller_level())
    return not _selftest.failed(name, device)


def _is_fallback(name: str, problem: Problem, allowed: str | None) -> bool:
    return name == "math" and problem.device.type not in ("cpu", "meta") and allowed is None and not problem.empty


def race(trial: timing.Trial, allowed: str | None) -> dict[str, float]:
    """The seconds that each eligible backend takes for this kind of call, the fastest first."""
    problem = trial.problem
    with _registry.preferences_lock:
        names = [name for name in survey(problem, allowed)[0] if not _is_fallback(name, problem, allowed)]
        names = [name for name in names if _passes_self_test(name, problem)]
        if len(timing.known_times(trial, names)) < len(names):
            if _must_wait_for_capture(problem.device):
                return {}
            timing.measure(trial, names)
        return dict(sorted(timing.known_times(trial, names).items(), key=lambda entry: entry[1]))


def _decide(problem: Problem, allowed: str | None, trial: timing.Trial | None) -> Choice:
    fastest = [] if trial is None else [*race(trial, allowed)]
    while True:
        accepting, refusals = survey(problem, allowed)
        if not accepting:
            raise NoBackendError(f"no backend can serve this attention call:{_listing(refusals)}")
        name = (fastest or accepting)[0]
        if _passes_self_test(name, problem):
            return Choice(_registry.BACKENDS[name], refusals if _is_fallback(name, problem, allowed) else None)


def choose(problem: Problem, allowed: str | None, trial: timing.Trial | None = None) -> Choice:
    """The first backend that accepts the problem, or with a trial the fastest."""
    cache_key = problem if trial is None else trial.kind(), allowed
    with _registry.preferences_lock:
        choice: Choice | None = _choices.get(cache_key)
        if choice is None:
            choice = _decide(problem, allowed, trial)
            _registry.remember(_choices, cache_key, choice)
        return choice


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside attnmux, for a warning raised by this function's caller."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    return level


def report_fallback(refusals: Refusals) -> None:
    """Warns once for each reason, or raises in strict mode."""
    if os.environ.get("ATTNMUX_STRICT", "").lower() in ("1", "true", "on", "yes"):
        raise NoBackendError(f"ATTNMUX_STRICT forbids falling back to the math backend:{_listing(refusals)}")
    reasons = {(name, reason) for name in refusals for reason in refusals[name]}
    if not reasons <= _warned:
        _warned.update(reasons)
        warnings.warn(
            f"a GPU call fell back to attnmux's slow math backend (backend='math' silences this):{_listing(refusals)}",
            stacklevel=_caller_level(),
        )
