"""The GPU's cells and clock, run in miniature on the CPU."""

import json
import sys
import types
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from calls import OpLog

import attnmux
from attnmux.cli._bench import cells, clocks, contenders
from attnmux.cli._bench import rows as measuring
from attnmux.cli._bench.cells import Cell
from attnmux.cli._bench.contenders import PEERS, Contender, Refused, ours
from attnmux.cli._bench.report import Report, Table
from attnmux.cli._bench.rows import DeviceLost, Result, Row, is_our_speed, measure
from attnmux.cli._bench.workload import Workload

CPU = torch.device("cpu")
TINY = Cell("tiny", "cpu", 2, 2, 16, 8, causal=True)
GPU_CELLS = {cell.name: cell for cell in cells.select(["d64-*-1k", "models", "decode-1x4k"])}


def miniature(name):
    (cell,) = cells.select([name])
    kv_heads = 4 * cell.kv_heads // cell.heads
    sizes = {"batch": 3, "heads": 4, "kv_heads": kv_heads, "queries": min(cell.queries, 40)}
    cell = replace(cell, **sizes, keys=40 if cell.keys == cell.queries else 24, window=cell.window and 7)
    if cell.lengths:
        cell = replace(cell, batch=1, lengths=(9, 17))
    return Workload.create(replace(cell, dtype=cell.dtype or torch.bfloat16), CPU)


class Timeline:
    """Stands in for a GPU's stream: logs what is queued, and gives each launch the time that it claims."""

    def __init__(self, monkeypatch):
        self.log, self.now = [], 0.0
        timeline = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                self.at = timeline.spend("event", 0)

            def synchronize(self):
                timeline.log.append("wait")

            def elapsed_time(self, end):
                return end.at - self.at

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(clocks, "spin_gpu", lambda cycles: self.spend("sleep", cycles))
        monkeypatch.setattr(clocks, "_FLUSH_BYTES", 64)
        monkeypatch.setattr(measuring, "clock_for", lambda suite, device: clocks.DeviceClock(device))

    def spend(self, what, milliseconds):
        self.log.append(what)
        self.now += milliseconds
        return self.now


def test_the_device_clock_flushes_shuffles_takes_the_median_and_never_waits_between_launches(monkeypatch):
    timeline = Timeline(monkeypatch)
    clock = clocks.DeviceClock(CPU)
    clock.flush = types.SimpleNamespace(zero_=partial(timeline.spend, "flush", 50))
    uneven = iter([900, 900, *[1] * 20, 2, *[500] * 20])
    launches = {"a": lambda: timeline.spend("a", next(uneven)), "b": partial(timeline.spend, "b", 3)}
    assert clocks.median_seconds(launches, clock, 41) == {"a": 0.002, "b": 0.003}
    timed = timeline.log[4 : timeline.log.index("wait")]
    order = timed[3::5]
    assert timed == [step for name in order for step in ("sleep", "flush", "event", name, "event")]
    assert len(order) == 82
    assert set(zip(order[::2], order[1::2], strict=True)) == {("a", "b"), ("b", "a")}


@pytest.mark.parametrize("cell", cells.select(["host-new-*"]), ids=lambda cell: cell.name)
def test_a_growing_cell_times_only_lengths_that_are_new(monkeypatch, cell):
    seen = []
    monkeypatch.setattr(clocks, "time", types.SimpleNamespace(perf_counter=lambda: len(seen)))

    def bind(work):
        call = PEERS["torch"].bind(work)
        return lambda: seen.append((work.query.shape[2], work.key.shape[2])) or call()

    row = measure(Workload.create(cell, CPU), "forward", [Contender("peer", bind)], rounds=2)
    assert row.peers["peer"].microseconds == 1e6  # the clock ticks once a call
    assert [lengths for lengths in seen if lengths != (cell.queries, cell.keys)] == [
        (1 if cell.queries == 1 else cell.queries + more, cell.keys + more) for more in range(1, 10)
    ]


@pytest.mark.parametrize("name", GPU_CELLS)
def test_every_kind_of_cell_is_checked_and_timed(name):
    work = miniature(name)
    for direction in work.cell.passes:
        row = measure(work, direction, [ours("math"), PEERS["torch"], PEERS["cudnn"]], rounds=1)
        mine = row.ours["attnmux:math"]
        assert (mine.status, mine.backend) == ("ok", "math"), mine.detail
        expected = ["out"] if direction == "forward" else ["grad_query", "grad_key", "grad_value"]
        assert list(dict.fromkeys(verdict.name for verdict in mine.accuracy)) == expected
        beyond_torch = work.cell.softcap or work.cell.lengths
        assert row.peers["torch"].status == ("refused" if beyond_torch else "ok"), row.peers["torch"].detail
        assert row.peers["cudnn"].status == "refused"


@pytest.mark.parametrize("name", ["window", "softcap", "leftpad", "docs-mask", "t5-inference", "varlen-short"])
def test_flex_is_given_the_same_problem(monkeypatch, name):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, **options | {"backend": "eager"})
    )
    result = measure(miniature(name), "forward", [PEERS["flex"]], rounds=1).peers["flex"]
    assert result.status == "ok", result.detail


def test_flash_attention_3_joins_when_it_imports(monkeypatch):
    def flash_attn_func(q, k, v, *, causal, window_size, softcap):
        distance = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
        assert causal and window_size[1] == 0 and softcap == 0
        keep = (distance >= 0) & (distance <= window_size[0])
        out = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), keep, enable_gqa=True)
        return out.transpose(1, 2), None

    def flash_attn_varlen_func(*packed, causal):
        return attnmux.varlen_attention(*packed, is_causal=causal)

    def taking(name):
        return [peer.name for peer in contenders.default_peers(torch.device("cuda")) if peer.takes(GPU_CELLS[name])]

    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    assert taking("window") == ["cudnn", "flash", "efficient", "flex"]
    module = types.SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    assert taking("llama") == ["cudnn", "flash", "efficient", "fa3"]
    rows = [measure(miniature(name), "backward", [PEERS["fa3"]], 1) for name in ("window", "leftpad", "varlen-long")]
    assert [row.peers["fa3"].status for row in rows] == ["ok", "refused", "ok"]


def test_flash_attention_3_decodes_through_its_call_for_caches(monkeypatch):
    def flash_attn_with_kvcache(*inputs, **_):
        return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in inputs), enable_gqa=True).transpose(1, 2)

    module = types.SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    assert measure(miniature("decode-1x4k"), "forward", [PEERS["fa3"]], 1).peers["fa3"].status == "ok"


def test_the_cell_with_tangents_runs_the_forward_mode_op():
    with OpLog() as log:
        ours().bind(miniature("cost-jvp-d64"))()
    assert [op for op, _ in log.calls if op.namespace == "attnmux"] == [torch.ops.attnmux.jvp.default]


@pytest.mark.parametrize("name", [cell.name for cell in cells.select(["costs", "peak-*-8k"]) if not cell.page])
def test_a_cost_is_measured_against_the_same_call_without_the_feature(name):
    given = []

    def bind(work):
        keywords = set(work.keywords()) - {"enable_gqa", "is_causal", "attn_mask"}
        given.append(keywords or work.cell.tangents or work.cell.max_logit)
        return ours().bind(work)

    mine = replace(ours(), bind=bind)
    row = measure(miniature(name), "backward", [mine, contenders.plain(mine)], rounds=1)
    assert [result.status for result in (row.ours | row.peers).values()] == ["ok", "ok"], row
    assert given[0] and not given[-1] and row.ratio("attnmux", "plain")


def test_rates_and_ratios_come_from_the_device_clock(monkeypatch):
    timeline = Timeline(monkeypatch)

    def costing(contender, milliseconds):
        def bind(work):
            call = contender.bind(work)
            return lambda: (timeline.spend("call", milliseconds), call())[1]

        return replace(contender, bind=bind)

    work = Workload.create(TINY, CPU)
    row = measure(work, "forward", [costing(ours(), 2), costing(PEERS["torch"], 5), costing(PEERS["flash"], 3)], 3)
    assert row.ours["attnmux"].microseconds == pytest.approx(2000)
    assert row.ours["attnmux"].rate == pytest.approx(work.flops("forward") / 2e-3 / 1e9)
    assert (row.ratio("attnmux"), row.ratio("attnmux", "torch")) == pytest.approx((1.5, 2.5))


def failing_after(calls):
    def bind(work):
        budget = iter(range(calls))

        def call():
            if next(budget, None) is None:
                raise RuntimeError("out of\nluck")
            return PEERS["torch"].bind(work)()

        return call

    return Contender(f"after{calls}", bind)


def test_a_peer_that_fails_early_or_late_does_not_stop_the_others():
    row = measure(
        Workload.create(TINY, CPU), "forward", [ours(), failing_after(0), failing_after(3), PEERS["torch"]], 5
    )
    assert row.peers["after0"] == row.peers["after3"] == Result("failed", "RuntimeError: out of luck")
    assert row.ratio("attnmux") == row.peers["torch"].microseconds / row.ours["attnmux"].microseconds


def test_a_faulted_device_stops_the_run(monkeypatch):
    def synchronize(device):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(measuring, "synchronize", synchronize)
    with pytest.raises(DeviceLost, match=r"attnmux ran.*illegal memory access"):
        measure(Workload.create(TINY, CPU), "forward", [ours()], 1)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_result_of_ours_earns_no_ratio_and_fails_the_run(direction, factor):
    wrong = Contender("attnmux", lambda work: lambda: ours().bind(work)() * factor, ours=True)
    row = measure(Workload.create(TINY, CPU), direction, [wrong, PEERS["torch"]], 1)
    report = Report({}, "cpu", 1, [row])
    assert (row.ours["attnmux"].status, row.ratio("attnmux"), report.passed) == ("inaccurate", None, False)
    assert "!" in Table({wrong.name: True, "torch": False}, "cpu").line(row)
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["means"] == []


def test_on_a_gpu_only_our_kernels_count_and_math_is_not_timed_unasked():
    gpu = torch.device("cuda")
    assert [is_our_speed([name], gpu) for name in ("hopper", "torch", "cudnn", "math")] == [True, False, False, False]
    work = Workload.create(replace(TINY, softcap=30.0), CPU)
    elsewhere = replace(work, **{name: tensor.to("meta") for name, tensor in work.leaves.items()})
    with pytest.raises(Refused, match="--backends math"):
        ours(math_on_gpu=False).bind(elsewhere)


def test_means_are_geometric_and_say_how_many_rows_they_cover():
    def row(mine, counted=True, **peers):
        results = {name: Result("ok" if time else "refused", microseconds=time) for name, time in peers.items()}
        own = {"attnmux": Result("ok", microseconds=mine, counted=counted)}
        return Row("cell", "dense", "", "bfloat16", "forward", None, own, results)

    rows = [row(1, a=2, b=1), row(1, a=8, b=None), row(1, counted=False, a=100, b=100)]
    means = {mean.against: (mean.ratio, mean.rows, mean.of_rows) for mean in Report({}, "", 1, rows).means()}
    assert means == {
        "a": (pytest.approx(4), 2, 3),
        "b": (pytest.approx(1), 1, 3),
        "best peer": (pytest.approx(8**0.5), 2, 3),
    }


def test_a_prepared_cell_is_timed_and_judged_with_a_tile_mask():
    work = Workload.create(Cell("small", "masks", 1, 2, 300, 16, mask="block diffusion", prepared=True), CPU)
    assert isinstance(ours().bind(work).keywords["attn_mask"], attnmux.TileMask)
    assert measure(work, cells.BACKWARD, [ours()], 1).ours["attnmux"].status == "ok"
