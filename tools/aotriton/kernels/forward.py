"""Forward: each program owns a tile of queries and runs an online softmax over their keys.

A weighted sum of values can overflow although their average cannot. A tile in which one does is run again, with smaller
weights in that row alone. So the other rows keep their bits, and tiny values their precision.
"""

import triton
import triton.language as tl

from tools.aotriton.kernels.common import (
    FLOAT_MAX,
    FLOAT_MIN,
    INFINITY,
    LOG2_E,
    add_product,
    carried_at,
    carry_sum,
    in_band,
    is_given,
    load,
    plan_steps,
    row_products,
    step_start,
    store,
)
from tools.aotriton.kernels.masks import follow_route, plan_route
from tools.aotriton.kernels.places import find_place, flat_query, is_idle, key_rows, query_rows
from tools.aotriton.kernels.scores import Block, change_scores, drop

_HEADROOM = tl.constexpr(18)  # in bits: more than the terms of one launch, which cuda/aotriton/launch.cpp limits


@triton.jit
def _attend(sums, q, matrices, place, sequence, steps, call, varied, to_base_2, shift, tile, edge: tl.constexpr):
    total, peak, mass = sums
    queries, keys, values = matrices
    sign = tl.where(call.scale > 0, 1.0, tl.where(call.scale < 0, -1.0, 0.0))
    count = steps.edges if edge else steps.inner
    if tile.varied:
        route = plan_route(steps, place.first_row, sequence, place.head, varied, tile)
        count = route.count
    # Unguarded, the path round an empty loop meets its wait for the last product, and ptxas serialises them all.
    if count > 0 if tile.varied else True:
        for index in tl.range(count, num_stages=tile.edge_stages if edge else None):
            if tile.varied:
                first, cover = follow_route(route, index, tile)
                block = Block(sequence, place.head, place.first_row, first, cover)
            else:
                first = step_start(steps, index, tile, edge)
            k = load(keys, first, 0, tile.step, tile.columns, edge)
            scores = row_products(q, k, queries, keys, place.first_row, first, tile)
            if tile.varied:
                scores = change_scores(scores, block, call, varied, tile)
            elif edge:
                scores = tl.where(in_band(place.first_row, first, sequence, tile), scores * sign, -INFINITY)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            # Subtracting before scaling is exact however large the scores are.
            weights = tl.exp2(tl.fma(scores - new_peak[:, None], to_base_2, shift))
            decay = tl.exp2((peak - new_peak) * to_base_2)
            mass = tl.fma(mass, decay, tl.sum(weights, 1))
            if tile.varied:
                weights = drop(weights, block, varied, tile)
            v = load(values, first, place.first_column, tile.step, tile.columns, edge)
            total = add_product(total * decay[:, None], weights, v, tile)
            peak = new_peak
    return total, peak, mass


@triton.jit
def _no_sums(tile: tl.constexpr):
    peak = tl.full((tile.rows,), -FLOAT_MAX, tl.float32)  # finite, so that a row with no key yet meets no inf - inf
    return tl.zeros((tile.rows, tile.columns), tl.float32), peak, tl.zeros((tile.rows,), tl.float32)


@triton.jit
def _carried_unit(mass):
    """A power of two above twice the mass. Counted in that, a sum of finite values is finite."""
    return ((tl.maximum(mass, 1.0).to(tl.int32, bitcast=True) >> 23) + 2 << 23).to(tl.float32, bitcast=True)


@triton.jit
def _carry(total, unit, peak, mass, stretch, place, sequence, to_base_2, tile: tl.constexpr):
    peaks, exists = carried_at(stretch, place, 1, tile), place.first_row + tl.arange(0, tile.rows) < sequence.queries
    old_peak = tl.load(peaks, exists & (stretch.index > 0), -FLOAT_MAX)
    old_mass = tl.load(peaks + 1, exists & (stretch.index > 0), 0)
    new_peak = tl.maximum(peak, old_peak)
    decay, old_decay = tl.exp2((peak - new_peak) * to_base_2), tl.exp2((old_peak - new_peak) * to_base_2)
    mass = mass * decay + old_mass * old_decay
    new_unit = _carried_unit(mass)
    weight, old_weight = decay * (unit / new_unit), old_decay * (_carried_unit(old_mass) / new_unit)
    total = carry_sum(total * weight[:, None], old_weight[:, None], stretch, place, sequence, 0, tile)
    tl.store(peaks, new_peak, exists)
    tl.store(peaks + 1, mass, exists)
    return total, new_unit, new_peak, mass


@triton.jit
def _add_sink(unit, peak, mass, sink):
    new_peak = tl.maximum(peak, sink)
    decay = tl.exp2((peak - new_peak) * LOG2_E)
    return unit * decay, new_peak, tl.fma(mass, decay, tl.exp2((sink - new_peak) * LOG2_E))


@triton.jit
def _average(total, factor, dtype: tl.constexpr):
    """Rounding can take an average past the largest finite value. Halved, it is still finite, and can be put back."""
    limit: tl.constexpr = 65504.0 if dtype == tl.float16 else 2.0**128 - 2.0**120 if dtype == tl.bfloat16 else FLOAT_MAX
    half = total * (0.5 * factor)[:, None]
    return 2 * tl.where(tl.abs(half) < INFINITY, tl.minimum(tl.maximum(half, -limit / 2), limit / 2), half)


@triton.jit
def forward(query, key, value, out, call, varied, grid, stretch, tile: tl.constexpr):
    place, sequence = find_place(grid, call, varied, tile)
    if tile.varied and is_idle(place, sequence, stretch, tile):
        return
    queries, kv_head = query_rows(query, sequence, place.head), place.head // call.group
    matrices = queries, key_rows(key, sequence, kv_head), key_rows(value, sequence, kv_head)
    q = load(queries, place.first_row, 0, tile.rows, tile.columns)

    # Plain scores stay unscaled but for the scale's sign, which only the edge loop applies.
    steps = plan_steps(place.first_row, sequence, stretch, call.scale > 0, tile)
    late_scale = 1.0 if tile.varied else tl.abs(call.scale)
    to_base_2 = tl.minimum(tl.maximum(late_scale * LOG2_E, FLOAT_MIN), FLOAT_MAX)
    sums = _no_sums(tile)
    for edge in tl.static_range(0 if tile.inner_loop else 1, 2):
        sums = _attend(sums, q, matrices, place, sequence, steps, call, varied, to_base_2, -0.0, tile, edge)
    total, peak, mass = sums
    unit = tl.full((tile.rows,), 1.0, tl.float32)  # that `total` counts in
    if q.dtype != tl.float16:  # whose sums are far inside fp32's range
        is_finite = tl.sum(tl.abs(total), 1) < FLOAT_MAX
        if tl.min(is_finite.to(tl.int32)) == 0:
            steps = plan_steps(place.first_row, sequence, stretch, False, tile)
            shift, unit = tl.where(is_finite, 0.0, -_HEADROOM)[:, None], tl.where(is_finite, 1.0, 2.0**_HEADROOM)
            total, peak, mass = _attend(
                _no_sums(tile), q, matrices, place, sequence, steps, call, varied, to_base_2, shift, tile, True
            )
            mass *= unit
    if stretch.index >= 0:
        total, unit, peak, mass = _carry(total, unit, peak, mass, stretch, place, sequence, to_base_2, tile)
    if tile.varied:
        sink = tl.load(varied.sinks + place.head, is_given(varied.sinks) & (sequence.index >= 0), -INFINITY)
        unit, peak, mass = _add_sink(unit, peak, mass, sink)
        peak, mass = peak * sequence.taint, mass * sequence.taint

    is_empty = mass == 0
    average = _average(total, tl.where(is_empty, 0, unit / mass), q.dtype)
    store(query_rows(out, sequence, place.head), place, average * varied.dropout.keep_scale if tile.varied else average)
    if is_given(call.stats) & (place.first_column == 0):
        row = place.first_row + tl.arange(0, tile.rows)
        stats = call.stats + 2 * (flat_query(call, sequence, place.head, call.queries) + row)
        tl.store(stats, tl.where(is_empty, 0, peak * late_scale), row < sequence.queries)
        tl.store(stats + 1, tl.log(mass), row < sequence.queries)
