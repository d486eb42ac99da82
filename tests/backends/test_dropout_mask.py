"""The dropout mask follows its written definition, which fused kernels must reproduce bit for bit."""

import itertools

import pytest
import torch

import attnmux
from attnmux.backends._math.dropout import keep_mask, philox

LOW = 0xFFFFFFFF


def scalar_philox(counter, seed, rounds=7):
    c0, c1, c2, c3 = (word & LOW for word in counter)
    k0, k1 = seed & LOW, seed >> 32
    for _ in range(rounds):
        first, second = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1, c2, c3 = second >> 32 ^ c1 ^ k0, second & LOW, first >> 32 ^ c3 ^ k1, first & LOW
        k0, k1 = k0 + 0x9E3779B9 & LOW, k1 + 0xBB67AE85 & LOW
    return c0, c1, c2, c3


def test_philox_gives_the_known_answer():
    # Random123's test vector for Philox-4x32 with 7 rounds.
    zero = torch.tensor(0)
    expected = (0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48)
    assert tuple(int(word) & LOW for word in philox((zero,) * 4, zero)) == scalar_philox((0,) * 4, 0) == expected


def test_any_block_of_the_mask_follows_the_definition(device):
    seed, offset, p = 0x3FEDCBA987654321, 0x12345678FFFFFFFF, 0.3

    def kept(batch, head, query, key):
        counter = key // 16 * 4 + key % 8 // 2, query // 16 * 8 + query % 8, head + offset, batch + (offset >> 32)
        word = scalar_philox(counter, seed)[2 * (query // 8 % 2) + key // 8 % 2]
        return (word >> 16 if key % 2 else word & 0xFFFF) >= int(p * 65536 + 0.5)

    spans = slice(1, 3), slice(0, 2), slice(13, 35), slice(70001, 70040)
    mask = keep_mask(torch.tensor([seed, offset], device=device), p, *spans)
    assert mask.flatten().tolist() == [kept(*at) for at in itertools.product(*(range(s.start, s.stop) for s in spans))]


@pytest.mark.parametrize("p", [0.1, 1.0])
def test_a_call_applies_the_mask_of_its_state_across_tiles(p):
    query, key = torch.zeros(2, 2, 300, 1), torch.zeros(2, 2, 600, 1)
    out, _, state = attnmux.attention_forward(query, key, torch.eye(600), dropout_p=p)
    mask = keep_mask(torch.stack((state.seed, state.offset)), p, *(slice(0, size) for size in out.shape))
    assert mask.float().mean() == pytest.approx(1 - p, abs=0.003)
    torch.testing.assert_close(out, mask / 600 / (1 - p or 1))
