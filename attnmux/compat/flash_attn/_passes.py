"""flash-attn's two passes as separate calls. They are private there, but diffusers will not use it without them."""

from typing import Any

import torch
from torch import Tensor

from attnmux.compat.flash_attn._translate import flash_lse, keywords
from attnmux.dispatch.api.explicit import attention_backward, attention_forward


def _by_head(*tensors: Tensor) -> list[Any]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the LSE, an empty tensor in place of the probabilities, and the dropout state."""
    options = keywords(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    q, k, v = _by_head(q, k, v)
    out, lse, (_, seed, offset) = attention_forward(q, k, v, None, dropout_p, alibi_slopes=alibi_slopes, **options)
    rng_state = q.new_zeros(2, dtype=torch.int64) if seed is None or offset is None else torch.stack((seed, offset))
    return out.transpose(1, 2), flash_lse(lse), q.new_empty(0), rng_state


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills `dq`, `dk` and `dv`, and returns each row's sum of dout * out, (B, H, Sq)."""
    options = keywords(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    no_key = softmax_lse.isinf()
    # The LSE may cover more keys than these. A log-sum of exactly 0 would have it computed again from these alone.
    log_sum = torch.full_like(softmax_lse, torch.finfo(softmax_lse.dtype).tiny).masked_fill(no_key, -torch.inf)
    stats = torch.stack((softmax_lse.masked_fill(no_key, 0), log_sum), -1)
    state = (stats, *((None, None) if rng_state is None or dropout_p == 0 else rng_state.unbind()))
    dout, q, k, v, out = _by_head(dout, q, k, v, out)
    grads = attention_backward(
        dout, q, k, v, out, state, None, dropout_p, alibi_slopes=alibi_slopes, deterministic=deterministic, **options
    )
    for target, grad in zip((dq, dk, dv), grads, strict=True):
        if target is not None:
            target.copy_(grad.transpose(1, 2))
    return (dout.to(stats.dtype) * out).sum(-1)
