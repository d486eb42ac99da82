"""One row of the table: each contender checked, then all timed together."""

import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor

import attnmux
from attnmux._accuracy import MOST_8BIT_L1, Formula, Sample, Verdict, judge, reference
from attnmux.cli._bench.cells import BACKWARD, BESIDE_TORCH, FORWARD, Cell
from attnmux.cli._bench.clocks import (
    NEW_LENGTHS,
    Clock,
    FirstCallClock,
    LaunchError,
    clock_for,
    median_seconds,
    synchronize,
)
from attnmux.cli._bench.contenders import Contender, Refused
from attnmux.cli._bench.step import Step
from attnmux.cli._bench.workload import Workload, cached_lengths, sequence_lengths

_NOT_OUR_KERNELS = {"cudnn", "torch", "math"}
RELATIVE_L1, _L1_ROWS = "out, relative L1", 512


class DeviceLost(Exception):
    """A kernel faulted, and every later call on the device would fail too."""


@dataclass
class Result:
    status: Literal["ok", "inaccurate", "refused", "failed"]
    detail: str = ""
    microseconds: float | None = None
    rate: float | None = None
    backend: str | None = None  # which of our backends served
    counted: bool = False  # whether its time enters the ratios
    accuracy: list[Verdict] = field(default_factory=list)
    gigabytes_per_second: float | None = None  # of the cache, in a serving cell, which either limit may bind


@dataclass
class Row:
    cell: str
    suite: str
    shape: str
    dtype: str
    direction: str
    rate_unit: str | None
    ours: dict[str, Result]
    peers: dict[str, Result]
    family: str | None = None

    def ratio(self, contender: str, peer: str | None = None) -> float | None:
        """A peer's time over ours: by default the best peer's."""
        mine = self.ours[contender]
        theirs = [r.microseconds for name, r in self.peers.items() if r.microseconds and peer in (None, name)]
        return min(theirs) / mine.microseconds if theirs and mine.counted and mine.microseconds else None


def measure(work: Workload, direction: str, contenders: Sequence[Contender], rounds: int) -> Row:
    cell = work.cell
    results, launches = {}, {}
    contenders = [contender for contender in contenders if contender.takes(cell)]
    for contender in contenders:
        results[contender.name], launch = _admit(contender, contender.adapt(work), direction)
        if launch is not None:
            launches[contender.name] = _growing(contender, work, direction, launch) if cell.grows else launch
    amount, unit = _work_done(work, direction)
    device = work.query.device
    new_clock = partial(FirstCallClock, device) if cell.grows else partial(clock_for, cell.suite, device)
    for name, seconds in time_launches(launches, results, new_clock, device, rounds).items():
        results[name].microseconds = seconds * 1e6
        results[name].rate = amount / seconds if unit else None
        results[name].gigabytes_per_second = work.cache_bytes() / 1e9 / seconds if cell.suite == "serving" else None
    return Row(
        cell.name,
        cell.suite,
        cell.describe(),
        str(work.query.dtype).removeprefix("torch."),
        direction,
        unit,
        ours={contender.name: results[contender.name] for contender in contenders if contender.ours},
        peers={contender.name: results[contender.name] for contender in contenders if not contender.ours},
        family=cell.family,
    )


def warm_up(work: Workload, direction: str, contenders: Sequence[Contender]) -> list[str]:
    """Runs each contender once, which leaves what it compiles in torch's cache on disk. Returns the failures."""
    failures = []
    for contender in contenders:
        if contender.takes(work.cell):
            try:
                _launch(contender, contender.adapt(work), direction)()
                synchronize(work.query.device)
            except (Refused, attnmux.NoBackendError):
                continue
            except Exception as error:
                failures.append(f"{contender.name}: {failure(contender.name, error, work.query.device).detail}")
    return failures


def _admit(contender: Contender, work: Workload, direction: str) -> tuple[Result, Callable[[], object] | None]:
    """Runs the contender once and judges it. Returns the launch to time, if there is one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns once for each kernel that it passes over
        try:
            with attnmux.record() as calls:
                launch = _launch(contender, work, direction)
                returned = launch()
            if work.cell.dropout:  # a peer's random mask cannot be known
                work = work.without_dropout()
                returned = _launch(contender, work, direction)()
            synchronize(work.query.device)
            verdicts = _judge(work, returned)
        except (Refused, attnmux.NoBackendError) as refusal:
            return Result("refused", _one_line(refusal)), None
        except Exception as error:
            return failure(contender.name, error, work.query.device), None
    faults = [str(verdict) for verdict in verdicts if not verdict.passed]
    # An inaccurate peer still counts, so that no ratio is raised by dropping a rival.
    result = Result("inaccurate" if faults else "ok", "; ".join(faults), counted=True, accuracy=verdicts)
    if contender.ours:
        result.backend = "+".join(sorted(calls))
        result.counted = not faults and (work.cell.suite in BESIDE_TORCH or is_our_speed(calls, work.query.device))
    return result, launch


def is_our_speed(backends: Iterable[str], device: torch.device) -> bool:
    """On a GPU only our own kernels are. The CPU has none, and there a ratio shows what attnmux adds to torch."""
    return device.type == "cpu" or _NOT_OUR_KERNELS.isdisjoint(backends)


def _launch(contender: Contender, work: Workload, direction: str) -> Callable[[], Tensor | tuple[Tensor, ...]]:
    if direction != FORWARD or work.cell.trains_forward:
        work = work.with_gradients()
    call = contender.bind(work)
    if work.cell.autocast:
        call = torch.autocast(work.query.device.type, work.query.dtype)(call)
    if direction == BACKWARD:
        out = work.by_head(call())
        return partial(torch.autograd.grad, out, list(work.leaves.values()), work.grad_out, retain_graph=True)
    return call


def _growing(
    contender: Contender, work: Workload, direction: str, familiar: Callable[[], object]
) -> Callable[[], list[Callable[[], object]]]:
    """The launch that `FirstCallClock` takes. Every contender gets the same lengths, and none of them twice."""
    longer = (Workload.create(work.cell.grown(tokens), work.query.device) for tokens in itertools.count(1))
    calls = (_launch(contender, each, direction) for each in longer)
    return lambda: [familiar, *itertools.islice(calls, NEW_LENGTHS)]


def _judge(work: Workload, returned: Tensor | tuple[Tensor, ...]) -> list[Verdict]:
    if isinstance(work, Step) and isinstance(returned, Tensor):
        return work.verdicts(returned)
    if work.cell.eight_bit and isinstance(returned, Tensor):
        return [_relative_l1(work, returned)]
    keywords = work.keywords()
    keywords.pop("enable_gqa", None)
    keywords.pop("deterministic", None)
    if isinstance(returned, Tensor):
        results = {"out": work.by_head(returned.detach())}
    else:  # a bias's gradient sums over the batch, so a sample cannot check it
        results = dict(zip(("grad_query", "grad_key", "grad_value"), returned, strict=False))
    verdicts = []
    if work.cell.ragged:
        for index in {0, work.cell.batch // 2, work.cell.batch - 1}:
            key, value = (each[index, :, : cached_lengths(work.cell)[index]] for each in (work.key, work.value))
            verdicts += judge(Formula(work.query[index], key, value), {"out": results["out"][index]})
        return verdicts
    for tokens in _spans_to_judge(work.cell):
        query, key, value, grad_out = (each[:, :, tokens] for each in (work.query, work.key, work.value, work.grad_out))
        formula = Formula(query, key, value, grad_out=grad_out, **keywords)
        parts = {name: result[:, :, tokens] for name, result in results.items()}
        verdicts += judge(formula, parts, Sample.spread(query, key, batches=2))
    return verdicts


def _relative_l1(work: Workload, out: Tensor) -> Verdict:
    """Over the last rows of the last head, whose sums are the longest."""
    query, key, value, out = (each[-1:, -1:] for each in (work.query, work.key, work.value, out))
    formula = Formula(query[:, :, -_L1_ROWS:], key, value, is_causal=work.cell.causal, causal_align="bottom_right")
    exact = reference(formula)["out"]
    return Verdict(RELATIVE_L1, float((out[:, :, -_L1_ROWS:] - exact).abs().sum() / exact.abs().sum()), MOST_8BIT_L1)


def _spans_to_judge(cell: Cell) -> list[slice]:
    """All the tokens; or of packed sequences, the longest and the last that has more than one token."""
    if not cell.lengths:
        return [slice(None)]
    ends = itertools.pairwise(itertools.accumulate(sequence_lengths(cell), initial=0))
    spans = [(start, stop) for start, stop in ends if stop - start > 1]
    return [slice(*span) for span in sorted({max(spans, key=lambda span: span[1] - span[0]), spans[-1]})]


def time_launches(
    launches: dict[str, Callable[[], object]],
    results: dict[str, Result],
    new_clock: Callable[[], Clock],
    device: torch.device,
    rounds: int,
) -> dict[str, float]:
    """One that fails only when repeated is dropped, and the others start again."""
    while launches:
        try:
            return median_seconds(launches, new_clock(), rounds)
        except LaunchError as error:
            results[error.name] = failure(error.name, error.__cause__ or error, device)
            del launches[error.name]
    return {}


def failure(name: str, error: BaseException, device: torch.device) -> Result:
    detail = f"{type(error).__name__}: {_one_line(error)}"
    try:
        synchronize(device)
    except RuntimeError:
        raise DeviceLost(f"the device became unusable while {name} ran: {detail}") from error
    return Result("failed", detail)


def _work_done(work: Workload, direction: str) -> tuple[float, str | None]:
    """The numerator of the row's rate, and the rate's unit."""
    if work.cell.suite == "host":
        return 0.0, None
    if work.cell.queries == 1:
        return work.cache_bytes() / 1e9, "GB/s"
    flops = work.flops(direction)
    return (flops / 1e9, "GFLOP/s") if work.query.is_cpu else (flops / 1e12, "TFLOP/s")


def _one_line(error: BaseException) -> str:
    return re.sub(r"\s+", " ", str(error)).strip()[:400]
