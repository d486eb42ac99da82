"""The training-step example, in its tiny mode."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "compare_training_steps.py"


def test_every_contender_runs_the_same_model_on_the_backend_that_it_names(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, "--tiny", "--rounds", "1"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    rows = [re.split(r" {2,}", line) for line in capsys.readouterr().out.splitlines()[-6:]]
    contenders = [["torch", "-"], ["attnmux.activate()", "-"], ["attnmux, direct", "2 x math"]]
    assert [row[:3] for row in rows] == [[model, *each] for model in ("Llama", "Bert") for each in contenders]
    losses = [float(row[3]) for row in rows]
    assert losses[1:3] == pytest.approx([losses[0]] * 2, abs=2e-4)
    assert losses[4:] == pytest.approx([losses[3]] * 2, abs=0.3)  # each step draws its own dropout
