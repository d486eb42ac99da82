"""When a dense or packed call has so few queries that the kernels for a KV cache should serve it.

The forward kernel gives each tile of a head's queries to one multiprocessor, which meets every key. The decode and
prefill kernels fill their tiles with the heads of a group, and split the keys over all the multiprocessors.
"""

from typing import NamedTuple

from attnmux.backends._interface import Call
from attnmux.dispatch.planning import grids
from attnmux.problem import OPEN, WIDEST_DECODING_HEAD, Geometry

_TILE_ROWS = 128  # of the forward and prefill kernels, and the most of the decode kernel
# The decode kernel spends about 4 times as long on a row as a full forward tile does. So it takes half the time if it
# has this many rows for each such tile, or for each multiprocessor.
_DECODED_ROWS = 16
# The forward kernel is as fast on the keys of its short step, unless it has a mask to classify or a group of heads to
# take one by one. Packed sequences cost the decode kernel a launch more, and need more keys to pay for it.
_DECODED_KEYS, _DECODED_PACKED_KEYS = 81, 256
# A group with so many rows needs more keys, if the forward kernel's tiles would all run at once.
_MANY_ROWS, _MANY_ROWS_KEYS = 25, 513
# Splitting costs as much as 896 keys (cuda/portable/prefill/plan.h), and is chosen only where it spares half of them.
# Tiles that fill over a sixth of the GPU as they are have less to gain, and need more.
_SPLIT_KEYS, _CROWDED_KEYS = 2048, 5120
# On wide heads the prefill kernels are as fast as the forward one, once the keys pay for their plan. They are faster
# where a group's heads share a tile of so many rows.
_WIDE_KEYS, _WIDE_TILE_ROWS = 1024, 64
# They skip nothing that a mask hides, so there such tiles must be fewer than the multiprocessors by this factor.
_WIDE_MASKED_SHARE = 6
_TOO_MANY_ROWS, _TOO_MANY_KEYS = 2**24, 2**29


class Bounds(NamedTuple):
    """The numbers of keys that are enough, and of queries that are too many, over all sequences if they are packed."""

    decoded_keys: int
    decoded_queries: int
    split_keys: int = _TOO_MANY_KEYS
    split_queries: int = 0
    split_decoded_queries: int = 0  # on `split_keys`
    crowded_keys: int = _TOO_MANY_KEYS
    crowded_queries: int = 0
    many_rows_queries: int = _TOO_MANY_ROWS  # from which `many_rows_keys` replace `decoded_keys`
    many_rows_keys: int = _MANY_ROWS_KEYS
    too_many_keys: int = _TOO_MANY_KEYS
    wide_decoded_keys: int = 1  # from which a wide head's decoding is left to the prefill kernels


def _is_wide(geometry: Geometry) -> bool:
    return max(geometry.head_dim, geometry.value_dim) > WIDEST_DECODING_HEAD


def bounds(geometry: Geometry, packed: int, has_mask: bool, multiprocessors: int) -> Bounds:
    """`packed` counts the sequences, if positive; the host cannot see their lengths, and takes them to be equal.

    With no `multiprocessors`, the call is one that no kernel could split.
    """
    lines, sequences = grids.lines(geometry), max(packed, 1)
    group = max(geometry.heads // max(geometry.key_heads, 1), 1)

    def too_many(queries: int) -> int:
        return min(queries + 1, -(-_TOO_MANY_ROWS // lines))

    decoded_keys = _DECODED_PACKED_KEYS * packed if packed > 0 else 1 if has_mask or group > 1 else _DECODED_KEYS
    decoded = decoded_keys, too_many(max(_DECODED_ROWS, sequences))
    if not multiprocessors:
        return Bounds(*decoded)
    # Half the multiprocessors would be idle, or else a group's heads fill at most half as many tiles.
    tiles = multiprocessors // (2 * lines * sequences)
    grouped = _TILE_ROWS // 2 if group >= 4 else 0
    split, crowded = (too_many(sequences * max(each * _TILE_ROWS, grouped)) for each in (tiles // 3, tiles))
    if has_mask and _is_wide(geometry):
        split = crowded = too_many(multiprocessors // _WIDE_MASKED_SHARE * group // lines * _WIDE_TILE_ROWS // group)
    split_decoded = 0 if packed > 0 else _DECODED_ROWS * multiprocessors // lines
    if not has_mask:  # the prefill kernels, which here take none, are faster on more than one tile of rows
        split_decoded = min(split_decoded, _TILE_ROWS // group)
    fits_one_wave = lines <= multiprocessors and packed <= 0 and (has_mask or not _is_wide(geometry))
    many_rows = -(-_MANY_ROWS // group) if fits_one_wave else _TOO_MANY_ROWS
    splits = _SPLIT_KEYS * sequences, split, too_many(split_decoded), _CROWDED_KEYS * sequences, crowded
    return Bounds(*decoded, *splits, many_rows, wide_decoded_keys=_TOO_MANY_KEYS if has_mask else 1)


def short_and_wide(geometry: Geometry, is_packed: bool) -> tuple[int, int]:
    """From so many queries, and below so many keys, a call is `Problem.short_and_wide`."""
    if is_packed or not _is_wide(geometry):
        return 1, 1
    return _WIDE_TILE_ROWS if geometry.heads > geometry.key_heads else 1, _WIDE_KEYS


def facts(geometry: Geometry, call: Call, bounds: Bounds) -> tuple[bool, bool]:
    """`Problem.decoding` and `Problem.splitting`."""
    queries, keys = geometry.queries, geometry.keys
    decoded_keys = bounds.many_rows_keys if queries >= bounds.many_rows_queries else bounds.decoded_keys
    decoding = bool(queries < bounds.decoded_queries and decoded_keys <= keys < bounds.too_many_keys)
    if not bounds.split_queries:
        return decoding, False
    if decoding and _is_wide(geometry) and keys >= bounds.wide_decoded_keys:
        return True, True
    # A band may leave a query too few keys to split.
    is_narrow = call.left != OPEN and call.left < _SPLIT_KEYS and (call.right != OPEN or call.bottom_right)
    ends_early = call.right != OPEN and not call.bottom_right and queries < bounds.split_keys
    if is_narrow or ends_early or not bounds.split_keys <= keys < bounds.too_many_keys:
        return decoding, False
    too_many = bounds.crowded_queries if keys >= bounds.crowded_keys else bounds.split_queries
    return decoding or bool(queries < bounds.split_decoded_queries), bool(queries < too_many)
