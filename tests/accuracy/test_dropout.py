"""Dropout's mask as each backend applies it: its rate, its independence, and that all backends share it."""

import pytest
import torch
from targets import on_own_targets

import attnmux

BATCH, HEADS, QUERIES, KEYS = 3, 4, 300, 256


def kept(attend, device, p):
    """With equal scores and the identity as V, an output is nonzero where its score was kept."""
    options = {"dtype": torch.bfloat16, "device": device}
    query, key = torch.zeros(BATCH, HEADS, QUERIES, 64, **options), torch.zeros(BATCH, 2, KEYS, 64, **options)
    identity = torch.eye(KEYS, **options).expand(BATCH, 2, KEYS, KEYS)
    return attend(query, key, identity, dropout_p=p, enable_gqa=True) != 0


def assert_is_chance(flags, p, what):
    """Within five standard deviations of the share that independent draws would give."""
    share = flags.float().mean().item()
    assert abs(share - p) <= 5 * (p * (1 - p) / flags.numel()) ** 0.5, f"{what}: a share of {share}, expected {p}"


@on_own_targets
@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_rate(target, p):
    torch.manual_seed(0)
    mask = kept(target.attend, target.device, p)
    assert_is_chance(mask, 1 - p, "all scores")
    for head in range(HEADS):
        assert_is_chance(mask[:, head], 1 - p, f"head {head}")


@on_own_targets
def test_independence_across_batches_heads_rows_keys_and_calls(target):
    torch.manual_seed(0)
    mask, next_mask = (kept(target.attend, target.device, 0.5) for _ in range(2))
    assert_is_chance(mask == next_mask, 0.5, "two calls")
    for dim, steps in enumerate([(1, 2), (1, 2), (1, 2, 8, 16, 64, 128), (1, 2, 8, 16, 64, 128)]):
        for step in steps:
            size = mask.shape[dim] - step
            assert_is_chance(
                mask.narrow(dim, 0, size) == mask.narrow(dim, step, size), 0.5, f"{step} apart in dim {dim}"
            )
    assert_is_chance(mask[0, 1] == mask[1, 0], 0.5, "batch and head swapped")


@on_own_targets
def test_one_seed_gives_one_mask_on_every_backend(target):
    torch.manual_seed(7)
    mask = kept(target.attend, target.device, 0.3)
    torch.manual_seed(7)
    with attnmux.backends.sdpa_kernel("math"):
        different = mask != kept(attnmux.scaled_dot_product_attention, target.device, 0.3)
    assert not different.any(), f"{int(different.sum())} differ from math's, first at {different.nonzero()[0].tolist()}"
