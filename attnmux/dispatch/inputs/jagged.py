"""Jagged nested tensors as the plain tensors that they hold, and results as nested tensors again. No value is read."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux._private import known_lengths, nested_view, ragged_dim
from attnmux.dispatch.inputs.values import checks_values
from attnmux.problem import Extras, any_mask


def is_jagged(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.jagged


def _check(query: Any, key: Any, value: Any, unsupported: dict[str, Any]) -> None:
    for name, argument in unsupported.items():
        if argument is not None:
            raise ValueError(f"jagged nested tensors take no {name}")
    for name, tensor in (("key", key), ("value", value)):
        if not is_jagged(tensor):
            came = f"a {tensor.layout} tensor" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a jagged nested tensor, as query is, got {came}")
        if (tensor.dim(), ragged_dim(tensor), tensor.size(0)) != (query.dim(), ragged_dim(query), query.size(0)):
            raise ValueError(
                f"{name} must have query's batch size, rank and jagged dimension, as in {tuple(query.shape)}, "
                f"got {tuple(tensor.shape)}"
            )
    if not (_is_ragged_batch(query) or (query.dim() in (3, 4) and ragged_dim(query) == query.dim() - 2)):
        raise ValueError(f"a jagged query must be (batch, heads, jagged, head dim), got {tuple(query.shape)}")


def _is_ragged_batch(tensor: Any) -> bool:
    return bool(tensor.dim() > 3 and ragged_dim(tensor) == 1)


def _gapless_offsets(tensor: Any) -> Tensor:
    return tensor.offsets() if tensor.lengths() is None else pad(tensor.lengths().cumsum(0), (1, 0))


def _used_rows(tensor: Any, tokens: int) -> Tensor:
    """For a tensor with gaps between its sequences: where each token of the gapless form lies, or `tokens`."""
    offsets = _gapless_offsets(tensor)
    index = torch.arange(tokens, device=offsets.device)
    sequence = torch.searchsorted(offsets, index, right=True) - 1
    shift = pad(tensor.offsets()[: tensor.size(0)] - offsets[:-1], (0, 1), value=tokens)
    return (index + shift[sequence]).clamp(0, tokens)


def _packed(tensor: Any) -> Tensor:
    values = tensor.values().unsqueeze(1) if tensor.dim() == 3 else tensor.values().transpose(0, 1)
    if tensor.lengths() is None:
        return values
    return values[_used_rows(tensor, values.shape[0]).clamp(max=values.shape[0] - 1)]


def _shared_offsets(names: str, first: Any, second: Any) -> Tensor:
    """Tensors that were built apart have their own offsets. Where the host cannot compare them, a difference is -1."""
    offsets, others = _gapless_offsets(first), _gapless_offsets(second)
    if offsets is others:
        return offsets
    if torch.compiler.is_compiling() or not checks_values(offsets):
        return torch.where(offsets == others, offsets, -1)
    if offsets.tolist() != others.tolist():
        raise ValueError(
            f"{names} must have the same lengths, got {offsets.diff().tolist()} and {others.diff().tolist()}"
        )
    return offsets


def unpack(query: Any, key: Any, value: Any, extras: Extras, out: Any) -> tuple[Tensor, Tensor, Tensor, Extras]:
    """As packed sequences, or as dense tensors if the jagged dimension is one of the batch."""
    offsets = {"cu_seqlens_q": extras.cu_seqlens_q, "cu_seqlens_k": extras.cu_seqlens_k}
    mask = any_mask(extras)
    _check(query, key, value, {"attn_mask": mask, "out": out, **offsets})
    key_offsets = _shared_offsets("key and value", key, value)
    if _is_ragged_batch(query):
        _shared_offsets("query and key", query, key)
        return query.values(), key.values(), value.values(), extras
    extras = extras._replace(cu_seqlens_q=_gapless_offsets(query), cu_seqlens_k=key_offsets)
    return _packed(query), _packed(key), _packed(value), extras


def _nested_like(query: Any, values: Tensor) -> Tensor:
    """`values` has the tokens first."""
    if not _is_ragged_batch(query) and query.lengths() is not None:
        tokens = values.shape[0]
        values = values.new_zeros(tokens + 1, *values.shape[1:]).index_put((_used_rows(query, tokens),), values)[:-1]
    shortest, longest = known_lengths(query)
    # The public constructor refuses to run under AOTAutograd, which is where `activate` brings a compiled call here.
    nested = nested_view(
        values.squeeze(1) if query.dim() == 3 else values,
        query.offsets(),
        query.lengths(),
        min_seqlen=shortest,
        max_seqlen=longest,
    )
    return nested.transpose(1, 2) if ragged_dim(query) == 2 else nested


def repack(query: Any, result: Any) -> Any:
    """The output, alone or before the LSE and its like, with the query's jagged dimension."""
    if isinstance(result, Tensor):
        return _nested_like(query, result)
    out, *per_row = result
    by_token = per_row if _is_ragged_batch(query) else [each.transpose(0, 1) for each in per_row]
    return tuple([_nested_like(query, each) for each in (out, *by_token)])
