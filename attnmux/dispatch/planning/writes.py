"""The kernels for what writes a KV cache, or prepares tokens for one."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from attnmux.backends import _order, _registry
from attnmux.backends._kvcache import Cache, CacheWriters, Rotary
from attnmux.dispatch.inputs.kvcache import check_append, check_write
from attnmux.dispatch.planning import describe, grids, select
from attnmux.dispatch.planning.cache import Limits, PlanCache, signature, split_length
from attnmux.problem import Feature, Problem

_appends: PlanCache[select.Choice] = PlanCache()
_writes: PlanCache[select.Choice] = PlanCache()


def choose(problem: Problem) -> select.Choice:
    allowed = _order.allowed_names(None)
    # The names are a choice among attention kernels, and must not forbid a write.
    return select.choose(problem.needing(Feature.CACHE_WRITES)._replace(allowed=allowed and f"{allowed},math"))


def writers_of(choice: select.Choice) -> CacheWriters:
    """For a write that is about to happen."""
    choice.announce(counted=False)
    assert isinstance(choice.kernels, CacheWriters)
    return choice.kernels


def choose_for_append(
    key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, cos: Tensor | None, sin: Tensor | None,
    token: Hashable = None,
) -> select.Choice:  # fmt: skip
    """Checks the tensors, unless some of their kind have passed before.

    The `token` of a plan that was just found for this cache and its lengths spares reading those again.
    """
    try:
        (key_kind, tokens), (value_kind, values) = split_length(key, -3), split_length(value, -3)
        table = None if cache.block_table is None else split_length(cache.block_table, -1)[0]
        stored = token or signature(cache.key, cache.value, cache.seq_lens, cache.k_scale, cache.v_scale)
        others = cu_seqlens is cos is sin is None or signature(cu_seqlens, cos, sin)
        kind, capacity = (
            (key_kind, value_kind, values == tokens, table, stored, others, _order.allowed_names(None)),
            cache.capacity,
        )
    except (AttributeError, IndexError, RuntimeError):
        check_append(key, value, cache, cu_seqlens, cos, sin)  # which says what is wrong
        raise
    choice = _appends.find(kind, tokens, capacity)
    if choice is None:
        check_append(key, value, cache, cu_seqlens, cos, sin)
        with _registry.preferences_lock:
            choice = choose(describe.cache_problem(key, cache))
            _appends.add(kind, tokens, capacity, Limits(describe.cache_limits(key)), choice)
    return choice


def choose_for_slots(key: Tensor, cache: Cache) -> select.Choice:
    problem = describe.cache_problem(key, cache)
    return choose(problem._replace(huge=problem.huge or cache.key.shape[:2].numel() >= 2**31))


def choose_for_write(key: Tensor, value: Tensor, cache: Cache) -> select.Choice:
    """As `choose_for_append`. The cache holds the tokens' slots in place of lengths."""
    try:
        (key_kind, tokens), (value_kind, values) = split_length(key, -3), split_length(value, -3)
        slots_kind, slots = split_length(cache.seq_lens, -1)
        others = signature(cache.key, cache.value, cache.k_scale, cache.v_scale)
        kind = key_kind, value_kind, slots_kind, tokens == values == slots, others, _order.allowed_names(None)
    except (AttributeError, RuntimeError):
        check_write(key, value, cache)  # which says what is wrong
        raise
    choice = _writes.find(kind, tokens, 1)
    if choice is None:
        check_write(key, value, cache)
        with _registry.preferences_lock:
            choice = choose_for_slots(key, cache)
            _writes.add(kind, tokens, 1, Limits(describe.cache_limits(key)), choice)
    return choice


def rotate(tensors: Sequence[Tensor], positions: Tensor, offsets: Tensor | None, rotary: Rotary) -> None:
    """`CacheWriters.rotate`, by the kernels that would write these tokens to a cache."""
    first, huge = tensors[0], max(len(positions), len(rotary.cos)) >= describe.HUGE_IN_CACHE
    problem = Problem(first.device, first.dtype, first.shape[-1], first.shape[-1], huge=huge).on_cache(first.dtype)
    problem = problem._replace(many_threads=len(positions) >= grids.fewest_written_tokens())
    writers_of(choose(problem)).rotate(tensors, positions, offsets, rotary)
