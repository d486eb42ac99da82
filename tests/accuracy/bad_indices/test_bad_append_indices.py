"""`append_kv` with no place for a token, or no rotary position."""

import pytest
import torch
from caches import Paged, bits
from index_faults import (
    HUGE,
    INT32,
    INT64,
    OFFSETS,
    assert_lost,
    assert_raised_once,
    attend,
    half,
    indices,
    rotary_tables,
)

import attnmux
from tests.accuracy.serving.test_append import append, written


def assert_holds(cache, expected):
    for actual, wanted in zip(cache.arguments, expected, strict=False):
        assert torch.equal(bits(actual.cpu()), bits(wanted))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("index_dtype", "length", "page", "placed", "message"),
    [
        (INT32, 30, None, 2, r"seq_lens\[1\] is 30, but must leave room for its new tokens in the 32 slots"),
        (INT32, 32, None, 0, r"seq_lens\[1\] is 32, but must leave room"),
        (INT32, -1, None, 0, r"seq_lens\[1\] is -1"),
        (INT32, 2**31 - 1, None, 0, r"seq_lens\[1\] is 2147483647"),
        (INT64, HUGE, None, 0, rf"seq_lens\[1\] is {HUGE}"),
        (INT32, 15, -1, 1, r"block_table\[1, 1\] is -1, but must be a page from 0 to 6"),
        (INT64, 15, HUGE, 1, rf"block_table\[1, 1\] is {HUGE}"),
    ],
    ids=["part fits", "full", "negative", "largest int32", "huge length", "no page", "huge page"],
)
def test_an_append_with_no_place(unchecked, index_dtype, length, page, placed, message):
    cache = Paged(unchecked.device, [14, 20, 0], kv_heads=1, unused=1, room=3, index_dtype=index_dtype)
    cache.block_table = cache.block_table[:, :2]
    cache.seq_lens[1] = length
    if page is not None:
        cache.block_table[1, 1] = page
    key = half(unchecked, 3, 3, 1, 64)
    expected = [written(each, cache, [key[0], key[1, :placed], key[2]]) for each in cache.arguments[:2]]
    append(unchecked, key, key, cache)
    assert_holds(cache, expected)
    assert_raised_once(unchecked, message)


def test_an_append_to_a_cache_with_no_pages(unchecked):
    key, cache = half(unchecked, 1, 1, 1, 64), half(unchecked, 0, 16, 1, 64)
    attnmux.append_kv(key, key, cache, cache, indices(unchecked, [[0]]), indices(unchecked, [0]))
    assert_raised_once(unchecked, r"(seq_lens\[0\]|block_table\[0, 0\]) is 0")


@pytest.mark.memcheck
@pytest.mark.parametrize("case", OFFSETS)
def test_bad_offsets_of_an_append(unchecked, case):
    case, key = OFFSETS[case], half(unchecked, 11, 1, 64)
    cache = Paged(unchecked.device, [14, 0, 5, 20], kv_heads=1, unused=1, room=11)
    spans = zip(case.sound, case.sound[1:], strict=False)
    tokens = [[] if first in case.lost else key[first:end] for first, end in spans]
    expected = [written(each, cache, tokens) for each in cache.arguments[:2]]
    append(unchecked, key, key, cache, cu_seqlens=case.tensors(unchecked)[1])
    assert_holds(cache, expected)
    assert_raised_once(unchecked, case.message("cu_seqlens"))


@pytest.mark.memcheck
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "fp8"])
def test_a_key_beyond_the_rotary_table_is_written_as_nan(unchecked, cache_dtype):
    key, caches = half(unchecked, 2, 2, 1, 64), []
    for positions in (48, 32):
        caches.append(Paged(unchecked.device, [30, 31], kv_heads=1, dtype=cache_dtype, unused=1, room=2))
        cos, sin = rotary_tables(unchecked, positions)
        append(unchecked, key, key, caches[-1], rotary_cos=cos, rotary_sin=sin)
    assert_raised_once(unchecked, r"seq_lens\[1\] is 31, but must leave room for its new tokens in the 32 positions")
    expected, actual = (each.key_cache.float().flatten(0, 1) for each in caches)
    assert_lost(actual, expected, [16 * int(caches[1].block_table[1, 2])])
    assert torch.equal(*(bits(each.value_cache) for each in caches))
    for cache in caches:
        cache.seq_lens += 2
    expected, actual = (attend(unchecked, key[:, :1], cache)[0] for cache in caches)
    assert_lost(actual, expected, [1])


@pytest.mark.memcheck
def test_write_kv_leaves_out_a_slot_past_the_cache(unchecked):
    key, cache = half(unchecked, 3, 1, 64), half(unchecked, 3, 16, 1, 64, seed=1)
    expected = cache.clone()
    expected[2, 15] = key[2]
    with unchecked.scope():
        attnmux.write_kv(key, None, cache, None, indices(unchecked, [-1, 48, 47]))
    assert torch.equal(cache, expected)
    assert_raised_once(unchecked, r"slots\[1\] is 48, but must be below the cache's 48 slots")
