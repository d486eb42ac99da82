"""Dense and packed calls. They go straight to the route, and name a wrong shape only once it is found, for host time.

`scalars` comes from `translate.scalars`.
"""

from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_length, check_shape, check_tensor
from attnmux.compat.flash_attn._calls.forms import APART
from attnmux.compat.flash_attn._calls.translate import check_rank, key_lengths, number
from attnmux.dispatch.inputs.arguments import Scalars
from attnmux.dispatch.inputs.form import Form
from attnmux.dispatch.inputs.kvcache import check_hint
from attnmux.dispatch.route import attend
from attnmux.problem import INDEX_DTYPES, NO_EXTRAS, Extras, all_extras

_SPLITS = Scalars._fields.index("num_splits")
_AFTER_OFFSETS = NO_EXTRAS[Extras._fields.index("cu_seqlens_k") + 1 :]


def dense(
    q: Tensor,
    k: Any,
    v: Any,
    scalars: tuple[Any, ...],
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    form: Form = APART,
) -> Any:
    """On (B, S, H, D), or a stack of those. Returns the output, or that and the LSE."""
    extras = NO_EXTRAS if slopes is sinks is None else Extras(None, slopes, sinks)
    return attend(q, k, v, extras, scalars, None, None, None, form)


def _longest(name: str, given: Any) -> int | None:
    """No result depends on it, so one in a tensor is not worth waiting for."""
    return None if given is None or isinstance(given, Tensor) else check_length(name, given)


def packed(
    q: Tensor,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    scalars: tuple[Any, ...],
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    form: Form | None = None,
) -> Any:
    """On (T, H, D), or a stack of those. Returns the output, or that and the LSE."""
    if form is None and not (isinstance(q, Tensor) and isinstance(k, Tensor) and q.dim() == k.dim() == 3):
        check_rank("q", q, "tokens", "heads", "head dim")
        check_rank("k", k, "tokens", "KV heads", "head dim")
    if cu_seqlens_q is None:
        check_tensor("cu_seqlens_q", cu_seqlens_q, None, INDEX_DTYPES)
    if not (type(max_seqlen_q) is type(max_seqlen_k) is int):
        max_seqlen_q, max_seqlen_k = _longest("max_seqlen_q", max_seqlen_q), _longest("max_seqlen_k", max_seqlen_k)
    extras = all_extras((None, slopes, sinks, None, cu_seqlens_q, cu_seqlens_k) + _AFTER_OFFSETS)  # noqa: RUF005
    return attend(q, k, v, extras, scalars, None, max_seqlen_q, max_seqlen_k, form)


def query_hint(max_seqlen_q: Any) -> int | None:
    longest = _longest("max_seqlen_q", max_seqlen_q)
    return None if longest is None else check_hint(longest)


def with_splits(scalars: tuple[Any, ...], num_splits: Any) -> tuple[Any, ...]:
    splits = num_splits if type(num_splits) is int else number(num_splits)
    return (*scalars[:_SPLITS], splits, *scalars[_SPLITS + 1 :]) if splits else scalars


def packed_over_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Any,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    scalars: tuple[Any, ...],
    slopes: Tensor | None,
    sinks: Tensor | None,
    block_table: Tensor | None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Any:
    """Packed queries over pages, or over a part of each sequence's packed keys. There is no gradient."""
    check_rank("q", q, "tokens", "heads", "head dim")
    check_tensor("cu_seqlens_q", cu_seqlens_q, None, INDEX_DTYPES)
    if scalars[1] != 0:
        raise ValueError(
            f"block_table, seqused_k and leftpad_k are for inference, so dropout_p must be 0, got {scalars[1]}"
        )
    ends, starts = key_lengths(cu_seqlens_k), leftpad_k
    for name, each in (("seqused_k", seqused_k), ("leftpad_k", leftpad_k)):
        if each is not None:
            check_tensor(name, each, q.device, INDEX_DTYPES)
            check_shape(name, each, "(sequences,)", len(ends))
    if block_table is not None:
        ends = ends if seqused_k is None else seqused_k
    else:  # the keys are one page, in which each sequence has a start and an end
        check_rank("k", k, "tokens", "KV heads", "head dim")
        check_rank("v", v, "tokens", "KV heads", "head dim")
        k, v, block_table, firsts = k[None], v[None], ends.new_zeros(len(ends), 1), cu_seqlens_k[:-1]
        used, skipped = ends if seqused_k is None else seqused_k, 0 if leftpad_k is None else leftpad_k
        # A sequence that would reach into another's keys gets a length that the kernels report.
        is_sound = (used >= skipped) & (used <= ends) & (torch.zeros_like(used) <= skipped)
        ends, starts = torch.where(is_sound, firsts + used, -1), firsts + skipped
    extras = Extras(None, slopes, sinks, None, cu_seqlens_q, None, ends, block_table, starts)
    return attend(q, k, v, extras, scalars, None, query_hint(max_seqlen_q))
