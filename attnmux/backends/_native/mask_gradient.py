"""The gradient of a small mask that a large batch shares, as in Swin.

A block sums one tile of a gradient over the whole batch, so a mask of a few tiles would leave the GPU all but idle.
Here the kernels are asked for partial sums in fp32, each over a share of the batch, and torch adds those up. Neither
step has atomics, so the result is deterministic.
"""

import math
from typing import TYPE_CHECKING

from torch import Tensor

from attnmux.backends._interface import Call, Gradients, Saved, WithOwnTest

if TYPE_CHECKING:
    from attnmux.backends._native.library import NativeBackend

_TILE = 64
_SMALLEST_BATCH = 16  # a shorter walk takes no longer than adding up its parts
_ENOUGH_TILES, _MOST_TILES = 512, 2048  # about one wave of blocks on a large GPU, and a few
_ENOUGH_TRITON_TILES = 128  # each of which is two programs or more
_MOST_QUERY_SIZES = 16  # that a part for each batch entry may take


def _shared_tiles(query: Tensor, mask: Tensor) -> float:
    """Infinite unless a large batch shares the mask."""
    entries, heads, rows, columns = mask.shape
    if entries > 1 or len(query) < _SMALLEST_BATCH:
        return math.inf
    return heads * -(-rows // _TILE) * -(-columns // _TILE)


def parts_that_fill_a_gpu(query: Tensor, mask: Tensor) -> int:
    """0 where the whole sum does. They take at most 32 MiB."""
    tiles = _shared_tiles(query, mask)
    return min(len(query) // 2, int(_MOST_TILES // tiles)) if tiles < _ENOUGH_TILES else 0


def a_part_for_each_entry(query: Tensor, mask: Tensor) -> int:
    """For a kernel that sums over all of the batch or none. 0 where that is not needed, or would outgrow the inputs."""
    fits = 4 * len(query) * mask.numel() <= _MOST_QUERY_SIZES * query.numel() * query.element_size()
    return len(query) if fits and _shared_tiles(query, mask) < _ENOUGH_TRITON_TILES else 0


class InParts(WithOwnTest):
    """A backend's own kernels, with a mask's gradient in as many parts as it sees fit."""

    own_test = "the gradient of a shared mask"
    backend: "NativeBackend"

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        mask = saved.extras.attn_mask
        parts = self.backend.mask_gradient_parts(call, saved, mask) if mask_grad and mask is not None else 0
        return self.backend.backward(call, saved, grad_out, grad_lse, mask_grad, sinks_grad, mask_parts=parts)
