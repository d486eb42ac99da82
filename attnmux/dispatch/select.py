"""Choosing the backend for a problem, and saying so when the choice is a poor one."""

import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

from attnmux.backends import _registry
from attnmux.backends._interface import Backend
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


def survey(problem: Problem, allowed: str | None) -> tuple[str | None, Refusals]:
    """The backend that serves `problem`, if any does, and the reasons of all that refuse it."""
    order = list(_registry.BACKENDS) if allowed is None else [*map(_registry.check_name, allowed.split(","))]
    refusals = {}
    for name, backend in _registry.BACKENDS.items():
        reasons = [] if name in order else [f"not among the backends asked for ({', '.join(order)})"]
        reasons += _registry.turned_off(name) + backend.refusals(problem)
        if reasons:
            refusals[name] = reasons
    chosen = next((name for name in order if name not in refusals), None)
    # An empty call has no work for a kernel, so whichever backend accepts it, `math` fills in the result.
    return "math" if chosen and problem.empty else chosen, refusals


def _listing(refusals: Refusals) -> str:
    return "".join(f"\n  {name}: {'; '.join(reasons)}" for name, reasons in refusals.items())


def choose(problem: Problem, allowed: str | None) -> Choice:
    with _registry.preferences_lock:
        choice: Choice | None = _choices.get((problem, allowed))
        if choice is None:
            name, refusals = survey(problem, allowed)
            if name is None:
                raise NoBackendError(f"no backend can serve this attention call:{_listing(refusals)}")
            on_gpu = problem.device.type not in ("cpu", "meta")
            unasked = name == "math" and on_gpu and allowed is None and not problem.empty
            choice = Choice(_registry.BACKENDS[name], refusals if unasked else None)
            _registry.remember(_choices, (problem, allowed), choice)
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
