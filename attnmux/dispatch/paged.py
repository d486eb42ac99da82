"""Attention over a paged KV cache, and its registered op, `attnmux::paged_forward`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux.backends import _registry
from attnmux.backends._cache import Cache, PagedCall, PagedExtras, read_faults
from attnmux.backends._index_errors import mailboxes, raise_pending, reject
from attnmux.backends._layout import dense_strides, new_dense
from attnmux.dispatch import arguments, cache_plan, context_parallel, flops, select
from attnmux.dispatch import cache_arguments as checks
from attnmux.dispatch.explain import Explanation
from attnmux.dispatch.ops import library
from attnmux.dispatch.overlap import check_apart
from attnmux.dispatch.plan_cache import PlanCache, signature, split_length
from attnmux.dispatch.prefill import Prefill, plan_prefill
from attnmux.problem import DTYPES, OPEN, Problem, _check_broadcasts_to, check_tensor, parse_options, stats_dtype

_SOFTCAP_LIMITS = (torch.finfo(torch.float32).tiny, 2.0**100)  # beyond them fp32 would give NaN
_INPUT_NAMES = ("query", "key_cache", "value_cache", *Cache._fields[2:6], *PagedExtras._fields)

_plans: PlanCache["_Plan"] = PlanCache()


class PagedOptions(NamedTuple):
    """The scalar arguments, in the order of the op's schema."""

    scale: float | None
    enable_gqa: bool
    left: int
    right: int
    bottom_right: bool
    softcap: float | None
    return_lse: bool
    max_seqlen_q: int | None
    num_splits: int
    backend: str | None


_HINT = PagedOptions._fields.index("max_seqlen_q")  # a length, so no part of a call's kind


class _Plan(NamedTuple):
    served: cache_plan.Served
    call: PagedCall
    value_dim: int
    prefill: Prefill | None


def parse_paged_options(
    is_causal: Any = True,
    enable_gqa: Any = True,
    max_seqlen_q: Any = None,
    num_splits: Any = None,
    scale: Any = None,
    causal_align: Any = "bottom_right",
    window: Any = None,
    softcap: Any = None,
    return_lse: Any = False,
    deterministic: Any = None,
    backend: Any = None,
) -> PagedOptions:
    names = arguments.join_backend(backend)
    dense = parse_options(
        0.0, is_causal, scale, enable_gqa, causal_align, window, softcap, return_lse, deterministic, names
    )
    if isinstance(max_seqlen_q, Tensor) and not max_seqlen_q.is_cpu:
        max_seqlen_q = None  # no kernel needs it, and reading it would make the host wait
    return PagedOptions(
        dense.scale,
        dense.enable_gqa,
        dense.left,
        dense.right,
        dense.bottom_right,
        dense.softcap,
        dense.return_lse,
        None if max_seqlen_q is None else checks.check_count("max_seqlen_q", max_seqlen_q, 0),
        0 if num_splits is None else checks.check_count("num_splits", num_splits, 1),
        names,
    )


def _check_tensors(query: Tensor, cache: Cache, extras: PagedExtras, enable_gqa: bool) -> tuple[int, ...]:
    """Returns the shape of the output."""
    sequences = checks.check_tokens("query", query, "cu_seqlens_q", extras.cu_seqlens_q)
    checks.check_cache(cache, query, sequences)
    heads, kv_heads = query.shape[-2], cache.key.shape[2]
    if heads != kv_heads and kv_heads != 1:
        if not enable_gqa:
            raise ValueError(f"without enable_gqa, the cache needs query's {heads} heads or 1, got {kv_heads}")
        if kv_heads == 0 or heads % kv_heads != 0:
            raise ValueError(f"the heads of the cache ({kv_heads}) must divide the heads of query ({heads})")
    if extras.alibi_slopes is not None:
        check_tensor("alibi_slopes", extras.alibi_slopes, query.device, DTYPES)
        _check_broadcasts_to("alibi_slopes", extras.alibi_slopes, (sequences, heads), "(sequences, heads)")
    if extras.sinks is not None:
        check_tensor("sinks", extras.sinks, query.device, DTYPES)
        checks.check_shape("sinks", extras.sinks, "(heads,)", heads)
    if extras.seq_starts is not None:
        check_tensor("seq_starts", extras.seq_starts, query.device, checks.INDEX_DTYPES)
        checks.check_shape("seq_starts", extras.seq_starts, "(sequences,)", sequences)
    return (*query.shape[:-1], cache.value.shape[3])


def _check_values(query: Tensor, cache: Cache, extras: PagedExtras, options: PagedOptions) -> None:
    queries = checks.token_counts("cu_seqlens_q", extras.cu_seqlens_q, query)
    if options.max_seqlen_q is not None and (queries > options.max_seqlen_q).any():
        longest = int(queries.argmax())
        raise ValueError(
            f"max_seqlen_q is {options.max_seqlen_q}, but sequence {longest} has {queries[longest]} queries"
        )
    for fault in read_faults(_paged_call(query, options), cache, extras.seq_starts, queries):
        reject(fault)


def check_call(query: Tensor, cache: Cache, extras: PagedExtras, options: PagedOptions, values: bool) -> None:
    """The checks of `run`, for a caller that must make them before it writes to the cache."""
    _check_tensors(query, cache, extras, options.enable_gqa)
    if values:
        _check_values(query, cache, extras, options)


def _lse_shape(query: Tensor) -> tuple[int, ...]:
    *batch, tokens, heads, _ = query.shape
    return (*batch, heads, tokens)


def _describe(query: Tensor, cache: Cache, extras: PagedExtras, options: PagedOptions) -> Problem:
    return cache_plan.describe(query, cache)._replace(
        window=options.left != OPEN or options.right > 0,
        softcap=options.softcap is not None,
        alibi=extras.alibi_slopes is not None,
        sinks=extras.sinks is not None,
    )


def _paged_call(query: Tensor, options: PagedOptions) -> PagedCall:
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if options.scale is None else options.scale
    softcap = options.softcap
    if softcap is not None and query.dtype != torch.float64:
        softcap = min(max(softcap, _SOFTCAP_LIMITS[0]), _SOFTCAP_LIMITS[1])
    return PagedCall(scale, options.left, options.right, options.bottom_right, softcap, options.num_splits)


def _make_plan(query: Tensor, cache: Cache, extras: PagedExtras, options: PagedOptions, allowed: str | None) -> _Plan:
    value_dim = _check_tensors(query, cache, extras, options.enable_gqa)[-1]
    call = _paged_call(query, options)
    served = cache_plan.serve(_describe(query, cache, extras, options), allowed)
    return _Plan(served, call, value_dim, plan_prefill(served.kernels, call, query, cache, allowed))


def run(
    query: Tensor, cache: Cache, extras: PagedExtras, options: PagedOptions, out: Tensor | None, is_first: bool = True
) -> tuple[Tensor, Tensor | None]:
    """An eager call on plain tensors. Only the first step of a public call raises an earlier call's error."""
    context_parallel.refuse("paged_attention")
    allowed = cache_plan.allowed_names(options.backend)
    try:
        (query_kind, tokens), (cache_kind, columns) = split_length(query, -3), cache_plan.split_columns(cache)
        scalars = cache[6:], options[:_HINT], options[_HINT + 1 :], allowed
        kind = query_kind, cache_kind, signature(*extras), scalars
    except (AttributeError, RuntimeError):  # None, or a nested tensor
        _check_tensors(query, cache, extras, options.enable_gqa)
        raise
    plan = _plans.find(kind, tokens, columns)
    if plan is None:
        with _registry.preferences_lock:
            plan = _make_plan(query, cache, extras, options, allowed)
            _plans.add(kind, tokens, columns, cache_plan.length_limits(query, cache), plan)
    if mailboxes and is_first:
        raise_pending(plan.served.problem.device)
    if checks.checks_values(query):
        _check_values(query, cache, extras, options)
    *rows, _ = query.shape
    shape = (*rows, plan.value_dim)
    if out is None:
        out = new_dense(query, shape)
    else:
        arguments.check_out(out, query, shape, False)
        check_apart("out", out, zip(_INPUT_NAMES, (query, *cache[:6], *extras), strict=True))
        torch.autograd.graph.increment_version(out)
    plan.served.announce()
    lse = query.new_empty(*_lse_shape(query), dtype=stats_dtype(query.dtype)) if options.return_lse else None
    if plan.prefill is not None and plan.prefill.is_worthwhile(tokens, extras, options.max_seqlen_q):
        plan.prefill.attend(plan.call, query, cache, extras, out, lse)
    else:
        plan.served.kernels.attend(plan.call, query, cache, extras, out, lse)
    return out, lse


def needs_gradient(*inputs: Any) -> bool:
    """Such a call goes through an op, whose backward says that there is none."""
    return torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in inputs)


def attend_cache(query: Tensor, cache: Cache, extras: PagedExtras, options: PagedOptions, out: Tensor | None) -> Any:
    """`paged_attention` from parsed arguments. Unlike it, this takes left padding."""
    if torch._C._is_any_autocast_enabled():
        query = checks.autocast(query, cache.key, out)
    inputs = (query, *cache[:6], *extras)
    needs_grad = needs_gradient(*inputs)
    if needs_grad or arguments.must_use_op(*inputs, out):
        shape = _check_tensors(query, cache, extras, options.enable_gqa)
        if out is not None:
            arguments.check_out(out, query, shape, needs_grad)
        flops.add_formulas()
        result, lse = torch.ops.attnmux.paged_forward.default(query, *cache, *extras, *options)
        result = result if out is None else out.copy_(result)
    else:
        result, lse = run(query, cache, extras, options, out)
    return (result, lse) if options.return_lse else result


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
) -> Any:
    """Attention of new queries over a KV cache, for inference. From `scale` on, the arguments are the dense call's.

    Args:
        query: (B, Sq, H, D), or (T, H, D) with `cu_seqlens_q`.
        key_cache: (pages, page_size, Hk, D), in query's dtype or an fp8 one. Any strides.
        value_cache: (pages, page_size, Hk, Dv).
        block_table: (B, columns), each sequence's pages in order. None: a dense cache, whose row i is sequence i.
        seq_lens: (B,), each sequence's keys, those of the new queries included.
        is_causal: hides the keys after each query's diagonal.
        enable_gqa: lets Hk be a divisor of H.
        cu_seqlens_q: (B + 1,), where each sequence's queries start.
        max_seqlen_q: optional. It is checked where the offsets are, and is otherwise only a hint for speed.
        k_scale: multiplies the cached keys: a number, or a tensor with one element or one for each KV head.
        v_scale: the same for the values.
        num_splits: cuts each sequence's keys into this many parts, which makes its result independent of the rest of
            the batch. None shares the keys out evenly over the GPU.

    Returns:
        The output, (B, Sq, H, Dv) or (T, H, Dv); with `return_lse`, also the LSE, (B, H, Sq) or (H, T).

    Raises:
        ValueError, TypeError: an argument is wrong. Lengths, offsets and page numbers are checked on the CPU or with
            ATTNMUX_CHECK=1. Otherwise a bad one gives its sequence NaN, and the next call on that GPU raises.
        NoBackendError: every allowed backend refuses the call.
    """
    options = parse_paged_options(
        is_causal, enable_gqa, max_seqlen_q, num_splits, scale, causal_align, window, softcap, return_lse,
        deterministic, backend,
    )  # fmt: skip
    cache = checks.make_cache(key_cache, value_cache, block_table, seq_lens, k_scale, v_scale)
    return attend_cache(query, cache, PagedExtras(cu_seqlens_q, alibi_slopes, sinks), options, out)


def explain_paged(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | None,
    seq_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    **keywords: Any,
) -> Explanation:
    """Says how `paged_attention` would serve these arguments, without running it, as `explain` does."""
    options = parse_paged_options(**keywords)
    cache = checks.make_cache(key_cache, value_cache, block_table, seq_lens, k_scale, v_scale)
    extras = PagedExtras(cu_seqlens_q, alibi_slopes, sinks)
    query = checks.autocast(query, key_cache, out)
    shape = _check_tensors(query, cache, extras, options.enable_gqa)
    if out is not None:
        arguments.check_out(out, query, shape, False)
    accepting, refusals = select.survey(
        _describe(query, cache, extras, options), cache_plan.allowed_names(options.backend)
    )
    return Explanation(next(iter(accepting), None), refusals)


def _split(args: tuple[Any, ...]) -> tuple[Tensor, Cache, PagedExtras, PagedOptions]:
    return args[0], Cache(*args[1:9]), PagedExtras(*args[9:13]), PagedOptions(*args[13:23])


def _fake_op(*args: Any) -> tuple[Tensor, Tensor]:
    query, cache, extras, options = _split(args)
    shape = _check_tensors(query, cache, extras, options.enable_gqa)
    lse = query.new_empty(_lse_shape(query) if options.return_lse else (0,), dtype=stats_dtype(query.dtype))
    return query.new_empty_strided(shape, dense_strides(shape, query.stride())), lse


def _refuse_backward(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(
        "paged_attention is for inference and has no gradient; run it under torch.no_grad(), or train with "
        "scaled_dot_product_attention or varlen_attention"
    )


def _call_cast(op: Callable[..., Any], query: Tensor, key_cache: Tensor, *rest: Any) -> Any:
    return op(checks.autocast(query, key_cache), key_cache, *rest)


def define_op(name: str, attend: Callable[..., tuple[Tensor, Tensor | None]], more_arguments: str = "") -> None:
    """Registers `attend(query, cache, extras, options, *more)` as `attnmux::<name>`, with those flattened."""

    def kernel(*args: Any) -> tuple[Tensor, Tensor]:
        out, lse = attend(*_split(args), *args[23:])
        return out, out.new_empty(0, dtype=stats_dtype(out.dtype)) if lse is None else lse

    library.define(
        f"{name}(Tensor query, Tensor key_cache, Tensor value_cache, Tensor? block_table, Tensor seq_lens, "
        "Tensor? k_scale, Tensor? v_scale, float k_factor, float v_factor, Tensor? cu_seqlens_q, Tensor? alibi_slopes, "
        "Tensor? sinks, Tensor? seq_starts, float? scale, bool enable_gqa, SymInt left, SymInt right, "
        "bool bottom_right, float? softcap, bool return_lse, SymInt? max_seqlen_q, SymInt num_splits, str? backend"
        f"{more_arguments}) -> (Tensor out, Tensor lse)",
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
    )
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnmux::{name}", _fake_op, lib=library)
    torch.library.register_autograd(f"attnmux::{name}", _refuse_backward, lib=library)
    cache_plan.register_autocast(name, _call_cast)


define_op("paged_forward", functools.partial(run, out=None))
