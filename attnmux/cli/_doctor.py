"""`attnmux doctor`: versions, devices, what was built, why any backend is unavailable, and what timing found."""

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

import torch

from attnmux import _private
from attnmux.backends import _registry, _selftest
from attnmux.cli._common import format_table
from attnmux.cli._environment import describe_choices, describe_environment, version_line
from attnmux.integrations._engines import find_engines

HELP = "print versions, devices, what was built, and why any backend is unavailable"

_OTHER_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "TORCH_ROCM_FA_PREFER_CK")
_SHOWN_RACES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    parser.add_argument(
        "--check", action="store_true", help="test every available backend against math, and exit with 1 if one fails"
    )


def run(arguments: argparse.Namespace) -> int:
    report = describe_environment() | describe_choices()
    report["variables"] = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("ATTNMUX_") or name in _OTHER_VARIABLES
    }
    report["engines"] = find_engines()
    report["missing_from_torch"] = _private.lacking(*_private.NAMES)
    if arguments.check:
        report["checks"] = {device: _check(device, backends) for device, backends in report["backends"].items()}
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    return int(any(any(faults.values()) for faults in report.get("checks", {}).values()))


def _check(name: str, backends: dict[str, list[str]]) -> dict[str, list[str]]:
    """The faults of each backend that can run on the device, turned off or not."""
    device = torch.device(name)
    runnable = [_registry.BACKENDS[each] for each in backends if not _registry.BACKENDS[each].unavailable(device)]
    return {backend.name: _selftest.find_faults(backend, device) for backend in runnable}


def _status(reasons: list[str], faults: list[str] | None) -> str:
    if faults:
        return f"FAILED its self-test: {'; '.join(faults)}"
    if reasons:
        return f"unavailable: {'; '.join(reasons)}"
    return "available" if faults is None else "available, and passed its self-test"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield version_line(report)
    yield report["platform"]
    yield from (f"{name}={value}" for name, value in report["variables"].items())
    yield ""
    yield from _build_lines(report["build"])
    yield from (f"{engine['name']} {engine['version']}: {engine['status']}" for engine in report["engines"])
    yield from report["missing_from_torch"]
    titles = {
        gpu["device"]: f"{gpu['name']}, {gpu['architecture']}, {gpu['memory_bytes'] / 2**30:.0f} GiB"
        for gpu in report["gpus"]
    } | {"cpu": report["cpu"]}
    if not report["gpus"]:
        has_support = report["cuda"] or report["hip"]
        yield "GPUs: none" + (" visible to torch" if has_support else " (this torch was built for the CPU only)")
    for device, backends in report["backends"].items():
        yield f"\n{device}: {titles[device]}"
        checks = report.get("checks", {}).get(device, {})
        yield format_table([["", name, _status(reasons, checks.get(name))] for name, reasons in backends.items()])
        if device in report["timing"]:
            yield from _timing_lines(report["timing"][device])


def _timing_lines(timing: dict[str, Any]) -> Iterator[str]:
    races = timing["races"]
    reach = ", for the calls that hopper refuses" if timing["only_what_hopper_refuses"] else ""
    chooses = f"  Timing chooses among these{reach}"
    yield f"  Timing is off, because {timing['why_off']}" if timing["why_off"] else chooses
    if races or not timing["why_off"]:
        shown = f"; the last {_SHOWN_RACES}, and --json has all" if len(races) > _SHOWN_RACES else ""
        yield f"  Kinds of call timed: {len(races)}, in {timing['file']}{shown}"
    for race in races[-_SHOWN_RACES:]:
        yield f"    {race['kind']}"
        yield f"      {', '.join(f'{name} {seconds * 1e6:.1f} us' for name, seconds in race['seconds'].items())}"


def _build_lines(build: dict[str, Any]) -> Iterator[str]:
    if not build["backends"]:
        yield f"Native code: {build.get('error', 'none was built')}"
        return
    toolkit = f"HIP {build['hip']}" if build.get("hip") else f"CUDA {build['cuda']}"
    yield f"Native code: built with {toolkit} and the headers of torch {build['torch']}"
    for name, entry in build["backends"].items():
        architectures, dtypes = ", ".join(entry["architectures"]), ", ".join(entry["dtypes"])
        without = f"; without {', '.join(entry['disabled'])}" if entry.get("disabled") else ""
        yield f"  {name}: {architectures}; {dtypes}; head dims up to {entry['max_head_dim']}{without}"
