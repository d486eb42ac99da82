"""Registers functions that fill their arguments as ops, so that `torch.compile` keeps them whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnmux._private import any_autocast
from attnmux.dispatch.inputs.interception import must_use_op
from attnmux.dispatch.ops.library import TAGS, library, register_autocast


def registered(
    name: str, arguments: str, run: Callable[..., None], call_cast: Callable[..., None] | None = None
) -> Callable[..., None]:
    """`run`, reached through the op `attnmux::<name>` whenever something traces or intercepts the call.

    Under autocast, `call_cast(run, *args)` makes the call.
    """
    library.define(f"{name}({arguments}) -> ()", tags=TAGS)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnmux::{name}", lambda *args: None, lib=library)
    op = getattr(torch.ops.attnmux, name).default
    if call_cast is not None:
        register_autocast(name, call_cast)

    def call(*args: Any) -> None:
        with torch.no_grad():
            target = op if must_use_op(*[each for each in args if isinstance(each, Tensor)]) else run
            if call_cast is not None and any_autocast():
                call_cast(target, *args)
            else:
                target(*args)

    return call
