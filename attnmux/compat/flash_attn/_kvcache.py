"""`flash_attn_with_kvcache`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_count, check_shape, check_tensor
from attnmux.backends._index_errors import Fault, Kind, reject
from attnmux.backends._kvcache import Rotary
from attnmux.backends._layout import new_dense
from attnmux.compat.flash_attn._translate import check_rank, flash_lse, keywords
from attnmux.dispatch import route
from attnmux.dispatch.api.append import append_kv
from attnmux.dispatch.inputs import context_parallel, values
from attnmux.dispatch.inputs.arguments import Scalars, parse
from attnmux.dispatch.inputs.interception import must_use_op, wants_gradient
from attnmux.dispatch.inputs.kvcache import check_rotary
from attnmux.dispatch.ops import paged
from attnmux.dispatch.planning import writes
from attnmux.dispatch.planning.describe import Request
from attnmux.dispatch.planning.plan import plan_for
from attnmux.problem import INDEX_DTYPES, OPEN, Extras, Options


def _per_sequence(name: str, tensor: Any, q: Tensor) -> Tensor:
    check_tensor(name, tensor, q.device, INDEX_DTYPES)
    check_shape(name, tensor, "(batch,)", q.shape[0])
    return tensor  # type: ignore[no-any-return]


def _lengths(cache_seqlens: Any, q: Tensor, capacity: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens.to(q.device).expand(q.shape[0]) if cache_seqlens.dim() == 0 else cache_seqlens
        return _per_sequence("cache_seqlens", lengths, q)
    length = capacity if cache_seqlens is None else check_count("cache_seqlens", cache_seqlens, 0)
    if length > capacity:
        raise ValueError(f"cache_seqlens is {length}, but the cache holds only {capacity} tokens of each sequence")
    return torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)


def _query_steps(q: Tensor, options: Options) -> int:
    """Queries take the positions of the new keys if attention is causal or windowed, and otherwise all the first."""
    return q.shape[1] if options.left != OPEN or options.right != OPEN else 1


def _check_positions(lengths: Tensor, steps: int, cos: Tensor) -> None:
    reject(Fault(Kind.NO_ROTARY_ROOM, lengths, lengths > len(cos) - steps, len(cos)), "cache_seqlens")


def _rotated_query(q: Tensor, lengths: Tensor, steps: int, new_tokens: int, rotary: Rotary) -> Tensor:
    if values.checks_values(q):
        _check_positions(lengths, steps, rotary.cos)
    positions = lengths[:, None].expand(q.shape[:2])
    if steps > 1:  # if any position of a sequence is past the table, all its queries take that one, and so NaN
        last = lengths[:, None] + (max(steps, new_tokens) - 1)
        positions = torch.where(last < len(rotary.cos), positions + torch.arange(steps, device=q.device), last)
    rotated = new_dense(q, tuple(q.shape)).copy_(q)
    by_token = rotated.flatten(0, 1)  # a copy, if the tokens have no single stride
    if by_token.numel() and rotary.cos.numel():
        writes.rotate([by_token], positions.flatten(), None, rotary)
    return rotated.copy_(by_token.view(q.shape)) if by_token.data_ptr() != rotated.data_ptr() else rotated


def _attend_appended(
    extras: Extras,
    options: Options,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    max_seqlen_q: int | None,
    old_lens: Tensor,
    new_tokens: int,
    rotary_cos: Any,
    rotary_sin: Any,
    rotary_interleaved: bool,
) -> tuple[Tensor, Tensor | None]:
    """The steps after the append. A fault that it has just found is for the next call to raise, so no `Plan.start`."""
    if rotary_cos is not None:
        rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved)
        query = _rotated_query(query, old_lens, _query_steps(query, options), new_tokens, rotary)
    plan = plan_for(Request(query, key_cache, value_cache, extras, options))
    if values.checks_values(query):
        values.check_indices(options, query, key_cache, value_cache, extras)
    plan.choice.announce()
    return plan.kernels.forward(plan.call, query, key_cache, value_cache, extras, None, options.return_lse)


_attend_appended_op = paged.define(
    "flash_attend_appended",
    _attend_appended,
    ", Tensor old_lens, SymInt new_tokens, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved",
)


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
    window_size: Sequence[int] = (-1, -1),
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
    context_parallel.refuse("flash_attn_with_kvcache")
    check_rank("q", q, "batch", "queries", "heads", "head dim")
    check_rank("k_cache", k_cache, "rows or pages", "slots", "KV heads", "head dim")
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together, got only one")
    if k is None and (rotary_cos is not None or rotary_sin is not None):
        raise ValueError("rotary_cos and rotary_sin need the new k and v")
    if k is not None:
        check_rank("k", k, "batch", "new tokens", "KV heads", "head dim")
        if cache_seqlens is None:
            raise ValueError("k and v need cache_seqlens, which says where to write them")
    if block_table is not None:
        check_rank("block_table", block_table, "batch", "pages of a sequence")
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx does not go with block_table, which already names each sequence's pages")
    elif cache_batch_idx is not None:  # a row of a dense cache is one page
        block_table = _per_sequence("cache_batch_idx", cache_batch_idx, q)[:, None]

    lengths = _lengths(cache_seqlens, q, k_cache.shape[1] * (1 if block_table is None else block_table.shape[1]))
    ends = lengths if k is None else lengths.add(lengths >= 0, alpha=k.shape[1])  # a negative length must stay one
    starts = None if cache_leftpad is None else _per_sequence("cache_leftpad", cache_leftpad, q)
    extras = Extras(alibi_slopes=alibi_slopes, seq_lens=ends, block_table=block_table, seq_starts=starts)
    scalars = Scalars(
        num_splits=num_splits or None,
        return_lse=return_softmax_lse,
        **keywords(softmax_scale, causal, window_size, softcap),
    )
    if k is None or v is None:
        result = route.attend(q, k_cache, v_cache, extras, (*scalars,), None)
        return (result[0], flash_lse(result[1])) if return_softmax_lse else result

    # Every check comes before anything is written.
    q, k_cache, v_cache, extras, options, _ = parse(q, k_cache, v_cache, extras, scalars)
    intercepted = must_use_op(q, k_cache, v_cache, *extras, rotary_cos, rotary_sin)
    if not intercepted and values.checks_values(q):
        values.check_indices(options, q, k_cache, v_cache, extras)
        if rotary_cos is not None:
            check_rotary(k, rotary_cos, rotary_sin)
            _check_positions(lengths, max(_query_steps(q, options), k.shape[1]), rotary_cos)
    rotary: dict[str, Any] = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    append_kv(k, v, k_cache, v_cache, block_table, lengths, **rotary, rotary_interleaved=rotary_interleaved)
    has_learnt_rotary = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in rotary.values()
    )
    needs_op = intercepted or has_learnt_rotary or wants_gradient(q, k_cache, v_cache, extras)
    attend: Callable[..., Any] = _attend_appended_op if needs_op else _attend_appended
    out, lse = attend(
        extras, options, query=q, key_cache=k_cache, value_cache=v_cache, max_seqlen_q=None,
        old_lens=lengths, new_tokens=k.shape[1], **rotary, rotary_interleaved=bool(rotary_interleaved),
    )  # fmt: skip
    return (out, flash_lse(lse)) if options.return_lse else out
