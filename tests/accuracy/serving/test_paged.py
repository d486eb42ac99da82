"""`paged_attention` against the accuracy rule. tests/rocm runs the same functions under emulation."""

import math
import random

import pytest
import torch
from caches import FP8, READERS, Paged, Server, bits, check_paged, check_sequence, normal


@pytest.fixture(params=READERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


def queries(server, *shape, dtype=torch.bfloat16, std=1.0):
    return normal(*shape, dtype=dtype, device=server.device, std=std)


@pytest.mark.parametrize(
    ("page", "head_dim", "value_dim", "dtype"),
    [(1, 64, 64, torch.bfloat16), (16, 128, 128, torch.float16), (7, 80, 40, torch.bfloat16),
     (128, 256, 256, torch.bfloat16), (48, 192, 128, torch.float16), (4, 13, 21, torch.float16)],
)  # fmt: skip
def test_decoding_ragged_lengths(server, page, head_dim, value_dim, dtype):
    cache = Paged(server.device, [300, 0, 1, 65], page=page, head_dim=head_dim, value_dim=value_dim, dtype=dtype)
    out, lse = check_paged(server, queries(server, 4, 1, 8, head_dim, dtype=dtype, std=4), cache)
    assert (out[1] == 0).all() and lse[1].isneginf().all()


@pytest.mark.parametrize(("count", "heads"), [(2, 2), (5, 6), (16, 8), (1, 40)])
def test_several_queries_a_sequence(server, count, heads):
    cache = Paged(server.device, [150, 3], index_dtype=torch.int64)
    check_paged(server, queries(server, 2, count, heads, 64, std=16), cache)


@pytest.mark.parametrize(
    "keywords",
    [{"window": (70, 0)}, {"window": (3, 1), "is_causal": False}, {"is_causal": False}, {"softcap": 15.0},
     {"causal_align": "top_left"}, {"scale": -0.3}, {"scale": 0.0}, {"softcap": 1e20}],
    ids=str,
)  # fmt: skip
def test_bands_and_scales(server, keywords):
    check_paged(server, queries(server, 2, 3, 4, 64, std=4), Paged(server.device, [200, 2]), **keywords)


@pytest.mark.parametrize("num_splits", [None, 1, 3])
def test_alibi_and_sinks_with_a_window_and_a_cap(server, num_splits):
    slopes = normal(3, 4, dtype=torch.float32, device=server.device).abs() / 8
    sinks = torch.tensor([3.0, -math.inf, 0.0, 60.0], dtype=torch.bfloat16).to(server.device)
    cache, query = Paged(server.device, [400, 0, 20]), queries(server, 3, 2, 4, 64, std=4)
    check_paged(server, query, cache, alibi_slopes=slopes, sinks=sinks, num_splits=num_splits)
    check_paged(server, query, cache, alibi_slopes=slopes[0], window=(300, 0), softcap=9.0, num_splits=num_splits)


@pytest.mark.parametrize("keywords", [{}, {"num_splits": 2}, {"window": (20, 0)}], ids=str)
def test_a_mixed_batch_of_prefill_and_decode(server, keywords):
    offsets = torch.tensor([2, 3, 3, 73, 74, 79], dtype=torch.int32).to(server.device)
    query = queries(server, 81, 4, 64, std=4)
    query[:2], query[79:] = math.nan, math.nan
    cache = Paged(server.device, [200, 50, 140, 1, 3])
    out, lse = check_paged(server, query, cache, cu_seqlens_q=offsets, **keywords)
    for outside in (slice(0, 2), slice(79, 81)):
        assert (out[outside] == 0).all() and lse[:, outside].isneginf().all()


@pytest.mark.parametrize("cache_dtype", FP8)
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.bfloat16, 128), (torch.float16, 48)])
def test_fp8_caches(server, cache_dtype, dtype, head_dim):
    cache = Paged(server.device, [170, 9], head_dim=head_dim, dtype=cache_dtype)
    k_scale = torch.tensor([0.5, 3.0]).to(server.device)
    check_paged(server, queries(server, 2, 2, 4, head_dim, dtype=dtype), cache, k_scale=k_scale, v_scale=0.3)


@pytest.mark.parametrize("cache_dtype", FP8)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_fp8_value_is_read_exactly(server, cache_dtype, dtype):
    value = torch.arange(256, dtype=torch.uint8).view(4, 1, 1, 64).view(cache_dtype)
    key = torch.zeros(4, 1, 1, 64).to(cache_dtype)
    lengths = torch.ones(4, dtype=torch.int32)
    tensors = [each.to(server.device) for each in (key, value, lengths)]
    out = server.attend(queries(server, 4, 1, 1, 64, dtype=dtype), *tensors[:2], None, tensors[2])
    torch.testing.assert_close(out.cpu(), value.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("page", [4, 128])
def test_unused_slots_never_matter(server, page):
    query = queries(server, 2, 2, 4, 64)
    caches = [Paged(server.device, [131, 6], page=page, unused=unused) for unused in (math.nan, 0.0)]
    assert torch.equal(*(server.attend(query, *cache.arguments) for cache in caches))


def test_nan_in_use_spoils_its_rows_alone(server):
    query, cache = queries(server, 2, 1, 4, 64), Paged(server.device, [300, 300])
    query[0, 0, 1, 7] = math.nan
    cache.key_cache[cache.block_table[1, 9].item(), 3, 1, 5] = math.nan
    out = server.attend(query, *cache.arguments)
    assert out.isnan().sum(-1).flatten().tolist() == [0, 64, 0, 0, 0, 0, 64, 64]


def test_scores_far_from_zero(server):
    query, cache = queries(server, 1, 1, 2, 64), Paged(server.device, [400])
    query[..., 0], cache.key_cache[..., 0], cache.keys[0][..., 0] = 1, -30000, -30000
    check_paged(server, query, cache)


def strided(tensor, layout):
    if layout == "padded":  # and not aligned
        return torch.nn.functional.pad(tensor, (1, 2), value=math.nan)[..., 1:-2]
    order = {"heads_first": (0, 2, 1, 3), "slots_last": (0, 3, 2, 1)}[layout]
    return tensor.permute(order).contiguous().permute(order)


@pytest.mark.parametrize("layout", ["heads_first", "slots_last", "padded"])
def test_any_strides(server, layout):
    query, cache = queries(server, 2, 3, 4, 64), Paged(server.device, [100, 17])
    cache.key_cache, cache.value_cache = strided(cache.key_cache, layout), strided(cache.value_cache, layout)
    cache.block_table = cache.block_table.T.contiguous().T
    cache.seq_lens = cache.seq_lens.repeat_interleave(2)[::2]
    expected, _ = check_paged(server, strided(query, layout), cache)
    out = strided(torch.zeros_like(query), layout)
    assert server.attend(query, *cache.arguments, out=out) is out and torch.equal(out, expected)


def test_a_dense_cache(server):
    key, value = (normal(3, 90, 2, 64, dtype=torch.bfloat16, device=server.device, seed=seed) for seed in (4, 5))
    query, lengths = queries(server, 2, 2, 4, 64), [90, 33]
    out = server.attend(query, key, value, None, torch.tensor(lengths).to(server.device))
    for index, length in enumerate(lengths):
        check_sequence(query[index], key[index, :length], value[index, :length], out[index], None)


def test_fixed_splits_make_a_sequence_independent_of_its_batch(server):
    query, cache = queries(server, 3, 2, 4, 64), Paged(server.device, [40, 500, 270])
    together = server.attend(query, *cache.arguments, num_splits=3, return_lse=True)
    table, lengths = cache.block_table[2:, :17], cache.seq_lens[2:]
    alone = server.attend(query[2:], *cache.arguments[:2], table, lengths, num_splits=3, return_lse=True)
    assert all(torch.equal(bits(whole[2:]), bits(part)) for whole, part in zip(together, alone, strict=True))


def test_more_sequences_than_a_warp_has_lanes(server):
    lengths = [400 if index % 23 == 5 else index % 3 for index in range(70)]
    check_paged(server, queries(server, 70, 1, 2, 16), Paged(server.device, lengths, kv_heads=1, head_dim=16))


@pytest.mark.memcheck
@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.bfloat16), (128, torch.float16), (128, FP8[0])])
@pytest.mark.parametrize("counts", ["dense", "decodes", "decodes, then idle", "ragged"])
def test_many_short_windows(server, head_dim, dtype, counts):
    """On a GPU, enough of them for the instance with small blocks."""
    sequences = 40 if server.device == "cuda" else 5
    cache = Paged(
        server.device, [300 - 7 * index for index in range(sequences)], kv_heads=8, head_dim=head_dim, dtype=dtype
    )
    query = queries(server, sequences, 24, head_dim, dtype=torch.bfloat16 if dtype in FP8 else dtype, std=4)
    keywords = {"window": (130, 0), "sinks": queries(server, 24, dtype=torch.float32)}
    if counts == "dense":
        check_paged(server, query[:, None], cache, **keywords)
        return
    first, last = {"decodes": ([1, 1, 1, 1], 1), "decodes, then idle": ([1, 1, 1, 1], 0), "ragged": ([0, 4, 0, 0], 1)}[
        counts
    ]
    offsets = torch.tensor([0, *first, *[1] * (sequences - 5), last]).cumsum(0).to(server.device)
    out, _ = check_paged(server, query, cache, cu_seqlens_q=offsets, out=torch.full_like(query, 7), **keywords)
    assert last or not out[-1].any()


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(server, seed):
    pick = random.Random(seed).choice
    kv_heads, group, count = pick([1, 2, 3]), pick([1, 4, 7, 8, 9]), pick([1, 1, 2])
    lengths = [pick([0, 1, 63, 64, 300, 517]) for _ in range(pick([1, 2, 5]))]
    head_dim, dtype = pick([24, 64, 128, 136]), pick([torch.bfloat16, torch.float16])
    cache = Paged(server.device, lengths, page=pick([1, 3, 16, 200]), kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)
    query = queries(server, len(lengths), count, kv_heads * group, head_dim, dtype=dtype, std=4)
    keywords = {"num_splits": pick([None, None, 2, 7]), "window": pick([None, (100, 0)])}
    check_paged(server, query, cache, sinks=pick([None, query[0, 0, :, 0]]), **keywords)
