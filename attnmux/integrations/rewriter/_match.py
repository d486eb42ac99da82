"""Recognising attention: from a softmax, forwards to the product with the values and back to that of the scores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from attnmux._private import FakeTensor
from attnmux.integrations.rewriter import _constants, _products
from attnmux.integrations.rewriter._nodes import (
    CASTS,
    COPIES,
    Unfusable,
    always_equal,
    argument,
    can_read_later,
    describe,
    example,
    hint,
    is_in_place,
    is_tensor,
    listed_arguments,
    op_name,
    readers,
    shape,
)
from attnmux.integrations.rewriter._products import PRODUCTS, Operand
from attnmux.problem import DTYPES

HIDING = -1e4  # a score at or below this has no weight beside an ordinary one
_ABSORBING = -1e9  # and in fp32, adding an ordinary score to this changes nothing


class Step(NamedTuple):
    """One thing done to the scores or the weights."""

    kind: str  # "scale", "tanh", "shift", "add", "fill", "causal", "view" or "dropout"
    operand: Any = None  # the factor, bias, mask, alignment, sizes or probability
    inverse: bool = False  # it divides or subtracts, or its mask is True where scores are kept
    fill: float = 0.0


MASKS = ("add", "fill", "causal")


class Attention(NamedTuple):
    """What to compute. It holds nodes, which `map_arg` turns into tensors and numbers."""

    query: Operand
    key: Operand
    value: Operand
    steps: tuple[Step, ...]
    dtype: torch.dtype
    result_dtype: torch.dtype
    result_order: tuple[int, ...]


class Match(NamedTuple):
    attention: Attention
    nodes: list[Node]  # those that it replaces, in order; the last is the result
    step_nodes: list[Node]  # the node of each step


_Path = list[tuple[Node, Step | None]]


def _passing_step(node: Node, source: Node) -> Step | None:
    """The step of a node that changes no value. Raises for any other."""
    name = op_name(node)
    if node.args[:1] == (source,) and is_tensor(node) and example(node).device == example(source).device:
        if name in CASTS or name in COPIES:
            return None
        same_matrices = always_equal(example(node).shape[-2:], example(source).shape[-2:])
        if name in ("view", "reshape") and same_matrices and example(node).dtype == example(source).dtype:
            sizes = listed_arguments(node)
            if len(sizes) == example(node).dim() and not any(isinstance(example(each), torch.Size) for each in sizes):
                return Step("view", sizes)
    raise Unfusable(f"{describe(node)} is no part of attention that attnmux computes")


def _to_values(softmax: Node) -> _Path:
    path: _Path = [(softmax, None)]
    while True:
        weights = path[-1][0]
        users = readers(weights)
        if len(users) != 1 or users[0].op == "output":
            raise Unfusable("the weights are used elsewhere")
        node = users[0]
        if op_name(node) in PRODUCTS:
            return [*path, (node, None)]
        if op_name(node) == "dropout" and node.args[0] is weights:
            training = hint(argument(node, 2, "training", node.kwargs.get("train", True)))
            probability = argument(node, 1, "p", 0.5)
            path.append((node, Step("dropout", probability) if training and hint(probability) > 0 else None))
        else:
            path.append((node, _passing_step(node, weights)))


def _row_maximum(node: Any, scores: Node) -> list[Node] | None:
    """The nodes that lead from `scores` to `node`, if that is the maximum of each row."""
    nodes = []
    while op_name(node) in ("detach", "values") or (op_name(node) == "getitem" and node.args[1] == 0):
        nodes.append(node)
        node = node.args[0]
    if op_name(node) not in ("max", "amax") or node.args[0] is not scores:
        return None
    nodes.append(node)
    last_axis = argument(node, 1, "dim") in (-1, example(scores).dim() - 1)
    # Dynamo unpacks both results of `max`, used or not.
    unused = [user for user in node.users if not user.users and op_name(user) == "getitem"]
    alone = all(len(set(each.users) - set(unused)) == 1 for each in nodes)
    keeps_axis = shape(nodes[0]) == (*shape(scores)[:-1], 1)
    return [*unused, *nodes][::-1] if last_axis and alone and keeps_axis else None


def _fill_value(value: Any) -> float:
    if not is_tensor(value):
        hint(value)  # raises for a number read from a tensor
        return float(example(value))  # this guards on a symbolic one
    constant = _constants.find(value) if example(value).numel() == 1 else None
    if constant is None:
        raise Unfusable("masked scores are replaced by a tensor that is not a constant")
    return float(constant.test((), float))


def _readings(node: Node) -> list[tuple[Any, Callable[[], Step | None]]]:
    """Each argument that may be the scores, with the step that the node then is."""
    name, args = op_name(node), node.args
    plain = not node.kwargs and len(args) == 2
    if name in ("mul", "add") and plain:
        kind = "scale" if name == "mul" else "add"
        return [(args[0], lambda: Step(kind, args[1])), (args[1], lambda: Step(kind, args[0]))]
    if name in ("div", "sub") and plain:
        return [(args[0], lambda: Step("scale" if name == "div" else "add", args[1], True))]
    if name == "tanh" and args and not node.kwargs:
        return [(args[0], lambda: Step("tanh"))]
    if name == "masked_fill":
        mask, value = argument(node, 1, "mask"), argument(node, 2, "value")
        return [(args[0], lambda: Step("fill", mask, False, _fill_value(value)))]
    if name == "where" and len(args) == 3:
        mask, kept, other = (args[1], args[0], args[2]) if node.op == "call_method" else args
        return [
            (kept, lambda: Step("fill", mask, True, _fill_value(other))),
            (other, lambda: Step("fill", mask, False, _fill_value(kept))),
        ]
    if name and args and is_tensor(args[0]):
        source: Any = args[0]
        return [(source, lambda: _passing_step(node, source))]
    raise Unfusable(f"the scores come from {describe(node)}, not from a product of queries and keys")


def _to_scores(node: Node, allowed_readers: set[Node]) -> _Path:
    """The path from the product of queries and keys to `node`."""
    if node.op != "placeholder" and set(readers(node)) != allowed_readers:
        raise Unfusable("the scores are used elsewhere")
    if op_name(node) in PRODUCTS:
        return [(node, None)]
    if op_name(node) == "sub" and len(node.args) == 2 and not node.kwargs and is_tensor(node.args[0]):
        scores: Any = node.args[0]
        if maximum := _row_maximum(node.args[1], scores):
            passed: _Path = [(each, None) for each in maximum]
            return [*_to_scores(scores, {node, maximum[0]}), *passed, (node, Step("shift"))]
    failures = []
    for source, make_step in _readings(node):
        if not is_tensor(source) or (is_in_place(node) and source is not node.args[0]):
            continue
        try:
            step = make_step()
            if step is not None and step.kind != "view" and (shape(source) != shape(node) or step.operand is source):
                raise Unfusable(f"{describe(node)} uses each score more than once")
            return [*_to_scores(source, {node}), (node, step)]
        except Unfusable as failure:
            failures.append(failure)
    raise failures[0] if failures else Unfusable(f"{describe(node)} is no part of attention that attnmux computes")


def _product_steps(product: Node) -> _Path:
    if op_name(product) != "baddbmm":
        return []
    steps: _Path = [(product, Step("scale", product.kwargs.get("alpha", 1)))]
    beta = product.kwargs.get("beta", 1)
    if beta not in (0, 1):
        raise Unfusable("`baddbmm` scales its bias")
    return [*steps, (product, Step("add", product.args[0]))] if beta == 1 else steps


def later_factor(steps: tuple[Step, ...], index: int, number: Callable[[Any], float]) -> float:
    """What the scales after a mask multiply it by."""
    scales = [step for step in steps[index + 1 :] if step.kind == "scale"]
    return math.prod(1 / number(step.operand) if step.inverse else number(step.operand) for step in scales)


def _check_order(steps: tuple[Step, ...]) -> None:
    """attnmux scales, then caps, then masks. Any other order must come to the same."""
    done: set[str] = set()
    for step in steps:
        masked = not done.isdisjoint((*MASKS, "shift"))
        if step.kind == "tanh" and (masked or "tanh" in done):
            raise Unfusable("the result would differ: attnmux caps the scores once, before any mask")
        if step.kind == "dropout" and "dropout" in done:
            raise Unfusable("dropout is applied twice")
        if step.kind == "add" and not is_tensor(step.operand):
            raise Unfusable("a number is added to the scores")
        if step.kind == "fill" and example(step.operand).dtype != torch.bool:
            raise Unfusable("the mask is not a bool tensor")
        if step.kind == "scale" and is_tensor(step.operand):
            if done - {"scale"} or shape(step.operand)[-1:] not in ((), (1,)):
                raise Unfusable("the result would differ: a tensor scales the scores, and cannot scale the queries")
        elif step.kind == "scale" and not (0 < (hint(step.operand) if masked else abs(hint(step.operand))) < math.inf):
            raise Unfusable(f"the result would differ: the scores are scaled by {hint(step.operand)}")
        done.add(step.kind)


def _check_masks(steps: tuple[Step, ...], step_nodes: list[Node]) -> None:
    masked = [node for step, node in zip(steps, step_nodes, strict=True) if step.kind in MASKS]
    if any(not always_equal(example(node).shape, example(masked[0]).shape) for node in masked):
        raise Unfusable("the scores are reshaped between two masks")
    limit = _ABSORBING if any(step.kind == "add" for step in steps) else HIDING
    for index, step in enumerate(steps):
        if step.kind == "fill" and not step.fill * later_factor(steps, index, hint) <= limit:
            raise Unfusable(f"the result would differ: a score replaced by {step.fill:g} may keep some weight")


def _compute_dtype(query: Operand, key: Operand, nodes: list[Node]) -> torch.dtype:
    scores, result = example(nodes[0]).dtype, example(nodes[-1]).dtype
    # The kernels multiply 16-bit queries and keys in fp32 anyway.
    upcast = example(query.tensor).dtype == example(key.tensor).dtype == result and result != torch.float64
    dtype = result if upcast else torch.promote_types(scores, result)
    used = {example(node).dtype for node in nodes if is_tensor(node) and readers(node)} | {result}
    if not used <= set(DTYPES) or (torch.float64 in used and dtype != torch.float64):
        raise Unfusable(f"the result would differ: it passes through {', '.join(sorted(map(str, used)))}")
    return dtype


def match(softmax: Node) -> Match:
    """Raises `Unfusable` if the softmax is not part of an attention that attnmux computes."""
    scores, axis = argument(softmax, 0, "input"), argument(softmax, 1, "dim")
    if type(example(scores)) is not FakeTensor:
        raise Unfusable("the scores are a tensor subclass, or under a torch.func transform")
    if example(scores).dim() < 2 or axis not in (-1, example(scores).dim() - 1):
        raise Unfusable("the softmax is not over the last of two or more axes")
    after, before = _to_values(softmax), _to_scores(scores, {softmax})
    nodes = sorted(node for node, _ in (*before, *after))
    first, last = nodes[0], nodes[-1]
    path = [(node, step) for node, step in (*_product_steps(first), *before, *after) if step is not None]
    steps, step_nodes = tuple(step for _, step in path), [node for node, _ in path]
    _check_order(steps)
    _check_masks(steps, step_nodes)

    query, key = _products.query_and_key(first)
    value, order = _products.value_and_order(last, nodes[-2])
    for reader, operands in ((first, (query, key)), *path):
        inputs: list[Node] = []
        map_arg(operands, inputs.append)
        if not can_read_later(reader, inputs, last, ignored=nodes):
            raise Unfusable("an input is changed in place, or the gradient mode is, between the two products")
    grouped_by = None if any(step.kind == "view" for step in steps) else query
    key = _products.trace_back(key, last, True, grouped_by)
    value = _products.trace_back(value, last, False, grouped_by)
    query = _products.trace_back(query, last, True)
    dtype = _compute_dtype(query, key, nodes)
    return Match(Attention(query, key, value, steps, dtype, example(last).dtype, order), nodes, step_nodes)
