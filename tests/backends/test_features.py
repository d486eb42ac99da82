"""Kernels declare the features that they support, and refuse every other."""

import enum

import pytest
import torch
from stand_ins import stub_libraries

from attnmux.backends import _registry
from attnmux.dispatch.planning import select
from attnmux.problem import Feature, Problem
from tools.config import slim

DENSE = Problem(torch.device("cpu"), torch.bfloat16, 64, 64)
PAGED = DENSE.on_cache(torch.bfloat16)
PROBLEMS = {
    "dense": DENSE,
    "on a GPU": DENSE._replace(device=torch.device("meta")),
    "decoding": DENSE._replace(decoding=True),
    "packed": DENSE.needing(Feature.PACKED),
    "paged": PAGED,
    "paged, decoding": PAGED._replace(decoding=True),
    "a write": PAGED.needing(Feature.CACHE_WRITES),
}


class MadeUp(enum.Enum):
    TELEPATHY = "telepathy", None

    __init__ = Feature.__init__


@pytest.mark.parametrize("kind", PROBLEMS)
def test_every_backend_refuses_a_feature_that_no_kernel_has_claimed(pretend, monkeypatch, kind):
    stub_libraries(pretend, monkeypatch)
    assert {"cuda", "math"} <= set(select.eligible_backends(PROBLEMS[kind])[0])
    accepting, refusals = select.eligible_backends(PROBLEMS[kind].needing(MadeUp.TELEPATHY))
    assert not accepting
    assert [name for name in refusals if "does not support telepathy" in refusals[name]] == list(_registry.BACKENDS)


def test_math_has_every_feature():
    math = _registry.BACKENDS["math"]
    assert set(Feature) == set().union(*[math.kernels(problem).supports for problem in PROBLEMS.values()])


def test_the_slim_flags_are_those_of_the_build():
    assert {feature.slim_flag for feature in Feature} - {None} == set(slim.FEATURES) - {
        "fp16",
        "uneven_k",
        "mla",
        "8bit",
    }
