"""A cell's tensors on a device, and the work that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnmux.cli._bench.cells import BACKWARD, Cell

# (batch, head, query, key) indices -> whether that score is kept. This is FlexAttention's mask_mod too.
Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_DOCUMENT_CUTS = (0.04, 0.20, 0.23, 0.50, 0.56, 0.81)
_BACKWARD_FLOPS = 2.5


@dataclass(frozen=True, eq=False)
class Workload:
    cell: Cell
    query: Tensor
    key: Tensor
    value: Tensor
    grad_out: Tensor
    attn_mask: Tensor | None

    @classmethod
    def create(cls, cell: Cell, device: torch.device) -> Workload:
        dtype = cell.dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)

        def activations(length: int, heads: int, width: int) -> Tensor:
            return normal(cell.batch, length, heads, width).transpose(1, 2)

        attn_mask = None
        if cell.bias:
            attn_mask = normal(1, cell.heads, cell.queries, cell.keys)
        elif cell.mask:
            attn_mask = dense_mask(cell, device)
        return cls(
            cell,
            query=activations(cell.queries, cell.heads, cell.head_dim),
            key=activations(cell.keys, cell.kv_heads, cell.head_dim),
            value=activations(cell.keys, cell.kv_heads, cell.value_dim),
            grad_out=activations(cell.queries, cell.heads, cell.value_dim),
            attn_mask=attn_mask,
        )

    @property
    def leaves(self) -> dict[str, Tensor]:
        """The inputs that take gradients."""
        names = ["query", "key", "value", *["attn_mask"] * self.cell.bias]
        return {name: getattr(self, name) for name in names}

    def with_gradients(self) -> Workload:
        leaves: dict[str, Any] = {name: tensor.detach().requires_grad_() for name, tensor in self.leaves.items()}
        return replace(self, **leaves)

    def without_dropout(self) -> Workload:
        return replace(self, cell=replace(self.cell, dropout=0.0))

    def keywords(self) -> dict[str, Any]:
        """The arguments of the attnmux call after query, key and value, without those left at their defaults."""
        cell = self.cell
        keywords = {
            "attn_mask": self.attn_mask,
            "dropout_p": cell.dropout or None,
            "is_causal": cell.causal or None,
            "enable_gqa": cell.kv_heads != cell.heads or None,
            "window": None if cell.window is None else (cell.window, 0),
            "softcap": cell.softcap,
        }
        return {name: value for name, value in keywords.items() if value is not None}

    def flops(self, direction: str) -> float:
        cell = self.cell
        scores = cell.batch * cell.heads * cell.queries * cell.keys
        if cell.mask and self.attn_mask is not None:
            scores = scores // self.attn_mask.numel() * int(self.attn_mask.count_nonzero())
        elif cell.causal:
            reach = cell.keys if cell.window is None else cell.window + 1
            scores = cell.batch * cell.heads * sum(min(row + 1, reach) for row in range(cell.queries))
        return 2 * (cell.head_dim + cell.value_dim) * scores * (_BACKWARD_FLOPS if direction == BACKWARD else 1)

    def cache_bytes(self) -> int:
        return self.key.nbytes + self.value.nbytes


def predicate(cell: Cell, device: torch.device) -> Predicate | None:
    """The cell's mask or band, or None where every score is kept."""
    lengths = torch.linspace(cell.keys / 4, cell.keys, cell.batch, device=device).round().int()
    if cell.mask == "key padding":
        return lambda batch, head, query, key: key < lengths[batch]
    if cell.mask == "left padding":
        starts = cell.keys - lengths
        return lambda batch, head, query, key: (key <= query) & (key >= starts[batch])
    if cell.mask == "documents":
        cuts = torch.tensor([int(share * cell.keys) for share in _DOCUMENT_CUTS], device=device)
        document = torch.bucketize(torch.arange(cell.keys, device=device), cuts, right=True, out_int32=True)
        return lambda batch, head, query, key: (key <= query) & (document[query] == document[key])
    if (left := cell.window) is not None:
        return lambda batch, head, query, key: (key <= query) & (key >= query - left)
    return (lambda batch, head, query, key: key <= query) if cell.causal else None


def dense_mask(cell: Cell, device: torch.device) -> Tensor | None:
    """The predicate as a 4-D bool tensor, of size 1 along each axis that it ignores."""
    keep = predicate(cell, device)
    if keep is None:
        return None
    batch, head, query, key = (
        torch.arange(size, device=device) for size in (cell.batch, cell.heads, cell.queries, cell.keys)
    )
    return keep(batch.view(-1, 1, 1, 1), head.view(1, -1, 1, 1), query.view(1, 1, -1, 1), key.view(1, 1, 1, -1))
