"""Inputs on which torch's own CPU kernels break the accuracy rule."""

import pytest
import torch
from checks import assert_meets_rule, run
from targets import Target, any_call

import attnmux
from attnmux._accuracy import FLOORS

TARGET = Target("cpu", "torch", any_call)
in_each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)


def check_passes(query, key, value, grad_out, forward="torch", backward="torch"):
    out, _, state = attnmux.attention_forward(query, key, value, backend=forward)
    grads = attnmux.attention_backward(grad_out, query, key, value, out, state, backend=backward)
    results = dict(zip(("out", "grad_query", "grad_key", "grad_value"), (out, *grads), strict=True))
    assert_meets_rule(results, query=query, key=key, value=value, grad_out=grad_out)


def four_normal_tensors(length):
    return torch.randn(4, 1, 2, length, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("forward", "backward"), [("torch", "torch"), ("torch", "math"), ("math", "torch")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("score", [-120.0, -2e3, 5e4, -1e8, 1e8])
def test_huge_equal_scores(forward, backward, dtype, score):
    query, key, value, grad_out = four_normal_tensors(100)
    query.zero_()[..., 0], key[..., 0] = 8, score
    check_passes(*(tensor.to(dtype) for tensor in (query, key, value, grad_out)), forward, backward)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gradients_whose_halves_cancel(dtype):
    query, key, value, grad_out = four_normal_tensors(1024)
    sign = torch.tensor([1.0, -1.0]).repeat_interleave(512)[:, None]
    check_passes(*(tensor.to(dtype) for tensor in (query * 0.3, key + 2, value + sign, grad_out + sign)))


@in_each_dtype
@pytest.mark.parametrize("length", [9, 700])
@pytest.mark.parametrize("return_lse", [False, True])
def test_an_average_of_the_largest_values_is_finite(dtype, length, return_lse):
    query, key, value, _ = four_normal_tensors(length).to(dtype)
    largest = torch.finfo(dtype).max
    ordinary = attnmux.scaled_dot_product_attention(query, key, value, return_lse=return_lse, backend="torch")
    value[..., :16], value[..., 16:32], value[..., 3, 63] = largest, -largest, torch.inf
    out = attnmux.scaled_dot_product_attention(query, key, value, return_lse=return_lse, backend="torch")
    out, ordinary = (out[0], ordinary[0]) if return_lse else (out, ordinary)
    assert ((out[..., :32].double() / value[..., :32] - 1).abs() <= FLOORS[dtype]).all()
    assert torch.equal(out[..., 32:63], ordinary[..., 32:63])
    assert not out[..., 63].isfinite().any()


@in_each_dtype
@pytest.mark.parametrize(("length", "kept"), [(12, 5), (600, 203)])
@pytest.mark.parametrize("change", ["scores", "values"])
def test_later_tokens_leave_the_bits_of_earlier_rows(dtype, length, kept, change):
    query, key, value, grad_out = four_normal_tensors(length).to(dtype)
    before = run(TARGET, grad_out, query=query, key=key, value=value, is_causal=True)
    if change == "scores":
        query[:, 0, kept:] *= 300
        key[:, 0, kept:] *= 300
    else:
        value[:, 0, kept:] = torch.finfo(dtype).max
    after = run(TARGET, grad_out, query=query, key=key, value=value, is_causal=True)
    for name in ("out", "grad_query"):
        assert torch.equal(before[name][:, :, :kept], after[name][:, :, :kept]), name
    for name in before:
        assert torch.equal(before[name][:, 1], after[name][:, 1]), name
