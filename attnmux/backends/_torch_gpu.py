"""The `torch` backend on NVIDIA GPUs: the flash kernel where that is right, and otherwise the efficient one."""

import torch
from torch import Tensor

from attnmux.backends import _native, _torch_efficient, _torch_flash
from attnmux.backends._interface import Call, Gradients, Saved, refuse_extras
from attnmux.backends._math import Math
from attnmux.backends._operands import size_refusals
from attnmux.problem import Problem

_MOST_SCORES = 2**31  # for which the efficient kernel may store dS, on the way to a mask's gradient


def unavailable(device: torch.device) -> list[str]:
    fits = _native.compute_capability(device) >= 70
    return [] if fits else [f"needs a CPU or an NVIDIA GPU from sm_70 on, got {_native.architecture(device)}"]


def refusals(problem: Problem) -> list[str]:
    reasons = unavailable(problem.device)
    if problem.dtype == torch.float64:
        reasons.append("needs float16, bfloat16 or float32 on a GPU, got float64")
    if problem.dtype == torch.bfloat16 and 0 < _native.compute_capability(problem.device) < 80:
        reasons.append("needs sm_80 or later for bfloat16")
    if (head_dim := max(problem.head_dim, problem.value_dim)) > 1024:
        reasons.append(f"needs head dims up to 1024 on a GPU, got {head_dim}")
    if problem.large_mask:
        reasons.append("needs attn_mask, with any causal or window limit written into it, below 2^31 elements")
    return reasons + size_refusals(problem) + refuse_extras(problem._replace(mask_dtype=None))


def forward(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor | None, stats: bool
) -> tuple[Tensor, Tensor | None]:
    with torch.no_grad():
        if mask is None and _torch_flash.serves(call, query, value, backward=False):
            return _torch_flash.forward(call, query, key, value, out, stats)
        return _torch_efficient.forward(call, query, key, value, mask, out, stats)


def is_deterministic(call: Call) -> bool:
    return call.deterministic or torch.are_deterministic_algorithms_enabled()


def backward(call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool) -> Gradients:
    query, key, value, _, _, extras = saved
    deterministic = is_deterministic(call)
    plain = extras.attn_mask is None and grad_lse is None and not deterministic
    with torch.no_grad():
        if plain and _torch_flash.serves(call, query, value, backward=True):
            return _torch_flash.backward(call, saved, grad_out)
        if mask_grad and query.shape[:3].numel() * key.shape[2] >= _MOST_SCORES:
            return Math().backward(call, saved, grad_out, grad_lse, mask_grad, False)
        return _torch_efficient.backward(call, saved, grad_out, grad_lse, mask_grad, deterministic)
