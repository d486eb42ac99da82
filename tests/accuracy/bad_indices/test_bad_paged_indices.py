"""`paged_attention` with bad pages, lengths and offsets."""

import functools

import pytest
import torch
from caches import READERS, Batch, Paged, Server, check_paged, stop_checking_values
from index_faults import (
    HUGE,
    INT32,
    INT64,
    OFFSETS,
    assert_lost,
    assert_no_error,
    assert_raised_once,
    attend,
    half,
    indices,
    is_cut_alike,
)

from tests.accuracy.serving.test_append import append


@pytest.fixture(params=READERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("index_dtype", "page", "column", "queries", "cache_dtype", "keywords"),
    [
        (INT32, -1, 2, 1, torch.bfloat16, {}),
        (INT32, 26, 18, 1, torch.bfloat16, {}),
        (INT64, HUGE, 0, 1, torch.bfloat16, {"num_splits": 3}),
        (INT64, -HUGE, 9, 5, torch.bfloat16, {"softcap": 9.0}),
        (INT32, -1, 18, 12, torch.bfloat16, {}),
        (INT32, 2**31 - 1, 7, 2, torch.float8_e4m3fn, {"k_scale": 0.5}),
        (INT32, 26, 18, 40, torch.bfloat16, {}),
        (INT64, HUGE, 0, 20, torch.float8_e5m2, {"k_scale": 0.5}),
        (INT32, -1, 12, 40, torch.bfloat16, {"window": (60, 0), "num_splits": 1}),
    ],
    ids=["negative", "one past", "splits", "general kernel", "many rows", "fp8", "chunk", "fp8 chunk", "window"],
)
def test_a_page_that_does_not_exist(unchecked, index_dtype, page, column, queries, cache_dtype, keywords):
    cache = Paged(unchecked.device, [40, 289, 0, 20], kv_heads=1, dtype=cache_dtype, unused=1, index_dtype=index_dtype)
    query = half(unchecked, 4, queries, 4, 64)
    expected = attend(unchecked, query, cache, **keywords)
    cache.block_table[1, column] = page
    for actual, wanted in zip(attend(unchecked, query, cache, **keywords), expected, strict=True):
        assert_lost(actual, wanted, [1])
    assert_raised_once(unchecked, rf"block_table\[1, {column}\] is {page}, but must be a page from 0 to 25")


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("index_dtype", "length", "keywords"),
    [(INT32, 65, {}), (INT32, -1, {"num_splits": 2}), (INT64, HUGE + 5, {"num_splits": 1}),
     (INT64, -HUGE, {"window": (3, 0)}), (INT32, 65, {"num_splits": 1, "window": (3, 0)})],
    ids=str,
)  # fmt: skip
def test_a_length_beyond_the_table(unchecked, index_dtype, length, keywords):
    cache = Paged(unchecked.device, [40, 20, 33], kv_heads=1, unused=1, index_dtype=index_dtype)
    cache.block_table.clamp_(min=0)
    query = half(unchecked, 3, 2, 2, 64)
    expected = attend(unchecked, query, cache, **keywords)
    cache.seq_lens[1] = length
    for actual, wanted in zip(attend(unchecked, query, cache, **keywords), expected, strict=True):
        assert_lost(actual, wanted, [1], is_cut_alike(unchecked, keywords))
    assert_raised_once(unchecked, rf"seq_lens\[1\] is {length}, but must be between 0 and 64")


def test_a_length_beyond_a_dense_cache(unchecked):
    key, query = half(unchecked, 2, 20, 1, 64), half(unchecked, 2, 1, 2, 64)
    expected = unchecked.attend(query, key, key, None, indices(unchecked, [20, 20]), num_splits=1)
    assert_lost(unchecked.attend(query, key, key, None, indices(unchecked, [21, 20]), num_splits=1), expected, [0])
    assert_raised_once(unchecked, r"seq_lens\[0\] is 21, but must be between 0 and 20")


@pytest.mark.parametrize("num_splits", [None, 1])
def test_a_freed_page_is_bad_only_while_some_query_sees_it(unchecked, num_splits):
    cache, query = Paged(unchecked.device, [70, 30], kv_heads=1, unused=1), half(unchecked, 2, 3, 2, 64)
    expected, _ = attend(unchecked, query, cache, window=(20, 0), num_splits=num_splits)
    cache.block_table[0, :3] = -1
    check_paged(unchecked, query, cache, window=(19, 0), num_splits=num_splits)
    assert_no_error(unchecked)
    assert_lost(attend(unchecked, query, cache, window=(20, 0), num_splits=num_splits)[0], expected, [0])
    assert_raised_once(unchecked, r"block_table\[0, 2\] is -1")


@pytest.mark.memcheck
@pytest.mark.parametrize("keywords", [{"max_seqlen_q": 8}, {}, {"num_splits": 2}], ids=["decode", "prefill", "splits"])
@pytest.mark.parametrize("case", OFFSETS)
def test_bad_offsets_of_paged_queries(unchecked, case, keywords):
    cache, query = Paged(unchecked.device, [40, 20, 9, 33], kv_heads=1), half(unchecked, 11, 2, 64)
    sound, bad = OFFSETS[case].tensors(unchecked)
    results = [attend(unchecked, query, cache, cu_seqlens_q=offsets, **keywords) for offsets in (sound, bad)]
    for expected, actual in zip(*results, strict=True):
        assert_lost(actual, expected, OFFSETS[case].lost, is_cut_alike(unchecked, keywords))
    assert_raised_once(unchecked, OFFSETS[case].message("cu_seqlens_q"))


@pytest.mark.memcheck
@pytest.mark.parametrize("keywords", [{}, {"num_splits": 2}], ids=str)
@pytest.mark.parametrize("fault", ["page", "page of a short one", "length", "offset"])
def test_faults_in_a_mixed_batch(unchecked, fault, keywords):
    run = functools.partial(attend, unchecked, **keywords)
    cache, query = Paged(unchecked.device, [80, 20, 70], kv_heads=1, unused=1), half(unchecked, 131, 8, 64)
    cache.block_table.clamp_(min=0)
    offsets = indices(unchecked, [0, 64, 65, 130])
    expected = run(query, cache, cu_seqlens_q=offsets, max_seqlen_q=131)
    tensor, index, value, rows, message = {
        "page": (cache.block_table, (0, 4), -1, range(64), r"block_table\[0, 4\] is -1"),
        "page of a short one": (cache.block_table, (1, 0), 99, [64], r"block_table\[1, 0\] is 99"),
        "length": (cache.seq_lens, 2, 97, range(65, 130), r"seq_lens\[2\] is 97"),
        "offset": (offsets, 2, 3, range(64, 130), r"cu_seqlens_q\[2\] is 3"),
    }[fault]
    tensor[index] = value
    for actual, wanted in zip(run(query, cache, cu_seqlens_q=offsets, max_seqlen_q=131), expected, strict=True):
        assert_lost(actual, wanted, rows, is_cut_alike(unchecked, keywords) or fault.startswith("page"))
    assert_raised_once(unchecked, message)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "fp8"])
def test_a_bad_page_of_a_latent_cache(unchecked, dtype):
    dims = {"head_dim": 576, "value_dim": 512, "kv_heads": 1, "latent": True}
    batch = Batch(unchecked, [(1, 40), (2, 70)], group=16, page=1, dtype=dtype, unused=1, **dims)
    expected, _ = batch.attend()
    batch.block_table[0, 33] = 112
    assert_lost(batch.attend()[0], expected, [0])
    assert_raised_once(unchecked, r"block_table\[0, 33\] is 112, but must be a page from 0 to 111")


def test_a_hint_that_is_too_low_costs_only_speed(unchecked):
    Batch(unchecked, [(1, 90), (70, 140)]).check(max_seqlen_q=1)


@pytest.mark.parametrize(
    ("length", "page", "queries"),
    [(0, -1, 1), (0, 0, 1), (1, 0, 1), (0, -1, 0), (1, -1, 0)],
    ids=["vLLM", "vLLM's null block", "SGLang", "repeated offset", "repeated offset of length 1"],
)
def test_padding_rows_are_legal_until_they_need_a_page(server, monkeypatch, length, page, queries):
    cache, query = Paged(server.device, [20, 0, 0], kv_heads=1, unused=1), half(server, 4, 2, 64)
    cache.seq_lens[1:], cache.block_table[1:] = length, page
    offsets = indices(server, [0, 1, 1 + queries, 1 + 2 * queries])
    append(server, query[:, :1], query[:, :1], cache, cu_seqlens=indices(server, [0, 1, 1, 1]))
    expected, _ = attend(server, query, cache, cu_seqlens_q=offsets, num_splits=1)
    assert_no_error(server)
    stop_checking_values(monkeypatch)
    offsets[3], cache.seq_lens[2], cache.block_table[2] = 2 + queries, 1, -1
    assert_lost(attend(server, query, cache, cu_seqlens_q=offsets, num_splits=1)[0], expected, [1 + queries])
    assert_raised_once(server, r"block_table\[2, 0\] is -1")
