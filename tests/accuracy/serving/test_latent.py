"""MLA: keys of 576 columns, whose first 512 are the values. tests/rocm runs the same functions under emulation."""

import pytest
import torch
from caches import FP8, READERS, Batch, Paged, Server, check_paged, check_sequence, normal, relaid

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
MLA = {"head_dim": 576, "value_dim": 512, "kv_heads": 1}


@pytest.fixture(params=READERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@pytest.mark.memcheck
@pytest.mark.parametrize("latent", [True, False], ids=["latent", "separate"])
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (16, 3), (16, 4), (128, 1), (128, 2)])
def test_mla_decoding(server, heads, queries, dtype, latent):
    cache = Paged(server.device, [150, 0, 5] if heads == 16 else [150], page=64, dtype=dtype, latent=latent, **MLA)
    query = normal(len(cache.keys), queries, heads, 576, dtype=BF16, device=server.device, std=2)
    scales = {"k_scale": 0.5, "v_scale": 0.5} if dtype == E4M3 else {}
    check_paged(server, query, cache, scale=192**-0.5, **scales)


@pytest.mark.parametrize(
    ("requests", "dtype", "keywords"),
    [([(1, 1100)], BF16, {}), ([(1, 200), (0, 9), (5, 70)], FP16, {"num_splits": 3}),
     ([(2, 200), (4, 2)], BF16, {"window": (50, 0), "softcap": 9.0}), ([(2, 70)], FP8[3], {"v_scale": 3.0})],
    ids=str,
)  # fmt: skip
def test_mla_in_a_packed_batch(server, requests, dtype, keywords):
    batch = Batch(server, requests, group=16, dtype=dtype, latent=True, **MLA)
    batch.check(sinks=batch.query[0, :, 0], **keywords)


@pytest.mark.parametrize(("head_dim", "value_dim"), [(512, 512), (320, 256), (192, 128)])
def test_other_values_that_are_views_of_their_keys(server, head_dim, value_dim):
    Batch(server, [(1, 100), (3, 40)], group=8, head_dim=head_dim, value_dim=value_dim, latent=True).check()


def test_values_in_the_last_columns_are_not_taken_for_the_first(server):
    batch = Batch(server, [(1, 70)], group=16, **MLA)
    batch.value_cache, batch.values = batch.key_cache[..., 64:], [batch.keys[0][..., 64:]]
    batch.check()


@pytest.mark.parametrize("layout", ["gaps", "misaligned"])
def test_a_latent_cache_with_other_strides(server, layout):
    batch = Batch(server, [(2, 70)], group=16, latent=True, **MLA)
    batch.key_cache = relaid(batch.key_cache, layout)
    batch.value_cache = batch.key_cache[..., :512]
    batch.check()


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=["bf16", "fp8"])
def test_sparse_mla_is_a_table_of_tokens_for_each_query(server, dtype):
    tokens, counts = normal(300, 1, 576, dtype=dtype, device="cpu"), [96, 96, 37]
    table = normal(3, 300, dtype=torch.float32, device="cpu").argsort()[:, :96].int()
    table[2, 37:] = -1
    query, cache = normal(3, 1, 32, 576, dtype=BF16, device=server.device, std=2), tokens[:, None].to(server.device)
    indices = table.to(server.device), torch.tensor(counts).to(server.device)
    out, lse = server.attend(query, cache, cache[..., :512], *indices, return_lse=True)
    for index, count in enumerate(counts):
        chosen = tokens.float()[table[index, :count]].to(server.device)
        check_sequence(query[index], chosen, chosen[..., :512], out[index], lse[index])
