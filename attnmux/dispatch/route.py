"""The one route from a public attention call to its kernels, whether it is dense, packed or paged.

An eager call on plain tensors is one cached plan and one kernel, because for small inputs the host's time is all there
is. Its plan is filed under the arguments as they were given, so a call that is found needs no parsing. Whatever traces
or intercepts ops goes through a registered op instead.
"""

from collections.abc import Hashable
from marshal import dumps
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from attnmux._private import (
    DUAL_LEVEL,
    TORCH_SDPA,
    any_autocast,
    count_modes,
    forward_ad_state,
    is_jit_tracing,
    transforms_active,
)
from attnmux.backends._index_errors import has_mail, mailboxes
from attnmux.backends._math.dropout import draw_state
from attnmux.backends._registry import check_watches, open_scopes, scoped_names, watches
from attnmux.dispatch.inputs import context_parallel, fp8, jagged
from attnmux.dispatch.inputs.arguments import Scalars, parse
from attnmux.dispatch.inputs.autocast import cast_call, without_autocast
from attnmux.dispatch.inputs.form import Form, Inputs, keeps_form
from attnmux.dispatch.inputs.interception import (
    PLAIN,
    is_recording,
    must_use_op,
    records_graph,
    wants_gradient,
)
from attnmux.dispatch.inputs.overlap import check_writable
from attnmux.dispatch.inputs.shapes import check_out
from attnmux.dispatch.inputs.values import CHECK_VARIABLE, RAW_ENVIRONMENT
from attnmux.dispatch.ops import attention, paged, save_lists, sharded
from attnmux.dispatch.ops.autograd import OpPlan, apply_attention
from attnmux.dispatch.ops.snapshot import snapshot
from attnmux.dispatch.planning.cache import dense_kind, kind_of
from attnmux.dispatch.planning.declining import Declined, decline_kind, decline_traced, declined
from attnmux.dispatch.planning.fp8_operands import fused_arguments, fused_plan
from attnmux.dispatch.planning.plan import add_plan, parse_request, plan_for, plans
from attnmux.dispatch.planning.record import recorders
from attnmux.problem import NO_EXTRAS, Extras

# Scalars are filed by their marshalled bytes, which is the fastest key that takes lists and tells True from 1. It
# refuses a 0-dim tensor, whose value may change. In this version of the format, equal values give equal bytes.
_WITHOUT_REFERENCES = 2


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    scalars: tuple[Any, ...],
    out: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    form: Form | None = None,
) -> Any:
    """`scalars` is a plain tuple in the order of `Scalars`. Only the two lengths have been checked.

    With a `form`, the three tensors and the output are laid out as that says. Such a call has only the arguments that
    flash-attn has: no mask, cache, `out` or `return_max_logit`.
    """
    if functional.scaled_dot_product_attention is not TORCH_SDPA and context_parallel.is_active():
        if form is not None:
            return on_views(form, (query, key, value), extras, scalars, max_seqlen_q, max_seqlen_k)
        if extras.seq_lens is not None or extras.cu_seqlens_q is not None:
            context_parallel.refuse("varlen_attention" if extras.seq_lens is None else "paged_attention")
        if fp8.is_operand(query):
            return _on_fp8(query, key, value, extras, Scalars(*scalars), out)
        return context_parallel.attend(query, key, value, extras, Scalars(*scalars), out)
    if (  # `must_use_op`, spelt out for its host time
        is_dynamo_compiling()
        or type(query) not in PLAIN
        or (type(key) not in PLAIN and not (key is None and form))
        or (type(value) not in PLAIN and not (value is None and form))
        or count_modes()
        or transforms_active()
        or forward_ad_state[DUAL_LEVEL] >= 0
        or is_jit_tracing()
        or not (out is None or type(out) in PLAIN)
    ):
        if form is not None:
            return on_views(form, (query, key, value), extras, scalars, max_seqlen_q, max_seqlen_k)
        return _through_op(query, key, value, extras, Scalars(*scalars), out, max_seqlen_q)

    if any_autocast():
        query, key, value, extras = cast_call(query, key, value, extras, out)
    if watches:
        check_watches()

    kind: Hashable
    tensors: Hashable
    inputs = query, key, value
    is_trained = (
        query.requires_grad or (key is not None and key.requires_grad) or (value is not None and value.requires_grad)
    ) and is_recording()
    try:
        if form is not None:
            tensors, queries, keys, query, key, value = form.read(query, key, value)
            if extras is not NO_EXTRAS:
                with_extras, queries, keys = kind_of(query, key, value, extras, None)
                tensors = tensors, with_extras
        elif extras is NO_EXTRAS:
            tensors, queries, keys = dense_kind(query, key, value)
        else:
            tensors, queries, keys = kind_of(query, key, value, extras, max_seqlen_q)
        kind = tensors, dumps(scalars, _WITHOUT_REFERENCES), is_trained, scoped_names() if open_scopes else None
        plan = plans.find(kind, queries, keys)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # a scalar is a tensor, or an argument is wrong
        kind = plan = None
    if plan is None:
        if kind is not None and (answer := declined.find(kind, queries, keys)):
            return answer
        if form is not None:
            if not keeps_form(inputs, extras):
                return on_views(form, inputs, extras, scalars, max_seqlen_q, max_seqlen_k)
            form.check(*inputs)
            query, key, value = form.views(*inputs)
        given = Scalars(*scalars)
        if fp8.is_operand(query) and not given.declines_math:
            return _on_fp8(query, key, value, extras, given, out, max_seqlen_q, max_seqlen_k)
        if _needs_op_after_all(query, key, value, extras, given):
            return _through_op(query, key, value, extras, given, out, max_seqlen_q)
        request, _ = parse_request(query, key, value, extras, given, None, max_seqlen_q)
        if given.declines_math and (answer := decline_kind(kind, request)):
            return answer
        plan = plan_for(request) if kind is None else add_plan(kind, request)

    call, needs_grad = plan.call, plan.needs_grad
    if out is not None:
        check_out(out, query, plan.outline.out_shape(query), needs_grad)
        check_writable(out, query, key, value, extras)
    if not plan.is_quiet or (mailboxes and has_mail()) or recorders or CHECK_VARIABLE in RAW_ENVIRONMENT:
        plan.start(query, key, value, extras, max_seqlen_q, max_seqlen_k)
    if out is None and not (call.dropout_p or call.return_lse):
        if not needs_grad:
            result = plan.kernels.forward(call, query, key, value, extras, None, False)[0]
            return result if form is None else form.output(result)
        if extras is NO_EXTRAS:
            return apply_attention((plan, False, form, query, key, value, extras), inputs[0], inputs[1], inputs[2])
    return _run(plan, query, key, value, extras, out, form, inputs)


def on_views(form: Form, inputs: Inputs, extras: Extras, scalars: tuple[Any, ...], *longest: Any) -> Any:
    """`attend` with a form, where aliases will not do."""
    form.check(*inputs)
    if any_autocast():
        inputs = cast_call(*inputs, extras, None)[:3]
    query, key, value = form.views(*inputs)
    if keeps_form(inputs, extras) and records_graph(query, key, value, extras):
        # Only a mode is watching. A checkpoint may recompute under one what ran under none, and both must save alike.
        options = parse(query, key, value, extras, Scalars(*scalars))[4]
        save_lists.extend_policies()
        return _run(OpPlan(options), query, key, value, extras, None, form, inputs)
    result = attend(query, key, value, extras, scalars, None, *longest)
    return (form.turn(result[0]), result[1]) if type(result) is tuple else form.turn(result)


def _on_fp8(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, scalars: Scalars, out: Tensor | None, *longest: Any
) -> Any:
    with without_autocast(query):
        call = fp8.check(query, key, value, extras, scalars, out)
        if call.is_eager and not context_parallel.is_active() and (plan := fused_plan(call)):
            plan.start(query, key, value, extras, *longest)
            return _run(*fused_arguments(plan, call, out))
        wide = fp8.widen(call)
        return wide.finish(attend(wide.query, wide.key, wide.value, wide.extras, (*wide.scalars,), None, *longest), out)


def _needs_op_after_all(query: Tensor, key: Tensor, value: Tensor, extras: Extras, scalars: Scalars) -> bool:
    """The rare reasons. Each is part of a call's kind, and such a call never gets a plan, so a hit need not ask."""
    if scalars.return_max_logit is not False:  # few kernels have it, and the op's backward is free to take any other
        return True
    # An optional tensor is a subclass, or a paged call needs the op's backward, which raises.
    return must_use_op(*extras) or (extras.seq_lens is not None and records_graph(query, key, value, extras))


def _run(
    plan: Any, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None,
    form: Form | None = None, inputs: tuple[Any, ...] = (),
) -> Any:  # fmt: skip
    """`plan` is a `Plan` or an `OpPlan`. With gradients it needs `inputs`, the three tensors as they came."""
    needs_grad, return_lse = plan.needs_grad, plan.options.return_lse
    if out is not None:  # autograd must learn of the write, in case it saved this tensor for some other backward
        torch.autograd.graph.increment_version(out)
    if needs_grad and extras is not NO_EXTRAS:
        extras = snapshot(query, extras)
    if plan.options.dropout_p:
        extras = extras._replace(rng_state=draw_state(query.device))
    stats: Any
    if not needs_grad:
        result, stats = plan.kernels.forward(plan.call, query, key, value, extras, out, return_lse)
        result = result if form is None else form.output(result)
    elif return_lse:
        result, stats = apply_attention((plan, True, form, query, key, value, extras), *inputs, *extras)
    else:
        return apply_attention((plan, False, form, query, key, value, extras), *inputs, *extras)
    if not return_lse:
        return result
    return result, stats.sum(-1) if extras.seq_lens is None else stats


def _through_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    scalars: Scalars,
    out: Tensor | None,
    max_seqlen_q: int | None,
) -> Any:
    if jagged.is_jagged(query) and extras.cu_seqlens_q is None and extras.seq_lens is None:
        packed = _through_op(*jagged.unpack(query, key, value, extras, out), scalars, None, None)
        return packed if isinstance(packed, Declined) else jagged.repack(query, packed)
    if fp8.is_operand(query) and not scalars.declines_math:
        return _on_fp8(query, key, value, extras, scalars, out, max_seqlen_q)
    query, key, value, extras, options, geometry = parse(query, key, value, extras, scalars, out)
    needs_grad = wants_gradient(query, key, value, extras)
    if scalars.declines_math and (answer := decline_traced(query, key, value, extras, options, geometry)):
        return answer
    if extras.seq_lens is None and any(map(sharded.is_dtensor, (query, key, value, out, *extras))):
        return sharded.attend(query, key, value, extras, options, out)
    if out is not None:
        check_out(out, query, geometry.out_shape, needs_grad)
    if extras.seq_lens is not None:
        result, lse = paged.forward(
            extras, options, query=query, key_cache=key, value_cache=value, max_seqlen_q=max_seqlen_q
        )
        results = [result, lse] if options.return_lse else [result]
    else:
        if options.dropout_p > 0:
            extras = extras._replace(rng_state=draw_state(query.device))
        results = attention.results_of(query, key, value, extras, options)
    if out is not None:
        results[0] = out.copy_(results[0])
    return tuple(results) if len(results) > 1 else results[0]
