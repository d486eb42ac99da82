"""What `num_splits` promises of our kernels' bits. tests/rocm runs the same functions under emulation."""

import itertools

import pytest
import torch
from caches import GPU_READERS, Batch, Server, same_bits

FP16 = torch.float16
CASES = {
    "plain": ({}, {}),
    "d128": ({"head_dim": 128, "group": 3, "std": 16}, {}),
    "window": ({}, {"window": (150, 0)}),
    "fp8, capped": ({"dtype": torch.float8_e4m3fn}, {"k_scale": 0.7, "v_scale": 1.3, "softcap": 30.0}),
    "ALiBi, sinks": ({"dtype": FP16}, {"alibi_slopes": [0.01, 0.2], "sinks": [1.0, 9.0]}),
    "latent": ({"head_dim": 576, "value_dim": 512, "latent": True, "group": 1}, {}),
}
in_each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(params=GPU_READERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


def prepared(server, requests, case):
    cache, keywords = CASES[case]
    tensors = {name: torch.tensor(each).to(server.device) for name, each in keywords.items() if isinstance(each, list)}
    return Batch(server, requests, kv_heads=1, **cache), keywords | tensors


def alone(batch, index, tokens, length, **keywords):
    """Some of a sequence's tokens, unpacked and with the narrowest table, when it has `length` keys."""
    table = batch.block_table[index : index + 1, : -(-length // batch.key_cache.shape[1])]
    out, lse = batch.server.attend(
        batch.query[None, tokens], *batch.arguments[:2], table, batch.seq_lens.new_tensor([length]),
        return_lse=True, **keywords,
    )  # fmt: skip
    return out[0], lse[0]


def check_batch_invariance(batch, **keywords):
    out, lse = batch.check(**keywords)
    for index, span in enumerate(itertools.starmap(slice, itertools.pairwise(batch.offsets.tolist()))):
        assert same_bits(alone(batch, index, span, len(batch.keys[index]), **keywords), (out[span], lse[:, span])), (
            index
        )


def check_chunk_invariance(batch, cuts, **keywords):
    out, lse = batch.check(num_splits=1, **keywords)
    earlier = len(batch.keys[0]) - len(out)
    for span in itertools.starmap(slice, itertools.pairwise([0, *cuts, len(out)])):
        chunk = alone(batch, 0, span, earlier + span.stop, num_splits=1, **keywords)
        assert same_bits(chunk, (out[span], lse[:, span])), span


@in_each_case
@pytest.mark.parametrize("num_splits", [1, 3])
def test_a_sequence_has_the_same_bits_alone_and_in_a_batch(server, case, num_splits):
    batch, keywords = prepared(server, [(1, 400), (70, 200), (3, 40)], case)
    check_batch_invariance(batch, num_splits=num_splits, **keywords)


@in_each_case
def test_a_token_has_the_same_bits_in_any_chunk_and_as_a_decode_step(server, case):
    batch, keywords = prepared(server, [(140, 330)], case)
    check_chunk_invariance(batch, [1, 65, 66, 67, 139], **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{}, {"window": (16300, 0)}, {"window": (200, 0)}], ids=str)
def test_chunks_on_either_side_of_where_fp16_sums_get_long(server, keywords):
    batch = Batch(server, [(12, 16390)], kv_heads=1, group=1, dtype=FP16, page=2, std=1)
    check_chunk_invariance(batch, [6, 11], **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpu", "gpu-hopper"])
@pytest.mark.parametrize("keywords", [{}, {"window": (17000, 0)}], ids=str)
@pytest.mark.parametrize("dtype", [FP16, torch.bfloat16], ids=["fp16", "bf16"])
def test_invariance_at_an_engines_sizes(monkeypatch, name, keywords, dtype):
    server, cache = Server.named(name, monkeypatch), {"head_dim": 128, "group": 4, "dtype": dtype, "std": 1}
    check_chunk_invariance(Batch(server, [(700, 33100)], **cache), [1, 300, 368, 369, 699], **keywords)
    batch = Batch(server, [(1, 900), (600, 20000), (1, 16384), (5, 33000)], **cache)
    for num_splits in (1, 4):
        check_batch_invariance(batch, num_splits=num_splits, **keywords)
