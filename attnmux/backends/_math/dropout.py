"""The dropout mask: a pure function of (seed, offset, batch, head, query, key), the same on every backend.

One run of Philox-4x32 with 7 rounds decides the eight scores {q, q+8} x {k, k+1, k+8, k+9}, which one lane holds in a
16x16 matrix fragment. With unsigned 32-bit arithmetic, and lo and hi the halves of a 64-bit value:

    philox key = (lo(seed), hi(seed))
    counter    = (key / 16 * 4 + key % 8 / 2,  query / 16 * 8 + query % 8,  head + lo(offset),  batch + hi(offset))
    word       = philox(counter)[2 * (query / 8 % 2) + key / 8 % 2]
    draw       = word >> 16 if key is odd, else word & 0xffff
    kept       = draw >= floor(p * 65536 + 0.5)

`head` is the query's head, and `batch` the row-major index over all dimensions before the heads. A kept probability is
multiplied by 1 / (1 - p). A round turns (c0, c1, c2, c3) into

    (hi(0xCD9E8D57 * c2) ^ c1 ^ k0,  lo(0xCD9E8D57 * c2),  hi(0xD2511F53 * c0) ^ c3 ^ k1,  lo(0xD2511F53 * c0))

and then adds 0x9E3779B9 to the philox key's k0 and 0xBB67AE85 to its k1.
"""

import torch
from torch import Tensor

_ROUNDS = 7
_LOW = 0xFFFFFFFF
_FRAGMENT = 16


def draw_state(device: torch.device) -> Tensor:
    """A new (seed, offset). Drawn outside the ops, so that compilers, checkpoints and CUDA graphs see a random op."""
    return torch.randint(2**62, (2,), dtype=torch.int64, device=device)


def keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def philox(counter: tuple[Tensor, Tensor, Tensor, Tensor], seed: Tensor) -> list[Tensor]:
    """Four words in the low halves of int64 tensors; the high halves are noise. The arguments broadcast."""
    c0, c1, c2, c3 = counter
    k0, k1 = seed, seed >> 32
    for _ in range(_ROUNDS):
        first, second = (c0 & _LOW).mul_(0xD2511F53), (c2 & _LOW).mul_(0xCD9E8D57)
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second, (first >> 32) ^ c3 ^ k1, first
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def _threshold(p: float) -> int:
    return int(p * 65536 + 0.5)


def keep_at(state: Tensor, p: float, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Which scores are kept, for int64 indices that broadcast. Eight times the work of `keep_mask`."""
    seed, offset = state[0], state[1]
    counter = (key // 16 * 4 + key % 8 // 2, query // 16 * 8 + query % 8, head + offset, batch + (offset >> 32))
    words = philox(counter, seed)
    upper_key, upper_query = key % 16 >= 8, query % 16 >= 8
    word = torch.where(
        upper_query, torch.where(upper_key, words[3], words[2]), torch.where(upper_key, words[1], words[0])
    )
    return (word >> key % 2 * 16) & 0xFFFF >= _threshold(p)


def keep_mask(state: Tensor, p: float, batches: slice, heads: slice, queries: slice, keys: slice) -> Tensor:
    """Which scores of a block are kept, as a bool tensor of shape (batches, heads, queries, keys)."""

    def indices(start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=state.device)

    def groups(span: slice, per_fragment: int) -> Tensor:
        fragments = indices(span.start // _FRAGMENT * per_fragment, -(-span.stop // _FRAGMENT) * per_fragment)
        return fragments.view(-1, per_fragment)

    def crop(span: slice) -> slice:
        return slice(span.start % _FRAGMENT, span.start % _FRAGMENT + span.stop - span.start)

    seed, offset = state[0], state[1]
    # The axes are (batch, head, query / 16, query % 8, key / 16, key % 8 / 2).
    counter = (
        groups(keys, 4),
        groups(queries, 8)[:, :, None, None],
        (indices(heads.start, heads.stop) + offset).view(-1, 1, 1, 1, 1),
        (indices(batches.start, batches.stop) + (offset >> 32)).view(-1, 1, 1, 1, 1, 1),
    )
    threshold = _threshold(p)
    pairs = [
        torch.stack(((word & 0xFFFF) >= threshold, (word & _LOW) >= threshold << 16), -1).flatten(-2)
        for word in philox(counter, seed)
    ]
    kept = torch.cat((torch.cat(pairs[:2], -1), torch.cat(pairs[2:], -1)), 3)
    return kept.flatten(4).flatten(2, 3)[:, :, crop(queries), crop(keys)]
