"""The sweep, and the cliff and peaked cells, in miniature on the CPU."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

import attnmux
from attnmux.cli import main
from attnmux.cli._bench import cells, sweep
from attnmux.cli._bench.cells import Cell
from attnmux.cli._bench.contenders import PEERS, Contender, ours
from attnmux.cli._bench.report import Report
from attnmux.cli._bench.rows import Result, Row, measure
from attnmux.cli._bench.workload import Workload

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", [0, 1, -5])
def test_every_seed_draws_the_same_rows_of_each_family_within_its_ranges(seed):
    drawn = sweep.draw(seed, sweep.CALLS, on_cpu=False)
    rows = Counter(cell.family for cell in drawn for _ in cell.passes)
    assert rows == {"training": 116, "prefill": 29, "decode": 60, "chunks": 33, "cross": 51, "windows": 51}
    for cell in drawn:
        spec = sweep.FAMILIES[cell.family]
        sizes = {spec.queries: cell.queries, spec.keys or spec.queries: cell.keys, spec.batch or (1, 1024): cell.batch}
        assert all(low <= size <= high for (low, high), size in sizes.items()), cell
        assert cell.heads <= 56 and cell.heads / cell.kv_heads in (1, 2, 4, 7)
        assert cell.batch * cell.heads * cell.queries * cell.keys <= 2**31
        assert not cell.causal or cell.queries == cell.keys
    assert {(cell.mask, cell.hidden) for cell in drawn} >= {("left padding", each) for each in (None, "min", -1e4)}
    assert {(cell.bias, cell.autocast) for cell in drawn} == {(False, False), (True, False), (True, True)}
    assert drawn[:20] == sweep.draw(seed, 20, on_cpu=False) != sweep.draw(seed + 1, 20, on_cpu=False)


def test_the_command_checks_and_times_a_small_sweep(tmp_path, capsys):
    options = ["--seed", "3", "--calls", "24", "--device", "cpu", "--rounds", "1"]
    assert main(["bench", "sweep", *options, "--json", str(tmp_path / "run.json")]) == 0
    report, text = json.loads((tmp_path / "run.json").read_text()), capsys.readouterr().out
    assert [family["name"] for family in report["families"]] == [*sweep.FAMILIES, "all"] and report["seed"] == 3
    assert report["families"][-1]["rows"] == len(report["rows"]) > 24
    assert {row["ours"]["attnmux"]["backend"] for row in report["rows"]} == {"torch", "math"}
    assert text.splitlines()[-1].split()[:3] == ["all", "attnmux", f"{report['families'][-1]['ratio']:.3f}"]

    row = next(row for row in report["rows"] if row["ours"]["attnmux"]["backend"] == "torch")
    assert main(["bench", row["cell"], *options, "--off", "torch", "--json", str(tmp_path / "one.json")]) == 0
    again = json.loads((tmp_path / "one.json").read_text())["rows"][0]
    assert (again["shape"], again["ours"]["attnmux"]["backend"]) == (row["shape"], "math")
    assert "torch" in attnmux.backends.available("cpu")


def test_the_summary_has_each_family_and_names_the_losers():
    def row(name, family, mine, theirs):
        own = {"attnmux": Result("ok", microseconds=mine, backend="cuda", counted=True)}
        peers = {"torch": Result("ok" if theirs else "failed", microseconds=theirs)}
        return Row(name, "sweep", f"shape of {name}", "bfloat16", "forward", None, own, peers, family)

    rows = [row("a", "decode", 4, 1), row("b", "decode", 1, 1), row("c", "cross", 1, 32), row("d", "cross", 1, None)]
    lines = "\n".join(Report({}, "", 1, rows, seed=7).closing_lines()).splitlines()
    assert [" ".join(line.split()) for line in lines[-7:]] == [
        "ratio under 0.9 pass served by call",
        "0.25 a forward cuda shape of a",
        "",
        "seed 7 contender geometric mean rows under 0.9 worst",
        "decode attnmux 0.500 2 of 2 1 0.25",
        "cross attnmux 32.000 1 of 2 0 32.00",
        "all attnmux 2.000 3 of 4 1 0.25",
    ]


def test_cliff_and_peaked_cells_are_checked_and_timed():
    chosen = cells.select(["cliffs", "peaked"])
    assert Counter(cell.suite for cell in chosen for _ in cell.passes) == {"cliffs": 17, "peaked": 4}
    for cell in chosen:
        cell = sweep._shrunk(replace(cell, dtype=cell.dtype or torch.bfloat16))
        work = Workload.create(replace(cell, bias_batch=min(cell.bias_batch, cell.batch)), CPU)
        assert work.query.float().std() == pytest.approx(cell.spread, rel=0.2)
        row = measure(work, cell.passes[-1], [ours(), PEERS["torch"]], rounds=1)
        assert row.ours["attnmux"].status == "ok" and row.ratio("attnmux"), row


def test_masks_of_few_queries_hang_from_the_bottom_right():
    cell = Cell("cell", "cpu", 2, 1, 2, 8, keys=8, mask="left padding", hidden=-1e4)
    work = Workload.create(cell, CPU)
    assert work.attn_mask.div(-1e4).flatten(0, 2).tolist() == [
        [1, 1, 1, 1, 1, 1, 0, 1],
        [1, 1, 1, 1, 1, 1, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 1],
        [0, 0, 0, 0, 0, 0, 0, 0],
    ]
    assert work.flops("forward") == 2 * 16 * (1 + 2 + 7 + 8)
    causal = Workload.create(replace(cell, mask="causal", hidden=None), CPU).attn_mask
    assert causal.sum(-1).flatten().tolist() == [7, 8]


def test_a_trained_call_runs_forward_as_in_training_and_under_its_autocast():
    seen = set()

    def bind(work):
        call = ours().bind(work)
        return lambda: (
            seen.add((work.query.requires_grad, work.attn_mask.dtype, torch.is_autocast_enabled("cpu"))) or call()
        )

    cell = Cell("cell", "sweep", 1, 1, 8, 8, bias=True, autocast=True, dtype=torch.bfloat16)
    measure(Workload.create(cell, CPU), "forward", [Contender("peer", bind)], rounds=1)
    assert seen == {(True, torch.float32, True)}


@pytest.mark.gpu
def test_a_short_sweep_on_a_gpu(tmp_path):
    assert main(["bench", "sweep", "--calls", "12", "--rounds", "2", "--json", str(tmp_path / "run.json")]) == 0
    everything = json.loads((tmp_path / "run.json").read_text())["families"][-1]
    assert everything["rows"] == everything["of_rows"] > 12
