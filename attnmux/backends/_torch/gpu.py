"""The `torch` backend on NVIDIA GPUs: the flash kernel where that is right, and otherwise the efficient one.

`cudnn` and `rocm` pass their kernels through `forward` and `backward`, which guard against overflow and huge scores.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from attnmux._private import no_autocast
from attnmux.backends import _device
from attnmux.backends._interface import Call, Gradients, Kernels, Saved
from attnmux.backends._layout import as_gradient
from attnmux.backends._math.attention import Math
from attnmux.backends._torch import efficient, flash, huge_scores, second_pass
from attnmux.backends._torch.operands import size_refusals, trimmed
from attnmux.backends._torch.overflow import Results, with_headroom
from attnmux.problem import MASKS, NO_EXTRAS, PLAIN, Extras, Problem

OPS = "flash_forward", "flash_backward", "efficient_forward", "efficient_backward"
LARGE_MASK = "needs attn_mask, with any causal or window limit written into it, below 2^31 elements"
_MOST_ELEMENTS = 2**31  # in a kernel's operand, or in the dS that it stores on the way to a mask's gradient


def _kernel_forward(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor | None, stats: bool
) -> Results:
    if mask is None and flash.serves(call, query, value, backward=False):
        return flash.forward(call, query, key, value, out, stats)
    return efficient.forward(call, query, key, value, mask, out, stats)


def forward(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    out: Tensor | None,
    stats: bool,
    kernel: Callable[..., Results] = _kernel_forward,
) -> Results:
    """Runs a borrowed kernel so that neither a huge score nor a huge V spoils the output."""
    own = second_pass.own_kernels(call, query, needs_grad=False) if mask is None else None
    with torch.no_grad(), no_autocast():
        if own is None:
            if kernel is _kernel_forward and flash.may_split_keys(query, key):
                kernel = efficient.forward
            return with_headroom(lambda value: kernel(call, query, key, value, mask, out, stats), value)
        result, row_stats = kernel(call, query, key, value, None, None, True)
        assert row_stats is not None
        return second_pass.mend_results(own, call, Saved(query, key, value, result, row_stats, NO_EXTRAS), out, stats)


def is_deterministic(call: Call) -> bool:
    return call.deterministic or torch.are_deterministic_algorithms_enabled()


def _suits_flash(call: Call, saved: Saved, grad_lse: Tensor | None) -> bool:
    plain = saved.extras.attn_mask is None and grad_lse is None and not is_deterministic(call)
    return plain and flash.serves(call, saved.query, saved.value, backward=True)


def kernel_backward(call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool) -> Gradients:
    """Right for rows with no huge score."""
    if _suits_flash(call, saved, grad_lse):
        return flash.backward(call, saved, grad_out)
    return efficient.backward(call, saved, grad_out, grad_lse, mask_grad, is_deterministic(call))


def _centred_backward(
    call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool
) -> Gradients:
    query, key, value, _, _, extras = saved
    # The flash kernel needs one head dim for all three.
    value_dim = huge_scores.centred_width(query.shape[3]) if _suits_flash(call, saved, grad_lse) else value.shape[3]
    call = replace(call, value_dim=value_dim, out_like_query=False)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Results:
        # The kernel that will run backward, since another may round the products differently.
        if _suits_flash(call, saved._replace(query=query, value=value), grad_lse):
            return flash.forward(call, query, key, value, None, True)
        return efficient.forward(call, query, key, value, extras.attn_mask, None, True)

    shift = efficient.bias_shift(call, query, key.shape[2], extras.attn_mask)
    wide = huge_scores.centred(attend, saved, call.scale, shift, value_dim)
    grads = kernel_backward(call, wide, huge_scores.widened(grad_out, value_dim), grad_lse, mask_grad)
    grad_query, grad_key, grad_value = map(as_gradient, map(trimmed, grads[:3], saved[:3]), saved[:3])
    return Gradients(grad_query, grad_key, grad_value, grads.attn_mask)


def math_backward(call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool) -> Gradients:
    query, key, value, out, stats, extras = saved
    fresh_out, fresh_stats = Math().forward(call, query, key, value, extras, out.new_empty(out.shape), True)
    assert fresh_stats is not None
    is_whole = huge_scores.is_whole(stats)
    saved = saved._replace(out=fresh_out.where(is_whole, out), stats=fresh_stats.where(is_whole, stats))
    return Math().backward(call, saved, grad_out, grad_lse, mask_grad, False)


def _can_be_centred(query: Tensor, key: Tensor, mask_grad: bool) -> bool:
    (batch, heads, queries, head_dim), keys = query.shape, key.shape[2]
    per_row = max(huge_scores.centred_width(head_dim) * max(queries, keys), queries * keys if mask_grad else 0)
    # In fp32 a product is a sum of three, which the efficient kernel's two passes add in different orders.
    return query.element_size() == 2 and batch * heads * per_row < _MOST_ELEMENTS


def backward(
    call: Call,
    saved: Saved,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    mask_grad: bool,
    kernel: Callable[..., Gradients] = kernel_backward,
) -> Gradients:
    """Gradients that are right at any size of score, by the cheapest means at hand."""
    own = second_pass.own_kernels(call, saved.query, needs_grad=True) if saved.extras.attn_mask is None else None
    with torch.no_grad(), no_autocast():
        if own is not None:
            grads = kernel(call, saved, grad_out, grad_lse, mask_grad)
            return second_pass.mend_gradients(own, call, saved, grad_out, grad_lse, grads)
        if _can_be_centred(saved.query, saved.key, mask_grad):
            return _centred_backward(call, saved, grad_out, grad_lse, mask_grad)
        return math_backward(call, saved, grad_out, grad_lse, mask_grad)


def own_backward(call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool) -> Gradients:
    """For what cuDNN's backward lacks, where the efficient kernel's would write out a band or a whole dS."""
    with torch.no_grad(), no_autocast():
        grads = second_pass.whole_backward(call, saved, grad_out, grad_lse, mask_grad)
    return backward(call, saved, grad_out, grad_lse, mask_grad) if grads is None else grads


class _Kernels(Kernels):
    supports = PLAIN | MASKS

    def limits(self, problem: Problem) -> list[str]:
        reasons = []
        if problem.dtype == torch.float64:
            reasons.append("needs float16, bfloat16 or float32 on a GPU, got float64")
        if problem.dtype == torch.bfloat16 and 0 < _device.compute_capability(problem.device) < 80:
            reasons.append("needs sm_80 or later for bfloat16")
        if (head_dim := max(problem.head_dim, problem.value_dim)) > 1024:
            reasons.append(f"needs head dims up to 1024 on a GPU, got {head_dim}")
        if problem.large_mask:
            reasons.append(LARGE_MASK)
        return reasons + size_refusals(problem)

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> Results:
        return forward(call, query, key, value, extras.attn_mask, out, stats)

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        return backward(call, saved, grad_out, grad_lse, mask_grad)


KERNELS = _Kernels()
