"""What only a real GPU can show of the calls on a cache: graphs, large caches and long sums."""

import pytest
import torch
from caches import GPU_READERS, Batch, Paged, Server, check_paged, check_sequence, normal, same_bits

import attnmux

pytestmark = pytest.mark.gpu


@pytest.fixture(params=GPU_READERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@pytest.mark.parametrize("backend", [None, "math"])
def test_a_captured_step_follows_the_lengths_the_offsets_and_the_table(backend):
    cache = Paged("cuda", [1500, 300, 20])
    table, query = cache.block_table.clone(), normal(300, 8, 64, dtype=torch.bfloat16, device="cuda")
    offsets = torch.tensor([0, 1, 2, 3], dtype=torch.int32, device="cuda")

    def step():
        return attnmux.paged_attention(query, *cache.arguments, cu_seqlens_q=offsets, backend=backend)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for order, lengths, ends in [([2, 0, 1], [20, 1499, 7], [1, 290, 294]), ([1, 2, 0], [300, 0, 900], [3, 4, 5])]:
        cache.block_table.copy_(table[order])
        cache.seq_lens.copy_(torch.tensor(lengths))
        offsets[1:] = torch.tensor(ends)
        graph.replay()
        for source, length, span in zip(order, lengths, map(slice, [0, *ends], ends), strict=False):
            check_sequence(query[span], cache.keys[source][:length], cache.values[source][:length], out[span], None)


def test_a_captured_decode_is_cut_anew_at_each_replay(server):
    cache = Paged("cuda", [5000, 3000, 700])
    query = normal(3, 1, 8, 64, dtype=torch.bfloat16, device="cuda", std=4)
    server.attend(query, *cache.arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = server.attend(query, *cache.arguments)
    for lengths in ([5000, 3000, 700], [5000, 3000, 700], [4999, 0, 1], [1, 2900, 650]):
        cache.seq_lens.copy_(torch.tensor(lengths))
        out.fill_(torch.nan)
        graph.replay()
        for index, length in enumerate(lengths):
            check_sequence(query[index], cache.keys[index][:length], cache.values[index][:length], out[index], None)


def test_a_page_past_four_gigabytes(server):
    key_cache = torch.empty(65537, 16, 32, 64, dtype=torch.bfloat16, device="cuda")
    query, key = normal(2, 1, 3, 32, 64, dtype=torch.bfloat16, device="cuda")
    table, lengths = torch.tensor([[65536]], device="cuda"), torch.tensor([0], device="cuda")
    attnmux.append_kv(key, key, key_cache, key_cache, table, lengths)
    assert torch.equal(key_cache[65536, :3], key[0])
    out = server.attend(query, key_cache, key_cache, table, lengths + 3)
    check_sequence(query[0], key[0], key[0], out[0], None)


@pytest.mark.parametrize("num_splits", [None, 1])
def test_values_of_one_give_one_over_a_long_sequence(server, num_splits):
    key = normal(1, 70001, 1, 64, dtype=torch.float16, device="cuda")
    lengths = torch.tensor([70001], device="cuda")
    out = server.attend(
        key[:, :16].expand(1, 16, 4, 64), key, torch.ones_like(key), None, lengths, num_splits=num_splits
    )
    assert (out == 1).all()


@pytest.mark.parametrize("kv_heads", [1, 8, 300])
def test_more_sequences_or_heads_than_the_gpu_has_places(server, kv_heads):
    lengths = [(index * 7919) % 900 for index in range(1, 2 + 70 // kv_heads)] + [2000]
    query = normal(len(lengths), 1, 2 * kv_heads, 32, dtype=torch.bfloat16, device="cuda", std=4)
    check_paged(server, query, Paged("cuda", lengths, kv_heads=kv_heads, head_dim=32))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("batch", "keys"), [(1, 9000), (3, 2049), (16, 1100), (31, 700), (37, 700), (64, 300)])
def test_equal_lengths_however_they_are_shared_out(server, batch, keys, head_dim):
    shapes = [(batch, 1, 32, head_dim), *[(batch, keys, 8, head_dim)] * 2]
    query, key, value = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    paged = server.attend(query, key, value, None, torch.full((batch,), keys, device="cuda"))
    with attnmux.record() as calls:
        views = (each.transpose(1, 2) for each in (query, key, value))
        dense = attnmux.scaled_dot_product_attention(*views, enable_gqa=True).transpose(1, 2)
    assert calls == {"ck" if torch.version.hip else "cuda": 1}
    for index in {0, batch // 2, batch - 1}:
        for out in (paged, dense):
            check_sequence(query[index], key[index], value[index], out[index], None)


@pytest.mark.parametrize("head_dim", [48, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("tokens", "group"), [(1, 9), (1, 16), (3, 7), (1, 33), (8, 8), (1, 71), (16, 8), (13, 10)])
def test_many_rows_for_each_kv_head(server, tokens, group, dtype, head_dim):
    cache = Paged("cuda", [tokens, 17, 700, 2049, 81], head_dim=head_dim, dtype=dtype)
    query = normal(5, tokens, 2 * group, head_dim, dtype=torch.bfloat16, device="cuda", std=4)
    for keywords in ({}, {"window": (100, 0), "sinks": query[0, 0, :, 0]}, {"num_splits": 3}):
        check_paged(server, query, cache, **keywords)


def test_splits_give_many_rows_the_same_bits_in_a_packed_batch(server):
    cache = Paged("cuda", [700, 2049], head_dim=128)
    query = normal(2, 4, 16, 128, dtype=torch.bfloat16, device="cuda", std=4)
    offsets = torch.tensor([0, 4, 8], device="cuda")
    packed = server.attend(query.flatten(0, 1), *cache.arguments, cu_seqlens_q=offsets, num_splits=3)
    assert torch.equal(packed, server.attend(query, *cache.arguments, num_splits=3).flatten(0, 1))


def test_a_mixed_batch_is_served_by_the_backend_that_explain_names():
    cache, offsets = Paged("cuda", [700, 2500, 40], head_dim=128), [0, 1, 2049, 2053]
    query = normal(2053, 8, 128, dtype=torch.bfloat16, device="cuda", std=4)
    keywords = {"cu_seqlens_q": torch.tensor(offsets, device="cuda"), "return_lse": True}
    explanation = attnmux.explain_paged(query, *cache.arguments, **keywords)
    with attnmux.record() as calls:
        out, lse = attnmux.paged_attention(query, *cache.arguments, **keywords)
    assert calls == {explanation.backend: 1} and explanation.backend != "math"
    for index, span in enumerate(map(slice, offsets, offsets[1:])):
        check_sequence(query[span], cache.keys[index], cache.values[index], out[span], lse[:, span])


@pytest.mark.parametrize(
    ("cache", "group"),
    [({"head_dim": 64}, 8), ({"head_dim": 128}, 4), ({"head_dim": 256}, 2),
     ({"head_dim": 128, "dtype": torch.float8_e4m3fn}, 4),
     ({"head_dim": 576, "value_dim": 512, "kv_heads": 1, "latent": True, "page": 64}, 16)],
    ids=str,
)  # fmt: skip
def test_more_tiles_than_the_gpu_has_blocks(server, cache, group):
    requests = [(1, 300 + 97 * index) for index in range(30)] + [(2100, 3000), (0, 0), (400, 400), (37, 5000)]
    batch = Batch(server, requests, group=group, **cache)
    results = batch.check()
    assert same_bits(batch.attend(), results)  # although the blocks draw their tiles in another order


@pytest.mark.parametrize("page", [8, 32, 48, 128])
@pytest.mark.parametrize(("head_dim", "latent"), [(80, False), (192, False), (320, False), (320, True), (576, True)])
def test_whole_blocks_on_pages_that_warps_share_or_divide(server, head_dim, latent, page):
    widths = {"head_dim": head_dim, "value_dim": min(head_dim, 512), "latent": latent}
    Batch(server, [(1, 900), (70, 400)], kv_heads=1, page=page, **widths).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize("latent", [True, False], ids=["latent", "separate"])
def test_wide_tiles_of_odd_and_even_steps_follow_each_other(server, latent, dtype):
    requests = [(1, 1 + index * 37 % 200) for index in range(420)]
    wide = {"head_dim": 576, "value_dim": 512, "kv_heads": 1, "latent": latent, "dtype": dtype}
    Batch(server, requests, group=2, std=8, **wide).check(num_splits=1)


def test_split_calls_that_share_the_gpu_do_not_wait_for_each_other(server):
    batch = Batch(server, [(70, 9000), (3, 20000), (130, 2500)], group=4, head_dim=128)
    expected, streams = batch.check(), [torch.cuda.Stream(priority=-index) for index in range(3)]
    torch.cuda.synchronize()
    results = []
    for stream in streams * 20:
        with torch.cuda.stream(stream):
            results.append(batch.attend())
    torch.cuda.synchronize()
    assert all(same_bits(each, expected) for each in results)


@pytest.mark.parametrize("keywords", [{}, {"num_splits": 2}, {"window": (200, 0)}, {"tree_mask": True}], ids=str)
def test_a_captured_prefill_is_planned_anew_at_each_replay(server, keywords):
    batch = Batch(server, [(100, 4000), (100, 700), (100, 300)], group=4, head_dim=128)
    if "tree_mask" in keywords:
        keywords = {"tree_mask": normal(300, 300, dtype=torch.float32, device="cuda") > 0}
    batch.attend(**keywords)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = batch.attend(**keywords)
    keys, values = batch.keys, batch.values
    for lengths, ends in [([4000, 0, 1], [1, 1, 2]), ([299, 700, 0], [299, 300, 300]), ([3999, 650, 300], [5, 5, 290])]:
        batch.seq_lens.copy_(torch.tensor(lengths))
        batch.offsets[1:] = torch.tensor(ends)
        batch.keys, batch.values = (
            [rows[:n] for rows, n in zip(each, lengths, strict=True)] for each in (keys, values)
        )
        captured[0].fill_(torch.nan)
        graph.replay()
        assert same_bits(captured, batch.check(**keywords))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("num_splits", [None, 1])
def test_a_chunk_on_more_fp16_keys_than_one_sum_takes(server, head_dim, num_splits):
    batch = Batch(server, [(150, 40000), (1, 16385), (3, 900)], dtype=torch.float16, head_dim=head_dim, std=0.25)
    for values in (batch.value_cache, *batch.values):
        values += 4  # so that a sum which truncates falls behind
    batch.check(num_splits=num_splits)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_sums_that_outgrow_a_maximum_which_no_score_moves(server, head_dim):
    batch = Batch(server, [(70, 9088)], kv_heads=1, head_dim=head_dim, page=128, std=0.1)
    batch.query[..., 0], batch.keys[0][..., 0] = head_dim**0.5, 0
    batch.keys[0][-128:, :, 0] = -5  # the first keys that a tile meets
    batch.key_cache[batch.block_table[0, :71].long()] = batch.keys[0].unflatten(0, (71, 128))
    batch.check(num_splits=1)


def test_a_prefill_page_past_four_gigabytes(server):
    cache = torch.empty(65537, 16, 32, 64, dtype=torch.bfloat16, device="cuda")
    query, key = normal(2, 16, 32, 64, dtype=torch.bfloat16, device="cuda")
    attnmux.write_kv(key, None, cache, None, torch.arange(16, device="cuda") + 65536 * 16)
    table, lengths = torch.tensor([[65536]], device="cuda"), torch.tensor([16], device="cuda")
    check_sequence(query, key, key, server.attend(query[None], cache, cache, table, lengths, num_splits=1)[0], None)
