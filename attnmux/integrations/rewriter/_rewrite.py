"""Replacing each match in a graph, where that is right and a fused kernel would take it."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from attnmux._private import FakeTensorMode, no_autocast, no_fake_mode
from attnmux.backends import _device
from attnmux.dispatch.api.explain import explain
from attnmux.integrations.rewriter import _constants, _fused
from attnmux.integrations.rewriter._constants import Premise
from attnmux.integrations.rewriter._match import HIDING, MASKS, Attention, Match, Step, later_factor, match
from attnmux.integrations.rewriter._nodes import (
    Unfusable,
    example,
    follow_in_place_ops,
    hint,
    is_tensor,
    op_name,
    readers,
    shape,
)


class Finding(NamedTuple):
    """What became of one softmax."""

    where: str  # its file and line
    fused: bool
    detail: str  # what the call includes, or why there is none


def _diagonal(step: Step, lowest: float, mask: Tensor, queries: int, keys: int) -> str | None:
    """The alignment at which the mask is causal, if any. An added mask must be 0, or at most `lowest`."""
    if step.kind == "fill":
        visible = mask if step.inverse else ~mask
    else:
        visible, bias = mask == 0, -mask.double() if step.inverse else mask.double()
        if not (visible | (bias <= lowest)).all():
            return None
    for align, offset in (("top_left", 0), ("bottom_right", keys - queries)):
        if offset >= 0 and (visible == visible.new_ones(queries, keys).tril_(offset)).all():
            return align
    return None


def _with_causal(found: Match, inputs: Sequence[Any]) -> tuple[Attention, Premise | None]:
    """Turns a triangular mask into `is_causal`, and says what that rests on."""
    steps = found.attention.steps
    masks = [index for index, step in enumerate(steps) if step.kind in MASKS]
    # Beside other masks, only -inf hides a key in every row: a finite number may tie with theirs.
    if len(masks) > 1 and any(step.kind == "fill" and step.fill != -math.inf for step in steps):
        return found.attention, None
    for index in masks:
        step, scores = steps[index], found.step_nodes[index]
        if shape(scores)[-2] == 1 or shape(step.operand)[-2:] != shape(scores)[-2:]:
            continue
        constant = _constants.find(step.operand, inputs, example(scores).shape[-2:])
        if constant is None:
            continue
        lowest = -math.inf if len(masks) > 1 else HIDING / later_factor(steps, index, hint)
        diagonal = functools.partial(_diagonal, step._replace(operand=None), lowest)
        if (align := constant.test(inputs, diagonal)) is not None:
            attention = found.attention._replace(steps=(*steps[:index], Step("causal", align), *steps[index + 1 :]))
            premise = Premise(constant, lambda *found, diagonal=diagonal, align=align: diagonal(*found) == align)
            return attention, premise if constant.uses else None
    return found.attention, None


def _check_backends(attention: Attention, result: Node) -> str:
    """Raises unless a backend worth having would serve the call, and describes the call."""

    def stand_in(node: Node) -> Any:
        if not is_tensor(node):
            return hint(node)
        like = example(node)
        tensor = torch.empty_strided(shape(node), [*map(hint, like.stride())], dtype=like.dtype, device=like.device)
        return tensor.requires_grad_(like.requires_grad)

    # With plain sizes, or the questions asked here would become guards on them.
    trains = example(result).requires_grad
    with no_fake_mode(), FakeTensorMode(), no_autocast(), torch.set_grad_enabled(trains):
        tensors, options, _ = _fused.arguments(map_arg(attention, stand_in))  # type: ignore[arg-type]
        try:
            verdict = explain(*tensors, **options)
        except (TypeError, ValueError) as error:
            raise Unfusable(f"attnmux does not take the call: {error}") from None
    on_cpu = _device.architecture(tensors[0].device) == "cpu"
    if verdict.backend is None or (verdict.backend == "math" and not on_cpu):
        reasons = [f"{name}: {'; '.join(reasons)}" for name, reasons in verdict.refusals.items()]
        raise Unfusable(f"no fused backend takes the call ({', '.join(reasons)})")
    mask = tensors[3]
    features = {
        "causal": "is_causal" in options,
        "bool mask": mask is not None and mask.dtype == torch.bool,
        "float mask": mask is not None and mask.dtype != torch.bool,
        "softcap": options["softcap"] is not None,
        "dropout": "dropout_p" in options,
        "grouped heads": options["enable_gqa"],
    }
    return ", ".join(name for name, used in features.items() if used) or "plain"


def _ignores_layout(node: Node) -> bool:
    """Whether every reader takes any strides. A `view` does not, and nor may whoever gets the graph's results."""
    return all(
        op_name(user) in ("contiguous", "reshape", "flatten")
        or (op_name(user) in ("transpose", "permute") and _ignores_layout(user))
        for user in readers(node)
    )


def _replace(found: Match, attention: Attention) -> None:
    result, graph = found.nodes[-1], found.nodes[-1].graph
    strides = [hint(stride) for stride in example(result).stride()]
    order = None if _ignores_layout(result) else sorted(range(len(strides)), key=lambda axis: -strides[axis])
    inputs: dict[Node, None] = {}
    map_arg(attention, inputs.setdefault)

    def attnmux_attention(*values: Any) -> Tensor:
        given = dict(zip(inputs, values, strict=True))
        return _fused.attend(map_arg(attention, given.__getitem__), order)  # type: ignore[arg-type]

    with graph.inserting_before(result):
        fused = graph.call_function(attnmux_attention, tuple(inputs))
    result.replace_all_uses_with(fused, propagate_meta=True)
    for node in reversed(found.nodes):
        if not node.users:  # one whose shape is still read stays, until the compiler finds it dead
            graph.erase_node(node)


def _location(node: Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    outside_torch = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames
    return ":".join(outside_torch[-1]) if frames else node.name


def softmaxes(module: torch.nn.Module) -> list[Node]:
    """Those of nested graphs too, which is where checkpointed layers are."""
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    return [node for graph in graphs for node in graph.nodes if op_name(node) == "softmax"]


def rewrite(module: GraphModule, inputs: Sequence[Any]) -> tuple[list[Finding], list[Premise]]:
    """Changes `module` in place. The result relies on no size or buffer but those among `inputs`."""
    findings, premises = [], []
    nodes = softmaxes(module)
    graphs = dict.fromkeys(node.graph for node in nodes)
    for graph in graphs:
        follow_in_place_ops(graph)
    for softmax in nodes:
        try:
            found = match(softmax)
            attention, premise = _with_causal(found, inputs if softmax.graph is module.graph else ())
            findings.append(Finding(_location(softmax), True, _check_backends(attention, found.nodes[-1])))
        except Unfusable as reason:
            findings.append(Finding(_location(softmax), False, str(reason)))
            continue
        _replace(found, attention)
        if premise is not None:
            premises.append(premise)
    for each in module.modules():
        if isinstance(each, GraphModule) and each.graph in graphs:
            each.recompile()
    return findings, premises
