"""The two products of attention, however they are written, and what their operands were made from."""

from typing import Any, NamedTuple

from torch.fx import Node

from attnmux.integrations.rewriter._nodes import (
    CASTS,
    COPIES,
    Unfusable,
    always_equal,
    argument,
    can_read_later,
    example,
    is_in_place,
    is_tensor,
    listed_arguments,
    op_name,
    shape,
)

PRODUCTS = frozenset({"matmul", "baddbmm", "einsum"})


class Operand(NamedTuple):
    """A tensor as (..., heads, length, dim). `axes` has the tensor's axis for each, or None for a new one."""

    tensor: Any
    axes: tuple[int | None, ...]
    factors: tuple[tuple[Any, bool], ...] = ()  # numbers that it was multiplied by, or divided by if True
    repeated: bool = False  # its heads were repeated


def _rank(node: Node) -> int:
    return int(example(node).dim())


def _matrices(node: Node) -> tuple[Node, Node]:
    first = 1 if op_name(node) == "baddbmm" else 0
    pair: Any = node.args[first : first + 2]
    if len(pair) != 2 or "out" in node.kwargs or is_in_place(node) or min(map(_rank, pair)) < 2:
        raise Unfusable(f"`{op_name(node)}` is not a plain product of two matrices")
    return pair[0], pair[1]


def _einsum_terms(node: Node) -> tuple[list[Node], list[list[str]], list[str]]:
    """The operands, the labels of each, and those of the result. The axes under an ellipsis get digits."""
    equation, operands = node.args[0], list(listed_arguments(node))
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        raise Unfusable("`einsum` does not have two operands and an explicit result")
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    labels = []
    for term, tensor in zip(terms, (*operands, node), strict=True):
        before, dots, after = term.partition("...")
        hidden = _rank(tensor) - len(before) - len(after) if dots else 0
        labels.append([*before, *map(str, reversed(range(hidden))), *after])
    if any(len(set(each)) != len(each) for each in labels):
        raise Unfusable(f"`einsum` {equation} repeats a label in one operand")
    return operands, labels[:2], labels[2]


def _labelled(node: Node, labels: list[str], wanted: list[str]) -> Operand:
    if not set(wanted[-2:]) <= set(labels) <= set(wanted):
        raise Unfusable("`einsum` is not a batched product of two matrices")
    return Operand(node, tuple(labels.index(label) if label in labels else None for label in wanted))


def _size(operand: Operand, axis: int) -> int:
    source = operand.axes[axis] if len(operand.axes) >= -axis else None
    return 1 if source is None else shape(operand.tensor)[source]


def query_and_key(product: Node) -> tuple[Operand, Operand]:
    if op_name(product) != "einsum":
        left, right = _matrices(product)
        *batch, rows, columns = range(_rank(right))
        return Operand(left, tuple(range(_rank(left)))), Operand(right, (*batch, columns, rows))
    operands, labels, result = _einsum_terms(product)
    summed = sorted({*labels[0], *labels[1]} - set(result))
    if len(summed) != 1 or len(result) < 2:
        raise Unfusable("`einsum` is not a batched product of two matrices")
    first = 0 if result[-2] in labels[0] else 1
    query = _labelled(operands[first], labels[first], [*result[:-1], *summed])
    key = _labelled(operands[1 - first], labels[1 - first], [*result[:-2], result[-1], *summed])
    if _size(query, -1) != _size(key, -1):
        raise Unfusable("`einsum` broadcasts the axis that it sums over")
    return query, key


def value_and_order(product: Node, weights: Node) -> tuple[Operand, tuple[int, ...]]:
    """The values, and the permutation that turns (..., length, dim) into the product's result."""
    order = tuple(range(_rank(product)))
    if op_name(product) == "einsum":
        operands, labels, result = _einsum_terms(product)
        first = operands.index(weights)
        own = [label for label in labels[1 - first] if label not in labels[first]]
        natural = [*labels[first][:-1], *own]
        if len(own) != 1 or sorted(natural) != sorted(result):
            raise Unfusable("`einsum` does not sum the weights and values over the softmax's axis")
        value = _labelled(operands[1 - first], labels[1 - first], [*natural[:-2], labels[first][-1], *own])
        order = tuple(map(natural.index, result))
    else:
        left, right = _matrices(product)
        if left is not weights or op_name(product) != "matmul":
            raise Unfusable("the weights are not the left side of a plain product with the values")
        value = Operand(right, tuple(range(_rank(right))))
    rows = tuple(shape(product)[order.index(axis)] for axis in range(len(order) - 1))
    if value.tensor is weights or rows != shape(weights)[:-1] or _size(value, -2) != shape(weights)[-1]:
        raise Unfusable("the weights are used more than once in the product with the values")
    return value, order


def _permutation(node: Node) -> list[int] | None:
    name, order = op_name(node), list(range(_rank(node)))
    axes = listed_arguments(node)
    if name == "mT" or (name in ("T", "t") and len(order) == 2):
        name, axes = "transpose", (-1, -2)
    if name not in ("transpose", "permute") or not all(isinstance(axis, int) for axis in axes):
        return None
    if name == "permute":
        return [order[axis] for axis in axes]
    order[axes[0]], order[axes[1]] = order[axes[1]], order[axes[0]]
    return order


def _unrepeated(operand: Operand, heads: int) -> tuple[Operand, Node] | None:
    """The operand before each of its heads was repeated, and the node that reads it."""
    node, axis = operand.tensor, operand.axes[-3] if len(operand.axes) > 2 else None
    if axis is None or operand.repeated or _size(operand, -3) != heads:
        return None
    source = node.args[0]
    if op_name(node) == "repeat_interleave":
        count, dim = argument(node, 1, "repeats"), argument(node, 2, "dim")
        evenly = not is_tensor(count) and isinstance(dim, int) and dim % _rank(node) == axis
        return (operand._replace(tensor=source, repeated=True), node) if evenly else None
    while op_name(source) in COPIES and len(source.users) == 1:
        source = source.args[0]
    if op_name(node) not in ("view", "reshape", "flatten") or op_name(source) not in ("expand", "repeat"):
        return None
    merged, expanded, single = (example(each).shape for each in (node, source, source.args[0]))
    before, after = merged[:axis], merged[axis + 1 :]
    if not (
        len(source.users) == 1
        and len(expanded) == len(merged) + 1
        and always_equal(expanded, (*before, *expanded[axis : axis + 2], *after))
        and always_equal(single, (*before, expanded[axis], 1, *after))
    ):
        return None
    axes = tuple(each if each is None or each <= axis else each + 1 for each in operand.axes)
    return operand._replace(tensor=source.args[0], axes=axes, repeated=True), source


def _one_step_back(operand: Operand, scalable: bool, heads: int | None) -> tuple[Operand, Node] | None:
    node, name = operand.tensor, op_name(operand.tensor)
    tensors = [each for each in node.args if is_tensor(each)]
    if not name or not tensors or is_in_place(node) or "out" in node.kwargs:
        return None
    source, new, old = tensors[0], example(node), example(tensors[0])
    if new.device != old.device or not old.is_floating_point() or type(new) is not type(old):
        return None
    if name in COPIES or (name in CASTS and old.element_size() >= 2 and new.element_size() >= old.element_size()):
        return operand._replace(tensor=source), node
    if (order := _permutation(node)) is not None:
        axes = tuple(None if axis is None else order[axis] for axis in operand.axes)
        return operand._replace(tensor=source, axes=axes), node
    scales = name == "mul" or (name == "div" and source is node.args[0])
    if scalable and scales and len(tensors) == 1 and len(node.args) == 2 and not node.kwargs:
        factor = node.args[1] if source is node.args[0] else node.args[0]
        return operand._replace(tensor=source, factors=(*operand.factors, (factor, name == "div"))), node
    return None if heads is None or source is not node.args[0] else _unrepeated(operand, heads)


def trace_back(operand: Operand, last: Node, scalable: bool, query: Operand | None = None) -> Operand:
    """Looks through the copies, casts, scales and, if `query` is given, repeated heads that attnmux can do without."""
    heads = None if query is None else _size(query, -3)
    while (step := _one_step_back(operand, scalable, heads)) is not None:
        earlier, reader = step
        if not can_read_later(reader, (earlier.tensor, operand.tensor), last):
            break
        operand = earlier
    return operand
