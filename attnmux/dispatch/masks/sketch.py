"""From what is known of a mask's tiles to a `TileMask`, by looking into only those that may be mixed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux.backends._tile_mask import EMPTY, SIDE, WHOLE, WORDS, pack
from attnmux.dispatch.masks.tile_mask import TileMask, of_tables

_TILES_AT_ONCE = 512  # an int64 for each of their scores takes 64 MiB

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
        for first in range(0, count, _TILES_AT_ONCE):
            *planes, rows, columns = (index[first : first + _TILES_AT_ONCE] for index in self.mixed)
            # The last query and key repeat, so that a tile on an edge can be whole.
            queries = (rows[:, None] * SIDE + inside).clamp_(max=self.queries - 1)
            keys = (columns[:, None] * SIDE + inside).clamp_(max=self.keys - 1)
            bits[2 + first :][: len(rows)] = pack(read(tuple(planes), queries, keys))
        words = bits[2:].flatten(1)
        entries = torch.arange(2, 2 + count, dtype=torch.int32, device=device)
        entries.masked_fill_((words == 0).all(1), EMPTY).masked_fill_((words == -1).all(1), WHOLE)
        return of_tables(self.table.index_put(self.mixed, entries), bits, self.queries, self.keys)


def without_repeats(mask: TileMask) -> TileMask:
    """Stores equal tiles once. The host waits."""
    table, bits = mask.table, mask.bits
    if bits is None or len(bits) == 2:
        return mask
    is_mixed = table > WHOLE
    distinct, places = bits[table[is_mixed]].unique(dim=0, return_inverse=True)
    table = table.masked_scatter(is_mixed, places.to(torch.int32) + 2)
    return TileMask(table, torch.cat((bits[:2], distinct)), mask.queries, mask.keys)
