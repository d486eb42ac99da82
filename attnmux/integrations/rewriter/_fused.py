"""What runs in place of a match: its tensors, turned into one attnmux call with the same result."""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux._private import no_autocast
from attnmux.dispatch.api.sdpa import scaled_dot_product_attention
from attnmux.dispatch.inputs import context_parallel
from attnmux.integrations.rewriter._match import MASKS, Attention, Step, later_factor
from attnmux.integrations.rewriter._products import Operand


class Arguments(NamedTuple):
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None]
    options: dict[str, Any]
    batch: tuple[int, ...] | None  # the leading sizes to give the output, where the scores were reshaped


def _arranged(operand: Operand, dtype: torch.dtype) -> Tensor:
    kept = [axis for axis in operand.axes if axis is not None]
    dropped = [axis for axis in range(operand.tensor.dim()) if axis not in kept]
    tensor: Tensor = operand.tensor.permute(*dropped, *kept)
    for _ in dropped:
        tensor = tensor.squeeze(0)
    for position, axis in enumerate(operand.axes):
        if axis is None:
            tensor = tensor.unsqueeze(position)
    return tensor.to(dtype)


def _batch_shapes(steps: tuple[Step, ...], query: Tensor, key: Tensor) -> tuple[Any, Any, Any]:
    """The leading sizes of the scores at the first product, where they are masked, and at the second product."""
    first = batch = tuple(torch.broadcast_shapes(query.shape[:-2], key.shape[:-2]))
    masked = None
    for step in steps:
        if step.kind == "view":
            sizes = step.operand[:-2]
            known = math.prod(size for size in sizes if not (isinstance(size, int) and size == -1))
            batch = tuple(math.prod(first) // known if isinstance(size, int) and size == -1 else size for size in sizes)
        elif step.kind in MASKS and masked is None:
            masked = batch
    return first, first if masked is None else masked, batch


def _rebatched(tensor: Tensor, old: tuple[int, ...], new: tuple[int, ...]) -> Tensor:
    return tensor.expand(*old, *tensor.shape[-2:]).reshape(*new, *tensor.shape[-2:])


def _kept(step: Step) -> Tensor:
    return step.operand if step.inverse else ~step.operand


def _one_mask(steps: tuple[Step, ...], query: Tensor) -> tuple[Tensor, Tensor | None]:
    """All the masks as one, and the query to use with it."""
    masks = [(step, later_factor(steps, at, float)) for at, step in enumerate(steps) if step.kind in ("add", "fill")]
    fills = {step.fill * factor for step, factor in masks if step.kind == "fill"}
    if fills:
        keep = functools.reduce(operator.and_, [_kept(step) for step, _ in masks if step.kind == "fill"])
        if fills != {-math.inf}:
            # Where a finite number replaces a whole row, the weights do not depend on the query.
            has_key = keep.any(-1, keepdim=True)
            query, keep = torch.where(has_key, query, 0.0), keep | ~has_key
        if len(fills) == 1 and all(step.kind == "fill" for step, _ in masks):
            return query, keep.to(query.device)

    wide = torch.promote_types(query.dtype, torch.float32)
    bias = None
    for step, factor in masks:
        if step.kind == "fill":
            fill = step.fill * factor
            before = query.new_zeros((), dtype=wide) if bias is None else bias.to(wide)
            bias = torch.where(_kept(step), before, fill if fill >= torch.finfo(wide).min else -math.inf)
            continue
        term = step.operand.to(query.device)
        if term.dtype != query.dtype or factor != 1 or step.inverse or bias is not None:
            term = term.to(wide) * (-factor if step.inverse else factor)
        bias = term if bias is None else bias + term
    return query, bias


def _may_tie(steps: tuple[Step, ...]) -> bool:
    """Whether filled scores may share a row's weight with others, which an added mask has brought as low."""
    is_added = any(step.kind == "add" for step in steps)
    return is_added and any(step.kind == "fill" and step.fill != -math.inf for step in steps)


def _with_filled_apart(steps: tuple[Step, ...], key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """A filled score passes on no gradient. So each key gets a twin of zeros, which takes the filled scores."""
    keep = functools.reduce(operator.and_, [_kept(step) for step in steps if step.kind == "fill"]).to(bias.device)
    bias = bias.expand(*bias.shape[:-1], key.shape[-2])
    halves = torch.where(keep, bias, -math.inf), torch.where(keep, -math.inf, bias)
    return torch.cat((key, torch.zeros_like(key)), -2), torch.cat((value, value), -2), torch.cat(halves, -1)


def arguments(attention: Attention) -> Arguments:
    steps = attention.steps
    query, key, value = (_arranged(operand, attention.dtype) for operand in attention[:3])
    scale, cap = 1.0, None
    factors = [Step("scale", *factor) for factor in (*attention.query.factors, *attention.key.factors)]
    for step in (*factors, *steps):
        if step.kind == "tanh":
            cap = 1.0
        elif step.kind == "scale" and isinstance(step.operand, Tensor):
            query = (query / step.operand if step.inverse else query * step.operand).to(attention.dtype)
        elif step.kind == "scale":
            factor = 1 / float(step.operand) if step.inverse else float(step.operand)
            scale *= factor
            cap = None if cap is None else cap * abs(factor)

    batch = None
    if any(step.kind == "view" for step in steps):
        first, masked, batch = _batch_shapes(steps, query, key)
        query, key = _rebatched(query, first, masked), _rebatched(key, first, masked)
        value = _rebatched(value, batch, masked)
    query, mask = _one_mask(steps, query)
    options = {"scale": scale, "softcap": cap, "enable_gqa": attention.key.repeated or attention.value.repeated}
    for step in steps:
        if step.kind == "causal":
            options |= {"is_causal": True, "causal_align": step.operand}
        elif step.kind == "dropout":
            options["dropout_p"] = float(step.operand)
    # A checkpoint may run a layer first without gradients, and its dropout must not change when it runs again.
    trains = "dropout_p" in options or (torch.is_grad_enabled() and (query.requires_grad or key.requires_grad))
    if mask is not None and trains and _may_tie(steps):
        key, value, mask = _with_filled_apart(steps, key, value, mask)
    return Arguments((query, key, value, mask), options, batch)


def attend(attention: Attention, memory_order: list[int] | None) -> Tensor:
    """`memory_order` lists the result's axes from the outermost, where later ops rely on that."""
    context_parallel.refuse("attention that is written out by hand")
    with no_autocast():  # the dtypes are already those that autocast chose
        tensors, options, batch = arguments(attention)
        out: Tensor = scaled_dot_product_attention(*tensors, **options)
    if batch is not None:
        out = out.reshape(*batch, *out.shape[-2:])
    out = out.permute(attention.result_order).to(attention.result_dtype)
    if memory_order is None:
        return out
    return out.permute(memory_order).contiguous().permute([*map(memory_order.index, range(out.dim()))])
