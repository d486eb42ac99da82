"""Index values that only the device sees: NaN where a bad one was needed, right results elsewhere, and one error.

tests/rocm runs the same functions under emulation.
"""

import functools
import math
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from caches import SERVERS, Paged, Server, bits, check_paged, normal, stop_checking_values
from targets import on_own_targets
from test_append import append, written
from test_vllm import in_vllm_layout

import attnmux
from attnmux.backends import _math
from attnmux.compat import flash_attn, vllm
from tools.native import ROOT

INT32, INT64, HUGE = torch.int32, torch.int64, 2**40


@pytest.fixture(params=SERVERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@pytest.fixture
def unchecked(server, monkeypatch):
    """The server, with the host as blind as it is on a GPU."""
    stop_checking_values(monkeypatch)
    return server


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-math")])
def real_gpu(request, monkeypatch):
    monkeypatch.delenv("ATTNMUX_CHECK", raising=False)
    return Server.named(request.param, monkeypatch)


def half(where, *shape, seed=0):
    return normal(*shape, dtype=torch.bfloat16, device=where.device, seed=seed)


def indices(where, values, dtype=INT32):
    return torch.tensor(values, dtype=dtype).to(where.device)


def finish(where):
    if where.device == "cuda":
        torch.cuda.synchronize()


def idle_call(where):
    """A public call that launches nothing."""
    new = functools.partial(torch.empty, device=where.device)
    vllm.rotary_embedding(new(0, dtype=INT64), new(0, 2), None, 2, new(1, 2), True)


def assert_no_error(where):
    finish(where)
    idle_call(where)


def assert_raised_once(where, message):
    finish(where)
    with pytest.raises(ValueError, match=f"in an earlier call on {where.device}.*, {message}"):
        idle_call(where)
    assert_no_error(where)


def assert_lost(actual, expected, rows, exact=True):
    """NaN throughout these rows of the first dimension, and `expected` in the others."""
    is_lost = torch.zeros(len(actual), dtype=torch.bool)
    is_lost[list(rows)] = True
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    assert actual[is_lost].isnan().all() and not expected.isnan().any()
    tolerance = 0 if exact else 2**-7
    torch.testing.assert_close(actual[~is_lost], expected[~is_lost], rtol=tolerance, atol=tolerance)


def attend(server, query, cache, **keywords):
    """The output, over a filling that shows a row left unwritten, and the LSE. Both have their rows first."""
    out, lse = server.attend(query, *cache.arguments, out=torch.full_like(query, 7), return_lse=True, **keywords)
    return out, lse.T if query.dim() == 3 else lse


def is_cut_alike(server, keywords):
    """Left to itself the decode kernel cuts every sequence by all the lengths, and a bad length has no right value."""
    return server.backend == "math" or "num_splits" in keywords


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
    ],
    ids=["negative", "one past", "splits", "general kernel", "many rows", "fp8"],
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
     (INT64, -HUGE, {"window": (3, 0)})],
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


def test_a_freed_page_is_bad_only_while_some_query_sees_it(unchecked):
    cache, query = Paged(unchecked.device, [70, 30], kv_heads=1, unused=1), half(unchecked, 2, 3, 2, 64)
    expected, _ = attend(unchecked, query, cache, window=(20, 0))
    cache.block_table[0, :3] = -1
    check_paged(unchecked, query, cache, window=(19, 0))
    assert_no_error(unchecked)
    assert_lost(attend(unchecked, query, cache, window=(20, 0))[0], expected, [0])
    assert_raised_once(unchecked, r"block_table\[0, 2\] is -1")


class Offsets(NamedTuple):
    """Four sequences in 11 tokens."""

    bad: tuple
    entry: int
    lost: range
    sound: tuple = (1, 4, 6, 7, 9)

    def tensors(self, where, scale=1):
        dtype = INT64 if HUGE in self.bad else INT32
        return [indices(where, [scale * each for each in offsets], dtype) for offsets in (self.sound, self.bad)]

    def lost_rows(self, scale=1, is_bad=True):
        """Under the sound offsets, the rows outside every sequence are never lost."""
        first, end = (0, 11) if is_bad else (self.sound[0], self.sound[-1])
        return range(scale * max(self.lost.start, first), scale * min(self.lost.stop, end))

    def message(self, name, scale=1):
        entry = rf"{name}\[{self.entry}\] is {scale * self.bad[self.entry]}"
        return f"{entry}, but must be between 0 and the {11 * scale} tokens, and not below"


OFFSETS = {
    "falls": Offsets((1, 4, 2, 7, 9), 2, range(4, 7)),
    "huge": Offsets((1, 4, HUGE, 7, 9), 2, range(4, 7)),
    "overlaps": Offsets((1, 4, 8, 7, 9), 3, range(8, 9), (1, 4, 8, 8, 9)),
    "negative first": Offsets((-1, 4, 6, 7, 9), 0, range(4)),
    "last past the end": Offsets((1, 4, 6, 7, 12), 4, range(7, 11)),
    "last falls": Offsets((1, 4, 6, 7, 0), 4, range(7, 11)),
}


@pytest.mark.memcheck
@pytest.mark.parametrize(("case", "keywords"), list(zip(OFFSETS, [{}, {"num_splits": 2}] * 3, strict=True)), ids=str)
def test_bad_offsets_of_paged_queries(unchecked, case, keywords):
    cache, query = Paged(unchecked.device, [40, 20, 9, 33], kv_heads=1), half(unchecked, 11, 2, 64)
    sound, bad = OFFSETS[case].tensors(unchecked)
    results = [attend(unchecked, query, cache, cu_seqlens_q=offsets, **keywords) for offsets in (sound, bad)]
    for expected, actual in zip(*results, strict=True):
        assert_lost(actual, expected, OFFSETS[case].lost, is_cut_alike(unchecked, keywords))
    assert_raised_once(unchecked, OFFSETS[case].message("cu_seqlens_q"))


def check_long_queries(where, run, fault, exact):
    """Two sequences for the prefill kernels, and one for the decode kernel. `run` is like `attend`."""
    cache, query = Paged(where.device, [80, 20, 70], kv_heads=1, unused=1), half(where, 131, 8, 64)
    cache.block_table.clamp_(min=0)
    offsets = indices(where, [0, 64, 65, 130])
    expected = run(query, cache, cu_seqlens_q=offsets, max_seqlen_q=131)
    tensor, index, value, rows, message = {
        "page": (cache.block_table, (0, 4), -1, range(64), r"block_table\[0, 4\] is -1"),
        "page of a short one": (cache.block_table, (1, 0), 99, [64], r"block_table\[1, 0\] is 99"),
        "length": (cache.seq_lens, 2, 97, range(65, 130), r"seq_lens\[2\] is 97"),
        "offset": (offsets, 2, 3, range(64, 130), r"cu_seqlens_q\[2\] is 3"),
    }[fault]
    tensor[index] = value
    for actual, wanted in zip(run(query, cache, cu_seqlens_q=offsets, max_seqlen_q=131), expected, strict=True):
        assert_lost(actual, wanted, rows, exact or fault == "page of a short one")
    assert_raised_once(where, message)


with_each_long_fault = pytest.mark.parametrize("fault", ["page", "page of a short one", "length", "offset"])


@with_each_long_fault
def test_faults_among_long_queries(unchecked, fault):
    check_long_queries(unchecked, functools.partial(attend, unchecked), fault, is_cut_alike(unchecked, {}))


@pytest.mark.gpu
@with_each_long_fault
def test_faults_among_long_queries_on_the_default_prefill_kernels(fault):
    def run(query, cache, **keywords):
        out = torch.full_like(query, 7)
        return out, attnmux.paged_attention(query, *cache.arguments, out=out, return_lse=True, **keywords)[1].T

    check_long_queries(Server("cuda", None), run, fault, exact=False)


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


def rotary_tables(where, positions, pairs=32):
    angles = normal(48, pairs, dtype=torch.float32, device=where.device, std=3)
    return angles.cos()[:positions], angles.sin()[:positions]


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


def test_any_next_call_raises_before_it_writes(unchecked):
    cache, token = Paged(unchecked.device, [5], kv_heads=1, unused=1), half(unchecked, 1, 1, 1, 64)
    out, caches, zero = torch.ones_like(token), in_vllm_layout(cache), indices(unchecked, [0])
    lse, offsets = torch.zeros(1, 1, device=unchecked.device), indices(unchecked, [0, 1])
    pages, table = cache.arguments[:2], {"cache_seqlens": cache.seq_lens, "block_table": cache.block_table}
    v1_tail = 1, 1.0, *cache.arguments[2:], 16, 5, None, "auto", 1.0, 1.0
    calls = [
        lambda: attnmux.paged_attention(token, *cache.arguments, out=out),
        lambda: attnmux.append_kv(token, token, *cache.arguments),
        lambda: attnmux.scaled_dot_product_attention(token, token, token, out=out),
        lambda: attnmux.varlen_attention(*[token[0]] * 3, offsets, offsets, 1, 1, out=out[0]),
        lambda: attnmux.merge_attn_states([token[0]], [lse]),
        lambda: flash_attn.flash_attn_with_kvcache(token, *pages, **table),
        lambda: flash_attn.flash_attn_with_kvcache(token, *pages, token, token, **table),
        lambda: vllm.paged_attention_v1(out[0], token[0], *caches, *v1_tail),
        lambda: vllm.reshape_and_cache(token[0], token[0], *caches, zero, "auto", 1.0, 1.0),
        lambda: vllm.rotary_embedding(zero, out[0], None, 64, token[0, 0], True),
        lambda: vllm.merge_attn_states(out[0], token[0], lse, token[0], lse),
    ]
    writable = out, *pages, *caches
    before = [each.clone() for each in writable]
    for call in calls:
        with unchecked.scope():
            attnmux.append_kv(token, token, *pages, cache.block_table, zero - 1)
        finish(unchecked)
        with pytest.raises(ValueError, match=r"in an earlier call .*, seq_lens\[0\] is -1"):
            call()
        assert_no_error(unchecked)
    assert all(map(torch.equal, writable, before))


def vllm_attention(server, query, cache, max_seq_len, is_v2):
    out, block_size = torch.full_like(query, 7), cache.key_cache.shape[1]
    shape = (*query.shape[:2], -(-max_seq_len // 512))
    workspaces = (*torch.zeros(2, *shape, device=server.device), query.new_zeros(*shape, 64)) if is_v2 else ()
    with server.scope():
        (vllm.paged_attention_v2 if is_v2 else vllm.paged_attention_v1)(
            out, *workspaces, query, *in_vllm_layout(cache), 1, 0.2, *cache.arguments[2:], block_size, max_seq_len,
            None, "auto", 1.0, 1.0,
        )  # fmt: skip
    return out


@pytest.mark.parametrize("is_v2", [False, True], ids=["v1", "v2"])
def test_vllm_attention_on_a_page_that_does_not_exist(unchecked, is_v2):
    cache, query = Paged(unchecked.device, [40, 20], kv_heads=1, unused=1), half(unchecked, 2, 2, 64)
    expected = vllm_attention(unchecked, query, cache, 40, is_v2)
    cache.block_table[0, 2] = -1
    assert_lost(vllm_attention(unchecked, query, cache, 40, is_v2), expected, [0])
    assert_raised_once(unchecked, r"block_table\[0, 2\] is -1")


@pytest.mark.parametrize(
    ("is_v2", "block_size", "max_seq_len"),
    [(False, 16, 32), (True, 16, 512), (True, 24, 512)],
    ids=["max_seq_len", "partitions", "a block across the last partition's end"],
)
def test_vllm_attention_on_more_keys_than_it_was_told(unchecked, is_v2, block_size, max_seq_len):
    cache = Paged(unchecked.device, [20, 9], page=block_size, kv_heads=1, unused=1, room=520)
    query = half(unchecked, 2, 2, 64)
    expected = vllm_attention(unchecked, query, cache, max_seq_len, is_v2)
    cache.seq_lens[1] = max_seq_len + 1
    assert_lost(vllm_attention(unchecked, query, cache, max_seq_len, is_v2), expected, [1], is_cut_alike(unchecked, {}))
    assert_raised_once(unchecked, rf"seq_lens\[1\] is {max_seq_len + 1}, but must be between 0 and {max_seq_len}")


@pytest.mark.memcheck
@pytest.mark.parametrize(("index_dtype", "slot"), [(INT32, 48), (INT64, HUGE)], ids=str)
def test_a_slot_past_the_cache(unchecked, index_dtype, slot):
    cache, key = Paged(unchecked.device, [5], kv_heads=1, unused=1), half(unchecked, 3, 1, 64)
    caches = in_vllm_layout(cache)
    with unchecked.scope():
        vllm.reshape_and_cache(key, key, *caches, indices(unchecked, [-1, slot, 47], index_dtype), "auto", 1.0, 1.0)
    cache.key_cache[2, 15] = cache.value_cache[2, 15] = key[2]
    assert all(map(torch.equal, caches, in_vllm_layout(cache)))
    assert_raised_once(unchecked, rf"slot_mapping\[1\] is {slot}, but must be below the cache's 48 slots")


@pytest.mark.memcheck
@pytest.mark.parametrize(("position", "offset"), [(32, None), (-1, None), (HUGE, None), (20, 12), (3, -4)])
def test_a_position_beyond_vllms_rotary_table(unchecked, position, offset):
    table = torch.cat(rotary_tables(unchecked, 32, pairs=16), 1)

    def rotated(position, offset):
        fused, positions = half(unchecked, 3, 3, 64), indices(unchecked, [31, position, 0], INT64)
        arguments = positions, fused[:, :2], fused[:, 2:], 64, table, True
        with unchecked.scope():
            if offset is None:
                vllm.rotary_embedding(*arguments)
            else:
                vllm.batched_rotary_embedding(*arguments, 32, indices(unchecked, [0, offset, 5], INT64))
        return fused

    expected, actual = rotated(1, offset and 0), rotated(position, offset)
    assert_lost(actual[..., :32], expected[..., :32], [1])
    assert torch.equal(actual[..., 32:], expected[..., 32:])
    assert_raised_once(unchecked, rf"positions\[1\] is {position + (offset or 0)}, but must be a row .* 0 to 31")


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


def test_a_negative_length_is_not_hidden_by_the_new_keys(unchecked):
    cache, key = half(unchecked, 2, 20, 1, 64), half(unchecked, 2, 3, 1, 64, seed=1)
    with unchecked.scope():
        expected, actual = (
            flash_attn.flash_attn_with_kvcache(key, cache, cache, key, key, None, None, lengths, num_splits=1)
            for lengths in (indices(unchecked, [4, 9]), indices(unchecked, [-1, 9]))
        )
    assert_lost(actual, expected, [0])
    assert_raised_once(unchecked, r"seq_lens\[0\] is -1")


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


def check_packed_offsets(target, case, name, scale):
    """Forward, forward into `out`, and backward, with one of the two offset tensors bad."""
    case = OFFSETS[case]
    inputs = [half(target, 1, 2, 11 * scale, 64, seed=seed).requires_grad_() for seed in range(3)]
    grad_out, (sound, bad) = half(target, 1, 2, 11 * scale, 64, seed=3), case.tensors(target, scale)

    def with_gradients(**offsets):
        out, lse = target.attend(*inputs, **offsets, is_causal=True, return_lse=True, deterministic=True)
        return [each[0].transpose(0, 1) for each in (out, lse, *torch.autograd.grad(out, inputs, grad_out))]

    offsets = {"cu_seqlens_q": sound, "cu_seqlens_k": sound}
    expected = with_gradients(**offsets)
    offsets[name] = bad
    queries, keys = (case.lost_rows(scale, each is bad) for each in offsets.values())
    results = zip(with_gradients(**offsets), expected, [queries] * 3 + [keys] * 2, strict=True)
    for index, (actual, wanted, rows) in enumerate(results):
        assert_lost(actual, wanted, rows, exact=index < 2 or target.backend == "math")
    assert_raised_once(target, case.message(name, scale))
    with torch.no_grad():
        out = target.attend(*inputs, **offsets, is_causal=True, out=torch.full_like(grad_out, 7))
    assert_lost(out[0].transpose(0, 1), expected[0], queries, exact=False)
    assert_raised_once(target, case.message(name, scale))


@pytest.fixture
def unread_offsets(monkeypatch):
    stop_checking_values(monkeypatch)
    monkeypatch.setattr(_math, "sequence_spans", lambda *arguments: None)


@pytest.mark.memcheck
@on_own_targets
@pytest.mark.usefixtures("unread_offsets")
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("case", OFFSETS)
def test_bad_offsets_of_packed_sequences(target, case, name):
    check_packed_offsets(target, case, name, scale=50)


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
def test_bad_offsets_under_transforms():
    cpu, case = Server("cpu", "math"), OFFSETS["falls"]
    inputs = normal(3, 11, 2, 8, dtype=torch.float32, device="cpu").unbind()

    def loss(query, key, value, offsets):
        out = attnmux.varlen_attention(query, key, value, offsets, offsets, 11, 11)
        return out.sum(), out

    batched = torch.vmap(torch.func.grad(loss, (0, 1, 2), has_aux=True), (None, None, None, 0))
    sound, bad = case.tensors(cpu)
    results = [batched(*inputs, torch.stack((sound, second))) for second in (sound, bad)]
    for expected, actual in zip(*[(out, *grads) for grads, out in results], strict=True):
        assert torch.equal(actual[0], expected[0])
        assert_lost(actual[1], expected[1], case.lost)
    assert_raised_once(cpu, case.message("cu_seqlens_[qk]"))


def steps_and_faults(server):
    """Each is a function of no arguments, an index tensor that it reads, an entry, a bad value and the message."""
    cache, offsets = Paged("cuda", [40, 20], kv_heads=1, unused=1, room=1), indices(server, [0, 1, 2])
    key, (cos, sin) = half(server, 2, 1, 64), rotary_tables(server, 48)
    packed_offsets = offsets.clone()

    def append_and_attend():
        with server.scope():
            attnmux.append_kv(key, key, *cache.arguments, cu_seqlens=offsets, rotary_cos=cos, rotary_sin=sin)
            return attnmux.paged_attention(key, *cache.arguments, cu_seqlens_q=offsets, num_splits=1)

    def attend_packed():
        with server.scope():
            return attnmux.varlen_attention(key, key, key, packed_offsets, packed_offsets, 1, 1)

    return [
        (append_and_attend, cache.block_table, (1, 0), -1, r"block_table\[1, 0\] is -1"),
        (append_and_attend, cache.seq_lens, 1, -3, r"seq_lens\[1\] is -3"),
        (append_and_attend, offsets, 2, 0, r"cu_seqlens(_q)?\[2\] is 0"),
        (attend_packed, packed_offsets, 2, 3, r"cu_seqlens_[qk]\[2\] is 3"),
    ]


@pytest.mark.parametrize("fault", range(4), ids=["page", "length", "offset", "packed offset"])
def test_a_replayed_graph_reports_what_went_bad_after_its_capture(real_gpu, fault):
    step, tensor, index, value, message = steps_and_faults(real_gpu)[fault]
    expected, good = step(), tensor.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    tensor[index] = value
    graph.replay()
    assert_lost(out, expected, [1])
    torch.cuda._sleep(20_000_000)
    graph.replay()  # still to come when the error is raised, and no cause for a second one
    with pytest.raises(ValueError, match=message):
        idle_call(real_gpu)
    assert_no_error(real_gpu)
    tensor.copy_(good)
    graph.replay()
    assert torch.equal(out, expected)
    assert_no_error(real_gpu)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("fault", [0, 3], ids=["page", "packed offset"])
def test_a_bad_call_does_not_make_the_host_wait(real_gpu, fault):
    step, tensor, index, value, message = steps_and_faults(real_gpu)[fault]
    expected = step()
    tensor[index] = value
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_lost(out, expected, [1])
    assert_raised_once(real_gpu, message)


def test_a_check_on_request_raises_at_once_in_the_same_words(real_gpu, monkeypatch):
    cache, query = Paged("cuda", [40, 20], kv_heads=1, unused=1), half(real_gpu, 2, 1, 2, 64)
    cache.block_table[1, 1] = -1
    monkeypatch.setenv("ATTNMUX_CHECK", "1")
    message = r"block_table\[1, 1\] is -1, but must be a page from 0 to 6"
    with pytest.raises(ValueError, match=f"^{message}"):
        attend(real_gpu, query, cache)
    assert_no_error(real_gpu)
    monkeypatch.delenv("ATTNMUX_CHECK")
    attend(real_gpu, query, cache)
    assert_raised_once(real_gpu, message)


_FIRST_CALL_IN_A_CAPTURE = """
import torch, attnmux

cache = torch.ones(2, 16, 1, 64, dtype=torch.bfloat16, device="cuda")
table, lengths = torch.tensor([[0], [1]], device="cuda"), torch.tensor([9, 9], device="cuda")
arguments = cache[:, :1].clone(), cache, cache, table, lengths
with torch.inference_mode(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = attnmux.paged_attention(*arguments)
table[1, 0] = 2
graph.replay()
print(out[:, 0, 0, 0].tolist())
try:
    attnmux.paged_attention(*arguments)
except ValueError as error:
    print(error)
"""


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_captured():
    result = subprocess.run([sys.executable, "-c", _FIRST_CALL_IN_A_CAPTURE], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.startswith(f"{[1.0, math.nan]}\nin an earlier call on cuda:0, block_table[1, 0] is 2"), result
