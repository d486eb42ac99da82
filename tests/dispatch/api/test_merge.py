"""`merge_attn_states`: its arguments, and its place in autograd and the compilers."""

import pytest
import torch
from calls import assert_same, opcheck, qkv, randn, with_gradients

from attnmux import merge_attn_states
from attnmux import scaled_dot_product_attention as sdpa

CPU = torch.device("cpu")


def parts(dtype=torch.float64):
    return randn(CPU, *[(2, 3, 4)] * 3, *[(2, 3)] * 3, dtype=dtype, grad=True)


def merge(*tensors):
    return merge_attn_states(tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :])


def in_three_parts(query, key, value):
    keys, values = (each.tensor_split((7, 7), 2) for each in (key, value))
    states = [sdpa(query, *pair, return_lse=True) for pair in zip(keys, values, strict=True)]
    return merge_attn_states([out for out, _ in states], [lse for _, lse in states])


@pytest.mark.parametrize("compiled", [False, True])
def test_parts_merge_into_one_pass(device, compiled):
    inputs = qkv(device, grad=True)
    function = torch.compile(in_three_parts, fullgraph=True, backend="aot_eager") if compiled else in_three_parts
    assert_same(with_gradients(function, inputs), with_gradients(lambda *qkv: sdpa(*qkv, return_lse=True), inputs))


def test_derivatives_of_every_kind():
    def with_empty_parts(*tensors):
        hidden = torch.tensor([[-torch.inf, torch.inf, 0]] * 2, dtype=torch.float64)
        return merge(tensors[0] + hidden[..., None], *tensors[1:3], tensors[3] + hidden, *tensors[4:])

    assert torch.autograd.gradcheck(with_empty_parts, parts(), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(with_empty_parts, parts(), fast_mode=True)
    assert_same(torch.vmap(with_empty_parts, (None,) * 5 + (0,))(*parts()[:5], parts()[5][None]),
                [each[None] for each in with_empty_parts(*parts())])  # fmt: skip


def test_opcheck():
    inputs = parts(torch.float32)
    inputs[0] = inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
    assert merge(*inputs)[0].stride() == inputs[0].stride()
    opcheck(merge, inputs, (torch.ops.attnmux.merge.default, torch.ops.attnmux.merge_backward.default))


@pytest.mark.parametrize(
    ("outputs", "lses", "error", "message"),
    [
        (torch.zeros(2, 3, 4), [torch.zeros(3)] * 2, TypeError, "outputs must be a list or tuple"),
        ([], [], ValueError, "at least 1, got 0 and 0"),
        ([torch.zeros(3, 4)] * 2, [torch.zeros(3)], ValueError, "got 2 and 1"),
        ([torch.zeros(4)], [torch.zeros(())], ValueError, "at least 2 dimensions"),
        ([torch.zeros(3, 4), torch.zeros(3, 5)], [torch.zeros(3)] * 2, ValueError, r"outputs\[1\] must have shape"),
        ([torch.zeros(3, 4), torch.zeros(3, 4).half()], [torch.zeros(3)] * 2, TypeError, r"outputs\[1\] must have dt"),
        ([torch.zeros(3, 4)], [torch.zeros(4)], ValueError, r"lses\[0\] must have shape \(3,\)"),
        ([torch.zeros(3, 4).half()], [torch.zeros(3).half()], TypeError, r"lses\[0\] must have dtype torch.float32"),
        ([torch.zeros(3, 4)], [torch.zeros(3, device="meta")], ValueError, r"lses\[0\] must be on the device of"),
    ],
)
def test_bad_arguments(outputs, lses, error, message):
    with pytest.raises(error, match=message):
        merge_attn_states(outputs, lses)
