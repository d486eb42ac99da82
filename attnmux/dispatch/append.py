"""Writing new keys and values into a KV cache, and its registered op, `attnmux::append_kv`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnmux.backends import _registry
from attnmux.backends._cache import Cache, Rotary, append_faults
from attnmux.backends._index_errors import mailboxes, raise_pending, reject
from attnmux.dispatch import cache_arguments as checks
from attnmux.dispatch import cache_plan
from attnmux.dispatch.arguments import must_use_op
from attnmux.dispatch.ops import library
from attnmux.dispatch.overlap import check_apart
from attnmux.dispatch.plan_cache import PlanCache, signature, split_length
from attnmux.problem import DTYPES, check_flag, check_tensor

_plans: PlanCache[cache_plan.Served] = PlanCache()


def _check_tensors(
    key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, cos: Tensor | None, sin: Tensor | None
) -> None:
    checks.check_cache(cache, key, checks.check_tokens("key", key, "cu_seqlens", cu_seqlens))
    check_tensor("value", value, key.device, (key.dtype,))
    checks.check_shape("key", key, "(..., KV heads, head dim)", *key.shape[:-2], *cache.key.shape[2:])
    checks.check_shape("value", value, "(..., KV heads, value dim)", *key.shape[:-2], *cache.value.shape[2:])
    check_rotary(key, cos, sin)


def check_rotary(key: Tensor, cos: Tensor | None, sin: Tensor | None) -> None:
    if cos is None and sin is None:
        return
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together, got only one")
    check_tensor("rotary_cos", cos, key.device, DTYPES)
    check_tensor("rotary_sin", sin, key.device, (cos.dtype,))
    if cos.dim() != 2 or cos.shape[0] == 0 or 2 * cos.shape[1] > key.shape[-1]:
        raise ValueError(
            f"rotary_cos must have shape (positions, pairs), with a position or more and at most "
            f"{key.shape[-1] // 2} pairs, got {tuple(cos.shape)}"
        )
    checks.check_shape("rotary_sin", sin, "(positions, pairs)", *cos.shape)


def claim_caches(cache: Cache, key: Tensor, value: Tensor) -> None:
    """Checks that the caches may be written, and tells autograd that they will be."""
    sources = [("key", key), ("value", value)]
    check_apart("key_cache", cache.key, sources)
    check_apart("value_cache", cache.value, sources)
    torch.autograd.graph.increment_version((cache.key, cache.value))


def _run(key: Tensor, value: Tensor, *rest: Any) -> None:
    cache, (cu_seqlens, cos, sin, interleaved) = Cache(*rest[:8]), rest[8:]
    allowed = cache_plan.allowed_names(None)
    try:
        (key_kind, tokens), (value_kind, values) = split_length(key, -3), split_length(value, -3)
        cache_kind, columns = cache_plan.split_columns(cache)
        kind = key_kind, value_kind, values == tokens, cache_kind, signature(cu_seqlens, cos, sin), allowed
    except (AttributeError, RuntimeError):  # None, or a nested tensor
        _check_tensors(key, value, cache, cu_seqlens, cos, sin)
        raise
    served = _plans.find(kind, tokens, columns)
    if served is None:
        _check_tensors(key, value, cache, cu_seqlens, cos, sin)
        with _registry.preferences_lock:
            served = cache_plan.serve(cache_plan.describe(key, cache, writes_cache=True), allowed)
            _plans.add(kind, tokens, columns, cache_plan.length_limits(key, cache), served)
    if mailboxes:
        raise_pending(served.problem.device)
    rotary = None if cos is None else Rotary(cos, sin, interleaved)
    if checks.checks_values(key):
        for fault in append_faults(cache, rotary, checks.token_counts("cu_seqlens", cu_seqlens, key)):
            reject(fault)
    claim_caches(cache, key, value)
    served.announce(counted=False)
    served.kernels.append(key, value, cache, cu_seqlens, rotary)


def append_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | None,
    seq_lens: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes each sequence's new keys and values into its pages, from `seq_lens` on, which the caller then advances.

    Args:
        key: (B, S, Hk, D), or (T, Hk, D) with `cu_seqlens`.
        value: (B, S, Hk, Dv) or (T, Hk, Dv).
        key_cache: (pages, page_size, Hk, D), in key's dtype or an fp8 one, which saturates. Any strides.
        value_cache: (pages, page_size, Hk, Dv).
        block_table: (B, columns), each sequence's pages in order. None: a dense cache, whose row i is sequence i.
        seq_lens: (B,), the keys that each sequence has already.
        cu_seqlens: (B + 1,), where each sequence's tokens start.
        rotary_cos: (positions, R / 2). The first R elements of each key are rotated by its position in its sequence.
        rotary_sin: the same shape.
        rotary_interleaved: pairs element 2i with 2i + 1, and not i with i + R / 2.
        k_scale: divides the keys: a number, or a tensor with one element or one for each KV head.
        v_scale: the same for the values.

    Raises:
        ValueError, TypeError: an argument is wrong. Lengths, offsets and page numbers are checked on the CPU or with
            ATTNMUX_CHECK=1. Otherwise the tokens that have a place are written, and the next call on that GPU raises.
    """
    cache = checks.make_cache(key_cache, value_cache, block_table, seq_lens, k_scale, v_scale)
    extras = cu_seqlens, rotary_cos, rotary_sin
    interleaved = check_flag("rotary_interleaved", rotary_interleaved)
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in cache[:2]):
        raise ValueError("append_kv is for inference only, but a cache requires a gradient; use torch.no_grad()")
    if torch._C._is_any_autocast_enabled():
        key, value = checks.autocast(key, key_cache), checks.autocast(value, key_cache)
    if must_use_op(key, value, *cache[:6], *extras):
        _check_tensors(key, value, cache, *extras)
        torch.ops.attnmux.append_kv.default(key.detach(), value.detach(), *cache, *extras, interleaved)
    else:
        _run(key, value, *cache, *extras, interleaved)


def _fake_op(key: Tensor, value: Tensor, *rest: Any) -> None:
    _check_tensors(key, value, Cache(*rest[:8]), *rest[8:11])


def call_cast(op: Callable[..., None], key: Tensor, value: Tensor, key_cache: Tensor, *rest: Any) -> None:
    op(checks.autocast(key, key_cache), checks.autocast(value, key_cache), key_cache, *rest)


library.define(
    "append_kv(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor? block_table, "
    "Tensor seq_lens, Tensor? k_scale, Tensor? v_scale, float k_factor, float v_factor, Tensor? cu_seqlens, "
    "Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved) -> ()",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
library.impl("append_kv", _run, "CompositeExplicitAutograd")
torch.library.register_fake("attnmux::append_kv", _fake_op, lib=library)
cache_plan.register_autocast("append_kv", call_cast)
