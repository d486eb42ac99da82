"""Choosing by timing: when it applies, how the backends that accept a call are timed, and which of them wins."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux import backends
from attnmux._warnings import warn_caller
from attnmux.backends import _device, _index_errors, _order, _registry, _selftest
from attnmux.backends._interface import Call, Saved
from attnmux.dispatch.inputs import reshape
from attnmux.dispatch.planning import timing_file
from attnmux.dispatch.planning.timing_file import Times
from attnmux.problem import OPEN, Extras, Feature, Geometry, Problem

_ROUNDS = 5
_PATIENCE = 0.1  # seconds spent on the fastest backend, after which there are no more rounds
_BURST_SECONDS, _LONGEST_BURST = 1e-3, 10  # short calls run back to back, so that the wait for them hardly counts
_HOPELESS = 2.0  # times the fastest, after two rounds
_CLEARLY_FASTER = 0.9
_MOST_COMPILED_SHAPES = 4
_POWERS = frozenset(2**power + 1 for power in range(63))  # the lengths at which `Trial.kind` changes

# These outlive a change of preferences, and only a failure revises them: a checkpoint should repeat its first pass.
_races: dict[tuple[torch.device, str], list[Times]] = {}
_compiled_shapes: dict[tuple[torch.device, str], set[Geometry]] = {}
_reported: set[tuple[str, str]] = set()


def _rounded_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _words(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Trial(NamedTuple):
    """A call with real tensors, on which backends can be timed."""

    problem: Problem
    call: Call
    geometry: Geometry
    tensors: tuple[Tensor, Tensor, Tensor]
    extras: Extras

    def kind(self) -> str:
        """Calls of one kind share their times. Sizes count by the power of two that they round up to."""
        problem, call, geometry, _, extras = self
        sizes = {
            "heads": math.prod(geometry.batch) * geometry.heads,
            "group": geometry.heads // geometry.key_heads,
            "queries": geometry.queries,
            "keys": geometry.keys,
        }
        if extras.cu_seqlens_q is not None:
            sizes["sequences"] = len(extras.cu_seqlens_q) - 1
        if Feature.WINDOW in problem.features:
            sizes |= {side: size for side, size in (("left", call.left), ("right", call.right)) if size != OPEN}
        words = [_words(problem.dtype), f"d{problem.head_dim}:{problem.value_dim}"]
        words += [f"{name}={size and _rounded_up(size)}" for name, size in sizes.items()]
        words += sorted(feature.name.lower() for feature in problem.features)
        words += [name for name, fact in problem._asdict().items() if fact is True and name != "positive_scale"]
        words += [] if problem.positive_scale else ["scale<=0"]
        if problem.cache_dtype is not None:
            words.append(f"cache={_words(problem.cache_dtype)}")
        if (mask := extras.attn_mask) is not None:
            *outer, heads, rows, columns = 1, 1, 1, *mask.shape
            axes = zip("BHQK", (math.prod(outer), heads, rows, columns), strict=True)
            words.append(f"mask={_words(mask.dtype)}:{''.join(axis if size > 1 else '1' for axis, size in axes)}")
        return " ".join(words)

    def key(self) -> tuple[torch.device, str]:
        return self.problem.device, self.kind()


def _is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def has_hopper(device: torch.device) -> bool:
    hopper = _registry.BACKENDS["hopper"]
    is_sm_90 = _device.architecture(device) == "sm_90"
    return is_sm_90 and not (_selftest.out_of_use(hopper.name, device) or hopper.unavailable(device))


def _has_measured_order(problem: Problem) -> bool:
    """On a cache, what `hopper` refuses has no kernels but `cuda`'s, so there is nothing to time."""
    is_paged = Feature.PAGED in problem.features
    return has_hopper(problem.device) and (is_paged or not _registry.BACKENDS["hopper"].refusals(problem))


def why_untimed(device: torch.device, allowed: str | None, problem: Problem | None = None) -> str | None:
    """Why the backends keep a fixed order for this problem, or with none for every call on the device, if they do."""
    if backends.benchmark is False:
        return "attnmux.backends.benchmark is False"
    if backends.benchmark is None:
        if not _device.is_gpu(device):
            return "this is no GPU"
        if problem is not None and _has_measured_order(problem):
            return "the order was measured on this kind of GPU"
        if allowed is not None:
            return "backends are named"
        if _order.has_rocm_preference(device):
            return "a ROCm library is preferred"
    seen = _is_deterministic()
    _registry.watches.setdefault("deterministic mode", lambda: _is_deterministic() != seen)
    return "deterministic mode is on" if seen else None


def _covering(races: list[Times], names: list[str]) -> Times | None:
    return next((times for times in races if times.keys() >= set(names)), None)


def known_times(trial: Trial, names: list[str]) -> Times | None:
    """From the first race that had all of these backends, in this process or else in the file."""
    races = _races.setdefault(trial.key(), [])
    if (times := _covering(races, names)) is None:
        if (times := _covering([each for _, each in timing_file.read(*trial.key())], names)) is None:
            return None
        races.append(times)
    return {name: times[name] for name in names}


def keep(trial: Trial, times: Times) -> None:
    """Of ranks that time at once, all take the race that reached the file first. One with a failure stays here."""
    if math.inf not in times.values():
        timing_file.append(*trial.key(), times)
    if known_times(trial, [*times]) is None:
        _races[trial.key()].append(times)


def disqualify(key: tuple[torch.device, str], name: str) -> None:
    """From now on the backend loses the races of this kind, in this process."""
    with _registry.preferences_lock:
        for times in _races[key]:
            if name in times:
                times[name] = math.inf
        _registry.forget_choices()


def report_failure(name: str, error: RuntimeError) -> None:
    """Warns once for each backend and cause. Running out of memory is no fault."""
    cause = str(error).partition("\n")[0]
    if not _device.is_out_of_memory(error) and (name, cause) not in _reported:
        _reported.add((name, cause))
        warn_caller(f"attnmux's {name} backend failed on a call that it accepts, and loses that kind of call: {cause}")


def _runner(name: str, trial: Trial) -> Callable[[], None]:
    """Forward, and backward if the call needs it. It writes to none of the call's tensors."""
    problem, call, geometry, tensors, extras = trial
    if Feature.DROPOUT in problem.features:  # a state of our own, which leaves the user's generator alone
        extras = extras._replace(rng_state=torch.zeros(2, dtype=torch.int64, device=problem.device))
    extras = extras._replace(vllm=None)  # whose partitions are the user's results
    kernels = reshape.fit(_registry.BACKENDS[name].kernels(problem), geometry.outline(extras), *tensors, extras)
    wanted = Feature.MASK_GRADIENT in problem.features, extras.sinks is not None

    def run() -> None:
        out, stats = kernels.forward(call, *tensors, extras, None, Feature.GRADIENTS in problem.features)
        if stats is not None:
            kernels.backward(call, Saved(*tensors, out, stats, extras), out, None, *wanted)

    return run


def _seconds(name: str, trial: Trial, calls: int) -> float:
    """For each of so many calls in a row, as a loop in eager mode would take. Infinite if they fail."""
    device = trial.problem.device
    try:
        run = _runner(name, trial)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        _device.wait(device)
        return (time.perf_counter() - start) / calls
    except RuntimeError as error:
        _device.wait(device)  # which raises if the device is lost
        report_failure(name, error)
        return math.inf


def _run_rounds(trial: Trial, names: list[str]) -> Times:
    """The backends take turns, so that a clock that ramps up or throttles treats them alike."""
    times = dict.fromkeys(names, math.inf)
    running = [name for name in names if _seconds(name, trial, 1) < math.inf]  # which loads their kernels
    for rounds in range(1, _ROUNDS + 1):
        for name in running:
            calls = int(_BURST_SECONDS / max(times[name], _BURST_SECONDS / _LONGEST_BURST))
            seconds = _seconds(name, trial, max(calls, 1))
            times[name] = seconds if seconds == math.inf else min(seconds, times[name])
        fastest = min(times.values())
        running = [name for name in running if times[name] < (_HOPELESS * fastest if rounds > 1 else math.inf)]
        if len(running) < 2 or rounds * fastest > _PATIENCE:
            break
    return times


def measure(trial: Trial, names: list[str]) -> Times:
    device, extras = trial.problem.device, trial.extras
    _device.wait(device)
    has_indices = not (extras.cu_seqlens_q is extras.seq_lens is None)  # a bad one is for the call itself to report
    unreported = _index_errors.unreported(device) if has_indices else contextlib.nullcontext()
    with torch.no_grad(), _device.returning_memory(device), unreported:
        return _run_rounds(trial, names)


def winner(trial: Trial, times: Times) -> str:
    """The first backend, unless a later one is clearly faster.

    One that compiles for each shape gets only a kind's first few: where lengths keep changing, compiling would cost
    far more than it gains.
    """
    shapes = _compiled_shapes.get(trial.key(), set())
    may_compile = trial.geometry in shapes or len(shapes) < _MOST_COMPILED_SHAPES
    best, *others = times
    for name in others:
        is_allowed = may_compile or not _registry.BACKENDS[name].compiles_each_shape
        if is_allowed and times[name] < _CLEARLY_FASTER * times[best]:
            best = name
    return best


def claim(trial: Trial, name: str, is_first: bool) -> frozenset[int]:
    """Notes that the winner serves this call. Returns the lengths at which another may win."""
    shapes = _compiled_shapes.setdefault(trial.key(), set())
    if not is_first and _registry.BACKENDS[name].compiles_each_shape:
        shapes.add(trial.geometry)
    return _POWERS.union(length + step for each in shapes for length in (each.queries, each.keys) for step in (0, 1))
