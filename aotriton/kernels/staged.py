"""The kernels that fill the stage and empty it. stage.py says why, and launcher/stage.h how the boxes are cut.

`stage_scores` has a program for each tile. For forward it leaves Q K^T. For backward it leaves P and dS, and
`stage_products` makes the three gradients from them, knowing of the band and the features only which tiles were
written. The gradients are fp32, so each box adds to them in place, in a fixed order.
"""

import triton
import triton.language as tl

from aotriton.kernels.backward import exponentiate_edge, find_deltas, load_stats
from aotriton.kernels.common import in_band, is_given, load, mma, mma_transposed, program_index, store
from aotriton.kernels.masks import EMPTY, MIXED, cover_of
from aotriton.kernels.places import Place, batch_entry, find_place, flat_query, key_rows, query_rows
from aotriton.kernels.scores import Block, differentiate
from aotriton.kernels.stage import block_at

_LONGEST_LINE = tl.constexpr(64)  # of tiles, which launcher/stage.cpp limits


@triton.jit
def row_deltas(out, grad_out, call, handover, features, grid, tile: tl.constexpr):
    place, sequence = find_place(grid, call, features, tile)
    _, bias = load_stats(call, sequence, place.head, place.first_row + tl.arange(0, tile.rows))
    find_deltas(out, grad_out, bias, place, sequence, call, handover, tile)


@triton.jit
def _stage_gradients(scores, grad_weights, index, block, call, handover, features, stage, tile: tl.constexpr):
    side: tl.constexpr = tile.stage_side
    sequence = block.sequence
    row = block.first_row + tl.arange(0, side)[:, None]
    offset, bias = load_stats(call, sequence, block.head, row)
    exists = row < sequence.queries
    delta = tl.load(handover.deltas + flat_query(call, sequence, block.head, handover.stride) + row, exists, 0)
    # P = exp(S - LSE), and dS = P (dP - delta)
    if tile.has_features:
        weights, grad_scores, grad_biases = differentiate(
            scores, grad_weights, offset, bias, delta, block, call, features, tile
        )
        if stage.grad_biases.to(tl.int64) != stage.grad_scores.to(tl.int64):
            tl.store(block_at(stage.grad_biases, index, 0, 0, side, side, side), tl.where(exists, grad_biases, 0.0))
    else:
        seen = in_band(block.first_row, block.first, sequence, tile)
        weights = exponentiate_edge(scores, seen, offset, bias, call.scale)
        grad_scores = tl.where(seen, weights * (grad_weights - delta), 0.0)
    # A row that pads the tile may have met a key that no query sees.
    tl.store(block_at(stage.scores, index, 0, 0, side, side, side), tl.where(exists, weights, 0.0))
    tl.store(block_at(stage.grad_scores, index, 0, 0, side, side, side), tl.where(exists, grad_scores, 0.0))


@triton.jit
def stage_scores(query, key, value, grad_out, call, handover, features, grid, stage, tile: tl.constexpr):
    side: tl.constexpr = tile.stage_side
    index = program_index(grid).to(tl.int32)
    line = index // stage.key_tiles
    first_query = (stage.first_query_tile + line % stage.query_tiles) * side
    first_key = (stage.first_key_tile + index % stage.key_tiles) * side
    flat_head = stage.first_head + line // stage.query_tiles
    sequence = batch_entry(call, flat_head // call.heads, features.diagonal if tile.has_features else 0)
    head = flat_head % call.heads
    cover = cover_of(features, sequence, head, first_query, first_key) if tile.has_features else MIXED
    last_query = tl.minimum(first_query + side, call.queries) - 1
    last_key = tl.minimum(first_key + side, call.keys) - 1
    is_seen = (last_key >= first_query + call.lowest) & (first_key <= last_query + call.highest) & (cover != EMPTY)
    tl.store(stage.is_written + index, is_seen.to(tl.int8))
    if is_seen:
        # S = Q K^T
        queries, keys = query_rows(query, sequence, head), key_rows(key, sequence, head // call.group)
        scores = mma_transposed(None, None, queries, keys, first_query, first_key, tile)
        if is_given(stage.grad_scores):
            # dP = dO V^T
            grad_outs, values = query_rows(grad_out, sequence, head), key_rows(value, sequence, head // call.group)
            grad_weights = mma_transposed(None, None, grad_outs, values, first_query, first_key, tile)
            block = Block(sequence, head, first_query, first_key, cover)
            _stage_gradients(scores, grad_weights, index, block, call, handover, features, stage, tile)
        else:
            exists = first_query + tl.arange(0, side)[:, None] < call.queries
            tl.store(block_at(stage.scores, index, 0, 0, side, side, side), scores, exists)


@triton.jit
def _written_tiles(stage, first, stride, count):
    """Which tiles of a line were written, as bits, and how many."""
    position = tl.arange(0, _LONGEST_LINE)
    is_written = tl.load(stage.is_written + first + position * stride, position < count, 0)
    return tl.sum(is_written.to(tl.int64) << position.to(tl.int64)), tl.sum(is_written.to(tl.int32))


@triton.jit
def _position_of(bit):
    return (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127


@triton.jit
def _product(plane, right, result, factor, call, grid, stage, tile: tl.constexpr, by_queries: tl.constexpr):
    """A tile of dS K, or else of dS^T Q or P^T dO over the box's part of a group. The longest causal lines go first."""
    side: tl.constexpr = tile.stage_side
    per_tile: tl.constexpr = side // tile.step
    members = 1 if by_queries else tl.minimum(call.group, stage.heads)
    parts, heads = tl.cdiv(result.width, tile.columns), stage.heads // members
    program = program_index(grid).to(tl.int32)
    rank, member = program // parts // heads, program // parts % heads * members
    flat_head = stage.first_head + member
    sequence, head = batch_entry(call, flat_head // call.heads, 0), flat_head % call.heads
    if by_queries:
        own, lines, length = stage.query_tiles - 1 - rank, stage.query_tiles, stage.key_tiles
        first, stride = (member * stage.query_tiles + own) * stage.key_tiles, 1
        first_row, is_first = (stage.first_query_tile + own) * side, stage.first_key_tile == 0
        target = query_rows(result, sequence, head)
    else:
        lines, length = stage.key_tiles, members * stage.query_tiles
        first, stride = member * stage.query_tiles * stage.key_tiles + rank, stage.key_tiles
        first_row = (stage.first_key_tile + rank) * side
        is_first = (stage.first_query_tile == 0) & (head % call.group == 0)
        target = key_rows(result, sequence, head // call.group)
    place = Place(0, head, first_row, program % parts * tile.columns)
    bits, count = _written_tiles(stage, first, stride, tl.where(rank < lines, length, 0))
    if (rank < lines) & (is_first | (count > 0)):
        total = tl.zeros((side, tile.columns), tl.float32)
        for step in range(count * per_tile):
            bit, inside = bits & -bits, step % per_tile * tile.step
            bits -= tl.where(step % per_tile == per_tile - 1, bit, 0)
            along = _position_of(bit)
            if by_queries:
                left = tl.load(block_at(plane, first + along, 0, inside, side, tile.step, side))
                rows, summed = key_rows(right, sequence, head // call.group), stage.first_key_tile + along
            else:
                left = tl.load(block_at(plane, first + along * stride, inside, 0, tile.step, side, side)).T
                rows = query_rows(right, sequence, head + along // stage.query_tiles)
                summed = stage.first_query_tile + along % stage.query_tiles
            block = load(rows, summed * side + inside, place.first_column, tile.step, tile.columns)
            total = mma(total, left, block, tile)
        total *= factor
        if not is_first:
            total += load(target, first_row, place.first_column, side, tile.columns)
        store(target, place, total)


@triton.jit
def stage_products(query, key, grad_out, grad_query, grad_key, grad_value, call, grid, stage, tile: tl.constexpr):
    """The grid's layers are dK, dV and dQ, each with programs to spare."""
    if tl.program_id(1) == 2:
        _product(stage.grad_scores, key, grad_query, call.scale, call, grid, stage, tile, True)
    else:
        plane, right, result, factor = stage.grad_scores, query, grad_key, call.scale
        if tl.program_id(1) == 1:
            plane, right, result, factor = stage.scores, grad_out, grad_value, stage.keep_scale
        _product(plane, right, result, factor, call, grid, stage, tile, False)
