"""Choosing the backend for a problem, and saying so when the choice is a poor one."""

import math
import os
import traceback
from dataclasses import dataclass, field
from typing import Any

import torch

from attnmux import backends
from attnmux._warnings import warn_caller
from attnmux.backends import _device, _order, _registry, _selftest
from attnmux.backends._interface import Kernels
from attnmux.dispatch.planning import record, timing
from attnmux.dispatch.planning.timing_file import Times
from attnmux.problem import Problem

Refusals = dict[str, list[str]]

_choices: dict[Problem, "Choice"] = _registry.new_cache()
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
    lengths: frozenset[int] = field(default=frozenset(), compare=False)  # at which timing may choose another

    def announce(self, counted: bool = True) -> None:
        """Reports a call that is about to run. Where either of two backends may serve, it is counted afterwards."""
        if self.fallback is not None:
            report_fallback(self.fallback)
        if counted and record.recorders and not isinstance(self.kernels, _OrElse):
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


def race(trial: timing.Trial) -> Times | None:
    """The times of the backends that compete for this kind of call, the preferred first; None if the order is fixed."""
    problem = trial.problem
    with _registry.preferences_lock:
        while not timing.why_untimed(problem.device, problem.allowed, problem):
            names = eligible_backends(problem)[0]
            if problem.allowed is None and _device.is_gpu(problem.device):
                names = [name for name in names if name != "math"]
            if len(names) < (1 if backends.benchmark else 2):
                break
            if (times := timing.known_times(trial, names)) is not None:
                return times
            untimed = dict.fromkeys(names, math.inf)
            if _must_wait_for_capture(problem.device):
                return untimed
            try:
                if all(_passes_self_test(name, problem) for name in names):
                    timing.keep(trial, timing.measure(trial, names))
            except torch.OutOfMemoryError:
                timing.keep(trial, untimed)
    return None


class _OrElse(Kernels):
    """A winner may run out of memory, or fail on another shape of its kind. The usual kernels then take over the kind.

    If they fail too, the fault was not the winner's: it keeps its place, and the call raises.
    """

    def __init__(self, trial: timing.Trial, winner: str, usual: str) -> None:
        self._problem, self._race = trial.problem, trial.key()
        self._serving, self._usual = winner, usual
        self._kernels = {name: _registry.BACKENDS[name].kernels(trial.problem) for name in (winner, usual)}

    def _run(self, method: str, arguments: tuple[Any, ...], counted: bool) -> Any:
        name, device = self._serving, self._problem.device
        try:
            result = getattr(self._kernels[name], method)(*arguments)
        except RuntimeError as error:
            if name == self._usual:
                raise
            traceback.clear_frames(error.__traceback__)  # which hold the winner's memory
            if not _device.is_capturing(device):
                _device.wait(device)  # which raises if the device is lost
            result = getattr(self._kernels[self._usual], method)(*arguments)
            loser, name, self._serving = name, self._usual, self._usual
            timing.disqualify(self._race, loser)
            timing.report_failure(loser, error)
        if counted and record.recorders:
            record.count(name, self._problem)
        return result

    def forward(self, *arguments: Any) -> Any:
        return self._run("forward", arguments, counted=True)

    def forward_packed(self, *arguments: Any) -> Any:
        return self._run("forward_packed", arguments, counted=True)

    def backward(self, *arguments: Any) -> Any:
        return self._run("backward", arguments, counted=False)

    def backward_into(self, *arguments: Any) -> None:
        self._run("backward_into", arguments, counted=False)


def _by_timing(trial: timing.Trial) -> Choice | None:
    problem = trial.problem
    while (times := race(trial)) is not None:
        usual, name = next(iter(times)), timing.winner(trial, times)
        if _passes_self_test(usual, problem) and _passes_self_test(name, problem):
            kernels = _registry.BACKENDS[name].kernels(problem) if name == usual else _OrElse(trial, name, usual)
            return Choice(problem, name, kernels, None, timing.claim(trial, name, name == usual))
    return None


def _by_order(problem: Problem) -> Choice:
    while True:
        accepting, refusals = eligible_backends(problem)
        if not accepting:
            raise NoBackendError(f"no backend can serve this attention call:{_listing(refusals)}")
        name = accepting[0]
        if _passes_self_test(name, problem):
            kernels, fallback = _registry.BACKENDS[name].kernels(problem), is_fallback(name, problem)
            return Choice(problem, name, kernels, refusals if fallback else None)


def choose(problem: Problem, trial: timing.Trial | None = None) -> Choice:
    """The first backend that accepts the problem, or with a trial the winner of any race."""
    with _registry.preferences_lock:
        choice = (None if trial is None else _by_timing(trial)) or _choices.get(problem)
        if choice is None:
            choice = _by_order(problem)
            _registry.remember(_choices, problem, choice)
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
