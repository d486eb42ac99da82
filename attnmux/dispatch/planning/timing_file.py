"""The times on disk: a file for each GPU model, driver, torch and build, with one line of JSON for each race.

Lines are only ever appended, each in one write, so ranks need no lock. The file is a cache: what cannot be read or
written costs a new timing and nothing else.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
from pathlib import Path

import torch

from attnmux.backends import _device
from attnmux.backends._native import library
from attnmux.backends._torch import cudnn

Times = dict[str, float]  # seconds by backend, in order of preference


@functools.cache
def _software() -> list[object]:
    """Any reinstall rewrites this module, and any rebuild a library."""
    files = [(each.name, each.stat()) for each in (Path(__file__), *sorted(library.LIBRARY_DIR.glob("*.*")))]
    built = [(name, facts.st_size, int(facts.st_mtime)) for name, facts in files]
    return [built, str(torch.__version__), torch.version.hip, cudnn.version_in_words()]


def path(device: torch.device) -> Path | None:
    """None for a device that is no GPU, and for a user with no home."""
    if not _device.is_gpu(device):
        return None
    try:
        caches = os.environ.get("XDG_CACHE_HOME")
        folder = Path(os.environ.get("ATTNMUX_CACHE_DIR") or Path(caches or Path.home() / ".cache", "attnmux"))
        digest = hashlib.sha256(repr([_device.identity(device), _software()]).encode()).hexdigest()
    except (OSError, RuntimeError):
        return None
    return folder / f"times-{_device.architecture(device)}-{digest[:16]}.jsonl"


def _parse(line: bytes) -> tuple[str, Times] | None:
    try:
        race = json.loads(line)
        kind, times = race["kind"], race["seconds"]
        are_times = all(type(seconds) is float and 0 < seconds < math.inf for seconds in times.values())
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None
    return (kind, times) if isinstance(kind, str) and times and are_times else None


def read(device: torch.device, kind: str | None = None) -> list[tuple[str, Times]]:
    """The races of one kind, or of all, the oldest first."""
    file = path(device)
    try:
        lines = [] if file is None else file.read_bytes().splitlines()
    except OSError:
        return []
    text = b"" if kind is None else json.dumps(kind).encode()
    races = filter(None, [_parse(line) for line in lines if line and text in line])
    return [race for race in races if kind in (None, race[0])]


def append(device: torch.device, kind: str, times: Times) -> None:
    if (file := path(device)) is not None:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab", buffering=0) as stream:
                # The line break comes first, in case an earlier writer was cut short.
                stream.write(b"\n" + json.dumps({"kind": kind, "seconds": times}).encode())
