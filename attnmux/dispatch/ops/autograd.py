"""Derivatives: the autograd node of an attention call, and the forward op's rule for autograd."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnmux._private import below_autograd, count_modes, is_fake, transforms_active
from attnmux.backends._index_errors import raise_pending
from attnmux.backends._interface import Saved
from attnmux.dispatch.inputs import context_parallel
from attnmux.dispatch.inputs.form import Form
from attnmux.dispatch.inputs.interception import has_tangent, is_transformed, wants_gradient
from attnmux.dispatch.inputs.shapes import check_rng_state
from attnmux.dispatch.ops import attention, save_lists
from attnmux.dispatch.ops.isolation import isolated
from attnmux.dispatch.ops.library import library
from attnmux.dispatch.ops.snapshot import snapshot
from attnmux.dispatch.ops.transforms import jvp, reverse, vmap
from attnmux.dispatch.planning.transformed import has_jvp_kernel, tangent_features, transformable_forward
from attnmux.problem import NO_EXTRAS, Extras, Feature, Options


def _recomputed_gradients(
    saved: Saved, options: Options, form: Form | None, grad_out: Tensor, grad_stats: Tensor | None,
    needed: tuple[bool, ...],
) -> list[Tensor | None]:  # fmt: skip
    """Gradients by autograd through a second, transformable forward pass."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of each input keeps their gradients apart when one tensor was passed twice.
        tensors: tuple[Any, ...] = (*saved[:3], *saved.extras)
        inputs: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        attend = functools.partial(transformable_forward, options=options, counted=False)
        query, key, value = inputs[:3] if form is None else form.views(*inputs[:3])
        out, stats = isolated(attend, query, key, value, Extras(*inputs[3:]))
        out = out if form is None else form.turn(out)
    pairs = [(y, grad) for y, grad in ((out, grad_out), (stats, grad_stats)) if grad is not None and y.requires_grad]
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=False) if need]
    if pairs:
        outputs, grad_outputs = zip(*pairs, strict=True)
        grads = torch.autograd.grad(outputs, wanted, grad_outputs, create_graph=create_graph, materialize_grads=True)
    else:
        grads = tuple(torch.zeros_like(tensor) for tensor in wanted)
    remaining = iter(grads)
    return [next(remaining) if need else None for need in needed]


class Attention(torch.autograd.Function):
    """Returns the output, and the row statistics too if `with_stats`.

    `call` is for the kernels, and autograd does not look into it. Its plan is a `Plan` or an `OpPlan`. `inputs` is for
    autograd: the three tensors as they came, in the call's form if it has one, and then all the extras or none.

    Of the statistics, the offset counts as a constant, so the log-sum carries the whole gradient of the LSE.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Any) -> Any:
        plan, with_stats, form, query, key, value, extras = call
        if type(plan) is OpPlan:
            with below_autograd():
                if save_lists.compiler_replays_draws():
                    out, stats = attention.call_forward(query, key, value, extras, plan.options, True)
                else:
                    *_, out, stats, kept = attention.call_forward_for_backward(query, key, value, extras, plan.options)
                    inputs = *inputs[:3], *kept
            if form is not None:  # autograd forbids writes to a view that a node returns
                out = form.turn(out).detach()
        else:
            out, stats = plan.kernels.forward(plan.call, query, key, value, extras, None, True)
            if form is not None:
                out = form.output(out)
        ctx.save_for_backward(out, stats, *inputs)
        ctx.plan, ctx.form = plan, form
        if with_stats:
            ctx.set_materialize_grads(False)
            return out, stats
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_stats: Tensor | None = None) -> Any:  # type: ignore[override]
        out, stats, query, key, value, *extras = ctx.saved_tensors
        saved = Saved._make((query, key, value, out, stats, Extras(*extras) if extras else NO_EXTRAS))
        plan, form = ctx.plan, ctx.form
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        compiling = torch.compiler.is_dynamo_compiling()
        if not compiling and (torch.is_grad_enabled() or is_transformed(grad_out, grad_stats)):
            needed = ctx.needs_input_grad[1:]
            return None, *_recomputed_gradients(saved, plan.options, form, grad_out, grad_stats, needed)

        if form is not None:
            saved = Saved._make((*form.views(query, key, value), form.turn(out), stats, saved.extras))
            grad_out = form.turn(grad_out)
        grad_lse = None if grad_stats is None else grad_stats[..., 1]
        wanted = Extras(*ctx.needs_input_grad[-len(extras) :]) if extras else NO_EXTRAS
        mask_grad, sinks_grad = bool(wanted.attn_mask), bool(wanted.sinks)
        if compiling or type(plan) is OpPlan or type(grad_out) is not Tensor or count_modes():
            grads = attention.call_backward(saved, plan.options, grad_out, grad_lse, mask_grad, sinks_grad)
        elif value is None and not (mask_grad or sinks_grad):  # the kernels fill a stack's gradient in place
            of_inputs, into = form.new_gradients(saved.query, query if key is None else key)
            plan.kernels.backward_into(into, plan.call, saved, grad_out, grad_lse)
            return None, *of_inputs, *NO_EXTRAS[: len(extras)]
        else:
            grads = plan.kernels.backward(plan.call, saved, grad_out, grad_lse, mask_grad, sinks_grad)
        of_extras = Extras(attn_mask=grads.attn_mask, sinks=grads.sinks) if extras else ()
        if form is not None:
            return None, *form.gather(grads), *of_extras
        return None, grads.query, grads.key, grads.value, *of_extras


# `Function.apply` is a Python wrapper for torch.func transforms, which never reach this node.
apply_attention: Callable[..., Any] = super(torch.autograd.Function, Attention).apply  # type: ignore[misc]


@dataclass(slots=True)
class OpPlan:
    """Stands in for a plan, and leaves the planning to the registered ops."""

    options: Options
    needs_grad = True


def _through_math(
    extras: Extras, options: Options, query: Tensor, key: Tensor, value: Tensor, features: tuple[Feature, ...]
) -> tuple[Tensor, Tensor]:
    check_rng_state(extras.rng_state, options.dropout_p, query.device)
    if not is_fake(query):
        raise_pending(query.device)
    context_parallel.refuse("attnmux::forward")
    copies = snapshot(query, extras) if torch.is_grad_enabled() else extras
    attend = functools.partial(transformable_forward, options=options, features=features)
    return isolated(attend, query, key, value, copies)


@attention.forward.by_name
def _with_derivatives(
    extras: Extras, options: Options, query: Tensor, key: Tensor, value: Tensor, return_state: bool
) -> tuple[Tensor, Tensor] | None:
    """Forward's results, unless no derivative is wanted. Under torch.func, each transform comes here in turn."""
    if has_tangent(query, key, value, *extras):
        if has_jvp_kernel(extras, options):
            return jvp.dual_forward(query, key, value, options)
        out, stats = _through_math(extras, options, query, key, value, tangent_features(extras, options))
    elif transforms_active():
        if not wants_gradient(query, key, value, extras):
            return None
        out, stats = reverse.forward(query, key, value, snapshot(query, extras), options)
    elif is_transformed(query, key, value, *extras):  # by the vmap that batched gradients use
        out, stats = _through_math(extras, options, query, key, value, (Feature.TRANSFORMS,))
    else:
        save_lists.extend_policies()
        if not wants_gradient(query, key, value, extras):
            return None
        copies = snapshot(query, extras)
        call = OpPlan(options), True, None, query, key, value, copies
        out, stats = apply_attention(call, query, key, value, *copies)
    return out, attention.with_state(stats, extras, return_state)


def _forward_op_autograd(*args: Any) -> Any:
    # Written by hand: the kernel that `register_autograd` makes drops forward-mode tangents without a word.
    if (results := _with_derivatives(*args)) is not None:
        return results
    with below_autograd():
        return attention.forward.call_packed(args)


library.impl("forward", _forward_op_autograd, "Autograd")
vmap.register(attention.forward, attention.backward, jvp.op)
