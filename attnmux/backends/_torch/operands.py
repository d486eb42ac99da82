"""Tensors in and out of the GPU kernels that torch ships, which check little and cannot address every view."""

import torch
from torch import Tensor

from attnmux.backends._interface import Call
from attnmux.problem import Problem

ALIGNMENT = 8  # elements, which is 16 bytes or more


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def size_refusals(problem: Problem) -> list[str]:
    # Beyond these a launch fails, a 32-bit offset wraps, or the tensor cores' truncating sums show their bias.
    limits = "needs lengths up to 32768, batch and heads below 65536, and tensors below 2^31 elements"
    return [limits] if problem.large else []


def _is_addressable(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    width = tensor.shape[3]
    return (
        inner == 1
        and width % ALIGNMENT == 0
        and tensor.data_ptr() % 16 == 0
        and all(stride >= width and stride % ALIGNMENT == 0 for stride in outer)
        and sum(map(int.__mul__, tensor.shape, outer)) < 2**31
    )


def addressable(tensor: Tensor) -> Tensor:
    """The tensor if its rows are aligned and within 32-bit reach, or else a copy, with zeros to fill each row."""
    if _is_addressable(tensor):
        return tensor
    width = tensor.shape[3]
    if width % ALIGNMENT == 0:
        return tensor.new_empty(tensor.shape).copy_(tensor)
    padded = tensor.new_zeros(*tensor.shape[:3], round_up(width))
    padded[..., :width] = tensor
    return padded


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def trimmed(tensor: Tensor, like: Tensor) -> Tensor:
    """Without the columns that `addressable` added to `like`."""
    return tensor if tensor.shape[3] == like.shape[3] else tensor[..., : like.shape[3]]


def as_output(call: Call, result: Tensor, query: Tensor, out: Tensor | None) -> Tensor:
    if out is not None:
        return out.copy_(result)
    if result.dtype == query.dtype and call.is_laid_out(result, query):
        return result
    return call.new_output(query).copy_(result)


def stats_from_lse(lse: Tensor) -> Tensor:
    """As the offset, an LSE leaves a log-sum of 0: the pair that a complex cast gives."""
    return torch.view_as_real(lse.to(lse.dtype.to_complex(), memory_format=torch.contiguous_format))
