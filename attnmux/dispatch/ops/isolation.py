"""Keeps a derivative that is not finite inside its packed sequence, where autograd differentiates `math`'s own ops.

Those multiply all sequences at once and give the others weight 0, which stops no NaN. So such derivatives are taken
out before the products, and travel by a term that is always 0 and joins only the tokens of one sequence.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnmux._private import SingleLevelFunction, allow_single_level, below_autograd, require, set_forward_grad
from attnmux.backends._math.packed import rising_offsets
from attnmux.dispatch.ops.library import TAGS, library
from attnmux.problem import Extras

# A copy whose tangent, or else whose gradient, has 0 for what is not finite. An op, because torch.func takes no
# autograd function from inside a kernel.
library.define("with_finite_derivative(Tensor tensor, bool of_tangent) -> Tensor", tags=TAGS)
_with_finite_derivative = torch.ops.attnmux.with_finite_derivative.default


def _finite(tensor: Tensor) -> Tensor:
    return torch.where(tensor.isfinite(), tensor, 0.0)


class _FiniteDerivative(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, of_tangent: bool) -> Any:
        ctx.of_tangent = of_tangent
        with torch.enable_grad(), set_forward_grad(True), below_autograd():
            return _with_finite_derivative(tensor, of_tangent)  # for the transforms around this one

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad if ctx.of_tangent else _finite(grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        with set_forward_grad(True):  # or an outer forward-mode transform would lose its tangent
            return _finite(tangent) if ctx.of_tangent else tangent.clone()


def _zeros_from(tensor: Tensor) -> Tensor:
    """(tokens, heads)."""
    return (tensor.nan_to_num() * 0).sum(-1)


def _sequences(offsets: Any, tokens: int) -> Tensor:
    """Of each token, from 1. Those before the first offset or after the last count as two more."""
    return torch.searchsorted(rising_offsets(offsets, tokens), torch.arange(tokens, device=offsets.device), right=True)


def _link(query: Tensor, key: Tensor, value: Tensor, extras: Extras, heads: int) -> Tensor:
    """Zeros, (queries, heads), each of which depends on all that its row of the output may use."""
    assert extras.cu_seqlens_k is not None
    of_queries, of_keys = _sequences(extras.cu_seqlens_q, query.shape[0]), _sequences(extras.cu_seqlens_k, key.shape[0])
    link = _zeros_from(query)
    for zeros in (_zeros_from(key), _zeros_from(value)):
        sums = zeros.new_zeros(extras.cu_seqlens_k.shape[0] + 1, zeros.shape[1]).index_add(0, of_keys, zeros)
        link = link + sums.repeat_interleave(heads // max(zeros.shape[1], 1), 1)[of_queries]
    return link if extras.sinks is None else link + _zeros_from(extras.sinks[:, None]).to(link.dtype)


def isolated(
    attend: Callable[..., tuple[Tensor, Tensor]], query: Tensor, key: Tensor, value: Tensor, extras: Extras
) -> tuple[Tensor, Tensor]:
    """The output and statistics that `attend` gives for these arguments."""
    if extras.cu_seqlens_q is None:
        return attend(query, key, value, extras)
    out, stats = attend(*[_with_finite_derivative(tensor, True) for tensor in (query, key, value)], extras)
    link = torch.where(stats[..., 1].T.isneginf(), 0.0, _link(query, key, value, extras, out.shape[1]))[..., None]
    return _with_finite_derivative(out, False) + link, _with_finite_derivative(stats, False) + link.transpose(0, 1)


def _autograd_kernel(tensor: Tensor, of_tangent: bool) -> Any:
    require("SingleLevelFunction")
    with allow_single_level():
        return _FiniteDerivative.apply(tensor, of_tangent)


def _batched(info: Any, axes: tuple[int, None], tensor: Tensor, of_tangent: bool) -> tuple[Tensor, int]:
    return _with_finite_derivative(tensor, of_tangent), axes[0]


library.impl("with_finite_derivative", lambda tensor, of_tangent: tensor.clone(), "CompositeExplicitAutograd")
library.impl("with_finite_derivative", _autograd_kernel, "Autograd")
torch.library.register_vmap("attnmux::with_finite_derivative", _batched, lib=library)
torch.library.register_fake("attnmux::with_finite_derivative", lambda tensor, _: torch.empty_like(tensor), lib=library)
