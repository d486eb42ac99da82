"""flash-attn 2's functions: tokens before heads, and causal attention aligned to the bottom right."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnmux._checks import differ
from attnmux.compat.flash_attn import _passes
from attnmux.compat.flash_attn._kvcache import flash_attn_with_kvcache
from attnmux.compat.flash_attn._translate import check_rank, flash_lse, key_lengths, keywords
from attnmux.dispatch.api.paged import paged_attention
from attnmux.dispatch.api.sdpa import scaled_dot_product_attention
from attnmux.dispatch.api.varlen import varlen_attention

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_flash_attn_forward = _wrapped_flash_attn_forward = _passes.forward
_flash_attn_backward = _wrapped_flash_attn_backward = _passes.backward


def _with_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out, flash_lse(lse), out.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on q (B, Sq, H, D) and k, v (B, Sk, Hk, D).

    Returns:
        The output, (B, Sq, H, Dv). With `return_attn_probs`: the output, the LSE (B, H, Sq) and an empty tensor.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, "batch", "tokens", "heads", "head dim")
    if differ(k.shape[0], q.shape[0]) or differ(v.shape[0], q.shape[0]):
        raise ValueError(f"q, k and v must have one batch size, got {q.shape[0]}, {k.shape[0]} and {v.shape[0]}")
    result: Any = scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        dropout_p=dropout_p,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **keywords(softmax_scale, causal, window_size, softcap),
    )
    return _with_lse(result[0].transpose(1, 2), result[1]) if return_attn_probs else result.transpose(1, 2)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv (B, S, 3, H, D)."""
    check_rank("qkv", qkv, "batch", "tokens", "3", "heads", "head dim")
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on kv (B, Sk, 2, Hk, D)."""
    check_rank("kv", kv, "batch", "tokens", "2", "KV heads", "head dim")
    k, v = kv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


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
    window_size: Sequence[int] = (-1, -1),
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
    check_rank("q", q, "tokens", "heads", "head dim")
    options = keywords(softmax_scale, causal, window_size, softcap)
    options.update(alibi_slopes=alibi_slopes, deterministic=deterministic, return_lse=return_attn_probs)
    # No result depends on the longest lengths, so one in a tensor is not worth waiting for.
    longest_q = q.shape[0] if isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    if block_table is None:
        check_rank("k", k, "tokens", "KV heads", "head dim")
        longest_k = k.shape[0] if isinstance(max_seqlen_k, Tensor) else max_seqlen_k
        result = varlen_attention(
            q, k, v, cu_seqlens_q, cu_seqlens_k, longest_q, longest_k, dropout_p=dropout_p, **options
        )
    else:
        if dropout_p != 0:
            raise ValueError(f"block_table is for inference, so dropout_p must be 0, got {dropout_p}")
        seq_lens = key_lengths(cu_seqlens_k)
        result = paged_attention(
            q, k, v, block_table, seq_lens, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=longest_q, **options
        )
    return _with_lse(*result) if return_attn_probs else result


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv (T, 3, H, D)."""
    check_rank("qkv", qkv, "tokens", "3", "heads", "head dim")
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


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
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on kv (Tk, 2, Hk, D)."""
    check_rank("kv", kv, "tokens", "2", "KV heads", "head dim")
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip
