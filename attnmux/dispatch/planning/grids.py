"""The sizes from which a call is `Problem.many_threads`: HIP refuses a launch of 2^32 threads or more.

Each comes from a bound on the portable kernels' grids, which tests/rocm/ck_backend/test_ck_launch_limit.py checks.
"""

import math

from attnmux.problem import PARTITION_KEYS, Geometry

MOST_THREADS = 2**32
_BLOCK_THREADS = 256  # of the kernels for decoding and writing


def lines(geometry: Geometry) -> int:
    """The heads of the whole batch, and at least 1, since limits are divided by it."""
    return max(math.prod(geometry.batch) * geometry.heads, 1)


def shortest(geometry: Geometry, packed_sequences: int, has_mask: bool) -> int:
    """The least length of the queries or the keys, for tensors."""
    per_row = 64 if has_mask else 16  # in the pass that classifies a mask, and in the one that rounds gradients
    per_sequence = 2048  # for its last tile, however empty
    return max((MOST_THREADS // lines(geometry) - per_sequence * max(packed_sequences, 1)) // per_row, 0)


def shortest_for_mask_gradient(geometry: Geometry) -> int:
    """The same, for a large mask's gradient. A thread takes 16 entries, and half the threads are left for the edges."""
    return math.isqrt(8 * MOST_THREADS // lines(geometry))


def fewest_written_tokens() -> int:
    return MOST_THREADS // _BLOCK_THREADS


def fewest_decoded_queries(geometry: Geometry, sequences: int) -> int:
    """On a cache. A block takes at least 8 rows of one sequence and KV head, or the last of them."""
    blocks = MOST_THREADS // _BLOCK_THREADS - sequences * geometry.key_heads
    return max(8 * blocks // lines(geometry), 0)


def fewest_partitioned_keys(geometry: Geometry, sequences: int) -> int:
    """For vLLM's calls, which have one query for each sequence, and those blocks for each partition of the keys."""
    blocks = max(sequences * (geometry.heads // 8 + geometry.key_heads), 1)
    return max(MOST_THREADS // _BLOCK_THREADS // blocks - 1, 0) * PARTITION_KEYS
