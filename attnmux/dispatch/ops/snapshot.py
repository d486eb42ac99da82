"""Copies of the mask, slopes, sinks and offsets, so that backward reads what forward read.

Callers refill such buffers between the passes, and autograd does not notice a write through `.data` or NumPy.
"""

from typing import Any

import torch
from torch import Tensor

from attnmux._private import is_traced, transforms_active
from attnmux.dispatch.ops.library import TAGS, library
from attnmux.problem import Extras

_SMALL_BIAS = 2**21  # elements

# A compiler would drop a plain clone, and save the caller's tensor.
library.define("snapshot(Tensor tensor) -> Tensor", tags=TAGS)
_opaque_clone = torch.ops.attnmux.snapshot.default


def _clone(tensor: Tensor) -> Tensor:
    return _opaque_clone(tensor) if is_traced(if_unknown=True) and not transforms_active() else tensor.clone()


def _stored(tensor: Tensor) -> Tensor:
    """Without the repeats that `expand` made, unless each has a gradient of its own."""
    if not tensor.requires_grad:
        for dim, stride in enumerate(tensor.stride()):
            if type(stride) is int and stride == 0:
                tensor = tensor[(slice(None),) * dim + (slice(1),)]
    return tensor


def _copy(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    stored = _stored(tensor)
    return _clone(tensor) if stored is tensor else _clone(stored).expand(tensor.shape)


def _size(tensor: Tensor) -> int:
    """While tracing, the size in this call, or 0 if that depends on data. Comparing a symbol would add a guard."""
    size: Any = tensor.numel()
    return size if isinstance(size, int) else size.node.hint or 0


def _copy_mask(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """Torch copies every bool mask and no float one. We copy a float one too, where that costs little.

    A large one would be kept once for each layer, and a GPU's kernels read a learnt one hardly slower than it is
    copied. Autograd guards those two as it does the query.
    """
    if mask is None or mask.dtype == torch.bool:
        return _copy(mask)
    if (mask.requires_grad and not mask.is_cpu) or _size(_stored(mask)) > max(_SMALL_BIAS, _size(query)):
        return mask
    return _copy(mask)


def snapshot(query: Tensor, extras: Extras) -> Extras:
    """For both passes of a call that needs gradients. The copies are differentiable."""
    offsets = _copy(extras.cu_seqlens_q)
    return extras._replace(
        attn_mask=_copy_mask(extras.attn_mask, query),
        alibi_slopes=_copy(extras.alibi_slopes),
        sinks=_copy(extras.sinks),
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets if extras.cu_seqlens_k is extras.cu_seqlens_q else _copy(extras.cu_seqlens_k),
    )


def _pass_gradient(ctx: Any, grad: Tensor) -> Tensor:
    return grad


library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("attnmux::snapshot", lambda tensor: torch.empty_like(tensor), lib=library)
torch.library.register_autograd("attnmux::snapshot", _pass_gradient, lib=library)
