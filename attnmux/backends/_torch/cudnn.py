"""The `cudnn` backend: the cuDNN inside torch, kept away from the inputs that it gets wrong."""

import torch
from torch import Tensor

from attnmux._private import lacking, sdpa_cudnn, sdpa_cudnn_backward
from attnmux.backends import _device
from attnmux.backends._interface import Backend, Call, Gradients, Saved
from attnmux.backends._layout import as_gradient, real_dense_strides
from attnmux.backends._torch import gpu
from attnmux.backends._torch.operands import (
    ALIGNMENT,
    addressable,
    as_output,
    size_refusals,
    stats_from_lse,
    with_strides,
)
from attnmux.problem import HALF_DTYPES, Extras, Feature, Problem

_OLDEST_VERSION = 91501  # the first that torch itself prefers to its other kernels
_KEY_TILE = 128
# Torch caches cuDNN's plans under a key that leaves out the strides of O and dO, so a plan made for another caller can
# misread ours. The key is compared by bytes, so this zero keeps our plans apart.
_NO_DROPOUT = -0.0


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


def _backward_is_safe(call: Call, queries: int, keys: int) -> bool:
    """cuDNN scores the padding of its last key tile as 0, which overflows to NaN when the real scores are far below."""
    return keys % _KEY_TILE == 0 or (call.right == 0 and queries == keys)


def _kernel_forward(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: None, out: Tensor | None, stats: bool
) -> tuple[Tensor, Tensor | None]:
    result, lse, *_ = sdpa_cudnn(
        *map(addressable, (query, key, value)), mask, stats, _NO_DROPOUT, call.right == 0, scale=call.scale
    )
    return as_output(call, result, query, out), stats_from_lse(lse.view(query.shape[:3])) if stats else None


def _kernel_backward(call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool) -> Gradients:
    queries, keys = saved.query.shape[2], saved.key.shape[2]
    if grad_lse is not None or gpu.is_deterministic(call) or not _backward_is_safe(call, queries, keys):
        return gpu.kernel_backward(call, saved, grad_out, grad_lse, mask_grad)
    query, key, value = map(addressable, saved[:3])
    strides = real_dense_strides(query.shape, query.stride())
    no_seed = query.new_empty((), dtype=torch.int64)
    grads = sdpa_cudnn_backward(
        with_strides(grad_out, strides), query, key, value, with_strides(saved.out, strides),
        saved.stats.sum(-1, keepdim=True).contiguous(), no_seed, no_seed, None, None, None, queries, keys,
        _NO_DROPOUT, call.right == 0, scale=call.scale,
    )  # fmt: skip
    return Gradients(*map(as_gradient, grads, saved[:3]))


class Cudnn(Backend):
    name = "cudnn"
    supports = frozenset({Feature.GRADIENTS, Feature.CAUSAL})
    compiles_each_shape = True

    def unavailable(self, device: torch.device) -> list[str]:
        if _device.compute_capability(device) < 80:
            return [f"needs an NVIDIA GPU from sm_80 on, got {_device.architecture(device)}"]
        return _version_refusals() + lacking("sdpa_cudnn", "sdpa_cudnn_backward", *gpu.OPS)

    def limits(self, problem: Problem) -> list[str]:
        reasons = []
        if problem.dtype not in HALF_DTYPES:
            reasons.append(f"needs bfloat16 or float16, got {str(problem.dtype).removeprefix('torch.')}")
        if problem.head_dim != problem.value_dim or problem.head_dim > 128 or problem.head_dim % ALIGNMENT:
            dims = f"{problem.head_dim} and {problem.value_dim}"
            reasons.append(f"needs one head dim for query and value, a multiple of 8 up to 128, got {dims}")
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
        return gpu.backward(call, saved, grad_out, grad_lse, mask_grad, _kernel_backward)
