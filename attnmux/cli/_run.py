"""`attnmux run`: an unedited script under `attnmux.activate()`, and what served its attention."""

import argparse
import atexit
import contextlib
import importlib.util
import os
import runpy
import sys
import threading
from collections import Counter

import attnmux
from attnmux.backends import _order, _registry
from attnmux.cli._common import UsageError
from attnmux.compat import flash_attn
from attnmux.dispatch.planning import record, select, timing
from attnmux.integrations._activation import left_to_torch
from attnmux.problem import Problem

HELP = "run a Python script with attnmux serving its attention, and report the backends at exit"
_OWN_KERNELS = ("hopper", "cuda", "aotriton", "ck")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--flash-attn", action="store_true", help="also make `import flash_attn` resolve to attnmux")
    parser.add_argument("--precision", choices=["8bit"], help="permit 8-bit products in calls that need no gradient")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    # One list, because argparse would drop a "--" that follows a separate SCRIPT.
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")


def _passed_over(backend: str, problem: Problem) -> list[str]:
    """Why the backends that are preferred to this one did not serve."""
    unnamed = problem._replace(allowed=None)
    order, refusals = _order.for_problem(unnamed), select.eligible_backends(unnamed)[1]
    earlier = order[: order.index(backend)]
    usable = [name for name in earlier if not _registry.BACKENDS[name].unavailable(problem.device)]
    # On a GPU that runs none of our kernels, why not is the main news.
    if problem.device.type != "cuda" or backend in _OWN_KERNELS or not set(usable).isdisjoint(_OWN_KERNELS):
        earlier = usable
    is_timed = not timing.why_untimed(problem.device, problem.allowed, problem)
    accepts = ["accepts, but was slower" if is_timed else "accepts, but another was asked for"]
    return [f"{name}: {'; '.join(refusals.get(name, accepts))}" for name in earlier]


class _Tally:
    def __init__(self, precision: str | None) -> None:
        self._precision = precision
        self._not_in_8_bits: Counter[str] = Counter()
        self._reasons: dict[tuple[str, Problem], tuple[str, ...]] = {}
        self._fallbacks: Counter[tuple[str, tuple[str, ...]]] = Counter()
        self._total = 0
        self._lock = threading.Lock()

    def __call__(self, backend: str, problem: Problem) -> None:
        if (backend, problem) not in self._reasons:
            self._reasons[backend, problem] = () if problem.empty else tuple(_passed_over(backend, problem))
        with self._lock:
            self._total += 1
            if reasons := self._reasons[backend, problem]:
                self._fallbacks[backend, reasons] += 1
            if self._precision and (why_not := _registry.BACKENDS[backend].why_not_8bit(problem)):
                self._not_in_8_bits["; ".join(why_not)] += 1

    def report(self, calls: Counter[str]) -> str:
        lines = [f"attnmux served {_calls(self._total)}"]
        lines += [f"{count:9}  {name}" for name, count in calls.most_common()]
        for (backend, reasons), count in self._fallbacks.most_common():
            lines += [f"{_calls(count)} fell back to {backend}:", *(f"  {reason}" for reason in reasons)]
        lines += [f"{_calls(count)} did not run in 8 bits: {why}" for why, count in self._not_in_8_bits.most_common()]
        lines += [f"{_calls(count)} stayed with PyTorch: {reason}" for reason, count in (+left_to_torch).most_common()]
        return "\n".join(lines)


def _calls(count: int) -> str:
    return f"{count} call{'' if count == 1 else 's'}"


def _check_exists(target: str, is_module: bool) -> None:
    if not is_module:
        if not os.access(target, os.R_OK):
            raise UsageError(f"cannot read the script {target!r}")
    # Only the outermost name: finding the rest would import a package before attnmux is active.
    elif not target.partition(".")[0] or importlib.util.find_spec(target.partition(".")[0]) is None:
        raise UsageError(f"there is no module {target!r}")


def run(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise UsageError("name the script to run, as in: attnmux run train.py --epochs 3")
    target = words[0]
    if not getattr(sys.flags, "safe_path", False):  # as Python does, in place of this command's own folder
        sys.path[0] = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(target))
    _check_exists(target, arguments.is_module)

    if arguments.flash_attn:
        flash_attn.install()
    attnmux.activate(precision=arguments.precision)
    # All of it lasts until exit, which comes after the script's threads and its own exit handlers.
    tally, recording = _Tally(arguments.precision), contextlib.ExitStack()
    calls = recording.enter_context(attnmux.record())
    record.listeners.append(tally)
    atexit.register(recording.close)
    atexit.register(lambda: print(tally.report(calls), file=sys.stderr))

    sys.argv = list(words)
    if arguments.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
    return 0
