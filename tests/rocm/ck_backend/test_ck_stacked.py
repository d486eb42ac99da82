"""The kernels write the slices of one stacked gradient, with the bits that they give separate ones."""

import pytest
import torch

import attnmux
from attnmux.backends._interface import Kernels
from attnmux.compat import flash_attn as fa

OFFSETS = torch.tensor([0, 13, 36], dtype=torch.int32)
SIZES = {"": (), "varlen_": (OFFSETS, 23)}


@pytest.fixture(params=["gfx942"])
def architecture(request):
    return request.param


@pytest.mark.parametrize("form, tokens", [("", (2, 19)), ("varlen_", (40,))])
def test_a_stacked_gradient_is_written_in_place(form, tokens, gpu, monkeypatch):
    monkeypatch.delattr(Kernels, "backward_into")  # the one that copies
    qkv = torch.randn(*tokens, 3, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    grad_out, options = qkv.detach()[..., 0, :, :].clone(), {"causal": True, "deterministic": True}
    twice = [each for each in SIZES[form] for _ in range(2)]
    with attnmux.record() as calls:
        stacked = getattr(fa, f"flash_attn_{form}qkvpacked_func")(qkv, *SIZES[form], **options)
        apart = getattr(fa, f"flash_attn_{form}func")(*qkv.unbind(-3), *twice, **options)
    assert calls == {"ck": 2}
    ours, expected = (torch.autograd.grad(out, qkv, grad_out)[0] for out in (stacked, apart))
    assert expected.any() and torch.equal(ours, expected)
