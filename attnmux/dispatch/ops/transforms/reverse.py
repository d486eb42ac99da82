"""Gradients under torch.func: the backward op gives the first, and `math` any derivative of those.

torch.func always records backward, in case it is differentiated. So backward is a node too, whose own backward runs
only if it is.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnmux._private import (
    SingleLevelFunction,
    allow_single_level,
    below_autograd,
    is_legacy_batched,
    require,
    set_forward_grad,
)
from attnmux.backends._interface import Saved
from attnmux.dispatch.inputs.interception import may_have_tangent
from attnmux.dispatch.ops import attention
from attnmux.dispatch.ops.isolation import isolated
from attnmux.dispatch.planning.transformed import transformable_forward
from attnmux.problem import Extras, Options

OptionalTensors = Sequence[Tensor | None]


def apply_at_this_level(function: Any, *arguments: Any) -> Any:
    """For a kernel, from which torch.func takes no ordinary autograd function."""
    require("SingleLevelFunction")
    with allow_single_level():
        return function.apply(*arguments)


@contextlib.contextmanager
def outer_levels() -> Iterator[None]:
    """In such a function's forward: an op goes on to the transforms around this one."""
    with torch.enable_grad(), set_forward_grad(True), below_autograd():
        yield


def pull_back(
    formula: Callable[..., Sequence[Tensor]], tensors: OptionalTensors, needed: Sequence[bool], grads: OptionalTensors
) -> list[Tensor | None]:
    """The gradients of the needed tensors, from those of the formula's results. Any transform sees through it."""

    def of_needed(*given: Tensor) -> list[Tensor]:
        remaining = iter(given)
        results = formula(*[next(remaining) if need else each for each, need in zip(tensors, needed, strict=True)])
        return [result for result, grad in zip(results, grads, strict=True) if grad is not None]

    vjp = torch.func.vjp(of_needed, *[each for each, need in zip(tensors, needed, strict=True) if need])[1]
    found = iter(vjp([grad for grad in grads if grad is not None]))
    return [next(found) if need else None for need in needed]


@dataclass(frozen=True)  # and not a tuple, which torch.func would take apart
class _Wanted:
    options: Options
    needed: Sequence[bool]  # of query, key, value and the extras

    def by_math(self, grad_out: Tensor, grad_stats: Tensor | None, *inputs: Tensor | None) -> list[Tensor]:
        attend = functools.partial(transformable_forward, options=self.options, counted=False)

        def formula(query: Tensor, key: Tensor, value: Tensor, *extras: Any) -> tuple[Tensor, Tensor]:
            return isolated(attend, query, key, value, Extras(*extras))

        return [grad for grad in pull_back(formula, inputs, self.needed, (grad_out, grad_stats)) if grad is not None]


class _Backward(torch.autograd.Function):
    """Gives the needed gradients. Its own take `out` and `stats` for the functions of the inputs that they are."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        wanted, out, stats, grad_out, grad_stats, query, key, value, *extras = arguments
        saved, of_extras = Saved(query, key, value, out, stats, Extras(*extras)), Extras(*wanted.needed[3:])
        grad_lse = None if grad_stats is None else grad_stats[..., 1]
        mask_grad, sinks_grad = bool(of_extras.attn_mask), bool(of_extras.sinks)
        grads = attention.call_backward(saved, wanted.options, grad_out, grad_lse, mask_grad, sinks_grad)
        every: Any = *grads[:3], *Extras(attn_mask=grads.attn_mask, sinks=grads.sinks)
        return tuple(grad for grad, need in zip(every, wanted.needed, strict=True) if need)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.wanted = inputs[0]
        ctx.save_for_backward(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *pull_back(ctx.wanted.by_math, ctx.saved_tensors, ctx.needs_input_grad[3:], grads)


def gradients(
    saved: Saved, options: Options, grad_out: Tensor | None, grad_stats: Tensor | None, needed: Sequence[bool]
) -> list[Tensor | None]:
    """Of query, key, value and the extras."""
    wanted = _Wanted(options, needed)
    grad_out = torch.zeros_like(saved.out) if grad_out is None else grad_out
    tensors: Any = grad_out, grad_stats, *saved[:3], *saved.extras
    if any(grad is not None and is_legacy_batched(grad) for grad in tensors[:2]) or may_have_tangent(*tensors):
        found = iter(wanted.by_math(*tensors))
    else:
        found = iter(_Backward.apply(wanted, saved.out.detach(), saved.stats.detach(), *tensors))
    return [next(found) if need else None for need in needed]


class _Forward(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, options: Options, query: Tensor, key: Tensor, value: Tensor, *extras: Any) -> Any:
        with outer_levels():
            out, stats = attention.call_forward(query, key, value, Extras(*extras), options, True)
        ctx.options = options
        ctx.save_for_backward(query, key, value, out, stats, *extras)
        ctx.set_materialize_grads(False)
        return out, stats

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_stats: Tensor | None) -> Any:
        query, key, value, out, stats, *extras = ctx.saved_tensors
        saved = Saved(query, key, value, out, stats, Extras(*extras))
        return None, *gradients(saved, ctx.options, grad_out, grad_stats, ctx.needs_input_grad[1:])


def forward(query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the statistics, with a node for the innermost transform."""
    return apply_at_this_level(_Forward, options, query, key, value, *extras)
