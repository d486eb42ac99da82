"""The `cudnn` backend: the cuDNN inside torch, kept away from the inputs that it gets wrong."""

from collections.abc import Hashable

import torch
from torch import Tensor

from attnmux._private import lacking
from attnmux.backends import _device
from attnmux.backends._interface import Backend, Call, Gradients, Kernels, Saved
from attnmux.backends._torch import cudnn_biased, cudnn_ops, gpu
from attnmux.backends._torch.operands import ALIGNMENT, as_output, size_refusals, stats_from_lse
from attnmux.problem import HALF_DTYPES, Extras, Feature, Problem

_OLDEST_VERSION = 91501  # the first that torch itself prefers to its other kernels


def _version_refusals() -> list[str]:
    try:
        version = torch.backends.cudnn.version()
    except RuntimeError as error:  # the library found at run time is not the one that torch was built for
        return [f"torch cannot use its cuDNN: {error}"]
    if version is None:
        return ["torch was built without cuDNN"]
    if version < _OLDEST_VERSION:
        return [f"needs cuDNN {version_name(_OLDEST_VERSION)} or later, got {version_name(version)}"]
    return []


def version_name(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def version_in_words() -> str | None:
    try:
        version = torch.backends.cudnn.version() if torch.version.cuda else None
    except RuntimeError as error:
        return f"unusable ({error})"
    return version_name(version) if version else None


def _head_dim_refusals(problem: Problem) -> list[str]:
    """Torch's own limits, which its ops do not check. A refused plan leaves a null pointer in their cache."""
    capability, dims = _device.compute_capability(problem.device), (problem.head_dim, problem.value_dim)
    widest, has_latent_dims = 256 if capability == 90 else 128, capability // 10 == 10
    is_aligned = dims[0] % ALIGNMENT == dims[1] % ALIGNMENT == 0
    if (is_aligned and max(dims) <= widest) or (has_latent_dims and dims == cudnn_ops.LATENT_DIMS):
        return []
    allowed = f"multiples of 8 up to {widest}" + ", or 192 and 128" * has_latent_dims
    return [f"needs head dims that are {allowed}, got {dims[0]} and {dims[1]}"]


def _takes_backward(call: Call, saved: Saved, grad_lse: Tensor | None) -> bool:
    queries, keys = saved.query.shape[2], saved.key.shape[2]
    # cuDNN scores the padding of its last key tile as 0, which overflows to NaN when the real scores are far below.
    is_safe = keys % cudnn_ops.KEY_TILE == 0 or (call.right == 0 and queries == keys)
    return is_safe and cudnn_ops.has_backward(call, saved, grad_lse)


def _kernel_forward(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: None, out: Tensor | None, stats: bool
) -> tuple[Tensor, Tensor | None]:
    result, lse = cudnn_ops.forward(query, key, value, None, call.right == 0, call.scale, stats)
    return as_output(call, result, query, out), stats_from_lse(lse.squeeze(-1)) if stats else None


def _kernel_backward(call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool) -> Gradients:
    return cudnn_ops.backward(call, saved, grad_out, saved.stats.sum(-1, keepdim=True), None)


class Cudnn(Backend):
    name = "cudnn"
    supports = frozenset({Feature.GRADIENTS, Feature.CAUSAL})
    compiles_each_shape = True

    def __init__(self) -> None:
        self._biased = cudnn_biased.Biased(self)

    def kernels(self, problem: Problem) -> Kernels:
        return self if cudnn_biased.FEATURES.isdisjoint(problem.features) else self._biased

    def variant(self, problem: Problem) -> Hashable:
        """cuDNN has other kernels for wide heads, and for unequal ones."""
        return None if problem.head_dim == problem.value_dim <= 128 else (problem.head_dim, problem.value_dim)

    def unavailable(self, device: torch.device) -> list[str]:
        if _device.compute_capability(device) < 80:
            return [f"needs an NVIDIA GPU from sm_80 on, got {_device.architecture(device)}"]
        return _version_refusals() + lacking("sdpa_cudnn", "sdpa_cudnn_backward", *gpu.OPS)

    def limits(self, problem: Problem) -> list[str]:
        reasons = []
        if problem.dtype not in HALF_DTYPES:
            reasons.append(f"needs bfloat16 or float16, got {str(problem.dtype).removeprefix('torch.')}")
        reasons += _head_dim_refusals(problem)
        if not problem.positive_scale:
            reasons.append("needs a positive scale")
        if problem.single:
            reasons.append("needs more than one query and more than one key")
        return reasons + size_refusals(problem)

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        return gpu.forward(call, query, key, value, None, out, stats, _kernel_forward)

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        if _takes_backward(call, saved, grad_lse):
            return gpu.backward(call, saved, grad_out, None, False, _kernel_backward)
        if saved.query.shape[3] != call.value_dim:  # which the flash kernel lacks too
            return gpu.own_backward(call, saved, grad_out, grad_lse, False)
        return gpu.backward(call, saved, grad_out, grad_lse, False)
