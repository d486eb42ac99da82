"""The two forms of a TileMask, as `Extras.tile_mask` and `Extras.tile_bits`. Exported programs hold them as they are.

Tiles: `tile_mask` is int32 (..., H, query tiles, key tiles), and names an entry of `tile_bits` for each square of SIDE
by SIDE scores. `tile_bits` is int32 (entries, WORDS, SIDE): bit k of [entry, word, query] keeps key 32 * word + k.
Entry EMPTY keeps nothing, and entry WHOLE everything.

Intervals: there is no `tile_bits`, and `tile_mask` is int32 (..., H, Sq, 4): a start and an end of keys, twice.
"""

import torch
from torch import Tensor

SIDE = 128
WORDS = SIDE // 32
EMPTY, WHOLE = 0, 1


def plane_shape(queries: int, keys: int, has_bits: bool) -> tuple[int, int]:
    """The last two sizes of `tile_mask`."""
    return ((queries + SIDE - 1) // SIDE, (keys + SIDE - 1) // SIDE) if has_bits else (queries, 4)


def pack(keeps: Tensor) -> Tensor:
    """Bool (entries, SIDE, SIDE) as entries of `tile_bits`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=keeps.device)
    octets = keeps.unflatten(-1, (-1, 8)).to(torch.uint8) << shifts
    return octets.sum(-1, dtype=torch.uint8).contiguous().view(torch.int32).mT


def keeps(tile_mask: Tensor, tile_bits: Tensor | None, queries: slice, keys: slice) -> Tensor:
    """A rectangle of the bool mask."""
    device = tile_mask.device
    if tile_bits is None:
        key, edges = torch.arange(keys.start, keys.stop, device=device), tile_mask[..., queries, :, None]
        return ((edges[..., ::2, :] <= key) & (key < edges[..., 1::2, :])).any(-2)
    query = torch.arange(queries.start, queries.stop, device=device)[:, None]
    word = torch.arange(keys.start // 32, (keys.stop + 31) // 32, device=device)
    entries = tile_mask[..., query // SIDE, word // WORDS].clamp(0, tile_bits.shape[0] - 1)
    words = tile_bits[entries, word % WORDS, query % SIDE]
    bits = words[..., None] >> torch.arange(32, dtype=torch.int32, device=device) & 1
    return bits.flatten(-2).narrow(-1, keys.start % 32, keys.stop - keys.start) != 0


def may_keep(tile_mask: Tensor, tile_bits: Tensor | None, queries: slice, spans: list[slice]) -> list[bool]:
    """For each span of keys, False if these queries see none of it. The host reads the mask."""
    if tile_bits is None:
        starts, ends = tile_mask[..., queries, :].reshape(-1, 2, 1).unbind(1)
        first, stop = (starts.new_tensor([getattr(span, edge) for span in spans]) for edge in ("start", "stop"))
        return (torch.maximum(starts, first) < torch.minimum(ends, stop)).any(0).tolist()
    rows = tile_mask[..., queries.start // SIDE : (queries.stop + SIDE - 1) // SIDE, :]
    is_used = (rows != EMPTY).flatten(0, -2).any(0).tolist()
    return [any(is_used[span.start // SIDE : (span.stop + SIDE - 1) // SIDE]) for span in spans]
