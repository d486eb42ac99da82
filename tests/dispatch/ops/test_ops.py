"""The registered ops, and `attention_forward` and `attention_backward` over them."""

import functools

import pytest
import torch
from calls import BACKWARD, OpLog, assert_same, fused_backend, opcheck, qkv, randn, served_by, with_gradients
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right

import attnmux
from attnmux import attention_backward, attention_forward
from attnmux import scaled_dot_product_attention as sdpa

CPU = torch.device("cpu")


def test_opcheck_on_the_fused_backend(device):
    query, key, value = qkv(device, kv_heads=2, grad=True)
    query = query.transpose(1, 2).contiguous().transpose(1, 2)
    with served_by(fused_backend(device)):
        opcheck(functools.partial(sdpa, is_causal=True, enable_gqa=True), (query, key, value))


def test_opcheck_with_every_feature():
    def function(query, key, value, bias, sinks, slopes):
        changes = {"window": (3, 1), "softcap": 4.0, "sinks": sinks, "alibi_slopes": slopes}
        return sdpa(query, key, value, bias, 0.25, return_lse=True, **changes)

    inputs = randn(CPU, (2, 3, 2, 5, 8), (3, 1, 7, 8), (7, 4), (5, 7), (2,), grad=True)
    opcheck(function, [*inputs, torch.tensor([0.5, 0.25])])


@pytest.mark.parametrize("backend", ["torch", "math"])
@pytest.mark.parametrize("shape", [(2, 3, 5, 8), (1, 3, 1, 8), (2, 1, 5, 1), (2, 3, 0, 8)], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 2, 1, 0)], ids=str)
def test_fake_strides_are_the_real_ones(backend, shape, order):
    def strides():
        query = torch.empty_permuted(shape, order).normal_()
        shared = query[:1].expand(shape)
        out, lse, state = attention_forward(query, shared, query, backend=backend)
        grads = attention_backward(out, query, shared, query, out, state, backend=backend)
        return [each.stride() for each in (out, lse, state.stats, *grads)]

    with FakeTensorMode():
        fake = strides()
    assert strides() == fake


@pytest.mark.parametrize("backward_on_math", [False, True])
def test_explicit_pair_matches_autograd(device, backward_on_math):
    tensors = qkv(device, grad=True)
    expected = with_gradients(functools.partial(sdpa, is_causal=True, return_lse=True), tensors)
    with served_by(fused_backend(device), 1):
        out, lse, state = attention_forward(*tensors, is_causal=True)
    grad_out, grad_lse = (randn(device, each.shape, dtype=each.dtype, seed=9)[0] for each in (out, lse))
    backend = "math" if backward_on_math else None
    grads = attention_backward(grad_out, *tensors, out, state, is_causal=True, grad_lse=grad_lse, backend=backend)
    assert_same([out, lse, *grads], expected)
    assert (state.seed, state.offset) == (None, None)
    assert not any(each.requires_grad for each in (out, lse, state.stats, *grads))


@pytest.mark.parametrize("compiled", [False, True])
def test_explicit_pair_with_dropout_mask_and_sinks(compiled):
    def step(grad_out, query, key, value, bias, sinks):
        out, _, state = attention_forward(query, key, value, bias, 0.5, sinks=sinks)
        wanted = {"return_mask_grad": True, "return_sinks_grad": True}
        return out, *attention_backward(grad_out, query, key, value, out, state, bias, 0.5, sinks=sinks, **wanted)

    inputs = [*qkv(CPU, grad=True), *randn(CPU, (24, 40), (4,), grad=True)]
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    torch.manual_seed(1)
    actual = step(*randn(CPU, inputs[0].shape, seed=9), *inputs)
    torch.manual_seed(1)
    assert_same(actual, with_gradients(lambda q, k, v, bias, sinks: sdpa(q, k, v, bias, 0.5, sinks=sinks), inputs))


def test_explicit_backward_checks_what_it_is_handed():
    tensors = qkv(CPU)
    out, lse, state = attention_forward(*tensors, dropout_p=0.5)
    good = {"out": out, "state": state, "dropout_p": 0.5}
    for changes, error, message in [
        ({"dropout_p": 0.0}, ValueError, "state comes from a forward call with dropout"),
        ({"state": lse}, TypeError, "state must be"),
        ({"state": (lse, state.seed, state.offset)}, ValueError, "state.stats must have shape"),
        ({"out": out[:1]}, ValueError, "out must have shape"),
        ({"grad_lse": lse.double()}, TypeError, "grad_lse must have dtype"),
        ({"return_mask_grad": True}, ValueError, "no floating-point attn_mask"),
        ({"backend": "torch"}, attnmux.NoBackendError, "torch: does not support dropout"),
    ]:
        with pytest.raises(error, match=message):
            attention_backward(out, *tensors, **good | changes)


def test_a_mode_entered_after_forward_sees_the_backward_op():
    loss = sdpa(*qkv(CPU, grad=True)).sum()
    with OpLog() as log:
        loss.backward()
    assert BACKWARD in [op for op, _ in log.calls]


def test_explicit_pair_takes_torchs_causal_objects():
    tensors, bias = qkv(CPU, grad=True), causal_lower_right(24, 40)
    out, _, state = attention_forward(*tensors, bias)
    grads = attention_backward(*randn(CPU, out.shape, seed=9), *tensors, out, state, bias)
    same = functools.partial(sdpa, is_causal=True, causal_align="bottom_right")
    assert_same([out, *grads], with_gradients(same, tensors))
    assert attnmux.explain(*tensors, bias).backend == "math"


def test_explicit_pair_under_vmap():
    def step(query, key, value):
        out, lse, state = attention_forward(query, key, value, is_causal=True)
        return out, lse, *attention_backward(out, query, key, value, out, state, is_causal=True)

    tensors = qkv(CPU)
    assert_same(torch.vmap(step)(*tensors), step(*tensors))
