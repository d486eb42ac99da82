"""`attnmux::jvp`: a plain call's output and statistics, and the tangents of its output and its LSE.

Gradients through the first two are the backward op's. Any derivative of the tangents is `math`'s.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_exactly
from attnmux._private import SingleLevelFunction, below_autograd
from attnmux.backends._index_errors import raise_pending
from attnmux.backends._interface import Saved, Tangents
from attnmux.backends._layout import dense_strides
from attnmux.dispatch.inputs import context_parallel
from attnmux.dispatch.inputs.interception import has_tangent, is_recording, make_dual, unpack_dual
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.dispatch.ops.library import AttentionOp
from attnmux.dispatch.ops.transforms import reverse
from attnmux.dispatch.planning.transformed import forward_with_tangents
from attnmux.problem import NO_EXTRAS, Extras, Options, stats_dtype

_TENSORS = "query", "key", "value", "tangent_query", "tangent_key", "tangent_value"

op = AttentionOp(
    "jvp",
    "Tensor query, Tensor key, Tensor value, Tensor? tangent_query, Tensor? tangent_key, Tensor? tangent_value, "
    "float? scale, bool enable_gqa, SymInt left, SymInt right, bool bottom_right, bool return_lse, "
    "bool deterministic, str? backend",
    "Tensor out, Tensor stats, Tensor tangent_out, Tensor tangent_lse",
)


def _call(options: Options, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    return op(NO_EXTRAS, options, **dict(zip(_TENSORS, tensors, strict=True)))


def _by_math(options: Options, counted: bool, query: Tensor, key: Tensor, value: Tensor, *tangents: Any) -> Any:
    return forward_with_tangents(query, key, value, Tangents(*tangents), options, transformable=True, counted=counted)


class _Jvp(SingleLevelFunction):
    """It saves `inputs`: query, key and value with the tangents that a backward in the same dual level must meet."""

    @staticmethod
    def forward(ctx: Any, options: Options, inputs: tuple[Tensor, ...], *tensors: Tensor | None) -> Any:
        with reverse.outer_levels():
            results = _call(options, *tensors)
        ctx.options = options
        ctx.save_for_backward(*inputs, *results[:2], *tensors[3:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        query, key, value, out, stats, *tangents = ctx.saved_tensors
        grad_out, grad_stats, *of_tangents = grads
        needed = ctx.needs_input_grad[2:]
        if any(grad is not None for grad in of_tangents):
            formula = functools.partial(_by_math, ctx.options, False)
            return None, None, *reverse.pull_back(formula, (query, key, value, *tangents), needed, grads)
        if not any(needed[:3]):
            return (None,) * len(ctx.needs_input_grad)
        saved, needed = Saved(query, key, value, out, stats, NO_EXTRAS), (*needed[:3], *[False] * len(NO_EXTRAS))
        return None, None, *reverse.gradients(saved, ctx.options, grad_out, grad_stats, needed)[:3], None, None, None


def _with_gradients(options: Options, inputs: tuple[Tensor, ...], *tensors: Tensor | None) -> tuple[Tensor, ...]:
    if is_recording() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return reverse.apply_at_this_level(_Jvp, options, inputs, *tensors)
    with below_autograd():
        return _call(options, *tensors)


def dual_forward(query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The forward op's results with their tangents. Of the statistics, the log-sum takes all of the LSE's."""
    primals, tangents = zip(*map(unpack_dual, (query, key, value)), strict=True)
    cast = [None if tangent is None else tangent.to(query.dtype) for tangent in tangents]  # torch lets it differ
    out, stats, tangent_out, tangent_lse = _with_gradients(options, (query, key, value), *primals, *cast)
    tangent_stats = torch.stack((torch.zeros_like(tangent_lse), tangent_lse), -1)
    return make_dual(out, tangent_out), make_dual(stats, tangent_stats)


def _autograd_kernel(options: Options, *tensors: Any) -> tuple[Tensor, ...]:
    if has_tangent(*tensors):
        return _by_math(options, True, *tensors)
    return _with_gradients(options, tensors[:3], *tensors)


def _check(options: Options, *tensors: Any) -> tuple[int, ...]:
    """Returns the output's shape."""
    query, key, value, *tangents = tensors
    shape = check_tensors(query, key, value, NO_EXTRAS, options).out_shape
    for name, tangent, primal in zip(_TENSORS[3:], tangents, (query, key, value), strict=True):
        if tangent is not None:
            check_exactly(name, tangent, primal.device, primal.dtype, tuple(primal.shape))
    return shape


def _run(options: Options, query: Tensor, key: Tensor, value: Tensor, *tangents: Any) -> tuple[Tensor, ...]:
    _check(options, query, key, value, *tangents)
    context_parallel.refuse("attnmux::jvp")
    raise_pending(query.device)
    return forward_with_tangents(query, key, value, Tangents(*tangents), options)


def _fake(options: Options, query: Tensor, *others: Any) -> tuple[Tensor, ...]:
    shape, dtype = _check(options, query, *others), stats_dtype(query.dtype)
    out, tangent_out = (query.new_empty_strided(shape, dense_strides(shape, query.stride())) for _ in range(2))
    return out, query.new_empty((*shape[:-1], 2), dtype=dtype), tangent_out, query.new_empty(shape[:-1], dtype=dtype)


def _kernel(function: Any) -> Any:
    def by_name(
        extras: Extras, options: Options, query: Tensor, key: Tensor, value: Tensor,
        tangent_query: Any, tangent_key: Any, tangent_value: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        return function(options, query, key, value, tangent_query, tangent_key, tangent_value)

    return by_name


op.implement("CompositeExplicitAutograd", _kernel(_run))
op.implement("Autograd", _kernel(_autograd_kernel))
op.implement_fake(_kernel(_fake))
