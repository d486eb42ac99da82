"""Under transforms too, a derivative that is not finite stays inside its packed sequence."""

import pytest
import torch
from calls import randn

from attnmux import varlen_attention

FIRST, SECOND = slice(0, 5), slice(5, 12)


def attend(query, key, value):
    offsets = torch.tensor([0, 5, 12], device=query.device)
    out, lse = varlen_attention(query, key, value, offsets, offsets, 7, 7, return_lse=True)
    return torch.cat((out, lse.T[..., None].to(out.dtype)), -1)


def by_vjp(tensors, grad):
    return torch.func.vjp(attend, *tensors)[1](grad)


def by_create_graph(tensors, grad):
    leaves = [each.clone().requires_grad_() for each in tensors]
    return torch.autograd.grad(attend(*leaves), leaves, grad, create_graph=True)


def by_autograd_around_vmap(tensors, grad):
    leaves = [each.clone().requires_grad_() for each in tensors]
    return torch.autograd.grad(torch.vmap(attend)(*[each[None] for each in leaves]), leaves, grad[None])


def by_vmap_around_vjp(tensors, grad):
    return [each[0] for each in torch.vmap(by_vjp)([each[None] for each in tensors], grad[None])]


def by_compiled_vjp(tensors, grad):
    return torch.compile(by_vjp, backend="aot_eager", fullgraph=True)(tensors, grad)


def inputs(device):
    return randn(device, (12, 4, 16), (12, 2, 16), (12, 2, 16))


@pytest.mark.filterwarnings("ignore:a GPU call fell back")
@pytest.mark.parametrize("column", [0, -1], ids=["output", "lse"])
@pytest.mark.parametrize(
    "gradients", [by_vjp, by_create_graph, by_autograd_around_vmap, by_vmap_around_vjp, by_compiled_vjp]
)
def test_nan_in_a_gradient(device, gradients, column):
    (grad,) = randn(device, (12, 4, 17), seed=1)
    clean = gradients(inputs(device), grad)
    grad[2, 1, column] = torch.nan
    spoilt = gradients(inputs(device), grad)
    for actual, expected in zip(spoilt, clean, strict=True):
        assert torch.equal(actual[SECOND], expected[SECOND]) and torch.equal(actual[:, -1], expected[:, -1])
    used = spoilt if column == 0 else spoilt[:2]  # the LSE does not depend on the values
    assert all(each[FIRST].isnan().any() for each in used)


@pytest.mark.filterwarnings("ignore:a GPU call fell back")
@pytest.mark.parametrize("spoilt", range(3), ids=["query", "key", "value"])
def test_nan_in_a_tangent(device, spoilt):
    def tangent():
        return torch.func.jvp(attend, tuple(inputs(device)), tangents)[1]

    tangents = tuple(each.flip(0) for each in inputs(device))
    clean = tangent()
    tangents[spoilt][2, 0, 0] = torch.nan
    assert torch.equal(tangent()[SECOND], clean[SECOND]) and tangent()[2, 0].isnan().any()


def test_second_derivatives_under_nested_transforms():
    def loss(tokens):
        return attend(tokens, tokens, tokens).square().sum()

    def by_formula(tokens):
        parts = [each.transpose(0, 1) for each in (tokens[FIRST], tokens[SECOND])]
        scores = [each @ each.mT / 2**0.5 for each in parts]
        squares = [
            (s.softmax(-1) @ v).square().sum() + s.logsumexp(-1).square().sum()
            for s, v in zip(scores, parts, strict=True)
        ]
        return sum(squares)

    (tokens,) = randn(torch.device("cpu"), (12, 1, 2), dtype=torch.float64)
    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            torch.testing.assert_close(outer(inner(loss))(tokens), outer(inner(by_formula))(tokens))
