"""Torch's two cuDNN ops, with operands that they can read. Their results still need the guards."""

import torch
from torch import Tensor

from attnmux._private import sdpa_cudnn, sdpa_cudnn_backward
from attnmux.backends._interface import Call, Gradients, Saved
from attnmux.backends._layout import as_gradient, real_dense_strides
from attnmux.backends._torch import gpu
from attnmux.backends._torch.operands import addressable, with_strides

KEY_TILE = 128
LATENT_DIMS = 192, 128
# Torch caches cuDNN's plans under a key that leaves out the strides of O and dO, so a plan made for another caller can
# misread ours. The key is compared by bytes, so this zero keeps our plans apart.
_NO_DROPOUT = -0.0


def _aligned(bias: Tensor | None) -> Tensor | None:
    """Torch expands the batch and the rows itself. It takes the bias to have the query's dtype, without looking."""
    return None if bias is None else addressable(bias)[..., : bias.shape[3]]


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float, stats: bool
) -> tuple[Tensor, Tensor]:
    """The output, and with `stats` the LSE as (B, H, S, 1)."""
    result, lse, *_ = sdpa_cudnn(
        *map(addressable, (query, key, value)), _aligned(bias), stats, _NO_DROPOUT, is_causal, scale=scale
    )
    return result, lse.view(*query.shape[:3], 1) if stats else lse


def has_backward(call: Call, saved: Saved, grad_lse: Tensor | None) -> bool:
    """Above head dim 128 it has had faults in pairs other than these two."""
    dims = saved.query.shape[3], call.value_dim
    has_dims = max(dims) <= 128 or dims in (LATENT_DIMS, (256, 256))
    return has_dims and grad_lse is None and not gpu.is_deterministic(call)


def backward(call: Call, saved: Saved, grad_out: Tensor, lse: Tensor, bias: Tensor | None) -> Gradients:
    """For a call with no band but a top-left causal one."""
    query, key, value = map(addressable, saved[:3])
    strides = real_dense_strides(saved.out.shape, query.stride())
    no_seed = query.new_empty((), dtype=torch.int64)
    grads = sdpa_cudnn_backward(
        with_strides(grad_out, strides), query, key, value, with_strides(saved.out, strides), lse.contiguous(),
        no_seed, no_seed, _aligned(bias), None, None, query.shape[2], key.shape[2], _NO_DROPOUT, call.right == 0,
        scale=call.scale,
    )  # fmt: skip
    return Gradients(*map(as_gradient, grads, saved[:3]))
