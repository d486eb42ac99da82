"""The `gpu` marker, the fixtures and the hypothesis profile that all the tests share."""

import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import attnmux
from attnmux.backends import _device, _index_errors, _order, _registry, _selftest
from attnmux.backends._native.library import NativeBackend
from attnmux.dispatch.planning import timing

pytest.register_assert_rewrite("index_faults")

settings.register_profile(
    "attnmux", derandomize=True, deadline=None, database=None, print_blob=False, suppress_health_check=list(HealthCheck)
)
settings.load_profile("attnmux")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    # The largest GPU cases need most of a small GPU's memory, so there they run one at a time.
    return 0 if torch.cuda.is_available() else min(torch.get_num_threads(), 4)


def pytest_configure(config):
    # Tests expect the usual order, on any GPU and in the processes that they start. Those of timing turn it on.
    os.environ["ATTNMUX_BENCHMARK"] = "0"
    attnmux.backends.benchmark = False
    if getattr(config.option, "numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"  # for the workers, which would fight over the cores


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        reason = f"needs a GPU, and torch {torch.__version__} sees none"
        if os.environ.get("ATTNMUX_REQUIRE_GPU") == "1":
            pytest.fail(f"{reason} (ATTNMUX_REQUIRE_GPU=1)", pytrace=False)
        pytest.skip(reason)


def pytest_runtest_teardown(item):
    # Parallel workers share one GPU, so none may sit on what a large case left in its cache.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True, scope="session")
def no_real_cache(tmp_path_factory):
    os.environ["ATTNMUX_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_index_error_left():
    """Fails the test that met a bad index value, and not the one whose call would have raised it."""
    yield
    errors = []
    for device in list(_index_errors.mailboxes):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        try:
            _index_errors.raise_pending(device)
        except ValueError as error:
            errors.append(str(error))
    if errors:
        pytest.fail(f"the test left an error pending: {'; '.join(errors)}", pytrace=False)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def serving_everything(request):
    """Names the CPU's backends, so that `activate` leaves no call to torch for want of a fused kernel."""
    on_gpu = "device" in request.fixturenames and request.getfixturevalue("device").type != "cpu"
    with contextlib.nullcontext() if on_gpu else attnmux.backends.sdpa_kernel(["torch", "math"]):
        yield


@pytest.fixture
def no_times(monkeypatch, tmp_path):
    """The test starts in the usual order, with no times in memory or on disk, and leaves none behind."""
    monkeypatch.setenv("ATTNMUX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(timing, "_races", {})
    monkeypatch.setattr(timing, "_compiled_shapes", {})
    monkeypatch.setattr(timing, "_reported", set())
    monkeypatch.setattr(_registry, "_disabled", {})
    monkeypatch.setattr(_order, "_preference", _order.Library.Default)
    monkeypatch.setattr(_order, "_environment_prefers_ck", False)
    monkeypatch.setattr(attnmux.backends, "benchmark", False)


@pytest.fixture
def own_self_tests(monkeypatch):
    """As on a GPU that our tests have not run on, once each backend's general kernels have passed."""
    monkeypatch.setattr(_selftest, "_PROVEN", ())
    monkeypatch.setattr(_selftest, "_verdicts", {})
    monkeypatch.setattr(_selftest, "is_due", lambda *arguments: False)


@pytest.fixture
def pretend(monkeypatch, tmp_path, no_times):
    """`pretend("gfx942", backend, ...)` has the dispatcher take the CPU for that GPU, with these backends in place.

    The test starts with no verdicts, and leaves none behind.
    """

    def install(architecture, *backends):
        monkeypatch.setattr(_device, "architecture", lambda device: architecture)
        for backend in backends:
            monkeypatch.setitem(_registry.BACKENDS, backend.name, backend)
        _registry.forget_choices()

    # Kernels that this checkout has built must not be handed CPU tensors.
    for name, backend in list(_registry.BACKENDS.items()):
        if isinstance(backend, NativeBackend):
            monkeypatch.setitem(_registry.BACKENDS, name, type(backend)(tmp_path / "nothing built"))
    monkeypatch.setattr(_device, "devices", lambda: [torch.device("cpu")])
    monkeypatch.setattr(_selftest, "_verdicts", {})
    yield install
    _registry.forget_choices()
