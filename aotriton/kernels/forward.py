"""Forward: each program owns a tile of queries and runs an online softmax over their keys.

The loop is FlashAttention-2's (Dao), with the online softmax of Milakov and Gimelshein.

A weighted sum of values can overflow although their average cannot. A tile in which one does is run again, with smaller
weights in that row alone. So the other rows keep their bits, and tiny values their precision.

Where the tiles are too few to fill the GPU, several programs share a tile's keys, as in Flash-Decoding (Dao et al.).
Each leaves its sums in a carry, and `merge_splits` adds them.

Compiled as `staged_forward`, it reads its scores from the stage (stage.py).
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
    is_given,
    load,
    load_repeating,
    mma,
    mma_transposed,
    plan_steps,
    step_start,
    store,
)
from aotriton.kernels.masks import follow_route, plan_route
from aotriton.kernels.places import find_place, flat_query, is_idle, key_rows, query_rows
from aotriton.kernels.scores import Block, change_scores, drop
from aotriton.kernels.stage import block_at, tile_index

HEADROOM = tl.constexpr(18)  # in bits: more than the terms of one launch, which aotriton/launcher/launch.cpp limits


class Split(NamedTuple):
    """The share of a chunk that one program takes."""

    carry: Any
    index: Any
    begin: Any
    end: Any


@triton.jit
def _raw_scores(q, matrices, first, place, sequence, call, tile: tl.constexpr, edge: tl.constexpr):
    queries, keys, _, stage = matrices
    if tile.stage_side:
        side: tl.constexpr = tile.stage_side
        index = tile_index(stage, sequence.index * call.heads + place.head, place.first_row, first, side)
        # A mask's route takes whole cells, which may reach past the box.
        is_staged = (first // side - stage.first_key_tile).to(tl.uint32) < stage.key_tiles.to(tl.uint32)
        exists = (place.first_row + tl.arange(0, tile.rows)[:, None] < sequence.queries) & is_staged
        scores = tl.load(block_at(stage.scores, index, 0, first, tile.rows, tile.step, side), exists, 0.0)
    else:
        k = load(keys, first, 0, tile.step, tile.columns, edge)
        scores = mma_transposed(q, k, queries, keys, place.first_row, first, tile)
    return scores


@triton.jit
def _attend(sums, q, matrices, place, sequence, steps, call, features, to_base_2, shift, tile, edge: tl.constexpr):
    total, row_max, row_sum = sums
    values = matrices[2]
    sign = tl.where(call.scale > 0, 1.0, tl.where(call.scale < 0, -1.0, 0.0))
    count = steps.edges if edge else steps.inner
    if tile.has_features:
        route = plan_route(steps, place.first_row, sequence, place.head, features, tile)
        count = route.count
    # Unguarded, the path round an empty loop meets its wait for the last MMA, and ptxas serialises them all.
    if count > 0 if tile.has_features else True:
        for index in tl.range(count, num_stages=tile.edge_stages if edge else None):
            if tile.has_features:
                first, cover = follow_route(route, index, tile)
                block = Block(sequence, place.head, place.first_row, first, cover)
            else:
                first = step_start(steps, index, tile, edge)
            # S = Q K^T
            scores = _raw_scores(q, matrices, first, place, sequence, call, tile, edge)
            # Change and mask S
            if tile.has_features:
                scores = change_scores(scores, block, call, features, tile)
            elif edge:
                scores = tl.where(in_band(place.first_row, first, sequence, tile), scores * sign, -INFINITY)
            # P = exp(S - row_max). Subtracting before scaling is exact however large the scores are.
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(tl.fma(scores - new_max[:, None], to_base_2, shift))
            decay = tl.exp2((row_max - new_max) * to_base_2)
            row_sum = tl.fma(row_sum, decay, tl.sum(weights, 1))
            if tile.has_features:
                weights = drop(weights, block, features, tile)
            # O += P V, once O is rescaled to the new row_max
            if tile.repeats_values and not edge:
                v = load_repeating(values, first, tile.step, tile.columns)
            else:
                v = load(values, first, place.first_column, tile.step, tile.columns, edge)
            total = mma(total * decay[:, None], weights, v, tile)
            row_max = new_max
    return total, row_max, row_sum


@triton.jit
def no_sums(tile: tl.constexpr):
    row_max = tl.full((tile.rows,), -FLOAT_MAX, tl.float32)  # finite, so that a row with no key yet meets no inf - inf
    return tl.zeros((tile.rows, tile.columns), tl.float32), row_max, tl.zeros((tile.rows,), tl.float32)


@triton.jit
def carried_unit(row_sum):
    """A power of two above twice the row sum. Counted in that, a sum of finite values is finite."""
    return ((tl.maximum(row_sum, 1.0).to(tl.int32, bitcast=True) >> 23) + 2 << 23).to(tl.float32, bitcast=True)


@triton.jit
def _carry(total, unit, row_max, row_sum, chunk, place, sequence, to_base_2, tile: tl.constexpr):
    carried_stats, exists = (
        carried_at(chunk, place, 1, tile),
        place.first_row + tl.arange(0, tile.rows) < sequence.queries,
    )
    old_max = tl.load(carried_stats, exists & (chunk.index > 0), -FLOAT_MAX)
    old_sum = tl.load(carried_stats + 1, exists & (chunk.index > 0), 0)
    new_max = tl.maximum(row_max, old_max)
    decay, old_decay = tl.exp2((row_max - new_max) * to_base_2), tl.exp2((old_max - new_max) * to_base_2)
    row_sum = row_sum * decay + old_sum * old_decay
    new_unit = carried_unit(row_sum)
    weight, old_weight = decay * (unit / new_unit), old_decay * (carried_unit(old_sum) / new_unit)
    total = carry_sum(total * weight[:, None], old_weight[:, None], chunk, place, sequence, 0, tile)
    tl.store(carried_stats, new_max, exists)
    tl.store(carried_stats + 1, row_sum, exists)
    return total, new_unit, new_max, row_sum


@triton.jit
def _add_sink(unit, row_max, row_sum, sink):
    new_max = tl.maximum(row_max, sink)
    decay = tl.exp2((row_max - new_max) * LOG2_E)
    return unit * decay, new_max, tl.fma(row_sum, decay, tl.exp2((sink - new_max) * LOG2_E))


@triton.jit
def finite_average(total, factor, dtype: tl.constexpr):
    """Rounding can take an average past the largest finite value. Halved, it is still finite, and can be put back."""
    limit: tl.constexpr = 65504.0 if dtype == tl.float16 else 2.0**128 - 2.0**120 if dtype == tl.bfloat16 else FLOAT_MAX
    half = total * (0.5 * factor)[:, None]
    return 2 * tl.where(tl.abs(half) < INFINITY, tl.minimum(tl.maximum(half, -limit / 2), limit / 2), half)


@triton.jit
def _late_scales(call, tile: tl.constexpr):
    """Plain scores stay unscaled but for the scale's sign, which only the edge loop applies."""
    late_scale = 1.0 if tile.has_features else tl.abs(call.scale)
    return late_scale, tl.minimum(tl.maximum(late_scale * LOG2_E, FLOAT_MIN), FLOAT_MAX)


@triton.jit
def _finish(total, unit, row_max, row_sum, late_scale, out, place, sequence, call, features, tile: tl.constexpr):
    if tile.has_features:
        sink = tl.load(features.sinks + place.head, is_given(features.sinks) & (sequence.index >= 0), -INFINITY)
        unit, row_max, row_sum = _add_sink(unit, row_max, row_sum, sink)
        row_max, row_sum = row_max * sequence.taint, row_sum * sequence.taint

    # O /= row_sum
    is_empty = row_sum == 0
    average = finite_average(total, tl.where(is_empty, 0, unit / row_sum), out.data.dtype.element_ty)
    store(
        query_rows(out, sequence, place.head),
        place,
        average * features.dropout.keep_scale if tile.has_features else average,
    )
    if is_given(call.stats) & (place.first_column == 0):
        row = place.first_row + tl.arange(0, tile.rows)
        stats = call.stats + 2 * (flat_query(call, sequence, place.head, call.queries) + row)
        tl.store(stats, tl.where(is_empty, 0, row_max * late_scale), row < sequence.queries)
        tl.store(stats + 1, tl.log(row_sum), row < sequence.queries)


@triton.jit
def _attempt(unit, q, matrices, place, sequence, chunk, call, features, to_base_2, tile: tl.constexpr):
    """Every step in the edge loop, with each row's total counted in its unit."""
    steps, shift = plan_steps(place.first_row, sequence, chunk, False, tile), tl.where(unit == 1, 0.0, -HEADROOM)
    total, row_max, row_sum = _attend(
        no_sums(tile), q, matrices, place, sequence, steps, call, features, to_base_2, shift[:, None], tile, True
    )
    return total, row_max, row_sum * unit


@triton.jit
def _judge_attempt(total, unit, attempts):
    """Each row's unit for a second attempt, and how many of the two are spent. A sound first one spends both."""
    is_kept = (tl.sum(tl.abs(total), 1) < FLOAT_MAX) | (attempts > 0)
    return tl.where(is_kept, unit, 2.0**HEADROOM), attempts + 1 + tl.min(is_kept.to(tl.int32))


@triton.jit
def forward(query, key, value, out, call, features, grid, chunk, splits, stage, tile: tl.constexpr):
    place, sequence = find_place(grid, call, features, tile)
    begin = chunk.begin + tl.program_id(1) * splits.length
    carry = chunk.carry + tl.program_id(1) * splits.carry_stride
    chunk = Split(carry, chunk.index, begin, tl.minimum(begin + splits.length, chunk.end))
    if tile.has_features and is_idle(place, sequence, chunk, tile):
        return
    queries, kv_head = query_rows(query, sequence, place.head), place.head // call.group
    matrices = (
        queries,
        key_rows(key, sequence, kv_head),
        key_rows(value, sequence, kv_head),
        stage if tile.stage_side else 0,
    )
    q = load(queries, place.first_row, 0, tile.rows, tile.columns)

    late_scale, to_base_2 = _late_scales(call, tile)
    sums = no_sums(tile)
    unit = tl.full((tile.rows,), 1.0, tl.float32)  # that the total counts in
    if tile.splits_fp32:  # One copy of the code for both attempts compiles in half the time. Other tiles would spill.
        attempts = 0
        while attempts < 2:
            sums = _attempt(unit, q, matrices, place, sequence, chunk, call, features, to_base_2, tile)
            unit, attempts = _judge_attempt(sums[0], unit, attempts)
    else:
        steps = plan_steps(place.first_row, sequence, chunk, call.scale > 0, tile)
        for edge in tl.static_range(0 if tile.inner_loop else 1, 2):
            sums = _attend(sums, q, matrices, place, sequence, steps, call, features, to_base_2, -0.0, tile, edge)
        if q.dtype != tl.float16:  # whose sums are far inside fp32's range
            unit, attempts = _judge_attempt(sums[0], unit, 0)
            if attempts < 2:
                sums = _attempt(unit, q, matrices, place, sequence, chunk, call, features, to_base_2, tile)
    total, row_max, row_sum = sums
    if chunk.index >= 0:
        total, unit, row_max, row_sum = _carry(total, unit, row_max, row_sum, chunk, place, sequence, to_base_2, tile)
    if splits.count == 1:
        _finish(total, unit, row_max, row_sum, late_scale, out, place, sequence, call, features, tile)


@triton.jit
def merge_splits(out, call, features, grid, chunk, splits, tile: tl.constexpr):
    """A program has one row, and takes `tile.step` splits at a time. `chunk` is the first of the call."""
    place, sequence = find_place(grid, call, features, tile)
    if place.first_row >= sequence.queries:
        return
    late_scale, to_base_2 = _late_scales(call, tile)
    count = tl.minimum(splits.count, tl.cdiv(tl.maximum(sequence.keys, 1) - chunk.begin, splits.length))  # not idle
    sums, numbers = carried_at(chunk, place, 0, tile), carried_at(chunk, place, 1, tile)
    total, row_max, row_sum = no_sums(tile)
    unit = carried_unit(row_sum)
    for first in range(0, count, tile.step):
        split = first + tl.arange(0, tile.step)
        offset, exists = split * splits.carry_stride, split < count
        own_max, own_sum = tl.load(numbers + offset, exists, -FLOAT_MAX), tl.load(numbers + offset + 1, exists, 0)
        own = tl.load((sums + offset)[:, None] + tl.arange(0, tile.columns)[None, :], exists[:, None], 0)
        new_max = tl.maximum(row_max, tl.max(own_max))
        decay, own_decay = tl.exp2((row_max - new_max) * to_base_2), tl.exp2((own_max - new_max) * to_base_2)
        row_sum = row_sum * decay + tl.sum(own_sum * own_decay)
        new_unit = carried_unit(row_sum)
        weights = own_decay * (carried_unit(own_sum) / new_unit)
        total = total * (decay * (unit / new_unit))[:, None] + tl.sum(own * weights[:, None], 0)[None, :]
        row_max, unit = new_max, new_unit
    _finish(total, unit, row_max, row_sum, late_scale, out, place, sequence, call, features, tile)
