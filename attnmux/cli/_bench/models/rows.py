"""A case's row: the model under each implementation checked, then all timed together."""

import contextlib
import copy
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers import modeling_flash_attention_utils

import attnmux
from attnmux.cli._bench.clocks import synchronize
from attnmux.cli._bench.contenders import OURS
from attnmux.cli._bench.models import tasks
from attnmux.cli._bench.models.cases import PEERS, SUITE, Case
from attnmux.cli._bench.rows import Result, Row, failure, time_launches
from attnmux.compat import flash_attn


class _WallClock:
    """From an idle device to an idle device: a model waits for its host as much as for its kernels."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.begin = device, 0.0

    def restart(self) -> None:
        synchronize(self.device)
        self.begin = time.perf_counter()

    def warm_up(self, launch: Callable[[], object]) -> None:
        launch()

    def start(self, launch: Callable[[], object]) -> Callable[[], float]:
        self.restart()
        launch()
        synchronize(self.device)
        seconds = time.perf_counter() - self.begin
        return lambda: seconds


@contextlib.contextmanager
def _our_flash_attn() -> Iterator[None]:
    """transformers wants a GPU for flash-attn, and remembers which functions it loaded."""
    flash_attn.install()
    try:
        with mock.patch.multiple(
            modeling_flash_attention_utils, is_flash_attn_2_available=lambda **_: True, _loaded_implementation=None
        ):
            yield
    finally:
        flash_attn.uninstall()


def _under(model: Any, implementation: str, dtype: torch.dtype) -> Any:
    """Buffers, such as rotary frequencies, stay in float32, as they do at load."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    if implementation == PEERS["flash"]:  # the method would insist on a GPU
        model.config._attn_implementation = implementation
    else:
        model.set_attn_implementation(implementation)
    return model


def measure(case: Case, device: torch.device, peers: Sequence[str], rounds: int) -> Row:
    """Ours may be three times as far from float32 as "sdpa" is, and a little more, for when that is exact."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model, run, clock = tasks.build(case, device), tasks.task(case, device), _WallClock(device)
    results: dict[str, Result] = {}
    launches: dict[str, Callable[[], object]] = {}
    with _our_flash_attn(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.no_grad():
            uncompiled = tasks.task(replace(case, static=False), device)
            exact, plain = (uncompiled(each, clock.restart) for each in (model, _under(model, "sdpa", dtype)))
        allowed = float(3 * (plain - exact).norm() / exact.norm()) + 2**-16
        for name, implementation in {OURS: "attnmux", **{name: PEERS[name] for name in peers}}.items():
            launch = partial(run, _under(model, implementation, dtype), clock.restart)
            try:
                with attnmux.record() as calls:
                    error = float((launch() - exact).norm() / exact.norm())
            except Exception as raised:
                results[name] = failure(name, raised, device)
                continue
            launches[name], results[name] = launch, Result("ok", backend="+".join(sorted(calls)) or None, counted=True)
            if not error <= allowed:
                detail = f"its output is {error:.2g} from float32's, where {allowed:.2g} is allowed"
                results[name] = replace(results[name], status="inaccurate", detail=detail, counted=name != OURS)
        for name, seconds in time_launches(launches, results, lambda: clock, device, rounds).items():
            results[name].microseconds, results[name].rate = seconds * 1e6, tasks.tokens_timed(case) / seconds / 1e3
    ours = {OURS: results.pop(OURS)}
    return Row(case.name, SUITE, case.describe(), str(dtype).removeprefix("torch."), case.task, "ktok/s", ours, results)


def against_bar(case: Case, row: Row) -> str:
    ratios = {peer: ratio for peer in case.against if peer in row.peers and (ratio := row.ratio(OURS, peer))}
    bar = f"{case.name}: the bar on an H100 is {case.bar:.2f} of {' and of '.join(case.against)}"
    if case.tiny or len(ratios) < len(case.against):
        return f"{bar}; {'a tiny model' if case.tiny else 'a row with a time missing'} is not held to it"
    return f"{bar}; {min(ratios.values()):.3f} {'meets' if min(ratios.values()) >= case.bar else 'misses'} it"
