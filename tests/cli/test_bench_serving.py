"""The serving cells, shrunk to run on the CPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import attnmux
from attnmux.cli._bench import cells, contenders, serving
from attnmux.cli._bench.cells import Traffic
from attnmux.cli._bench.report import Table
from attnmux.cli._bench.rows import measure
from attnmux.cli._bench.step import Step, binary_tree, draw_lengths

CPU = torch.device("cpu")
SERVING = {cell.name: cell for cell in cells.select(["serving"])}
on_each_cell = pytest.mark.parametrize("name", SERVING)


def shrunk(name):
    cell = SERVING[name]
    requests = tuple(
        (min(count, 3), min(queries, 16) if isinstance(queries, int) else (2, 9), keys and (17, 200))
        for count, queries, keys in cell.traffic.requests
    )
    traffic = replace(cell.traffic, requests=requests, table_width=4, shared_keys=min(cell.traffic.shared_keys, 48))
    return Step.create(replace(cell, traffic=traffic, heads=2 * cell.kv_heads), CPU)


def test_the_lengths_are_the_same_on_every_run_and_within_their_ranges():
    assert len(SERVING) == 16
    lengths = draw_lengths(SERVING["mixed-chunk-decode"].traffic)
    assert lengths == draw_lengths(SERVING["mixed-batch-invariant"].traffic)
    assert lengths[96:] == [(2048, 8192), (400, 400)]
    keys = sorted(keys for queries, keys in lengths[:96] if queries == 1)
    assert keys[0] >= 256 and keys[95] <= 8192 and 1000 < keys[48] < 2800  # the median of a log-uniform draw is 1448
    assert SERVING["spec-ragged-verify"].describe() == "64 x 1..5 on 512..16384, H16:1, d128, pages of 16"


def test_tensors_are_laid_out_as_an_engine_has_them():
    work = shrunk("mixed-chunk-decode")
    assert work.value.data_ptr() == work.key.data_ptr() + 128 * 4 and work.query.stride(0) == (16 + 2 * 8) * 128
    latent = shrunk("mla-128-heads")
    assert latent.value.data_ptr() == latent.key.data_ptr() and latent.value.shape[1:] == (64, 1, 512)


@pytest.mark.parametrize(
    ("traffic", "window", "scores", "entries"),
    [
        (Traffic(((2, 3, 10), (1, 0, 0))), None, 2 * (8 + 9 + 10), 20 * 256),
        (Traffic(((1, 3, 10), (1, 3, 3))), 1, 6 + 5, (4 + 3) * 256),
        (Traffic(((2, 4, 10),), trees=True), None, 2 * (4 * 6 + 1 + 2 + 2 + 3), 20 * 256),
        (Traffic(((2, 1, 10),), "latent", shared_keys=32), None, 2 * 42, 52 * 128),
    ],
)
def test_rates_count_the_scores_and_the_entries_that_are_seen(traffic, window, scores, entries):
    work = Step.create(replace(SERVING["mixed-chunk-decode"], traffic=traffic, window=window), CPU)
    assert work.flops("forward") == 2 * 256 * 32 * scores and work.cache_bytes() == entries * 8 * 4
    assert binary_tree(4).tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]


@on_each_cell
def test_each_cell_is_judged_and_shows_both_rates(name):
    work, ours = shrunk(name), contenders.ours()
    wrong = replace(ours, name="wrong", ours=False, bind=lambda work: lambda: ours.bind(work)().flip(0))
    row = measure(work, cells.FORWARD, [ours, wrong], rounds=1)
    assert (row.ours["attnmux"].status, row.peers["wrong"].status) == ("ok", "inaccurate")
    assert Table({ours.name: True}, "serving").line(row).count(" / ") == 2


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, causal, window_size, softmax_scale,
    num_splits, return_softmax_lse, qv=None,
):  # fmt: skip
    """What FlashAttention-3's computes."""
    assert cache_seqlens.dtype == page_table.dtype == cu_seqlens_q.dtype == torch.int32
    if qv is not None:
        q, k_cache = torch.cat([q, qv], -1), torch.cat([k_cache, v_cache], -1)
    return attnmux.paged_attention(
        q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q,
        is_causal=causal, window=window_size, scale=softmax_scale, num_splits=num_splits or None,
        return_lse=return_softmax_lse,
    )  # fmt: skip


@pytest.mark.parametrize("name", ["mixed-chunk-decode", "spec-tree-verify", "cascade-shared-prefix", "mla-128-heads"])
def test_flash_attention_3_is_given_the_same_problem(name):
    work = shrunk(name)
    out = serving.fa3(SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache), work)()
    assert {verdict.passed for verdict in work.verdicts(out)} == {True}
