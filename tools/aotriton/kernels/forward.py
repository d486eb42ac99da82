"""Forward: each program owns a tile of queries and runs an online softmax over their keys."""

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
    find_place,
    head_of,
    in_band,
    load,
    plan_steps,
    row_products,
    step_start,
    store,
)


@triton.jit
def _attend(total, peak, mass, q, queries, keys, values, place, steps, call, to_base_2, tile, edge: tl.constexpr):
    sign = tl.where(call.scale > 0, 1.0, tl.where(call.scale < 0, -1.0, 0.0))
    for index in tl.range(steps.edges if edge else steps.inner, num_stages=tile.edge_stages if edge else None):
        first = step_start(steps, index, tile, edge)
        k = load(keys, first, 0, tile.step, tile.columns, edge)
        scores = row_products(q, k, queries, keys, place, first, tile)
        if edge:
            seen = in_band(place.first_row, first, call.keys, call.lowest, call.highest, tile)
            scores = tl.where(seen, scores * sign, -INFINITY)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # Subtracting before scaling is exact however large the scores are.
        weights = tl.exp2((scores - new_peak[:, None]) * to_base_2)
        decay = tl.exp2((peak - new_peak) * to_base_2)
        mass = tl.fma(mass, decay, tl.sum(weights, 1))
        v = load(values, first, place.first_column, tile.step, tile.columns, edge)
        total = add_product(total * decay[:, None], weights, v, tile)
        peak = new_peak
    return total, peak, mass


@triton.jit
def _carry(total, peak, mass, stretch, place, to_base_2, tile: tl.constexpr):
    peaks = carried_at(stretch, place, 1, tile) + tl.arange(0, tile.rows)
    old_peak, old_mass = tl.load(peaks, stretch.index > 0, -FLOAT_MAX), tl.load(peaks + tile.rows, stretch.index > 0, 0)
    new_peak = tl.maximum(peak, old_peak)
    decay, old_decay = tl.exp2((peak - new_peak) * to_base_2), tl.exp2((old_peak - new_peak) * to_base_2)
    mass = mass * decay + old_mass * old_decay
    total = carry_sum(total * decay[:, None], old_decay[:, None], stretch, place, 0, tile)
    tl.store(peaks, new_peak)
    tl.store(peaks + tile.rows, mass)
    return total, new_peak, mass


@triton.jit
def forward(query, key, value, out, call, grid, stretch, tile: tl.constexpr):
    place = find_place(grid, call.heads, tile, last_first=True)
    queries = head_of(query, place.batch, place.head, call.queries)
    keys = head_of(key, place.batch, place.head // call.group, call.keys)
    values = head_of(value, place.batch, place.head // call.group, call.keys)
    q = load(queries, place.first_row, 0, tile.rows, tile.columns)

    # Scores stay unscaled but for the scale's sign, which only the edge loop applies.
    steps = plan_steps(place.first_row, call.queries, call.lowest, call.highest, stretch, call.scale > 0, tile)
    to_base_2 = tl.minimum(tl.maximum(tl.abs(call.scale) * LOG2_E, FLOAT_MIN), FLOAT_MAX)
    total = tl.zeros((tile.rows, tile.columns), tl.float32)
    peak = tl.full((tile.rows,), -FLOAT_MAX, tl.float32)  # finite, so that a row with no key yet meets no inf - inf
    mass = tl.zeros((tile.rows,), tl.float32)
    if tile.inner_loop:
        total, peak, mass = _attend(
            total, peak, mass, q, queries, keys, values, place, steps, call, to_base_2, tile, False
        )
    total, peak, mass = _attend(total, peak, mass, q, queries, keys, values, place, steps, call, to_base_2, tile, True)
    if stretch.index >= 0:
        total, peak, mass = _carry(total, peak, mass, stretch, place, to_base_2, tile)

    is_empty = mass == 0
    store(head_of(out, place.batch, place.head, call.queries), place, total * tl.where(is_empty, 0, 1 / mass)[:, None])
    if (call.stats.to(tl.int64) != 0) & (place.first_column == 0):
        row = place.first_row + tl.arange(0, tile.rows)
        stats = call.stats + 2 * ((place.batch * call.heads + place.head) * call.queries + row)
        tl.store(stats, tl.where(is_empty, 0, peak * tl.abs(call.scale)), row < call.queries)
        tl.store(stats + 1, tl.log(mass), row < call.queries)
