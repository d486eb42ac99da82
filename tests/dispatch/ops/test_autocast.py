"""Every call takes under autocast what it takes after a cast by hand."""

import pytest
import torch
from calls import assert_same, fused_backend, randn, with_gradients

import attnmux
from attnmux import attention_backward, attention_forward, merge_attn_states, varlen_attention
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.compat import flash_attn
from attnmux.compat.flash_attn.flash_attn_interface import _flash_attn_backward, _flash_attn_forward


def packed(function):
    def call(*tensors):
        offsets = torch.arange(3, device=tensors[0].device) * 8
        return function(*[each.flatten(0, 1) for each in tensors], offsets, offsets, 8, 8)

    return call


def jagged(*tensors):
    offsets = torch.arange(3, device=tensors[0].device) * 8
    nested = [torch.nested.nested_tensor_from_jagged(each.flatten(0, 1), offsets).transpose(1, 2) for each in tensors]
    return sdpa(*nested).values()


CALLS = {
    "dense": lambda *tensors: sdpa(*tensors, return_lse=True),
    "packed": packed(varlen_attention),
    "jagged": jagged,
    "flash-attn": flash_attn.flash_attn_func,
    "flash-attn, packed": packed(flash_attn.flash_attn_varlen_func),
}


def mixed(device, grad=False):
    """As a model has them where a norm or a rotary table in fp32 follows the projection."""
    query, key, value = randn(device, *[(2, 8, 4, 16)] * 3, dtype=torch.float32)
    return [each.requires_grad_(grad) for each in (query, key, value.bfloat16())]


def autocast(device):
    return torch.autocast(device.type, torch.bfloat16)


@pytest.mark.parametrize("call", CALLS)
def test_with_gradients(device, call):
    tensors = mixed(device, grad=True)
    with autocast(device):
        actual = with_gradients(CALLS[call], tensors)
    expected = with_gradients(lambda *each: CALLS[call](*[tensor.bfloat16() for tensor in each]), tensors)
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    assert_same([each.bfloat16() for each in actual], [each.bfloat16() for each in expected])


def test_explain(device):
    with autocast(device):
        assert attnmux.explain(*mixed(device)).backend == fused_backend(device)


def explicit_step(grad_out, *tensors):
    out, lse, state = attention_forward(*tensors)
    return out, lse, *attention_backward(grad_out, *tensors, out, state)


def flash_attn_step(grad_out, *tensors):
    options = 0.0, 0.25, True, -1, -1, 0.0, None, False
    out, lse, _, _ = _flash_attn_forward(*tensors, *options)
    grads = [torch.empty_like(out) for _ in tensors]
    _flash_attn_backward(grad_out, *tensors, out, lse, *grads, *options)
    return out, lse, *grads


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("step", [explicit_step, flash_attn_step])
def test_separate_passes(device, step, compiled):
    tensors = [*randn(device, (2, 8, 4, 16), dtype=torch.float32, seed=1), *mixed(device)]
    with autocast(device):
        actual = (torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step)(*tensors)
    assert_same(actual, step(*[each.bfloat16() for each in tensors]))


class Merge(torch.nn.Module):
    def forward(self, first, second, lses):
        return merge_attn_states([first @ torch.eye(16, device=first.device), second], lses.unbind())


@pytest.mark.parametrize("form", ["eager", "compiled", "exported"])
def test_merging_a_part_that_autocast_narrowed(device, form):
    tensors = tuple(randn(device, (4, 8, 16), (4, 8, 16), (2, 4, 8), dtype=torch.float32, grad=True))
    function = Merge()
    if form != "eager":
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        function = compiled if form == "compiled" else torch.export.export(function, tensors).module()
    actual = with_gradients(autocast(device)(lambda *each: function(*each)), tensors)
    by_hand = with_gradients(lambda a, b, lses: merge_attn_states([a.bfloat16().float(), b], lses.unbind()), tensors)
    assert_same(actual, by_hand)


def test_parts_of_one_dtype_keep_it(device):
    outputs, lses = randn(device, (2, 4, 8, 16), (2, 4, 8), dtype=torch.float32)
    with autocast(device):
        actual = merge_attn_states(outputs.unbind(), lses.unbind())
    assert_same(actual, merge_attn_states(outputs.unbind(), lses.unbind()))
