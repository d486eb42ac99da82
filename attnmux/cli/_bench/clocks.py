"""Times several calls against each other."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from attnmux._private import spin_gpu

ROUNDS = 15
_HOST_CALLS = 200
NEW_LENGTHS = 3  # in a round; few, because torch's cuDNN path spends a tenth of a second on each
_SETTLING_CALLS = 20
_FLUSH_BYTES = (512 if torch.version.hip else 256) * 2**20  # at least twice any cache, MI300X's Infinity Cache too
_CYCLES_PER_SECOND = 2e9
_SHORTEST_LEAD, _LONGEST_LEAD = 1e-4, 3e-3


class LaunchError(Exception):
    """The named launch raised this error's cause."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class Clock(Protocol):
    def warm_up(self, launch: Callable[[], object]) -> None:
        """Called for each launch before any is measured."""

    def start(self, launch: Callable[[], object]) -> Callable[[], float]:
        """Makes one measurement, and returns a function that gives its seconds once all are made."""


class DeviceClock:
    """Device time between two events, from a cold L2, with the whole call queued before it begins."""

    def __init__(self, device: torch.device) -> None:
        self.flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
        self.lead_seconds = 0.0  # one lead for all the launches, since a pause lets the chip cool

    def warm_up(self, launch: Callable[[], object]) -> None:
        launch()
        begin = time.perf_counter()
        launch()
        lead = min(_SHORTEST_LEAD + 2 * (time.perf_counter() - begin), _LONGEST_LEAD)
        self.lead_seconds = max(self.lead_seconds, lead)

    def start(self, launch: Callable[[], object]) -> Callable[[], float]:
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        spin_gpu(int(self.lead_seconds * _CYCLES_PER_SECOND))
        self.flush.zero_()
        begin.record()
        launch()
        end.record()

        def seconds() -> float:
            end.synchronize()
            return begin.elapsed_time(end) / 1e3

        return seconds


class HostClock:
    """The host's time per call over `calls` in a row. On a GPU, that is the time to queue the work."""

    def __init__(self, device: torch.device, calls: int = 1) -> None:
        self.device, self.calls = device, calls

    def warm_up(self, launch: Callable[[], object]) -> None:
        self.start(launch)

    def start(self, launch: Callable[[], object]) -> Callable[[], float]:
        synchronize(self.device)
        begin = time.perf_counter()
        for _ in range(self.calls):
            launch()
        seconds = (time.perf_counter() - begin) / self.calls
        return lambda: seconds


class FirstCallClock:
    """The host's time per call, of calls that have never run.

    Each launch only prepares: it returns a call that has run before, then the new ones. The first is repeated before
    the clock starts, so that the processor's caches are as warm as for `HostClock`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def warm_up(self, launch: Callable[[], Any]) -> None:
        self.start(launch)

    def start(self, launch: Callable[[], Any]) -> Callable[[], float]:
        familiar, *new = launch()
        synchronize(self.device)
        for _ in range(_SETTLING_CALLS):
            familiar()
        begin = time.perf_counter()
        for call in new:
            call()
        seconds = (time.perf_counter() - begin) / len(new)
        return lambda: seconds


def clock_for(suite: str, device: torch.device) -> Clock:
    if suite == "host":
        return HostClock(device, _HOST_CALLS)
    return HostClock(device) if device.type == "cpu" else DeviceClock(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.cuda.synchronize(device)


def median_seconds(launches: Mapping[str, Callable[[], object]], clock: Clock, rounds: int) -> dict[str, float]:
    """One launch of each per round, in a fresh order: a chip that throttles favours some places in a fixed one."""
    readings: dict[str, list[Callable[[], float]]] = {name: [] for name in launches}
    try:
        for name, launch in launches.items():  # noqa: B007
            clock.warm_up(launch)
        for _ in range(rounds):
            for name in random.sample(list(launches), len(launches)):
                readings[name].append(clock.start(launches[name]))
        return {name: statistics.median(read() for read in reads) for name, reads in readings.items()}
    except Exception as error:
        raise LaunchError(name) from error
