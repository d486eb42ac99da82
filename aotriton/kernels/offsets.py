"""Checks the offsets of packed sequences, which the host never sees, and turns them into bounds that are safe.

An offset is sound if it is within its tensor and not below an earlier one that is. Its bound is the greatest such
offset so far. The bounds also begin with 0 and end with the number of tokens, which makes two more sequences of the
unused rows. After the bounds comes a flag for each, which says whether it is sound.
"""

import triton
import triton.language as tl

# As the package reads them from the mailbox.
_QUERY_OFFSET, _KEY_OFFSET, _ROW_SHIFT = map(tl.constexpr, (4, 5, 4))


@triton.jit
def _larger(left, right):
    return tl.maximum(left, right)


@triton.jit
def _read(offsets, entry, exists, packing):
    wide = tl.load(offsets + entry, exists & (packing.is_int64 != 0), 0)
    return wide + tl.load(offsets.to(tl.pointer_type(tl.int32)) + entry, exists & (packing.is_int64 == 0), 0)


@triton.jit
def _bound(offsets, bounds, tokens, packing, tile: tl.constexpr):
    """Returns the first entry that is not sound, or a number past the last."""
    count = packing.sequences + 3
    farthest, first_bad = 0, count
    for first in range(0, count, tile.rows):
        index = first + tl.arange(0, tile.rows)
        offset = _read(offsets, index - 1, (index > 0) & (index < count - 1), packing)
        offset = tl.where(index < count - 1, offset, tokens)
        usable = tl.where((offset >= 0) & (offset <= tokens), offset, 0).to(tl.int32)
        rising = tl.associative_scan(tl.maximum(usable, farthest), 0, _larger)
        tl.store(bounds + index, rising, index < count)
        tl.store(bounds + count + index, (rising == offset).to(tl.int32), index < count)
        farthest = tl.max(rising)
        first_bad = tl.minimum(first_bad, tl.min(tl.where(rising == offset, count, index - 1)))
    return first_bad


@triton.jit
def _report(kind, offsets, entry, tokens, packing):
    tl.store(packing.mailbox + 1 + kind, tokens)
    tl.atomic_add(packing.query_bounds, 0, sem="acq_rel", scope="sys")  # Triton has no other fence
    tl.debug_barrier()
    # The entry and its value go in one store, so reports that race never mix.
    word, value = tl.arange(0, 2), _read(offsets, entry, entry >= 0, packing)
    tl.store(packing.mailbox + word, tl.where(word == 0, entry.to(tl.int64) << _ROW_SHIFT | kind, value))


@triton.jit
def bound_sequences(call, features, tile: tl.constexpr):
    packing = features.packing
    bad_query = _bound(packing.query_offsets, packing.query_bounds, call.queries, packing, tile)
    bad_key = _bound(packing.key_offsets, packing.key_bounds, call.keys, packing, tile)
    if bad_key < bad_query:
        _report(_KEY_OFFSET, packing.key_offsets, bad_key, call.keys, packing)
    elif bad_query <= packing.sequences:
        _report(_QUERY_OFFSET, packing.query_offsets, bad_query, call.queries, packing)


@triton.jit
def has_sound_ends(bounds, index, packing):
    flags = bounds + packing.sequences + 3 + index
    return (tl.load(flags) & tl.load(flags + 1)) != 0
