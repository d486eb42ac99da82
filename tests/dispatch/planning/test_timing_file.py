"""The file that keeps times for later processes: only a cache, whatever happens to it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import qkv
from stand_ins import server, start_another_process

import attnmux
from attnmux.backends import _device
from attnmux.cli import main
from attnmux.dispatch.planning import timing, timing_file

CPU = torch.device("cpu")


def test_a_later_process_chooses_alike_with_no_timing(gpu):
    gpu(cuda=3, torch=1)
    server()
    start_another_process()
    backends = gpu(cuda=1, torch=3)
    assert server() == "torch"
    assert [each.runs.total() for each in backends.values()] == [0, 1]


@pytest.mark.parametrize("change", ["architecture", "driver", "software", "backends"])
def test_times_from_another_setup_are_not_used(gpu, monkeypatch, change):
    gpu(cuda=3, torch=1)
    server()
    start_another_process()
    if change == "driver":
        monkeypatch.setattr(_device, "identity", lambda device: ["a later one"])
    if change == "software":
        monkeypatch.setattr(timing_file, "_software", lambda: ["a later one"])
    gpu(
        "sm_86" if change == "architecture" else "sm_80",
        cuda=1,
        torch=3,
        **{"aotriton": 2} if change == "backends" else {},
    )
    assert server() == "cuda"


def test_a_rebuilt_library_is_another_build(tmp_path, monkeypatch):
    monkeypatch.setattr(timing_file.library, "LIBRARY_DIR", tmp_path)
    before = timing_file._software.__wrapped__()
    (tmp_path / "libattnmux_cuda.so").write_bytes(b"code")
    assert timing_file._software.__wrapped__() != before


def test_a_rank_takes_the_race_that_reached_the_file_first(gpu, monkeypatch):
    def measure_while_another_rank_writes(trial, names):
        timing_file.append(*trial.key(), {"cuda": 1.0, "torch": 1.0})
        return measure(trial, names)

    gpu(cuda=3, torch=1)
    measure = timing.measure
    monkeypatch.setattr(timing, "measure", measure_while_another_rank_writes)
    assert server() == "cuda" and len(timing_file.read(CPU)) == 2


def test_writers_at_once_lose_no_line(gpu):
    gpu()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda kind: timing_file.append(CPU, str(kind), {"cuda": 1.0}), range(200)))
    assert sorted(int(kind) for kind, _ in timing_file.read(CPU)) == [*range(200)]


DAMAGE = {
    "cut short": lambda text: text[:-9],
    "not text": lambda text: text.replace(b"cuda", b"\xff\xfe"),
    "not a table": lambda text: b"[" + text.strip() + b"]",
    "no times": lambda text: text.replace(b"seconds", b"other"),
    "negative": lambda text: text.replace(b'"torch": ', b'"torch": -'),
    "not a number": lambda text: text.replace(b'"torch": ', b'"torch": NaN, "x": '),
    "unknown backend": lambda text: text.replace(b"torch", b"other"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_one_new_timing(gpu, damage):
    gpu(cuda=3, torch=1)
    server()
    file = timing_file.path(CPU)
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    for is_timed in (True, False):
        start_another_process()
        backends = gpu(cuda=1, torch=3)
        assert server() == "cuda" and bool(backends["torch"].runs) == is_timed


def test_an_unwritable_file_costs_a_timing_in_each_process(gpu, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    backends = gpu(cuda=3, torch=2)
    for runs in (6, 12):
        start_another_process()
        assert server() == server(*qkv(CPU, keys=41), scale=2.0) == "torch"
        assert backends["cuda"].runs == {"forward": runs}


def test_the_folder(gpu, monkeypatch, tmp_path):
    gpu()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    for variable, folder in [
        ("ATTNMUX_CACHE_DIR", "cache"),
        ("XDG_CACHE_HOME", "xdg/attnmux"),
        ("HOME", "home/.cache/attnmux"),
    ]:
        assert timing_file.path(CPU).parent == tmp_path / folder
        monkeypatch.delenv(variable)


def test_doctor_and_bench_report_the_times(gpu, capsys, tmp_path):
    gpu(cuda=3, torch=1)
    assert main(["bench", "cpu-decode", "--device", "cpu", "--rounds", "1", "--json", str(tmp_path / "run.json")]) == 0
    report = json.loads((tmp_path / "run.json").read_text())
    (race,) = report["timing"]["cpu"]["races"]
    assert race["seconds"] == pytest.approx({"cuda": 3e-3, "torch": 1e-3}) and report["backends"]["cpu"]["ck"]
    attnmux.backends.benchmark = False
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "off, because attnmux.backends.benchmark is False" in text and str(timing_file.path(CPU)) in text
    assert f"{race['kind']}\n      cuda 3000.0 us, torch 1000.0 us" in text
