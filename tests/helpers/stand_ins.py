"""Backends that compute on the CPU under a GPU backend's name, for tests of the choice among them."""

from collections import Counter
from types import SimpleNamespace

import torch
from calls import qkv

import attnmux
from attnmux.backends import _registry
from attnmux.backends._math.attention import Math
from attnmux.backends._native.cuda import Cuda
from attnmux.backends._native.hopper import Hopper
from attnmux.dispatch.planning import timing


class StandIn(Math):
    """Right unless `spoil` changes a result: it is given each one's name and value."""

    def __init__(self, name, refuses=lambda problem: False, spoil=lambda name, result: None):
        self.name, self.refuses, self.spoil = name, refuses, spoil
        self.runs = Counter()

    def refusals(self, problem):
        return ["cannot"] if self.refuses(problem) else []

    def forward(self, *arguments):
        self.runs["forward"] += 1
        out, stats = super().forward(*arguments)
        self.spoil("out", out)
        if stats is not None:
            self.spoil("stats", stats)
        return out, stats

    def jvp(self, *arguments):
        self.runs["jvp"] += 1
        results = super().jvp(*arguments)
        self.spoil("tangent_out", results[2])
        return results

    def backward(self, *arguments):
        self.runs["backward"] += 1
        grads = super().backward(*arguments)
        for name in ("query", "key", "value"):
            self.spoil(name, getattr(grads, name))
        return grads


class Clock:
    """Takes the place of timing's clock. Only the backends that it makes move it."""

    def __init__(self, monkeypatch):
        self.now, self.milliseconds = 0.0, {}
        monkeypatch.setattr(timing, "time", self)

    def perf_counter(self):
        return self.now

    def backend(self, name, forward, backward=0, **options):
        """Each pass takes so many milliseconds: a number, or a function that gives one or raises."""

        def spend(result_name, result):
            cost = self.milliseconds[name].get(result_name, 0)
            self.now += (cost() if callable(cost) else cost) / 1000

        self.milliseconds[name] = {"out": forward, "query": backward}
        return StandIn(name, spoil=spend, **options)


def stub_libraries(pretend, monkeypatch):
    """Gives `hopper` and `cuda` ops that do nothing. Returns the list of each (backend, op, arguments) called."""
    launches, backends = [], [Hopper(), Cuda()]

    class Ops:
        def __init__(self, backend):
            self.backend = backend

        def __getattr__(self, op):
            run = lambda *arguments: launches.append((self.backend, op, arguments)) or 0  # noqa: E731
            return SimpleNamespace(default=SimpleNamespace(_op=run, name=lambda: f"_attnmux_stubs::{op}"))

    for backend in backends:
        backend._build_info = {"backends": {backend.name: {"library": __file__, "architectures": ["sm_90"]}}}
        monkeypatch.setattr(torch.ops, f"_attnmux_{backend.name}", Ops(backend.name))
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    pretend("sm_90", *backends)
    return launches


def start_another_process():
    timing._races.clear()
    timing._compiled_shapes.clear()
    _registry.forget_choices()


def server(*tensors, **options):
    with attnmux.record() as calls:
        attnmux.scaled_dot_product_attention(*(tensors or qkv(torch.device("cpu"))), **options)
    (name,) = calls.elements()
    return name
