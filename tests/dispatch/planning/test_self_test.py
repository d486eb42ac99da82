"""The check of a backend on its first use on an architecture that our tests have not run on."""

import contextlib
import json

import pytest
import torch
from calls import assert_same, qkv, served_by
from stand_ins import StandIn

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import _device, _selftest
from attnmux.cli import main
from attnmux.problem import Feature

CPU = torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("error:.*self-test")


def wrong_in(target, change=lambda result: result[0, 0, -1].add_(0.5)):
    return StandIn("cuda", spoil=lambda name, result: name == target and change(result))


def raising(error):
    def change(result):
        raise error

    return wrong_in("out", change)


def test_a_sound_backend_is_tested_once_and_without_a_trace(pretend):
    pretend("sm_80", backend := StandIn("cuda"))
    state = torch.get_rng_state()
    with served_by("cuda", 2), torch.inference_mode(), torch.autocast("cpu"):
        sdpa(*qkv(CPU))
        attnmux.backends.enable("cuda")
        sdpa(*qkv(CPU, dim=32), is_causal=True)
    assert backend.runs == {"forward": 3, "backward": 1}
    assert torch.equal(state, torch.get_rng_state())


def test_nothing_is_tested_on_sm_90_or_by_explain(pretend):
    pretend("sm_80", backend := StandIn("cuda"))
    attnmux.explain(*qkv(CPU))
    pretend("sm_90")
    sdpa(*qkv(CPU), backend="cuda")
    assert backend.runs == {"forward": 1}


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (wrong_in("out"), "the output differs"),
        (wrong_in("stats"), "the LSE differs"),
        (wrong_in("query"), "dQ differs"),
        (wrong_in("key"), "dK differs"),
        (wrong_in("value", lambda result: result[0, 0, 0, 0].fill_(torch.nan)), "dV differs from math's by nan"),
        (raising(RuntimeError("no kernel image\nadvice")), "raised no kernel image$"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_backend_is_turned_off_and_the_next_one_serves(pretend, backend, cause):
    pretend("sm_80", backend, StandIn("aotriton"))
    tensors = qkv(CPU, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match=f"cuda backend is turned off.*{cause}") as caught, served_by("aotriton"):
        out = sdpa(*tensors)
    assert [each.filename for each in caught] == [__file__]
    assert_same([out], [sdpa(*tensors, backend="math")])
    assert "cuda" not in attnmux.backends.available()
    with pytest.raises(attnmux.NoBackendError, match=r"cuda: turned off .* failed its self-test"):
        sdpa(*qkv(CPU), backend="cuda")


def test_running_out_of_memory_is_no_verdict(pretend):
    pretend("sm_80", raising(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        sdpa(*qkv(CPU))
    assert _selftest.is_due("cuda", CPU)


def test_a_backend_with_no_backward_is_tested_forward(pretend):
    pretend("sm_80", backend := StandIn("cuda", refuses=lambda problem: Feature.GRADIENTS in problem.features))
    sdpa(*qkv(CPU))
    assert backend.runs == {"forward": 2}


def test_a_first_call_during_a_capture_is_tested_outside_it(pretend, monkeypatch):
    pretend("sm_80", wrong_in("key"), StandIn("aotriton"))
    left = []
    monkeypatch.setattr(_device, "is_capturing", lambda device: True)
    monkeypatch.setattr(_device, "outside_capture", lambda device: contextlib.nullcontext(left.append(device)))
    with pytest.warns(UserWarning, match="self-test"), served_by("aotriton"):
        sdpa(*qkv(CPU))
    assert left == [CPU, CPU]


@pytest.mark.gpu
@pytest.mark.parametrize("is_timed", [False, True])
def test_a_first_call_inside_a_real_capture(pretend, monkeypatch, is_timed):
    tensors = qkv(torch.device("cuda"), dim=64)
    expected = sdpa(*tensors)
    monkeypatch.setattr(_selftest, "_PROVEN", ())
    monkeypatch.setattr(_selftest, "_verdicts", {})
    attnmux.backends.benchmark = is_timed
    state = torch.cuda.get_rng_state()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sdpa(*tensors)
    assert set(_selftest._verdicts.values()) == {None}
    assert_same([sdpa(*tensors)], [expected])
    assert torch.equal(state, torch.cuda.get_rng_state())
    graph.replay()
    assert_same([out], [expected])


def test_doctor_checks_every_backend_of_this_machine(capsys):
    assert main(["doctor", "--check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    for device, checks in report["checks"].items():
        assert checks == {name: [] for name in attnmux.backends.available(device)}


def test_doctor_fails_when_a_backend_does(pretend, capsys):
    pretend("cpu", wrong_in("key"))
    assert main(["doctor"]) == 0
    assert main(["doctor", "--check"]) == 1
    text = capsys.readouterr().out
    assert "FAILED its self-test: in bfloat16 with head dim 64, dK differs" in text
    assert "passed its self-test" in text


@pytest.mark.parametrize("ignored", ["attn_mask", "alibi_slopes", "sinks", "rng_state", "cu_seqlens_q"])
def test_features_are_tested_when_a_call_first_uses_one(pretend, ignored):
    class Forgetful(StandIn):
        def forward(self, call, query, key, value, extras, *rest):
            return super().forward(call, query, key, value, extras._replace(**{ignored: None}), *rest)

    def with_a_feature():
        if ignored != "cu_seqlens_q":
            return sdpa(*qkv(CPU), softcap=30.0)
        tokens, offsets = torch.ones(9, 2, 16), torch.tensor([0, 4, 9])
        return attnmux.varlen_attention(tokens, tokens, tokens, offsets, offsets, 5, 5)

    pretend("sm_80", Forgetful("cuda"))
    with served_by("cuda"):
        sdpa(*qkv(CPU))
    with served_by("math"), pytest.warns(UserWarning, match="failed its self-test.*(with a mask|on packed)"):
        with_a_feature()
    pretend("sm_80", StandIn("aotriton"))
    with served_by("aotriton"):
        with_a_feature()


def test_the_first_call_may_come_under_transforms(pretend):
    pretend("sm_80", backend := StandIn("cuda"))
    with served_by("cuda", 1):
        torch.vmap(torch.func.grad(lambda *tensors: sdpa(*tensors).sum()))(*qkv(CPU))
    assert backend.runs == {"forward": 2, "backward": 2}
