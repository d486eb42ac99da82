"""Noticing torch's `context_parallel`, inside which a call's tensors are one rank's share of the sequence.

Torch has no query for this. It swaps `F.scaled_dot_product_attention` for a wrapper that holds the mesh, and gives
DTensor handlers for its own attention ops.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from attnmux._private import TORCH_SDPA, context_parallel_state, in_context_parallel

# Takes query, key, value, extras, scalars and out. Set by `attnmux.distributed`, which imports this package.
attend: Callable[..., Any]

_thread = threading.local()


class Context(NamedTuple):
    mesh: Any
    layout: str
    wrapper: Any  # another function each time that the context is entered


def is_active() -> bool:
    """Whether a call's plain tensors hold only a share of the sequence."""
    function = functional.scaled_dot_product_attention
    if function is TORCH_SDPA:
        return False
    if torch.compiler.is_dynamo_compiling():  # should another wrapper hide torch's, the op refuses when it runs
        return (getattr(function, "__module__", None) or "").startswith("torch.distributed.")
    return not (inspect.isbuiltin(function) or getattr(_thread, "is_suspended", False)) and in_context_parallel()


def current() -> Context:
    """While `is_active`."""
    mesh, is_balanced, wrapper = context_parallel_state()
    return Context(mesh, "zigzag" if is_balanced else "contiguous", wrapper)


def refuse(call: str) -> None:
    """For a call that cannot be computed across the ranks."""
    if is_active():
        raise NotImplementedError(
            f"inside torch's context_parallel, {call} would see only this rank's share of the sequence. Only "
            "scaled_dot_product_attention on dense tensors runs across the ranks, and not from an exported program "
            "or a graph that was compiled outside the context"
        )


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For the local steps of a call that does run across the ranks."""
    before, _thread.is_suspended = getattr(_thread, "is_suspended", False), True
    try:
        yield
    finally:
        _thread.is_suspended = before
