"""The stage: a box of the scores in memory, as square tiles, for fp32 calls.

Backward's fused kernels each compute the scores, and so does every program that shares a wide head's columns. An fp32
score takes so much arithmetic that a trip to memory costs less. So staged.py computes each once, a box at a time.
"""

import triton
import triton.language as tl


@triton.jit
def tile_index(stage, flat_head, first_query, first_key, side: tl.constexpr):
    """Of the tile that holds this score. `flat_head` counts across the batch."""
    line = (flat_head - stage.first_head) * stage.query_tiles + first_query // side - stage.first_query_tile
    return line * stage.key_tiles + first_key // side - stage.first_key_tile


@triton.jit
def block_at(plane, index, first_query, first_key, queries: tl.constexpr, keys: tl.constexpr, side: tl.constexpr):
    """The addresses of a block that lies inside a tile."""
    corner = plane + index.to(tl.int64) * (side * side) + (first_query % side * side + first_key % side // keys * keys)
    return corner + (tl.arange(0, queries)[:, None] * side + tl.arange(0, keys)[None, :])
