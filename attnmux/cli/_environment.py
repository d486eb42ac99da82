"""The machine and the versions, as `doctor` and `bench` report them."""

import platform
import re
from pathlib import Path
from typing import Any

import torch

import attnmux
from attnmux.backends import _device, _order
from attnmux.backends._torch.cudnn import version_in_words
from attnmux.dispatch.planning import timing, timing_file


def describe_environment() -> dict[str, Any]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return {
        "attnmux": attnmux.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "driver_cuda": "{}.{}".format(*driver) if (driver := _device.cuda_version()) else None,
        "hip": torch.version.hip,
        "cudnn": version_in_words(),
        "platform": platform.platform(),
        "cpu": device_name(torch.device("cpu")),
        "gpus": [_describe_gpu(index) for index in gpus],
        "build": attnmux.backends.build_info(),
    }


def describe_choices() -> dict[str, Any]:
    """By device: why each backend is unavailable, and on a GPU what timing has found."""
    cpu, *gpus = _device.devices()
    devices = [*gpus, cpu]
    return {
        "backends": {str(device): attnmux.backends._unavailable(device) for device in devices},
        "timing": {str(device): _describe_timing(device) for device in devices if _device.is_gpu(device)},
    }


def _describe_timing(device: torch.device) -> dict[str, Any]:
    file = timing_file.path(device)
    first_races: dict[tuple[str, ...], Any] = {}
    for kind, times in timing_file.read(device):
        first_races.setdefault((kind, *times), {"kind": kind, "seconds": times})
    return {
        "why_off": timing.why_untimed(device, _order.named_by_environment()),
        "only_what_hopper_refuses": timing.has_hopper(device) and attnmux.backends.benchmark is None,
        "file": file and str(file),
        "races": [*first_races.values()],
    }


def version_line(environment: dict[str, Any]) -> str:
    labels = {
        "attnmux": "attnmux",
        "python": "Python",
        "torch": "torch",
        "cuda": "CUDA",
        "driver_cuda": "driver for CUDA",
        "hip": "HIP",
        "cudnn": "cuDNN",
    }
    line = ", ".join(f"{label} {environment[key]}" for key, label in labels.items() if environment.get(key))
    return f"{line}, DEBUG kernels" if environment["build"].get("debug") else line


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
    threads = torch.get_num_threads()
    return f"{models[0] if models else platform.machine()} ({threads} thread{'s' * (threads > 1)})"


def _describe_gpu(index: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(index)
    return {
        "device": f"cuda:{index}",
        "name": properties.name,
        "architecture": properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}",
        "memory_bytes": properties.total_memory,
        "multiprocessors": properties.multi_processor_count,
    }
