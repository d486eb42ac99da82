"""Between padded batches and packed sequences, with the names and results of flash-attn's module."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux._checks import shapes_differ

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def __getattr__(name: str) -> Any:
    """flash-attn's module imports these two from einops, and some dependants take them from there."""
    if name in ("rearrange", "repeat"):
        return getattr(importlib.import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` at `indices`, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, with `values` at `indices` and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy(0, indices.long(), values)


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.dim() != 2 or shapes_differ(mask.shape, hidden_states.shape[:2]):
        expected = tuple(hidden_states.shape[:2])
        raise ValueError(f"{name} must have shape (batch, length) = {expected}, got {tuple(mask.shape)}")


def _packed(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().squeeze(1)
    lengths = pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), lengths.max().item()  # type: ignore[return-value]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of (B, S, ...) where either (B, S) mask is not 0.

    Returns:
        The tokens, their indices in the flattened batch, the B + 1 offsets, the longest length, and each sequence's
        number of tokens in `attention_mask`.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    kept = used = attention_mask != 0
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        kept = used | (unused_mask != 0)
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, without its last result, where each row of the mask lists its sequences' lengths, then 0s."""
    _check_mask("attention_mask_in_length", attention_mask_in_length, hidden_states)
    positions = torch.arange(hidden_states.shape[1], device=attention_mask_in_length.device)
    kept = positions < attention_mask_in_length.sum(1, keepdim=True)
    return _packed(hidden_states, kept, attention_mask_in_length[attention_mask_in_length != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: (batch, seqlen, ...), with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
