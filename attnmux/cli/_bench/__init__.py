"""`attnmux bench`: its options, the checks on them, and the run."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from tqdm import tqdm

from attnmux.backends._registry import check_name
from attnmux.cli._bench import cells, contenders
from attnmux.cli._bench.cells import BACKWARD, FORWARD, Cell
from attnmux.cli._bench.clocks import ROUNDS
from attnmux.cli._bench.contenders import PEERS, Contender
from attnmux.cli._bench.memory import PROCESS_STATUS, measure_peak
from attnmux.cli._bench.report import Report, Table, describe_peak
from attnmux.cli._bench.rows import DeviceLost, measure
from attnmux.cli._bench.workload import Workload
from attnmux.cli._common import UsageError, choose_device, format_table
from attnmux.cli._environment import describe_environment, device_name, version_line

HELP = "time attnmux beside other attention kernels"
_AUTO = "auto"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cells",
        nargs="*",
        metavar="CELLS",
        help=f"suites ({', '.join(cells.SUITES)}) or globs on cell names, such as 'd128-*' "
        f"(default: {' '.join(cells.GPU_SUITES)} on a GPU, {' '.join(cells.CPU_SUITES)} on the CPU)",
    )
    add = parser.add_argument
    add("--list", action="store_true", help="print the cells, and run nothing")
    add("--backends", type=_names, metavar="A,B", help=f"our backends to time; {_AUTO} (default) is the one chosen")
    add("--peers", type=_names, metavar="A,B", help=f"from {', '.join(PEERS)}; or none")
    add("--pass", choices=(FORWARD, BACKWARD), dest="direction", help="time only this pass")
    add("--rounds", type=int, default=ROUNDS, metavar="N", help="launches of each contender (default: %(default)s)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")


@dataclass(frozen=True)
class Plan:
    device: torch.device
    cells: Sequence[Cell]
    ours: Sequence[Contender]
    peers: Sequence[Contender]


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        listed = cells.select(arguments.cells or ["*"])
        print(format_table([[cell.suite, cell.name, cell.describe()] for cell in listed]))
        return 0
    plan = _plan(arguments)
    report = Report(describe_environment(), device_name(plan.device), arguments.rounds)
    print(f"{report.device}; {version_line(report.environment)}; median of {report.rounds}", flush=True)
    try:
        with torch.cuda.device(plan.device) if plan.device.type == "cuda" else nullcontext():
            _execute(plan, report)
    except (DeviceLost, torch.OutOfMemoryError, KeyboardInterrupt) as error:
        report.stopped = str(error) or "interrupted"
    saved = not arguments.json or _save(arguments.json, lambda path: path.write_text(report.to_json()))
    for line in report.closing_lines():
        print(line)
    if arguments.plot and report.rows:
        from attnmux.cli._bench import plot

        saved &= _save(arguments.plot, lambda path: plot.draw(report, path))
    if report.stopped:
        print(f"attnmux bench: stopped early: {report.stopped}", file=sys.stderr)
    return 0 if report.passed and saved else 1


def _save(path: Path, write: Callable[[Path], object]) -> bool:
    """A disk that filled up during the run must not cost the rest of the report."""
    try:
        write(path)
    except OSError as error:
        print(f"attnmux bench: cannot write {path}: {error.strerror}", file=sys.stderr)
        return False
    return True


def _execute(plan: Plan, report: Report) -> None:
    def show(text: str) -> None:
        tqdm.write(text)
        sys.stdout.flush()  # a run that is killed has still printed its rows

    with tqdm(plan.cells, unit="cell", leave=False, disable=None) as progress:
        for suite, members in groupby(progress, lambda cell: cell.suite):
            # Forcing one of torch's kernels costs host time, which is what the host suite measures.
            entrants = [*plan.ours, *([PEERS["torch"]] if suite == "host" else plan.peers)]
            table = Table(entrants)
            show("" if suite == "memory" else f"\n{table.header(suite)}")
            for cell in members:
                progress.set_description(cell.name)
                if suite == "memory":
                    report.memory.append(measure_peak(cell, plan.device))
                    show(describe_peak(report.memory[-1]))
                    continue
                work = Workload.create(cell, plan.device)
                for direction in cell.passes:
                    report.rows.append(measure(work, direction, entrants, report.rounds))
                    show(table.line(report.rows[-1]))


def _plan(arguments: argparse.Namespace) -> Plan:
    """Checks every argument, so that no mistake surfaces after minutes of measuring."""
    if arguments.rounds < 1:
        raise UsageError(f"--rounds is {arguments.rounds}; expected 1 or more")
    device = choose_device(arguments.device)
    plan = Plan(
        device,
        _choose_cells(arguments.cells, arguments.direction, device),
        [_choose_backend(name) for name in arguments.backends or [_AUTO]],
        _choose_peers(arguments.peers, device),
    )
    if arguments.json:
        _check_writable("--json", arguments.json)
    if arguments.plot:
        _check_plot(arguments.plot, arguments.json, plan)
    return plan


def _choose_cells(patterns: Sequence[str], direction: str | None, device: torch.device) -> list[Cell]:
    on_cpu = device.type == "cpu"
    chosen = cells.select(patterns or (cells.CPU_SUITES if on_cpu else cells.GPU_SUITES))
    if on_cpu and (large := [cell.name for cell in chosen if cell.suite in cells.GPU_SUITES]):
        raise UsageError(f"{large[0]} needs a GPU; the suites for the CPU are {', '.join(cells.CPU_SUITES)} and memory")
    if on_cpu and any(cell.suite == "memory" for cell in chosen) and not PROCESS_STATUS.exists():
        raise UsageError(f"the memory suite reads {PROCESS_STATUS}, which this system lacks")
    if direction:
        chosen = [replace(cell, passes=(direction,)) for cell in chosen if direction in cell.passes]
        if not chosen:
            raise UsageError(f"none of these cells has a {direction} pass")
    return chosen


def _choose_backend(name: str) -> Contender:
    if name == _AUTO:
        return contenders.ours(math_on_gpu=False)
    try:
        return contenders.ours(check_name(name))
    except ValueError as error:
        raise UsageError(f"--backends: {error}") from None


def _choose_peers(names: Sequence[str] | None, device: torch.device) -> list[Contender]:
    if names is None:
        return contenders.default_peers(device)
    if list(names) == ["none"]:
        return []
    if unknown := [name for name in names if name not in PEERS]:
        raise UsageError(f"--peers holds {unknown[0]!r}; expected some of {', '.join(PEERS)}, or just none")
    if "fa3" in names and contenders.import_fa3() is None:
        raise UsageError("--peers fa3 needs FlashAttention-3, and flash_attn_interface cannot be imported")
    return [PEERS[name] for name in names]


def _check_plot(path: Path, json_path: Path | None, plan: Plan) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: `pip install matplotlib`")
    from attnmux.cli._bench import plot

    if path.suffix.lower().lstrip(".") not in plot.formats():
        raise UsageError(f"--plot is {str(path)!r}; expected a name that ends in .{', .'.join(plot.formats())}")
    if json_path and json_path.resolve() == path.resolve():
        raise UsageError("--json and --plot name the same file")
    if all(cell.suite == "memory" for cell in plan.cells):
        raise UsageError("--plot draws times, and the memory suite has none")
    _check_writable("--plot", path)


def _check_writable(option: str, path: Path) -> None:
    """Tries for real, and leaves an existing file as it was."""
    existed = os.path.exists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise UsageError(f"{option}: cannot write {path}: {error.strerror}") from None
    if not existed:
        path.resolve().unlink()


def _names(text: str) -> list[str]:
    names = list(dict.fromkeys(text.replace(",", " ").split()))
    if not names:
        raise argparse.ArgumentTypeError("expected names separated by commas")
    return names
