"""Backward, with no atomics: programs that own queries sum dQ, and then programs that own keys sum dK and dV.

Both recompute P from the row statistics, as FlashAttention does (Dao et al.). Where the tiles of keys are too few to
fill the GPU, several programs share a tile's heads and queries, and a last launch with no steps gathers their sums.

The first kernel leaves the second what it needs of each query: delta, which is rowsum(dO * O) less the gradient of the
LSE, and minus the LSE in base 2. Inner steps fold the latter into one FMA with the scale. That rounds it, so a tile
with huge scores takes every step in the edge loop, and marks its KV head for the second kernel to do the same. The
other queries of that tile are still folded there, so their dQ keeps its bits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.common import (
    INFINITY,
    LOG2_E,
    carry_sum,
    gather_splits,
    in_band,
    is_given,
    load,
    mma,
    mma_transposed,
    plan_steps,
    step_start,
    store,
)
from aotriton.kernels.masks import follow_route, plan_route
from aotriton.kernels.places import find_place, flat_query, is_idle, key_rows, query_rows
from aotriton.kernels.scores import Block, differentiate

_LARGEST_FOLDED_OFFSET = tl.constexpr(700.0)
_LARGEST_FOLDED_SCALE = tl.constexpr(2.0**60)


class QuerySplit(NamedTuple):
    """The share of a chunk that one program of keys takes."""

    carry: Any
    index: Any
    begin: Any
    end: Any
    first_head: Any  # in the group
    end_head: Any


@triton.jit
def load_stats(call, sequence, head, query):
    """Each query's offset, and minus its log-sum in base 2, which is -inf for a query with no key."""
    stats, exists = (
        call.stats + 2 * flat_query(call, sequence, head, call.queries) + 2 * query,
        query < sequence.queries,
    )
    log_sum = tl.load(stats + 1, exists, -INFINITY)
    return tl.load(stats, exists, 0), tl.where(log_sum == -INFINITY, -INFINITY, log_sum * -LOG2_E)


@triton.jit
def exponentiate_edge(scores, seen, offset, bias, scale):
    # The product is rounded as forward rounded the offset, so a query's largest score comes out as exactly 0.
    return tl.exp2(tl.where(seen, tl.fma(scores * scale - offset, LOG2_E, bias), -INFINITY))


@triton.jit
def _can_fold(offset, scale):
    return (tl.abs(offset) <= _LARGEST_FOLDED_OFFSET) & (tl.abs(scale) < _LARGEST_FOLDED_SCALE)


@triton.jit
def _exponents(scores, offset, bias, folded_bias, scale, tile: tl.constexpr):
    """As `exponentiate_edge` has them, but a query that can be folded gets just what the inner loop would give it."""
    folds = _can_fold(offset, scale) & tile.inner_loop
    centred = scores * tl.where(folds, 1.0, scale)[:, None] - tl.where(folds, 0.0, offset)[:, None]
    return tl.fma(
        centred, tl.where(folds, scale * LOG2_E, LOG2_E)[:, None], tl.where(folds, folded_bias, bias)[:, None]
    )


@triton.jit
def _row_sums_of_product(left, right, first_row, tile: tl.constexpr):
    columns: tl.constexpr = tile.depth if tile.depth else tile.columns
    total = tl.zeros((tile.rows,), tl.float32)
    for column in tl.range(0, left.width if tile.depth else columns, columns, num_stages=1):
        part = load(left, first_row, column, tile.rows, columns).to(tl.float32)
        total += tl.sum(part * load(right, first_row, column, tile.rows, columns).to(tl.float32), 1)
    return total


@triton.jit
def find_deltas(out, grad_out, bias, place, sequence, call, handover, tile: tl.constexpr):
    """Of a tile of queries. The first of the programs that share its columns hands them over."""
    head, row = place.head, place.first_row + tl.arange(0, tile.rows)
    has_grad_lse = (row < sequence.queries) & is_given(call.grad_lse)
    grad_lse = tl.load(call.grad_lse + flat_query(call, sequence, head, call.queries) + row, has_grad_lse, 0)
    grad_outs, outs = query_rows(grad_out, sequence, head), query_rows(out, sequence, head)
    delta = tl.where(bias == -INFINITY, 0, _row_sums_of_product(grad_outs, outs, place.first_row, tile) - grad_lse)
    is_writer = (row < sequence.queries) & (place.first_column == 0)
    tl.store(handover.deltas + flat_query(call, sequence, head, handover.stride) + row, delta, is_writer)
    return delta


@triton.jit
def _summed_rows(held, matrix, first, place, tile: tl.constexpr, edge: tl.constexpr):
    """A step's rows, in the program's own columns. A wide head loads them only now, which spares registers."""
    return load(matrix, first, place.first_column, tile.step, tile.columns, edge) if tile.depth else held


@triton.jit
def _store_mask_gradient(gradient, grad_mask, block, call, tile: tl.constexpr):
    """Where the gradient has an fp32 entry for every score, and there is no softcap, it is just dS."""
    plane = block.sequence.batch * grad_mask.batch_stride + block.head * grad_mask.head_stride
    row, key = block.first_row + tl.arange(0, tile.rows)[:, None], block.first + tl.arange(0, tile.step)[None, :]
    inside = (row < call.queries) & (key < call.keys)
    tl.store(grad_mask.floats + plane + row * grad_mask.query_stride + key, gradient, inside)


@triton.jit
def _sum_over_keys(total, tiles, matrices, rows, place, sequence, steps, call, features, tile, edge: tl.constexpr):
    q, do = tiles
    queries, keys, values, grad_outs, grad_mask = matrices
    offset, bias, folded_bias, delta = rows
    count = steps.edges if edge else steps.inner
    if tile.has_features:
        route = plan_route(steps, place.first_row, sequence, place.head, features, tile)
        count = route.count
    for index in tl.range(count, num_stages=tile.edge_stages if edge else None):
        if tile.has_features:
            first, cover = follow_route(route, index, tile)
        else:
            first = step_start(steps, index, tile, edge)
        k = load(keys, first, 0, tile.step, tile.columns, edge)
        v = load(values, first, 0, tile.step, tile.columns, edge)
        # S = Q K^T
        scores = mma_transposed(q, k, queries, keys, place.first_row, first, tile)
        # dP = dO V^T
        grad_weights = mma_transposed(do, v, grad_outs, values, place.first_row, first, tile)
        # P = exp(S - LSE), and dS = P (dP - delta)
        if tile.has_features:
            block = Block(sequence, place.head, place.first_row, first, cover)
            _, grad_scores, _ = differentiate(
                scores, grad_weights, offset[:, None], bias[:, None], delta[:, None], block, call, features, tile
            )
            if is_given(grad_mask.floats) & (place.first_column == 0):
                _store_mask_gradient(grad_scores, grad_mask, block, call, tile)
        elif edge:
            # A weight of 0 would not do: the gradient of a hidden key's weight may have overflowed.
            weights = tl.exp2(_exponents(scores, offset, bias, folded_bias, call.scale, tile))
            seen = in_band(place.first_row, first, sequence, tile)
            grad_scores = tl.where(seen, weights * (grad_weights - delta[:, None]), 0.0)
        else:
            weights = tl.exp2(tl.fma(scores, call.scale * LOG2_E, folded_bias[:, None]))
            grad_scores = weights * (grad_weights - delta[:, None])
        # dQ += dS K
        total = mma(total, grad_scores, _summed_rows(k, keys, first, place, tile, edge), tile)
    return total


@triton.jit
def query_gradient(
    query, key, value, out, grad_out, grad_query, grad_mask, call, handover, features, grid, chunk, tile: tl.constexpr
):
    place, sequence = find_place(grid, call, features, tile)
    if tile.has_features and is_idle(place, sequence, chunk, tile):
        return
    head, kv_head = place.head, place.head // call.group
    queries, grad_outs = query_rows(query, sequence, head), query_rows(grad_out, sequence, head)
    keys, values = key_rows(key, sequence, kv_head), key_rows(value, sequence, kv_head)
    q = load(queries, place.first_row, 0, tile.rows, tile.columns)
    do = load(grad_outs, place.first_row, 0, tile.rows, tile.columns)

    row = place.first_row + tl.arange(0, tile.rows)
    offset, bias = load_stats(call, sequence, head, row)
    folded_bias = tl.fma(offset, -LOG2_E, bias)
    delta = find_deltas(out, grad_out, bias, place, sequence, call, handover, tile)
    can_fold = tl.min(_can_fold(offset, call.scale).to(tl.int32)) > 0
    if tile.inner_loop:
        is_writer = (row < sequence.queries) & (place.first_column == 0)
        tl.store(handover.biases + flat_query(call, sequence, head, handover.stride) + row, folded_bias, is_writer)
        tl.store(handover.is_huge + (sequence.index * call.heads + head) // call.group, 1, ~can_fold)

    steps = plan_steps(place.first_row, sequence, chunk, can_fold, tile)
    matrices = queries, keys, values, grad_outs, grad_mask if tile.has_features else 0
    rows = offset, bias, folded_bias, delta
    total = tl.zeros((tile.rows, tile.columns), tl.float32)
    for edge in tl.static_range(0 if tile.inner_loop else 1, 2):
        total = _sum_over_keys(total, (q, do), matrices, rows, place, sequence, steps, call, features, tile, edge)
    if chunk.index >= 0:
        total = carry_sum(total, 1.0, chunk, place, sequence, 0, tile)
    store(query_rows(grad_query, sequence, head), place, total * (call.scale * sequence.taint))


@triton.jit
def _sum_over_queries(
    dk, dv, tiles, matrices, head, place, sequence, steps, call, handover, features, tile, edge: tl.constexpr
):
    k, v = tiles
    queries, keys, values, grad_outs = matrices
    handed = flat_query(call, sequence, head, handover.stride)
    count = steps.edges if edge else steps.inner
    if tile.has_features:
        route = plan_route(steps, place.first_row, sequence, head, features, tile)
        count = route.count
    for index in tl.range(count, num_stages=tile.edge_stages if edge else None):
        if tile.has_features:
            first, cover = follow_route(route, index, tile)
        else:
            first = step_start(steps, index, tile, edge)
        position = first + tl.arange(0, tile.step)
        q = load(queries, first, 0, tile.step, tile.columns, edge)
        do = load(grad_outs, first, 0, tile.step, tile.columns, edge)
        # S^T = K Q^T
        scores = mma_transposed(k, q, keys, queries, place.first_row, first, tile, keys_own=True)
        # dP^T = V dO^T
        grad_weights = mma_transposed(v, do, values, grad_outs, place.first_row, first, tile)
        # P^T = exp(S^T - LSE)
        if edge:
            offset, bias = load_stats(call, sequence, head, position)
            delta = tl.load(handover.deltas + handed + position, position < sequence.queries, 0)
        else:
            folded_bias = tl.load(handover.biases + handed + position)
            delta = tl.load(handover.deltas + handed + position)
        if tile.has_features:
            block = Block(sequence, head, place.first_row, first, cover)
            weights, grad_scores, _ = differentiate(
                scores, grad_weights, offset[None, :], bias[None, :], delta[None, :], block, call, features, tile
            )
        elif edge:
            seen = in_band(place.first_row, first, sequence, tile)
            weights = exponentiate_edge(scores, seen, offset[None, :], bias[None, :], call.scale)
        else:
            weights = tl.exp2(tl.fma(scores, call.scale * LOG2_E, folded_bias[None, :]))
        if tile.kernel != "key_gradient":
            # dV += P^T dO
            dv = mma(dv, weights, _summed_rows(do, grad_outs, first, place, tile, edge), tile)
        if tile.kernel != "value_gradient":
            # dK += dS^T Q, where dS = P (dP - delta)
            if not tile.has_features:
                grad_scores = weights * (grad_weights - delta[None, :])
            dk = mma(dk, grad_scores, _summed_rows(q, queries, first, place, tile, edge), tile)
    return dk, dv


@triton.jit
def _own_split(chunk, splits):
    split = tl.program_id(1)
    begin = chunk.begin + split % splits.runs * splits.length
    head = chunk.first_head + split // splits.runs * splits.heads
    end, end_head = tl.minimum(begin + splits.length, chunk.end), tl.minimum(head + splits.heads, chunk.end_head)
    return QuerySplit(chunk.carry + split * splits.carry_stride, chunk.index, begin, end, head, end_head)


@triton.jit
def _finish_sum(total, factor, target, slot: tl.constexpr, place, sequence, chunk, splits, tile: tl.constexpr):
    if chunk.index >= 0:
        total = carry_sum(total, 1.0, chunk, place, sequence, slot, tile)
    if splits.count == 1:
        total = gather_splits(total, chunk, splits, place, sequence, slot, tile)
        store(key_rows(target, sequence, place.head), place, total * factor)


@triton.jit
def key_value_gradients(
    query, key, value, grad_out, grad_key, grad_value, call, handover, features, grid, chunk, splits, tile: tl.constexpr
):
    """Also compiled as `key_gradient` and `value_gradient`, for heads whose two sums would not fit in registers."""
    place, sequence = find_place(grid, call, features, tile)
    chunk = _own_split(chunk, splits)
    if tile.has_features and is_idle(place, sequence, chunk, tile):
        return
    keys, values = key_rows(key, sequence, place.head), key_rows(value, sequence, place.head)
    k = load(keys, place.first_row, 0, tile.rows, tile.columns)
    v = load(values, place.first_row, 0, tile.rows, tile.columns)
    is_huge = handover.is_huge + sequence.batch * (call.heads // call.group) + place.head
    steps = plan_steps(place.first_row, sequence, chunk, tl.load(is_huge) == 0 if tile.inner_loop else False, tile)

    dk, dv = tl.zeros((tile.rows, tile.columns), tl.float32), tl.zeros((tile.rows, tile.columns), tl.float32)
    for edge in tl.static_range(0 if tile.inner_loop else 1, 2):
        for head in range(place.head * call.group + chunk.first_head, place.head * call.group + chunk.end_head):
            matrices = query_rows(query, sequence, head), keys, values, query_rows(grad_out, sequence, head)
            dk, dv = _sum_over_queries(
                dk, dv, (k, v), matrices, head, place, sequence, steps, call, handover, features, tile, edge
            )
    if tile.kernel != "key_gradient":
        factor = features.dropout.keep_scale * sequence.taint if tile.has_features else 1.0
        _finish_sum(dv, factor, grad_value, 0, place, sequence, chunk, splits, tile)
    if tile.kernel != "value_gradient":
        _finish_sum(dk, call.scale * sequence.taint, grad_key, tile.sums - 1, place, sequence, chunk, splits, tile)
