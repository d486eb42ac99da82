"""The kernels for serving in the `ck` library, under emulation: the tests that real GPUs get, collected again."""

import pytest
from caches import Server

from attnmux.backends import _device, _registry
from tests import emulator
from tests.accuracy.bad_indices.conftest import real_gpu, unchecked  # noqa: F401
from tests.accuracy.bad_indices.test_bad_append_indices import *  # noqa: F403
from tests.accuracy.bad_indices.test_bad_flash_attn_indices import *  # noqa: F403
from tests.accuracy.bad_indices.test_bad_packed_offsets import *  # noqa: F403
from tests.accuracy.bad_indices.test_bad_paged_indices import *  # noqa: F403
from tests.accuracy.bad_indices.test_bad_vllm_indices import *  # noqa: F403
from tests.accuracy.bad_indices.test_error_reporting import *  # noqa: F403
from tests.accuracy.dense.test_extreme_values import test_merging_the_largest_values, test_the_largest_values_in_a_cache  # noqa: F401
from tests.accuracy.serving.test_append import *  # noqa: F403
from tests.accuracy.serving.test_decoding import *  # noqa: F403
from tests.accuracy.serving.test_paged import *  # noqa: F403
from tests.accuracy.serving.test_vllm import *  # noqa: F403

# Two targets between them have both wave sizes. gfx950 reads LDS in its own way, and gets each layout of a cache.
_THOROUGH = ("gfx942", "gfx950", "gfx1201")
EVERY_RUN = (r"^(?!.*gfx950)", r"test_(several_queries_a_sequence|every_fp8_value_is_read_exactly|v1)\[")


@pytest.fixture(
    params=[pytest.param(each, marks=() if each in _THOROUGH else pytest.mark.exhaustive) for each in emulator.TARGETS]
)
def server(request, ck_backend, monkeypatch):
    monkeypatch.setattr(_device, "architecture", lambda device: request.param)
    monkeypatch.setitem(_registry.BACKENDS, "ck", ck_backend)
    _registry.forget_choices()
    with emulator.Device(request.param, compute_units=8):
        yield Server("cpu", "ck")
    _registry.forget_choices()
