import pytest
from stand_ins import Clock, StandIn

import attnmux
from attnmux.backends import _selftest


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def gpu(pretend, clock, monkeypatch):
    """`gpu("sm_80", cuda=3, torch=1)` has backends whose forward takes so many milliseconds, and returns them."""

    def install(architecture="sm_80", **milliseconds):
        backends = {name: clock.backend(name, each) for name, each in milliseconds.items()}
        absent = [StandIn(name, refuses=lambda problem: True) for name in {"cudnn", "torch"} - set(backends)]
        monkeypatch.setattr(_selftest, "_PROVEN", (architecture,))
        pretend(architecture, *backends.values(), *absent)
        attnmux.backends.benchmark = None
        return backends

    return install
