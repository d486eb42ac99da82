"""The kernels for serving in the `ck` library, under emulation: the tests that real GPUs get, collected again."""

import pytest
from caches import Server
from test_append import *  # noqa: F403
from test_bad_indices import *  # noqa: F403
from test_decoding import *  # noqa: F403
from test_extreme_values import test_merging_the_largest_values, test_the_largest_values_in_a_cache  # noqa: F401
from test_paged import *  # noqa: F403
from test_vllm import *  # noqa: F403

from attnmux.backends import _native, _registry
from tests import emulator

# Two targets between them have both wave sizes.
_THOROUGH = ("gfx942", "gfx1201")


@pytest.fixture(
    params=[pytest.param(each, marks=() if each in _THOROUGH else pytest.mark.exhaustive) for each in emulator.TARGETS]
)
def server(request, ck_backend, monkeypatch):
    monkeypatch.setattr(_native, "architecture", lambda device: request.param)
    monkeypatch.setitem(_registry.BACKENDS, "ck", ck_backend)
    _registry.forget_choices()
    with emulator.Device(request.param, compute_units=8):
        yield Server("cpu", "ck")
    _registry.forget_choices()
