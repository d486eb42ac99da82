"""A `BlockMask` as one call's mask.

No check could see every write to its lists or to a tensor that its `mask_mod` captures, so each call reads both anew.
The host may read them only on the CPU. Elsewhere it cannot know which blocks are partial, so `mask_mod` is evaluated on
all tiles, and the lists choose among those on the device.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnmux._private import count_modes, no_modes, transforms_active
from attnmux.backends import _device
from attnmux.backends._tile_mask import SIDE
from attnmux.dispatch.masks.blocks import Blocks
from attnmux.dispatch.masks.mods import Mod, by_diagonals, by_tiles, forgiving, tabulate_mask
from attnmux.dispatch.masks.tile_mask import TileMask
from attnmux.integrations.flex._patterns import conjuncts, follows_distance, is_causal
from attnmux.integrations.flex._room import Room
from attnmux.integrations.flex._trace import AXES, Symbol, Tape, check_arity, sizes_read, trace

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_FEW_QUERIES = SIDE // 8  # their bool mask is no larger than a row of tiles, and the decoding kernels can read it

# The tiles of each mask's `mask_mod`, if it captures no tensor, under all that they depend on. The lists play no part.
_evaluated: "weakref.WeakKeyDictionary[BlockMask, tuple[Hashable, TileMask]]" = weakref.WeakKeyDictionary()


def is_on_host(device: torch.device) -> bool:
    return device.type == "cpu"


def _may_keep(device: torch.device) -> bool:
    """A CUDA graph must own what it reads, and modes that cannot be set aside would see the skipped work."""
    return not (_device.is_capturing(device) or (no_modes is None and count_modes()))


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """For work that a later call may skip: a checkpoint's modes must see the same ops in both its passes."""
    has_modes = count_modes() and no_modes is not None
    with torch.inference_mode(False), torch.no_grad(), no_modes() if has_modes else contextlib.nullcontext():
        yield


class CallMask:
    def __init__(
        self, mask: "BlockMask", sizes: tuple[int, ...], device: torch.device, reads_lists: bool, room: Room
    ) -> None:
        self._mask, self._device, self._room, self._lengths = mask, device, room, sizes[2:]
        self._is_readable = is_on_host(device) and not room.is_compiled and not transforms_active()
        tape = Tape(device, torch.float32)
        self._traced = result = trace(mask.mask_mod, AXES, tape)
        self._sizes, self._steps = sizes, None
        if isinstance(result, Symbol):
            self._sizes = sizes_read(result.node.inputs, sizes)
            self._steps = None if tape.reads_tensors else (*tape.steps, result.node.place)
        else:
            check_arity("mask_mod", mask.mask_mod, AXES)
        causal = [*map(is_causal, conjuncts(result))]
        self._keeps_all = not causal and not reads_lists
        self._blocks, fits_causal, reaches_causal = None, True, True
        if reads_lists:
            with self._unrecorded():
                self._blocks = Blocks.of(mask, self._sizes[0], self._sizes[1], self._is_readable)
                if self._is_readable and any(causal):
                    fits_causal, reaches_causal = self._blocks.causality()
                else:
                    fits_causal, reaches_causal = mask.full_kv_indices is None, False
        self.is_within_causal = any(causal) and fits_causal
        self.is_causal = self.is_within_causal and all(causal) and reaches_causal

    def _unrecorded(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._room.is_compiled or transforms_active() else _apart()

    def _evaluate(self) -> TileMask:
        mod, sizes = forgiving(self._mask.mask_mod), (*self._sizes[:2], *self._lengths)
        if follows_distance(self._traced):
            self._room.check_bits((*sizes[:2], SIDE, sum(self._lengths)))
            return by_diagonals(mod, sizes, self._device)
        self._room.check_bits(sizes)
        return by_tiles(mod, sizes, self._device, self._room.is_compiled)

    def _tiles_of_mod(self) -> TileMask:
        device = self._device
        if self._steps is None or self._room.is_compiled or not _may_keep(device):
            return self._evaluate()
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        key, known = (self._steps, self._sizes, self._lengths, device, stream), _evaluated.get(self._mask)
        if known is None or known[0] != key:
            known = _evaluated[self._mask] = key, self._evaluate()
        return known[1]

    def _tiles(self, blocks: Blocks) -> TileMask:
        with self._unrecorded():
            if self._is_readable:
                return blocks.fill(blocks.sketch(), self._mask.mask_mod)
            if not blocks.is_aligned:
                self._room.check_bits(self.shape())
            return blocks.over(self._tiles_of_mod())

    def _dense(self) -> Tensor:
        mod: Mod = self._mask.mask_mod
        self._room.check_bits(self.shape())
        mod = mod if self._blocks is None else self._blocks.restrict(forgiving(mod))
        return tabulate_mask(mod, self.shape(), self._device)

    def needs_dense(self) -> bool:
        """Whether `with_bias` gives an entry for each score even with no bias."""
        is_few = self._lengths[0] <= _FEW_QUERIES or self._lengths[1] == 1
        return not (self.is_causal or self._keeps_all) and bool(self._blocks is None or transforms_active() or is_few)

    def shape(self) -> tuple[int, ...]:
        return self._sizes if self._blocks is None else (*self._blocks.full.shape[:2], *self._lengths)

    def with_bias(self, bias: Tensor | None) -> Tensor | TileMask | None:
        """The call's `attn_mask`, beside `is_causal`."""
        if self.is_causal or self._keeps_all:
            return bias
        if bias is not None:
            self._room.check_floats(bias.shape, self.shape())
            return bias.where(self._dense(), -torch.inf)
        if self._blocks is None or self.needs_dense():
            return self._dense()
        return self._tiles(self._blocks)
