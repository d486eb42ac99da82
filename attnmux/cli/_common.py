"""What the commands share."""

import re
from collections.abc import Sequence

import torch


class UsageError(Exception):
    """A bad argument, found before any work is done."""


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the current GPU if there is one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name is None and not gpus):
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", "cuda" if name is None else name)
    if match is None:
        raise UsageError(f"--device is {name!r}; expected cpu, cuda or cuda:N")
    if int(match[1] or 0) >= gpus:
        raise UsageError(f"--device is {name!r}, but torch {torch.__version__} sees {gpus or 'no'} GPU(s)")
    return torch.device("cuda", int(match[1]) if match[1] else torch.cuda.current_device())


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
