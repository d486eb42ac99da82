"""The two passes as separate calls. They are private in flash-attn, but ring attention packages are built on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux.dispatch.api.explicit import attention_backward, attention_forward
from attnmux.dispatch.inputs.arguments import Scalars

Offsets = tuple[Tensor | None, Tensor | None]


def _keywords(scalars: tuple[Any, ...], slopes: Tensor | None, offsets: Offsets) -> dict[str, Any]:
    given = Scalars(*scalars)
    names = "window", "dropout_p", "is_causal", "scale", "enable_gqa", "causal_align", "softcap", "deterministic"
    tensors = {"alibi_slopes": slopes, "cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    return {name: getattr(given, name) for name in names} | tensors


def _swapped(offsets: Offsets, *tensors: Tensor) -> Sequence[Any]:
    """Between flash-attn's layout and ours, which are the same for packed sequences."""
    return [tensor.transpose(1, 2) for tensor in tensors] if offsets[0] is None else tensors


def forward(
    q: Tensor, k: Tensor, v: Tensor, scalars: tuple[Any, ...], slopes: Tensor | None, offsets: Offsets = (None, None)
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and the dropout state."""
    out, lse, (_, seed, offset) = attention_forward(*_swapped(offsets, q, k, v), **_keywords(scalars, slopes, offsets))
    rng_state = q.new_zeros(2, dtype=torch.int64) if seed is None or offset is None else torch.stack((seed, offset))
    return _swapped(offsets, out)[0], lse, rng_state


@torch.no_grad()
def backward(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    lse: Tensor,
    targets: tuple[Tensor | None, Tensor | None, Tensor | None],
    scalars: tuple[Any, ...],
    slopes: Tensor | None = None,
    rng_state: Tensor | None = None,
    offsets: Offsets = (None, None),
) -> Tensor:
    """From dout, q, k, v and out, fills dq, dk and dv. Returns each row's sum of dout * out, shaped as the LSE."""
    keywords, no_key = _keywords(scalars, slopes, offsets), lse.isinf()
    if keywords["dropout_p"] != 0 and rng_state is None:
        raise ValueError("backward with dropout needs the rng_state that forward returned, to drop the same weights")
    # The LSE may cover more keys than these. A log-sum of exactly 0 would have it computed again from these alone.
    log_sum = torch.full_like(lse, torch.finfo(lse.dtype).tiny).masked_fill(no_key, -torch.inf)
    stats = torch.stack((lse.masked_fill(no_key, 0), log_sum), -1)
    state = (stats, *((None, None) if rng_state is None or keywords["dropout_p"] == 0 else rng_state.unbind()))
    dout, q, k, v, out = _swapped(offsets, *tensors)
    grads = attention_backward(dout, q, k, v, out, state, **keywords)
    for target, grad in zip(targets, _swapped(offsets, *grads), strict=True):
        if target is not None:
            target.copy_(grad)
    sums = (dout.to(stats.dtype) * out).sum(-1)
    return sums if offsets[0] is None else sums.T
