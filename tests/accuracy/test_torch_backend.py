"""Inputs on which torch's own CPU backward breaks the accuracy rule."""

import pytest
import torch
from checks import assert_meets_rule

import attnmux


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
