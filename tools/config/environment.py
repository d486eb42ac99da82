"""Reads the build's environment variables as people type them."""

import os
import re
from pathlib import Path

from tools import BuildError

_ON, _OFF = ("1", "on", "true", "yes", "y"), ("0", "off", "false", "no", "n")
_BYTES_PER_JOB = 1 << 30
_MEMINFO = Path("/proc/meminfo")
# A container's limit, which /proc/meminfo does not show, under cgroups 2 and 1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def words(text: str) -> list[str]:
    return re.findall(r"[^;,\s]+", text)


def as_typed(name: str) -> str:
    return f"{name}={os.environ[name].strip()}"


def switch(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "").strip()
    if value and value.lower() not in _ON + _OFF:
        raise BuildError(f"{name} is {value!r}; expected 1, on, true or yes, or 0, off, false or no")
    return value.lower() in _ON if value else default


def job_count() -> int:
    """MAX_JOBS, or one job for each core as far as free memory allows."""
    value = os.environ.get("MAX_JOBS", "").strip()
    if not value:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(min([cores, *(size // _BYTES_PER_JOB for size in _memory_bounds())]), 1)
    if not value.isdecimal() or int(value) < 1:
        raise BuildError(f"MAX_JOBS is {value!r}; expected a whole number, 1 or more")
    return int(value)


def _memory_bounds() -> list[int]:
    free = [1024 * int(size) for size in re.findall(r"MemAvailable:\s*(\d+) kB", _read(_MEMINFO))]
    return free + [int(limit) for limit in map(_read, _MEMORY_LIMITS) if limit.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
