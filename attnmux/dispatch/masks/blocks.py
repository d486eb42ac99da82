"""Reading torch's `BlockMask` as compiled Flex does: its lists decide, and `mask_mod` within their partial blocks.

Torch's module is imported only in use, since `import attnmux` loads nothing that `import torch` has not.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from attnmux.backends import _device
from attnmux.backends._layout import with_rank
from attnmux.backends._tile_mask import SIDE
from attnmux.dispatch.masks.sketch import Sketch
from attnmux.dispatch.masks.tile_mask import TileMask

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Mod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of one batch, head, query and key


class _Gathering(TorchFunctionMode):
    """Indexes by gathering. Older torch reads an index of no dimensions as a number, which `vmap` cannot give."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            gathered = [each if isinstance(each, Tensor) else None for each in indices if type(each) is not int]
            is_plain = all(isinstance(each, Tensor) or type(each) in (int, slice) for each in indices)
            if is_plain and any(each is not None for each in gathered):
                view = args[0][tuple(slice(None) if isinstance(each, Tensor) else each for each in indices)]
                return torch.ops.aten.index(view, gathered)
        return function(*args, **kwargs or {})


def tabulate(mod: Mod, sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Its value at every index below the four sizes.

    Torch's `create_mask` refuses modules and methods, and its indexing gives wrong gradients to `table[:, head][key]`.
    """
    for axis in reversed(range(4)):
        mod = torch.vmap(mod, tuple(0 if each == axis else None for each in range(4)))
    with _Gathering():
        return mod(*(torch.arange(size, device=device) for size in sizes))


def tabulate_mask(mask_mod: Mod, sizes: tuple[int, ...], device: torch.device) -> Tensor:
    kept = tabulate(mask_mod, sizes, device)
    if kept.dtype != torch.bool or kept.dim() != 4:
        raise TypeError(f"mask_mod must return one bool, got {kept.dtype} of shape {tuple(kept.shape[4:])}")
    return kept


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """Bool (B, H, rows, columns): the blocks that a pair of lists names."""
    counts, indices = with_rank(counts, 3)[..., :rows], with_rank(indices, 4)[..., :rows, :]
    is_used = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    limit = max(columns, indices.shape[-1])
    if not _device.is_capturing(counts.device) and (is_used & ((indices < 0) | (indices >= limit))).any():
        raise ValueError(f"the BlockMask lists a block of keys outside its {limit}")
    places = indices.where(is_used & (indices >= 0), columns).clamp(max=columns).long()
    grid = is_used.new_zeros(*places.shape[:-1], columns + 1).scatter_(-1, places, True)
    return pad(grid[..., :columns], (0, 0, 0, rows - grid.shape[-2]))


class Blocks(NamedTuple):
    """What the lists of a `BlockMask` say."""

    partial: Tensor  # bool (B, H, blocks of queries, blocks of keys)
    full: Tensor
    sizes: tuple[int, int]  # of a block
    lengths: tuple[int, int]

    @staticmethod
    def of(mask: "BlockMask", batch: int = 1, heads: int = 1) -> "Blocks":
        """Lists that the batch or the heads share are repeated to these sizes."""
        (queries, keys), sizes = mask.seq_lengths, mask.BLOCK_SIZE
        if len(mask.shape) > 4:
            raise ValueError(f"a BlockMask must have at most the axes (B, H, Sq, Sk), got shape {mask.shape}")
        grid = -(-queries // sizes[0]), -(-keys // sizes[1])
        partial = _listed(mask.kv_num_blocks, mask.kv_indices, *grid)
        counts, indices = mask.full_kv_num_blocks, mask.full_kv_indices
        full = torch.zeros_like(partial) if counts is None or indices is None else _listed(counts, indices, *grid)
        shape = torch.broadcast_shapes(partial.shape, full.shape, (batch, heads, 1, 1))
        return Blocks(partial.expand(shape), full.expand(shape), sizes, (queries, keys))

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
        for size, length in zip(self.sizes, self.lengths, strict=True):
            first = torch.arange(0, length, SIDE, device=flags.device)
            last = (first + SIDE - 1).clamp(max=length - 1)
            before = pad(flags.mT.cumsum(-1, dtype=torch.int32), (1, 0))
            flags = before[..., last // size + 1] > before[..., first // size]
        return flags

    def sketch(self) -> Sketch:
        return Sketch.of(self._any_in_tiles(self.partial | self.full), self._any_in_tiles(~self.full), *self.lengths)

    def fill(self, sketch: Sketch, mask_mod: Mod) -> TileMask:
        if self.sizes[0] % SIDE or self.sizes[1] % SIDE:  # or else a mixed tile lies inside one partial block
            mask_mod = self.restrict(mask_mod)

        def read(planes: tuple[Tensor, ...], queries: Tensor, keys: Tensor) -> Tensor:
            batch, head = planes

            def in_tile(tile: Tensor, _: Tensor, row: Tensor, column: Tensor) -> Tensor:
                return mask_mod(batch[tile], head[tile], queries[tile, row], keys[tile, column])

            return tabulate_mask(in_tile, (len(batch), 1, SIDE, SIDE), batch.device)[:, 0]

        return sketch.fill(read)
