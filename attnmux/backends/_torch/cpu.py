"""The `torch` backend: torch's fused kernels, kept away from the inputs that they get wrong. This is the CPU side."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux._private import cpu_backward, cpu_forward, lacking
from attnmux.backends import _device
from attnmux.backends._interface import Backend, Call, Gradients, Kernels, Saved
from attnmux.backends._layout import as_gradient
from attnmux.backends._math.attention import LSE_LIMIT, Math
from attnmux.backends._torch import gpu, rocm
from attnmux.backends._torch.operands import stats_from_lse
from attnmux.backends._torch.overflow import with_headroom
from attnmux.problem import DTYPES, Extras, Feature, Problem

# With fewer keys than a vector holds, the kernel turns a row of NaN scores into zeros, unless it is given a bias.
_VECTOR_WIDTH = 16
_ZERO_BIAS = {dtype: torch.zeros(1, 1, dtype=dtype, device="cpu") for dtype in DTYPES}


def _readable(tensor: Tensor) -> Tensor:
    """The kernel hands rows to BLAS unchecked: their elements must be adjacent, and rows must not overlap."""
    strides = tensor.stride()
    return tensor if strides[3] == 1 and strides[2] >= tensor.shape[3] else tensor.contiguous()


def _kernel_forward(call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if key.shape[2] < _VECTOR_WIDTH:
        return cpu_forward(query, key, value, 0.0, call.right == 0, attn_mask=_ZERO_BIAS[query.dtype], scale=call.scale)
    return cpu_forward(query, key, value, 0.0, call.right == 0, scale=call.scale)


def _without_overflow(call: Call, query: Tensor, key: Tensor, value: Tensor, result: Tensor) -> Tensor:
    """Computes again what is not finite. Every other element keeps its bits."""
    if all(map(math.isfinite, result.aminmax())):
        return result
    redone, _ = with_headroom(lambda value: _kernel_forward(call, query, key, _readable(value)), value)
    return result.where(result.isfinite(), redone)


def _kernel_backward(call: Call, saved: Saved, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> list[Tensor]:
    query, key, value, out, _, _ = saved
    if query.element_size() == 2:
        # In 16 bits the kernel rounds its running sums, which spoils gradients whose parts cancel.
        grad_out, query, key, value, out = grad_out.float(), query.float(), key.float(), value.float(), out.float()
    if grad_lse is not None:
        # The kernel takes no LSE gradient. One more column subtracts it from rowsum(dO * O), and does nothing else.
        grad_out, out = torch.cat((grad_out, grad_lse.unsqueeze(-1)), -1), pad(out, (0, 1), value=-1.0)
        query, key, value = (pad(tensor, (0, 1)) for tensor in (query, key, value))
    tensors = [each if each.is_contiguous() else _readable(each) for each in (grad_out, query, key, value, out)]
    grads = cpu_backward(*tensors, lse, 0.0, call.right == 0, scale=call.scale)
    return grads if grad_lse is None else [grad[..., :-1] for grad in grads]


def _mend_gradients(
    call: Call, saved: Saved, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, grads: list[Tensor]
) -> list[Tensor]:
    """Replaces the gradients of rows with huge scores or an overflow, and of their key heads. No other bit changes."""
    is_small, is_finite = (lse.abs() < LSE_LIMIT[saved.query.dtype]).unsqueeze(-1), grads[0].isfinite()
    heads = (is_small & is_finite).reshape(*saved.key.shape[:2], -1, 1).all(2, keepdim=True)
    if heads.all():
        return grads
    grad_query = grads[0]
    if (is_small & ~is_finite).any():
        # A weight of 0 does not cancel a hidden key's dO . V once that overflows. A power of two in dO changes no bit.
        sizes = torch.linalg.vector_norm(grad_out, 1, -1, keepdim=True, dtype=lse.dtype)
        factor = torch.ldexp(torch.full_like(sizes, 0.25), -sizes.frexp().exponent.clamp_(min=-2))
        small_grad_lse = None if grad_lse is None else grad_lse * factor.squeeze(-1)
        redone = _kernel_backward(call, saved, lse, grad_out * factor, small_grad_lse)[0] / factor
        grad_query = grad_query.where(is_finite, redone)
    second = Math().backward(call, saved, grad_out, grad_lse, False, False)
    return [
        grad_query.where(is_small, second.query),
        grads[1].where(heads, second.key),
        grads[2].where(heads, second.value),
    ]


class Torch(Backend):
    name = "torch"
    supports = frozenset({Feature.GRADIENTS, Feature.CAUSAL})

    def unavailable(self, device: torch.device) -> list[str]:
        if device.type == "cpu":
            return lacking("cpu_forward", "cpu_backward")
        if _device.compute_capability(device) >= 70:
            return lacking(*gpu.OPS)
        if (architecture := _device.architecture(device)).startswith("gfx"):
            return rocm.unavailable(architecture) + lacking("efficient_forward", "efficient_backward")
        return [f"needs a CPU, an AMD GPU or an NVIDIA GPU from sm_70 on, got {architecture}"]

    def kernels(self, problem: Problem) -> Kernels:
        if problem.device.type == "cpu":
            return self
        return rocm.KERNELS if _device.architecture(problem.device).startswith("gfx") else gpu.KERNELS

    def limits(self, problem: Problem) -> list[str]:
        reasons = []
        if problem.head_dim != problem.value_dim and not problem.empty:
            reasons.append(f"needs one head dim for query and value, got {problem.head_dim} and {problem.value_dim}")
        if Feature.CAUSAL in problem.features and not problem.positive_scale:
            reasons.append("gives NaN for causal attention with a scale that is not positive")
        return reasons

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        given_query = query
        if call.return_lse and query.element_size() == 2:
            # In 16 bits the kernel takes a coarse exponential, which is good for the output but not for the LSE.
            out = call.new_output(query) if out is None else out
            query, key, value = query.float(), key.float(), value.float()
        if not (query.is_contiguous() and key.is_contiguous() and value.is_contiguous()):
            query, key, value = _readable(query), _readable(key), _readable(value)
        result, lse = _kernel_forward(call, query, key, value)
        if not math.isfinite(result.sum().item()):
            result = _without_overflow(call, query, key, value, result)
        if out is not None:
            result = out.copy_(result)
        elif not call.is_laid_out(result, given_query):
            result = call.new_output(given_query).copy_(result)
        return result, stats_from_lse(lse) if stats else None

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        lse = saved.stats.sum(-1)
        grads = _kernel_backward(call, saved, lse, grad_out, grad_lse)
        is_small = torch.linalg.vector_norm(lse, torch.inf).item() < LSE_LIMIT[saved.query.dtype]
        if not (is_small and math.isfinite(grads[0].sum().item())):
            grads = _mend_gradients(call, saved, lse, grad_out, grad_lse, grads)
        return Gradients(*map(as_gradient, grads, saved[:3]))
