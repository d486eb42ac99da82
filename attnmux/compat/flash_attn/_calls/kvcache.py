"""Attention over a cache, after an append to it."""

from marshal import dumps
from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_count, check_shape, check_tensor
from attnmux._private import any_autocast
from attnmux.backends._index_errors import Fault, Kind, reject
from attnmux.backends._kvcache import Cache, Rotary, advanced
from attnmux.backends._layout import new_dense
from attnmux.backends._registry import new_cache, remember
from attnmux.compat.flash_attn._calls.attention import query_hint
from attnmux.compat.flash_attn._calls.translate import check_rank, refuse
from attnmux.dispatch.api.append import append_kv
from attnmux.dispatch.inputs import context_parallel, values
from attnmux.dispatch.inputs.arguments import Scalars, parse, parse_options
from attnmux.dispatch.inputs.autocast import cast_for_cache
from attnmux.dispatch.inputs.interception import must_use_op
from attnmux.dispatch.inputs.kvcache import check_rotary
from attnmux.dispatch.ops import append, paged
from attnmux.dispatch.planning import writes
from attnmux.dispatch.planning.describe import Request
from attnmux.dispatch.planning.plan import Plan, plan_for
from attnmux.dispatch.route import attend
from attnmux.problem import INDEX_DTYPES, NO_EXTRAS, OPEN, Extras, Options, all_extras

_AFTER_STARTS = NO_EXTRAS[Extras._fields.index("seq_starts") + 1 :]
_options: dict[bytes, Options] = new_cache()


def _per_sequence(name: str, tensor: Any, q: Tensor, batch: int) -> Tensor:
    check_tensor(name, tensor, q.device, INDEX_DTYPES)
    check_shape(name, tensor, "(batch,)", batch)
    return tensor  # type: ignore[no-any-return]


def _lengths(cache_seqlens: Any, q: Tensor, batch: int, capacity: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens.to(q.device).expand(batch) if cache_seqlens.dim() == 0 else cache_seqlens
        return _per_sequence("cache_seqlens", lengths, q, batch)
    length = capacity if cache_seqlens is None else check_count("cache_seqlens", cache_seqlens, 0)
    if length > capacity:
        raise ValueError(f"cache_seqlens is {length}, but the cache holds only {capacity} tokens of each sequence")
    return torch.full((batch,), length, dtype=torch.int32, device=q.device)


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


def _finish(
    plan: Plan, query: Tensor, key_cache: Tensor, value_cache: Tensor, extras: Extras, old_lens: Tensor,
    new_tokens: int, rotary: Rotary | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The steps after the append. A fault that it has just found is for the next call to raise, so no `Plan.start`."""
    if rotary is not None:
        query = _rotated_query(query, old_lens, _query_steps(query, plan.options), new_tokens, rotary)
    plan.choice.announce()
    return plan.kernels.forward(plan.call, query, key_cache, value_cache, extras, None, plan.call.return_lse)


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
    plan = plan_for(Request(query, key_cache, value_cache, extras, options, max_seqlen_q=max_seqlen_q))
    if values.checks_values(query):
        values.check_indices(options, query, key_cache, value_cache, extras)
    rotary = None if rotary_cos is None else Rotary(rotary_cos, rotary_sin, rotary_interleaved)
    return _finish(plan, query, key_cache, value_cache, extras, old_lens, new_tokens, rotary)


_attend_appended_op = paged.define(
    "flash_attend_appended",
    _attend_appended,
    ", Tensor old_lens, SymInt new_tokens, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved",
)


def _check_new_tokens(k: Any, v: Any, cache_seqlens: Any, rotary: Any, cu_seqlens_q: Any, cu_seqlens_k: Any) -> None:
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together, got only one")
    if k is None:
        raise ValueError("rotary_cos, rotary_sin and cu_seqlens_k_new need the new k and v")
    if cu_seqlens_k is not None:
        check_rank("k", k, "new tokens", "KV heads", "head dim")
        check_rank("cu_seqlens_k_new", cu_seqlens_k, "batch + 1")
    elif not (isinstance(k, Tensor) and k.dim() == 4):
        check_rank("k", k, "batch", "new tokens", "KV heads", "head dim")
    if cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, which says where to write them")
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        refuse(**{"rotary_cos with packed tokens": rotary})


def _checked(scalars: tuple[Any, ...]) -> Options:
    """Filed as the route files them, by bytes that tell True from 1."""
    try:
        key = dumps(scalars, 2)
    except ValueError:
        return parse_options(Scalars(*scalars))
    if (options := _options.get(key)) is None:
        remember(_options, key, options := parse_options(Scalars(*scalars)))
    return options


def _requires_grad(*tensors: Any) -> bool:
    for tensor in tensors:  # noqa: SIM110, since `any` takes three times as long
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: Any,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    scalars: tuple[Any, ...],
    rotary_interleaved: bool = True,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: Any = None,
) -> Any:
    """The arguments of `flash_attn_with_kvcache`. Returns the output, or that and the LSE."""
    context_parallel.refuse("flash_attn_with_kvcache")
    if cu_seqlens_q is not None:
        check_rank("cu_seqlens_q", cu_seqlens_q, "batch + 1")
        check_rank("q", q, "tokens", "heads", "head dim")
    elif not (isinstance(q, Tensor) and q.dim() == 4):
        check_rank("q", q, "batch", "queries", "heads", "head dim")
    if not (isinstance(k_cache, Tensor) and k_cache.dim() == 4):
        check_rank("k_cache", k_cache, "rows or pages", "slots", "KV heads", "head dim")
    if not (k is v is rotary_cos is rotary_sin is cu_seqlens_k_new is None):
        _check_new_tokens(k, v, cache_seqlens, rotary_cos, cu_seqlens_q, cu_seqlens_k_new)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if block_table is not None:
        if not (isinstance(block_table, Tensor) and block_table.dim() == 2):
            check_rank("block_table", block_table, "batch", "pages of a sequence")
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx does not go with block_table, which already names each sequence's pages")
    elif cache_batch_idx is not None:  # a row of a dense cache is one page
        block_table = _per_sequence("cache_batch_idx", cache_batch_idx, q, batch)[:, None]

    lengths = cache_seqlens
    if not (isinstance(lengths, Tensor) and lengths.shape == (batch,) and lengths.dtype is torch.int32):
        lengths = _lengths(lengths, q, batch, k_cache.shape[1] * (1 if block_table is None else block_table.shape[1]))
    starts = None if cache_leftpad is None else _per_sequence("cache_leftpad", cache_leftpad, q, batch)
    hint = None if max_seqlen_q is None or cu_seqlens_q is None else query_hint(max_seqlen_q)
    extras = all_extras((None, slopes, sinks, None, cu_seqlens_q, None, lengths, block_table, starts, *_AFTER_STARTS))
    if k is None or v is None:
        return attend(q, k_cache, v_cache, extras, scalars, None, hint)

    # Every check comes before anything is written.
    needs_op = must_use_op(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, lengths, starts, block_table, slopes, sinks, cu_seqlens_q,
        cu_seqlens_k_new,
    )  # fmt: skip
    if cu_seqlens_k_new is not None:
        check_shape("cu_seqlens_k_new", cu_seqlens_k_new, "(batch + 1,)", batch + 1)
    new_tokens = k.shape[-3]
    interleaved = bool(rotary_interleaved)
    if needs_op:
        q, k_cache, v_cache, extras, options, _ = parse(q, k_cache, v_cache, extras, Scalars(*scalars))
    else:
        if any_autocast():
            q, k, v = (cast_for_cache(each, k_cache) for each in (q, k, v))
        options = _checked(scalars)
        plan = plan_for(Request(q, k_cache, v_cache, extras, options, False, False, hint))
        if values.checks_values(q):
            appended = extras._replace(seq_lens=advanced(lengths, k, cu_seqlens_k_new))
            values.check_indices(options, q, k_cache, v_cache, appended, hint)
            if rotary_cos is not None:
                check_rotary(k, rotary_cos, rotary_sin)
                _check_positions(lengths, max(_query_steps(q, options), new_tokens), rotary_cos)
        # The op has the backward that raises.
        needs_op = torch.is_grad_enabled() and _requires_grad(
            q, k_cache, v_cache, rotary_cos, rotary_sin, slopes, sinks
        )

    if needs_op:
        rotary: Any = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "rotary_interleaved": interleaved}
        append_kv(k, v, k_cache, v_cache, block_table, lengths, cu_seqlens=cu_seqlens_k_new, **rotary)
        extras = extras._replace(seq_lens=advanced(lengths, k, cu_seqlens_k_new))
        out, lse = _attend_appended_op(
            extras, options, query=q, key_cache=k_cache, value_cache=v_cache, max_seqlen_q=hint, old_lens=lengths,
            new_tokens=new_tokens, **rotary,
        )  # fmt: skip
    else:
        cache, ends = Cache(k_cache, v_cache, block_table, lengths), torch.empty_like(lengths)
        append.run(k, v, cache, cu_seqlens_k_new, rotary_cos, rotary_sin, interleaved, plan.token, ends)
        extras = all_extras((None, slopes, sinks, None, cu_seqlens_q, None, ends, block_table, starts, *_AFTER_STARTS))
        rotary = None if rotary_cos is None else Rotary(rotary_cos, rotary_sin, interleaved)  # type: ignore[arg-type]
        out, lse = _finish(plan, q, k_cache, v_cache, extras, lengths, new_tokens, rotary)
    return (out, lse) if options.return_lse else out
