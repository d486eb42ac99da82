"""Counting calls by backend."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator

from attnmux.problem import Problem

recorders: dict[int, Counter[str]] = {}
listeners: list[Callable[[str, Problem], None]] = []  # told which backend serves each call, while something records
_lock = threading.Lock()


@contextlib.contextmanager
def record() -> Iterator[Counter[str]]:
    """Counts the forward calls made during the block, in any thread, by the name of the backend that served them.

    Calls inside compiled models count. Backward passes and replays of a CUDA graph do not.

    Example:
        >>> with attnmux.record() as calls:
        ...     out = attnmux.scaled_dot_product_attention(*torch.randn(3, 8, 16, 64))
        >>> calls
        Counter({'torch': 1})
    """
    calls: Counter[str] = Counter()
    with _lock:
        recorders[id(calls)] = calls
    try:
        yield calls
    finally:
        with _lock:
            del recorders[id(calls)]


def count(backend: str, problem: Problem | None = None) -> None:
    """A call that went to another library has no problem."""
    with _lock:
        for calls in recorders.values():
            calls[backend] += 1
    if problem is not None:
        for listener in listeners:
            listener(backend, problem)
