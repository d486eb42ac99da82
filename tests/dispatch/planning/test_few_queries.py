"""Which kernels serve a dense or packed call with few queries, on a GPU of 132 multiprocessors."""

import itertools
import random

import pytest
import torch
from stand_ins import stub_libraries

from attnmux.backends import _device
from attnmux.dispatch.inputs.arguments import Scalars, parse_options
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.dispatch.planning import plan
from attnmux.dispatch.planning.describe import Request
from attnmux.problem import Extras

FORWARD, DECODE, MASKED, PACKED, SPLIT = "Hopper", "DenseDecode", "MaskedDecode", "PackedDecode", "SplitForward"
MASKED_SPLIT = "MaskedSplitForward"
BOTTOM_RIGHT = {"is_causal": True, "causal_align": "bottom_right"}


@pytest.fixture(autouse=True)
def h100(pretend, monkeypatch):
    stub_libraries(pretend, monkeypatch)
    monkeypatch.setattr(_device, "multiprocessors", lambda device: 132)


def request(batch, heads, kv_heads, queries, keys, *, dim=128, mask=False, packed=False, needs_grad=False, **scalars):
    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, device="meta", dtype=dtype)

    offsets = meta(batch + 1, dtype=torch.int32) if packed else None
    query, key = (
        meta(length, count, dim) if packed else meta(batch, count, length, dim)
        for count, length in ((heads, queries), (kv_heads, keys))
    )
    extras = Extras(meta(keys, dtype=torch.bool) if mask else None, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    return Request(query, key, key, extras, parse_options(Scalars(enable_gqa=True, **scalars)), needs_grad)


@pytest.mark.parametrize(
    ("sizes", "keywords", "kernels"),
    [
        ((16, 32, 8, 1, 4096), {"mask": True}, MASKED),
        ((16, 32, 32, 16, 5), {"mask": True}, MASKED),
        ((16, 32, 32, 17, 2047), {"mask": True}, FORWARD),
        ((4, 24, 4, 4, 256), {"mask": True}, MASKED),  # 24 rows for each key
        ((4, 28, 4, 10, 256), {"mask": True}, FORWARD),
        ((4, 20, 4, 5, 512), {}, FORWARD),  # 25 rows
        ((4, 20, 4, 5, 513), {}, DECODE),
        ((4, 28, 4, 10, 513), {"mask": True}, MASKED),
        ((5, 28, 4, 10, 256), {"mask": True}, MASKED),  # 140 tiles
        ((16, 32, 8, 1, 5), {}, DECODE),
        ((16, 32, 32, 1, 80), {}, FORWARD),
        ((16, 32, 32, 1, 81), {}, DECODE),
        ((1, 8, 8, 17, 2**15), {}, DECODE),
        ((1, 1, 1, 64, 2**20), {}, DECODE),
        ((1, 1, 1, 64, 2047), {}, FORWARD),
        ((1, 1, 1, 64, 2**20), {"needs_grad": True}, FORWARD),
        ((1, 8, 8, 129, 2**15), {}, SPLIT),
        ((1, 8, 8, 1024, 2**15), BOTTOM_RIGHT, SPLIT),  # 64 tiles
        ((1, 8, 8, 1025, 2**15), BOTTOM_RIGHT, FORWARD),
        ((1, 8, 8, 256, 2048), {}, SPLIT),  # 16 tiles
        ((1, 8, 8, 257, 5119), {}, FORWARD),
        ((1, 8, 8, 257, 5120), {}, SPLIT),
        ((1, 8, 8, 264, 2**15), {"mask": True}, MASKED),  # 16 rows for each multiprocessor
        ((1, 8, 8, 265, 2**15), {"mask": True}, FORWARD),
        ((8, 32, 8, 64, 2**15), {}, SPLIT),  # a quarter of the tiles
        ((8, 32, 32, 64, 2**15), {}, FORWARD),
        ((1, 8, 8, 200, 2**15), {"is_causal": True}, FORWARD),  # which sees 200 keys
        ((1, 8, 8, 200, 2**15), BOTTOM_RIGHT | {"window": (1023, 0)}, FORWARD),
        ((64, 8, 8, 1, 1024), {"dim": 512}, SPLIT),
        ((64, 8, 8, 1, 1023), {"dim": 512}, FORWARD),
        ((64, 8, 2, 63, 256), {"dim": 512}, SPLIT),
        ((64, 8, 2, 64, 256), {"dim": 512}, FORWARD),
        ((64, 8, 8, 4096, 4096), {"dim": 264}, SPLIT),
        ((1, 8, 8, 1, 2048), {"dim": 512, "mask": True}, MASKED_SPLIT),
        ((1, 8, 8, 1, 2047), {"dim": 512, "mask": True}, FORWARD),
        ((11, 16, 2, 8, 2**15), {"dim": 320, "mask": True}, MASKED_SPLIT),  # 22 tiles of 64 rows
        ((11, 16, 2, 9, 2**15), {"dim": 320, "mask": True}, FORWARD),
        ((12, 16, 2, 1, 2**15), {"dim": 320, "mask": True}, FORWARD),
        ((64, 32, 8, 64, 64 * 256), {"packed": True}, PACKED),
        ((64, 32, 8, 64, 64 * 255), {"packed": True}, FORWARD),
        ((64, 32, 8, 64 * 5, 64 * 2048), {"packed": True}, SPLIT),
        ((64, 32, 8, 64 * 65, 64 * 2048), {"packed": True}, FORWARD),
    ],
    ids=str,
)
def test_the_kernels_that_serve(sizes, keywords, kernels):
    assert type(plan.plan_for(request(*sizes, **keywords)).choice.kernels).__name__ == kernels


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"mask": True},
        {"packed": True},
        {"dim": 512},
        {"dim": 512, "mask": True},
        {"is_causal": True},
        {"window": (100, None), "causal_align": "bottom_right"},
    ],
    ids=str,
)
@pytest.mark.parametrize("heads", [4, 7])
def test_a_plan_that_is_found_has_the_kernels_of_one_made_anew(keywords, heads):
    queries = [1, 9, 10, 16, 17, 32, 33, 63, 64, 101, 102, 264, 265, 1024, 1025, 2047, 2048, 2049]
    keys = [80, 81, 101, 102, 255, 256, 257, 511, 512, 1023, 1024, 2047, 2048, 4095, 4096]
    pairs = list(itertools.product(queries, keys))
    for lengths in random.Random(0).sample(pairs, len(pairs)):
        asked = request(2, heads, 1, *lengths, **keywords)
        assert plan.plan_for(asked) == plan.make_plan(asked, check_tensors(*asked[:5])), lengths


def test_a_plan_for_tiny_heads_ends_at_their_length():
    for lengths in [(16, 16), (16, 17), (17, 16), (3, 5), (40, 9)]:
        asked = request(256, 8, 8, *lengths, dim=64)
        assert plan.plan_for(asked) == plan.make_plan(asked, check_tensors(*asked[:5])), lengths
