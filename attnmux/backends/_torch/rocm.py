"""The `torch` backend on AMD GPUs: AMD's AOTriton inside torch, or its composable_kernel if torch prefers that.

Torch's flash and memory-efficient ops share those kernels, and read a window differently from NVIDIA's, so only the
second is used. Each guard comes from the source of torch's adapters or of AOTriton 0.11 to 0.13.
"""

import os
from collections.abc import Hashable

import torch
from torch import Tensor

from attnmux.backends import _device, _order, _selftest
from attnmux.backends._interface import Call, Gradients, Kernels, Saved
from attnmux.backends._torch import efficient, gpu, second_pass
from attnmux.backends._torch.operands import size_refusals
from attnmux.backends._torch.overflow import Results
from attnmux.problem import MASKS, Extras, Feature, Problem, band_features

_STABLE = "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"
_OPT_IN = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


def unavailable(architecture: str) -> list[str]:
    """The ops themselves skip the check by which torch's own call keeps off the experimental GPUs."""
    if architecture in _STABLE:
        return []
    if not architecture.startswith(("gfx11", "gfx12")):
        return [f"torch has no attention kernels for {architecture}"]
    return [] if os.environ.get(_OPT_IN) == "1" else [f"needs {_OPT_IN}=1 on {architecture}"]


def _unmasked_backward(
    call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool
) -> Gradients:
    return efficient.backward(call, saved, grad_out, None, False, deterministic=False)


class _Kernels(Kernels):
    supports = frozenset({Feature.BOOL_MASK, Feature.FLOAT_MASK, Feature.GRADIENTS, Feature.CAUSAL})

    def variant(self, problem: Problem) -> Hashable:
        # Torch drops AOTriton's error code, so a kernel that its build lacks would only leave the output unwritten.
        return _order.torch_prefers_ck(), problem.dtype, problem.head_dim, Feature.GRADIENTS in problem.features

    def limits(self, problem: Problem) -> list[str]:
        architecture, is_ck = _device.architecture(problem.device), _order.torch_prefers_ck()
        is_masked, is_trained = problem.is_masked, Feature.GRADIENTS in problem.features
        unmasked = problem._replace(features=problem.features - MASKS)
        widest, dims = 256 if is_ck or architecture.startswith("gfx11") else 512, (problem.head_dim, problem.value_dim)
        faults = {
            "needs float16, bfloat16 or float32 on a GPU, got float64": problem.dtype == torch.float64,
            "needs 16 bits and no mask while torch prefers CK": is_ck and (is_masked or problem.dtype == torch.float32),
            "flushes float16's subnormal numbers on gfx90a": (architecture, problem.dtype) == ("gfx90a", torch.float16),
            f"needs one head dim for query and value, up to {widest}, got {dims[0]} and {dims[1]}": (
                not dims[0] == dims[1] <= widest
            ),
            "needs a positive scale on ROCm": not problem.positive_scale,
            "needs equal lengths for causal attention on ROCm": Feature.CAUSAL in problem.features and problem.unequal,
            # AOTriton scales each part of a head dim apart, which defeats `huge_scores`. Only a second pass is left.
            "gives no gradients under a mask on ROCm": is_trained and is_masked,
            "needs ck or aotriton to guard its gradients on ROCm": is_trained and not second_pass.is_possible(unmasked),
            "needs attn_mask, with any causal limit written into it, below 2^31 elements": problem.large_mask,
        }
        return [reason for reason, applies in faults.items() if applies] + size_refusals(problem)

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> Results:
        return gpu.forward(call, query, key, value, extras.attn_mask, out, stats, efficient.forward)

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        query = saved.query
        own = second_pass.own_kernels(call, query, needs_grad=True)
        # Torch's kernels may add with atomics, and take no wider V to carry the LSE's gradient.
        if own is not None and grad_lse is None and not gpu.is_deterministic(call):
            return gpu.backward(call, saved, grad_out, None, False, _unmasked_backward)
        dense = Problem(query.device, query.dtype, query.shape[3], call.value_dim)
        dense = dense.needing(Feature.GRADIENTS, *band_features(call.left, call.right, call.bottom_right))
        if own is not None and _selftest.passes(own, dense):
            return own.backward(call, saved, grad_out, grad_lse, False, False)
        return gpu.math_backward(call, saved, grad_out, grad_lse, False)


KERNELS = _Kernels()
