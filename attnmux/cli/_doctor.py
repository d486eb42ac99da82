"""`attnmux doctor`: versions, devices, what was built, and why any backend is unavailable."""

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

import attnmux
from attnmux.cli._common import format_table
from attnmux.cli._environment import describe_environment, version_line

HELP = "print versions, devices, what was built, and why any backend is unavailable"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(arguments: argparse.Namespace) -> int:
    report = describe_environment()
    devices = [*(gpu["device"] for gpu in report["gpus"]), "cpu"]
    report["backends"] = {device: attnmux.backends._unavailable(device) for device in devices}
    report["variables"] = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("ATTNMUX_") or name == "CUDA_VISIBLE_DEVICES"
    }
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    return 0


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield version_line(report)
    yield report["platform"]
    yield from (f"{name}={value}" for name, value in report["variables"].items())
    yield ""
    yield from _build_lines(report["build"])
    titles = {
        gpu["device"]: f"{gpu['name']}, {gpu['architecture']}, {gpu['memory_bytes'] / 2**30:.0f} GiB"
        for gpu in report["gpus"]
    } | {"cpu": report["cpu"]}
    if not report["gpus"]:
        has_support = report["cuda"] or report["hip"]
        yield "GPUs: none" + (" visible to torch" if has_support else " (this torch was built for the CPU only)")
    for device, backends in report["backends"].items():
        yield f"\n{device}: {titles[device]}"
        rows = [
            ["", name, f"unavailable: {'; '.join(reasons)}" if reasons else "available"]
            for name, reasons in backends.items()
        ]
        yield format_table(rows)


def _build_lines(build: dict[str, Any]) -> Iterator[str]:
    if not build["backends"]:
        yield f"Native code: {build.get('error', 'none was built')}"
        return
    toolkit = f"HIP {build['hip']}" if build.get("hip") else f"CUDA {build['cuda']}"
    yield f"Native code: built with {toolkit} and the headers of torch {build['torch']}"
    for name, entry in build["backends"].items():
        architectures, dtypes = ", ".join(entry["architectures"]), ", ".join(entry["dtypes"])
        yield f"  {name}: {architectures}; {dtypes}; head dims up to {entry['max_head_dim']}"
