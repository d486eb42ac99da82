"""Whichever call comes after one with a bad index value raises its error, once, and writes nothing."""

import pytest
import torch
from calls import randn

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends._index_errors import Kind
from attnmux.backends._math.packed import Packing


def prepared_calls(device):
    (x,) = randn(device, (2, 2, 8, 16))
    offsets = torch.tensor([0, 2], device=device)
    out, lse, state = attnmux.attention_forward(x, x, x)
    compiled = torch.compile(lambda x: sdpa(x, x, x), backend="aot_eager", fullgraph=True)
    return {
        "dense": lambda: sdpa(x, x, x),
        "packed": lambda: attnmux.varlen_attention(x[0], x[0], x[0], offsets, offsets, 2, 2),
        "attention_forward": lambda: attnmux.attention_forward(x, x, x),
        "attention_backward": lambda: attnmux.attention_backward(out, x, x, x, out, state),
        "merge": lambda: attnmux.merge_attn_states([out], [lse]),
        "compiled": lambda: compiled(x),
        "vmap": lambda: torch.vmap(sdpa)(x, x, x),
    }


def leave_an_error(device):
    Packing.of(Kind.QUERY_OFFSET, torch.tensor([0, 9], device=device), 4)
    if device.type == "cuda":
        torch.cuda.synchronize()


@pytest.mark.filterwarnings("ignore:a GPU call fell back")
def test_each_call_raises_it_once(device):
    for call in prepared_calls(device).values():
        leave_an_error(device)
        with pytest.raises(ValueError, match=r"in an earlier call.*cu_seqlens_q\[1\] is 9"):
            call()
        call()


def test_autograd_finishes_its_backward_pass_first(device):
    (x,) = randn(device, (2, 2, 8, 16))
    leaf = x.clone().requires_grad_()
    out, lse = sdpa(leaf, x, x, return_lse=True)
    loss = attnmux.merge_attn_states([out, x], [lse, lse])[0].sum()
    leave_an_error(device)
    loss.backward()
    assert leaf.grad.any()
    with pytest.raises(ValueError, match="in an earlier call"):
        sdpa(x, x, x)


def test_nothing_is_written(device):
    (x,) = randn(device, (2, 2, 8, 16))
    out = torch.zeros_like(x)
    leave_an_error(device)
    with pytest.raises(ValueError, match="in an earlier call"):
        sdpa(x, x, x, out=out)
    assert not out.any()
