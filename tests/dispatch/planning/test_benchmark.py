"""`attnmux.backends.benchmark = True`, on a clock that only the stand-in backends move."""

import pytest
import torch
from calls import assert_same, qkv, served_by, with_gradients
from stand_ins import Clock

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import _device

CPU = torch.device("cpu")


@pytest.fixture
def rivals(pretend, monkeypatch):
    """`cuda` has the faster forward and `aotriton` much the faster backward; `hopper`, the default, has neither."""
    clock = Clock(monkeypatch)
    backends = [clock.backend("hopper", 3, 9), clock.backend("cuda", 1, 9), clock.backend("aotriton", 2, 2)]
    pretend("sm_90", *backends)
    with attnmux.backends.sdpa_kernel([backend.name for backend in backends]):
        yield backends


@pytest.mark.parametrize("compiled", [False, True])
def test_the_switch_reaches_calls_that_have_run_before(rivals, compiled):
    attend = torch.compile(sdpa, fullgraph=True, backend="aot_eager") if compiled else sdpa
    for on, expected in [(False, "hopper"), (True, "cuda"), (False, "hopper")]:
        attnmux.backends.benchmark = on
        with served_by(expected, 1):
            attend(*qkv(CPU))


def test_explain_shows_the_times_of_the_passes_that_the_call_needs(rivals):
    assert attnmux.explain(*qkv(CPU)).times == {}
    attnmux.backends.benchmark = True
    assert attnmux.explain(*qkv(CPU)).times == pytest.approx({"hopper": 3e-3, "cuda": 1e-3, "aotriton": 2e-3})
    table = [line.split() for line in str(attnmux.explain(*qkv(CPU, grad=True))).splitlines()]
    assert ["aotriton", "chosen", "4000.0", "us"] in table
    assert ["cuda", "accepts", "10000.0", "us"] in table


def test_each_kind_of_call_is_timed_once(rivals):
    attnmux.backends.benchmark = True
    loser = rivals[0]
    sdpa(*qkv(CPU, keys=33))
    runs = loser.runs["forward"]
    attnmux.backends.enable("cuda", False)
    with served_by("aotriton"):
        for keys in (33, 50, 64):
            sdpa(*qkv(CPU, keys=keys))
    assert loser.runs["forward"] == runs
    sdpa(*qkv(CPU, keys=65))
    assert loser.runs["forward"] > runs > 0


def test_a_backend_that_runs_out_of_memory_loses(rivals):
    def run_out(name, result):
        raise torch.OutOfMemoryError

    rivals[1].spoil = run_out
    attnmux.backends.benchmark = True
    with served_by("aotriton"):
        sdpa(*qkv(CPU))


def test_timing_waits_for_a_capture_to_end(rivals, monkeypatch):
    attnmux.backends.benchmark = True
    for capturing, expected in [(True, "hopper"), (False, "cuda"), (True, "cuda")]:
        monkeypatch.setattr(_device, "is_capturing", lambda device, capturing=capturing: capturing)
        with served_by(expected):
            sdpa(*qkv(CPU))


@pytest.mark.filterwarnings("ignore:.*math")
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_real_timing_changes_neither_results_nor_random_state(pretend, device, dropout_p):
    def train():
        torch.manual_seed(0)
        tensors = [tensor[0] for tensor in qkv(device, dim=64, grad=True)]
        return with_gradients(lambda *inputs: sdpa(*inputs, dropout_p=dropout_p), tensors)

    expected = train()
    attnmux.backends.benchmark = True
    assert_same(train(), expected)
    explanation = attnmux.explain(*qkv(device, dim=64))
    assert "torch" in explanation.times
    assert explanation.backend in explanation.times


def test_the_switch_takes_only_a_bool_or_none(no_times):
    with pytest.raises(TypeError, match="benchmark must be a bool, got str"):
        attnmux.backends.benchmark = "False"
    assert attnmux.backends.benchmark is False
    attnmux.backends.benchmark = None
    assert attnmux.backends.benchmark is None
