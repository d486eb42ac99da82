"""Evaluating a function of one batch, head, query and key at many indices. None of it makes the host wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnmux.backends._tile_mask import SIDE, pack, plane_shape
from attnmux.dispatch.masks.tile_mask import TileMask, of_entries

Mod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_SCORES_AT_ONCE = 2**26  # an int64 for each takes 512 MiB; fewer would leave a GPU waiting for the host


class _Gathering(TorchFunctionMode):
    """Indexes by gathering. Older torch reads an index of no dimensions as a number, which `vmap` cannot give."""

    def __init__(self, clamps: bool = False) -> None:
        super().__init__()
        self._clamps = clamps

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            gathered = [each if isinstance(each, Tensor) else None for each in indices if type(each) is not int]
            is_plain = all(isinstance(each, Tensor) or type(each) in (int, slice) for each in indices)
            if is_plain and any(each is not None for each in gathered):
                view = args[0][tuple(slice(None) if isinstance(each, Tensor) else each for each in indices)]
                if self._clamps:
                    pairs = zip(gathered, view.shape, strict=False)
                    gathered = [None if each is None else each.clamp(-size, size - 1) for each, size in pairs]
                return torch.ops.aten.index(view, gathered)
        return function(*args, **kwargs or {})


def forgiving(mod: Mod) -> Mod:
    """For where its answer may be unused: outside the listed blocks, a `mask_mod` may index past a tensor's end."""

    def clamped(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        with _Gathering(clamps=True):
            return mod(batch, head, query, key)

    return clamped


def tabulate(mod: Mod, sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Its value at every index below the four sizes.

    Torch's `create_mask` refuses modules and methods, and its indexing gives wrong gradients to `table[:, head][key]`.
    """
    for axis in reversed(range(4)):
        mod = torch.vmap(mod, tuple(0 if each == axis else None for each in range(4)))
    with _Gathering():
        return mod(*(torch.arange(size, device=device) for size in sizes))


def _first_score(distance: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """The query and the key at which the diagonal with this `key - query` starts."""
    return (-distance).clamp(0, queries - 1), distance.clamp(0, keys - 1)


def along_diagonals(mod: Mod, queries: int, keys: int) -> Mod:
    """A function of `key - query`, with the number of a diagonal for its key. The bottom left one is 0."""

    def on_first_score(batch: Tensor, head: Tensor, _: Tensor, diagonal: Tensor) -> Tensor:
        return mod(batch, head, *_first_score(diagonal - (queries - 1), queries, keys))

    return on_first_score


def check_kept(kept: Tensor, rank: int = 0) -> Tensor:
    if kept.dtype != torch.bool or kept.dim() != rank:
        raise TypeError(f"mask_mod must return one bool, got {kept.dtype} of shape {tuple(kept.shape[rank:])}")
    return kept


def tabulate_mask(mask_mod: Mod, sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return check_kept(tabulate(mask_mod, sizes, device), 4)


def in_tiles(mask_mod: Mod, planes: tuple[Tensor, ...], queries: Tensor, keys: Tensor) -> Tensor:
    """As a `sketch.Reader`."""
    batch, head = planes
    by_key = torch.vmap(mask_mod, (None, None, None, 0))
    with _Gathering():
        return check_kept(torch.vmap(torch.vmap(by_key, (None, None, 0, None)))(batch, head, queries, keys), 3)


def _packed(mask_mod: Mod, planes: tuple[int, ...], rows: int, columns: int, device: torch.device) -> Tensor:
    """The entries of a rectangle of tiles, in the order (rows, B, H, columns)."""
    kept = tabulate_mask(mask_mod, (*planes, rows * SIDE, columns * SIDE), device)
    return pack(kept.reshape(*planes, rows, SIDE, columns, SIDE).permute(2, 0, 1, 4, 3, 5)).flatten(0, 3)


def by_tiles(mask_mod: Mod, sizes: tuple[int, ...], device: torch.device, is_fused: bool) -> TileMask:
    """With an entry for each tile. A compiler fuses the steps, and so needs no chunks."""
    batch, heads, queries, keys = sizes
    rows, columns = plane_shape(queries, keys, True)

    def chunk(first: int, count: int) -> Tensor:
        def inside(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask_mod(batch, head, (query + first * SIDE).clamp(max=queries - 1), key.clamp(max=keys - 1))

        return _packed(inside, sizes[:2], count, columns, device)

    if is_fused:
        chunks = [chunk(0, rows)]
    else:
        step = max(_SCORES_AT_ONCE // (batch * heads * columns * SIDE * SIDE), 1)
        chunks = [chunk(first, min(step, rows - first)) for first in range(0, rows, step)]
    places = torch.arange(rows * batch * heads * columns, device=device).view(rows, batch, heads, columns)
    return of_entries(places.permute(1, 2, 0, 3), chunks, queries, keys)


def by_diagonals(mask_mod: Mod, sizes: tuple[int, ...], device: torch.device) -> TileMask:
    """For a function of `key - query`, whose tiles along a diagonal are equal. Time and memory are linear."""
    batch, heads, queries, keys = sizes
    rows, columns = plane_shape(queries, keys, True)
    diagonals = rows + columns - 1

    def inside(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask_mod(batch, head, *_first_score(key - (query + (rows - 1) * SIDE), queries, keys))

    first = torch.arange(batch * heads, device=device).view(batch, heads, 1, 1) * diagonals + (rows - 1)
    places = first - torch.arange(rows, device=device)[:, None] + torch.arange(columns, device=device)
    return of_entries(places, [_packed(inside, sizes[:2], 1, diagonals, device)], queries, keys)
