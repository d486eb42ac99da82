from dataclasses import replace

import pytest
import torch

from attnmux.cli._bench import cells
from attnmux.cli._bench.cells import Cell
from attnmux.cli._bench.workload import Workload, dense_mask, sequence_lengths

CPU = torch.device("cpu")


def test_the_suites_hold_their_rows():
    rows = {suite: sum(len(cell.passes) for cell in cells.select([suite])) for suite in cells.GPU_SUITES}
    assert rows == {"dense": 36, "models": 30, "decode": 7}
    assert len({cell.name for cell in cells.CELLS}) == len(cells.CELLS)
    assert cells.select(["d128-causal-4k"])[0].describe() == "B4, H16, S4096, d128, causal"


def test_patterns_add_up_in_the_tables_order_without_repeats():
    chosen = cells.select(["llama", "d64-*-1k", "d64-full-1k", "host-t*"])
    assert [cell.name for cell in chosen] == ["d64-full-1k", "d64-causal-1k", "llama", "host-tiny"]


def test_tensors_are_stored_as_models_have_them():
    work = Workload.create(Cell("cell", "cpu", 2, 4, 5, 8, kv_heads=2, keys=7, value_dim=16), CPU)
    tensors = (work.query, work.key, work.value, work.grad_out)
    assert [tuple(tensor.shape) for tensor in tensors] == [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 16), (2, 4, 5, 16)]
    assert all(tensor.transpose(1, 2).is_contiguous() for tensor in tensors)
    assert work.cache_bytes() == 2 * 2 * 7 * (8 + 16) * 4


@pytest.mark.parametrize(
    ("features", "scores_per_head"),
    [
        ({}, 2 * 64),
        ({"causal": True}, 2 * 36),
        ({"causal": True, "window": 2}, 2 * (1 + 2 + 6 * 3)),
        ({"mask": "key padding"}, 8 * (2 + 8)),
        ({"mask": "left padding"}, 3 + 36),
        ({"bias": True}, 2 * 64),
    ],
)
def test_flops_count_only_unmasked_scores(features, scores_per_head):
    work = Workload.create(Cell("cell", "cpu", 2, 3, 8, 16, value_dim=4, **features), CPU)
    assert work.flops("forward") == 2 * (16 + 4) * 3 * scores_per_head
    assert work.flops("backward") == 2.5 * work.flops("forward")


def test_masks_have_their_stated_shapes_and_contents():
    cell = Cell("cell", "cpu", 4, 2, 100, 8)
    keys, left, documents = (
        dense_mask(replace(cell, mask=kind), CPU) for kind in ("key padding", "left padding", "documents")
    )
    assert (keys.shape, left.shape, documents.shape) == ((4, 1, 1, 100), (4, 1, 100, 100), (1, 1, 100, 100))
    assert keys.sum(-1).flatten().tolist() == [25, 50, 75, 100]
    assert torch.equal(left[:, :, -1:], keys.flip(-1))
    assert (documents[0, 0].sum(-1) == 1).nonzero().flatten().tolist() == [0, 4, 20, 23, 50, 56, 81]


def test_packed_lengths_fill_the_tokens_and_set_the_flops():
    for cell in cells.select(["varlen-*"]):
        lengths = sequence_lengths(cell)
        assert sum(lengths) == 32768 and cell.lengths[0] <= min(lengths[:-1]) < max(lengths) <= cell.lengths[1]
    work = Workload.create(Cell("cell", "cpu", 1, 3, 10, 16, causal=True, lengths=(4, 4)), CPU)
    assert work.packed_arguments()[3].tolist() == [0, 4, 8, 10]
    assert work.flops("forward") == 4 * 16 * 3 * (10 + 10 + 3) == 4 * 16 * 3 * dense_mask(work.cell, CPU).sum()


@pytest.mark.parametrize(
    ("pattern", "query", "seen"),
    [
        ("prefix", 5, 1024),
        ("prefix", 3000, 3001),
        ("sinks", 3000, 1024 + 4),
        ("near2d", 20 * 128 + 64, 13 * 13),
        ("near2d", 0, 7 * 7),
        ("near3d", 2 * 1024 + 16 * 32 + 16, 11 * 11 * 4),
        ("diffusion", 40, 16 + 32),
        ("diffusion", 2048 + 40, 48),
    ],
)
def test_a_pattern_shows_a_query_its_keys(pattern, query, seen):
    (cell,) = cells.select([f"mask-{pattern}-8k"])
    mask = dense_mask(replace(cell, queries=4096, keys=4096), torch.device("cpu"))
    assert mask.shape == (1, 1, 4096, 4096)
    assert mask[0, 0, query].sum() == seen
