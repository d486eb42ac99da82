"""Timing with the real libraries under emulation, whose ops check what stand-ins take on trust."""

import pytest
import torch
from masks import Mask
from targets import Target, any_call
from variants import Packing, Variant, check_variants

import attnmux
from attnmux.dispatch.planning import timing, timing_file
from tests import emulator

SMALL = {"batch": 1, "heads": 2, "kv_heads": 1, "queries": 70, "keys": 30}
CALLS = {
    "plain": Variant(**SMALL),
    "inference": Variant(**SMALL, mode="out", is_causal=True),
    "features": Variant(**SMALL, mask=Mask("all", "bias", "qk", rank=2, grad=True), dropout_p=0.2, sinks="frozen"),
    "packed": Variant(heads=2, packing=Packing((40, 0, 33), (9, 5, 20), after=2), alibi="h"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("winner", ["aotriton", "ck"])
@pytest.mark.parametrize("name", CALLS)
def test_either_winner_gives_the_right_results(pretend, monkeypatch, ck_backend, aotriton_backend, name, winner):
    def run_once_each(trial, names):
        assert all(timing._seconds(each, trial, 1) < torch.inf for each in names)
        return {each: 1.0 if each == winner else 2.0 for each in names}

    pretend("gfx942", ck_backend, aotriton_backend)
    monkeypatch.setattr(timing, "_run_rounds", run_once_each)
    attnmux.backends.enable("torch", False)
    attnmux.backends.benchmark = None
    with emulator.Device("gfx942:xnack-"):
        check_variants(Target("cpu", winner, any_call, is_default=True), CALLS[name])
    assert [[*times] for _, times in timing_file.read(torch.device("cpu"))] == [["aotriton", "ck"]]
