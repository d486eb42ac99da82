"""The registered ops, `attnmux::forward` and `attnmux::backward`, which compilers and tensor subclasses see.

They take tensors as the user gave them and choose the backend when they run. Exported programs name them, so their
schemas may grow only by trailing arguments with defaults.

A selective checkpoint may save forward's results and yet draw its `rng_state` again. Backward must then have the state
that made those results, so with `return_state` the second result is flat: the statistics, and then the state.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from attnmux.backends._index_errors import mailboxes, raise_pending
from attnmux.backends._interface import Gradients, Saved
from attnmux.backends._layout import dense_strides
from attnmux.dispatch import context_parallel, flops, select
from attnmux.dispatch.arguments import autocast, check_backward_tensors, check_rng_state, with_rng_state
from attnmux.dispatch.plan import cached_plan, wants_mask_gradient
from attnmux.problem import Extras, Options, check_tensors, lse_shape, stats_dtype

# The first four fields of `Extras`, then those of `Options`.
_SHARED_ARGUMENTS = (
    "Tensor? attn_mask, Tensor? alibi_slopes, Tensor? sinks, Tensor? rng_state, "
    "float dropout_p, float? scale, bool enable_gqa, SymInt left, SymInt right, bool bottom_right, float? softcap, "
    "bool return_lse, bool deterministic, str? backend"
)
_OFFSETS = "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None"
# Results follow the inputs' memory order, so a compiler must not change it.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_STATE_WORDS = 8  # of 16 bits, which a float holds exactly

library = torch.library.Library("attnmux", "DEF")
library.define(
    f"forward(Tensor query, Tensor key, Tensor value, {_SHARED_ARGUMENTS}, bool needs_grad, {_OFFSETS}, "
    "bool return_state=False) -> (Tensor out, Tensor stats)",
    tags=TAGS,
)
library.define(
    "backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor stats, Tensor query, Tensor key, Tensor value, "
    f"{_SHARED_ARGUMENTS}, bool mask_grad, bool sinks_grad, {_OFFSETS})"
    " -> (Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_mask, Tensor grad_sinks)",
    tags=TAGS,
)
forward = torch.ops.attnmux.forward.default
backward = torch.ops.attnmux.backward.default


def split_forward_args(args: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor, Extras, Options]:
    extras, options = Extras(*args[3:7], *args[18:20]), Options(*args[7:17])
    check_rng_state(extras.rng_state, options.dropout_p, args[0].device)
    return args[0], args[1], args[2], extras, options


def with_state_if_asked(stats: Any, args: tuple[Any, ...]) -> Tensor:
    """Forward's second result, for these arguments."""
    rng_state = args[6]
    if len(args) <= 20 or not args[20] or rng_state is None:
        return stats
    return torch.cat((stats.flatten(), rng_state.contiguous().view(torch.int16)))


def _split_backward_args(args: tuple[Any, ...]) -> tuple[Saved, Options, Tensor, Tensor | None, bool, bool]:
    grad_out, grad_lse, out, stats = args[:4]
    query, key, value, extras, options = split_forward_args((*args[4:21], True, *args[23:]))
    return Saved(query, key, value, out, stats, extras), options, grad_out, grad_lse, args[21], args[22]


def call_forward(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options, needs_grad: bool
) -> tuple[Tensor, Tensor]:
    flops.add_formulas()
    return forward(query, key, value, *extras[:4], *options, needs_grad, *extras[4:])


def call_forward_for_backward(query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options) -> Saved:
    """Outside autograd. The dropout state in the result is the one that came out of the op."""
    if extras.rng_state is None:
        return Saved(query, key, value, *call_forward(query, key, value, extras, options, True), extras)
    flops.add_formulas()
    out, flat = forward(query, key, value, *extras[:4], *options, True, *extras[4:], True)
    shape = (*lse_shape(out.shape, extras), 2)
    stats, words = flat.split_with_sizes([math.prod(shape), _STATE_WORDS])
    rng_state = words.to(torch.int16).view(torch.int64)
    return Saved(query, key, value, out, stats.view(shape), with_rng_state(extras, rng_state))


def call_backward(
    saved: Saved, options: Options, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
) -> Gradients:
    query, key, value, out, stats, extras = saved
    flops.add_formulas()
    grads = backward(
        grad_out, grad_lse, out, stats, query, key, value, *extras[:4], *options, mask_grad, sinks_grad, *extras[4:]
    )
    return Gradients(grads[0], grads[1], grads[2], grads[3] if mask_grad else None, grads[4] if sinks_grad else None)


def _run_forward(*args: Any) -> tuple[Tensor, Tensor]:
    query, key, value, extras, options = split_forward_args(args)
    if mailboxes:
        raise_pending(query.device)
    context_parallel.refuse("attnmux::forward")
    plan = cached_plan(query, key, value, extras, options, args[17], wants_mask_gradient(extras, args[17]))
    plan.announce()
    out, stats = plan.kernels.forward(plan.call, query, key, value, extras, None, True)
    return out, with_state_if_asked(stats, args)


def _run_backward(*args: Any) -> tuple[Tensor, ...]:
    saved, options, grad_out, grad_lse, mask_grad, sinks_grad = _split_backward_args(args)
    plan = cached_plan(saved.query, saved.key, saved.value, saved.extras, options, True, mask_grad)
    check_backward_tensors(saved, plan.outline.out_shape(saved.query), grad_out, grad_lse, mask_grad, sinks_grad)
    if plan.fallback is not None:
        select.report_fallback(plan.fallback)
    grads = plan.kernels.backward(plan.call, saved, grad_out, grad_lse, mask_grad, sinks_grad)
    return tuple(saved.query.new_empty(0) if grad is None else grad for grad in grads)


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor]:
    query, key, value, extras, options = split_forward_args(args)
    shape = check_tensors(query, key, value, extras, options.enable_gqa).out_shape
    out = query.new_empty_strided(shape, dense_strides(shape, query.stride()))
    stats = query.new_empty((*lse_shape(shape, extras), 2), dtype=stats_dtype(query.dtype))
    return out, with_state_if_asked(stats, args)


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    saved, options, grad_out, grad_lse, mask_grad, sinks_grad = _split_backward_args(args)
    query, key, value, _, _, extras = saved
    shape = check_tensors(query, key, value, extras, options.enable_gqa).out_shape
    check_backward_tensors(saved, shape, grad_out, grad_lse, mask_grad, sinks_grad)
    inputs = (query, key, value, extras.attn_mask if mask_grad else None, extras.sinks if sinks_grad else None)
    return tuple(
        query.new_empty(0) if t is None else t.new_empty_strided(t.shape, dense_strides(t.shape, t.stride()))
        for t in inputs
    )


def _autocast_forward(key: torch.DispatchKey, *args: Any) -> Any:
    """For exported programs that run under autocast; the public functions cast before they reach the op."""
    tensors = autocast(*args[:4])
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(key)):
        return forward(*tensors, *args[4:])


library.impl("forward", _run_forward, "CompositeExplicitAutograd")
library.impl("backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake("attnmux::forward", _fake_forward, lib=library)
torch.library.register_fake("attnmux::backward", _fake_backward, lib=library)
for _key in (torch.DispatchKey.AutocastCPU, torch.DispatchKey.AutocastCUDA):
    library.impl("forward", functools.partial(_autocast_forward, _key), _key.name)
