"""`attnmux bench`: its options, the checks on them, and the run."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import groupby
from pathlib import Path

import torch
from tqdm import tqdm

import attnmux
from attnmux.backends._registry import check_name, turned_off
from attnmux.cli._bench import cells, contenders, sweep
from attnmux.cli._bench.cells import BACKWARD, FORWARD, SWEEP, Cell
from attnmux.cli._bench.clocks import ROUNDS
from attnmux.cli._bench.contenders import PEERS, Contender
from attnmux.cli._bench.memory import PROCESS_STATUS, Peak, measure_math, measure_on_gpu
from attnmux.cli._bench.models import cases
from attnmux.cli._bench.report import Report, Table, describe_peak
from attnmux.cli._bench.rows import DeviceLost, measure, warm_up
from attnmux.cli._bench.step import Step
from attnmux.cli._bench.workload import Workload
from attnmux.cli._common import UsageError, choose_device, format_table
from attnmux.cli._environment import describe_choices, describe_environment, device_name, version_line

HELP = "time attnmux beside other attention kernels"
_AUTO = "auto"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cells",
        nargs="*",
        metavar="CELLS",
        help=f"suites ({', '.join((*cells.SUITES, cases.SUITE))}) or globs on cell names, such as 'd128-*' "
        f"(default: {' '.join(cells.GPU_SUITES)} on a GPU, {' '.join(cells.CPU_SUITES)} on the CPU)",
    )
    add = parser.add_argument
    add("--list", action="store_true", help="print the cells, and run nothing")
    add("--warm", action="store_true", help="run each peer once to fill torch's compile cache, and time nothing")
    add("--backends", type=_names, metavar="A,B", help=f"our backends to time; {_AUTO} (default) is the one chosen")
    add("--off", type=_names, default=[], metavar="A,B", help="our backends to turn off, as on a GPU without them")
    add("--peers", type=_names, metavar="A,B", help=f"from {', '.join(PEERS)}; or none")
    add("--pass", choices=(FORWARD, BACKWARD), dest="direction", help="time only this pass")
    add("--rounds", type=int, default=ROUNDS, metavar="N", help="launches of each contender (default: %(default)s)")
    add("--seed", type=int, metavar="N", help="which calls the sweep draws (default: 0)")
    add("--calls", type=int, metavar="N", help=f"how many it draws (default: {sweep.CALLS})")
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
    with ExitStack() as stack:
        for name in [_checked_name("--off", name) for name in arguments.off]:
            if not turned_off(name):
                attnmux.backends.enable(name, False)
                stack.callback(attnmux.backends.enable, name)
        return _run(arguments)


def _run(arguments: argparse.Namespace) -> int:
    if cases.is_named(arguments.cells):
        return _run_models(arguments)
    if arguments.list:
        listed = cells.select(arguments.cells or ["*"], _draw(arguments, on_cpu=arguments.device == "cpu"))
        print(format_table([[cell.suite, cell.name, cell.describe()] for cell in listed]))
        return 0
    plan = _plan(arguments)
    if arguments.warm:
        return _warm(plan)
    seed = (arguments.seed or 0) if any(cell.suite == SWEEP for cell in plan.cells) else None
    return _report(arguments, plan.device, partial(_execute, plan), seed)


def _run_models(arguments: argparse.Namespace) -> int:
    if arguments.list:
        listed = cases.select(arguments.cells, on_cpu=arguments.device == "cpu")
        print(format_table([[cases.SUITE, case.name, case.describe()] for case in listed]))
        return 0
    for option in ("warm", "backends", "direction", "seed", "calls", "plot"):
        if getattr(arguments, option) is not None and getattr(arguments, option) is not False:
            raise UsageError(f"the {cases.SUITE} suite takes no --{'pass' if option == 'direction' else option}")
    _check_rounds(arguments.rounds)
    peers = [] if arguments.peers == ["none"] else arguments.peers or list(cases.PEERS)
    if unknown := [name for name in peers if name not in cases.PEERS]:
        raise UsageError(f"--peers holds {unknown[0]!r}; the {cases.SUITE} suite has {', '.join(cases.PEERS)}, or none")
    device = choose_device(arguments.device)
    chosen = cases.select(arguments.cells, on_cpu=device.type == "cpu")
    if arguments.json:
        _check_writable("--json", arguments.json)
    try:
        import_module("attnmux.integrations.transformers")
    except ImportError as error:
        raise UsageError(str(error)) from None
    from attnmux.cli._bench.models import rows

    def execute(report: Report) -> None:
        table = Table({contenders.OURS: True} | dict.fromkeys(peers, False), cases.SUITE)
        print(f"\n{table.header()}", flush=True)
        for case in chosen:
            report.rows.append(rows.measure(case, device, peers, report.rounds))
            print(table.line(report.rows[-1]), flush=True)
        print("", *map(rows.against_bar, chosen, report.rows), sep="\n")

    return _report(arguments, device, execute)


def _report(
    arguments: argparse.Namespace, device: torch.device, execute: Callable[[Report], None], seed: int | None = None
) -> int:
    report = Report(describe_environment(), device_name(device), arguments.rounds, seed=seed)
    print(f"{report.device}; {version_line(report.environment)}; median of {report.rounds}", flush=True)
    try:
        with _on(device):
            execute(report)
    except (DeviceLost, torch.OutOfMemoryError, KeyboardInterrupt) as error:
        report.stopped = str(error) or "interrupted"
    report = replace(report, **describe_choices())
    saved = not arguments.json or _save(arguments.json, lambda path: path.write_text(report.to_json()))
    for line in report.closing_lines():
        print(line)
    if arguments.plot and report.rows:
        from attnmux.cli._bench import plot

        saved &= _save(arguments.plot, lambda path: plot.draw(report, path))
    if report.stopped:
        print(f"attnmux bench: stopped early: {report.stopped}", file=sys.stderr)
    return 0 if report.passed and saved else 1


def _on(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _warm(plan: Plan) -> int:
    failures = []
    try:
        with _on(plan.device):
            for cell in plan.cells:
                # In these suites no peer compiles.
                if cell.suite not in (
                    *cells.MEMORY_SUITES,
                    "serving",
                    "costs",
                    "host",
                    cells.EIGHT_BIT,
                    *cells.BESIDE_TORCH,
                ):
                    work = Workload.create(cell, plan.device)
                    for direction in cell.passes:
                        failures += [
                            f"{cell.name} {direction}: {each}" for each in warm_up(work, direction, plan.peers)
                        ]
    except (DeviceLost, torch.OutOfMemoryError, KeyboardInterrupt) as error:
        failures.append(f"stopped early: {str(error) or 'interrupted'}")
    for failure in failures:
        print(f"attnmux bench: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _entrants(plan: Plan, suite: str) -> list[Contender]:
    if suite == "costs":
        return [*plan.ours, contenders.plain(plan.ours[0])]
    fa3 = [peer for peer in plan.peers if peer.name == "fa3"]  # no other peer takes a paged cache, or fp8
    if suite == "serving":
        return [*plan.ours, *fa3]
    if suite == cells.EIGHT_BIT:
        return [*plan.ours, contenders.plain(plan.ours[0]), *fa3]
    if suite == "masks":  # the others would copy a bool mask to floats
        return [*plan.ours, *(peer for peer in plan.peers if peer.name == "flex")]
    if suite in cells.BESIDE_TORCH:  # where a fall to `math` is a loss like any other
        return [*(contenders.ours() if each.name == contenders.OURS else each for each in plan.ours), PEERS["torch"]]
    # Forcing one of torch's kernels costs host time, which is what the host suite measures.
    return [*plan.ours, *([PEERS["torch"]] if suite == "host" else plan.peers)]


def _peaks(plan: Plan, cell: Cell) -> list[Peak]:
    if cell.suite == "memory":
        return [measure_math(cell, plan.device)]
    return [measure_on_gpu(cell, plan.device, contender) for contender in plan.ours]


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
            entrants = _entrants(plan, suite)
            table = Table({each.name: each.ours for each in entrants}, suite)
            show("" if suite in cells.MEMORY_SUITES else f"\n{table.header()}")
            for cell in members:
                progress.set_description(cell.name)
                if suite in cells.MEMORY_SUITES:
                    for peak in _peaks(plan, cell):
                        report.memory.append(peak)
                        show(describe_peak(peak))
                    continue
                work = (Step if cell.traffic else Workload).create(cell, plan.device)
                for direction in cell.passes:
                    report.rows.append(measure(work, direction, entrants, report.rounds))
                    show(table.line(report.rows[-1]))


def _plan(arguments: argparse.Namespace) -> Plan:
    """Checks every argument, so that no mistake surfaces after minutes of measuring."""
    _check_rounds(arguments.rounds)
    if arguments.warm and (arguments.json or arguments.plot):
        raise UsageError("--warm measures nothing, so it takes no --json or --plot")
    device = choose_device(arguments.device)
    plan = Plan(
        device,
        _choose_cells(arguments, device),
        [_choose_backend(name) for name in arguments.backends or [_AUTO]],
        _choose_peers(arguments.peers, device),
    )
    if arguments.json:
        _check_writable("--json", arguments.json)
    if arguments.plot:
        _check_plot(arguments.plot, arguments.json, plan)
    return plan


def _check_rounds(rounds: int) -> None:
    if rounds < 1:
        raise UsageError(f"--rounds is {rounds}; expected 1 or more")


def _draw(arguments: argparse.Namespace, on_cpu: bool) -> list[Cell]:
    """The sweep's cells, if a pattern asks for them by its first word."""
    if not any(pattern.startswith(SWEEP) for pattern in arguments.cells):
        if arguments.seed is not None or arguments.calls is not None:
            raise UsageError("--seed and --calls are for the sweep, as in: attnmux bench sweep --seed 1")
        return []
    calls = sweep.CALLS if arguments.calls is None else arguments.calls
    if calls < 1:
        raise UsageError(f"--calls is {calls}; expected 1 or more")
    return sweep.draw(arguments.seed or 0, calls, on_cpu)


def _choose_cells(arguments: argparse.Namespace, device: torch.device) -> list[Cell]:
    on_cpu, direction = device.type == "cpu", arguments.direction
    patterns = arguments.cells or (cells.CPU_SUITES if on_cpu else cells.GPU_SUITES)
    chosen = cells.select(patterns, _draw(arguments, on_cpu))
    if on_cpu and (large := [cell.name for cell in chosen if cell.suite in cells.GPU_ONLY_SUITES]):
        suites = ", ".join((*cells.CPU_SUITES, SWEEP))
        raise UsageError(f"{large[0]} needs a GPU; the suites for the CPU are {suites} and memory")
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
    return contenders.ours(_checked_name("--backends", name))


def _checked_name(option: str, name: str) -> str:
    try:
        return check_name(name)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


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
    if all(cell.suite in cells.MEMORY_SUITES for cell in plan.cells):
        raise UsageError(f"--plot draws times, and the {plan.cells[0].suite} suite has none")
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
