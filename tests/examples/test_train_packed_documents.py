"""The packed documents example learns, and its model keeps documents apart."""

import re
import runpy
from pathlib import Path

import torch

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "train_packed_documents.py"


def test_a_short_run_learns(device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, f"--device={device}", "--steps=20", "--length=300"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    report = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+)", report))
    assert last < first - 2
    assert re.search(r"served by: (\w+) \(40 calls\)\n", report)[1] != "math" or device.type == "cpu"


def test_a_packed_document_gets_the_logits_that_it_gets_alone():
    torch.manual_seed(0)
    model, tokens = runpy.run_path(str(EXAMPLE))["Model"](), torch.randint(256, (1, 300))
    document = (torch.arange(300)[None] >= 170).long()
    torch.testing.assert_close(model(tokens, document)[:, 170:], model(tokens[:, 170:], document[:, 170:]))
