"""attn_mask: reading it where it lies, and the table that tells a program which steps to take.

The table cuts each stored plane of the mask into square cells, with just one along an axis that is broadcast. Tiles and
steps divide a cell. For each line of n cells it has a list: first how many cells that are not empty lie before each of
0 to n, and then those cells, as 4 * index + cover.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aotriton import tiles
from aotriton.kernels.common import INFINITY, is_given, program_index
from aotriton.kernels.score_bound import DEEP, HAS_NEAR_DEEP, NEAR_DEEP, NEEDS_BOUND, hiding_entries, measure_rows

_CELL = tl.constexpr(tiles.MASK_CELL)
# What a cell holds: only -inf or False; nothing above the lowest finite value, or above DEEP; only 0 or True; anything
# else. Only the last two are listed.
EMPTY, _LOWEST, _DEEP, _WHOLE, MIXED = map(tl.constexpr, range(-1, 4))


class Route(NamedTuple):
    """The steps that a tile takes, counted along its list if it has one."""

    first: Any
    count: Any
    entries: Any
    is_listed: Any
    cover: Any  # of every step, if there is no list


@triton.jit
def _load(addresses, by_lane: tl.constexpr):
    """`by_lane`, each lane reads its own scores' entries. `tl.load` would pass them through shared memory, and draw the
    softmax into its own layout."""
    dtype: tl.constexpr = addresses.dtype.element_ty
    if not by_lane:
        return tl.load(addresses)
    elif dtype == tl.int8:
        return tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [addresses], tl.int32, True, 1)
    elif dtype == tl.float32:
        return tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [addresses], tl.float32, True, 1)
    else:
        return tl.inline_asm_elementwise("ld.global.nc.b16 $0, [$1];", "=h,l", [addresses], tl.int16, True, 1).to(
            dtype, bitcast=True
        )


@triton.jit
def read_mask(
    mask, call, batch, head, first_query, first_key, queries: tl.constexpr, keys: tl.constexpr, by_lane: tl.constexpr
):
    """What to add to a block of scores. Past the last query or key it repeats that one."""
    query = tl.minimum(first_query + tl.arange(0, queries), call.queries - 1)
    rows = (batch * mask.batch_stride + head * mask.head_stride + query * mask.query_stride)[:, None]
    # The hint has neighbouring lanes read neighbouring keys. No alignment is known, so nothing is read as a vector.
    key = tl.max_contiguous(tl.minimum(first_key + tl.arange(0, keys), (call.keys - 1) * mask.key_stride), keys)[
        None, :
    ]
    if is_given(mask.bools):
        values = tl.where(_load(mask.bools + rows + key, by_lane) != 0, 0.0, -INFINITY)
    elif is_given(mask.floats):
        values = _load(mask.floats + rows + key, by_lane)
    else:
        values = _load(mask.elements + rows + key, by_lane).to(tl.float32)
    return values


@triton.jit
def _classify_cell(cell, call, features):
    """Finds the cover of one cell, and marks the rows that have a zero there, inside the band."""
    mask, table = features.mask, features.table
    line = cell // table.key_cells
    plane = line // table.query_cells
    first_query, first_key = (
        (line % table.query_cells).to(tl.int32) * _CELL,
        (cell % table.key_cells).to(tl.int32) * _CELL,
    )
    values = read_mask(
        mask, call, plane // table.heads, plane % table.heads, first_query, first_key, _CELL, _CELL, False
    )
    covers = tl.where(values == 0, _WHOLE, tl.where(values <= DEEP, _DEEP, MIXED))
    covers = tl.where(values == -INFINITY, EMPTY, tl.where(values == table.lowest, _LOWEST, covers))
    top = tl.max(covers)
    tl.store(table.covers + cell, tl.where((top == _WHOLE) & (tl.min(covers) < _WHOLE), MIXED, top))
    if is_given(table.findings):
        tl.store(table.findings + NEEDS_BOUND, 1, (top == _DEEP) | ((top == _LOWEST) & (table.lowest >= -65504.0)))
        tl.store(table.findings + HAS_NEAR_DEEP, 1, tl.min(tl.where(covers == MIXED, values, 0.0)) <= NEAR_DEEP)
    if is_given(table.has_zero):
        # A row that stands for every query needs a zero that they all see.
        query = tl.minimum(first_query + tl.arange(0, _CELL), call.queries - 1)[:, None]
        earliest = tl.where(mask.query_stride == 0, 0, query)
        latest = tl.where(mask.query_stride == 0, call.queries - 1, query)
        key = first_key + tl.arange(0, _CELL)[None, :]
        is_seen = (key >= latest + call.lowest) & (key <= earliest + call.highest) & (key < call.keys)
        has_zero = tl.max((is_seen & (covers == _WHOLE)).to(tl.int32), 1) > 0
        tl.store(table.has_zero + line * _CELL + tl.arange(0, _CELL), 1, has_zero)


@triton.jit
def classify_tiles(query, key, value, grad_out, call, features, grid, tile: tl.constexpr):
    """Each program takes a cell. A second launch, with no cells, may bound the scores."""
    if features.table.cells > 0:
        _classify_cell(program_index(grid), call, features)
    else:
        measure_rows(program_index(grid), (query, key, value, grad_out), call, features, tile)


@triton.jit
def _line_of(table, line, tile: tl.constexpr):
    """A line's covers, with their stride and number, and its list."""
    if tile.owns_queries:
        return table.covers + line * table.key_cells, 1, table.key_cells, table.lists + line * (2 * table.key_cells + 1)
    else:
        first = line // table.key_cells * table.query_cells * table.key_cells + line % table.key_cells
        before = table.lists + line * (2 * table.query_cells + 1)
        return table.covers + first, table.key_cells, table.query_cells, before


@triton.jit
def list_cells(call, features, grid, tile: tl.constexpr):
    """Each program lists one line. Compiled as `list_by_queries`, and as `list_by_keys`, which needs that one first.

    A deep or lowest value usually means "hidden". It is taken so where each row of the line also sees a zero, and no
    score can make up for it. Otherwise it keeps its meaning: a row of nothing else gives the mean of the values.
    """
    table, line = features.table, program_index(grid)
    covers, stride, cells, before = _line_of(table, line, tile)
    count = 0
    for first in range(0, cells + 1, tile.rows):
        index = first + tl.arange(0, tile.rows)
        cover = tl.load(covers + index.to(tl.int64) * stride, index < cells, EMPTY)
        if tile.owns_queries:
            has_zero = tl.load(table.has_zero + line * _CELL + tl.arange(0, _CELL), is_given(table.has_zero), 0)
            lowest_hides, deep_hides = hiding_entries(call, features)
            is_hidden = (tl.min(has_zero) > 0) & tl.where(cover == _LOWEST, lowest_hides, deep_hides)
            cover = tl.where((cover == _LOWEST) | (cover == _DEEP), tl.where(is_hidden, EMPTY, MIXED), cover)
            tl.store(covers + index, cover, index < cells)
        is_listed = (cover != EMPTY).to(tl.int32)
        position = count + tl.cumsum(is_listed) - is_listed
        tl.store(before + index, position, index <= cells)
        tl.store(before + cells + 1 + position, 4 * index + cover, is_listed != 0)
        count += tl.sum(is_listed)


@triton.jit
def _plane_of(features, sequence, head):
    batch = tl.where(features.mask.batch_stride == 0, 0, sequence.batch)
    return batch * features.table.heads + tl.minimum(head, features.table.heads - 1)


@triton.jit
def _cover_without_table(mask):
    return tl.where(is_given(mask.bools) | is_given(mask.elements) | is_given(mask.floats), MIXED, _WHOLE)


@triton.jit
def cover_of(features, sequence, head, query, key):
    """Of the cell that holds this score, once `list_by_queries` has run."""
    table = features.table
    line = _plane_of(features, sequence, head) * table.query_cells + tl.minimum(query // _CELL, table.query_cells - 1)
    cell = line * table.key_cells + tl.minimum(key // _CELL, table.key_cells - 1)
    return tl.load(table.covers + cell, is_given(table.covers), _cover_without_table(features.mask))


@triton.jit
def plan_route(steps, first_row, sequence, head, features, tile: tl.constexpr):
    """Takes the empty cells out of the steps that the band leaves."""
    table = features.table
    per_cell: tl.constexpr = _CELL // tile.step
    lines = table.query_cells if tile.owns_queries else table.key_cells
    plane = _plane_of(features, sequence, head)
    covers, _, cells, before = _line_of(table, plane * lines + tl.minimum(first_row // _CELL, lines - 1), tile)
    has_table = is_given(table.covers)
    is_listed = has_table & (cells > 1) & (steps.edges > 0)
    cover = tl.load(covers, has_table & (cells == 1), _cover_without_table(features.mask))
    begin = tl.load(before + steps.first // per_cell, is_listed, 0)
    end = tl.load(before + tl.cdiv(steps.first + steps.edges, per_cell), is_listed, 0)
    count = tl.where(is_listed, (end - begin) * per_cell, tl.where(cover == EMPTY, 0, steps.edges))
    return Route(tl.where(is_listed, begin * per_cell, steps.first), count, before + cells + 1, is_listed, cover)


@triton.jit
def follow_route(route, index, tile: tl.constexpr):
    """Where a step starts, and its cover."""
    per_cell: tl.constexpr = _CELL // tile.step
    step = route.first + index
    entry = tl.load(route.entries + step // per_cell, route.is_listed, 0)
    entry = tl.where(route.is_listed, entry, step // per_cell * 4 + route.cover)
    return (entry >> 2) * _CELL + step % per_cell * tile.step, entry & 3
