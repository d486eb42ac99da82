"""The GPT example learns, and its loss curve follows the one with torch's attention."""

import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "train_gpt.py"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", [EXAMPLE.name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


def losses(report):
    return {int(step): float(loss) for step, loss in re.findall(r"^ *(\d+) +(\S+)", report, re.MULTILINE)}


def largest_gap(report):
    return float(re.search(r"largest gap: (\S+),", report)[1])


def test_a_short_run_on_the_cpu(run_example):
    report = run_example(EXAMPLE, "--compare", "--device=cpu", "--steps=60", "--context=32", "--heads=1")
    assert losses(report)[60] < losses(report)[1] - 1
    assert largest_gap(report) < 1e-3
    assert "served by: torch (120 calls)\n" in report


@pytest.mark.gpu
def test_200_steps_on_a_gpu_follow_torch(run_example):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability (9, 0)")
    report = run_example("--compare", "--device=cuda")
    assert "served by: hopper (400 calls)\n" in report, report
    assert losses(report)[200] < 2.8, report
    assert largest_gap(report) < 0.01, report


@pytest.mark.parametrize(("text", "message"), [(None, "cannot read"), ("short", "has 5 bytes")])
def test_an_unusable_text_file_is_a_clear_error(run_example, tmp_path, capsys, text, message):
    path = tmp_path / "text.txt"
    if text:
        path.write_text(text)
    with pytest.raises(SystemExit):
        run_example(path)
    assert message in capsys.readouterr().err


def test_an_unusable_device_is_a_clear_error(run_example, capsys):
    with pytest.raises(SystemExit):
        run_example("--device=gpu")
    assert "cannot use gpu" in capsys.readouterr().err
