"""Noticing torch's `context_parallel`, inside which a call's tensors are one rank's share of the sequence.

Torch has no query for this. It swaps `F.scaled_dot_product_attention` for a wrapper that holds the mesh, and gives
DTensor handlers for its own attention ops.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

_MODULE = "torch.distributed.tensor.experimental._context_parallel._attention"
TORCH_SDPA = torch._C._nn.scaled_dot_product_attention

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
        return getattr(function, "__module__", None) == _MODULE
    module = sys.modules.get(_MODULE)
    if module is None or getattr(_thread, "is_suspended", False):
        return False
    has_handlers = module.custom_ops.keys() <= module.DTensor._op_dispatcher._custom_op_handlers.keys()
    return bool(has_handlers and module._replaced_functions and module._dispatch_mode.name == "MONKEY_PATCH")


def current() -> Context:
    """While `is_active`."""
    module = sys.modules[_MODULE]
    wrapper = next(reversed(module._replaced_functions))
    mesh = inspect.getclosurevars(wrapper).nonlocals["device_mesh"]
    return Context(mesh, "zigzag" if module._cp_options.enable_load_balance else "contiguous", wrapper)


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
