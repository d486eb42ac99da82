"""Whether a call may go straight to a kernel, or something must see a registered op."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnmux._private import (
    DUAL_LEVEL,
    count_modes,
    forward_ad_state,
    is_fake,
    is_jit_tracing,
    is_legacy_batched,
    transform_stack,
    transforms_active,
)
from attnmux.problem import Extras

# The tensor types whose memory a kernel may use directly. Any other must see the registered op.
PLAIN = frozenset({Tensor, torch.nn.Parameter})
PLAIN_OR_NONE = PLAIN | {type(None)}

# Once a trace has met a tangent, its graph may run as it is, inside a dual level that Python does not know of.
_graphs_have_tangents = False


def must_use_op(*tensors: Any) -> bool:
    """Whether something traces or intercepts the ops on these tensors, so that it must see a registered one."""
    return (
        torch.compiler.is_dynamo_compiling()
        or not PLAIN_OR_NONE.issuperset(map(type, tensors))
        or count_modes() > 0
        or transforms_active()
        or forward_ad_state[DUAL_LEVEL] >= 0
        or is_jit_tracing()
    )


def is_transformed(*tensors: Any) -> bool:
    """Whether torch.func, forward-mode AD or batched gradients must see through what is done with these tensors."""
    if transforms_active():
        return True
    return any(tensor is not None and is_legacy_batched(tensor) for tensor in tensors) or has_tangent(*tensors)


def unpack_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """A traced graph enters torch's one dual level without telling Python, so that level is named."""
    return forward_ad.unpack_dual(tensor, level=0)


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    return forward_ad.make_dual(primal, tangent, level=0)


def has_tangent(*tensors: Any) -> bool:
    """For an op's autograd kernel, where it answers for the transform whose turn it is."""
    global _graphs_have_tangents
    is_traced = type(tensors[0]) not in PLAIN and is_fake(tensors[0])
    found = (forward_ad_state[DUAL_LEVEL] >= 0 or transforms_active() or is_traced or _graphs_have_tangents) and any(
        tensor is not None and tensor.is_floating_point() and unpack_dual(tensor)[1] is not None for tensor in tensors
    )
    _graphs_have_tangents |= found and is_traced
    return found


def may_have_tangent(*tensors: Any) -> bool:
    """For any other place. Under torch.func, the tangents of an outer transform cannot be seen."""
    if not transforms_active():
        return has_tangent(*tensors)
    return forward_ad_state[DUAL_LEVEL] >= 0 or any(each.key().name == "Jvp" for each in transform_stack() or ())


def is_recording() -> bool:
    """Whether autograd records a graph. In inference mode, even `enable_grad` does not make it."""
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def wants_gradient(query: Tensor, key: Tensor, value: Tensor, extras: Extras) -> bool:
    mask, slopes = extras.attn_mask, extras.alibi_slopes
    wants = query.requires_grad or key.requires_grad or value.requires_grad or (mask is not None and mask.requires_grad)
    if not (slopes is extras.sinks is extras.k_scale is extras.v_scale is None):
        if slopes is not None and slopes.requires_grad and extras.seq_lens is None and torch.is_grad_enabled():
            raise ValueError(
                "alibi_slopes takes no gradient, but it requires one; detach it, or put the bias in attn_mask"
            )
        for tensor in (slopes, extras.sinks, extras.k_scale, extras.v_scale):
            wants = wants or (tensor is not None and tensor.requires_grad)
    return wants and torch.is_grad_enabled()


def records_graph(query: Tensor, key: Tensor, value: Tensor, extras: Extras) -> bool:
    return wants_gradient(query, key, value, extras) and is_recording()


def wants_mask_gradient(extras: Extras, needs_grad: bool) -> bool:
    return needs_grad and extras.attn_mask is not None and extras.attn_mask.requires_grad
