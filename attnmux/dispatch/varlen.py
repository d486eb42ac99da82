"""Attention over sequences of different lengths, packed one after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux.backends._index_errors import mailboxes, raise_pending
from attnmux.dispatch import arguments, context_parallel, packed
from attnmux.dispatch.autograd import wants_gradient
from attnmux.dispatch.cache_arguments import checks_values
from attnmux.dispatch.plan import cached_plan
from attnmux.dispatch.sdpa import run_plan, through_op
from attnmux.problem import INDEX_DTYPES, check_length, check_tensor


def _check_longest(name: str, limit: int, offsets: Tensor) -> None:
    lengths = offsets.diff().tolist()
    if lengths and max(lengths) > limit:
        raise ValueError(f"{name} is {limit}, but sequence {lengths.index(max(lengths))} has {max(lengths)} tokens")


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
    deterministic: bool | None = None,
    out: Tensor | None = None,
    backend: str | Sequence[str] | None = None,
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

    Returns:
        The output, (Tq, H, Dv), in query's memory order; with `return_lse`, (output, lse), where lse is (H, Tq).

    Raises:
        ValueError, TypeError: an argument is wrong. The offsets' values are checked only on the CPU, or with
            ATTNMUX_CHECK=1. Elsewhere a bad one gives its sequence NaN, and the next call on that device raises
            ValueError; see "Bad index values" in docs/serving.md.
        NoBackendError: every allowed backend refuses the call.
    """
    context_parallel.refuse("varlen_attention")
    check_tensor("cu_seqlens_q", cu_seqlens_q, None, INDEX_DTYPES)
    longest_q, longest_k = check_length("max_seqlen_q", max_seqlen_q), check_length("max_seqlen_k", max_seqlen_k)
    query, key, value, extras, options, geometry = arguments.parse(
        query, key, value, None, dropout_p, is_causal, scale, enable_gqa, causal_align, window, softcap,
        alibi_slopes, sinks, return_lse, deterministic, backend, cu_seqlens_q, cu_seqlens_k,
    )  # fmt: skip
    if arguments.must_use_op(query, key, value, out, *extras):
        return through_op(query, key, value, extras, options, geometry, out)
    if mailboxes:
        raise_pending(query.device)
    if checks_values(cu_seqlens_q):
        packed.check_offsets("cu_seqlens_q", cu_seqlens_q, geometry.queries)
        packed.check_offsets("cu_seqlens_k", cu_seqlens_k, geometry.keys)
        _check_longest("max_seqlen_q", longest_q, cu_seqlens_q)
        _check_longest("max_seqlen_k", longest_k, cu_seqlens_k)
    needs_grad = wants_gradient(query, key, value, extras) and not torch.is_inference_mode_enabled()
    plan = cached_plan(query, key, value, extras, options, needs_grad, False)
    return run_plan(plan, query, key, value, extras, out, needs_grad)
