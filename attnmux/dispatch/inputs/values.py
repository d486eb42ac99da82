"""The checks of what index tensors hold. They read those, so on a GPU they run only on request."""

import os

import torch
from torch import Tensor

from attnmux.backends._index_errors import Kind, describe, reject
from attnmux.backends._kvcache import cache_of, read_faults
from attnmux.problem import OPEN, Extras, Options

# A miss in `os.environ` raises and catches a KeyError, which would be a fifth of a call's time in Python.
RAW_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
CHECK_VARIABLE = os.environ.encodekey("ATTNMUX_CHECK")


def checks_values(tensor: Tensor) -> bool:
    """Whether to read a call's index tensors. A GPU has a mailbox, so we wait for one only on request."""
    if not tensor.is_cuda:
        return not tensor.is_meta
    is_asked = CHECK_VARIABLE in RAW_ENVIRONMENT and os.environ["ATTNMUX_CHECK"].lower() in ("1", "true", "on", "yes")
    return is_asked and not torch.cuda.is_current_stream_capturing()


def check_offsets(name: str, offsets: Tensor, tokens: int) -> None:
    previous = 0
    for index, offset in enumerate(offsets.tolist()):
        if not previous <= offset <= tokens:
            raise ValueError(describe(Kind.QUERY_OFFSET, (index,), offset, tokens, name))
        previous = offset


def token_counts(name: str, offsets: Tensor | None, tokens: Tensor) -> Tensor:
    """How many tokens each sequence has, from checked offsets."""
    if offsets is None:
        return torch.full((len(tokens),), tokens.shape[1], device=tokens.device)
    check_offsets(name, offsets, len(tokens))
    return offsets.long().diff()


def _check_longest(name: str, limit: int | None, counts: Tensor, unit: str) -> None:
    if limit is not None and len(counts) and (most := int(counts.max())) > limit:
        raise ValueError(f"{name} is {limit}, but sequence {int(counts.argmax())} has {most} {unit}")


def check_indices(
    options: Options,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> None:
    """Those of a packed or a paged call."""
    queries = token_counts("cu_seqlens_q", extras.cu_seqlens_q, query)
    if extras.seq_lens is None:
        keys = token_counts("cu_seqlens_k", extras.cu_seqlens_k, key)
        _check_longest("max_seqlen_q", max_seqlen_q, queries, "tokens")
        _check_longest("max_seqlen_k", max_seqlen_k, keys, "tokens")
        return
    _check_longest("max_seqlen_q", max_seqlen_q, queries, "queries")
    left = options.left if options.bottom_right else OPEN
    for fault in read_faults(left, cache_of(key, value, extras), extras.seq_starts, queries):
        reject(fault)
