"""Ranks, broadcasting, empty dimensions and memory order, against torch's unfused attention."""

import pytest
import torch
from calls import assert_same, fused_backend, qkv, randn, served_by, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnmux import scaled_dot_product_attention as sdpa

CPU = torch.device("cpu")

SHAPES = {
    "2-D": ((5, 8), (7, 8), (7, 8)),
    "3-D": ((3, 5, 8), (3, 7, 8), (3, 7, 8)),
    "5-D": ((2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8)),
    "5-D broadcast": ((2, 1, 2, 5, 8), (1, 3, 2, 7, 8), (3, 1, 7, 8)),
    "one query batch": ((1, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)),
    "one query head": ((2, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)),
    "one key head": ((2, 3, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8)),
    "mixed ranks": ((5, 8), (2, 3, 7, 8), (7, 8)),
    "gqa, one value head": ((2, 4, 5, 8), (2, 2, 7, 8), (2, 1, 7, 8)),
    "gqa, coprime heads": ((2, 12, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8)),
}
EMPTY = {
    "batch": ((0, 2, 5, 8), (0, 2, 7, 8), (0, 2, 7, 8)),
    "broadcast batch": ((0, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)),
    "heads": ((2, 0, 5, 8), (2, 0, 7, 8), (2, 0, 7, 8)),
    "broadcast heads": ((2, 0, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8)),
    "queries": ((2, 2, 0, 8), (2, 2, 7, 8), (2, 2, 7, 8)),
    "keys": ((2, 2, 5, 8), (2, 2, 0, 8), (2, 2, 0, 8)),
    "head dim": ((2, 2, 5, 0), (2, 2, 7, 0), (2, 2, 7, 8)),
    "value dim": ((2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 0)),
}


def unfused(query, key, value, *masks, **arguments):
    with sdpa_kernel(SDPBackend.MATH):
        tensors = (tensor.double() for tensor in (query, key, value, *masks))
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **arguments).to(query.dtype)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("fused", [True, False])
def test_ranks_and_broadcasting(device, name, fused):
    tensors = randn(device, *SHAPES[name], grad=True)
    arguments = {"is_causal": True, "enable_gqa": "gqa" in name}
    backend = fused_backend(device) if fused else "math"
    with served_by(backend):
        actual = with_gradients(lambda *t: sdpa(*t, **arguments, backend=backend), tensors)
    assert_same(actual, with_gradients(lambda *t: unfused(*t, **arguments), tensors))


@pytest.mark.parametrize("mask", [(), (7,), (5, 1), (2, 5, 7), (3, 1, 1, 7), (2, 1, 1, 5, 7), (2, 3, 2, 5, 7)], ids=str)
def test_mask_gradient_has_the_masks_shape(mask):
    tensors = randn(CPU, *SHAPES["5-D"], mask, dtype=torch.float64, grad=True)
    actual, expected = with_gradients(sdpa, tensors), with_gradients(unfused, tensors)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", EMPTY)
def test_empty_dimension(device, name):
    def formula(query, key, value):
        return ((query.double() @ key.double().mT).softmax(-1) @ value.double()).to(query.dtype)

    tensors = randn(device, *EMPTY[name], grad=True)
    with served_by("math"):
        actual = with_gradients(lambda *t: sdpa(*t, scale=1, backend=fused_backend(device)), tensors)
    assert_same(actual, with_gradients(formula, tensors))


def test_no_keys_give_an_lse_of_minus_infinity():
    _, lse = sdpa(*qkv(CPU, keys=0), return_lse=True)
    assert lse.shape == (2, 4, 24)
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize("fused", [True, False])
def test_results_follow_the_memory_order_of_their_inputs(device, fused):
    packed, key, value = randn(device, (2, 24, 3, 4, 16), (40, 2, 4, 16), (2, 4, 16, 40), grad=True)
    tensors = packed[:, :, 0].transpose(1, 2), key.permute(1, 2, 0, 3), value.mT
    results = with_gradients(lambda *t: sdpa(*t, backend=fused_backend(device) if fused else "math"), tensors)
    by_token = (24 * 64, 16, 64, 1)
    assert [each.stride() for each in results] == [by_token, by_token, (64, 16, 128, 1), (2560, 640, 16, 1)]


def test_out_whose_batch_dimensions_do_not_merge():
    tensors = randn(CPU, *SHAPES["5-D"])
    out = torch.empty(3, 2, 2, 5, 8).transpose(0, 1)
    sdpa(*tensors, out=out)
    assert_same([out], [unfused(*tensors)])


def test_meta_tensors():
    out, lse = sdpa(*qkv(torch.device("meta")), is_causal=True, return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == ((2, 4, 24, 16), (2, 4, 24), "meta")
