"""A bound on a call's scores, from its longest query and key. It tells whether they can make up for a mask's entry."""

import triton
import triton.language as tl

from aotriton.kernels.common import INFINITY, is_given, load
from aotriton.kernels.places import batch_entry, key_rows, query_rows

# Entries up to DEEP, such as -1e4, may hide a score. That changes no bit if all others are above NEAR_DEEP.
DEEP, NEAR_DEEP = tl.constexpr(-8192.0), tl.constexpr(-1024.0)
# `table.findings` holds the squares of the longest query, key, and row of V or dO, and then two flags about the mask.
_QUERY, _KEY, _OTHER, NEEDS_BOUND, HAS_NEAR_DEEP = map(tl.constexpr, range(5))
# Two scores may differ by twice the bound, and a gap of this much makes a weight exactly 0.
_VANISHING = tl.constexpr(256.0)
_HARMLESS_SQUARE = tl.constexpr(2.0**120)  # with which no sum or product under a weight of 0 overflows


@triton.jit
def _measure(matrix, first_row, longest, tile: tl.constexpr):
    squares = tl.zeros((tile.rows,), tl.float32)
    for column in tl.range(0, matrix.width, tile.step, num_stages=1):
        part = load(matrix, first_row, column, tile.rows, tile.step).to(tl.float32)
        squares += tl.sum(part * part, 1)
    # Floats of one sign are ordered as their bits.
    square = tl.max(tl.where(squares == squares, squares, INFINITY))
    tl.atomic_max(longest, square.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def measure_rows(program, tensors, call, features, tile: tl.constexpr):
    """A program takes one tile of queries and one of keys. Each head has as many as the longer of the two needs."""
    query, key, value, grad_out = tensors
    findings = features.table.findings
    tiles = tl.cdiv(tl.maximum(call.queries, call.keys), tile.rows)
    flat_head, first_row = (program // tiles).to(tl.int32), (program % tiles).to(tl.int32) * tile.rows
    sequence, head = batch_entry(call, flat_head // call.heads, 0), flat_head % call.heads
    is_needed = tl.load(findings + NEEDS_BOUND) != 0
    if is_needed & (first_row < call.queries):
        _measure(query_rows(query, sequence, head), first_row, findings + _QUERY, tile)
        _measure(query_rows(grad_out, sequence, head), first_row, findings + _OTHER, tile)  # of width 0 in forward
    if is_needed & (first_row < call.keys) & (head % call.group == 0):
        _measure(key_rows(key, sequence, head // call.group), first_row, findings + _KEY, tile)
        _measure(key_rows(value, sequence, head // call.group), first_row, findings + _OTHER, tile)


@triton.jit
def _square(findings, which: tl.constexpr):
    return tl.load(findings + which, is_given(findings), 0).to(tl.float32, bitcast=True)


@triton.jit
def hiding_entries(call, features):
    """Whether the mask's lowest value hides its score beside a zero, and whether a deep one does."""
    findings, lowest = features.table.findings, features.table.lowest
    bound = tl.abs(call.scale) * tl.sqrt(_square(findings, _QUERY) * _square(findings, _KEY))
    is_bounded = is_given(findings) & ~is_given(features.slopes.data)
    is_plain = tl.load(findings + HAS_NEAR_DEEP, is_given(findings), 1) == 0
    is_finite = (bound < INFINITY) & (_square(findings, _OTHER) < _HARMLESS_SQUARE)
    gap = 2 * tl.where((features.softcap != 0) & ~(bound < features.softcap), features.softcap, bound) + _VANISHING
    # The lowest value of any mask but an fp16 one is at the end of a score's range.
    lowest_hides = (lowest < -65504.0) | (is_bounded & (gap < 64000.0))
    return lowest_hides, is_bounded & is_plain & is_finite & (gap < NEAR_DEEP - DEEP)
