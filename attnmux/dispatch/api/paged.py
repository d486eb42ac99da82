"""Attention over a paged KV cache."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnmux._checks import check_tensor
from attnmux.dispatch.api.keywords import PagedKeywords
from attnmux.dispatch.inputs.arguments import with_rare
from attnmux.dispatch.inputs.fp8 import is_operand
from attnmux.dispatch.inputs.kvcache import check_hint, split_scale
from attnmux.dispatch.route import attend
from attnmux.problem import INDEX_DTYPES, all_extras


def with_scales(
    scalars: tuple[Any, ...], query: Any, cache: Any, q_scale: Any, k_scale: Any, v_scale: Any, out_dtype: Any
) -> tuple[tuple[Any, ...], Tensor | None, Tensor | None]:
    """The longer scalars, and the tensors, if any, that the kernels multiply the cache by."""
    if q_scale is not None or out_dtype is not None or is_operand(query):
        return with_rare(scalars, False, None, q_scale, k_scale, v_scale, out_dtype), None, None
    k_tensor, k_factor = split_scale("k_scale", k_scale, cache)
    v_tensor, v_factor = split_scale("v_scale", v_scale, cache)
    return (*scalars, k_factor, v_factor), k_tensor, v_tensor


# fmt: off
@overload
def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor | None, seq_lens: Tensor,
    *, return_lse: Literal[False] = False, **keywords: Unpack[PagedKeywords]
) -> Tensor: ...
@overload
def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor | None, seq_lens: Tensor,
    *, return_lse: Literal[True], **keywords: Unpack[PagedKeywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor | None, seq_lens: Tensor,
    *, return_lse: bool, **keywords: Unpack[PagedKeywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | None,
    seq_lens: Tensor,
    *,
    is_causal: bool = True,
    enable_gqa: bool = True,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    num_splits: int | None = None,
    tree_mask: Tensor | None = None,
    scale: float | None = None,
    causal_align: str = "bottom_right",
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    out: Tensor | None = None,
    backend: str | Sequence[str] | None = None,
    q_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Attention of new queries over a KV cache, for inference. From `scale` on, the arguments are the dense call's.

    Args:
        query: (B, Sq, H, D), or (T, H, D) with `cu_seqlens_q`. If it is float8_e4m3fn, so is the cache, and the scales
            are the dense call's.
        key_cache: (pages, page_size, Hk, D), in query's dtype or an fp8 one. Any strides.
        value_cache: (pages, page_size, Hk, Dv). For a latent (MLA) cache, a view of key_cache's first columns.
        block_table: (B, columns), each sequence's pages in order. None: a dense cache, whose row i is sequence i.
        seq_lens: (B,), each sequence's keys, those of the new queries included.
        is_causal: hides the keys after each query's diagonal.
        enable_gqa: lets Hk be a divisor of H.
        cu_seqlens_q: (B + 1,), where each sequence's queries start.
        max_seqlen_q: optional. It is checked where the offsets are, and is otherwise only a hint for speed.
        k_scale: multiplies the cached keys: a number, or a tensor with one element or one for each KV head.
        v_scale: the same for the values.
        num_splits: cuts each sequence's keys into this many parts, which makes its result independent of the rest of
            the batch, and with 1 of how it is cut into chunks too. None shares the keys out evenly over the GPU.
        tree_mask: bool, (B, Sq, Sq), or (T, max_seqlen_q) with `cu_seqlens_q`: which of its sequence's new tokens each
            query sees, in place of the causal limit. Earlier keys stay visible.

    Returns:
        The output, (B, Sq, H, Dv) or (T, H, Dv); with `return_lse`, also the LSE, (B, H, Sq) or (H, T).

    Raises:
        ValueError, TypeError: an argument is wrong. Lengths, offsets and page numbers are checked on the CPU or with
            ATTNMUX_CHECK=1. Otherwise a bad one gives its sequence NaN, and the next call on that GPU raises.
        NoBackendError: every allowed backend refuses the call.

    Example:
        >>> key_cache, value_cache = torch.randn(2, 4, 16, 2, 64)  # 4 pages of 16 tokens
        >>> block_table, seq_lens = torch.tensor([[3, 0], [1, -1]]), torch.tensor([20, 9])
        >>> attnmux.paged_attention(torch.randn(2, 1, 8, 64), key_cache, value_cache, block_table, seq_lens).shape
        torch.Size([2, 1, 8, 64])
    """
    if seq_lens is None:  # which would make it a dense call
        check_tensor("seq_lens", seq_lens, None, INDEX_DTYPES)
    if max_seqlen_q is not None and not (type(max_seqlen_q) is int and 0 <= max_seqlen_q < 2**62):
        max_seqlen_q = check_hint(max_seqlen_q)
    scalars: tuple[Any, ...] = (
        window, 0.0, is_causal, scale, enable_gqa, causal_align, softcap, return_lse, deterministic, backend, num_splits
    )  # fmt: skip
    k_tensor = v_tensor = None
    if not (q_scale is k_scale is v_scale is out_dtype is None):
        scalars, k_tensor, v_tensor = with_scales(scalars, query, key_cache, q_scale, k_scale, v_scale, out_dtype)
    extras = all_extras((
        None, alibi_slopes, sinks, None, cu_seqlens_q, None, seq_lens, block_table, None, k_tensor, v_tensor, tree_mask,
        None, None, None,
    ))  # fmt: skip
    return attend(query, key_cache, value_cache, extras, scalars, out, max_seqlen_q)
