"""Mixed batches, on the prefill kernels. tests/rocm runs the same functions under emulation."""

import itertools
import math
import random

import pytest
import torch
from caches import FP8, LAYOUTS, READERS, Batch, Paged, Server, check_paged, check_sequence, normal, relaid, same_bits

from attnmux.compat import flash_attn

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
# A decode, an idle row, a chunk of more than one tile, a first token, more queries than keys, and a verify step.
MIXED = [(1, 200), (0, 50), (70, 140), (1, 1), (5, 3), (3, 270)]


@pytest.fixture(params=READERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@pytest.mark.parametrize(("dtype", "most"), [(BF16, 16), (E4M3, 8)], ids=["bf16", "fp8"])
@pytest.mark.parametrize("more", [0, 1], ids=["decode", "prefill"])
def test_either_side_of_the_choice_of_kernel(server, dtype, most, more):
    query = normal(2, most + more, 8, 64, dtype=BF16, device=server.device, std=4)
    check_paged(server, query, Paged(server.device, [150, 17], kv_heads=1, dtype=dtype))
    Batch(server, [(2, 150), (0, 9), (1, 70)], group=8, kv_heads=1, dtype=dtype).check(max_seqlen_q=2 + more)
    Batch(server, [(0, 150), (2 + more, 70)], kv_heads=1, dtype=dtype).check(max_seqlen_q=None)


@pytest.mark.memcheck
@pytest.mark.parametrize("page", [1, 3, 16, 64, 256])
def test_prefill_on_pages_of_any_size(server, page):
    Batch(server, MIXED, page=page, index_dtype=torch.int64 if page == 3 else torch.int32).check()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("head_dim", "value_dim", "dtype"),
    [(64, 64, FP16), (80, 80, BF16), (128, 128, BF16), (128, 128, FP16), (192, 128, BF16), (256, 256, BF16),
     (256, 256, FP16), (13, 21, FP16), (64, 256, BF16), (512, 512, BF16), (300, 260, FP16)],
)  # fmt: skip
def test_prefill_head_dims(server, head_dim, value_dim, dtype):
    Batch(server, [(1, 200), (70, 140)], kv_heads=1, head_dim=head_dim, value_dim=value_dim, dtype=dtype).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("head_dim", "group"), [(64, 6), (40, 1), (128, 8), (72, 256)])
def test_full_tiles_of_queries_with_any_strides(server, layout, head_dim, group):
    queries = 400 // group
    batch = Batch(server, [(queries, 410), (1, 9), (queries, 700)], head_dim=head_dim, group=group)
    batch.query = relaid(batch.query, layout)
    batch.check()


@pytest.mark.parametrize("group", [1, 3, 7, 8])
def test_groups_that_do_not_divide_a_tile(server, group):
    batch = Batch(server, [(1, 70), (140 // group, 200)], group=group)
    per_head = normal(2 * group, dtype=torch.float32, device=server.device)
    batch.check()
    batch.check(sinks=per_head, alibi_slopes=per_head.abs() / 8, window=(40, 0))


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=["bf16", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_prefill_with_any_strides(server, layout, dtype):
    batch = Batch(server, [(1, 150), (20, 40)], dtype=dtype)
    expected = batch.check()
    batch.block_table = batch.block_table.T.contiguous().T
    batch.seq_lens, batch.offsets = (each.repeat_interleave(2)[::2] for each in (batch.seq_lens, batch.offsets))
    for name in ("value_cache", "key_cache", "query"):
        setattr(batch, name, relaid(getattr(batch, name), layout))
        results = batch.check()
        assert same_bits(results, expected) or server.backend == "math", name  # whose products follow the layout
    out = relaid(torch.zeros_like(expected[0]), layout)
    assert batch.attend(out=out)[0] is out and torch.equal(out, results[0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unpacked_chunk_with_any_strides_and_no_table(server, layout):
    key, value = (relaid(normal(3, 90, 2, 64, dtype=BF16, device=server.device, seed=each), layout) for each in (4, 5))
    query, lengths = relaid(normal(2, 33, 8, 64, dtype=BF16, device=server.device), layout), [90, 33]
    out = relaid(torch.zeros_like(query), layout)
    server.attend(query, key, value, None, torch.tensor(lengths).to(server.device), out=out)
    for index, length in enumerate(lengths):
        check_sequence(query[index], key[index, :length], value[index, :length], out[index], None)


@pytest.mark.memcheck
@pytest.mark.parametrize("cache_dtype", FP8)
@pytest.mark.parametrize(("dtype", "head_dim"), [(BF16, 128), (FP16, 48)])
def test_prefill_on_scaled_fp8_caches(server, cache_dtype, dtype, head_dim):
    batch = Batch(server, [(1, 270), (40, 60)], head_dim=head_dim, dtype=cache_dtype, query_dtype=dtype, std=1)
    per_head = torch.tensor([-0.5, 3.0]).to(server.device)
    batch.check(k_scale=per_head, v_scale=0.3)
    batch.check(k_scale=2.5, v_scale=per_head, num_splits=2, softcap=20.0)


@pytest.mark.parametrize(("head_dim", "cache_dtype"), [(64, BF16), (256, E4M3), (512, E4M3)])
def test_scales_on_other_caches(server, head_dim, cache_dtype):
    batch = Batch(server, [(1, 130), (9, 40)], head_dim=head_dim, dtype=cache_dtype, kv_heads=1)
    batch.check(k_scale=torch.tensor(-0.5).to(server.device), v_scale=3.0)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("page", "dtype"), [*((page, E4M3) for page in (1, 8, 16, 64)), (8, BF16), (24, BF16)], ids=str
)
@pytest.mark.parametrize(
    ("head_dim", "value_dim", "latent"),
    [(64, 64, False), (80, 48, False), (128, 128, False), (192, 256, False), (384, 272, False), (576, 512, True)],
)
def test_whole_blocks_of_keys(server, page, dtype, head_dim, value_dim, latent):
    shape = {"page": page, "kv_heads": 1, "head_dim": head_dim, "value_dim": value_dim, "latent": latent}
    Batch(server, [(3, 700), (70, 520)], dtype=dtype, **shape).check(num_splits=1)


@pytest.mark.parametrize("power", [-100, -30, -9, 13, 40, 100])
@pytest.mark.parametrize("head_dim", [64, 512])
def test_bf16_queries_outside_the_range_of_fp16_on_an_fp8_cache(server, power, head_dim):
    batch = Batch(server, [(70, 300), (2, 140)], dtype=E4M3, kv_heads=1, head_dim=head_dim)
    ordinary, _ = batch.attend(num_splits=1)
    original = batch.query
    batch.query = original * 2.0**power
    batch.check(scale=head_dim**-0.5 * 2.0**-power)
    batch.query[::2] = original[::2]
    assert same_bits([batch.attend(num_splits=1)[0][::2]], [ordinary[::2]])


@pytest.mark.parametrize("cache_dtype", FP8)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_prefill_widens_fp8_as_a_cast_does(server, cache_dtype, dtype):
    """One key for each sequence, so its value comes out."""
    value = torch.arange(256, dtype=torch.uint8).view(4, 1, 1, 64).view(cache_dtype)
    key, lengths = torch.zeros(4, 1, 1, 64).to(cache_dtype), torch.ones(4, dtype=torch.int32)
    tensors = [each.to(server.device) for each in (torch.ones(4, 1, 1, 64, dtype=dtype), key, value, lengths)]
    out = server.attend(*tensors[:3], None, tensors[3], num_splits=1)
    torch.testing.assert_close(out.cpu(), value.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "keywords",
    [{"window": (0, 0)}, {"window": (130, 0)}, {"window": (3, 70), "is_causal": False}, {"is_causal": False},
     {"causal_align": "top_left"}, {"causal_align": "top_left", "window": (9, 0)}, {"softcap": 15.0},
     {"softcap": 1e20}, {"scale": -0.3}, {"scale": 0.0}],
    ids=str,
)  # fmt: skip
def test_prefill_bands_and_scales(server, keywords):
    Batch(server, MIXED, kv_heads=1).check(**keywords)


@pytest.mark.parametrize("num_splits", [None, 1, 3])
def test_prefill_with_every_score_change(server, num_splits):
    batch = Batch(server, [(2, 400), (3, 0), (40, 150), (5, 3)])
    slopes = normal(4, 4, dtype=torch.float32, device=server.device).abs() / 8
    sinks = torch.tensor([3.0, -math.inf, 0.0, 60.0], dtype=BF16).to(server.device)
    batch.check(alibi_slopes=slopes, sinks=sinks, num_splits=num_splits)
    batch.check(alibi_slopes=slopes[0], sinks=sinks, window=(300, 0), softcap=9.0, num_splits=num_splits)


@pytest.mark.parametrize(("queries", "num_splits"), [(3, 0), (70, 0), (3, 2)], ids=["decode", "prefill", "splits"])
@pytest.mark.parametrize("window", [(-1, -1), (30, 0)])
def test_left_padding_is_never_read(server, queries, num_splits, window):
    starts, ends = [0, 135, 7, 40], [90, 300, 50, 40]
    key, value = (normal(4, 300, 1, 64, dtype=BF16, device=server.device, seed=seed) for seed in (4, 5))
    for tensor, (index, start) in itertools.product((key, value), enumerate(starts)):
        tensor[index, :start] = tensor[index, ends[index] :] = math.nan
    query = normal(4, queries, 2, 64, dtype=BF16, device=server.device, std=4)
    with server.scope():
        out = flash_attn.flash_attn_with_kvcache(
            query, key, value, cache_seqlens=torch.tensor(ends).to(server.device), causal=True, window_size=window,
            cache_leftpad=torch.tensor(starts).to(server.device), num_splits=num_splits,
        )  # fmt: skip
    for index, span in enumerate(map(slice, starts, ends)):
        check_sequence(query[index], key[index, span], value[index, span], out[index], None, window=window)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("requests", "keywords"),
    [([(3, 2500)], {}), ([(70, 1300), (1, 30)], {}), ([(2, 2500)], {"window": (1100, 0)}),
     ([(1, 700), (70, 75), (2, 1)], {"num_splits": 4}), ([(1, 700)], {"num_splits": 500})],
    ids=str,
)  # fmt: skip
def test_keys_that_are_split_and_merged(server, requests, keywords):
    Batch(server, requests, kv_heads=1).check(**keywords)


@pytest.mark.memcheck
@pytest.mark.parametrize(("num_splits", "value_dim"), [(3, 8), (4, 72), (5, 40), (9, 21)])
def test_few_and_many_pieces_of_any_width_are_merged(server, num_splits, value_dim):
    Batch(server, [(1, 1200), (19, 1160)], kv_heads=1, value_dim=value_dim).check(num_splits=num_splits)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=["bf16", "fp8"])
@pytest.mark.parametrize("page", [4, 256])
def test_unused_slots_and_entries_never_matter_to_prefill(server, page, dtype):
    clean, dirty = (Batch(server, MIXED, kv_heads=1, page=page, dtype=dtype, unused=each) for each in (0.0, math.nan))
    clean.block_table.clamp_(min=0)
    dirty.block_table[dirty.block_table < 0] = 2**31 - 1
    dirty.block_table[1], dirty.seq_lens[1] = -7, 10**6  # it has no queries
    assert same_bits(dirty.attend(), clean.attend())


@pytest.mark.memcheck
def test_windows_that_start_past_the_last_key(server):
    """The last tile sees nothing, and must not make the slots after the sequence's end visible to the others."""
    Batch(server, [(230, 20)], kv_heads=1).check(causal_align="top_left", window=(30, 0))


@pytest.mark.memcheck
def test_a_window_reads_only_its_own_pages(server):
    batch = Batch(server, [(1, 700), (70, 400)], kv_heads=1, page=3)
    expected = batch.check(window=(100, 0))
    for row, first in enumerate([599, 230]):
        for cache in batch.arguments[:2]:
            cache[batch.block_table[row, first // 3].item(), : first % 3] = math.nan
        batch.block_table[row, : first // 3] = -1
    assert same_bits(batch.attend(window=(100, 0)), expected)


@pytest.mark.parametrize("num_splits", [None, 2])
def test_rows_with_no_key_and_tokens_outside_every_sequence(server, num_splits):
    batch = Batch(server, [(3, 0), (2, 0), (140, 5), (0, 0), (4, 1)], kv_heads=1)
    batch.offsets[0], batch.offsets[-1] = 2, 146
    batch.query[:2] = batch.query[146:] = math.nan
    out, lse = batch.check(out=torch.full_like(batch.query, 7), num_splits=num_splits)
    for blind in (slice(0, 140), slice(146, 149)):
        assert (out[blind] == 0).all() and lse[:, blind].isneginf().all()
    assert lse[:, 140:146].isfinite().all()


@pytest.mark.parametrize("requests", [[(0, 9), (0, 0)], [(2, 0), (1, 0)]], ids=["no queries", "no keys"])
def test_a_batch_with_nothing_to_do(server, requests):
    batch = Batch(server, requests)
    batch.query = normal(3, 4, 64, dtype=BF16, device=server.device)
    out, lse = batch.attend(out=torch.full_like(batch.query, 7))
    assert (out == 0).all() and lse.isneginf().all()


def test_more_sequences_than_the_planner_has_threads(server):
    Batch(
        server, [(index % 97 // 95 * 3, 20 + index % 7 * 40) for index in range(600)], kv_heads=1, head_dim=16
    ).check()


@pytest.mark.parametrize("num_splits", [None, 2])
def test_a_nan_in_a_query_or_a_key_spoils_only_the_rows_that_meet_it(server, num_splits):
    batch = Batch(server, [(2, 300), (20, 150)])
    batch.query[0, 1, 7] = math.nan
    batch.key_cache[batch.block_table[1, 8].item(), 12, 1, 5] = math.nan  # slot 140, which comes with query 10
    expected = torch.zeros(22, 4, 64, dtype=torch.bool)
    expected[0, 1] = expected[12:, 2:] = True
    assert torch.equal(batch.attend(num_splits=num_splits)[0].isnan().cpu(), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("head_dim", [64, 512])
def test_peaked_scores_and_scores_far_from_zero(server, dtype, num_splits, head_dim):
    batch = Batch(server, [(1, 400), (40, 300)], kv_heads=1, dtype=dtype, std=16, head_dim=head_dim)
    batch.check(num_splits=num_splits)
    batch.query[..., 0] = 1
    for keys in (batch.key_cache, *batch.keys):
        keys[..., 0] = -30000
    batch.check(num_splits=num_splits)


@pytest.mark.parametrize("head_dim", [64, 512])
def test_more_fp16_keys_than_one_sum_takes(server, head_dim):
    batch = Batch(server, [(2, 16500)], kv_heads=1, dtype=FP16, page=256, std=0.25, head_dim=head_dim)
    for values in (batch.value_cache, *batch.values):
        values += 4  # so that a sum which truncates falls behind
    batch.check(num_splits=1)


def test_more_fp8_keys_than_one_sum_takes(server):
    Batch(server, [(2, 33000)], kv_heads=1, dtype=E4M3, page=256).check(num_splits=1)


@pytest.mark.parametrize("seed", range(8))
def test_random_mixed_batches(server, seed):
    pick = random.Random(seed).choice
    requests = [(pick([0, 1, 1, 4, 31, 65]), pick([0, 1, 63, 128, 129, 517])) for _ in range(pick([1, 3, 5]))]
    dtype = pick([BF16, FP16])
    batch = Batch(
        server, [*requests, (1, 40)], group=pick([1, 4, 5]), kv_heads=pick([1, 3]), page=pick([1, 5, 16, 200]),
        head_dim=pick([24, 64, 128, 136]), dtype=pick([dtype, dtype, *FP8[:2]]), query_dtype=dtype,
    )  # fmt: skip
    keywords = {"num_splits": pick([None, None, 1, 7]), "window": pick([None, (100, 0)])}
    batch.check(sinks=pick([None, batch.query[0, :, 0]]), **keywords)
