"""The machine and the versions, as `doctor` and `bench` report them."""

import platform
import re
from pathlib import Path
from typing import Any

import torch

import attnmux
from attnmux.backends import _device
from attnmux.backends._torch.cudnn import version_name


def describe_environment() -> dict[str, Any]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return {
        "attnmux": attnmux.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "driver_cuda": "{}.{}".format(*driver) if (driver := _device.cuda_version()) else None,
        "hip": torch.version.hip,
        "cudnn": _cudnn_version(),
        "platform": platform.platform(),
        "cpu": device_name(torch.device("cpu")),
        "gpus": [_describe_gpu(index) for index in gpus],
        "build": attnmux.backends.build_info(),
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


def _cudnn_version() -> str | None:
    try:
        version = torch.backends.cudnn.version() if torch.version.cuda else None
    except RuntimeError as error:  # the library found at run time is not the one that torch was built for
        return f"unusable ({error})"
    return version_name(version) if version else None
