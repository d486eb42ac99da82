"""`attnmux::forward` and `attnmux::backward`, for dense and packed calls.

They take tensors as the user gave them and choose the backend when they run.

A selective checkpoint may save forward's results and yet draw its `rng_state` again. Backward must then have the state
that made those results, so with `return_state` the second result is flat: the statistics, and then the state.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnmux.backends._interface import Gradients, Saved
from attnmux.backends._layout import dense_strides
from attnmux.dispatch.inputs import context_parallel, values
from attnmux.dispatch.inputs.autocast import cast_dense
from attnmux.dispatch.inputs.interception import wants_mask_gradient
from attnmux.dispatch.inputs.shapes import check_backward_tensors, check_rng_state, check_tensors
from attnmux.dispatch.ops.library import AttentionOp, refuse_backward, register_autocast
from attnmux.dispatch.planning.describe import Request
from attnmux.dispatch.planning.plan import plan_for
from attnmux.problem import Extras, Options, lse_shape, stats_dtype

_SHARED = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? rng_state, float dropout_p, float? scale, bool enable_gqa, SymInt left, SymInt right, bool bottom_right, "
    "float? softcap, bool return_lse, bool deterministic, str? backend"
)
_OFFSETS = "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None"
_TILE_MASK = "Tensor? tile_mask=None, Tensor? tile_bits=None"
_STATE_WORDS = 8  # of 16 bits, which a float holds exactly

forward = AttentionOp(
    "forward",
    f"{_SHARED}, bool needs_grad, {_OFFSETS}, bool return_state=False, {_TILE_MASK}, bool return_max_logit=False, "
    "str? precision=None, bool by_distance=False",
    "Tensor out, Tensor stats",
)
backward = AttentionOp(
    "backward",
    f"Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor stats, {_SHARED}, bool mask_grad, bool sinks_grad, "
    f"{_OFFSETS}, {_TILE_MASK}, bool by_distance=False",
    "Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_mask, Tensor grad_sinks",
)


def with_state(stats: Any, extras: Extras, return_state: bool) -> Tensor:
    """Forward's second result."""
    if not return_state or extras.rng_state is None:
        return stats
    return torch.cat((stats.flatten(), extras.rng_state.contiguous().view(torch.int16)))


def call_forward(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options, needs_grad: bool
) -> tuple[Tensor, Tensor]:
    return forward(extras, options, query=query, key=key, value=value, needs_grad=needs_grad, return_state=False)


def results_of(query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options) -> list[Tensor]:
    """The output, then the LSE and the largest scores if they are asked for."""
    # The op's autograd kernel sets needs_grad when it runs, which may differ from how the call was traced.
    out, stats = call_forward(query, key, value, extras, options, False)
    results = [out, stats.sum(-1)] if options.return_lse else [out]
    if not options.return_max_logit:
        return results
    if extras.sinks is not None:  # a sink is no score, and may have taken the largest one's place
        mask = None if extras.attn_mask is None else extras.attn_mask.detach()
        bare = extras._replace(attn_mask=mask, sinks=None, rng_state=None)
        _, stats = call_forward(
            query.detach(), key.detach(), value.detach(), bare, options._replace(dropout_p=0.0), False
        )
    offset, log_sum = stats.detach().unbind(-1)
    return [*results, offset.add(log_sum, alpha=2.0**-120)]  # one kernel, which passes on only a -inf or a NaN


def call_forward_for_backward(query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options) -> Saved:
    """Outside autograd. The dropout state in the result is the one that came out of the op."""
    if extras.rng_state is None:
        return Saved(query, key, value, *call_forward(query, key, value, extras, options, True), extras)
    out, flat = forward(extras, options, query=query, key=key, value=value, needs_grad=True, return_state=True)
    shape = (*lse_shape(out.shape, extras), 2)
    stats, words = flat.split_with_sizes([math.prod(shape), _STATE_WORDS])
    rng_state = words.to(torch.int16).view(torch.int64)
    return Saved(query, key, value, out, stats.view(shape), extras._replace(rng_state=rng_state))


def call_backward(
    saved: Saved, options: Options, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
) -> Gradients:
    query, key, value, out, stats, extras = saved
    grads = backward(
        extras, options, query=query, key=key, value=value, out=out, stats=stats,
        grad_out=grad_out, grad_lse=grad_lse, mask_grad=mask_grad, sinks_grad=sinks_grad,
    )  # fmt: skip
    return Gradients(grads[0], grads[1], grads[2], grads[3] if mask_grad else None, grads[4] if sinks_grad else None)


def _run_forward(
    extras: Extras, options: Options, query: Tensor, key: Tensor, value: Tensor, needs_grad: bool, return_state: bool
) -> tuple[Tensor, Tensor]:
    check_rng_state(extras.rng_state, options.dropout_p, query.device)
    context_parallel.refuse("attnmux::forward")
    plan = plan_for(Request(query, key, value, extras, options, needs_grad, wants_mask_gradient(extras, needs_grad)))
    plan.start(query, key, value, extras)
    out, stats = plan.kernels.forward(plan.call, query, key, value, extras, None, True)
    return out, with_state(stats, extras, return_state)


def _fake_forward(
    extras: Extras, options: Options, query: Tensor, key: Tensor, value: Tensor, return_state: bool
) -> tuple[Tensor, Tensor]:
    check_rng_state(extras.rng_state, options.dropout_p, query.device)
    shape = check_tensors(query, key, value, extras, options).out_shape
    out = query.new_empty_strided(shape, dense_strides(shape, query.stride()))
    stats = query.new_empty((*lse_shape(shape, extras), 2), dtype=stats_dtype(query.dtype))
    return out, with_state(stats, extras, return_state)


def _run_backward(
    extras: Extras,
    options: Options,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    stats: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    mask_grad: bool,
    sinks_grad: bool,
) -> tuple[Tensor, ...]:
    check_rng_state(extras.rng_state, options.dropout_p, query.device)
    saved = Saved(query, key, value, out, stats, extras)
    plan = plan_for(Request(query, key, value, extras, options, True, mask_grad))
    check_backward_tensors(saved, plan.outline.out_shape(query), grad_out, grad_lse, mask_grad, sinks_grad)
    if plan.has_indices and values.checks_values(query):
        values.check_indices(options, query, key, value, extras)
    plan.choice.announce(counted=False)
    grads = plan.kernels.backward(plan.call, saved, grad_out, grad_lse, mask_grad, sinks_grad)
    return tuple(query.new_empty(0) if grad is None else grad for grad in grads)


def _fake_backward(
    extras: Extras,
    options: Options,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    stats: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    mask_grad: bool,
    sinks_grad: bool,
) -> tuple[Tensor, ...]:
    check_rng_state(extras.rng_state, options.dropout_p, query.device)
    shape = check_tensors(query, key, value, extras, options).out_shape
    check_backward_tensors(
        Saved(query, key, value, out, stats, extras), shape, grad_out, grad_lse, mask_grad, sinks_grad
    )
    mask, sinks = extras.attn_mask if mask_grad else None, extras.sinks if sinks_grad else None
    return tuple(
        query.new_empty(0) if t is None else t.new_empty_strided(t.shape, dense_strides(t.shape, t.stride()))
        for t in (query, key, value, mask, sinks)
    )


def _call_cast(op: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, *rest: Any) -> Any:
    return op(*cast_dense(query, key, value, attn_mask), *rest)


forward.implement("CompositeExplicitAutograd", _run_forward)
forward.implement_fake(_fake_forward)
register_autocast("forward", _call_cast)
backward.implement("CompositeExplicitAutograd", _run_backward)
backward.implement_fake(_fake_backward)
refuse_backward(
    "backward",
    "attnmux::backward is not differentiable; for second derivatives, call attnmux.scaled_dot_product_attention "
    "outside torch.compile and pass create_graph=True to autograd",
)
