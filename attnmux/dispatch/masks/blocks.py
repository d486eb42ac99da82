"""Reading torch's `BlockMask` as compiled Flex does: its lists decide, and `mask_mod` within their partial blocks.

Torch's module is imported only in use, since `import attnmux` loads nothing that `import torch` has not.
"""

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux.backends._layout import with_rank
from attnmux.backends._tile_mask import EMPTY, SIDE, WHOLE, pack
from attnmux.dispatch.masks.mods import Mod, forgiving, in_tiles
from attnmux.dispatch.masks.sketch import Sketch
from attnmux.dispatch.masks.tile_mask import TileMask, of_entries

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int, may_wait: bool) -> Tensor:
    """Bool (B, H, rows, columns): the blocks that a pair of lists names."""
    counts, indices = with_rank(counts, 3)[..., :rows], with_rank(indices, 4)[..., :rows, :]
    is_used = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    if may_wait and (is_used & ((indices < 0) | (indices >= (limit := max(columns, indices.shape[-1]))))).any():
        raise ValueError(f"the BlockMask lists a block of keys outside its {limit}")
    places = indices.where(is_used & (indices >= 0), columns).clamp(max=columns).long()
    grid = is_used.new_zeros(*places.shape[:-1], columns + 1).scatter(-1, places, True)
    return pad(grid[..., :columns], (0, 0, 0, rows - grid.shape[-2]))


class Blocks(NamedTuple):
    """What the lists of a `BlockMask` say."""

    partial: Tensor  # bool (B, H, blocks of queries, blocks of keys)
    full: Tensor
    sizes: tuple[int, int]  # of a block
    lengths: tuple[int, int]

    @staticmethod
    def of(mask: "BlockMask", batch: int = 1, heads: int = 1, may_wait: bool = True) -> "Blocks":
        """Lists that the batch or the heads share are repeated to these sizes.

        A listed block that does not exist raises if the host may wait, and is ignored otherwise.
        """
        (queries, keys), sizes = mask.seq_lengths, mask.BLOCK_SIZE
        if len(mask.shape) > 4:
            raise ValueError(f"a BlockMask must have at most the axes (B, H, Sq, Sk), got shape {mask.shape}")
        grid = (queries + sizes[0] - 1) // sizes[0], (keys + sizes[1] - 1) // sizes[1], may_wait
        partial = _listed(mask.kv_num_blocks, mask.kv_indices, *grid)
        counts, indices = mask.full_kv_num_blocks, mask.full_kv_indices
        full = torch.zeros_like(partial) if counts is None or indices is None else _listed(counts, indices, *grid)
        shape = torch.broadcast_shapes(partial.shape, full.shape, (batch, heads, 1, 1))
        return Blocks(partial.expand(shape), full.expand(shape), (sizes[0], sizes[1]), (queries, keys))

    @property
    def is_aligned(self) -> bool:
        """Whether each tile lies inside one block."""
        return self.sizes[0] % SIDE == 0 and self.sizes[1] % SIDE == 0

    def causality(self) -> tuple[bool, bool]:
        """Whether no full block has a key after a query, and whether each block with a key that is not is listed.

        The host waits.
        """
        partial, full, (rows, columns), (queries, keys) = self
        first_query = torch.arange(0, queries, rows, device=full.device)[:, None]
        first_key = torch.arange(0, keys, columns, device=full.device)
        has_later = (first_key + columns).clamp(max=keys) - 1 > first_query
        has_earlier = first_key < (first_query + rows).clamp(max=queries)
        return not (full & has_later).any(), not (has_earlier & ~(partial | full)).any()

    def restrict(self, mask_mod: Mod) -> Mod:
        """A `mask_mod` that needs no lists beside it."""
        (batches, heads), (rows, columns) = self.full.shape[:2], self.sizes
        full, partial = self.full, self.partial

        def restricted(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            block = batch % batches, head % heads, query // rows, key // columns
            return full[block] | (partial[block] & mask_mod(batch, head, query, key))

        return restricted

    def _any_in_tiles(self, flags: Tensor) -> Tensor:
        """From a flag for each block, whether each tile touches a flagged one."""
        if self.sizes == (SIDE, SIDE):
            return flags
        for size, length in zip(self.sizes, self.lengths, strict=True):
            first = torch.arange(0, length, SIDE, device=flags.device)
            last = (first + SIDE - 1).clamp(max=length - 1)
            before = pad(flags.mT.cumsum(-1, dtype=torch.int32), (1, 0))
            flags = before[..., last // size + 1] > before[..., first // size]
        return flags

    def sketch(self) -> Sketch:
        return Sketch.of(self._any_in_tiles(self.partial | self.full), self._any_in_tiles(~self.full), *self.lengths)

    def fill(self, sketch: Sketch, mask_mod: Mod) -> TileMask:
        if not self.is_aligned:  # or else a mixed tile lies inside one partial block
            mask_mod = self.restrict(forgiving(mask_mod))
        return sketch.fill(functools.partial(in_tiles, mask_mod))

    def _bits(self, flags: Tensor) -> Tensor:
        """From a flag for each block, an entry for each tile: (B, H, rows, columns, WORDS, SIDE)."""

        def blocks(size: int, length: int) -> Tensor:
            indices = torch.arange((length + SIDE - 1) // SIDE * SIDE, device=flags.device)
            return indices.clamp(max=length - 1).view(-1, SIDE) // size

        of_queries, of_keys = map(blocks, self.sizes, self.lengths)
        return pack(flags[..., of_keys].transpose(2, 3))[..., of_queries].permute(0, 1, 4, 2, 3, 5)

    def over(self, kept: TileMask) -> TileMask:
        """The lists over all the tiles of `mask_mod`, with no wait. Aligned blocks only choose among its entries."""
        assert kept.bits is not None
        if self.is_aligned:
            table = torch.where(self._any_in_tiles(self.partial), kept.table, EMPTY)
            return TileMask(table.masked_fill(self._any_in_tiles(self.full), WHOLE), kept.bits, *self.lengths)
        bits = self._bits(self.full) | (self._bits(self.partial) & kept.bits[kept.table])
        places = torch.arange(math.prod(bits.shape[:4]), device=bits.device).view(bits.shape[:4])
        mask = of_entries(places, [bits.flatten(0, 3)], *self.lengths)
        table = torch.where(self._any_in_tiles(~self.full), mask.table, WHOLE)
        return TileMask(table.where(self._any_in_tiles(self.partial | self.full), EMPTY), mask.bits, *self.lengths)
