"""The one rule for the strides of outputs and gradients, shared by every backend and by the fake kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _compare_strides(a: int, b: int) -> int:
    if type(a) is int and type(b) is int:
        return a - b
    # Imported here because it is slow to import, and only a compiler has symbolic strides.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return -1 if guard_or_false(a < b) else 0  # sorting asks only "less?"; if that depends on data, the order stays


def dense_strides(shape: Sequence[int], model_strides: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps for `shape`, in the memory order of a model tensor, with the last dimension innermost.

    Dimensions that the model lacks or broadcasts keep their place. Sizes and strides may be symbolic.
    """
    rank = len(shape)
    model = (0,) * (rank - len(model_strides)) + tuple(model_strides)
    places = [dim for dim in range(rank - 1) if type(model[dim]) is not int or model[dim] != 0]
    is_concrete = all(type(stride) is int for stride in model)
    by_stride: Callable[[int], Any] = int if is_concrete else functools.cmp_to_key(_compare_strides)
    outermost_first = sorted(places, key=lambda dim: by_stride(model[dim]), reverse=True)
    order = list(range(rank))
    for place, dim in zip(places, outermost_first, strict=True):
        order[place] = dim
    strides = [0] * rank
    step = 1
    for dim in reversed(order):
        strides[dim] = step
        size = shape[dim]
        step = step * (max(size, 1) if type(size) is int else torch.sym_max(size, 1))
    return tuple(strides)


_cached_dense_strides = functools.lru_cache(maxsize=1024)(dense_strides)


def real_dense_strides(shape: tuple[int, ...], model_strides: tuple[int, ...]) -> tuple[int, ...]:
    """`dense_strides` for plain ints. The usual cases are in closed form, since a cache would miss each new length."""
    if len(shape) == len(model_strides) == 4:
        a, b, c, width = shape
        a_stride, b_stride, c_stride, _ = model_strides
        if a and b and c and width and a_stride and b_stride and c_stride:
            return (
                width * (b if a_stride >= b_stride else 1) * (c if a_stride >= c_stride else 1),
                width * (a if b_stride > a_stride else 1) * (c if b_stride >= c_stride else 1),
                width * (a if c_stride > a_stride else 1) * (b if c_stride > b_stride else 1),
                1,
            )
    elif len(shape) == len(model_strides) == 3:
        a, b, width = shape
        a_stride, b_stride, _ = model_strides
        if a and b and width and a_stride and b_stride:
            return (width * b, width, 1) if a_stride >= b_stride else (width, width * a, 1)
    return _cached_dense_strides(shape, model_strides)


def is_usual_layout(heads: int, length: int, width: int, strides: tuple[int, ...]) -> bool:
    """Whether a 4-D tensor is stored as (B, H, S, D) or (B, S, H, D), with just the strides of `dense_strides`."""
    size = heads * length * width
    return size > 0 and (
        (heads > 1 and strides == (size, width, heads * width, 1)) or strides == (size, length * width, width, 1)
    )


def new_dense(model: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An uninitialised tensor in the memory order of a real one."""
    return model.new_empty_strided(shape, real_dense_strides(shape, model.stride()))


def new_gradient(tensor: Tensor) -> Tensor:
    """An uninitialised gradient for a real tensor."""
    return new_dense(tensor, tensor.shape)


def as_gradient(values: Tensor, tensor: Tensor) -> Tensor:
    """`values` in the dtype and layout of a gradient for `tensor`, copied only if they differ."""
    shape = tensor.shape
    strides = real_dense_strides(shape, tensor.stride())
    if values.stride() == strides and values.dtype == tensor.dtype:
        return values
    return tensor.new_empty_strided(shape, strides).copy_(values)


def by_head(tensor: Tensor) -> Tensor:
    """A real packed tensor, (tokens, heads, width), as a batch of one. One op, for half the host time of two."""
    (tokens, heads, width), (token_stride, head_stride, stride) = tensor.shape, tensor.stride()
    return tensor.as_strided((1, heads, tokens, width), (tokens * token_stride, head_stride, token_stride, stride))


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """With each head, along the second dimension, repeated until there are `heads`."""
    if tensor.shape[1] == heads:
        return tensor
    batch, own_heads, *inner = tensor.shape
    return tensor.unsqueeze(2).expand(batch, own_heads, heads // own_heads, *inner).flatten(1, 2)


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """With leading dimensions of 1 added."""
    shape = tensor.shape
    return tensor if len(shape) == rank else tensor.view((1,) * (rank - len(shape)) + shape)
