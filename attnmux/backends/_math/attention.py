"""The `math` backend, and its dense and packed attention."""

import torch
from torch import Tensor

from attnmux._private import no_autocast
from attnmux.backends._interface import Backend, Call, Gradients, Kernels, Saved, Tangents, new_stats
from attnmux.backends._layout import as_gradient, new_gradient
from attnmux.backends._math import jvp, kvcache
from attnmux.backends._math.packed import PackedTiles, sequence_spans
from attnmux.backends._math.quantised import QuantisedTiles
from attnmux.backends._math.tiles import Rows, Tiles, WeightedSum
from attnmux.problem import BAND, HALF_DTYPES, MASKS, PLAIN, SCORE_CHANGES, Extras, Feature, Problem, stats_dtype

# Rounding a row's statistics to one LSE scales all its gradients. Below these sizes, by less than the accuracy floor.
LSE_LIMIT = {torch.float16: 2.0**13, torch.bfloat16: 2.0**16, torch.float32: 2.0**7, torch.float64: 2.0**13}


def _offset(peak: Tensor) -> Tensor:
    """What to subtract from a row's scores: their maximum, or 0 while the row has no key."""
    return torch.where(peak == -torch.inf, 0.0, peak)


def _attend(
    tiles: Tiles, rows: Rows, query: Tensor, key: Tensor, value: Tensor, can_read: bool
) -> tuple[Tensor, Tensor]:
    """The output and statistics of a block of queries, by online softmax. Differentiable to any order."""
    out_dtype, query = query.dtype, query[rows.query_index].to(tiles.dtype)
    weighted = WeightedSum(query.new_zeros(*query.shape[:3], value.shape[3]), tiles.weigh, out_dtype, can_read)
    total = query.new_zeros(*query.shape[:3], 1)
    peak = total - torch.inf
    if (sinks := tiles.sinks(rows)) is not None:
        peak = torch.maximum(peak, sinks.detach())
        total = torch.exp(sinks - _offset(peak))
    for keys in tiles.seen_key_blocks(rows, can_read):
        scores = tiles.masked(tiles.capped_scores(query, key[rows.key_index(keys)]), rows, keys)
        old_peak, peak = peak, torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        offset = _offset(peak)
        weights, decay = (scores - offset).exp_(), torch.exp(old_peak - offset)
        total = total * decay + weights.sum(-1, keepdim=True)
        if (factors := tiles.dropout_factors(rows, keys)) is not None:
            weights = weights * factors
        weighted.add(weights, value[rows.key_index(keys)], decay)
    no_key = total == 0
    total = torch.where(no_key, 1.0, total)
    return weighted.average(total), torch.cat((_offset(peak), torch.where(no_key, -torch.inf, total.log())), -1)


def differentiable_forward(
    call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras
) -> tuple[Tensor, Tensor]:
    """The forward pass in a form that autograd and torch.func can see through."""

    def attend(tiles: Tiles, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return _attend(tiles, tiles.all_rows(), query, key.to(tiles.dtype), value.to(tiles.dtype), False)

    with no_autocast():
        if extras.cu_seqlens_q is None:
            out, stats = attend(Tiles(call, query, key, value, extras), query, key, value)
        else:
            tiles = PackedTiles(call, query, key, value, extras)
            out, stats = tiles.with_nans(*attend(tiles, *tiles.finite(query, key, value)), query, key, value)
    return out.to(query.dtype), stats


def _lost_log_sums(stats: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The rows, if any, that hold only a large LSE, as torch's CPU kernel leaves it. A GPU's values are never read."""
    if not stats.is_cpu:
        return None
    rows = (stats[..., 1:] == 0) & (stats[..., :1].abs() >= LSE_LIMIT[dtype])
    return rows if rows.any() else None


def _zero_at(hidden: Tensor | None, per_score: Tensor) -> Tensor:
    return per_score if hidden is None else per_score.masked_fill_(hidden, 0.0)


def _backward_rows(
    tiles: Tiles, rows: Rows, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, grads: Gradients
) -> None:
    """Writes the gradient of a block of queries, and adds the block's share to the other gradients."""
    call = tiles.call
    query, grad_out = saved.query[rows.query_index].to(tiles.dtype), grad_out[rows.query_index].to(tiles.dtype)
    offset, log_total = saved.stats[rows.query_index].split(1, -1)
    no_key = log_total == -torch.inf
    log_total = torch.where(no_key, 0.0, log_total)
    grad_lse = torch.zeros_like(offset) if grad_lse is None else grad_lse[rows.query_index].unsqueeze(-1)
    grad_lse = torch.where(no_key, 0.0, grad_lse)
    delta = (grad_out * saved.out[rows.query_index]).sum(-1, keepdim=True) - grad_lse

    # A sink's gradient sums delta over every row, so it takes delta from the probabilities, not the rounded output.
    exact_delta = torch.zeros_like(delta)
    grad_query = torch.zeros_like(query)
    for keys in tiles.seen_key_blocks(rows, query.is_cpu):
        index = rows.key_index(keys)
        key = saved.key[index].to(tiles.dtype)
        capped = tiles.capped_scores(query, key)
        scores = tiles.masked(capped, rows, keys)
        # Products with a hidden key's data may overflow, and a probability of 0 would not cancel that.
        hidden = None if scores is capped else scores == -torch.inf
        probs = _zero_at(hidden, (scores - offset).sub_(log_total).exp_())
        grad_probs = tiles.times_shared(grad_out, saved.value[index].mT)
        kept = probs
        if (factors := tiles.dropout_factors(rows, keys)) is not None:
            kept, grad_probs = probs * factors, grad_probs.mul_(factors)
        grads.value[index].add_(tiles.sum_over_queries(rows, kept, grad_out))
        if grads.sinks is not None:
            exact_delta += _zero_at(hidden, probs * grad_probs).sum(-1, keepdim=True)
        grad_scores = _zero_at(hidden, grad_probs.sub_(delta).mul_(probs))
        if grads.attn_mask is not None:
            tiles.add_mask_gradient(grads.attn_mask, grad_scores, rows, keys)
        if call.softcap is not None:
            grad_scores *= 1 - _zero_at(hidden, capped / call.softcap).square_()
        grad_query += tiles.times_shared(grad_scores, key)
        grads.key[index].add_(tiles.sum_over_queries(rows, grad_scores, query), alpha=call.scale)
    grads.query[rows.query_index].copy_(grad_query * call.scale)
    if grads.sinks is not None and (sinks := tiles.sinks(rows)) is not None:
        grads.sinks[rows.heads].add_((torch.exp(sinks - offset - log_total) * (grad_lse - exact_delta)).sum((0, 2, 3)))


def _forward(tiles: Tiles, query: Tensor, key: Tensor, value: Tensor, out: Tensor, stats: Tensor) -> None:
    query, key, value = tiles.operands(query, key, value)
    for rows in tiles.row_blocks():
        block_out, block_stats = _attend(tiles, rows, query, key, value, query.is_cpu)
        out[rows.query_index].copy_(block_out)
        stats[rows.query_index].copy_(block_stats)


def _backward(tiles: Tiles, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, sums: Gradients) -> None:
    for rows in tiles.row_blocks():
        _backward_rows(tiles, rows, saved, grad_out, grad_lse, sums)


def _packed_forward(
    dense: type[Tiles],
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    out: Tensor,
    stats: Tensor,
) -> None:
    spans = sequence_spans(extras, query, key)
    if spans is None:
        tiles = PackedTiles(call, query, key, value, extras)
        _forward(tiles, *tiles.finite(query, key, value), out, stats)
        for result, values in zip((out, stats), tiles.with_nans(out, stats, query, key, value), strict=True):
            result.copy_(values)
        return
    out.zero_()
    stats[..., 0], stats[..., 1] = 0, -torch.inf
    for sequence, (queries, keys) in enumerate(spans):
        inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
        _forward(dense(call, *inputs, extras, sequence), *inputs, out[:, :, queries], stats[:, :, queries])


def _packed_backward(call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, sums: Gradients) -> None:
    query, key, value, out, stats, extras = saved
    spans = sequence_spans(extras, query, key)
    if spans is None:
        tiles = PackedTiles(call, query, key, value, extras)
        spoilt = tiles.spoilt_rows(out, stats, grad_out, grad_lse)
        _backward(tiles, *tiles.finite_for_backward(spoilt, saved, grad_out, grad_lse), sums)
        tiles.spoil_gradients(spoilt, sums)
        return
    sums.query.zero_()
    for sequence, (queries, keys) in enumerate(spans):
        inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
        _backward(
            Tiles(call, *inputs, extras, sequence),
            Saved(*inputs, out[:, :, queries], stats[:, :, queries], extras),
            grad_out[:, :, queries],
            None if grad_lse is None else grad_lse[:, :, queries],
            Gradients(sums.query[:, :, queries], sums.key[:, :, keys], sums.value[:, :, keys], None, sums.sinks),
        )


def _write_forward(
    dense: type[Tiles], call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor
) -> Tensor:
    """Returns the statistics. `dense` are the tiles of a dense call, or of one sequence."""
    stats = new_stats(query, stats_dtype(query.dtype))
    with torch.no_grad(), no_autocast():
        if extras.cu_seqlens_q is None:
            _forward(dense(call, query, key, value, extras), query, key, value, out, stats)
        else:
            _packed_forward(dense, call, query, key, value, extras, out, stats)
    return stats


class _EightBit(Kernels):
    supports = BAND | SCORE_CHANGES | {Feature.PACKED}  # no mask: the keys that it hid would reach the scales

    def limits(self, problem: Problem) -> list[str]:
        reasons = {
            "is slower than in 16 bits, and serves only as the one backend named": problem.allowed != "math",
            "needs bfloat16 or float16": problem.dtype not in HALF_DTYPES,
            "needs packed sequences on the CPU": Feature.PACKED in problem.features and problem.device.type != "cpu",
            "widens fp8 operands": problem.fp8_operands,
            "has nothing to compute": problem.empty,
        }
        return [reason for reason, holds in reasons.items() if holds]

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        out = call.new_output(query) if out is None else out
        wide, largest = out.new_empty(out.shape, dtype=torch.float32), torch.finfo(out.dtype).max
        row_stats = _write_forward(QuantisedTiles, call, query, key, value, extras, wide)
        # Rounded weights can add up to more than their sum did.
        return out.copy_(wide.clamp_(-largest, largest)), row_stats if stats else None


class Math(Backend):
    name = "math"
    eight_bit = _EightBit()
    supports = PLAIN | MASKS | SCORE_CHANGES | {Feature.TILE_MASK, Feature.PACKED, Feature.DROPOUT}
    supports |= {Feature.DISTANCE_BIAS, Feature.MAX_LOGIT, Feature.JVP, Feature.TRANSFORMS}

    def kernels(self, problem: Problem) -> Kernels:
        if Feature.CACHE_WRITES in problem.features:
            return kvcache.WRITERS
        return kvcache.PAGED if Feature.PAGED in problem.features else self

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        out = call.new_output(query) if out is None else out
        row_stats = _write_forward(Tiles, call, query, key, value, extras, out)
        return out, row_stats if stats else None

    def jvp(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, tangents: Tangents
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return jvp.tiled_jvp(call, query, key, value, tangents)

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        query, key, value, out, stats, extras = saved
        if (lost := _lost_log_sums(stats, query.dtype)) is not None:
            _, fresh_stats = self.forward(call, query, key, value, extras, out.new_empty(out.shape), True)
            assert fresh_stats is not None
            saved = saved._replace(stats=fresh_stats.where(lost, stats))
        mask, sinks = extras.attn_mask if mask_grad else None, extras.sinks if sinks_grad else None

        def zeros(like: Tensor) -> Tensor:
            return like.new_zeros(like.shape, dtype=stats_dtype(query.dtype))

        sums = Gradients(
            new_gradient(query),
            zeros(key),
            zeros(value),
            None if mask is None else zeros(mask),
            None if sinks is None else zeros(sinks),
        )
        with torch.no_grad(), no_autocast():
            if extras.cu_seqlens_q is None:
                _backward(Tiles(call, query, key, value, extras), saved, grad_out, grad_lse, sums)
            else:
                _packed_backward(call, saved, grad_out, grad_lse, sums)
        return Gradients(
            sums.query,
            as_gradient(sums.key, key),
            as_gradient(sums.value, value),
            None if mask is None or sums.attn_mask is None else as_gradient(sums.attn_mask, mask),
            None if sinks is None or sums.sinks is None else as_gradient(sums.sinks, sinks),
        )
