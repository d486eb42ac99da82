"""Merging attention over disjoint sets of keys, in PyTorch ops.

With w[i] = softmax(lses)[i], the result is sum(w[i] * outputs[i]). A part whose LSE is either infinity is empty.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def _weights(lses: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Which parts are empty and each part's weight, both (parts, ..., 1), and the merged LSE."""
    stacked = torch.stack(tuple(lses))
    empty = stacked.isinf()
    stacked = torch.where(empty, -torch.inf, stacked)
    no_key = empty.all(0)
    peak = torch.where(no_key, 0.0, stacked.detach().amax(0))
    weights = torch.exp(stacked - peak)
    total = torch.where(no_key, 1.0, weights.sum(0))
    return empty.unsqueeze(-1), (weights / total).unsqueeze(-1), torch.where(no_key, -torch.inf, peak + total.log())


def differentiable_forward(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """In a form that autograd and torch.func can see through. The output has the LSEs' dtype."""
    empty, weights, lse = _weights(lses)
    out = torch.where(empty[0], 0.0, outputs[0]) * weights[0]
    for index in range(1, len(outputs)):
        out = out + torch.where(empty[index], 0.0, outputs[index]) * weights[index]
    if outputs[0].dtype == out.dtype:  # the rounded weights may add up to more than 1, and there is no room for that
        has_infinity = outputs[0].isinf() & ~empty[0]
        for index in range(1, len(outputs)):
            has_infinity = has_infinity | (outputs[index].isinf() & ~empty[index])
        out = out.where(has_infinity, out.clamp(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max))
    return out, lse


def forward(outputs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    for result, values in zip((out, lse), differentiable_forward(outputs, lses), strict=True):
        result.copy_(values)


def gradients(
    grad_out: Tensor, grad_lse: Tensor | None, outputs: Sequence[Tensor], lses: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Those of the outputs and of the LSEs, in the LSEs' dtype. Differentiable too."""
    empty, weights, _ = _weights(lses)
    grad_out = grad_out.to(weights.dtype)
    parts = [torch.where(is_empty, 0.0, part) for is_empty, part in zip(empty, outputs, strict=True)]
    grad_weights = torch.stack([(grad_out * part).sum(-1, keepdim=True) for part in parts])
    centred = grad_weights - (grad_weights * weights).sum(0)
    if grad_lse is not None:
        centred = centred + grad_lse.unsqueeze(-1)
    grad_outputs = [
        torch.where(is_empty, 0.0, grad_out * weight) for is_empty, weight in zip(empty, weights, strict=True)
    ]
    return grad_outputs, list(torch.where(empty, 0.0, centred * weights).squeeze(-1))


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    outputs: Sequence[Tensor],
    lses: Sequence[Tensor],
    grad_outputs: Sequence[Tensor],
    grad_lses: Sequence[Tensor],
) -> None:
    of_outputs, of_lses = gradients(grad_out, grad_lse, outputs, lses)
    for grad, values in zip((*grad_outputs, *grad_lses), (*of_outputs, *of_lses), strict=True):
        grad.copy_(values)
