"""From what is known of a mask's tiles to a `TileMask`, by looking into only those that may be mixed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux.backends._tile_mask import EMPTY, SIDE, WHOLE, WORDS, pack
from attnmux.dispatch.masks.tile_mask import TileMask, of_tables

_TILES_AT_ONCE = 512  # an int64 for each of their scores takes 64 MiB
_TILES_AT_ONCE_ON_GPU = 2048  # or it would wait for the host

# Takes n planes, as indices into the leading axes, and (n, SIDE) queries and keys. Gives bool (n, SIDE, SIDE).
Reader = Callable[[tuple[Tensor, ...], Tensor, Tensor], Tensor]


class Sketch(NamedTuple):
    table: Tensor  # right but for the mixed tiles
    mixed: tuple[Tensor, ...]  # their indices
    queries: int
    keys: int

    @staticmethod
    def of(may_keep: Tensor, may_hide: Tensor, queries: int, keys: int) -> "Sketch":
        """From two flags for each tile. The host waits for the number of mixed ones."""
        table = torch.where(may_keep, WHOLE, EMPTY).to(torch.int32).contiguous()
        return Sketch(table, (may_keep & may_hide).nonzero(as_tuple=True), queries, keys)

    def fill(self, read: Reader) -> TileMask:
        """Never waits, and so leaves each mixed tile an entry of its own."""
        count, device = len(self.mixed[0]), self.table.device
        bits = torch.zeros(2 + count, WORDS, SIDE, dtype=torch.int32, device=device)
        bits[WHOLE] = -1
        inside = torch.arange(SIDE, device=device)
        step = _TILES_AT_ONCE_ON_GPU if device.type == "cuda" else _TILES_AT_ONCE
        for first in range(0, count, step):
            *planes, rows, columns = (index[first : first + step] for index in self.mixed)
            # The last query and key repeat, so that a tile on an edge can be whole.
            queries = (rows[:, None] * SIDE + inside).clamp_(max=self.queries - 1)
            keys = (columns[:, None] * SIDE + inside).clamp_(max=self.keys - 1)
            bits[2 + first :][: len(rows)] = pack(read(tuple(planes), queries, keys))
        words = bits[2:].flatten(1)
        entries = torch.arange(2, 2 + count, dtype=torch.int32, device=device)
        entries.masked_fill_((words == 0).all(1), EMPTY).masked_fill_((words == -1).all(1), WHOLE)
        return of_tables(self.table.index_put(self.mixed, entries), bits, self.queries, self.keys)


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    drawn = torch.randint(2**62, (WORDS * SIDE,), generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    return drawn.to(device) | 1


def without_repeats(mask: TileMask) -> TileMask:
    """Stores equal tiles once. The host waits.

    Sorting whole tiles, as `unique` does, takes a GPU milliseconds. So each meets only the first with its hash.
    """
    bits = mask.bits
    if bits is None or len(bits) == 2:
        return mask
    words, own = bits.flatten(1), torch.arange(len(bits), device=bits.device)
    hashes = (words * _multipliers(bits.device)).sum(1)
    in_order, order = hashes.sort(stable=True)
    first = order[torch.searchsorted(in_order, hashes)]
    first = first.where((words == words[first]).all(1), own)
    is_first = first == own
    places = is_first.cumsum(0, dtype=torch.int32).sub_(1)[first]
    return TileMask(places[mask.table], bits[is_first], mask.queries, mask.keys)
