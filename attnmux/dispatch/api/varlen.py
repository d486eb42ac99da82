"""Attention over sequences of different lengths, packed one after another."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnmux._checks import check_length, check_tensor
from attnmux.dispatch.api.keywords import VarlenKeywords
from attnmux.dispatch.inputs.arguments import with_rare
from attnmux.dispatch.route import attend
from attnmux.problem import INDEX_DTYPES, all_extras


# fmt: off
@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, *, return_lse: Literal[False] = False, **keywords: Unpack[VarlenKeywords]
) -> Tensor: ...
@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, *, return_lse: Literal[True], **keywords: Unpack[VarlenKeywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, *, return_lse: bool, **keywords: Unpack[VarlenKeywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, *, return_lse: bool = False, return_max_logit: Literal[True],
    **keywords: Unpack[VarlenKeywords]
) -> tuple[Tensor, ...]: ...
@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, *, return_lse: bool = False, return_max_logit: bool,
    **keywords: Unpack[VarlenKeywords]
) -> Tensor | tuple[Tensor, ...]: ...
# fmt: on
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    causal_align: str = "bottom_right",
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    deterministic: bool | None = None,
    out: Tensor | None = None,
    backend: str | Sequence[str] | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Any:
    """Attention inside each of n packed sequences. The keywords are those of `scaled_dot_product_attention`.

    Args:
        query: (Tq, H, D).
        key: (Tk, Hk, D).
        value: (Tk, Hv, Dv).
        cu_seqlens_q: n + 1 rising offsets, int32 or int64, on query's device. Sequence i has the queries from
            `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`. Rows outside every sequence give output and gradient 0.
        cu_seqlens_k: the same for the keys and values.
        max_seqlen_q: no sequence has more queries. It is checked where the offsets are; no result depends on it.
        max_seqlen_k: the same for the keys.
        alibi_slopes: (H,) or (n, H).
        q_scale: as `k_scale` and `v_scale`, a number or a tensor that broadcasts to (n, Hk).

    Returns:
        The output, (Tq, H, Dv), in query's memory order; or a tuple of it, the LSE and the largest scores, as far as
        those are asked for. Both are (H, Tq).

    Raises:
        ValueError, TypeError: an argument is wrong. The offsets' values are checked only on the CPU, or with
            ATTNMUX_CHECK=1. Elsewhere a bad one gives its sequence NaN, and the next call on that device raises
            ValueError; see "Bad index values" in docs/serving.md.
        NoBackendError: every allowed backend refuses the call.

    Example:
        >>> query, key, value = torch.randn(3, 12, 8, 64)  # sequences of 5 and 7 tokens
        >>> offsets = torch.tensor([0, 5, 12])
        >>> attnmux.varlen_attention(query, key, value, offsets, offsets, 7, 7, is_causal=True).shape
        torch.Size([12, 8, 64])
    """
    if cu_seqlens_q is None:  # which would make it a dense call
        check_tensor("cu_seqlens_q", cu_seqlens_q, None, INDEX_DTYPES)
    if type(max_seqlen_q) is not int or type(max_seqlen_k) is not int:
        max_seqlen_q, max_seqlen_k = (
            check_length("max_seqlen_q", max_seqlen_q),
            check_length("max_seqlen_k", max_seqlen_k),
        )
    extras = all_extras((
        None, alibi_slopes, sinks, None, cu_seqlens_q, cu_seqlens_k, None, None, None, None, None, None, None, None,
        None,
    ))  # fmt: skip
    scalars: tuple[Any, ...] = (
        window, dropout_p, is_causal, scale, enable_gqa, causal_align, softcap, return_lse, deterministic, backend
    )  # fmt: skip
    if return_max_logit is not False or not (q_scale is k_scale is v_scale is out_dtype is precision is None):
        scalars = with_rare(scalars, return_max_logit, precision, q_scale, k_scale, v_scale, out_dtype)
    return attend(query, key, value, extras, scalars, out, max_seqlen_q, max_seqlen_k)
