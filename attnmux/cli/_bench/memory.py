"""Peak memory of a forward and backward on `math`, above the inputs."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from attnmux.cli._bench.cells import Cell
from attnmux.cli._bench.contenders import ours
from attnmux.cli._bench.workload import Workload

PROCESS_STATUS = Path("/proc/self/status")


@dataclass
class Peak:
    cell: str
    shape: str
    backend: str
    bytes_above_inputs: int


def measure_peak(cell: Cell, device: torch.device) -> Peak:
    # In a new process: this one's heap holds freed memory, which the call could reuse unseen.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return Peak(cell.name, cell.describe(), "math", pool.submit(_peak_bytes, cell, device).result())


def _peak_bytes(cell: Cell, device: torch.device) -> int:
    work = Workload.create(cell, device).with_gradients()
    on_cpu = device.type == "cpu"
    before = _resident_bytes("VmRSS") if on_cpu else torch.cuda.memory_allocated(device)
    ours("math").bind(work)().backward(work.grad_out)
    return (_resident_bytes("VmHWM") if on_cpu else torch.cuda.max_memory_allocated(device)) - before


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", PROCESS_STATUS.read_text())[0])
