"""Bad rows, lengths, padding and offsets in flash-attn's calls on a cache."""

import pytest
import torch
from caches import Paged, Server, stop_checking_values
from index_faults import assert_lost, assert_raised_once, half, indices, is_cut_alike, rotary_tables

from attnmux.compat import flash_attn
from attnmux.compat.flash_attn import hopper

FLASH_FAULTS = {
    "row": ("cache_batch_idx", 3, r"block_table\[1, 0\] is 3, but must be a page from 0 to 2"),
    "left padding": ("cache_leftpad", 13, r"cache_leftpad\[1\] is 13, but must be between 0 and its sequence's"),
    "negative left padding": ("cache_leftpad", -1, r"cache_leftpad\[1\] is -1"),
    "negative length": ("cache_seqlens", -1, r"seq_lens\[1\] is -1"),
    "no room": ("cache_seqlens", 39, r"seq_lens\[1\] is (39|41)"),
    "key's position": ("cache_seqlens", 31, r"(seq_lens\[1\] is 31|positions\[[345]\] is 33)"),
    "query's position": ("cache_seqlens", 30, r"positions\[[345]\] is 32"),
}


def check_flash_fault(server, fault, function):
    """Three queries and two new keys in each sequence. The steps of one call must not raise each other's error."""
    argument, value, message = FLASH_FAULTS[fault]
    query, key = half(server, 2, 3, 2, 64), half(server, 2, 2, 1, 64, seed=1)
    cos, sin = rotary_tables(server, 32 if "position" in fault else 48)
    values = {"cache_seqlens": [20, 10], "cache_batch_idx": [2, 0], "cache_leftpad": [3, 0]}

    def run():
        caches = half(server, 3, 40, 1, 64, seed=2), half(server, 3, 40, 1, 64, seed=3)
        tensors = {name: indices(server, each) for name, each in values.items()}
        with server.scope():
            return function(query, *caches, key, key, cos, sin, **tensors, causal=True, num_splits=1,
                            return_softmax_lse=True)  # fmt: skip

    expected = run()
    values[argument][1] = value
    for actual, wanted in zip(run(), expected, strict=True):
        assert_lost(actual, wanted, [1])
    assert_raised_once(server, message)


@pytest.mark.parametrize("fault", FLASH_FAULTS)
def test_flash_attn_with_kvcache(unchecked, fault):
    check_flash_fault(unchecked, fault, flash_attn.flash_attn_with_kvcache)


@pytest.mark.parametrize("start", [13, -1])
@pytest.mark.parametrize("num_splits", [0, 1], ids=["decode", "prefill"])
def test_bad_left_padding_on_either_kernel(unchecked, num_splits, start):
    cache, query = half(unchecked, 2, 20, 1, 64), half(unchecked, 2, 3, 2, 64, seed=1)
    keywords = {"cache_seqlens": indices(unchecked, [20, 12]), "num_splits": num_splits}
    with unchecked.scope():
        expected, actual = (
            flash_attn.flash_attn_with_kvcache(query, cache, cache, cache_leftpad=indices(unchecked, each), **keywords)
            for each in ([3, 0], [3, start])
        )
    assert_lost(actual, expected, [1], exact=bool(num_splits))
    assert_raised_once(unchecked, rf"cache_leftpad\[1\] is {start}")


@pytest.mark.parametrize("new", [1, 3])
def test_a_negative_length_is_not_hidden_by_the_new_keys(unchecked, new):
    cache, key = half(unchecked, 2, 20, 1, 64), half(unchecked, 2, new, 1, 64, seed=1)
    with unchecked.scope():
        expected, actual = (
            flash_attn.flash_attn_with_kvcache(key, cache, cache, key, key, None, None, lengths, num_splits=1)
            for lengths in (indices(unchecked, [4, 9]), indices(unchecked, [-1, 9]))
        )
    assert_lost(actual, expected, [0])
    assert_raised_once(unchecked, r"seq_lens\[0\] is -1")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_every_length_advances_when_few_sequences_have_new_keys(unchecked, dtype):
    """The append has a block for each new key, and so fewer threads than there are sequences."""
    caches, key = half(unchecked, 2, 260, 4, 1, 64), half(unchecked, 1, 1, 64, seed=1)
    lengths, offsets = indices(unchecked, [3] * 260, dtype), indices(unchecked, [0] * 260 + [1], dtype)
    where = {"cu_seqlens_q": indices(unchecked, [0] * 259 + [1, 2]), "max_seqlen_q": 1, "num_splits": 1}
    query = half(unchecked, 2, 2, 64, seed=2)
    with unchecked.scope():
        actual = hopper.flash_attn_with_kvcache(
            query, *caches, key, key, cache_seqlens=lengths, cu_seqlens_k_new=offsets, **where
        )
        expected = hopper.flash_attn_with_kvcache(query, *caches, cache_seqlens=lengths + offsets.diff(), **where)
    assert torch.equal(actual, expected) and torch.equal(caches[0, -1, 3], key[0])


def test_a_compiled_flash_attn_with_kvcache(monkeypatch):
    stop_checking_values(monkeypatch)
    compiled = torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    check_flash_fault(Server("cpu", "math"), "key's position", compiled)


def test_bad_offsets_of_flash_attns_paged_keys(unchecked):
    cache, query = Paged(unchecked.device, [20] * 4, kv_heads=1, unused=1, room=20), half(unchecked, 4, 2, 64)
    with unchecked.scope():
        expected, actual = (
            flash_attn.flash_attn_varlen_func(
                query, *cache.arguments[:2], indices(unchecked, range(5)), indices(unchecked, offsets), 1, 40,
                block_table=cache.block_table,
            )
            for offsets in ([0, 20, 40, 50, 70], [0, 20, 15, 50, 70])
        )  # fmt: skip
    assert_lost(actual, expected, [1, 2], is_cut_alike(unchecked, {}))
    assert_raised_once(unchecked, r"seq_lens\[(1\] is -5|2\] is -1)")
