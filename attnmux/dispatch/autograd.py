"""Derivatives: the autograd node of an attention call, and the registered ops' rules for autograd and vmap."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from attnmux.backends._index_errors import mailboxes, raise_pending
from attnmux.backends._interface import Saved
from attnmux.dispatch import context_parallel, flops, ops, save_lists
from attnmux.dispatch.isolation import isolated
from attnmux.dispatch.plan import transformable_forward
from attnmux.dispatch.snapshot import snapshot
from attnmux.problem import NO_EXTRAS, Extras, Options


def wants_gradient(query: Tensor, key: Tensor, value: Tensor, extras: Extras) -> bool:
    if not torch.is_grad_enabled():
        return False
    if extras.alibi_slopes is not None and extras.alibi_slopes.requires_grad:
        raise ValueError("alibi_slopes takes no gradient, but it requires one; detach it, or put the bias in attn_mask")
    if query.requires_grad or key.requires_grad or value.requires_grad:
        return True
    mask, sinks = extras.attn_mask, extras.sinks
    return (mask is not None and mask.requires_grad) or (sinks is not None and sinks.requires_grad)


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether torch.func, forward-mode AD or batched gradients must see through what is done with these tensors."""
    if torch._C._are_functorch_transforms_active():
        return True
    dual = forward_ad._current_level >= 0
    for tensor in tensors:
        if tensor is None:
            continue
        if is_legacy_batchedtensor(tensor) or (dual and forward_ad.unpack_dual(tensor).tangent is not None):
            return True
    return False


def _recomputed_gradients(
    saved: Saved, options: Options, grad_out: Tensor, grad_stats: Tensor | None, needed: tuple[bool, ...]
) -> list[Tensor | None]:
    """Gradients by autograd through a second, transformable forward pass."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of each input keeps their gradients apart when one tensor was passed twice.
        inputs: list[Any] = [
            None if tensor is None else tensor.view_as(tensor) for tensor in (*saved[:3], *saved.extras)
        ]
        attend = functools.partial(transformable_forward, options=options, counted=False)
        out, stats = isolated(attend, inputs[0], inputs[1], inputs[2], Extras(*inputs[3:]))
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
    """Returns the output, and the row statistics too if `with_stats`. The extras are passed all or not at all.

    `plan` is a `Plan` or an `_OpPlan`. Of the statistics, the offset counts as a constant, so the log-sum
    carries the whole gradient of the LSE.
    """

    @staticmethod
    def forward(ctx: Any, plan: Any, with_stats: bool, query: Tensor, key: Tensor, value: Tensor, *extras: Any) -> Any:
        given = Extras(*extras) if extras else NO_EXTRAS
        if type(plan) is _OpPlan:
            with torch._C._AutoDispatchBelowAutograd():
                if save_lists.compiler_replays_draws():
                    out, stats = ops.call_forward(query, key, value, given, plan.options, True)
                else:
                    *_, out, stats, extras = ops.call_forward_for_backward(query, key, value, given, plan.options)
        else:
            out, stats = plan.kernels.forward(plan.call, query, key, value, given, None, True)
        ctx.save_for_backward(query, key, value, out, stats, *extras)
        ctx.plan = plan
        if with_stats:
            ctx.set_materialize_grads(False)
            return out, stats
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_stats: Tensor | None = None) -> Any:  # type: ignore[override]
        query, key, value, out, stats, *extras = ctx.saved_tensors
        saved = Saved(query, key, value, out, stats, Extras(*extras) if extras else NO_EXTRAS)
        plan = ctx.plan
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        compiling = torch.compiler.is_dynamo_compiling()
        if not compiling and (torch.is_grad_enabled() or is_transformed(grad_out, grad_stats)):
            needed = ctx.needs_input_grad[2:]
            return None, None, *_recomputed_gradients(saved, plan.options, grad_out, grad_stats, needed)

        grad_lse = None if grad_stats is None else grad_stats[..., 1]
        mask_grad, sinks_grad = (ctx.needs_input_grad[5], ctx.needs_input_grad[7]) if extras else (False, False)
        if compiling or type(plan) is _OpPlan or type(grad_out) is not Tensor or torch._C._len_torch_dispatch_stack():
            grads = ops.call_backward(saved, plan.options, grad_out, grad_lse, mask_grad, sinks_grad)
        else:
            grads = plan.kernels.backward(plan.call, saved, grad_out, grad_lse, mask_grad, sinks_grad)
        if extras:
            return None, None, grads.query, grads.key, grads.value, grads.attn_mask, None, grads.sinks, None, None, None
        return None, None, grads.query, grads.key, grads.value


# `Function.apply` is a Python wrapper for torch.func transforms, which never reach this node.
apply_attention: Callable[..., Any] = super(torch.autograd.Function, Attention).apply  # type: ignore[misc]


@dataclass(slots=True)
class _OpPlan:
    """Stands in for a plan, and leaves the planning to the registered ops."""

    options: Options


def _transformed_op(*args: Any) -> tuple[Tensor, Tensor]:
    query, key, value, extras, options = ops.split_forward_args(args)
    if mailboxes and not is_fake(query):
        raise_pending(query.device)
    context_parallel.refuse("attnmux::forward")
    if torch.is_grad_enabled():
        extras = snapshot(query, extras)
    out, stats = isolated(functools.partial(transformable_forward, options=options), query, key, value, extras)
    return out, ops.with_state_if_asked(stats, args)


def _forward_op_autograd(*args: Any) -> Any:
    # Written by hand: the kernel that `register_autograd` makes drops forward-mode tangents without a word.
    query, key, value, extras, options = ops.split_forward_args(args)
    if is_transformed(query, key, value, *extras):
        return _transformed_op(*args)
    flops.add_formulas()
    save_lists.extend_policies()
    if wants_gradient(query, key, value, extras):
        out, stats = apply_attention(_OpPlan(options), True, query, key, value, *snapshot(query, extras))
        return out, ops.with_state_if_asked(stats, args)
    with torch._C._AutoDispatchBelowAutograd():
        return ops.forward(*args)


def _refuse_double_backward(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(
        "attnmux::backward is not differentiable; for second derivatives, call attnmux.scaled_dot_product_attention "
        "outside torch.compile and pass create_graph=True to autograd"
    )


ops.library.impl("forward", _forward_op_autograd, "Autograd")
ops.library.impl("forward", _transformed_op, "FuncTorchBatchedDecomposition")
torch.library.register_autograd("attnmux::backward", _refuse_double_backward, lib=ops.library)
