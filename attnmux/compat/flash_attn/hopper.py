"""FlashAttention-3's `flash_attn_interface`. A row with no key has the LSE -inf.

`pack_gqa`, `sm_margin` and `scheduler_metadata` only tune its kernels, and are ignored.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux.compat.flash_attn._calls import passes
from attnmux.compat.flash_attn._calls.attention import dense, with_splits
from attnmux.compat.flash_attn._calls.forms import APART, QKV
from attnmux.compat.flash_attn._calls.kvcache import with_cache
from attnmux.compat.flash_attn._calls.later import attend_any
from attnmux.compat.flash_attn._calls.translate import NO_WINDOW, check_rank, refuse, scalars, split_heads
from attnmux.dispatch.api.merge import merge_attn_states
from attnmux.dispatch.inputs.arguments import with_rare
from attnmux.dispatch.route import on_views
from attnmux.problem import NO_EXTRAS

__version__ = "3.0.0"
__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

Scale = Tensor | None  # (B, Hk), with fp8 tensors


def _refuse(qv: Any, chunk: int, seqused_q: Any = None) -> None:
    if chunk or not (qv is seqused_q is None):
        refuse(qv=qv, attention_chunk=chunk or None, seqused_q=seqused_q)


def _descaled(options: tuple[Any, ...], q: Any, k: Any, v: Any, appended: Any = None) -> tuple[Any, ...]:
    if q is k is v is None:
        return options
    refuse(**{"descales with new keys": appended})
    return with_rare(options, False, None, q, k, v)


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, qv: None = None,
    q_descale: Scale = None, k_descale: Scale = None, v_descale: Scale = None, window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attention on q (B, Sq, H, D) and k, v (B, Sk, Hk, D). With `return_attn_probs`, also the LSE, (B, H, Sq)."""
    _refuse(qv, attention_chunk)
    options = scalars(0.0, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    if q_descale is k_descale is v_descale is None:
        return dense(q, k, v, options)
    # fp8 tensors cannot keep their form, which the route would take a while to find.
    return on_views(APART, (q, k, v), NO_EXTRAS, _descaled(options, q_descale, k_descale, v_descale))


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False,
    q_descale: Scale = None, k_descale: Scale = None, v_descale: Scale = None, window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` on qkv (B, S, 3, H, D), or (B, S, H + 2 Hk, D) with `num_heads_q`."""
    _refuse(None, attention_chunk)
    options = scalars(0.0, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    options = _descaled(options, q_descale, k_descale, v_descale)
    if isinstance(qkv, Tensor) and qkv.dim() == 4:
        q, k, v = split_heads(qkv, num_heads_q)
        return dense(q, k, v, options)
    return dense(qkv, None, None, options, None, None, QKV)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None, max_seqlen_k: int | Tensor | None, seqused_q: None = None,
    seqused_k: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False, qv: None = None,
    q_descale: Scale = None, k_descale: Scale = None, v_descale: Scale = None, window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attention inside packed sequences, (T, H, D). With `return_attn_probs`, also the LSE, (H, Tq).

    `seqused_k` keeps only so many keys of each sequence, and then there is no gradient.
    """
    _refuse(qv, attention_chunk, seqused_q)
    options = scalars(0.0, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    options = _descaled(options, q_descale, k_descale, v_descale)
    return attend_any(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, options, num_splits, None, None, seqused_k
    )


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None, qv: None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None,
    rotary_seqlens: None = None, q_descale: Scale = None, k_descale: Scale = None, v_descale: Scale = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None, num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """flash-attn 2's, with `page_table` for its `block_table`. `q`, and the new `k` and `v`, may be packed.

    Returns:
        The output; with `return_softmax_lse`, also the LSE and two empty tensors in place of the partial results.
    """
    _refuse(qv, attention_chunk)
    if rotary_seqlens is not None:
        refuse(rotary_seqlens=rotary_seqlens)
    options = scalars(0.0, softmax_scale, causal, window_size, softcap, False, return_softmax_lse)
    options = _descaled(options, q_descale, k_descale, v_descale, k)
    result = with_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, page_table,
        with_splits(options, num_splits), rotary_interleaved, None, None, cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q,
    )  # fmt: skip
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if type(result) is tuple else result


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int, headdim: int,
    cache_seqlens: Tensor, *args: Any, **kwargs: Any,
) -> Tensor:  # fmt: skip
    """An empty tensor: attnmux's kernels make their schedule in each call."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (parts, B, S, H, D) by their LSEs, (parts, B, S, H). Returns the output and its LSE, (B, S, H)."""
    check_rank("out_partial", out_partial, "parts", "batch", "tokens", "heads", "head dim")
    check_rank("lse_partial", lse_partial, "parts", "batch", "tokens", "heads")
    merged, lse = merge_attn_states(out_partial.unbind(), lse_partial.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse


@torch.no_grad()
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None = None, v_new: Tensor | None = None, qv: None = None,
    out_: Tensor | None = None, cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, seqused_q: None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None, leftpad_k: Tensor | None = None, rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None, seqlens_rotary: None = None,
    q_descale: Scale = None, k_descale: Scale = None, v_descale: Scale = None, softmax_scale: float | None = None,
    causal: bool = False, window_size_left: int = -1, window_size_right: int = -1, attention_chunk: int = 0,
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None,
    num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, the LSE, and two empty tensors in place of the partial results."""
    _refuse(qv, attention_chunk, seqused_q)
    refuse(seqlens_rotary=seqlens_rotary)
    options = scalars(0.0, softmax_scale, causal, (window_size_left, window_size_right), softcap, False, True)
    options = _descaled(options, q_descale, k_descale, v_descale, k_new)
    if k_new is v_new is cu_seqlens_k_new is kv_batch_idx is rotary_cos is rotary_sin is None:
        out, lse = attend_any(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, options, num_splits, None,
            page_table, seqused_k, leftpad_k,
        )  # fmt: skip
    else:
        refuse(**{"cu_seqlens_k with a cache": cu_seqlens_k})
        out, lse = with_cache(
            q, k, v, k_new, v_new, rotary_cos, rotary_sin, seqused_k, kv_batch_idx, leftpad_k, page_table,
            with_splits(options, num_splits), rotary_interleaved, None, None, cu_seqlens_q, cu_seqlens_k_new,
            max_seqlen_q,
        )  # fmt: skip
    return out if out_ is None else out_.copy_(out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None, sequed_q: None = None,
    sequed_k: None = None, max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    dq: Tensor | None = None, dk: Tensor | None = None, dv: Tensor | None = None, softmax_scale: float | None = None,
    is_causal: bool = False, window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    deterministic: bool = False, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """Fills `dq`, `dk` and `dv`, and returns each row's sum of dout * out. "sequed" is FlashAttention-3's spelling."""
    refuse(sequed_q=sequed_q, sequed_k=sequed_k)
    window, offsets = (window_size_left, window_size_right), (cu_seqlens_q, cu_seqlens_k)
    options = scalars(0.0, softmax_scale, is_causal, window, softcap, deterministic, True)
    return passes.backward((dout, q, k, v, out), softmax_lse, (dq, dk, dv), options, offsets=offsets)
