import pytest
import simulated_kernels
import torch
from targets import Target, any_call

import attnmux
from attnmux.backends import _registry


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["simulated", "cuda"])
def borrowed(request, monkeypatch):
    """Gives a borrowed backend's target, with our own kernels there for a second pass or turned off."""
    if request.param == "cpu":
        simulated_kernels.install(request.getfixturevalue("pretend"), monkeypatch)
    elif torch.version.hip:
        pytest.skip("test_torch_on_rocm.py has the calls that torch serves on an AMD GPU")
    monkeypatch.setattr(_registry, "_disabled", {})

    def target(backend, with_own_kernels):
        if backend not in attnmux.backends.available(request.param):
            pytest.skip(f"{backend} does not run on this GPU")
        attnmux.backends.enable_flash_sdp(with_own_kernels)
        return Target(request.param, backend, any_call)

    yield target
    _registry.forget_choices()
