"""The arithmetic of `precision="8bit"`, done in fp32 on values that 8 bits can hold.

As in SageAttention2, Q K^T is int8 on keys less their mean, and P V is e4m3 with a scale for each channel of V. Each
query has its own scale, and keys share one in tiles of 128.

A row's weights are scaled by their largest in each such tile, not by the row's so far. Otherwise an attention sink
would flush a long context to zero. That costs a kernel nothing, since it adds each tile's product to an fp32 sum.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux.backends._math.tiles import Tiles
from attnmux.problem import FP8_OPERAND

_TILE_KEYS = 128
_LARGEST_INT8, _LARGEST_FP8 = 127, torch.finfo(FP8_OPERAND).max


def _largest(values: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    return values.abs().amax(axes, keepdim=True).clamp_min(torch.finfo(values.dtype).tiny)


def _as_int8(values: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    largest = _largest(values, axes)
    return (values / largest * _LARGEST_INT8).round() / _LARGEST_INT8 * largest


def _as_fp8(values: Tensor, axis: int) -> Tensor:
    largest = _largest(values, axis)
    return (values / largest * _LARGEST_FP8).to(FP8_OPERAND).to(values.dtype) / _LARGEST_FP8 * largest


def _in_tiles(values: Tensor, axis: int) -> Tensor:
    """Cuts the keys' axis, counted from the end, in two. Zeros fill the last tile."""
    padding = (0, 0) * (-axis - 1) + (0, -values.shape[axis] % _TILE_KEYS)
    return pad(values, padding).unflatten(axis, (-1, _TILE_KEYS))


class QuantisedTiles(Tiles):
    def operands(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        blocks = self.key_blocks(self.all_rows())
        if not blocks:
            return query, key, value
        # Keys that no query sees may hold anything, and must not reach the mean or a scale.
        first, stop, keys = blocks[0].start, blocks[-1].stop, key.shape[2]
        query, key, value = (each.to(self.dtype) for each in (query, key[:, :, first:stop], value[:, :, first:stop]))
        mean = key.mean(2, keepdim=True)
        key = _as_int8(_in_tiles(key - mean, -2), (-2, -1)).flatten(2, 3)[:, :, : stop - first]
        # One more column gives each score its share of the mean back, for softcap, sinks and the LSE.
        query = torch.cat((_as_int8(query, -1), self.times_shared(query, mean.mT)), -1)
        key, value = pad(key, (0, 1), value=1), _as_fp8(value, 2)
        return query, pad(key, (0, 0, first, keys - stop)), pad(value, (0, 0, first, keys - stop))

    def weigh(self, weights: Tensor, value: Tensor) -> Tensor:
        rounded = _as_fp8(_in_tiles(weights, -1), -1).flatten(-2)[..., : weights.shape[-1]]
        return self.times_shared(rounded, value)
