"""A cell's tensors on a device, and the work that they stand for."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnmux.cli._bench.cells import BACKWARD, Cell
from attnmux.problem import FP8_OPERAND

# (batch, head, query, key) indices -> whether that score is kept. This is FlexAttention's mask_mod too.
Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_DOCUMENT_CUTS = (0.04, 0.20, 0.23, 0.50, 0.56, 0.81)
_BACKWARD_FLOPS = 2.5
_ROWS_AT_ONCE = 2048  # of a mask, whose int64 temporaries would not fit at 128k tokens


@dataclass(frozen=True, eq=False)
class Workload:
    cell: Cell
    query: Tensor
    key: Tensor
    value: Tensor
    grad_out: Tensor
    attn_mask: Tensor | None
    alibi_slopes: Tensor
    sinks: Tensor

    @classmethod
    def create(cls, cell: Cell, device: torch.device) -> Workload:
        dtype = cell.dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)

        def activations(length: int, heads: int, width: int) -> Tensor:
            return normal(cell.batch, length, heads, width).transpose(1, 2)

        # The values are those that fp8 operands, or the cache, hold exactly.
        operands = FP8_OPERAND if cell.eight_bit == "fp8 operands" else dtype

        def cached(width: int) -> Tensor:
            return activations(cell.keys, cell.kv_heads, width).to(cell.cache_dtype or operands).to(dtype)

        attn_mask = None
        if cell.bias:
            attn_mask = normal(cell.bias_batch, cell.heads, cell.queries, cell.keys)
            attn_mask = attn_mask.float() if cell.autocast else attn_mask
        elif cell.mask:
            attn_mask = dense_mask(cell, device)
            if attn_mask is not None and cell.hidden is not None:
                hidden = torch.finfo(dtype).min if cell.hidden == "min" else cell.hidden
                attn_mask = torch.zeros_like(attn_mask, dtype=dtype).masked_fill_(~attn_mask, hidden)
        return cls(
            cell,
            query=activations(cell.queries, cell.heads, cell.head_dim).mul_(cell.spread).to(operands).to(dtype),
            key=cached(cell.head_dim),
            value=cached(cell.value_dim),
            grad_out=activations(cell.queries, cell.heads, cell.value_dim),
            attn_mask=attn_mask,
            alibi_slopes=torch.logspace(-8 / cell.heads, -8, cell.heads, base=2, device=device),
            sinks=normal(cell.heads).float(),
        )

    @property
    def leaves(self) -> dict[str, Tensor]:
        """The inputs that take gradients."""
        names = ["query", "key", "value", *["attn_mask"] * self.cell.bias, *["sinks"] * self.cell.sinks]
        return {name: getattr(self, name) for name in names}

    def with_gradients(self) -> Workload:
        leaves: dict[str, Any] = {name: tensor.detach().requires_grad_() for name, tensor in self.leaves.items()}
        return replace(self, **leaves)

    def without_dropout(self) -> Workload:
        return replace(self, cell=replace(self.cell, dropout=0.0))

    def plain(self) -> Workload:
        return replace(self, cell=self.cell.plain())

    def operands(self) -> list[Tensor]:
        """The query, key and value as a kernel is given them."""
        tensors = [self.query, self.key, self.value]
        return [each.to(FP8_OPERAND) for each in tensors] if self.cell.eight_bit == "fp8 operands" else tensors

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
            "alibi_slopes": self.alibi_slopes if cell.alibi else None,
            "sinks": self.sinks if cell.sinks else None,
            "deterministic": cell.deterministic or None,
            "precision": "8bit" if cell.eight_bit == "precision 8bit" else None,
        }
        return {name: value for name, value in keywords.items() if value is not None}

    def packed_arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, int]:
        """For a cell of packed sequences: the leading arguments that every varlen call takes."""
        lengths = sequence_lengths(self.cell)
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.query.device)
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in (self.query, self.key, self.value))
        return query, key, value, offsets, offsets, max(lengths), max(lengths)

    def by_head(self, out: Tensor) -> Tensor:
        """A packed or paged call's output, shaped as a dense call's. Kept apart, because a view costs host time."""
        if out.dim() == 3:
            return out.transpose(0, 1).unsqueeze(0)
        return out.transpose(1, 2) if self.cell.page else out

    def flops(self, direction: str) -> float:
        cell = self.cell
        scores = cell.batch * cell.heads * cell.queries * cell.keys
        if cell.mask and self.attn_mask is not None:
            kept = self.attn_mask if cell.hidden is None else self.attn_mask == 0
            scores = scores // kept.numel() * sum(int(rows.count_nonzero()) for rows in kept.split(_ROWS_AT_ONCE, -2))
        elif cell.lengths:
            scores = cell.heads * sum(n * (n + 1) // 2 for n in sequence_lengths(cell))
        elif cell.causal:
            reach = cell.keys if cell.window is None else cell.window + 1
            scores = cell.batch * cell.heads * sum(min(row + 1, reach) for row in range(cell.queries))
        return 2 * (cell.head_dim + cell.value_dim) * scores * (_BACKWARD_FLOPS if direction == BACKWARD else 1)

    def cache_bytes(self) -> int:
        cell = self.cell
        entries = sum(cached_lengths(cell)) * cell.kv_heads * (cell.head_dim + cell.value_dim)
        return entries * (cell.cache_dtype or self.key.dtype).itemsize


def cached_lengths(cell: Cell) -> list[int]:
    """The keys in use in each sequence."""
    if not cell.ragged:
        return [cell.keys] * cell.batch
    return [max(int(cell.keys * x**3), 16) for x in torch.linspace(0.05, 1, cell.batch, dtype=torch.float64).tolist()]


def sequence_lengths(cell: Cell) -> list[int]:
    """Uniform in the cell's range and the same on every run. The last is cut to fit."""
    assert cell.lengths is not None
    generator, lengths, left = random.Random(0), [], cell.queries
    while left:
        lengths.append(min(generator.randint(*cell.lengths), left))
        left -= lengths[-1]
    return lengths


def _neighbourhood(*axes: tuple[int, int]) -> Predicate:
    """Each axis of the grid of tokens has a size and a reach, the innermost first."""

    def is_near(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        near = key >= 0
        for size, reach in axes:
            near = near & ((query % size - key % size).abs() <= reach)
            query, key = query // size, key // size
        return near

    return is_near


def _block_diffusion(half: int, block: int) -> Predicate:
    """Noised tokens, then clean ones. Each sees its own block, and the clean blocks before that (BD3-LM)."""

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query // block == key // block) | ((key >= half) & (key % half // block < query % half // block))

    return sees


def _pattern(name: str, tokens: int) -> Predicate:
    patterns: dict[str, Predicate] = {
        "prefix-LM": lambda batch, head, query, key: (key <= query) | (key < tokens // 4),
        "window with sinks": lambda batch, head, query, key: (key <= query) & ((key > query - 1024) | (key < 4)),
        "2-D neighbourhood": _neighbourhood((128, 6), (tokens, 6)),
        "3-D neighbourhood": _neighbourhood((32, 5), (32, 5), (tokens, 2)),
        "block diffusion": _block_diffusion(tokens // 2, 16),
    }
    return patterns[name]


def predicate(cell: Cell, device: torch.device) -> Predicate | None:
    """The cell's mask or band, or None where every score is kept."""
    shortest = cell.keys / 4 if cell.batch > 1 else cell.keys * 5 / 8  # a lone sequence has the mean length
    lengths = torch.linspace(shortest, cell.keys, cell.batch, device=device).round().int()
    diagonal = cell.keys - cell.queries
    if cell.mask == "causal":
        return lambda batch, head, query, key: key <= query + diagonal
    if cell.mask == "key padding":
        return lambda batch, head, query, key: key < lengths[batch]
    if cell.mask == "left padding":
        starts = cell.keys - lengths
        return lambda batch, head, query, key: (key <= query + diagonal) & (key >= starts[batch])
    if cell.mask == "documents" or cell.lengths:
        shares = (int(share * cell.keys) for share in _DOCUMENT_CUTS)
        cuts = torch.tensor(
            [*(itertools.accumulate(sequence_lengths(cell)) if cell.lengths else shares)], device=device
        )
        document = torch.bucketize(torch.arange(cell.keys, device=device), cuts, right=True, out_int32=True)
        return lambda batch, head, query, key: (key <= query) & (document[query] == document[key])
    if cell.mask:
        return _pattern(cell.mask, cell.keys)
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
    strips = [
        keep(batch.view(-1, 1, 1, 1), head.view(1, -1, 1, 1), rows.view(1, 1, -1, 1), key.view(1, 1, 1, -1))
        for rows in query.split(_ROWS_AT_ONCE)
    ]
    return strips[0] if strips[0].shape[2] == 1 else torch.cat(strips, 2)
