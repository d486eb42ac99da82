"""The suite of whole models, in miniature on the CPU."""

import json
import sys

import pytest

from attnmux.cli import main
from attnmux.cli._bench.models import cases
from attnmux.cli._bench.rows import Result, Row

transformers = pytest.importorskip("transformers")
rows = pytest.importorskip("attnmux.cli._bench.models.rows")
OPTIONS = ["--device", "cpu", "--rounds", "1"]


def test_every_case_runs_under_all_three_implementations(tmp_path, capsys):
    assert main(["bench", "transformers", *OPTIONS, "--json", str(tmp_path / "run.json")]) == 0
    report = json.loads((tmp_path / "run.json").read_text())
    assert [row["cell"] for row in report["rows"]] == [case.name for case in cases.CASES]
    for row in report["rows"]:
        results = row["ours"] | row["peers"]
        assert {name: each["status"] for name, each in results.items()} == dict.fromkeys(results, "ok"), row
        assert {name: bool(each["backend"]) for name, each in results.items()} == {
            "attnmux": True, "sdpa": False, "flash": True
        }  # fmt: skip
        assert row["ours"]["attnmux"]["ratio"] > 0
    tower = next(row for row in report["rows"] if row["cell"] == "hf-tower")
    assert tower["ours"]["attnmux"]["backend"] == tower["peers"]["flash"]["backend"]  # both pack
    assert capsys.readouterr().out.count("a tiny model is not held to it") == len(cases.CASES)
    assert "flash_attn" not in sys.modules


@pytest.mark.parametrize("cell", ["hf-packed", "hf-generate"])
def test_a_wrong_result_gets_no_ratio_and_fails_the_run(cell, monkeypatch, capsys):
    attend = transformers.AttentionInterface()["attnmux"]

    def without_mask(module, query, key, value, mask, **options):
        return attend(module, query, key, value, None)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "attnmux", without_mask)
    assert main(["bench", cell, *OPTIONS, "--peers", "sdpa"]) == 1
    assert f"attnmux inaccurate ({cell}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cell", "sdpa", "flash", "verdict"),
    [
        ("hf-dense", 300, 90, "0.900 misses"),
        ("hf-dense", 300, None, "a time missing"),
        ("hf-static", 114, 500, "1.140 misses"),
        ("hf-static", 116, 50, "1.160 meets"),
    ],
)
def test_a_row_is_held_to_its_bar(cell, sdpa, flash, verdict):
    ours = {"attnmux": Result("ok", microseconds=100, counted=True)}
    peers = {"sdpa": Result("ok", microseconds=sdpa), "flash": Result("ok", microseconds=flash)}
    row = Row(cell, cases.SUITE, "", "bfloat16", "train", None, ours, peers)
    assert verdict in rows.against_bar(cases.select([cell], on_cpu=False)[0], row)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["cpu"], "runs on its own"), (["--peers", "cudnn"], "has sdpa, flash"), (["--seed", "0"], "takes no --seed")],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "transformers", *arguments])
    assert message in capsys.readouterr().err
