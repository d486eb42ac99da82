"""From FlashAttention-3 on, one function takes dense, packed and paged tensors, by which offsets it is given."""

from typing import Any

from torch import Tensor

from attnmux.compat.flash_attn._calls import attention, kvcache


def attend_any(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    scalars: tuple[Any, ...],
    num_splits: int,
    sinks: Tensor | None = None,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Any:
    if page_table is seqused_k is leftpad_k is None:
        if cu_seqlens_k is not None:
            return attention.packed(
                q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scalars, None, sinks
            )
        if cu_seqlens_q is None:
            return attention.dense(q, k, v, scalars, None, sinks)
    scalars = attention.with_splits(scalars, num_splits)
    if cu_seqlens_k is not None:
        return attention.packed_over_cache(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, scalars, None, sinks, page_table, seqused_k, leftpad_k
        )
    return kvcache.with_cache(
        q, k, v, None, None, None, None, seqused_k, None, leftpad_k, page_table, scalars,
        sinks=sinks, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q,
    )  # fmt: skip
