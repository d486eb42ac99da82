"""Reading the graphs that TorchDynamo captures, where one op has many spellings and may write in place."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from attnmux._private import Operator, OperatorPacket

_TRUSTED_MODULES = ("torch", "_operator", "operator", "builtins")
_IN_PLACE_OPERATORS = {
    f"i{name}": name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "xor")
} | {"iand": "and", "ior": "or", "setitem": "setitem"}
_SYNONYMS = {
    "bmm": "matmul",
    "mm": "matmul",
    "linalg_matmul": "matmul",
    "multiply": "mul",
    "truediv": "div",
    "divide": "div",
    "true_divide": "div",
    "subtract": "sub",
    "special_softmax": "softmax",
    "swapaxes": "transpose",
    "swapdims": "transpose",
}
CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16"})
COPIES = frozenset({"contiguous", "clone"})
_TAKE_ONLY_SHAPE = frozenset({"ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full"})
_MODE_SWITCHES = ("grad_enabled", "inference_mode", "stream")


class Unfusable(Exception):
    """Why a softmax stays as it is."""


def _raw_name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function" or isinstance(node.target, (Operator, OperatorPacket)):
        return ""
    if node.target is getattr:
        return str(node.args[1])
    module = getattr(node.target, "__module__", None) or ""
    return getattr(node.target, "__name__", "") if module.partition(".")[0] in _TRUSTED_MODULES else ""


def op_name(node: Any) -> str:
    """The same name for every spelling of an op, in place or not. Empty for anything that is not torch's."""
    if not isinstance(node, Node):
        return ""
    name = _raw_name(node).strip("_")
    name = _IN_PLACE_OPERATORS.get(name, name)
    return _SYNONYMS.get(name, name)


def describe(node: Node) -> str:
    return "an input of the graph" if node.op == "placeholder" else f"`{op_name(node) or node.name}`"


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def listed_arguments(node: Node) -> tuple[Any, ...]:
    """The sizes or axes after the first argument, which may come one by one or as a sequence."""
    rest = (*node.args[1:], *node.kwargs.values())
    return tuple(rest[0]) if len(rest) == 1 and isinstance(rest[0], (tuple, list)) else rest


def example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def is_tensor(value: Any) -> bool:
    return isinstance(example(value), Tensor)


def hint(number: Any) -> Any:
    """A number's value in the call being compiled. Reading it adds no guard."""
    number = example(number)
    if isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        number = number.node.hint
    if not isinstance(number, (int, float)):
        raise Unfusable("a size or a factor depends on the data")
    return number


def shape(node: Node) -> tuple[int, ...]:
    return tuple(map(hint, example(node).shape))


def always_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two shapes are equal in every call that the graph may serve."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def is_in_place(node: Node) -> bool:
    name = _raw_name(node)
    if name.strip("_") in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.startswith(("__", "and_", "or_"))):
        return True
    if name and inspect.isfunction(node.target):
        parameters = list(inspect.signature(node.target).parameters)
        return "inplace" in parameters and bool(argument(node, parameters.index("inplace"), "inplace"))
    return False


def takes_only_shape(user: Node, node: Node) -> bool:
    """Whether `user` looks at no element of `node`."""
    name = op_name(user)
    if name in _TAKE_ONLY_SHAPE or name in ("size", "dim", "numel", "shape", "dtype", "device"):
        return user.args[:1] == (node,) and node not in user.args[1:]
    return name in ("to", "type_as", "view_as", "expand_as") and bool(user.args) and user.args[0] is not node


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if not takes_only_shape(user, node)]


def storage(node: Node) -> StorageWeakRef | None:
    try:
        return StorageWeakRef(example(node).untyped_storage())
    except (AttributeError, RuntimeError):  # no tensor, or one with no memory of its own
        return None


def _written(node: Node) -> list[Node]:
    """The nodes whose memory `node` may change."""
    if node.op in ("placeholder", "get_attr", "output"):
        return []
    if not _raw_name(node):
        return node.all_input_nodes
    found: list[Node] = []
    map_arg((node.args[:1] if is_in_place(node) else (), node.kwargs.get("out")), found.append)
    return found


def writers(candidates: Iterable[Node], nodes: Iterable[Node]) -> list[Node]:
    """Those of the candidates that may change what any of `nodes` holds, through whichever view."""
    memory = {storage(node) for node in nodes} - {None}
    return [each for each in candidates if any(storage(target) in memory for target in _written(each))]


def between(first: Node, last: Node) -> list[Node]:
    nodes = []
    while first is not last and (first := first.next) is not last:
        nodes.append(first)
    return nodes


def can_read_later(reader: Node, inputs: Iterable[Node], later: Node, ignored: Iterable[Node] = ()) -> bool:
    """Whether the inputs of `reader` may be read at `later` instead, with the same values and gradients."""
    skipped = set(ignored)
    passed = [node for node in between(reader, later) if node not in skipped]
    if any(switch in str(node.target) for node in passed for switch in _MODE_SWITCHES if node.op == "call_function"):
        return False
    return not writers(passed, inputs)


def follow_in_place_ops(graph: Graph) -> None:
    """Has what reads a tensor after an op wrote to it read that op's result, which is the same tensor."""
    for node in graph.nodes:
        if node.args and is_tensor(node) and example(node) is example(node.args[0]) and is_in_place(node):
            for user in [user for user in node.args[0].users if user > node]:
                user.replace_input_with(node.args[0], node)
