"""A cache in which one plan serves many lengths, so that a new length is found just as a repeated one is.

A call is filed under its *kind*, which is all that its plan depends on except its two lengths, and under the *span*
that those fall in. A plan holds no length, and depends on them only through the few comparisons that `Limits` lists.
"""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from attnmux.backends import _registry
from attnmux.backends._layout import is_usual_layout

_Plan = TypeVar("_Plan")


class Limits(NamedTuple):
    """Calls of one kind share a plan if they agree on which of these they reach, and on having equal lengths."""

    lengths: Sequence[int]  # rising; the queries and the keys are each compared with all of them
    product: int = 0  # of the two lengths


class PlanCache(Generic[_Plan]):
    """Emptied whenever the preferences change."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, tuple[Sequence[int], int, dict[Hashable, _Plan]]] = _registry.new_cache()

    def find(self, kind: Hashable, queries: int, keys: int) -> _Plan | None:
        entry = self._kinds.get(kind)
        if entry is None:
            return None
        lengths, product, plans = entry
        return plans.get(_span(lengths, product, queries, keys))

    def add(self, kind: Hashable, queries: int, keys: int, limits: Limits, plan: _Plan) -> None:
        """Hold `preferences_lock` from before the plan is made."""
        if kind not in self._kinds:
            _registry.remember(self._kinds, kind, (*limits, {}))
        lengths, product, plans = self._kinds[kind]
        plans[_span(lengths, product, queries, keys)] = plan


def _span(lengths: Sequence[int], product: int, queries: int, keys: int) -> Hashable:
    return bisect_right(lengths, queries), bisect_right(lengths, keys), queries == keys, queries * keys >= product


def signature(*tensors: Tensor | None) -> tuple[Any, ...]:
    """What a plan depends on, of tensors that have no length."""
    return tuple([None if t is None else (t.shape, t.dtype, t.device, t.layout) for t in tensors])


def split_length(tensor: Tensor, axis: int) -> tuple[Hashable, int]:
    """The tensor's signature without one size, and that size. A tensor that lacks the axis will fail its checks."""
    sizes = [*tensor.shape]
    rank = len(sizes)
    length = sizes.pop(axis) if rank >= -axis else 0
    return (rank, tuple(sizes), tensor.dtype, tensor.device, tensor.layout), length


def split_lengths(query: Tensor, key: Tensor, value: Tensor, axis: int = -2) -> tuple[Hashable, int, int]:
    """The kind of three tensors, then the numbers of queries and of keys."""
    query_shape = query.shape
    if axis == -2 and len(query_shape) == 4:
        try:  # the usual call, spelt out for its host time; the layout decides `Call.out_like_query`
            q_batch, q_heads, queries, q_dim = query_shape
            k_batch, k_heads, keys, k_dim = key.shape
            v_batch, v_heads, values, v_dim = value.shape
            return (
                q_batch, q_heads, q_dim, k_batch, k_heads, k_dim, v_batch, v_heads, v_dim, values == keys,
                query.dtype, key.dtype, value.dtype, query.device, key.device, value.device,
                query.layout, key.layout, value.layout, is_usual_layout(q_heads, queries, q_dim, query.stride()),
            ), queries, keys  # fmt: skip
        except ValueError:  # key or value is not 4-D
            pass
    query_kind, queries = split_length(query, axis)
    key_kind, keys = split_length(key, axis)
    value_kind, values = split_length(value, axis)
    return (query_kind, key_kind, value_kind, values == keys), queries, keys


def mask_kind(mask: Tensor | None, queries: int, keys: int) -> Hashable:
    """Each of the last two sizes counts only by whether it broadcasts, and whether it equals its length."""
    if mask is None:
        return None
    *outer, rows, columns = 1, 1, *mask.shape
    return *outer, rows == 1, rows == queries, columns == 1, columns == keys, mask.dtype, mask.device, mask.layout
