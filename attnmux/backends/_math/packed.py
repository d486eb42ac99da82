"""Packed sequences on the `math` backend.

On the CPU the offsets are read, and each sequence is a dense call. Elsewhere reading them would make the host wait, so
every tile is computed, and the scores that pair two sequences are hidden. A hidden NaN would still spread through a
matrix product, so values that are not finite are taken out first, and NaN is put into the results that they reach.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux.backends._index_errors import Fault, Kind, report
from attnmux.backends._interface import Call, Gradients, Saved
from attnmux.backends._layout import repeat_heads
from attnmux.backends._math import dropout
from attnmux.backends._math.tiles import Rows, Tiles, broadcast_part
from attnmux.problem import OPEN, Extras


def sequence_spans(extras: Extras, query: Tensor, key: Tensor) -> list[tuple[slice, slice]] | None:
    """Each sequence's queries and keys, if the host can read the offsets without waiting, and all are sound."""
    assert extras.cu_seqlens_q is not None and extras.cu_seqlens_k is not None
    if not query.is_cpu:
        return None
    spans = []
    for offsets, tensor in ((extras.cu_seqlens_q, query), (extras.cu_seqlens_k, key)):
        edges = [0, *offsets.tolist(), tensor.shape[2]]
        if edges != sorted(edges):
            return None
        spans.append([slice(*ends) for ends in itertools.pairwise(edges[1:-1])])
    return list(zip(*spans, strict=True))


def rising_offsets(offsets: Tensor, tokens: int) -> Tensor:
    """The running maximum of the offsets that lie within the tokens. An offset is sound if it equals this."""
    offsets = offsets.long().contiguous()
    return (offsets * ((offsets >= 0) & (offsets <= tokens))).cummax(0).values


def _reported_offsets(offsets: Tensor, tokens: int, kind: int) -> Tensor:
    rising = rising_offsets(offsets, tokens)
    report(Fault(Kind(kind), offsets, offsets != rising, tokens))
    return rising


def _batched_offsets(info: Any, axes: tuple[int, ...], offsets: Tensor, *rest: Any) -> tuple[Tensor, int]:
    rows = [torch.ops.attnmux.rising_offsets.default(row, *rest) for row in offsets.unbind(axes[0])]
    return (torch.stack(rows), 0) if rows else (offsets.long(), axes[0])


# An op, because a transform or a tracer cannot follow a write to the mailbox.
_library = torch.library.Library("attnmux", "FRAGMENT")
_library.define("rising_offsets(Tensor offsets, SymInt tokens, int kind) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_library.impl("rising_offsets", _reported_offsets, "CompositeExplicitAutograd")
torch.library.register_vmap("attnmux::rising_offsets", _batched_offsets, lib=_library)
torch.library.register_fake(
    "attnmux::rising_offsets", lambda offsets, *rest: offsets.new_empty(offsets.shape, dtype=torch.int64), lib=_library
)


class Packing(NamedTuple):
    """Offsets that are safe to follow. A sequence is good if both its offsets are sound."""

    rising: Tensor
    is_sound: Tensor
    tokens: int

    @staticmethod
    def of(kind: Kind, offsets: Tensor | None, tokens: int) -> "Packing":
        """Reports an offset that is not sound."""
        assert offsets is not None
        rising = torch.ops.attnmux.rising_offsets.default(offsets, tokens, int(kind))
        return Packing(rising, offsets == rising, tokens)

    @property
    def is_good(self) -> Tensor:
        return self.is_sound[:-1] & self.is_sound[1:]

    def locate(self, is_good: Tensor) -> "_Tokens":
        starts = self.rising
        index = torch.arange(self.tokens, device=starts.device)
        run = torch.searchsorted(starts, index, right=True)  # 0 before the first sequence, n + 1 after the last
        inside = pad(is_good, (1, 1))[run]
        lost = pad(~torch.cat((is_good, self.is_sound[-1:])), (1, 0))[run]
        sequence = (run - 1) * inside
        return _Tokens(inside, lost, sequence, index - starts[sequence], starts, torch.cat((starts[1:], starts[-1:])))


class _Tokens(NamedTuple):
    """Where each token of a packed tensor belongs. One that is in no good sequence counts as in the first."""

    inside: Tensor  # a good sequence
    lost: Tensor  # in none, and not padding either, so its results are NaN
    sequence: Tensor
    position: Tensor
    starts: Tensor  # by sequence, with an empty one at the end so that there is a first
    stops: Tensor

    def any_in_sequence(self, flags: Tensor, readers: "_Tokens") -> Tensor:
        """For each of `readers`, whether its sequence has a flagged token here. Flags are (1, heads, tokens, 1)."""
        before = pad(flags.cumsum(2), (0, 0, 1, 0))
        return (before[:, :, self.stops] > before[:, :, self.starts])[:, :, readers.sequence] & readers.inside[:, None]


def _not_finite(tensor: Tensor) -> Tensor:
    return ~tensor.isfinite().all(-1, keepdim=True)


class PackedTiles(Tiles):
    """The tiles of all of a call's sequences at once, worked out with no value read by the host."""

    def __init__(self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras) -> None:
        super().__init__(call, query, key, value, extras)
        of_queries = Packing.of(Kind.QUERY_OFFSET, extras.cu_seqlens_q, self._queries)
        of_keys = Packing.of(Kind.KEY_OFFSET, extras.cu_seqlens_k, self._keys)
        is_good = of_queries.is_good & of_keys.is_good
        self._query_tokens = queries = of_queries.locate(is_good)
        self._key_tokens = keys = of_keys.locate(is_good)
        self._diagonals = queries.position
        if call.bottom_right:
            more_keys = (keys.stops - keys.starts) - (queries.stops - queries.starts)
            self._diagonals = queries.position + more_keys[queries.sequence]

    def key_blocks(self, rows: Rows) -> list[slice]:
        return [slice(first, min(first + self._key_step, self._keys)) for first in range(0, self._keys, self._key_step)]

    def _together(self, rows: Rows, keys: slice) -> Tensor:
        of_queries, of_keys = self._query_tokens, self._key_tokens
        same = of_queries.sequence[rows.queries, None] == of_keys.sequence[keys]
        return same & of_queries.inside[rows.queries, None] & of_keys.inside[keys]

    def masked(self, scores: Tensor, rows: Rows, keys: slice) -> Tensor:
        distance = self._key_tokens.position[keys] - self._diagonals[rows.queries, None]
        slopes = self.extras.alibi_slopes
        if slopes is not None and slopes.shape[0] > 0:
            slopes = broadcast_part(slopes, (slice(None), rows.heads)).to(self.dtype)
            if slopes.shape[0] > 1:
                slopes = slopes[self._query_tokens.sequence[rows.queries]]
            scores = scores - slopes.mT[:, :, None] * distance.abs()
        visible = self._together(rows, keys)
        if self.call.right != OPEN:
            visible = visible & (distance <= self.call.right)
        if self.call.left != OPEN:
            visible = visible & (distance >= -self.call.left)
        return torch.where(visible, scores, -torch.inf)

    def sinks(self, rows: Rows) -> Tensor | None:
        sinks = super().sinks(rows)
        return None if sinks is None else torch.where(self._query_tokens.inside[rows.queries, None], sinks, -torch.inf)

    def _kept(self, state: Tensor, rows: Rows, keys: slice) -> Tensor:
        tokens = self._query_tokens
        heads = torch.arange(rows.heads.start, rows.heads.stop, device=self.device)[:, None, None]
        sequence, position = tokens.sequence[rows.queries, None], tokens.position[rows.queries, None]
        return dropout.keep_at(state, self.call.dropout_p, sequence, heads, position, self._key_tokens.position[keys])

    def finite(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs with zeros for what is not finite, or is in no good sequence."""

        def cleaned(tensor: Tensor, tokens: _Tokens) -> Tensor:
            if torch.is_grad_enabled():  # so that autograd gives a lost token NaN
                tensor = tensor * torch.where(tokens.lost[:, None], torch.nan, 1.0).to(tensor.dtype)
            return torch.where(tensor.isfinite() & tokens.inside[:, None], tensor, 0.0)

        return cleaned(query, self._query_tokens), cleaned(key, self._key_tokens), cleaned(value, self._key_tokens)

    def with_nans(self, out: Tensor, stats: Tensor, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The results for `finite` inputs, with NaN in the rows that used something else, or are lost."""

        def reached_by(flags: Tensor) -> Tensor:
            return repeat_heads(self._key_tokens.any_in_sequence(flags, self._query_tokens), self._heads)

        has_keys = reached_by(torch.ones(*key.shape[:3], 1, dtype=torch.bool, device=self.device))
        bad_scores = (_not_finite(query) & has_keys) | reached_by(_not_finite(key)) | self._query_tokens.lost[:, None]
        bad_out = bad_scores | reached_by(_not_finite(value))
        # Through the query, so that under autograd the NaN comes out in its gradient, and in no other sequence.
        nans = torch.where(bad_out, torch.nan, 0.0) * query.nan_to_num()[..., :1].sum(-1, keepdim=True)
        out = torch.where(self._query_tokens.inside[:, None], out, 0.0)
        return torch.where(bad_out, nans.to(out.dtype), out), torch.where(bad_scores, torch.nan, stats)

    def spoilt_rows(self, out: Tensor, stats: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> Tensor:
        """The queries whose gradient is NaN."""
        spoilt = _not_finite(out) | _not_finite(grad_out) | stats.isnan().any(-1, keepdim=True)
        if grad_lse is not None:
            spoilt |= _not_finite(grad_lse.unsqueeze(-1))
        return spoilt & (stats[..., 1:] != -torch.inf)

    def finite_for_backward(
        self, spoilt: Tensor, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Saved, Tensor, Tensor | None]:
        """The arguments of backward, with the spoilt rows made to add nothing."""
        idle = spoilt | (saved.stats[..., 1:] == -torch.inf)
        out, grad_out = saved.out.masked_fill(idle, 0), grad_out.masked_fill(idle, 0)
        stats = saved.stats.masked_fill(idle, torch.finfo(self.dtype).max)  # which leaves no probability
        grad_lse = None if grad_lse is None else grad_lse.masked_fill(idle[..., 0], 0)
        return Saved(*self.finite(*saved[:3]), out, stats, saved.extras), grad_out, grad_lse

    def spoil_gradients(self, spoilt: Tensor, grads: Gradients) -> None:
        by_group = spoilt.unflatten(1, (self._kv_heads, self._heads // max(self._kv_heads, 1))).any(2)
        spoilt_keys = self._query_tokens.any_in_sequence(by_group, self._key_tokens) | self._key_tokens.lost[:, None]
        grads.query.masked_fill_(spoilt, torch.nan)
        grads.key.masked_fill_(spoilt_keys, torch.nan)
        grads.value.masked_fill_(spoilt_keys, torch.nan)
        if grads.sinks is not None:
            grads.sinks.masked_fill_(spoilt[0, :, :, 0].any(1), torch.nan)
