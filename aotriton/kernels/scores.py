"""What the features do to a block of scores, each behind a branch that a whole program takes alike.

Forward and backward run the same code, so they round a score alike.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.common import INFINITY, LOG2_E, band_of, in_band, is_given
from aotriton.kernels.dropout import draw_kept
from aotriton.kernels.masks import MIXED, read_mask

_POLYNOMIAL_REACH = tl.constexpr(0.55)


class Block(NamedTuple):
    """Where a tile meets a step."""

    sequence: Any
    head: Any  # of the queries
    first_row: Any
    first: Any
    cover: Any


@triton.jit
def _scale_and_cap(scores, call, features):
    """tanh by an exponential cancels near zero. There it is a polynomial, as in cuda/common/scores/softcap.cuh."""
    scores *= call.scale
    if features.softcap != 0:
        x = scores * features.inverse_softcap
        z = x * x
        excess = tl.fma(tl.fma(tl.fma(z, 0.0164587632, -0.0526841479), z, 0.13320942), z, -0.333329575)
        far = 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E)))
        scores = tl.where(tl.abs(x) > _POLYNOMIAL_REACH, far * features.softcap, scores * tl.fma(excess, z, 1.0))
    return scores


@triton.jit
def _is_on_edge(block, tile: tl.constexpr):
    _, length, lowest, highest = band_of(block.sequence, tile)
    end = tl.minimum(block.first_row + highest + 1, length)
    return (block.first < block.first_row + tile.rows - 1 + lowest) | (block.first + tile.step > end)


@triton.jit
def _bias_and_mask(scores, block, call, features, tile: tl.constexpr):
    sequence, slopes, first_row, first = block.sequence, features.slopes, block.first_row, block.first
    if is_given(slopes.data):
        slope = tl.load(slopes.data + sequence.index * slopes.batch_stride + block.head * slopes.head_stride)
        corner = first - first_row - (sequence.diagonal if tile.owns_queries else -sequence.diagonal)
        along = (corner + tl.arange(0, tile.step)).to(tl.float32)
        scores = tl.fma(tl.abs(along[None, :] - tl.arange(0, tile.rows).to(tl.float32)[:, None]), -slope, scores)
    if block.cover == MIXED:
        mask, batch, head = features.mask, sequence.batch, block.head
        if tile.owns_queries:
            bias = read_mask(mask, call, batch, head, first_row, first, tile.rows, tile.step, tile.has_ptx)
        else:
            bias = read_mask(mask, call, batch, head, first, first_row, tile.step, tile.rows, tile.has_ptx).T
        scores = tl.where(bias == -INFINITY, bias, scores + bias)  # a hidden score may have overflowed
    if _is_on_edge(block, tile):
        scores = tl.where(in_band(first_row, first, sequence, tile), scores, -INFINITY)
    return scores


@triton.jit
def _kept(block, dropout, tile: tl.constexpr):
    if tile.owns_queries:
        return draw_kept(dropout, block.sequence.index, block.head, block.first_row, block.first, tile.rows, tile.step)
    else:
        return draw_kept(
            dropout, block.sequence.index, block.head, block.first, block.first_row, tile.step, tile.rows
        ).T


@triton.jit
def change_scores(scores, block, call, features, tile: tl.constexpr):
    """From Q K^T to what the softmax takes."""
    return _bias_and_mask(_scale_and_cap(scores, call, features), block, call, features, tile)


@triton.jit
def drop(weights, block, features, tile: tl.constexpr):
    """Dropout's scale is left for the finished sum."""
    if is_given(features.dropout.state):
        weights = tl.where(_kept(block, features.dropout, tile), weights, 0.0)
    return weights


@triton.jit
def differentiate(scores, grad_weights, offset, bias, delta, block, call, features, tile: tl.constexpr):
    """The weights as `drop` left them, and the gradients of the scaled scores and of the mask."""
    capped = _scale_and_cap(scores, call, features)
    weights = tl.exp2(tl.fma(_bias_and_mask(capped, block, call, features, tile) - offset, LOG2_E, bias))
    kept_weights = weights
    if is_given(features.dropout.state):
        kept = _kept(block, features.dropout, tile)
        kept_weights = tl.where(kept, weights, 0.0)
        grad_weights = tl.where(kept, grad_weights * features.dropout.keep_scale, 0.0)
    grad_biases = weights * (grad_weights - delta)
    grad_scores = grad_biases
    if features.softcap != 0:
        tanh = capped * features.inverse_softcap
        grad_scores *= tl.fma(-tanh, tanh, 1.0)
    if tile.owns_queries:  # noqa: SIM102 (only this test is made while compiling)
        if (block.cover == MIXED) | _is_on_edge(block, tile):  # a hidden key's other factors may have overflowed
            grad_scores, grad_biases = (
                tl.where(weights == 0, 0.0, grad_scores),
                tl.where(weights == 0, 0.0, grad_biases),
            )
    return kept_weights, grad_scores, grad_biases
