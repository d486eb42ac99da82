"""Peak memory of a forward and backward, above the inputs."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

import attnmux
from attnmux.cli._bench.cells import Cell
from attnmux.cli._bench.contenders import Contender, Refused, ours
from attnmux.cli._bench.workload import Workload

PROCESS_STATUS = Path("/proc/self/status")


@dataclass
class Peak:
    cell: str
    shape: str
    backend: str
    bytes_above_inputs: int | None
    tokens: int
    refusal: str = ""


def measure_on_gpu(cell: Cell, device: torch.device, contender: Contender) -> Peak:
    """What torch's allocator hands out, which is all that our kernels use. The output and gradients are part of it."""
    work = Workload.create(cell, device).with_gradients()
    tokens = cell.batch * cell.queries
    try:
        call = contender.bind(work)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        with attnmux.record() as calls:
            torch.autograd.grad(work.by_head(call()), list(work.leaves.values()), work.grad_out)
    except (Refused, attnmux.NoBackendError) as refusal:
        return Peak(cell.name, cell.describe(), contender.name, None, tokens, " ".join(str(refusal).split()))
    return Peak(cell.name, cell.describe(), "+".join(calls), torch.cuda.max_memory_allocated(device) - before, tokens)


def measure_math(cell: Cell, device: torch.device) -> Peak:
    if device.type != "cpu":
        return measure_on_gpu(cell, device, ours("math"))
    # In a new process: this one's heap holds freed memory, which the call could reuse unseen.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak = pool.submit(_peak_resident_bytes, cell, device).result()
    return Peak(cell.name, cell.describe(), "math", peak, cell.batch * cell.queries)


def _peak_resident_bytes(cell: Cell, device: torch.device) -> int:
    work = Workload.create(cell, device).with_gradients()
    before = _resident_bytes("VmRSS")
    work.by_head(ours("math").bind(work)()).backward(work.grad_out)
    return _resident_bytes("VmHWM") - before


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", PROCESS_STATUS.read_text())[0])
