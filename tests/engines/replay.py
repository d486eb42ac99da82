"""Times one layer's attention, with Llama-3-8B's heads, on the steps that vLLM's scheduler makes of a chat workload.

The steps are recorded on the CPU, once. Each is timed as `attnmux bench serving` times a cell, so the cache's write is
left out, L2 starts cold, and each request has its own copy of the system prompt.
"""

import argparse
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import attnmux
from attnmux.cli._bench import serving
from attnmux.cli._bench.cells import FORWARD, Cell, Traffic
from attnmux.cli._bench.clocks import clock_for, median_seconds
from attnmux.cli._bench.step import Step
from tests.engines import run

Batch = Sequence[Sequence[int]]  # each request's queries and keys
_PAGE, _LONGEST, _ROUNDS = 16, 8192, 3
_STEPS_PER_CHECK = 25


class Reading(NamedTuple):
    seconds: float
    cache_bytes: int
    flops: float


def record(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [run.install("vllm"), run.TESTS / "vllm_backend" / "record_chat.py", path]
    subprocess.run(command, env=run.environment("vllm", gpu=False), check=True)


def measure(batch: Batch, device: torch.device, check: bool) -> Reading:
    traffic = Traffic(tuple((1, queries, keys) for queries, keys in batch), table_width=_LONGEST // _PAGE)
    work = Step.create(Cell("chat", "serving", 0, 32, 0, 128, kv_heads=8, page=_PAGE, traffic=traffic), device)
    call = serving.ours(work, None)
    if check and (failures := [each for each in work.verdicts(call()) if not each.passed]):
        raise SystemExit(f"the step {batch} breaks the accuracy rule: {failures}")
    seconds = median_seconds({"ours": call}, clock_for("serving", device), _ROUNDS)["ours"]
    return Reading(seconds, work.cache_bytes(), work.flops(FORWARD))


def summary(name: str, readings: Sequence[Reading], gb_per_second: float, tflops: float) -> str:
    """A step's roofline is the longer of the times that its bytes and its arithmetic need."""
    seconds, cache_bytes, flops = map(sum, zip(*readings, strict=True))
    least = sum(max(each.cache_bytes / gb_per_second / 1e9, each.flops / tflops / 1e12) for each in readings)
    rates = f"{cache_bytes / seconds / 1e9:.0f} | {flops / seconds / 1e12:.0f}"
    return f"| {name} | {len(readings)} | {1e3 * seconds:.1f} | {rates} | {least / seconds:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.engines.replay", description=__doc__)
    parser.add_argument("--steps", type=Path, default=run.BUILD / "chat.json", help="recorded there if it is missing")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="time only every Nth step")
    parser.add_argument("--peaks", type=float, nargs=2, default=(3064, 789), help="GB/s and TFLOP/s (an H100's)")
    arguments = parser.parse_args()
    if arguments.every < 1:
        parser.error(f"--every must be at least 1, got {arguments.every}")
    if not arguments.steps.exists():
        record(arguments.steps)
    batches = json.loads(arguments.steps.read_text())[:: arguments.every]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kinds: dict[str, list[Reading]] = {}
    with attnmux.record() as calls:
        for batch in batches:
            readings = kinds.setdefault("Decodes only" if max(batch)[0] == 1 else "Mixed", [])
            readings.append(measure(batch, device, check=len(readings) % _STEPS_PER_CHECK == 0))
    kinds["All"] = [each for readings in kinds.values() for each in readings]
    print(f"Calls by backend: {dict(calls)}\n\n| Kind | Steps | ms | GB/s | TFLOP/s | Of the roofline |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, readings in sorted(kinds.items(), key=lambda kind: (kind[0] == "All", kind[0])):
        print(summary(name, readings, *arguments.peaks))


if __name__ == "__main__":
    main()
