"""A `BlockMask` as one call's mask, with as much kept from earlier calls as cannot have changed."""

import contextlib
import functools
import weakref
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnmux._private import count_modes, count_writes, lacking, no_modes, transforms_active
from attnmux.backends import _device
from attnmux.dispatch.masks.blocks import Blocks, Mod, tabulate_mask
from attnmux.dispatch.masks.sketch import Sketch, without_repeats
from attnmux.dispatch.masks.tile_mask import TileMask
from attnmux.integrations.flex._trace import AXES, KEY, QUERY, Symbol, Tape, input_name, operands, sizes_read, trace

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def _conjuncts(value: Any) -> list[Any]:
    if len(args := operands(value, "and")) == 2:
        return _conjuncts(args[0]) + _conjuncts(args[1])
    return [] if isinstance(value, Symbol) and value.node.name == "ones" else [value]


def _is_causal(value: Any) -> bool:
    names = [tuple(map(input_name, operands(value, comparison))) for comparison in ("ge", "le")]
    return names[0] == (QUERY, KEY) or names[1] == (KEY, QUERY)


class _Lists:
    """All that follows from a mask's lists. Each part makes the host wait once."""

    def __init__(self, blocks: Blocks, sources: tuple[Any, ...], stamp: Hashable) -> None:
        self.blocks, self.stamp = blocks, stamp
        self._sources = sources  # so that no other tensor takes an id that is in the stamp
        self.prepared: tuple[Hashable, TileMask] | None = None  # for a mask_mod that reads no tensor

    @functools.cached_property
    def sketch(self) -> Sketch:
        return self.blocks.sketch()

    @functools.cached_property
    def causality(self) -> tuple[bool, bool]:
        """Whether no full block has a key after a query, and whether each block with a key that is not is listed."""
        partial, full, (rows, columns), (queries, keys) = self.blocks
        first_query = torch.arange(0, queries, rows, device=full.device)[:, None]
        first_key = torch.arange(0, keys, columns, device=full.device)
        has_later = (first_key + columns).clamp(max=keys) - 1 > first_query
        has_earlier = first_key < (first_query + rows).clamp(max=queries)
        return not (full & has_later).any(), not (has_earlier & ~(partial | full)).any()


_known: "weakref.WeakKeyDictionary[BlockMask, _Lists]" = weakref.WeakKeyDictionary()


def _lists_of(mask: "BlockMask", batch: int, heads: int) -> _Lists:
    sources = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    tensors = [each for each in sources if each is not None]
    if lacking("count_writes") or any(each.is_inference() for each in tensors):  # an edit would go unseen
        return _Lists(Blocks.of(mask, batch, heads), sources, None)
    stamp = *[(id(each), count_writes(each)) for each in tensors], mask.seq_lengths, mask.BLOCK_SIZE, batch, heads
    lists = _known.get(mask)
    if lists is None or lists.stamp != stamp:
        lists = _known[mask] = _Lists(Blocks.of(mask, batch, heads), sources, stamp)
    return lists


def _may_keep(device: torch.device) -> bool:
    """A CUDA graph must read the lists at each replay, and a transform would wrap what is made from them."""
    return not (_device.is_capturing(device) or transforms_active() or (no_modes is None and count_modes()))


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """For work that a later call may skip: a checkpoint's modes must see the same ops in both its passes."""
    with torch.inference_mode(False), torch.no_grad(), no_modes() if count_modes() else contextlib.nullcontext():
        yield


class CallMask:
    def __init__(self, mask: "BlockMask", sizes: tuple[int, ...], device: torch.device, reads_lists: bool) -> None:
        self._mod: Mod = mask.mask_mod
        self._device, tape = device, Tape(device, torch.float32)
        result = trace(self._mod, AXES, tape)
        self._sizes, self._key = sizes, None
        if isinstance(result, Symbol):
            self._sizes = sizes_read(result.node.inputs, sizes)
            self._key = None if tape.reads_tensors else (*tape.steps, result.node.place)
        causal = [*map(_is_causal, _conjuncts(result))]
        self._lists, fits_causal, reaches_causal = None, True, True
        if reads_lists and not _may_keep(device):
            blocks = Blocks.of(mask, *self._sizes[:2])
            self._mod, self._sizes = blocks.restrict(self._mod), (*blocks.full.shape[:2], *sizes[2:])
            fits_causal = False
        elif reads_lists:
            with _apart():
                self._lists = _lists_of(mask, *self._sizes[:2])
                if any(causal):
                    fits_causal, reaches_causal = self._lists.causality
        self.is_within_causal = any(causal) and fits_causal
        self.is_causal = self.is_within_causal and all(causal) and reaches_causal

    def _tiles(self, lists: _Lists) -> TileMask:
        """Captured tensors are read on every call, on the mixed tiles: no check could see every write to them."""
        with _apart():
            if self._key is None or lists.stamp is None:
                return lists.blocks.fill(lists.sketch, self._mod)
            prepared = lists.prepared
            if prepared is None or prepared[0] != self._key:
                prepared = lists.prepared = self._key, without_repeats(lists.blocks.fill(lists.sketch, self._mod))
            return prepared[1]

    def with_bias(self, bias: Tensor | None) -> Tensor | TileMask | None:
        """The call's `attn_mask`, beside `is_causal`."""
        if self.is_causal:
            return bias
        mask = tabulate_mask(self._mod, self._sizes, self._device) if self._lists is None else self._tiles(self._lists)
        if bias is None:
            return mask
        return bias.where(mask.to_dense() if isinstance(mask, TileMask) else mask, -torch.inf)
