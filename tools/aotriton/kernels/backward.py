"""Backward, with no atomics: programs that own queries sum dQ, and then programs that own keys sum dK and dV.

The first kernel leaves the second what it needs of each query: delta, which is rowsum(dO * O) less the gradient of the
LSE, and minus the LSE in base 2. Inner steps fold the latter into one FMA with the scale. That rounds it, so a tile
with huge scores takes every step in the edge loop, and marks its KV head for the second kernel to do the same.
"""

import triton
import triton.language as tl

from tools.aotriton.kernels.common import (
    INFINITY,
    LOG2_E,
    add_product,
    carry_sum,
    find_place,
    head_of,
    in_band,
    load,
    plan_steps,
    row_products,
    step_start,
    store,
)

_LARGEST_FOLDED_OFFSET = tl.constexpr(700.0)
_LARGEST_FOLDED_SCALE = tl.constexpr(2.0**60)


@triton.jit
def _load_stats(call, flat_head, query):
    """Each query's offset, and minus its log-sum in base 2, which is -inf for a query with no key."""
    stats = call.stats + 2 * flat_head * call.queries + 2 * query
    log_sum = tl.load(stats + 1, query < call.queries, -INFINITY)
    return tl.load(stats, query < call.queries, 0), tl.where(log_sum == -INFINITY, -INFINITY, log_sum * -LOG2_E)


@triton.jit
def _edge_weights(scores, seen, offset, bias, scale):
    # The product is rounded as forward rounded the offset, so a query's largest score comes out as exactly 0.
    return tl.exp2(tl.where(seen, tl.fma(scores * scale - offset, LOG2_E, bias), -INFINITY))


@triton.jit
def _row_sums_of_product(left, right, first_row, tile: tl.constexpr):
    columns: tl.constexpr = tile.depth if tile.depth else tile.columns
    total = tl.zeros((tile.rows,), tl.float32)
    for column in tl.range(0, left.width if tile.depth else columns, columns, num_stages=1):
        part = load(left, first_row, column, tile.rows, columns).to(tl.float32)
        total += tl.sum(part * load(right, first_row, column, tile.rows, columns).to(tl.float32), 1)
    return total


@triton.jit
def _sum_over_keys(total, tiles, matrices, rows, place, steps, call, tile: tl.constexpr, edge: tl.constexpr):
    q, do = tiles
    queries, keys, values, grad_outs = matrices
    offset, bias, folded_bias, delta = rows
    for index in tl.range(steps.edges if edge else steps.inner, num_stages=tile.edge_stages if edge else None):
        first = step_start(steps, index, tile, edge)
        k = load(keys, first, place.first_column, tile.step, tile.columns, edge)
        v = load(values, first, 0, tile.step, tile.columns, edge)
        scores = row_products(q, k, queries, keys, place, first, tile)
        grad_weights = row_products(do, v, grad_outs, values, place, first, tile)
        if edge:
            seen = in_band(place.first_row, first, call.keys, call.lowest, call.highest, tile)
            weights = _edge_weights(scores, seen, offset[:, None], bias[:, None], call.scale)
        else:
            weights = tl.exp2(tl.fma(scores, call.scale * LOG2_E, folded_bias[:, None]))
        total = add_product(total, weights * (grad_weights - delta[:, None]), k, tile)
    return total


@triton.jit
def query_gradient(query, key, value, out, grad_out, grad_query, call, handover, grid, stretch, tile: tl.constexpr):
    place = find_place(grid, call.heads, tile, last_first=True)
    queries = head_of(query, place.batch, place.head, call.queries)
    grad_outs = head_of(grad_out, place.batch, place.head, call.queries)
    keys = head_of(key, place.batch, place.head // call.group, call.keys)
    values = head_of(value, place.batch, place.head // call.group, call.keys)
    q = load(queries, place.first_row, 0, tile.rows, tile.columns)
    do = load(grad_outs, place.first_row, 0, tile.rows, tile.columns)

    flat_head, row = place.batch * call.heads + place.head, place.first_row + tl.arange(0, tile.rows)
    offset, bias = _load_stats(call, flat_head, row)
    folded_bias = tl.fma(offset, -LOG2_E, bias)
    has_grad_lse = (row < call.queries) & (call.grad_lse.to(tl.int64) != 0)
    grad_lse = tl.load(call.grad_lse + flat_head * call.queries + row, has_grad_lse, 0)
    delta = _row_sums_of_product(grad_outs, head_of(out, place.batch, place.head, call.queries), place.first_row, tile)
    delta = tl.where(bias == -INFINITY, 0, delta - grad_lse)
    can_fold = (tl.max(tl.abs(offset)) <= _LARGEST_FOLDED_OFFSET) & (tl.abs(call.scale) < _LARGEST_FOLDED_SCALE)
    is_writer = (row < call.queries) & (place.first_column == 0)
    tl.store(handover.deltas + flat_head * handover.stride + row, delta, is_writer)
    tl.store(handover.biases + flat_head * handover.stride + row, folded_bias, is_writer)
    tl.store(handover.is_huge + flat_head.to(tl.int32) // call.group, 1, ~can_fold)

    steps = plan_steps(place.first_row, call.queries, call.lowest, call.highest, stretch, can_fold, tile)
    matrices, rows = (queries, keys, values, grad_outs), (offset, bias, folded_bias, delta)
    total = tl.zeros((tile.rows, tile.columns), tl.float32)
    if tile.inner_loop:
        total = _sum_over_keys(total, (q, do), matrices, rows, place, steps, call, tile, False)
    total = _sum_over_keys(total, (q, do), matrices, rows, place, steps, call, tile, True)
    if stretch.index >= 0:
        total = carry_sum(total, 1.0, stretch, place, 0, tile)
    store(head_of(grad_query, place.batch, place.head, call.queries), place, total * call.scale)


@triton.jit
def _sum_over_queries(dk, dv, tiles, matrices, flat_head, place, steps, call, handover, tile, edge: tl.constexpr):
    k, v = tiles
    queries, keys, values, grad_outs = matrices
    for index in tl.range(steps.edges if edge else steps.inner, num_stages=tile.edge_stages if edge else None):
        first = step_start(steps, index, tile, edge)
        position = first + tl.arange(0, tile.step)
        q = load(queries, first, place.first_column, tile.step, tile.columns, edge)
        do = load(grad_outs, first, place.first_column, tile.step, tile.columns, edge)
        scores = row_products(k, q, keys, queries, place, first, tile, keys_own=True)
        grad_weights = row_products(v, do, values, grad_outs, place, first, tile)
        deltas = handover.deltas + flat_head * handover.stride + position
        if edge:
            offset, bias = _load_stats(call, flat_head, position)
            seen = in_band(place.first_row, first, call.queries, -call.highest, -call.lowest, tile)
            weights = _edge_weights(scores, seen, offset[None, :], bias[None, :], call.scale)
            delta = tl.load(deltas, position < call.queries, 0)
        else:
            folded_bias = tl.load(handover.biases + flat_head * handover.stride + position)
            weights = tl.exp2(tl.fma(scores, call.scale * LOG2_E, folded_bias[None, :]))
            delta = tl.load(deltas)
        if tile.kernel != "key_gradient":
            dv = add_product(dv, weights, do, tile)
        if tile.kernel != "value_gradient":
            dk = add_product(dk, weights * (grad_weights - delta[None, :]), q, tile)
    return dk, dv


@triton.jit
def key_value_gradients(
    query, key, value, grad_out, grad_key, grad_value, call, handover, grid, stretch, tile: tl.constexpr
):
    """Also compiled as `key_gradient` and `value_gradient`, for heads whose two sums would not fit in registers."""
    kv_heads = call.heads // call.group
    place = find_place(grid, kv_heads, tile, last_first=False)
    keys, values = head_of(key, place.batch, place.head, call.keys), head_of(value, place.batch, place.head, call.keys)
    k = load(keys, place.first_row, 0, tile.rows, tile.columns)
    v = load(values, place.first_row, 0, tile.rows, tile.columns)
    can_fold = tl.load(handover.is_huge + place.batch * kv_heads + place.head) == 0
    steps = plan_steps(place.first_row, call.keys, -call.highest, -call.lowest, stretch, can_fold, tile)

    dk, dv = tl.zeros((tile.rows, tile.columns), tl.float32), tl.zeros((tile.rows, tile.columns), tl.float32)
    for edge in tl.static_range(0 if tile.inner_loop else 1, 2):
        for head in range(place.head * call.group + stretch.first_head, place.head * call.group + stretch.end_head):
            queries = head_of(query, place.batch, head, call.queries)
            grad_outs = head_of(grad_out, place.batch, head, call.queries)
            flat_head = place.batch * call.heads + head
            dk, dv = _sum_over_queries(
                dk, dv, (k, v), (queries, keys, values, grad_outs), flat_head, place, steps, call, handover, tile, edge
            )
    if tile.kernel != "key_gradient":
        if stretch.index >= 0:
            dv = carry_sum(dv, 1.0, stretch, place, 0, tile)
        store(head_of(grad_value, place.batch, place.head, call.keys), place, dv)
    if tile.kernel != "value_gradient":
        if stretch.index >= 0:
            dk = carry_sum(dk, 1.0, stretch, place, tile.sums - 1, tile)
        store(head_of(grad_key, place.batch, place.head, call.keys), place, dk * call.scale)
