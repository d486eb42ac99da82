"""Real activations: attention sinks, outlier channels and tiny gradients, which random inputs lack."""

import os

import pytest
import real_activations
from checks import check
from targets import on_every_target

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def layers():
    try:
        return real_activations.load()
    except (ImportError, OSError) as error:
        if os.environ.get("CI") or os.environ.get("ATTNMUX_REQUIRE_GPU") == "1":
            raise
        pytest.skip(f"{real_activations.CACHE} is absent, and the model could not be loaded: {error}")


@on_every_target
@pytest.mark.parametrize("layer", real_activations.LAYERS)
def test_smollm2_layer(target, layer, layers):
    tensors = {name: tensor.to(target.device) for name, tensor in layers[layer].items()}
    assert (tensors["query"].shape, tensors["key"].shape) == ((1, 9, 500, 64), (1, 3, 500, 64))
    check(target, **tensors, is_causal=True, enable_gqa=True)
