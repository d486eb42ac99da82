"""How the `math` backend cuts a call into tiles of bounded size, the scores of one tile, and the sum over tiles."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux.backends import _tile_mask
from attnmux.backends._interface import Call
from attnmux.backends._math import dropout
from attnmux.problem import OPEN, Extras, stats_dtype


class _Budget(NamedTuple):
    queries: int
    scores_per_head: int
    elements: int  # in a tile's scores and operands, over all its batches and heads


# A CPU wants tiles that stay in cache; a GPU wants few launches.
_CPU_BUDGET = _Budget(256, 256 * 512, 2**20)
_GPU_BUDGET = _Budget(1024, 1024 * 2048, 2**25)
_LARGE_UNIT = 2.0**64  # more than any row's weights add up to
_ROUNDING = 2.0**-8  # more than an average's relative error


class Rows(NamedTuple):
    """A block of queries. Its heads are whole groups, or part of one group."""

    batches: slice
    heads: slice
    queries: slice
    kv_heads: slice

    @property
    def query_index(self) -> tuple[slice, slice, slice]:
        return self.batches, self.heads, self.queries

    def key_index(self, keys: slice) -> tuple[slice, slice, slice]:
        return self.batches, self.kv_heads, keys


def _spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def broadcast_part(tensor: Tensor, index: tuple[slice, ...]) -> Tensor:
    """The view of a tensor that a block reads, with its broadcast dimensions left at size 1."""
    return tensor[tuple(slice(None) if size == 1 else span for size, span in zip(tensor.shape, index, strict=True))]


def _reduces_fp32_matmul(device: torch.device) -> bool:
    """Whether the user lets torch multiply fp32 matrices in TF32 or bf16."""
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return library is not None and library.matmul.fp32_precision in ("tf32", "bf16")


class WeightedSum:
    """A running sum of weights times values, whose average is finite if the values are.

    An element that overflows is kept in a large unit, and only that element: the unit would flush tiny values to zero.
    """

    def __init__(
        self, zeros: Tensor, times: Callable[[Tensor, Tensor], Tensor], out_dtype: torch.dtype, can_read: bool
    ) -> None:
        """With `can_read`, the host looks for an overflow, and spares the second product if there is none."""
        self._sum, self._times, self._out_dtype, self._can_read = zeros, times, out_dtype, can_read
        self._unit: Tensor | float = 1.0

    def add(self, weights: Tensor, value: Tensor, decay: Tensor | float = 1.0) -> None:
        kept, unit = self._sum * decay, self._unit
        self._sum, self._unit = kept * unit + self._times(weights, value), 1.0
        if self._out_dtype == torch.float16 or (self._can_read and math.isfinite(self._sum.sum())):
            return
        fits = self._sum.isfinite()
        self._sum = self._sum.where(fits, kept * (unit / _LARGE_UNIT) + self._times(weights, value / _LARGE_UNIT))
        self._unit = torch.ones_like(kept).where(fits, _LARGE_UNIT)

    def average(self, total: Tensor) -> Tensor:
        mean, limit = self._sum / total, torch.finfo(self._out_dtype).max / self._unit
        # Rounding may carry an average just past the largest number. An infinity, or dropout, goes further.
        is_past = mean.abs() * (1 - _ROUNDING) > limit
        return mean.where(is_past, mean.clamp(-limit, limit)) * self._unit  # type: ignore[arg-type]


class Tiles:
    """The tiles of one call. Forward changes no argument in place, so every torch.func transform applies."""

    def __init__(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, sequence: int | None = None
    ) -> None:
        """`sequence` says that the tensors hold only this one of the call's packed sequences."""
        self.call, self.extras = call, extras
        self._sequence = sequence
        self.device = query.device
        self.dtype = stats_dtype(query.dtype)
        # Turning TF32 off would change a process-wide flag under other threads' feet; fp64 products need no flag.
        self._product_dtype = torch.float64 if _reduces_fp32_matmul(self.device) else self.dtype
        self._batch, self._heads, self._queries, head_dim = query.shape
        _, self._kv_heads, self._keys, value_dim = value.shape
        self._diagonal = self._keys - self._queries if call.bottom_right else 0

        budget = _CPU_BUDGET if self.device.type == "cpu" else _GPU_BUDGET
        width = max(head_dim, value_dim, 1)
        self._query_step = max(min(self._queries, budget.queries), 1)
        self._key_step = max(min(self._keys, budget.scores_per_head // max(self._query_step, width)), 1)
        per_head = self._query_step * self._key_step + (self._query_step + self._key_step) * width
        self._head_step = max(budget.elements // per_head, 1)

    def all_rows(self) -> Rows:
        return Rows(slice(0, self._batch), slice(0, self._heads), slice(0, self._queries), slice(0, self._kv_heads))

    def row_blocks(self) -> Iterator[Rows]:
        if self._heads == 0:
            return
        group = self._heads // self._kv_heads
        if self._head_step >= group:
            head_spans = _spans(0, self._heads, self._head_step // group * group)
        else:
            groups = _spans(0, self._heads, group)
            head_spans = [span for whole in groups for span in _spans(whole.start, whole.stop, self._head_step)]
        batch_spans = _spans(0, self._batch, max(self._head_step // self._heads, 1))
        query_spans = _spans(0, self._queries, self._query_step)
        for batches, heads, queries in itertools.product(batch_spans, head_spans, query_spans):
            yield Rows(batches, heads, queries, slice(heads.start // group, (heads.stop - 1) // group + 1))

    def key_blocks(self, rows: Rows) -> list[slice]:
        """The keys that the band lets some query of `rows` see."""
        left, right = self.call.left, self.call.right
        start = 0 if left == OPEN else max(rows.queries.start + self._diagonal - left, 0)
        stop = self._keys if right == OPEN else min(rows.queries.stop + self._diagonal + right, self._keys)
        return _spans(start, stop, self._key_step)

    def _tile_mask(self, rows: Rows) -> Tensor | None:
        table = self.extras.tile_mask
        return None if table is None else broadcast_part(table, (rows.batches, rows.heads, slice(None), slice(None)))

    def seen_key_blocks(self, rows: Rows, can_read: bool) -> list[slice]:
        """Those of `key_blocks` that a TileMask does not hide, if the host may read it."""
        blocks = self.key_blocks(rows)
        if not can_read or (table := self._tile_mask(rows)) is None:
            return blocks
        return [*itertools.compress(blocks, _tile_mask.may_keep(table, self.extras.tile_bits, rows.queries, blocks))]

    def _matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return (a.to(self._product_dtype) @ b.to(self._product_dtype)).to(self.dtype)

    @staticmethod
    def _stack_groups(per_head: Tensor, kv_heads: int) -> Tensor:
        """Stacks the queries of the heads that share a key head, so that keys and values need no repeating."""
        batches, heads, queries, width = per_head.shape
        return per_head.reshape(batches, kv_heads, heads // max(kv_heads, 1) * queries, width)

    def times_shared(self, per_head: Tensor, per_kv_head: Tensor) -> Tensor:
        """`per_head @ per_kv_head`, each head taking its group's matrix."""
        product = self._matmul(self._stack_groups(per_head, per_kv_head.shape[1]), per_kv_head)
        return product.view(*per_head.shape[:3], per_kv_head.shape[3])

    def operands(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What forward multiplies."""
        return query, key, value

    def weigh(self, weights: Tensor, value: Tensor) -> Tensor:
        return self.times_shared(weights, value)

    def sum_over_queries(self, rows: Rows, a: Tensor, b: Tensor) -> Tensor:
        """`a.mT @ b`, summed over each group of heads."""
        kv_heads = rows.kv_heads.stop - rows.kv_heads.start
        return self._matmul(self._stack_groups(a, kv_heads).mT, self._stack_groups(b, kv_heads))

    def capped_scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = self.times_shared(query, key.mT) * self.call.scale
        softcap = self.call.softcap
        return scores if softcap is None else torch.tanh(scores / softcap) * softcap

    def _call_batches(self, rows: Rows) -> slice:
        return rows.batches if self._sequence is None else slice(self._sequence, self._sequence + 1)

    def _distance(self, rows: Rows, keys: slice) -> Tensor:
        """How far each key lies to the right of each query's diagonal."""
        diagonal = torch.arange(rows.queries.start, rows.queries.stop, device=self.device) + self._diagonal
        return torch.arange(keys.start, keys.stop, device=self.device) - diagonal[:, None]

    def _mask_part(self, mask: Tensor, rows: Rows, keys: slice) -> Tensor:
        """The view of the mask, or of its gradient, that a tile meets."""
        if self.call.by_distance:
            last = self._queries - 1
            keys = slice(keys.start + last - (rows.queries.stop - 1), keys.stop + last - rows.queries.start)
        return broadcast_part(mask, (*rows.query_index, keys))

    def add_mask_gradient(self, total: Tensor, grad_scores: Tensor, rows: Rows, keys: slice) -> None:
        part = self._mask_part(total, rows, keys)
        if self.call.by_distance:  # in rows that are one shorter, each diagonal becomes a column
            count, diagonals = grad_scores.shape[2], part.shape[3]
            padded = torch.nn.functional.pad(grad_scores.flip(2), (0, count)).flatten(2)
            grad_scores = padded[..., : count * diagonals].unflatten(2, (count, diagonals))
        part.add_(grad_scores.sum_to_size(part.shape))

    def masked(self, scores: Tensor, rows: Rows, keys: slice) -> Tensor:
        """Applies ALiBi, the mask and the band. If none of them touches this tile, the result is `scores` itself."""
        mask, slopes = self.extras.attn_mask, self.extras.alibi_slopes
        if slopes is not None:
            slopes = broadcast_part(slopes, (self._call_batches(rows), rows.heads)).to(self.dtype)
            scores = scores - slopes[:, :, None, None] * self._distance(rows, keys).abs()
        if mask is not None:
            mask = self._mask_part(mask, rows, keys)
            if self.call.by_distance:
                mask = mask[:, :, 0].unfold(2, keys.stop - keys.start, 1).flip(2)
            if mask.dtype != torch.bool:  # adding -inf would not hide a score that has overflowed
                scores, mask = scores + mask, mask != -torch.inf
            scores = torch.where(mask, scores, -torch.inf)
        if (table := self._tile_mask(rows)) is not None:
            scores = torch.where(_tile_mask.keeps(table, self.extras.tile_bits, rows.queries, keys), scores, -torch.inf)
        left, right = self.call.left, self.call.right
        if right != OPEN and keys.stop - 1 > rows.queries.start + self._diagonal + right:
            scores = torch.where(self._distance(rows, keys) <= right, scores, -torch.inf)
        if left != OPEN and keys.start < rows.queries.stop - 1 + self._diagonal - left:
            scores = torch.where(self._distance(rows, keys) >= -left, scores, -torch.inf)
        return scores

    def sinks(self, rows: Rows) -> Tensor | None:
        sinks = self.extras.sinks
        return None if sinks is None else sinks[rows.heads, None, None].to(self.dtype)

    def dropout_factors(self, rows: Rows, keys: slice) -> Tensor | None:
        """What each probability is multiplied by: 0 or 1 / (1 - p)."""
        state, p = self.extras.rng_state, self.call.dropout_p
        if state is None or p == 0:
            return None
        return self._kept(state, rows, keys).to(self.dtype) * dropout.keep_scale(p)

    def _kept(self, state: Tensor, rows: Rows, keys: slice) -> Tensor:
        return dropout.keep_mask(state, self.call.dropout_p, self._call_batches(rows), rows.heads, rows.queries, keys)
