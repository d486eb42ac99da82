"""What `aotriton` says of its forward-mode derivative, with `math` in place of its library."""

import pytest
import torch
from calls import assert_same, qkv, served_by
from torch.autograd import forward_ad

import attnmux
from attnmux.backends._math.attention import Math
from attnmux.backends._native.aotriton import Aotriton
from attnmux.backends._native.jvp import Jvp
from tools.instances.libraries import LIBRARIES, Target

CPU = torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("error:.*self-test")


@pytest.fixture
def errors(pretend, own_self_tests, monkeypatch):
    """Each launch adds the next of these to one tangent."""
    library = next(each for each in LIBRARIES if each.has_images and each.platform == "cuda")
    backend, errors = Aotriton(), []
    backend._build_info = {"backends": {"aotriton": Target(library, ("sm_90",)).info()}}
    monkeypatch.setattr(backend, "unavailable", lambda device: [])
    monkeypatch.setattr(backend, "_add_image_set", lambda *_: None)

    def launch(self, *arguments):
        results = Math().jvp(*arguments)
        results[2][0, 0, -1] += errors.pop(0)
        return results

    monkeypatch.setattr(Jvp, "jvp", launch)
    pretend("sm_90", backend)
    return errors


def tangent(tensors, **options):
    return torch.func.jvp(lambda *t: attnmux.scaled_dot_product_attention(*t, **options), (*tensors,), (*tensors,))[1]


def test_each_dtype_is_tested_before_its_first_call(errors):
    errors += 5 * [0]
    with served_by("aotriton", 3):
        tangent(qkv(CPU))
        tangent(qkv(CPU), is_causal=True)
        tangent(qkv(CPU, dtype=torch.bfloat16))
    assert not errors


def test_a_wrong_tangent_turns_off_that_kernel_alone(errors):
    errors.append(0.5)
    tensors = qkv(CPU)
    with served_by("math", 1), pytest.warns(UserWarning, match="forward-mode AD turned off.*output's tangent differs"):
        actual = tangent(tensors)
    assert_same([actual], [tangent(tensors, backend="math")])
    assert "aotriton" not in attnmux.explain(*tensors).refusals


@pytest.mark.parametrize(
    ("dim", "options", "reason"),
    [
        (136, {}, "needs head dims up to 128 in forward-mode AD, got 136"),
        (64, {"attn_mask": torch.ones(40, dtype=torch.bool)}, "does not support bool masks in forward-mode AD"),
        (64, {"dropout_p": 0.5}, "does not support dropout in forward-mode AD"),
    ],
)
def test_explain_says_what_the_kernel_lacks(errors, dim, options, reason):
    query, key, value = qkv(CPU, dim=dim, grad=True)
    with forward_ad.dual_level():
        explanation = attnmux.explain(query, forward_ad.make_dual(key, key), value, **options)
    assert (explanation.backend, explanation.refusals["aotriton"][0]) == ("math", reason)
