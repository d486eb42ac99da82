"""Tells, while torch.compile traces, whether position ids are the ones that a model counts up for itself.

Those cannot be packing. Without this, every compiled call would have to be a packed one, in case.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from attnmux._private import comptime

_verdicts: list[bool] = []


def _is_number(argument: Any) -> bool:
    example = argument.meta.get("example_value") if isinstance(argument, torch.fx.Node) else argument
    return isinstance(example, (int, torch.SymInt)) or (isinstance(example, Tensor) and example.dim() == 0)


def _rises(node: Any) -> bool:
    if not isinstance(node, torch.fx.Node):
        return False
    if node.target is torch.arange:
        return len(node.args) < 3 and "step" not in node.kwargs
    if node.target is operator.add:
        return _rises(node.args[0]) and _is_number(node.args[1])
    if node.target in ("unsqueeze", "expand", "view", operator.getitem) and _rises(node.args[0]):
        selects = node.target is operator.getitem and node.args[1] not in (None, (None, slice(None)))
        return not selects and _last(node) == _last(node.args[0])
    return False


def _last(node: Any) -> str:
    return str(node.meta["example_value"].shape[-1])  # as text, since comparing symbols adds guards


def _inspect(context: Any) -> None:
    _verdicts.append(_rises(context.get_local("position_ids").as_proxy().node))


@torch.compiler.assume_constant_result
def _verdict() -> bool:
    return _verdicts.pop()


def known_to_rise(position_ids: Tensor) -> bool:
    if comptime is None or not torch.compiler.is_dynamo_compiling():
        return False
    comptime(_inspect)
    return _verdict()
