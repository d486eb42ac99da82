"""A cache in which one plan serves many lengths, so that a new length is found just as a repeated one is.

A call is filed under its *kind*, which is all that its plan depends on except its two lengths, and under the *span*
that those fall in. A plan holds no length, and depends on them only through the few comparisons that `Limits` lists.
"""

import sys
from collections.abc import Collection, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from attnmux.backends import _registry, _tile_mask
from attnmux.backends._layout import is_usual_layout
from attnmux.dispatch.inputs.interception import is_recording
from attnmux.problem import MOST_PACKED_DECODING_ROWS

_Plan = TypeVar("_Plan")


class Limits(NamedTuple):
    """Calls of one kind share a plan if they agree on which of these they reach, and on having equal lengths."""

    lengths: Collection[int]  # the queries and the keys are each compared with all of them
    product: int = 0  # of the two lengths


class PlanCache(Generic[_Plan]):
    """Emptied whenever the preferences change."""

    def __init__(self) -> None:
        # A kind has few spans, so trying each, the newest first, takes less time than working out which it is.
        self._kinds: dict[Hashable, tuple[tuple[int, int, int, int, bool, int, bool, _Plan], ...]] = (
            _registry.new_cache()
        )

    def find(self, kind: Hashable, queries: int, keys: int) -> _Plan | None:
        for q_start, q_stop, k_start, k_stop, are_equal, product, is_reached, plan in self._kinds.get(kind, ()):
            if (
                q_start <= queries < q_stop
                and k_start <= keys < k_stop
                and (queries == keys) is are_equal
                and (not product or (queries * keys >= product) is is_reached)
            ):
                return plan
        return None

    def add(self, kind: Hashable, queries: int, keys: int, limits: Limits, plan: _Plan) -> None:
        """Hold `preferences_lock` from before the plan is made."""
        lengths, product = limits
        span = *_around(queries, lengths), *_around(keys, lengths), queries == keys, product, queries * keys >= product
        _registry.remember(self._kinds, kind, ((*span, plan), *self._kinds.get(kind, ())))


def _around(length: int, limits: Collection[int]) -> tuple[int, int]:
    below, above = [each for each in limits if each <= length], [each for each in limits if each > length]
    return max(below, default=0), min(above, default=sys.maxsize)


def signature(*tensors: Tensor | None) -> tuple[Any, ...]:
    """What a plan depends on, of tensors that have no length."""
    return tuple(
        [
            None if t is None else (type(t), t.shape, t.dtype, t.device, t.layout, t.requires_grad and is_recording())
            for t in tensors
        ]
    )


def split_length(tensor: Tensor, axis: int) -> tuple[Hashable, int]:
    """The tensor's signature without one size, and that size. A tensor that lacks the axis will fail its checks."""
    sizes = [*tensor.shape]
    rank = len(sizes)
    length = sizes.pop(axis) if rank >= -axis else 0
    return (rank, tuple(sizes), tensor.dtype, tensor.device, tensor.layout), length


def dense_kind(query: Tensor, key: Tensor, value: Tensor) -> tuple[tuple[Any, ...], int, int]:
    """The kind of three dense tensors, then the numbers of queries and of keys."""
    try:  # the usual call, spelt out for its host time
        q_batch, q_heads, queries, q_dim = query.shape
        k_batch, k_heads, keys, k_dim = key.shape
        v_batch, v_heads, values, v_dim = value.shape
    except ValueError:
        (query_kind, queries), (key_kind, keys), (value_kind, values) = (
            split_length(each, -2) for each in (query, key, value)
        )
        return (query_kind, key_kind, value_kind, values == keys), queries, keys
    # The last entry is `is_usual_layout`, which decides `Call.out_like_query`.
    strides, size = query.stride(), q_heads * queries * q_dim
    return (
        q_batch, q_heads, q_dim, k_batch, k_heads, k_dim, v_batch, v_heads, v_dim, values == keys,
        query.dtype, key.dtype, value.dtype, query.device, key.device, value.device,
        query.layout, key.layout, value.layout,
        (q_heads > 1 and strides == (size, q_dim, q_heads * q_dim, 1)) or strides == (size, queries * q_dim, q_dim, 1),
    ), queries, keys  # fmt: skip


def _mask_kind(mask: Tensor, queries: int, keys: int) -> Hashable:
    """Each of the last two sizes counts only by whether it broadcasts, and by how it compares with the lengths."""
    sizes = [1, 1, *mask.shape]
    columns, rows = sizes.pop(), sizes.pop()
    return (
        tuple(sizes), rows == 1, rows == queries, columns == 1, columns == keys, columns == queries + keys - 1,
        type(mask), mask.dtype, mask.device, mask.layout, mask.requires_grad and is_recording(),
    )  # fmt: skip


def _tile_mask_kind(tiles: Tensor, bits: Tensor | None, queries: int, keys: int) -> Hashable:
    fits = tiles.shape[-2:] == _tile_mask.plane_shape(queries, keys, bits is not None)
    pool = bits is None or (bits.shape[1:], bits.shape[0] > 0, type(bits), bits.dtype, bits.device, bits.layout)
    return tiles.shape[:-2], fits, pool, type(tiles), tiles.dtype, tiles.device, tiles.layout


def _tree_kind(tree: Tensor, query: Tensor) -> Hashable:
    """Its sizes count only by how they compare with the query's."""
    rows, columns = tree.shape[:-1] == query.shape[:-2], tree.shape[-1:]
    return rows, columns == query.shape[-3:-2], columns == (0,), type(tree), tree.dtype, tree.device, tree.layout


def kind_of(
    query: Tensor, key: Tensor, value: Tensor, extras: Any, max_seqlen_q: int | None
) -> tuple[tuple[Any, ...], int, int]:
    """The kind of any call's tensors, then its two lengths. Tensors that cannot pass their checks may make it raise."""
    # Unpacked whole, so that a new field cannot be forgotten here.
    (
        mask, slopes, sinks, rng_state, of_queries, of_keys, lengths, table, starts, k_scale, v_scale, tree, vllm,
        tiles, bits,
    ) = extras  # fmt: skip
    rare: Hashable = slopes is sinks is rng_state is starts is k_scale is v_scale is None or signature(
        slopes, sinks, rng_state, starts, k_scale, v_scale
    )
    if of_queries is of_keys is lengths is None:
        kind, queries, keys = dense_kind(query, key, value)
        if tiles is not None:
            rare = rare, _tile_mask_kind(tiles, bits, queries, keys)
        return (kind, mask is None or _mask_kind(mask, queries, keys), rare), queries, keys

    # Flat tuples and no helpers from here on, for the host time of packed and paged calls.
    if of_queries is None:
        batch, queries, heads, width = query.shape
        layout: tuple[Any, ...] = batch, is_usual_layout(queries, heads, width, query.stride())
    else:
        queries, heads, width = query.shape
        layout = (
            query.stride() == (heads * width, width, 1),
            type(of_queries), of_queries.shape, of_queries.dtype, of_queries.device, of_queries.is_contiguous(),
        )  # fmt: skip
    if lengths is None:
        keys, k_heads, k_dim = key.shape
        values, v_heads, v_dim = value.shape
        return (
            heads, width, layout, k_heads, k_dim, v_heads, v_dim, values == keys, mask is tiles is None, rare,
            of_keys is of_queries
            or (type(of_keys), of_keys.shape, of_keys.dtype, of_keys.device, of_keys.is_contiguous()),
            query.dtype, key.dtype, value.dtype, query.device, key.device, value.device,
            query.layout, key.layout, value.layout,
        ), queries, keys  # fmt: skip
    pages, page_size, kv_heads, value_dim = value.shape
    keys = page_size
    if table is not None:
        rows, columns = table.shape
        keys, table = page_size * columns, (type(table), rows, table.dtype, table.device)
    return (
        heads, width, layout, key.shape, pages, page_size, kv_heads, value_dim, table, vllm is None, rare,
        type(lengths), lengths.shape, lengths.dtype, lengths.device, tree is None or _tree_kind(tree, query),
        None if max_seqlen_q is None else max_seqlen_q * heads <= MOST_PACKED_DECODING_ROWS * kv_heads,
        query.dtype, key.dtype, value.dtype, query.device, key.device, value.device,
        query.layout, key.layout, value.layout,
    ), queries, keys  # fmt: skip
