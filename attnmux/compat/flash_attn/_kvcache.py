"""`flash_attn_with_kvcache`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux.backends._cache import Cache, PagedExtras, Rotary
from attnmux.backends._index_errors import Fault, Kind, reject
from attnmux.backends._layout import new_dense
from attnmux.compat.flash_attn._translate import check_rank, flash_lse, keywords
from attnmux.dispatch import cache_arguments, cache_plan, context_parallel, paged
from attnmux.dispatch.append import append_kv, check_rotary
from attnmux.dispatch.arguments import must_use_op
from attnmux.problem import INDEX_DTYPES, OPEN, check_tensor


def _per_sequence(name: str, tensor: Any, q: Tensor) -> Tensor:
    check_tensor(name, tensor, q.device, INDEX_DTYPES)
    cache_arguments.check_shape(name, tensor, "(batch,)", q.shape[0])
    return tensor  # type: ignore[no-any-return]


def _lengths(cache_seqlens: Any, q: Tensor, capacity: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens.to(q.device).expand(q.shape[0]) if cache_seqlens.dim() == 0 else cache_seqlens
        return _per_sequence("cache_seqlens", lengths, q)
    length = capacity if cache_seqlens is None else cache_arguments.check_count("cache_seqlens", cache_seqlens, 0)
    if length > capacity:
        raise ValueError(f"cache_seqlens is {length}, but the cache holds only {capacity} tokens of each sequence")
    return torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)


def _query_steps(q: Tensor, options: paged.PagedOptions) -> int:
    """Queries take the positions of the new keys if attention is causal or windowed, and otherwise all the first."""
    return q.shape[1] if options.left != OPEN or options.right != OPEN else 1


def _check_positions(lengths: Tensor, steps: int, cos: Tensor) -> None:
    reject(Fault(Kind.NO_ROTARY_ROOM, lengths, lengths > len(cos) - steps, len(cos)), "cache_seqlens")


def _rotated_query(q: Tensor, lengths: Tensor, steps: int, new_tokens: int, rotary: Rotary) -> Tensor:
    if cache_arguments.checks_values(q):
        _check_positions(lengths, steps, rotary.cos)
    positions = lengths[:, None].expand(q.shape[:2])
    if steps > 1:  # if any position of a sequence is past the table, all its queries take that one, and so NaN
        last = lengths[:, None] + (max(steps, new_tokens) - 1)
        positions = torch.where(last < len(rotary.cos), positions + torch.arange(steps, device=q.device), last)
    rotated = new_dense(q, tuple(q.shape)).copy_(q)
    by_token = rotated.flatten(0, 1)  # a copy, if the tokens have no single stride
    if by_token.numel() and rotary.cos.numel():
        cache_plan.rotate([by_token], positions.flatten(), None, rotary)
    return rotated.copy_(by_token.view(q.shape)) if by_token.data_ptr() != rotated.data_ptr() else rotated


def _attend_appended(
    q: Tensor,
    cache: Cache,
    extras: PagedExtras,
    options: paged.PagedOptions,
    lengths: Tensor,
    new_tokens: int,
    cos: Any,
    sin: Any,
    interleaved: bool,
) -> tuple[Tensor, Tensor | None]:
    """The steps after the append. A fault that it has just found is for the next call to raise."""
    if cos is not None:
        q = _rotated_query(q, lengths, _query_steps(q, options), new_tokens, Rotary(cos, sin, interleaved))
    return paged.run(q, cache, extras, options, None, is_first=False)


paged.define_op(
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
    cache = cache_arguments.make_cache(k_cache, v_cache, block_table, ends, None, None)
    starts = None if cache_leftpad is None else _per_sequence("cache_leftpad", cache_leftpad, q)
    extras = PagedExtras(alibi_slopes=alibi_slopes, seq_starts=starts)
    options = paged.parse_paged_options(
        num_splits=num_splits or None,
        return_lse=return_softmax_lse,
        **keywords(softmax_scale, causal, window_size, softcap),
    )
    if k is None or v is None:
        result = paged.attend_cache(q, cache, extras, options, None)
    else:
        if torch._C._is_any_autocast_enabled():
            q = cache_arguments.autocast(q, k_cache)
        inputs = q, *cache[:4], *extras, rotary_cos, rotary_sin
        intercepted = must_use_op(*inputs)
        checks_values = not intercepted and cache_arguments.checks_values(q)
        paged.check_call(q, cache, extras, options, checks_values)  # before anything is written
        if checks_values and rotary_cos is not None:
            check_rotary(k, rotary_cos, rotary_sin)
            _check_positions(lengths, max(_query_steps(q, options), k.shape[1]), rotary_cos)
        append_kv(
            k, v, k_cache, v_cache, block_table, lengths,
            rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
        )  # fmt: skip
        more = lengths, k.shape[1], rotary_cos, rotary_sin, bool(rotary_interleaved)
        if intercepted or paged.needs_gradient(*inputs):
            out, lse = torch.ops.attnmux.flash_attend_appended.default(q, *cache, *extras, *options, *more)
        else:
            out, lse = _attend_appended(q, cache, extras, options, *more)
        result = (out, lse) if options.return_lse else out
    return (result[0], flash_lse(result[1])) if options.return_lse else result
