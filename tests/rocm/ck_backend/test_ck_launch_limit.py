"""HIP refuses a launch of 2^32 threads, so the planner must keep such calls from `ck`.

No call that large fits a test. So each is launched at a modest size, not run, and the limit lowered to what it took.
"""

import math

import pytest
import torch

import attnmux
from attnmux.backends import _registry
from attnmux.backends._interface import Call
from attnmux.backends._native import serving
from attnmux.compat import vllm
from attnmux.dispatch.planning import describe, grids
from tests import emulator


@pytest.fixture
def threads(gpu, monkeypatch):
    """Gives the threads of the largest launch that a call makes."""
    monkeypatch.setattr(emulator.Kernel, "run", lambda self, grid, block, *_, **__: math.prod((*grid, *block)))

    def count(call):
        gpu.launches.clear()
        with attnmux.backends.sdpa_kernel("ck"):
            call()
        return max(gpu.launches, default=0)

    return count


def lower_limit(monkeypatch, limit):
    monkeypatch.setattr(grids, "MOST_THREADS", limit)
    monkeypatch.setattr(describe, "_LARGE_MASK", limit // 2)
    _registry.forget_choices()


def zeros(*shape, **options):
    return torch.zeros(shape, dtype=torch.bfloat16, **options)


def train(heads, queries, keys, head_dim=64, **arguments):
    tensors = (zeros(1, heads, length, head_dim, requires_grad=True) for length in (queries, keys, keys))
    attnmux.scaled_dot_product_attention(*tensors, **arguments).sum().backward()


def train_packed(sequences):
    offsets = torch.arange(sequences + 1, dtype=torch.int32)
    tensors = (zeros(sequences, 2, 64, requires_grad=True) for _ in range(3))
    attnmux.varlen_attention(*tensors, offsets, offsets, 1, 1).sum().backward()


def decode(sequences, queries, group, keys=16):
    cache, lengths = zeros(sequences, keys, 2, 64), torch.full((sequences,), keys)
    attnmux.paged_attention(zeros(sequences, queries, 2 * group, 64), cache, cache, None, lengths)


def decode_in_partitions(partitions, sequences=4):
    keys, sums = partitions * 512, torch.zeros(2, sequences, 2, partitions)
    vllm.paged_attention_v2(
        zeros(sequences, 2, 64), *sums, zeros(sequences, 2, partitions, 64), zeros(sequences, 2, 64),
        zeros(1, 2, 8, 16, 8), zeros(1, 2, 64, 16), 2, 1.0, torch.zeros(sequences, keys // 16, dtype=torch.int32),
        torch.full((sequences,), keys), 16, keys, None, "auto", 1.0, 1.0,
    )  # fmt: skip


CALLS = {
    **{f"many-heads-{dim}": lambda dim=dim: train(64, 2, 2, dim) for dim in (64, 128, 256)},
    **{f"many-queries-{dim}": lambda dim=dim: train(1, 2049, 2, dim) for dim in (64, 128, 256)},
    **{f"many-keys-{dim}": lambda dim=dim: train(1, 2, 2049, dim) for dim in (64, 128, 256)},
    "mask": lambda: train(1, 4097, 4096, attn_mask=torch.ones(4097, 4096, dtype=torch.bool)),
    "mask-gradient": lambda: train(1, 2049, 2049, attn_mask=zeros(2049, 2049, requires_grad=True)),
    "short-sequences": lambda: train_packed(100),
    "dense-decode": lambda: attnmux.scaled_dot_product_attention(zeros(1, 64, 3, 64), *[zeros(1, 64, 256, 64)] * 2),
    "many-sequences": lambda: decode(100, 1, 1),
    "many-rows": lambda: decode(20, 16, 8),
    "partitions": lambda: decode_in_partitions(50),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_would_reach_the_limit_is_refused(threads, monkeypatch, name):
    taken = threads(CALLS[name])
    lower_limit(monkeypatch, taken)
    with pytest.raises(attnmux.NoBackendError, match=r"ck: may need 2\^32 threads"):
        threads(CALLS[name])
    lower_limit(monkeypatch, 64 * taken)  # and the bound is not far too high
    assert threads(CALLS[name]) == taken


on_one_target = pytest.mark.parametrize("architecture", ["gfx942"])


@on_one_target
@pytest.mark.parametrize(
    ("call", "small", "large"),
    [
        (lambda length: train(1, length, 2), 20, 2000),
        (lambda length: decode(16, length, 4), 1, 16),
        (lambda length: decode_in_partitions(length), 2, 50),
    ],
    ids=["dense", "paged", "vllm"],
)
def test_the_plan_of_a_shorter_call_is_not_taken(threads, monkeypatch, call, small, large):
    lower_limit(monkeypatch, 2**14)
    assert threads(lambda: call(small)) > 0
    with pytest.raises(attnmux.NoBackendError, match=r"ck: may need 2\^32 threads"):
        threads(lambda: call(large))


def append(tokens):
    new, caches = zeros(2, tokens // 2, 1, 8), zeros(2, 2, 32, 1, 8)
    attnmux.append_kv(new, new, *caches, None, torch.zeros(2, dtype=torch.int32))


def write(tokens):
    attnmux.write_kv(zeros(tokens, 1, 8), zeros(tokens, 1, 8), *zeros(2, 2, 32, 1, 8), torch.arange(tokens))


def rotate(tokens):
    vllm.rotary_embedding(torch.arange(tokens), zeros(tokens, 8), None, 8, zeros(64, 8), True)


@on_one_target
@pytest.mark.filterwarnings("ignore:.*math")
@pytest.mark.parametrize("call", [append, write, rotate])
def test_a_write_that_would_reach_the_limit_is_left_to_math(threads, monkeypatch, call):
    lower_limit(monkeypatch, threads(lambda: call(40)))
    assert threads(lambda: call(38)) > 0
    assert threads(lambda: call(40)) == 0


@on_one_target
def test_the_longest_merge_that_a_kernel_takes_is_below_the_limit(threads):
    rows = 2**10
    outputs, lses = zeros(2, 1, 1, rows, 8, requires_grad=True), torch.zeros(2, 1, 1, rows)
    per_row = threads(lambda: attnmux.merge_attn_states([*outputs], [*lses])[0].sum().backward()) // rows
    longest = 2**32 // per_row - 256 // per_row
    assert serving.merging_ops([zeros(8).expand(1, 1, longest, 8)]) is not None
    assert serving.merging_ops([zeros(8).expand(1, 1, longest + 1, 8)]) is None


@on_one_target
def test_the_real_limit_and_the_librarys_own_check(threads, ck_backend):
    def explain(heads):
        return attnmux.explain(*[zeros(1).expand(1, heads, 2, 1)] * 3)

    assert "ck" not in explain(2**20).refusals
    assert explain(2**24).refusals["ck"] == ["may need 2^32 threads in one launch, which HIP does not allow"]
    query = zeros(8).expand(1, 2**24, 1, 8)
    with pytest.raises(ValueError, match=r"needs 2\^32 threads or more in one launch"):
        threads(lambda: ck_backend._forward(query, query, query, zeros(1, 2**24, 1, 8), None, 1.0, Call(1.0, 8).band))
