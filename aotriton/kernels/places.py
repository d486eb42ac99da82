"""A program's place in the grid, and the sequence that it works on: a batch entry, or one of the packed ones."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.common import Matrix, band_of, is_given, program_index
from aotriton.kernels.offsets import has_sound_ends

_NAN_BITS = tl.constexpr(0x7FC00000)


class Place(NamedTuple):
    first_record: Any  # in the carry, which has one for each row and part of its columns
    head: Any
    first_row: Any  # from the start of the sequence
    first_column: Any


class Sequence(NamedTuple):
    index: Any  # in the batch, or among the packed ones; -1 for the rows outside them
    batch: Any
    first_query: Any
    first_key: Any
    queries: Any
    keys: Any
    lowest: Any
    highest: Any
    diagonal: Any
    taint: Any  # a factor of its results: 1, or NaN if an offset is bad


@triton.jit
def batch_entry(call, batch, diagonal):
    wide = batch.to(tl.int64)
    return Sequence(batch, wide, 0, 0, call.queries, call.keys, call.lowest, call.highest, diagonal, 1.0)


@triton.jit
def _find_packed(slot, packing, tile: tl.constexpr):
    """A slot's sequence, and its tile there. The i'th has the slots from bounds[i] // rows + i on: enough for it."""
    bounds = packing.query_bounds if tile.owns_queries else packing.key_bounds
    found, beyond = 0, packing.sequences + 2
    while beyond - found > 1:
        middle = (found + beyond) // 2
        is_reached = tl.load(bounds + middle) // tile.rows + middle <= slot
        found, beyond = tl.where(is_reached, middle, found), tl.where(is_reached, beyond, middle)
    first_query, first_key = tl.load(packing.query_bounds + found), tl.load(packing.key_bounds + found)
    queries = tl.load(packing.query_bounds + found + 1) - first_query
    keys = tl.load(packing.key_bounds + found + 1) - first_key
    index = tl.where(found > packing.sequences, -1, found - 1)
    good_queries, good_keys = (
        has_sound_ends(packing.query_bounds, found, packing),
        has_sound_ends(packing.key_bounds, found, packing),
    )
    is_good = tl.where(index < 0, good_queries if tile.owns_queries else good_keys, good_queries & good_keys)
    if tile.owns_queries:
        position, keys = slot - first_query // tile.rows - found, tl.where(is_good & (index >= 0), keys, 0)
    else:
        position, queries = slot - first_key // tile.rows - found, tl.where(is_good & (index >= 0), queries, 0)
    diagonal = tl.where(packing.bottom_right != 0, keys - queries, 0)
    lowest, highest = tl.maximum(diagonal - packing.left, -queries), tl.minimum(diagonal + packing.right, keys)
    batch = tl.zeros((), tl.int64)
    taint = tl.where(is_good, 1.0, tl.full((), _NAN_BITS, tl.int32).to(tl.float32, bitcast=True))
    return Sequence(index, batch, first_query, first_key, queries, keys, lowest, highest, diagonal, taint), position


@triton.jit
def find_place(grid, call, features, tile: tl.constexpr):
    """A few heads run together, which keeps them in L2, and their longest causal tiles start first."""
    heads = call.heads if tile.owns_queries else call.heads // call.group
    program = program_index(grid)
    order = (program // grid.parts).to(tl.int32) if tile.depth else program.to(tl.int32)
    first_column = (program % grid.parts).to(tl.int32) * tile.columns if tile.depth else 0
    turn = order // grid.heads_together
    flat_head = turn // grid.tiles * grid.heads_together + order % grid.heads_together
    position = grid.tiles - 1 - turn % grid.tiles if tile.owns_queries else turn % grid.tiles
    if tile.stage_side:
        flat_head, position = grid.first_head + flat_head, grid.first_tile + position
    batch, head = flat_head // heads, flat_head % heads
    sequence = batch_entry(call, batch, features.diagonal if tile.has_features else 0)
    if tile.has_features:  # noqa: SIM102 (only this test is made while compiling)
        if is_given(features.packing.query_bounds):
            sequence, position = _find_packed(position, features.packing, tile)
    line = sequence.batch * heads + head
    if tile.depth:
        line = line * grid.parts + first_column // tile.columns
    start = line * call.queries + sequence.first_query if tile.owns_queries else line * call.keys + sequence.first_key
    return Place(start + position * tile.rows, head, position * tile.rows, first_column), sequence


@triton.jit
def is_idle(place, sequence, chunk, tile: tl.constexpr):
    """The host does not know the lengths of packed sequences, so it launches spare tiles and spare chunks."""
    length, walked, _, _ = band_of(sequence, tile)
    return (place.first_row >= length) | (chunk.begin >= tl.maximum(walked, 1))


@triton.jit
def _rows_of(view, batch, head, first, length):
    data = view.data + batch * view.batch_stride + head * view.head_stride + first * view.row_stride
    return Matrix(data, view.row_stride, length, view.width)


@triton.jit
def query_rows(view, sequence, head):
    return _rows_of(view, sequence.batch, head, sequence.first_query, sequence.queries)


@triton.jit
def key_rows(view, sequence, head):
    return _rows_of(view, sequence.batch, head, sequence.first_key, sequence.keys)


@triton.jit
def flat_query(call, sequence, head, stride):
    """The index of a sequence's first query, in an array with `stride` entries for each head."""
    return (sequence.batch * call.heads + head) * stride + sequence.first_query
