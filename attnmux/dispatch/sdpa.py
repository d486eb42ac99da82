"""The dense attention call.

An eager call on plain tensors is one cached plan and one kernel, because for small inputs the host's time is all
there is. Whatever traces or intercepts ops goes through the registered op instead.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from attnmux.backends import _registry
from attnmux.backends._dropout import draw_state
from attnmux.backends._index_errors import mailboxes, raise_pending
from attnmux.backends._registry import open_scopes, scoped_names, watches
from attnmux.dispatch import arguments, context_parallel, jagged, ops, sharded
from attnmux.dispatch.arguments import PLAIN, PLAIN_OR_NONE
from attnmux.dispatch.autograd import apply_attention, wants_gradient
from attnmux.dispatch.context_parallel import TORCH_SDPA
from attnmux.dispatch.overlap import check_writable
from attnmux.dispatch.plan import Plan, add_plan, cached_plan, wants_mask_gradient
from attnmux.dispatch.plan_cache import PlanCache, mask_kind, signature, split_lengths
from attnmux.dispatch.record import recorders
from attnmux.dispatch.snapshot import snapshot
from attnmux.problem import NO_EXTRAS, Extras, Geometry, Options, check_tensors, parse_options

_NO_TENSORS = frozenset({type(None), bool, int, float, str})

# Filed under the arguments as they were given, so that a call which is found needs no parsing.
_plans: PlanCache[Plan] = PlanCache()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    out: Tensor | None = None,
    backend: str | Sequence[str] | None = None,
) -> Any:
    """Attention on the best backend that accepts the call. Up to `enable_gqa`, the arguments are torch's.

    Args:
        query: (..., H, Sq, D). The dimensions before the last two broadcast with those of key and value.
            All three may be jagged nested tensors, (B, H, jagged, D), with no `attn_mask` or `out`.
        key: (..., Hk, Sk, D).
        value: (..., Hv, Sk, Dv).
        attn_mask: broadcasts to (..., H, Sq, Sk). True keeps a score; a float mask is added to the scores.
        dropout_p: the chance that a probability is dropped. It applies whenever it is above 0.
        is_causal: hides the keys after each query's diagonal. Combines with `attn_mask`.
        scale: multiplies the scores; 1 / sqrt(D) by default.
        enable_gqa: lets Hk and Hv be divisors of H.
        causal_align: "top_left" or "bottom_right": the corner that the diagonal of `is_causal`, `window` and
            `alibi_slopes` touches.
        window: (left, right), how far from the diagonal a query sees, inclusive. None or -1 opens a side.
        softcap: c, which turns a scaled score s into c * tanh(s / c).
        alibi_slopes: (H,) or (..., H). Adds -slope * |distance from the diagonal|.
        sinks: (H,). One more logit for each head, with no value.
        return_lse: also return each row's log-sum-exp, (..., H, Sq), which is differentiable.
        deterministic: True makes gradients bitwise repeatable, as torch's global switch does.
        out: where to write the output, for inference only. Any strides.
        backend: a name, or several to try in order.

    Returns:
        The output, (..., H, Sq, Dv), in query's memory order; with `return_lse`, (output, lse).

    Raises:
        ValueError, TypeError: an argument is wrong.
        NoBackendError: every allowed backend refuses the call.
    """
    if functional.scaled_dot_product_attention is not TORCH_SDPA and context_parallel.is_active():
        return context_parallel.attend(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa,
            causal_align, window, softcap, alibi_slopes, sinks, return_lse, deterministic, backend, out=out,
        )  # fmt: skip
    bare = attn_mask is None and alibi_slopes is None and sinks is None and out is None
    if (
        is_dynamo_compiling()
        or type(query) not in PLAIN
        or type(key) not in PLAIN
        or type(value) not in PLAIN
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or not (bare or {type(attn_mask), type(alibi_slopes), type(sinks), type(out)} <= PLAIN_OR_NONE)
    ):
        nested = query if jagged.is_jagged(query) else None
        cu_seqlens_q = cu_seqlens_k = None
        if nested is not None:
            query, key, value, cu_seqlens_q, cu_seqlens_k = jagged.unpack(
                query, key, value, attn_mask=attn_mask, out=out
            )
        parsed = arguments.parse(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa,
            causal_align, window, softcap, alibi_slopes, sinks, return_lse, deterministic, backend,
            cu_seqlens_q, cu_seqlens_k,
        )  # fmt: skip
        result = through_op(*parsed, out)
        return result if nested is None else jagged.repack(nested, result)

    if mailboxes:
        raise_pending(query.device)
    if _is_any_autocast_enabled():
        query, key, value, attn_mask = arguments.autocast(query, key, value, attn_mask)
    if bare:
        extras = NO_EXTRAS
        needs_grad = (query.requires_grad or key.requires_grad or value.requires_grad) and is_grad_enabled()
    else:
        extras = Extras(attn_mask, alibi_slopes, sinks)
        needs_grad = wants_gradient(query, key, value, extras)
    if needs_grad and is_inference_mode_enabled():  # where even `enable_grad` records nothing
        needs_grad = False
    if watches:
        _registry.check_watches()
    kind: Any
    try:
        tensors, queries, keys = split_lengths(query, key, value)
        kind = (
            tensors,
            dropout_p, is_causal, scale, enable_gqa, causal_align, return_lse, backend,
            # With their types, or a plan made for True would let 1 skip the checks.
            type(dropout_p), type(is_causal), type(scale), type(enable_gqa), type(return_lse),
            window is softcap is deterministic is None or _rare_scalars_key(window, softcap, deterministic),
            needs_grad, scoped_names() if open_scopes else None,
            bare or (
                mask_kind(attn_mask, queries, keys), wants_mask_gradient(extras, needs_grad),
                alibi_slopes is sinks is None or signature(alibi_slopes, sinks),
            ),
        )  # fmt: skip
        plan = _plans.find(kind, queries, keys)
    except (TypeError, RuntimeError):  # a list cannot be hashed, and a nested or sparse tensor has no strides
        kind = plan = None
    if plan is None:
        scalars = (dropout_p, is_causal, scale, enable_gqa, causal_align, window, softcap, return_lse, deterministic)
        plan = _plan_call(kind, query, key, value, extras, scalars, backend, needs_grad)

    if bare and not (dropout_p or return_lse or recorders) and plan.fallback is None:
        if needs_grad:
            return apply_attention(plan, False, query, key, value)
        return plan.kernels.forward(plan.call, query, key, value, NO_EXTRAS, None, False)[0]
    return run_plan(plan, query, key, value, extras, out, needs_grad)


def run_plan(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, needs_grad: bool
) -> Any:
    """An eager call on plain tensors."""
    return_lse = plan.options.return_lse
    if out is not None:
        arguments.check_out(out, query, plan.outline.out_shape(query), needs_grad)
        check_writable(out, query, key, value, extras)
        # Autograd must learn of the write, in case it saved this tensor for some other backward.
        torch.autograd.graph.increment_version(out)
    if recorders or plan.fallback is not None:
        plan.announce()
    if needs_grad and extras is not NO_EXTRAS:
        extras = snapshot(query, extras)
    if plan.options.dropout_p:
        extras = arguments.with_rng_state(extras, draw_state(query.device))
    stats: Any
    if not needs_grad:
        result, stats = plan.kernels.forward(plan.call, query, key, value, extras, out, return_lse)
    elif return_lse:
        result, stats = apply_attention(plan, True, query, key, value, *extras)
    else:
        return apply_attention(plan, False, query, key, value, *extras)
    return (result, stats.sum(-1)) if return_lse else result


def _rare_scalars_key(window: Any, softcap: Any, deterministic: Any) -> tuple[Any, ...]:
    sides = window if isinstance(window, (tuple, list)) else ()
    return softcap, deterministic, type(softcap), type(deterministic), type(window), *sides, *map(type, sides)


def _holds_tensor(values: Sequence[Any]) -> bool:
    """A 0-dim tensor is hashed by identity and may change its value, so it cannot be part of a key."""
    return not _NO_TENSORS.issuperset(map(type, values)) and any(
        _holds_tensor(each) if isinstance(each, (tuple, list)) else isinstance(each, Tensor) for each in values
    )


def _plan_call(
    kind: Hashable,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    scalars: tuple[Any, Any, Any, Any, Any, Any, Any, Any, Any],
    backend: str | Sequence[str] | None,
    needs_grad: bool,
) -> Plan:
    options = parse_options(*scalars, None if backend is None else _registry.join_names(backend))
    mask_grad = wants_mask_gradient(extras, needs_grad)
    if kind is None or _holds_tensor(scalars):
        check_tensors(query, key, value, extras, options.enable_gqa)
        return cached_plan(query, key, value, extras, options, needs_grad, mask_grad)
    return add_plan(_plans, kind, query, key, value, extras, options, needs_grad, mask_grad)


def through_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    options: Options,
    geometry: Geometry,
    out: Tensor | None,
) -> Any:
    needs_grad = wants_gradient(query, key, value, extras)
    if any(map(sharded.is_dtensor, (query, key, value, out, *extras))):
        return sharded.attend(query, key, value, extras, options, out)
    if out is not None:
        arguments.check_out(out, query, geometry.out_shape, needs_grad)
    if options.dropout_p > 0:
        extras = arguments.with_rng_state(extras, draw_state(query.device))
    # The op's autograd kernel sets needs_grad when it runs, which may differ from how the call was traced.
    result, stats = ops.call_forward(query, key, value, extras, options, False)
    if out is not None:
        result = out.copy_(result)
    return (result, stats.sum(-1)) if options.return_lse else result
