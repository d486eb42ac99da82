"""A float mask's gradient. Each program owns a block of it, and sums all the scores that the block is broadcast to.

With a stage, a launch adds what one box holds.
"""

import triton
import triton.language as tl

from aotriton.kernels.backward import load_stats
from aotriton.kernels.common import is_given, load, mma_transposed, program_index
from aotriton.kernels.masks import MIXED
from aotriton.kernels.places import batch_entry, flat_query, key_rows, query_rows
from aotriton.kernels.scores import Block, differentiate
from aotriton.kernels.stage import block_at, tile_index


@triton.jit
def _take_axis(program, first, end, stride, size: tl.constexpr):
    """Peels an axis off the program's index. Returns the rest, and the range of positions that the program sums."""
    count = tl.where(stride == 0, 1, tl.cdiv(end - first, size))
    begin = first + (program % count).to(tl.int32) * size
    return program // count, begin, tl.where(stride == 0, end, tl.minimum(begin + size, end))


@triton.jit
def _extent(call, features, stage, tile: tl.constexpr):
    """The ranges of keys, queries and batch entries."""
    if tile.stage_side:
        key, query = stage.first_key_tile * tile.stage_side, stage.first_query_tile * tile.stage_side
        return (
            (key, tl.minimum(key + stage.key_tiles * tile.stage_side, call.keys)),
            (query, tl.minimum(query + stage.query_tiles * tile.stage_side, call.queries)),
            (stage.first_head // call.heads, tl.cdiv(stage.first_head + stage.heads, call.heads)),
        )
    else:
        return (0, call.keys), (0, call.queries), (0, features.batch)


@triton.jit
def _staged_gradient(block, call, stage, tile: tl.constexpr):
    flat_head = block.sequence.index * call.heads + block.head
    index = tile_index(stage, flat_head, block.first_row, block.first, tile.stage_side)
    is_inside = (flat_head >= stage.first_head) & (flat_head < stage.first_head + stage.heads)
    is_written = tl.load(stage.is_written + index, is_inside, 0) != 0
    return tl.load(block_at(stage.grad_biases, index, 0, 0, tile.rows, tile.step, tile.stage_side), is_written, 0.0)


@triton.jit
def _block_gradient(tensors, block, call, handover, features, tile: tl.constexpr):
    query, key, value, grad_out = tensors
    sequence, head, first_query, first_key = block.sequence, block.head, block.first_row, block.first
    queries, grad_outs = query_rows(query, sequence, head), query_rows(grad_out, sequence, head)
    keys, values = key_rows(key, sequence, head // call.group), key_rows(value, sequence, head // call.group)
    # S = Q K^T
    q, k = load(queries, first_query, 0, tile.rows, tile.columns), load(keys, first_key, 0, tile.step, tile.columns)
    scores = mma_transposed(q, k, queries, keys, first_query, first_key, tile)
    # dP = dO V^T
    do = load(grad_outs, first_query, 0, tile.rows, tile.columns)
    v = load(values, first_key, 0, tile.step, tile.columns)
    grad_weights = mma_transposed(do, v, grad_outs, values, first_query, first_key, tile)
    # dS = P (dP - delta)
    row = first_query + tl.arange(0, tile.rows)[:, None]
    offset, bias = load_stats(call, sequence, head, row)
    delta = tl.load(handover.deltas + flat_query(call, sequence, head, handover.stride) + row, row < call.queries, 0)
    _, _, gradient = differentiate(scores, grad_weights, offset, bias, delta, block, call, features, tile)
    return tl.where(row < call.queries, gradient, 0.0)


@triton.jit
def mask_gradient(query, key, value, grad_out, grad_mask, call, handover, features, grid, stage, tile: tl.constexpr):
    keys, queries, entries = _extent(call, features, stage, tile)
    rest, first_key, end_key = _take_axis(program_index(grid), keys[0], keys[1], grad_mask.key_stride, tile.step)
    rest, first_query, end_query = _take_axis(rest, queries[0], queries[1], grad_mask.query_stride, tile.rows)
    rest, first_head, end_head = _take_axis(rest, 0, call.heads, grad_mask.head_stride, 1)
    _, first_batch, end_batch = _take_axis(rest, entries[0], entries[1], grad_mask.batch_stride, 1)

    total = tl.zeros((tile.rows, tile.step), tl.float32)
    heads = end_head - first_head
    for member in range((end_batch - first_batch) * heads):
        sequence, head = (
            batch_entry(call, first_batch + member // heads, features.diagonal),
            first_head + member % heads,
        )
        for first_row in range(first_query, end_query, tile.rows):
            begin = tl.maximum(first_row + call.lowest, first_key) // tile.step * tile.step
            for first in range(begin, tl.minimum(first_row + tile.rows + call.highest, end_key), tile.step):
                block = Block(sequence, head, first_row, first, MIXED)
                if tile.stage_side:
                    total += _staged_gradient(block, call, stage, tile)
                else:
                    total += _block_gradient((query, key, value, grad_out), block, call, handover, features, tile)

    if grad_mask.query_stride == 0:
        total, first_query, end_query = tl.sum(total, 0, keep_dims=True).broadcast_to(total.shape), 0, 1
    if grad_mask.key_stride == 0:
        total, first_key, end_key = tl.sum(total, 1, keep_dims=True).broadcast_to(total.shape), 0, 1
    row, column = first_query + tl.arange(0, tile.rows)[:, None], first_key + tl.arange(0, tile.step)[None, :]
    plane = first_batch * grad_mask.batch_stride + first_head * grad_mask.head_stride
    offsets, inside = plane + row * grad_mask.query_stride + column, (row < end_query) & (column < end_key)
    if tile.stage_side:
        sums = (grad_mask.floats if is_given(grad_mask.floats) else grad_mask.elements) + offsets
        inside &= total != 0  # which spares the heads outside the box, and the tiles outside the band
        tl.store(sums, tl.load(sums, inside) + total, inside)
    elif is_given(grad_mask.floats):
        tl.store(grad_mask.floats + offsets, total, inside)
    else:
        tl.store(grad_mask.elements + offsets, total.to(grad_mask.elements.dtype.element_ty), inside)
