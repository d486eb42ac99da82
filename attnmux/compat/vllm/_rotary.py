"""`rotary_embedding` and `batched_rotary_embedding`."""

import torch
from torch import Tensor

from attnmux._checks import check_count, check_flag, check_shape, check_tensor
from attnmux.backends._index_errors import raise_pending, reject
from attnmux.backends._kvcache import Rotary, position_fault
from attnmux.compat.vllm._ops import registered
from attnmux.dispatch.inputs import values
from attnmux.dispatch.inputs.overlap import check_apart
from attnmux.dispatch.planning import writes
from attnmux.problem import DTYPES, INDEX_DTYPES


def _by_head(name: str, tensor: Tensor, positions: Tensor, head_size: int) -> Tensor:
    """As (..., heads, head_size), with positions' dimensions first."""
    leading, rest = tensor.shape[: positions.dim()], tuple(tensor.shape[positions.dim() :])
    if leading == positions.shape and len(rest) == 1 and rest[0] % head_size == 0:
        return tensor.unflatten(-1, (rest[0] // head_size, head_size))
    if leading != positions.shape or rest[1:] != (head_size,):
        raise ValueError(
            f"{name} must have the shape of positions, {tuple(positions.shape)}, and then heads * {head_size} or "
            f"(heads, {head_size}); got {tuple(tensor.shape)}"
        )
    return tensor


def _rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    table: Tensor,
    is_neox: bool,
    rot_dim: int | None,
    offsets: Tensor | None,
) -> None:
    check_tensor("query", query, None, DTYPES)
    raise_pending(query.device)
    check_tensor("positions", positions, query.device, INDEX_DTYPES)
    check_tensor("cos_sin_cache", table, query.device, DTYPES)
    check_shape("cos_sin_cache", table, "(positions, rot_dim)", None, rot_dim)
    rows, width = table.shape
    if rows == 0 or width % 2 != 0 or not 0 < width <= head_size:
        raise ValueError(f"cos_sin_cache needs rows of an even width from 2 to {head_size}, got {(rows, width)}")
    named = {"query": _by_head("query", query, positions, head_size)}
    if key is not None:
        check_tensor("key", key, query.device, (query.dtype,))
        named["key"] = _by_head("key", key, positions, head_size)
    positions = positions.flatten()
    if offsets is not None:
        check_tensor("cos_sin_cache_offsets", offsets, query.device, INDEX_DTYPES)
        offsets = offsets.flatten()
        check_shape("cos_sin_cache_offsets", offsets, "(tokens,)", len(positions))
    rotary = Rotary(table[:, : width // 2], table[:, width // 2 :], not is_neox)
    if values.checks_values(positions):
        reject(position_fault(positions, offsets, rotary))
    check_apart("query", query, [("key", key), ("cos_sin_cache", table)])
    if key is not None:
        check_apart("key", key, [("cos_sin_cache", table)])
    torch.autograd.graph.increment_version(named.values())

    tensors = [tensor for tensor in named.values() if tensor.numel()]
    if not tensors:
        return
    by_token = [tensor.reshape(-1, *tensor.shape[-2:]) for tensor in tensors]
    writes.rotate(by_token, positions, offsets, rotary)
    for tensor, rotated in zip(tensors, by_token, strict=True):
        if rotated.data_ptr() != tensor.data_ptr():  # its tokens have no single stride, so `reshape` copied it
            tensor.copy_(rotated.view(tensor.shape))


_rotate_op = registered(
    "vllm_rotary_embedding",
    "Tensor positions, Tensor(a!) query, Tensor(b!)? key, SymInt head_size, Tensor cos_sin_cache, bool is_neox, "
    "SymInt? rot_dim, Tensor? cos_sin_cache_offsets",
    _rotate,
)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> None:
    """Rotates query and key in place.

    Args:
        positions: (tokens,) or (batch, length).
        query: positions' shape, then heads * head_size or (heads, head_size). So is `key`, or None.
        cos_sin_cache: (positions, rot_dim), each row's cosines and then its sines.
        is_neox: pairs element i with i + rot_dim / 2, and not 2i with 2i + 1.
    """
    head_size = check_count("head_size", head_size, 1)
    _rotate_op(positions, query, key, head_size, cos_sin_cache, check_flag("is_neox", is_neox), None, None)


def batched_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rot_dim: int,
    cos_sin_cache_offsets: Tensor,
) -> None:
    """`rotary_embedding` with several tables end to end: each token's offset is added to its position."""
    head_size, rot_dim = check_count("head_size", head_size, 1), check_count("rot_dim", rot_dim, 2)
    is_neox = check_flag("is_neox", is_neox)
    _rotate_op(positions, query, key, head_size, cos_sin_cache, is_neox, rot_dim, cos_sin_cache_offsets)
