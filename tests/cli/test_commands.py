import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnmux
from attnmux.cli import _bench, main
from attnmux.cli._bench import cells
from attnmux.cli._bench.cells import Cell
from attnmux.cli._bench.rows import DeviceLost
from attnmux.integrations._engines import VLLM

ON_CPU = ["bench", "--device", "cpu", "--rounds", "1"]


def test_python_dash_m_runs_the_demo():
    root = Path(attnmux.__file__).parent.parent
    result = subprocess.run([sys.executable, "-m", "attnmux", "demo"], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith(("forward", "backward"))]
    assert [row[0] for row in rows] == ["forward", "backward"]
    for _, backend, error, _, allowed, *times in rows:
        assert backend in attnmux.backends.available()
        assert 0 < float(error) <= float(allowed.rstrip(")"))
        assert times[1::2] == ["ms", "ms"]


def test_doctor_gives_each_reason_in_text_and_json(capsys, monkeypatch):
    entry = {"architectures": ["sm_90a"], "dtypes": ["float16"], "max_head_dim": 128}
    build = {"backends": {"hopper": entry}, "cuda": "13.0", "torch": "2.13.0", "debug": True}
    monkeypatch.setattr(attnmux.backends, "build_info", lambda: build)
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["torch"], report["build"], report["backends"]["cpu"]["math"]) == (torch.__version__, build, [])
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert report["backends"]["cpu"]["hopper"][0] in text
    assert "hopper: sm_90a; float16; head dims up to 128" in text
    assert "DEBUG" in text


def test_doctor_lists_the_engines_that_are_installed(capsys, monkeypatch):
    version, engines = importlib.metadata.version, {"vllm": f"{VLLM.series}.0", "sglang": "0.1.0"}
    monkeypatch.setattr(importlib.metadata, "version", lambda name: engines.get(name) or version(name))
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert f"vLLM {VLLM.series}.0: pass {VLLM.option}" in text and "SGLang 0.1.0: unsupported" in text


def test_bench_writes_a_table_json_and_a_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    outputs = ["--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.png")]
    assert main([*ON_CPU, "cpu-dec*", "host", "--backends", "auto,hopper", "--peers", "torch,cudnn", *outputs]) == 0
    report = json.loads((tmp_path / "run.json").read_text())
    assert [(row["cell"], row["direction"], list(row["peers"])) for row in report["rows"]] == [
        ("cpu-decode", "forward", ["torch", "cudnn"]),
        ("host-tiny", "forward", ["torch"]),
        ("host-tiny", "autograd", ["torch"]),
        ("host-varlen", "forward", ["torch"]),
        ("host-paged", "forward", ["torch"]),
        ("host-prefill", "forward", ["torch"]),
        ("host-new-lengths", "forward", ["torch"]),
        ("host-new-lengths", "autograd", ["torch"]),
        ("host-new-keys", "forward", ["torch"]),
        ("host-new-mask", "forward", ["torch"]),
    ]
    row = report["rows"][0]
    mine = row["ours"]["attnmux"]
    assert mine["ratio"] == row["peers"]["torch"]["microseconds"] / mine["microseconds"]
    assert (mine["backend"], row["ours"]["attnmux:hopper"]["status"]) == ("torch", "refused")
    assert report["environment"]["torch"] == torch.__version__
    text = capsys.readouterr().out
    assert f"{mine['ratio']:.2f}" in text
    assert "cudnn refused (cpu-decode)" in text
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), DeviceLost("a kernel faulted")])
def test_a_run_that_stops_early_keeps_its_rows(tmp_path, monkeypatch, error):
    measure = _bench.measure

    def stopping(work, direction, *rest):
        if direction == "autograd":
            raise error
        return measure(work, direction, *rest)

    monkeypatch.setattr(_bench, "measure", stopping)
    assert main([*ON_CPU, "host", "--json", str(tmp_path / "run.json")]) == 1
    report = json.loads((tmp_path / "run.json").read_text())
    assert (len(report["rows"]), report["stopped"]) == (1, str(error) or "interrupted")


def test_the_memory_suite_sees_at_least_the_output_and_the_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "CELLS", (Cell("memory-wide", "memory", 8192, 1, 16, 64),))
    assert main([*ON_CPU, "memory", "--json", str(tmp_path / "run.json")]) == 0
    (peak,) = json.loads((tmp_path / "run.json").read_text())["memory"]
    assert peak["bytes_above_inputs"] >= 4 * (8192 * 16 * 64 * 4)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_costs_only_the_file(capsys):
    assert main([*ON_CPU, "host", "--json", "/dev/full"]) == 1
    printed = capsys.readouterr()
    assert "geometric mean" in printed.out
    assert "cannot write /dev/full" in printed.err


def test_warming_runs_each_peer_once_a_pass_and_reports_failures(monkeypatch, capsys):
    seen = []

    def bind(work):
        seen.append(work.query.requires_grad)
        return lambda: work.query.detach() * 2  # which has no backward

    monkeypatch.setitem(_bench.PEERS, "flex", _bench.Contender("flex", bind))
    assert main([*ON_CPU, "cpu-gqa", "--peers", "flex,cudnn", "--warm", "--pass", "forward"]) == 0
    assert main([*ON_CPU, "cpu-gqa", "--peers", "flex", "--warm"]) == 1
    assert seen == [False, False, True]
    assert "cpu-gqa backward: flex: RuntimeError" in capsys.readouterr().err


def test_list_names_every_cell(capsys):
    assert main(["bench", "--list"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == [cell.name for cell in cells.CELLS]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpu", "densee"], "'densee' is no suite"),
        (["dense"], "needs a GPU"),
        (["scaling"], "needs a GPU"),
        (["--warm", "--json", "new.json"], "--warm measures nothing"),
        (["cpu", "--seed", "1"], "are for the sweep"),
        (["sweep", "--calls", "0"], "--calls is 0"),
        (["--off", "hoper"], "--off: unknown backend 'hoper'"),
        (["--rounds", "0"], "--rounds is 0"),
        (["--device", "tpu"], "--device is 'tpu'"),
        (["--device", "cuda:99"], "GPU(s)"),
        (["--peers", "torch,cudn"], "--peers holds 'cudn'"),
        (["--peers", ","], "expected names"),
        (["--peers", "fa3"], "flash_attn_interface"),
        (["--backends", "hoper"], "unknown backend 'hoper'"),
        (["cpu-decode", "--pass", "backward"], "none of these cells has a backward pass"),
        (["--json", "missing/run.json"], "cannot write missing/run.json"),
        (["--json", "."], "Is a directory"),
        (["--json", "kept.svg", "--plot", "missing/run.png"], "cannot write missing/run.png"),
        (["--json", "new.json", "--plot", "run.txt"], "expected a name that ends in"),
        (["--json", "kept.svg", "--plot", "./kept.svg"], "the same file"),
        (["memory", "--plot", "run.png"], "the memory suite has none"),
    ],
)
def test_a_bad_argument_is_named_before_any_work_and_changes_no_file(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    monkeypatch.setattr(_bench, "_execute", lambda *_: pytest.fail("the run started"))
    (tmp_path / "kept.svg").write_text("earlier results")
    with pytest.raises(SystemExit) as exit_:
        main([*ON_CPU, *arguments])
    assert exit_.value.code == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept.svg": "earlier results"}


@pytest.mark.gpu
def test_bench_times_the_chosen_backend_and_a_peer_on_a_gpu(tmp_path):
    path = tmp_path / "run.json"
    assert main(["bench", "d64-causal-1k", "--peers", "flash", "--rounds", "2", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [row["peers"]["flash"]["status"] for row in rows] == ["ok", "ok"]
    if "hopper" in attnmux.backends.available("cuda"):
        assert all(row["ours"]["attnmux"]["backend"] == "hopper" and row["ours"]["attnmux"]["ratio"] for row in rows)


@pytest.mark.gpu
def test_bench_finds_a_peak_on_a_gpu(tmp_path):
    path = tmp_path / "run.json"
    assert main(["bench", "peak-varlen-8k", "--json", str(path)]) == 0
    (peak,) = json.loads(path.read_text())["memory"]
    if "hopper" in attnmux.backends.available("cuda"):
        results = 8192 * (8 + 8 + 2 + 2) * 128 * 2  # the output and three gradients
        assert peak["backend"] == "hopper" and peak["bytes_above_inputs"] >= results
