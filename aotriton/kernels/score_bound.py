"""A bound on a call's scores, from its longest query and key. It tells whether they can make up for -65504."""

import triton
import triton.language as tl

from aotriton.kernels.common import INFINITY, is_given, load
from aotriton.kernels.places import batch_entry, key_rows, query_rows

# Two scores may differ by twice the bound. What is left of 65504 still makes a weight exactly 0.
_HARMLESS_SCORE = tl.constexpr(32000.0)


@triton.jit
def _measure(matrix, first_row, longest, tile: tl.constexpr):
    squares = tl.zeros((tile.rows,), tl.float32)
    for column in range(0, matrix.width, tile.step):
        part = load(matrix, first_row, column, tile.rows, tile.step).to(tl.float32)
        squares += tl.sum(part * part, 1)
    # Floats of one sign are ordered as their bits.
    square = tl.max(tl.where(squares == squares, squares, INFINITY))
    tl.atomic_max(longest, square.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def measure_rows(program, query, key, call, features, tile: tl.constexpr):
    """A program takes one tile of queries and one of keys. Each head has as many as the longer of the two needs."""
    tiles = tl.cdiv(tl.maximum(call.queries, call.keys), tile.rows)
    flat_head, first_row = (program // tiles).to(tl.int32), (program % tiles).to(tl.int32) * tile.rows
    sequence, head = batch_entry(call, flat_head // call.heads, 0), flat_head % call.heads
    if first_row < call.queries:
        _measure(query_rows(query, sequence, head), first_row, features.table.squares, tile)
    if (first_row < call.keys) & (head % call.group == 0):
        _measure(key_rows(key, sequence, head // call.group), first_row, features.table.squares + 1, tile)


@triton.jit
def may_outweigh_lowest(call, features):
    """Only under an fp16 mask are the rows measured: the lowest value of any other is at the end of a score's range."""
    squares = features.table.squares
    query = tl.load(squares, is_given(squares), 0).to(tl.float32, bitcast=True)
    key = tl.load(squares + 1, is_given(squares), 0).to(tl.float32, bitcast=True)
    is_capped = (features.softcap != 0) & (features.softcap < _HARMLESS_SCORE)
    is_small = is_capped | (tl.abs(call.scale) * tl.sqrt(query * key) < _HARMLESS_SCORE)
    return is_given(squares) & (is_given(features.slopes.data) | ~is_small)
