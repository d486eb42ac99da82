"""Scratch memory for the native ops. It is allocated here, where running out of memory is torch's own error.

Allocating it in C++ would spare 1.5 µs, but there torch 2.11 prints a stack trace whenever memory runs out.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from attnmux._private import direct

# A call that needs more takes long enough to hide a rehearsal, and the next call should not hold that much.
_MOST_GUESSED_BYTES = 2**24


@functools.cache
def _bypass_autograd(name: str) -> torch.library.Library:
    """No private op has a derivative, and torch's check of that costs 0.5 µs. The cache keeps this in force."""
    library = torch.library.Library(name.partition("::")[0], "IMPL")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return library


class WorkspaceOp:
    """An op that takes a workspace and returns the bytes that it needs. With too few it is only a rehearsal."""

    __slots__ = ("_guess", "_op")

    def __init__(self, packet: Any) -> None:
        # The callable under the overload: each Python wrapper above it costs host time on every call.
        self._op: Callable[..., int] = direct(packet.default)
        self._guess = 0
        _bypass_autograd(packet.default.name())

    def run(self, *arguments: Any) -> None:
        size = self._guess
        try:
            if not size and not (size := self._op(*arguments, None)):
                return
            self._guess = 0
            while (needed := self._op(*arguments, arguments[0].new_empty(size, dtype=torch.uint8))) > size:
                size = needed
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # The driver takes memory too, when it first loads a kernel.
            if "out of memory" in str(error):
                raise torch.OutOfMemoryError(f"CUDA out of memory. {error}") from None
            raise
        if needed <= _MOST_GUESSED_BYTES:
            self._guess = needed
