"""What the kernels share: tiles in memory, their MMAs, the band, and long sums.

A program owns `tile.rows` positions of one axis and walks the other axis `tile.step` at a time. Fusing is off, so
a product is rounded unless it is written as `tl.fma`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
FLOAT_MIN = tl.constexpr(1.1754943508222875e-38)
INFINITY = tl.constexpr(float("inf"))
_THIRDS = tl.constexpr("""{
    .reg .b32 a, b, x, y;
    prmt.b32 $0, $3, $4, 0x7632;
    and.b32 x, $3, 0xffff0000; sub.rn.f32 a, $3, x;
    and.b32 y, $4, 0xffff0000; sub.rn.f32 b, $4, y;
    cvt.rn.bf16x2.f32 $1, b, a;
    shl.b32 x, $1, 16; sub.rn.f32 a, a, x;
    and.b32 y, $1, 0xffff0000; sub.rn.f32 b, b, y;
    cvt.rn.bf16x2.f32 $2, b, a;
}""")


class Matrix(NamedTuple):
    """One head of a tensor."""

    data: Any
    row_stride: Any
    length: Any
    width: Any


class Steps(NamedTuple):
    """The steps that a tile takes. Inner ones need no mask; the edges lie before and after them."""

    first: Any
    first_inner: Any
    inner: Any
    edges: Any
    handed_on: Any  # inner steps that the edge loop takes instead, before its own, so that the order never changes


@triton.jit
def is_given(pointer):
    return pointer.to(tl.int64) != 0


@triton.jit
def program_index(grid):
    return grid.first_program + tl.program_id(0).to(tl.int64)


@triton.jit
def _addresses(matrix, first_row, first_column, rows: tl.constexpr, columns: tl.constexpr, ragged: tl.constexpr):
    row, column = tl.arange(0, rows)[:, None], first_column + tl.arange(0, columns)[None, :]
    inside = column < matrix.width
    if ragged:
        inside = inside & (row < matrix.length - first_row)
    return matrix.data + first_row * matrix.row_stride + (row * matrix.row_stride + column), inside


@triton.jit
def load(matrix, first_row, first_column, rows: tl.constexpr, columns: tl.constexpr, ragged: tl.constexpr = True):
    """A tile, with zeros outside the matrix. Unless `ragged`, all its rows must exist."""
    addresses, inside = _addresses(matrix, first_row, first_column, rows, columns, ragged)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def load_repeating(matrix, first_row, rows: tl.constexpr, columns: tl.constexpr):
    """Rows that all exist. Past the width come the first eight columns again, for sums that nobody stores."""
    column = tl.arange(0, columns)
    column = tl.max_contiguous(tl.multiple_of(tl.where(column < matrix.width, column, column % 8), 8), 8)
    row = tl.arange(0, rows)[:, None]
    return tl.load(matrix.data + first_row * matrix.row_stride + (row * matrix.row_stride + column[None, :]))


@triton.jit
def store(matrix, place, values):
    addresses, inside = _addresses(matrix, place.first_row, place.first_column, values.shape[0], values.shape[1], True)
    tl.store(addresses, values.to(matrix.data.dtype.element_ty), inside)


@triton.jit
def _thirds(tile):
    """An fp32 tile as a sum of three bf16 ones, largest first. That one is cut short, as rounding could overflow.

    The assembly converts in pairs. Triton would convert singly, which takes the GPU's slowest unit.
    """
    return tl.inline_asm_elementwise(_THIRDS, "=&r,=&r,=&r,r,r", [tile], (tl.bfloat16,) * 3, True, 2)


@triton.jit
def _mma_of_thirds(left, right, is_mirrored: tl.constexpr):
    """The six MMAs that matter, smallest first. A mirrored call has the same sums with its operands swapped."""
    first: tl.constexpr = 1 if is_mirrored else 0
    total = tl.dot(left[1], right[1])
    for size in tl.static_range(2, 0, -1):
        total = tl.dot(left[size * first], right[size * (1 - first)], total)
        total = tl.dot(left[size * (1 - first)], right[size * first], total)
    # An infinite element leaves NaN in its smaller parts, which the maximum drops.
    return tl.dot(left[0], right[0], tl.maximum(total, -FLOAT_MAX))


@triton.jit
def _operand(values, tile: tl.constexpr):
    return values.to(tl.float32) if tile.widens_fp16 else values


@triton.jit
def mma(total, weights, values, tile: tl.constexpr):
    """total + weights @ values."""
    if tile.splits_fp32:
        return total + _mma_of_thirds(_thirds(weights), _thirds(values), False)
    else:
        values = _operand(values, tile)
        return tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")


@triton.jit
def _add_mma_transposed(total, own, other, tile: tl.constexpr, keys_own: tl.constexpr):
    if tile.splits_fp32:
        high, middle, low = _thirds(other)
        # Backward must find forward's very scores.
        return total + _mma_of_thirds(_thirds(own), (high.T, middle.T, low.T), keys_own)
    else:
        return tl.dot(_operand(own, tile), _operand(other, tile).T, total, input_precision="ieee")


@triton.jit
def mma_transposed(
    own_tile, other_tile, own, other, first_row, first, tile: tl.constexpr, keys_own: tl.constexpr = False, onto=None
):
    """own @ other^T, for one step of the other. Wide heads ignore the tiles and read `tile.depth` columns a pass."""
    total = tl.zeros((tile.rows, tile.step), tl.float32) if onto is None else onto
    if tile.depth:
        for column in range(0, own.width, tile.depth):
            own_part = load(own, first_row, column, tile.rows, tile.depth)
            total = _add_mma_transposed(
                total, own_part, load(other, first, column, tile.step, tile.depth), tile, keys_own
            )
    else:
        total = _add_mma_transposed(total, own_tile, other_tile, tile, keys_own)
    return total


@triton.jit
def band_of(sequence, tile: tl.constexpr):
    """The lengths of the own axis and the walked one, and the band: row r meets from r + lowest to r + highest."""
    if tile.owns_queries:
        return sequence.queries, sequence.keys, sequence.lowest, sequence.highest
    else:
        return sequence.keys, sequence.queries, -sequence.highest, -sequence.lowest


@triton.jit
def plan_steps(first_row, sequence, chunk, allow_inner, tile: tl.constexpr):
    """A chunk begins on a whole step."""
    length, walked, lowest, highest = band_of(sequence, tile)
    last_row = tl.minimum(first_row + tile.rows, length) - 1
    begin = tl.maximum(first_row + lowest, chunk.begin)
    end = tl.minimum(last_row + highest + 1, tl.minimum(chunk.end, walked) if tile.has_features else chunk.end)
    first = begin // tile.step
    count = tl.where(end > begin, tl.cdiv(end, tile.step) - first, 0)
    first_inner = tl.cdiv(tl.maximum(last_row + lowest, chunk.begin), tile.step)
    end_inner = tl.maximum(tl.minimum(first_row + highest + 1, chunk.end), 0) // tile.step
    unmasked = tl.maximum(end_inner - first_inner, 0) if tile.inner_loop else 0
    inner = tl.where(allow_inner, unmasked, 0) if tile.inner_loop else 0
    return Steps(first, first_inner, inner, count - inner, unmasked - inner)


@triton.jit
def step_start(steps, index, tile: tl.constexpr, edge: tl.constexpr):
    if not tile.inner_loop:
        return (steps.first + index) * tile.step
    elif edge:
        step = steps.first + index - steps.handed_on
        step = tl.where(step < steps.first_inner, step, steps.first + index + steps.inner)
        return tl.where(index < steps.handed_on, steps.first_inner + index, step) * tile.step
    else:
        return (steps.first_inner + index) * tile.step


@triton.jit
def in_band(first_row, first, sequence, tile: tl.constexpr):
    """Which positions of the step at `first` each own row meets."""
    _, length, lowest, highest = band_of(sequence, tile)
    row = first_row + tl.arange(0, tile.rows)[:, None]
    begin, end = tl.maximum(row + lowest, first), tl.minimum(row + highest + 1, length)
    # One unsigned comparison checks both ends.
    distance = tl.arange(0, tile.step)[None, :] + (first - begin)
    return distance.to(tl.uint32) < (tl.maximum(end, begin) - begin).to(tl.uint32)


@triton.jit
def carried_at(chunk, place, slot: tl.constexpr, tile: tl.constexpr):
    """Where each row keeps a sum between the launches of a long call. Room for four numbers follows its sums."""
    size: tl.constexpr = tile.sums * tile.columns + 4
    return chunk.carry + place.first_record * size + slot * tile.columns + tl.arange(0, tile.rows) * size


@triton.jit
def _carried_sums(chunk, place, sequence, slot: tl.constexpr, tile: tl.constexpr):
    addresses = carried_at(chunk, place, slot, tile)[:, None] + tl.arange(0, tile.columns)[None, :]
    return addresses, tl.arange(0, tile.rows)[:, None] < band_of(sequence, tile)[0] - place.first_row


@triton.jit
def gather_splits(total, chunk, splits, place, sequence, slot: tl.constexpr, tile: tl.constexpr):
    """Adds what the splits of earlier launches have left, in a fixed order."""
    addresses, exists = _carried_sums(chunk, place, sequence, slot, tile)
    for split in tl.range(splits.gathered, num_stages=1):
        total += tl.load(addresses + split * splits.carry_stride, exists, 0.0)
    return total


@triton.jit
def carry_sum(total, weight, chunk, place, sequence, slot: tl.constexpr, tile: tl.constexpr):
    """Adds the earlier chunks, times `weight`, with rounding to nearest, and keeps the result for the next."""
    addresses, exists = _carried_sums(chunk, place, sequence, slot, tile)
    total += weight * tl.load(addresses, exists & (chunk.index > 0), 0.0)
    tl.debug_barrier()
    tl.store(addresses, total, exists)
    return total
