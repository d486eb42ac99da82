"""`attnmux demo`: one causal attention, with its backend, its error and its time beside torch's."""

import argparse

from attnmux.cli._bench.cells import Cell
from attnmux.cli._bench.clocks import ROUNDS
from attnmux.cli._bench.contenders import OURS, PEERS, ours
from attnmux.cli._bench.rows import Result, measure
from attnmux.cli._bench.workload import Workload
from attnmux.cli._common import choose_device, format_table
from attnmux.cli._environment import describe_environment, device_name, version_line

HELP = "run attention on the best device, and print its backend, error and time"
_CELLS = {
    "cpu": Cell("demo", "demo", 1, 8, 512, 64, kv_heads=2, causal=True),
    "cuda": Cell("demo", "demo", 1, 16, 4096, 128, kv_heads=4, causal=True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo takes none."""


def run(arguments: argparse.Namespace) -> int:
    device = choose_device(None)
    cell = _CELLS[device.type]
    work = Workload.create(cell, device)
    print(f"{device_name(device)}; {version_line(describe_environment())}")
    print(f"Attention on {cell.describe()}, {str(work.query.dtype).removeprefix('torch.')}\n", flush=True)
    table = [["pass", "backend", "error against float64", "attnmux", "torch"]]
    faults = []
    for direction in cell.passes:
        row = measure(work, direction, [ours(), PEERS["torch"]], ROUNDS)
        result = row.ours[OURS]
        table.append([direction, result.backend or "-", _error(result), _time(result), _time(row.peers["torch"])])
        if result.status != "ok":
            faults.append(f"{direction} {result.status}: {result.detail}")
    print(format_table(table))
    print("", *faults, "`attnmux doctor` lists the backends, and `attnmux bench` times more shapes.", sep="\n")
    return 1 if faults else 0


def _error(result: Result) -> str:
    if not result.accuracy:
        return "-"
    worst = max(result.accuracy, key=lambda verdict: (not verdict.passed, verdict.error))
    return f"{worst.error:.1e} (allowed {worst.allowed:.1e})"


def _time(result: Result) -> str:
    return result.status if result.microseconds is None else f"{result.microseconds / 1e3:.3f} ms"
