"""Some kernels have a self-test of their own, and a failure turns off only them."""

import contextlib

import pytest
import torch
from calls import served_by
from inputs import normal
from stand_ins import stub_libraries

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import _device, _registry, _selftest
from attnmux.backends._math.attention import Math
from attnmux.backends._native.serving import few_queries
from attnmux.problem import Feature, Problem

pytestmark = [pytest.mark.filterwarnings("error:.*self-test"), pytest.mark.usefixtures("own_self_tests")]

MASK = torch.arange(300) > 40


def step(head_dim=64):
    return normal(1, 2, 1, head_dim), normal(1, 1, 300, head_dim), normal(1, 1, 300, head_dim)


@pytest.fixture
def decode_with(pretend, monkeypatch):
    """Has `math` stand in for the masked decode kernel, on what a function makes of the query and the mask."""
    stub_libraries(pretend, monkeypatch)

    def install(misread):
        masks = []

        def forward(self, call, query, key, value, extras, *rest):
            masks.append(extras.attn_mask)
            return Math().forward(call, query, key, value, extras._replace(attn_mask=misread(query, masks[-1])), *rest)

        monkeypatch.setattr(few_queries.MaskedDecode, "forward", forward)
        return masks

    return install


def test_each_head_dim_is_tested_once(decode_with):
    masks = decode_with(lambda query, mask: mask)
    for head_dim, is_tested in ((64, True), (64, False), (128, True)):
        masks.clear()
        _registry.forget_choices()
        with served_by("cuda", 1):
            sdpa(*step(head_dim), MASK, enable_gqa=True)
        assert len(masks) == 1 + 4 * is_tested


@pytest.mark.parametrize(
    "misread",
    [
        lambda query, mask: None if mask.dtype == torch.bool else mask,
        lambda query, mask: mask if mask.dtype == torch.bool else mask.isfinite(),
        lambda query, mask: mask[:, :, :1],
        lambda query, mask: None if query.shape[2] > 8 else mask,
    ],
    ids=["no bool mask", "no bias", "one row", "only with few rows"],
)
def test_after_a_failure_the_forward_kernel_serves_masks_and_the_decode_kernel_the_rest(decode_with, misread):
    decode_with(misread)
    words = "cuda backend has its kernels for decoding with a mask turned off.*differs"
    with pytest.warns(UserWarning, match=words), served_by("hopper"):
        sdpa(*step(), MASK, enable_gqa=True)
    with served_by("hopper"):
        sdpa(*step(128), MASK, enable_gqa=True)
    with served_by("cuda", 2):
        sdpa(*step(), MASK, enable_gqa=True, backend="cuda")
        sdpa(*step(), enable_gqa=True)
    assert not _selftest.failed("cuda", torch.device("cpu"))


@pytest.mark.parametrize(("kernels", "queries", "keys"), [("PackedDecode", 1, 300), ("SplitForward", 40, 3000)])
def test_the_forward_kernel_takes_over_from_the_other_ones(pretend, monkeypatch, kernels, queries, keys):
    launches = stub_libraries(pretend, monkeypatch)
    monkeypatch.setattr(_device, "multiprocessors", lambda device: 132)

    def without_offsets(self, call, query, key, value, extras, *rest):
        return Math().forward(call, query, key, value, extras._replace(cu_seqlens_q=None, cu_seqlens_k=None), *rest)

    monkeypatch.setattr(getattr(few_queries, kernels), "forward", without_offsets)
    tensors = normal(queries, 1, 64), normal(keys, 1, 64), normal(keys, 1, 64)
    with pytest.warns(UserWarning, match="turned off.*on packed sequences"):
        attnmux.varlen_attention(*tensors, torch.tensor([0, queries]), torch.tensor([0, keys]), queries, keys)
    assert launches[-1][:2] == ("hopper", "forward_packed")


@pytest.mark.parametrize("misread", [None, "intervals", "tiles"])
def test_a_backend_that_misreads_a_tile_mask_refuses_those_alone(pretend, monkeypatch, misread):
    stub_libraries(pretend, monkeypatch)

    def forward(call, query, key, value, extras, *rest):
        if extras.tile_mask is not None and misread == ("intervals" if extras.tile_bits is None else "tiles"):
            extras = extras._replace(tile_mask=extras.tile_mask.flip(2, 3))
        return Math().forward(call, query, key, value, extras, *rest)

    hopper = _registry.BACKENDS["hopper"]
    monkeypatch.setattr(hopper, "forward", forward)
    monkeypatch.setattr(hopper, "backward", Math().backward)
    qkv, mask = [normal(1, 2, 300, 64)] * 3, attnmux.prepare_mask(MASK & MASK[:, None])
    warns = pytest.warns(UserWarning, match="hopper backend has its kernels for a TileMask turned off")
    with warns if misread else contextlib.nullcontext(), served_by("hopper"):
        out = sdpa(*qkv, mask, backend=["hopper", "math"])
    assert torch.equal(out, sdpa(*qkv, mask.to_dense(), backend="math"))  # after a failure, by the bool mask
    assert attnmux.explain(*qkv, MASK).backend == "hopper"


def _reversed_distances(extras):
    return extras._replace(attn_mask=extras.attn_mask.flip(-1))


@pytest.mark.parametrize(
    ("features", "misread", "lag", "words"),
    [
        ((Feature.FLOAT_MASK, Feature.DISTANCE_BIAS), _reversed_distances, 0, "the output differs"),
        (
            (Feature.FLOAT_MASK, Feature.DISTANCE_BIAS),
            lambda extras: extras._replace(tile_mask=None),
            0,
            "the output differs",
        ),
        ((Feature.MAX_LOGIT,), lambda extras: extras, 1, "the largest score differs"),
    ],
    ids=["reversed", "no TileMask", "a lagging maximum"],
)
def test_a_bias_by_distance_and_the_largest_scores_have_tests_of_their_own(
    pretend, monkeypatch, features, misread, lag, words
):
    stub_libraries(pretend, monkeypatch)
    backend = _registry.BACKENDS["cuda"]
    problem = Problem(torch.device("cpu"), torch.bfloat16, 64, 64).needing(*features)

    def misled(call, query, key, value, extras, *rest):
        out, stats = Math().forward(call, query, key, value, misread(extras), *rest)
        return out, stats + torch.tensor([-lag, lag])

    monkeypatch.setattr(backend, "backward", Math().backward)
    monkeypatch.setattr(backend, "forward", Math().forward)
    assert _selftest._find_own_fault(backend, problem) is None
    monkeypatch.setattr(backend, "forward", misled)
    assert words in _selftest._find_own_fault(backend, problem)
