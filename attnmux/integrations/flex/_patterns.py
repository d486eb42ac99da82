"""What the trace of a `mask_mod` shows of its mask, whatever its captured tensors hold."""

from typing import Any

import torch
from torch import Tensor

from attnmux.integrations.flex._trace import KEY, QUERY, Symbol, input_name, inputs_of, leaves, operands

_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"


def conjuncts(value: Any) -> list[Any]:
    """The conditions that must all hold. A mask that keeps everything has none."""
    if len(args := operands(value, "and")) == 2:
        return conjuncts(args[0]) + conjuncts(args[1])
    return [] if isinstance(value, Symbol) and value.node.name == "ones" else [value]


def is_causal(value: Any) -> bool:
    names = [tuple(map(input_name, operands(value, comparison))) for comparison in ("ge", "le")]
    return names[0] == (QUERY, KEY) or names[1] == (KEY, QUERY)


def _is_integer(value: Any) -> bool:
    """False where that is not certain."""
    if not isinstance(value, Symbol):
        return not value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, (int, torch.SymInt))
    if args := operands(value, "getitem"):
        return _is_integer(args[0])
    args = operands(value, "add", "sub", "mul", "neg")
    return all(map(_is_integer, args)) if args else input_name(value) is not None


def _drift(value: Any, known: dict[int, int | None]) -> int | None:
    """What a value gains when the query and the key both gain 1, or None if that is no constant."""
    if not inputs_of(value) & {QUERY, KEY}:
        return 0
    node = value.node
    if node.function is None:
        return 1
    if node.place not in known:
        drifts = [_drift(each, known) for each in leaves(node.args, node.kwargs)]
        args, drift = operands(value, "add", "sub", *_COMPARISONS), None
        match drifts:
            case _ if all(each == 0 for each in drifts):
                drift = 0
            case [int(first), int(second)] if args and all(map(_is_integer, args)):  # floats would round
                drift = {"add": first + second, "sub": first - second}.get(node.name, 0 if first == second else None)
        known[node.place] = drift
    return known[node.place]


def follows_distance(value: Any) -> bool:
    """Whether it depends on the query and the key only through their difference, as causal masks and windows do."""
    return isinstance(value, Symbol) and _drift(value, {}) == 0
