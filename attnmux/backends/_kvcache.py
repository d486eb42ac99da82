"""A KV cache, the rules for its index tensors, and what the kernels that write one must provide."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux.backends._index_errors import Fault, Kind
from attnmux.backends._interface import Kernels
from attnmux.problem import OPEN, Extras


class Cache(NamedTuple):
    """A cache and its sequences. An entry stands for itself times its scale tensor and its factor."""

    key: Tensor  # (pages, page size, KV heads, D), or with D cut in two: (..., D / x, x)
    value: Tensor  # (pages, page size, KV heads, Dv)
    block_table: Tensor | None  # (sequences, columns); without one, sequence i has the one page i
    seq_lens: Tensor
    k_scale: Tensor | None = None  # one element, or one for each KV head
    v_scale: Tensor | None = None
    k_factor: float = 1.0
    v_factor: float = 1.0

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        if self.key.shape[0] == 0:
            return 0
        return self.key.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])


def cache_of(key: Tensor, value: Tensor, extras: Extras, k_factor: float = 1.0, v_factor: float = 1.0) -> Cache:
    """That of a paged call."""
    assert extras.seq_lens is not None
    return Cache(key, value, extras.block_table, extras.seq_lens, extras.k_scale, extras.v_scale, k_factor, v_factor)


class Rotary(NamedTuple):
    cos: Tensor  # (positions, pairs)
    sin: Tensor
    interleaved: bool


def advanced(lengths: Tensor, key: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The lengths after an append. A negative one stays so, for attention to refuse."""
    return lengths + (lengths >= 0) * (key.shape[1] if cu_seqlens is None else cu_seqlens.diff())


def _length_fault(cache: Cache, counts: Tensor) -> Fault:
    lengths = cache.seq_lens.long()
    return Fault(Kind.LENGTH, lengths, (counts > 0) & ((lengths < 0) | (lengths > cache.capacity)), cache.capacity)


def _page_faults(cache: Cache, begin: Tensor, end: Tensor) -> list[Fault]:
    """Among the entries for each sequence's slots from `begin` to `end`. The others may hold anything."""
    table, (pages, page_size) = cache.block_table, cache.key.shape[:2]
    if table is None:
        return []
    firsts = torch.arange(table.shape[1], device=table.device) * page_size
    in_use = (firsts + page_size > begin[:, None]) & (firsts < end[:, None]) & (begin < end)[:, None]
    return [Fault(Kind.PAGE, table, in_use & ((table < 0) | (table >= pages)), pages)]


def read_faults(left: int, cache: Cache, starts: Tensor | None, queries: Tensor) -> list[Fault]:
    """Those of attention by so many queries in each sequence. A sequence with none uses no entry.

    `left` is that side of a window which follows the sequence's end, or OPEN.
    """
    faults = [_length_fault(cache, queries)]
    end, reads = faults[0].values, (queries > 0) & ~faults[0].is_bad
    begin = torch.zeros_like(end)
    if starts is not None:
        begin = starts.long()
        faults.append(Fault(Kind.START, begin, reads & ((begin < 0) | (begin > end)), 0))
        reads = reads & ~faults[1].is_bad
    if left != OPEN:  # a server frees the pages that have left the window
        begin = begin.maximum(end - queries - left)
    return faults + _page_faults(cache, begin, end * reads)


def append_faults(cache: Cache, rotary: Rotary | None, tokens: Tensor) -> list[Fault]:
    """Those of appending so many tokens to each sequence. A sequence with none uses no entry."""
    length = _length_fault(cache, tokens)
    begin = length.values
    end = (begin + tokens) * ((tokens > 0) & ~length.is_bad)
    faults = [length, Fault(Kind.NO_ROOM, begin, end > cache.capacity, cache.capacity)]
    if rotary is not None:
        faults.append(Fault(Kind.NO_ROTARY_ROOM, begin, end > len(rotary.cos), len(rotary.cos)))
    return faults + _page_faults(cache, begin, end)


def slot_fault(cache: Cache, slots: Tensor) -> Fault:
    count = cache.key.shape[:2].numel()
    return Fault(Kind.SLOT, slots, slots.long() >= count, count)


def position_fault(positions: Tensor, offsets: Tensor | None, rotary: Rotary) -> Fault:
    rows = positions.long() if offsets is None else positions.long() + offsets
    return Fault(Kind.POSITION, rows, (rows < 0) | (rows >= len(rotary.cos)), len(rotary.cos))


class CacheWriters(Kernels):
    """The kernels for problems with `Feature.CACHE_WRITES`.

    Tokens are (sequences, tokens, heads, width), or with offsets (tokens, heads, width). Any strides.
    """

    def append(
        self, key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, rotary: Rotary | None,
        ends: Tensor | None,
    ) -> None:  # fmt: skip
        """Writes each sequence's tokens from its length on, if they have a place. Past `rotary`, a key is NaN.

        `ends` takes the `advanced` lengths, which spares the caller a launch.
        """
        raise NotImplementedError

    def write_slots(self, key: Tensor, value: Tensor, cache: Cache, slots: Tensor) -> None:
        """Writes each of (tokens, heads, width) at its slot, counted through the whole cache, if that exists."""
        raise NotImplementedError

    def rotate(self, tensors: Sequence[Tensor], positions: Tensor, offsets: Tensor | None, rotary: Rotary) -> None:
        """Rotates one or two (tokens, heads, width) in place, by each token's position plus its offset, or to NaN."""
        raise NotImplementedError
