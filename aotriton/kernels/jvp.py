"""Forward, with the tangents of its results: each program owns a tile of queries, and passes over their keys once.

With T = scale (Q' K^T + Q K'^T), and m each row's mean of T under P, the LSE's tangent is m and the output's is

    O' = P V' + (P * (T - m)) V.

Both products go to one sum. Taking m O off at the end, as the kernel of NVIDIA's rCM does, cancels wherever a row's
T has a common part or one key dominates, and leaves the rounding of P * T. So T is centred before it is rounded, on the
mean so far. When that mean moves, the sum is corrected by the move times the sum for O.

A tangent that is not given has a width of 0, and so reads as zeros. Sums that overflow are met as in forward.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.common import (
    FLOAT_MAX,
    FLOAT_MIN,
    INFINITY,
    LOG2_E,
    carried_at,
    carry_sum,
    in_band,
    load,
    mma,
    mma_transposed,
    plan_steps,
    step_start,
    store,
)
from aotriton.kernels.forward import HEADROOM, carried_unit, finite_average, no_sums
from aotriton.kernels.places import find_place, flat_query, key_rows, query_rows

_EXPONENT_BITS = tl.constexpr(0x7F800000)
_SMALLEST_UNIT = tl.constexpr(2.0**-30)  # a sum of fp16 products, counted in it, is still far inside fp32's range


class Sums(NamedTuple):
    """Each is weighted by exp(S - row_max)."""

    total: Any  # of V
    tangent: Any  # of V' + (T - mean) V
    row_max: Any
    row_sum: Any
    moment: Any  # of T, less its scale


@triton.jit
def _no_sums(tile: tl.constexpr):
    total, row_max, row_sum = no_sums(tile)
    return Sums(total, total, row_max, row_sum, row_sum)


@triton.jit
def _load_step(matrix, first, first_column, tile: tl.constexpr, edge: tl.constexpr):
    """As `load`, whose offsets stay in registers all through a loop. For four matrices those would spill."""
    row, column = first + tl.arange(0, tile.step)[:, None], first_column + tl.arange(0, tile.columns)[None, :]
    inside = column < matrix.width
    if edge:
        inside = inside & (row < matrix.length)
    return tl.load(matrix.data + column + row.to(tl.uint32).to(tl.int64) * matrix.row_stride, inside, 0.0)


@triton.jit
def _mean(moment, row_sum):
    return moment / tl.where(row_sum == 0, 1.0, row_sum)


@triton.jit
def _add_centred(tangent, centred, v, tile: tl.constexpr):
    """tangent + centred @ v. These weights have any size, so for fp16 each row counts them in a power of two."""
    if v.dtype == tl.float16 and not tile.widens_fp16:
        largest = tl.maximum(tl.max(tl.abs(centred), 1), _SMALLEST_UNIT)
        exponent = largest.to(tl.int32, bitcast=True) & _EXPONENT_BITS
        unit = exponent.to(tl.float32, bitcast=True)[:, None]
        inverse = ((254 << 23) - exponent).to(tl.float32, bitcast=True)[:, None]
        return mma(tangent * inverse, centred * inverse, v, tile) * unit
    else:
        return mma(tangent, centred, v, tile)


@triton.jit
def _attend(sums, held, matrices, place, sequence, steps, scale, to_base_2, shift, tile, edge: tl.constexpr):
    total, tangent, row_max, row_sum, moment = sums
    q, q_tangent = held
    queries, keys, values, query_tangents, key_tangents, value_tangents = matrices
    sign = tl.where(scale > 0, 1.0, tl.where(scale < 0, -1.0, 0.0))
    mean = _mean(moment, row_sum)
    for index in tl.range(steps.edges if edge else steps.inner, num_stages=tile.edge_stages if edge else None):
        first = step_start(steps, index, tile, edge)
        # S = Q K^T and T = Q' K^T + Q K'^T, both unscaled
        k = _load_step(keys, first, 0, tile, edge)
        k_tangent = _load_step(key_tangents, first, 0, tile, edge)
        scores = mma_transposed(q, k, queries, keys, place.first_row, first, tile)
        slopes = mma_transposed(q_tangent, k, query_tangents, keys, place.first_row, first, tile)
        slopes = mma_transposed(q, k_tangent, queries, key_tangents, place.first_row, first, tile, onto=slopes)
        if edge:
            is_seen = in_band(place.first_row, first, sequence, tile)
            scores = tl.where(is_seen, scores * sign, -INFINITY)
            slopes = tl.where(is_seen, slopes, 0.0)  # a hidden one may have overflowed
        # P = exp(S - row_max), and the mean of T so far
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(tl.fma(scores - new_max[:, None], to_base_2, shift))
        decay = tl.exp2((row_max - new_max) * to_base_2)
        row_sum = tl.fma(row_sum, decay, tl.sum(weights, 1))
        moment = tl.fma(moment, decay, tl.sum(weights * slopes, 1))
        new_mean = _mean(moment, row_sum)
        centred = (slopes - new_mean[:, None]) * scale * weights
        # Bring the sums to the new row_max and the new mean
        total *= decay[:, None]
        tangent = tl.fma(total, ((mean - new_mean) * scale)[:, None], tangent * decay[:, None])
        # O += P V, and O' += P V' + (P * (T - mean)) V
        v = _load_step(values, first, place.first_column, tile, edge)
        v_tangent = _load_step(value_tangents, first, place.first_column, tile, edge)
        tangent = mma(_add_centred(tangent, centred, v, tile), weights, v_tangent, tile)
        total = mma(total, weights, v, tile)
        row_max, mean = new_max, new_mean
    return Sums(total, tangent, row_max, row_sum, moment)


@triton.jit
def _carry(sums, unit, chunk, place, sequence, scale, to_base_2, tile: tl.constexpr):
    """Joins the sums of the earlier chunks, and keeps the result for the next. Returns it, and its unit."""
    exists = place.first_row + tl.arange(0, tile.rows) < sequence.queries
    numbers, is_kept = carried_at(chunk, place, 2, tile), exists & (chunk.index > 0)
    old_max = tl.load(numbers, is_kept, -FLOAT_MAX)
    old_sum, old_moment = tl.load(numbers + 1, is_kept, 0.0), tl.load(numbers + 2, is_kept, 0.0)
    row_max = tl.maximum(sums.row_max, old_max)
    decay, old_decay = tl.exp2((sums.row_max - row_max) * to_base_2), tl.exp2((old_max - row_max) * to_base_2)
    row_sum, moment = sums.row_sum * decay + old_sum * old_decay, sums.moment * decay + old_moment * old_decay
    new_unit, mean = carried_unit(row_sum), _mean(moment, row_sum)
    weight, old_weight = decay * (unit / new_unit), old_decay * (carried_unit(old_sum) / new_unit)

    # The earlier chunks' sum for O is never held alone. So all of it takes their move, and this chunk's the rest.
    old_move = tl.where(old_sum * old_decay == 0, 0.0, _mean(old_moment, old_sum) - mean)
    rest = _mean(sums.moment, sums.row_sum) - mean - old_move
    total = sums.total * weight[:, None]
    tangent = tl.fma(total, (rest * scale)[:, None], sums.tangent * weight[:, None])
    total = carry_sum(total, old_weight[:, None], chunk, place, sequence, 0, tile)
    tangent = tl.fma(total, (old_move * scale)[:, None], tangent)
    tangent = carry_sum(tangent, old_weight[:, None], chunk, place, sequence, 1, tile)
    tl.store(numbers, row_max, exists)
    tl.store(numbers + 1, row_sum, exists)
    tl.store(numbers + 2, moment, exists)
    return Sums(total, tangent, row_max, row_sum, moment), new_unit


@triton.jit
def jvp(query, key, value, out, tangents, call, features, grid, chunk, tile: tl.constexpr):
    place, sequence = find_place(grid, call, features, tile)
    head, kv_head = place.head, place.head // call.group
    queries, query_tangents = query_rows(query, sequence, head), query_rows(tangents.query, sequence, head)
    matrices = (
        queries,
        key_rows(key, sequence, kv_head),
        key_rows(value, sequence, kv_head),
        query_tangents,
        key_rows(tangents.key, sequence, kv_head),
        key_rows(tangents.value, sequence, kv_head),
    )
    q = load(queries, place.first_row, 0, tile.rows, tile.columns)
    held = q, load(query_tangents, place.first_row, 0, tile.rows, tile.columns)

    steps = plan_steps(place.first_row, sequence, chunk, call.scale > 0, tile)
    to_base_2 = tl.minimum(tl.maximum(tl.abs(call.scale) * LOG2_E, FLOAT_MIN), FLOAT_MAX)
    sums = _no_sums(tile)
    for edge in tl.static_range(0 if tile.inner_loop else 1, 2):
        sums = _attend(sums, held, matrices, place, sequence, steps, call.scale, to_base_2, -0.0, tile, edge)
    unit = tl.full((tile.rows,), 1.0, tl.float32)  # that the sums of values count in
    if q.dtype != tl.float16:
        is_finite = tl.sum(tl.abs(sums.total) + tl.abs(sums.tangent), 1) < FLOAT_MAX
        if tl.min(is_finite.to(tl.int32)) == 0:
            steps = plan_steps(place.first_row, sequence, chunk, False, tile)
            shift, unit = tl.where(is_finite, 0.0, -HEADROOM)[:, None], tl.where(is_finite, 1.0, 2.0**HEADROOM)
            small = _attend(
                _no_sums(tile), held, matrices, place, sequence, steps, call.scale, to_base_2, shift, tile, True
            )
            sums = Sums(small.total, small.tangent, small.row_max, small.row_sum * unit, small.moment * unit)
    if chunk.index >= 0:
        sums, unit = _carry(sums, unit, chunk, place, sequence, call.scale, to_base_2, tile)

    # O /= row_sum, and O' too
    is_empty = sums.row_sum == 0
    factor = tl.where(is_empty, 0, unit / sums.row_sum)
    store(query_rows(out, sequence, head), place, finite_average(sums.total, factor, q.dtype))
    store(query_rows(tangents.out, sequence, head), place, sums.tangent * factor[:, None])
    if place.first_column == 0:
        row = place.first_row + tl.arange(0, tile.rows)
        flat_row, exists = flat_query(call, sequence, head, call.queries) + row, row < sequence.queries
        tl.store(call.stats + 2 * flat_row, tl.where(is_empty, 0, sums.row_max * tl.abs(call.scale)), exists)
        tl.store(call.stats + 2 * flat_row + 1, tl.log(sums.row_sum), exists)
        tl.store(tangents.lse + flat_row, _mean(sums.moment, sums.row_sum) * call.scale, exists)
