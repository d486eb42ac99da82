"""flash-attn 2's functions: tokens before heads, and causal attention aligned to the bottom right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux.compat.flash_attn._calls import passes
from attnmux.compat.flash_attn._calls.attention import dense, packed, packed_over_cache, with_splits
from attnmux.compat.flash_attn._calls.forms import KV, PACKED_KV, PACKED_QKV, QKV
from attnmux.compat.flash_attn._calls.kvcache import with_cache
from attnmux.compat.flash_attn._calls.translate import NO_WINDOW, flash_lse, scalars

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _with_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out, flash_lse(lse), out.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on q (B, Sq, H, D) and k, v (B, Sk, Hk, D).

    Returns:
        The output, (B, Sq, H, Dv). With `return_attn_probs`: the output, the LSE (B, H, Sq) and an empty tensor.
    """
    options = scalars(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    result = dense(q, k, v, options, alibi_slopes)
    return _with_lse(*result) if type(result) is tuple else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv (B, S, 3, H, D)."""
    options = scalars(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    result = dense(qkv, None, None, options, alibi_slopes, None, QKV)
    return _with_lse(*result) if type(result) is tuple else result


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on kv (B, Sk, 2, Hk, D)."""
    options = scalars(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    result = dense(q, kv, None, options, alibi_slopes, None, KV)
    return _with_lse(*result) if type(result) is tuple else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention inside packed sequences: q (Tq, H, D), and k, v (Tk, Hk, D) or with `block_table` paged caches.

    Returns:
        The output, (Tq, H, Dv). With `return_attn_probs`: the output, the LSE (H, Tq) and an empty tensor.
    """
    options = scalars(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    if block_table is None:
        result = packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, options, alibi_slopes)
    else:
        result = packed_over_cache(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, options, alibi_slopes, None, block_table
        )
    return _with_lse(*result) if type(result) is tuple else result


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv (T, 3, H, D)."""
    options = scalars(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    result = packed(
        qkv, None, None, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, options, alibi_slopes, None, PACKED_QKV
    )
    return _with_lse(*result) if type(result) is tuple else result


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on kv (Tk, 2, Hk, D)."""
    options = scalars(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    result = packed(
        q, kv, None, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, options, alibi_slopes, None, PACKED_KV
    )
    return _with_lse(*result) if type(result) is tuple else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, which the caller advances, and attends. No gradient.

    Args:
        q: (B, Sq, H, D).
        k_cache: (rows, capacity, Hk, D); with `block_table`, (pages, page size, Hk, D). `v_cache` likewise.
        k: (B, new tokens, Hk, D). `v` likewise.
        rotary_cos: (positions, R / 2). Rotates the first R elements of `q` and `k`. `rotary_sin` likewise.
        cache_seqlens: the slots in use before this call, left padding included. None: the whole cache.
        cache_batch_idx: (B,), each sequence's row of the cache.
        cache_leftpad: (B,), the slot of each sequence's first key.
        block_table: (B, columns), each sequence's pages.
        num_splits: 0 leaves the choice to the kernel.

    Returns:
        The output, (B, Sq, H, Dv); with `return_softmax_lse`, also the LSE, (B, H, Sq).
    """
    options = with_splits(
        scalars(0.0, softmax_scale, causal, window_size, softcap, False, return_softmax_lse), num_splits
    )
    result = with_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table,
        options, rotary_interleaved, alibi_slopes,
    )  # fmt: skip
    return (result[0], flash_lse(result[1])) if type(result) is tuple else result


# Dependants read the names and the defaults of these four from their signatures.
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, the LSE, an empty tensor in place of the probabilities, and the dropout state."""
    options = scalars(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, False, True)
    out, lse, rng_state = passes.forward(q, k, v, options, alibi_slopes)
    return *_with_lse(out, lse), rng_state


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int = -1, window_size_right: int = -1,
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None, seqused_k: Tensor | None = None,
    zero_tensors: bool = False, num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """As `_flash_attn_forward`. Rows outside every sequence are 0, whatever `zero_tensors` says."""
    options = scalars(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, False, True)
    if block_table is leftpad_k is seqused_k is None:
        out, lse, rng_state = passes.forward(q, k, v, options, alibi_slopes, (cu_seqlens_q, cu_seqlens_k))
        return *_with_lse(out, lse), rng_state
    with torch.no_grad():
        out, lse = packed_over_cache(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, with_splits(options, num_splits), alibi_slopes, None,
            block_table, seqused_k, leftpad_k,
        )  # fmt: skip
    return *_with_lse(out, lse), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fills `dq`, `dk` and `dv`, and returns each row's sum of dout * out, (B, H, Sq)."""
    window = window_size_left, window_size_right
    options = scalars(dropout_p, softmax_scale, causal, window, softcap, deterministic, True)
    return passes.backward((dout, q, k, v, out), softmax_lse, (dq, dk, dv), options, alibi_slopes, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    """As `_flash_attn_backward`. The sums are (H, Tq)."""
    window, offsets = (window_size_left, window_size_right), (cu_seqlens_q, cu_seqlens_k)
    options = scalars(dropout_p, softmax_scale, causal, window, softcap, deterministic, True)
    return passes.backward((dout, q, k, v, out), softmax_lse, (dq, dk, dv), options, alibi_slopes, rng_state, offsets)


_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_wrapped_flash_attn_backward, _wrapped_flash_attn_varlen_backward = _flash_attn_backward, _flash_attn_varlen_backward
