"""Index values that only the device sees. tests/rocm runs the tests of this folder again, under emulation."""

import pytest
from caches import SERVERS, Server, stop_checking_values


@pytest.fixture(params=SERVERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@pytest.fixture
def unchecked(server, monkeypatch):
    """The server, with the host as blind as it is on a GPU."""
    stop_checking_values(monkeypatch)
    return server


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-math")])
def real_gpu(request, monkeypatch):
    monkeypatch.delenv("ATTNMUX_CHECK", raising=False)
    return Server.named(request.param, monkeypatch)
