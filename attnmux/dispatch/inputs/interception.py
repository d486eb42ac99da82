"""Whether a call may go straight to a kernel, or something must see a registered op."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnmux._private import (
    DUAL_LEVEL,
    count_modes,
    forward_ad_state,
    is_jit_tracing,
    is_legacy_batched,
    transforms_active,
)
from attnmux.problem import Extras

# The tensor types whose memory a kernel may use directly. Any other must see the registered op.
PLAIN = frozenset({Tensor, torch.nn.Parameter})
PLAIN_OR_NONE = PLAIN | {type(None)}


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
    dual = forward_ad_state[DUAL_LEVEL] >= 0
    for tensor in tensors:
        if tensor is None:
            continue
        if is_legacy_batched(tensor) or (dual and forward_ad.unpack_dual(tensor).tangent is not None):
            return True
    return False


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


def wants_mask_gradient(extras: Extras, needs_grad: bool) -> bool:
    return needs_grad and extras.attn_mask is not None and extras.attn_mask.requires_grad
