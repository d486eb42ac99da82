"""The dropout mask, bit for bit as the `math` backend defines it. It draws from Philox 4x32 (Salmon et al.)."""

import triton
import triton.language as tl


@triton.jit
def _philox(c0, c1, c2, c3, seed):
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(7):
        first, second = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c2 = (second >> 32).to(tl.uint32) ^ c1 ^ k0, (first >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = second.to(tl.uint32), first.to(tl.uint32)
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


@triton.jit
def draw_kept(dropout, batch, head, first_query, first_key, queries: tl.constexpr, keys: tl.constexpr):
    """Which scores of a block are kept. It starts on a multiple of 16 along both axes."""
    seed, offset = tl.load(dropout.state), tl.load(dropout.state + 1)
    words = _philox(
        (first_key // 4 + tl.arange(0, keys // 4)[None, :]).to(tl.uint32),
        (first_query // 2 + tl.arange(0, queries // 2)[:, None]).to(tl.uint32),
        (head + offset).to(tl.uint32),
        (batch + (offset >> 32)).to(tl.uint32),
        seed,
    )
    bits = tl.zeros((queries // 2, keys // 4), tl.int32)
    for draw in tl.static_range(8):
        is_kept = (words[draw // 2] >> draw % 2 * 16 & 0xFFFF).to(tl.int32) >= dropout.threshold
        bits |= is_kept.to(tl.int32) << draw
    # A run's bits go to its scores, on the axes (q / 16, q / 8 % 2, q % 8, k / 16, k / 8 % 2, k % 8 / 2, k % 2).
    bits = bits.reshape(queries // 16, 1, 8, keys // 16, 1, 4, 1)
    bits = bits.broadcast_to(queries // 16, 2, 8, keys // 16, 2, 4, 2).reshape(queries, keys)
    query, key = tl.arange(0, queries)[:, None], tl.arange(0, keys)[None, :]
    return bits & 1 << (query // 8 % 2 * 4 + key // 8 % 2 * 2 + key % 2) != 0
